"""Mu-scaling's flags as ours, and a GPT's sizes from its width."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import build, refuse_together
from lmsprint.hf import loading
from lmsprint.hf.configs import NOT_FLAGS, config_from
from lmsprint.training.pretraining import FOR_UL2
from lmsprint.training.trainer_flags import TRAINER_ALIASES
from model import ModelConfig

ALIASES = {
    "hp_tune_actual_width": "model_dim",
    "head_size": "size_per_head",
    "dropout": "unified_dropout",
    "attention_dropout": "attn_pdrop",
    "final_lm_dir": "train_data",
    "final_tokenize_dir": "tokenizer",
    **TRAINER_ALIASES,
}
REFUSED = {
    **NOT_FLAGS,
    **FOR_UL2,
    **dict.fromkeys(["num_attention_heads", "head_size"], "--size_per_head sets it"),
    "intermediate_dim": "--mlp_ratio sets it, so that it follows the width",
    "neighbours": "a decoder cannot see its neighbours on both sides",
}
DROPOUTS = "embd_pdrop", "resid_pdrop", "attn_pdrop"


@dataclass(frozen=True)
class MuScalingFlags:
    config_name: str | None = None  # a GPT-2 config.json: its depth, positions and dropout
    model_name_or_path: str | None = None  # the same, if that is not given; no weights are read
    model_revision: str = "main"  # only this one
    model_load_pretrained: bool = False  # refused, for --base_model
    final_train_dir: str | None = None  # a folder with a save_to_disk `lm`, and its `tokenizer`
    unified_dropout: float | None = None  # all three dropout rates


def _from_config(name: str) -> dict[str, Any]:
    """As in Mu-scaling, the width and the heads come from flags."""
    with loading.config_of(name) as (stored, config):
        if config.family != "gpt2":
            raise InputError(f"{name} describes no GPT-2; finetune.py trains other families")
        dropouts = {rate: float(stored.get(rate, 0.1)) for rate in DROPOUTS}
    kept = "num_layers", "learned_positions", "mlp", "norm_eps", "tie_head"
    values = {setting: getattr(config, setting) for setting in kept} | dropouts
    values["mlp_ratio"] = config.intermediate_dim / config.model_dim
    say(f"from {name}: {', '.join(f'--{flag} {value}' for flag, value in values.items())}")
    return values


def from_mu_scaling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags for them. Those that the user gave directly go before these."""
    flags, ours = build(MuScalingFlags, given), dict[str, Any]()
    if flags.model_load_pretrained:
        raise InputError(
            "--model_load_pretrained is not supported; --base_model starts from weights"
        )
    if flags.model_revision != "main":
        raise InputError("--model_revision takes only main; download another, and name its folder")
    if source := flags.config_name or flags.model_name_or_path:
        ours |= _from_config("openai-community/gpt2" if source == "gpt2" else source)
        if flags.final_train_dir or "per_device_train_batch_size" in given:  # rows, as it has them
            ours["row_length"] = ours["learned_positions"]
    if flags.unified_dropout is not None:
        refuse_together(given, "unified_dropout", *DROPOUTS)
        ours |= dict.fromkeys(DROPOUTS, flags.unified_dropout)
    if flags.final_train_dir:
        refuse_together(given, "final_train_dir", "train_data", "train_bpe")
        folder = Path(flags.final_train_dir).expanduser()
        if not (folder / "lm").is_dir():
            raise InputError(f"--final_train_dir {folder} holds no folder `lm`; see --train_data")
        ours |= {"train_data": (str(folder / "lm"),), "tokenizer": str(folder / "tokenizer")}
    return ours


def new_config(flags: Any, values: Mapping[str, Any], given: Mapping[str, Any]) -> ModelConfig:
    """The heads and the MLP follow the width, and learned positions the row."""
    width, head = values["model_dim"], flags.size_per_head
    if width % head:
        raise InputError(f"the width {width} is no multiple of --size_per_head {head}")
    if head % 4:
        raise InputError(f"--size_per_head must be a multiple of 4, not {head}")
    sizes = dict(num_attention_heads=width // head, intermediate_dim=round(flags.mlp_ratio * width))
    if values["rope"] == "none":
        sizes["learned_positions"] = values.get("learned_positions", flags.row_length)
    elif values.get("tie_head", True):  # else every input would be zero
        sizes["readout_zero_init"] = given.get("readout_zero_init", False)
    return config_from({**values, **sizes})
