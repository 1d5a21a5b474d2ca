"""Mu-scaling's flags, for train_mup.py. It has Trainer's too."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.flags import Original, Values, build, refuse_together
from lmsprint.hf import loading
from lmsprint.hf.configs import NOT_FLAGS, config_from
from lmsprint.training.pretraining import FOR_UL2
from model import ModelConfig

ALIASES = {
    "hp_tune_actual_width": "model_dim",
    "head_size": "size_per_head",
    "dropout": "unified_dropout",
    "attention_dropout": "attn_pdrop",
    "final_lm_dir": "train_data",
    "final_tokenize_dir": "tokenizer",
}
REFUSED = {
    **NOT_FLAGS,
    **FOR_UL2,
    **dict.fromkeys(["num_attention_heads", "head_size"], "--size_per_head sets it"),
    "intermediate_dim": "--mlp_ratio sets it, so that it follows the width",
    "neighbours": "a decoder cannot see its neighbours on both sides",
}
IGNORED = {
    "--base_model starts from trained weights": "model_load_pretrained=false",
    "for another revision, download it and name its folder": "model_revision=main",
}
DROPOUTS = "embd_pdrop", "resid_pdrop", "attn_pdrop"


@dataclass(frozen=True)
class MuScalingFlags:
    config_name: str | None = None  # a GPT-2 config.json: its depth, positions and dropout
    model_name_or_path: str | None = None  # the default of --config_name; no weights are read
    final_train_dir: str | None = None  # a folder with a save_to_disk `lm`, and its `tokenizer`
    unified_dropout: float | None = None  # sets --embd_pdrop, --resid_pdrop and --attn_pdrop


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


def translate(given: Values, values: Values) -> dict[str, Any]:
    flags, ours = build(MuScalingFlags, given), dict[str, Any]()
    if source := flags.config_name or flags.model_name_or_path:
        ours |= _from_config("openai-community/gpt2" if source == "gpt2" else source)
        if flags.final_train_dir or "per_device_train_batch_size" in given:
            ours["row_length"] = ours["learned_positions"]  # as in Mu-scaling
    if flags.unified_dropout is not None:
        refuse_together(given, "unified_dropout", *DROPOUTS)
        ours |= dict.fromkeys(DROPOUTS, flags.unified_dropout)
    if flags.final_train_dir:
        refuse_together(given, "final_train_dir", "train_data", "train_bpe")
        folder = Path(flags.final_train_dir).expanduser()
        if not (folder / "lm").is_dir():
            raise InputError(f"--final_train_dir {folder} holds no folder `lm`; see --train_data")
        ours |= {"train_data": (str(folder / "lm"),), "tokenizer": str(folder / "tokenizer")}
    return {name: value for name, value in ours.items() if name not in given}


def new_config(flags: Any, values: Values, given: Values) -> ModelConfig:
    """The number of heads and the MLP follow the width, and learned positions --row_length."""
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


ORIGINAL = Original("Mu-scaling", ALIASES, REFUSED, IGNORED, MuScalingFlags, translate)
