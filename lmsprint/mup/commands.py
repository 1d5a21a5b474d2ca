"""The command lines of `train_mup.py check` and `sweep`: the flags of training, and their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import Command, build
from lmsprint.mup import check as mup_check
from lmsprint.mup import sweep as mup_sweep
from model import ModelConfig

TOOLS: dict[str, tuple[Any, type]] = {
    "check": (mup_check, mup_check.Check),
    "sweep": (mup_sweep, mup_sweep.Sweep),
}


def tool_command(name: str, training: Command) -> Command:
    module, flags = TOOLS[name]
    return replace(training, about=module.__doc__, groups={name: flags, **training.groups})


def split_flags(
    name: str, given: Mapping[str, Any], preset: Mapping[str, Any]
) -> tuple[Any, dict[str, Any], list[int]]:
    """The tool's own flags, those of training, and the widths in ascending order."""
    module, flags = TOOLS[name]
    own: Any = build(flags, given)
    training = {flag: value for flag, value in given.items() if flag not in vars(own)}
    for flag in sorted(training.keys() & module.REFUSED.keys()):
        raise InputError(f"--{flag} has no meaning in `{name}`: {module.REFUSED[flag]}")
    if training.pop("model_dim", None):
        say(f"`{name}` makes models of its --widths, and not of the one width that was given")
    if name == "check" and "config_name" not in training:
        training.setdefault("num_layers", 2)  # depth shows nothing more, and wide layers are large
    base = {**preset, **training}.get("hp_tune_base_width", ModelConfig.hp_tune_base_width)
    widths = own.widths or [base * 2**i for i in range(module.DEFAULT_WIDTHS)]
    return own, training, sorted(set(widths))
