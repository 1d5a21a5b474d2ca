"""The flags of transformers' Trainer, in which the originals' commands are written, as ours."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.flags import Command, build, refuse_together, report_idle, require_positive
from lmsprint.training.run import from_bf16

Strategy = Literal["no", "steps", "epoch"]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup"]
TRAINER_ALIASES = {
    "max_steps": "num_steps",
    "num_train_epochs": "epochs",
    "warmup_ratio": "warmup_fraction",
    "eval_steps": "valid_loss_every",
    "eval_strategy": "evaluation_strategy",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "lr": "learning_rate",
}
TRAINER_BLANKS = [("max_steps", ["-1"]), ("report_to", []), ("local_rank", ["-1"])]


@dataclass(frozen=True)
class TrainerFlags:
    per_device_train_batch_size: int | None = None  # rows; times the next and the ranks is a step
    gradient_accumulation_steps: int = 1  # such micro-batches in a step
    lr_scheduler_type: Schedule | None = None  # after warm-up; linear under --learning_rate
    evaluation_strategy: Strategy | None = None  # `no` validates at the end only
    save_strategy: Strategy | None = None  # `no` saves by the clock and at the end only
    bf16: bool = False  # --precision bf16
    fp16: bool = False  # refused, for --bf16

    def __post_init__(self) -> None:
        require_positive(self, "per_device_train_batch_size", "gradient_accumulation_steps")


@dataclass(frozen=True)
class IdleTrainerFlags:
    """Each comment says why the flag has no effect here."""

    per_device_eval_batch_size: int | None = None  # validation has the micro-batches of training
    logging_steps: float | None = None  # every step is logged
    logging_strategy: Strategy | None = None  # every step is logged
    resume_from_checkpoint: str | None = None  # the same command resumes the run in --output_dir
    is_training_ckpt_self: bool = False  # the same command resumes the run in --output_dir
    dataloader_num_workers: int | None = None  # one thread loads fast enough
    report_to: tuple[str, ...] | None = None  # see --tensorboard_dir and --wandb_logger
    do_train: bool = True  # --num_steps 0 only validates
    do_eval: bool = True  # a run always validates
    deepspeed: str | None = None  # the optimizer's state is always sharded over the ranks
    ddp_timeout: int | None = None  # ranks wait for each other as long as torch's default
    local_rank: int | None = None  # torchrun gives each process its rank
    use_fast_tokenizer: bool = True  # the tokenizer always is


TRAINER_GROUPS = {"trainer": TrainerFlags, "idle": IdleTrainerFlags}


def without_trainers_blanks(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """Parse, leaving out the values by which Trainer means that a flag is not set."""
    given = replace(command, blanks=TRAINER_BLANKS).parse(words)
    report_idle(IdleTrainerFlags, given)
    constant = given.get("lr_scheduler_type") == "constant"
    for name, other in itertools.permutations(["warmup_steps", "warmup_fraction"]):
        if given.get(name) == 0 and (constant or other in given):
            del given[name]
    return given


def from_trainer(given: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags for those of Trainer's that were given. `values` are ours so far."""
    flags, ours = build(TrainerFlags, given), from_bf16(given)
    if flags.fp16:
        raise InputError("--fp16 is not supported, as it needs loss scaling; use --bf16")
    if {"per_device_train_batch_size", "gradient_accumulation_steps"} & given.keys():
        for name in ("batch_size", "grad_accum_per_device"):
            refuse_together(
                given, name, "per_device_train_batch_size", "gradient_accumulation_steps"
            )
        rows = (flags.per_device_train_batch_size or 8) * flags.gradient_accumulation_steps
        ours["batch_size"] = rows * int(os.environ.get("WORLD_SIZE", 1)) * values["row_length"]
        if "gradient_accumulation_steps" in given:
            ours["grad_accum_per_device"] = flags.gradient_accumulation_steps
    for name, every in [
        ("evaluation_strategy", "valid_loss_every"),
        ("save_strategy", "save_every"),
    ]:
        if given.get(name) == "epoch":
            raise InputError(f"--{name} epoch is not supported; give --{every} in steps")
        if given.get(name) == "no" and given.get(every):
            raise InputError(f"--{name} no and --{every} conflict; give only one")
        if given.get(name):
            ours[every] = given.get(every, 500) if given[name] == "steps" else 0
    return ours | _schedule(flags, given)


def _schedule(flags: TrainerFlags, given: Mapping[str, Any]) -> dict[str, Any]:
    """Under --learning_rate, what is not given is as in Trainer."""
    ours: dict[str, Any] = {}
    cooldowns = ["cooldown", "cooldown_fraction", "cooldown_steps"]
    refuse_together(given, "lr_scheduler_type", *cooldowns)
    kind = flags.lr_scheduler_type
    if given.get("learning_rate"):
        usual = {
            "adam_beta1": 0.9,
            "adam_beta2": 0.999,
            "max_grad_norm": 1.0,
            "warmup_fraction": 0.0,
        }
        ours = {name: value for name, value in usual.items() if name not in given}
        if given.keys() & {"log_warmup", "warmup_steps"}:
            ours.pop("warmup_fraction", None)
        kind = kind or (None if given.keys() & set(cooldowns) else "linear")
        if ours:
            say(f"as in Trainer, that comes with {' '.join(f'--{k} {v}' for k, v in ours.items())}")
    if kind in ("linear", "cosine"):
        ours |= {"cooldown": kind, "cooldown_fraction": None}
    elif kind:
        ours["cooldown_fraction"] = 0.0
    if kind == "constant":
        refuse_together(given, "lr_scheduler_type", "warmup_steps", "warmup_fraction")
        ours["warmup_fraction"] = 0.0
    return ours
