"""Checks on a decoder's flags, and the settings that follow from others."""

import os
from typing import Any

from lmsprint.decoders.megatron_flags import IdleFlags, SizeFlags, architecture, from_megatron
from lmsprint.decoders.parallel import GridFlags
from lmsprint.decoders.steps import choose_row_length
from lmsprint.errors import InputError
from lmsprint.flags import build, refuse_together, report_idle
from lmsprint.tasks.next_token import BorderFlags
from model import ModelConfig

SMOKE_SIZES = dict(num_layers=2, model_dim=32, num_attention_heads=4)
ONLY_FOR = {
    "gpt": [*vars(BorderFlags()), "split_on", "token_dtype"],
    "instruction": ["scalar_loss_mask", "label_field", "pair_field"],
}


def settle(preset: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], ModelConfig]:
    """The flags' values, and the architecture."""
    refuse_together(given, "num_steps", "epochs")
    refuse_together(given, "warmup_steps", "warmup_fraction")
    refuse_together(given, "global_batch_size", "batch_size")
    refuse_together(given, "micro_batch_size", "grad_accum_per_device")
    refuse_together(given, "eval_iters", "valid_tokens")
    refuse_together(given, "train_bpe", "tokenizer", "base_model")
    report_idle(IdleFlags, given)
    if given.get("task") == "instruction":  # conversations are always kept apart
        given |= dict.fromkeys(["reset_attention_mask", "reset_position_ids"], False)
    for task, names in ONLY_FOR.items():
        if given.get("task", "gpt") != task and (name := next(filter(given.get, names), None)):
            raise InputError(f"--{name} is for --task {task}")
    given |= from_megatron(given)
    values, base = dict(preset), given.get("base_model")
    if {"num_steps", "epochs"} & set(given):
        values |= {"epochs": None, "max_epochs": None}
    held = given.get("valid_data") or given.get("test_data")
    if not given.get("train_data") and (given.get("num_steps") != 0 or not held):
        raise InputError("give --train_data, or --valid_data with --num_steps 0 to evaluate only")
    if given.get("lora_rank") and not base:
        raise InputError("--lora_rank needs a --base_model to adapt")

    sizes = SMOKE_SIZES if given["preset"] == "smoke" and not base else {}
    config = architecture(build(SizeFlags, sizes | given), base, (values | given)["row_length"])
    row = choose_row_length(given.get("row_length"), values["row_length"], config)
    values["batch_size"] = row * max(1, values["batch_size"] // max(1, row))
    if given.get("micro_batch_size") and "batch_size" not in given:
        copies = build(GridFlags, given).grid(int(os.environ.get("WORLD_SIZE", 1))).data
        values["global_batch_size"] = given["micro_batch_size"] * copies  # as in Megatron-LLM
    return values | given | {"row_length": row}, config


def require_splittable(flags: Any, config: ModelConfig, ranks: int) -> None:
    grid = flags.grid(ranks)
    if fault := grid.fault(config):
        raise InputError(fault)
    if flags.lora_rank and grid.data != ranks:
        raise InputError("--lora_rank works alone or under FSDP2, with no tensor or pipeline ranks")
