"""ROT5's names for flags, and how those of train_ul2.py bear on one another."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import refuse_together
from lmsprint.hf.configs import NOT_FLAGS
from lmsprint.text.paths import named_split
from lmsprint.training import pretraining
from lmsprint.training.optimizer_flags import widened_under_mup
from lmsprint.training.trainer_flags import TRAINER_ALIASES
from model import ModelConfig

ALIASES = {
    "tokenizer_name": "tokenizer",
    "model_path": "base_model",
    "model_max_length": "row_length",
    "d_model": "model_dim",
    "d_ff": "intermediate_dim",
    "d_kv": "head_size",
    "num_heads": "num_attention_heads",
    **TRAINER_ALIASES,
}
REFUSED = NOT_FLAGS | {"causal": "the decoder always is, and the encoder never"}
SPLITS = {"train_data": "train_name", "valid_data": "eval_name"}


def implied(preset: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that follow from those that were given."""
    papers = [word.lower() for word in given.get("denoisers", ())] == ["ul2"]
    layers = given.get("num_layers", preset.get("encoder_layers", preset["num_layers"]))
    return {"mode_prefixes": papers, "encoder_layers": layers} | widened_under_mup(preset, given)


def check(given: Mapping[str, Any], preset: Mapping[str, Any]) -> None:
    pretraining.check_flags(given, preset, "sentinel_tokens", "mode_prefixes")
    refuse_together(given, "dataset_path", *SPLITS)
    if given.get("encoder_layers") == 0:
        raise InputError(pretraining.NO_ENCODER)


def with_splits(flags: Any) -> Any:
    """Those of any --dataset_path are the data."""
    splits = SPLITS.items() if (folder := flags.dataset_path) else ()
    data = {flag: (named_split(folder, getattr(flags, name), name),) for flag, name in splits}
    return replace(flags, **data)


def report_unused(given: Mapping[str, Any], flags: Any, config: ModelConfig) -> None:
    pretraining.report_unused(given, config)
    needs = {
        "aux_loss": ("--num_experts", config.num_experts > 1),
        "aux_loss_weight": ("--aux_loss", flags.aux_loss),
        **dict.fromkeys(SPLITS.values(), ("--dataset_path", flags.dataset_path)),
    }
    for name, (other, present) in needs.items():
        if given.get(name) and not present:
            say(f"warning: --{name} has no effect without {other}")
