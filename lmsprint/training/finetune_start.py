"""How fine-tuning an encoder or an encoder-decoder starts: the checks on finetune.py's flags, and
the sizes, learning rates and head that follow from its base model."""

import math
import statistics
from collections.abc import Collection
from typing import Any

import torch

from lmsprint.errors import InputError, say
from lmsprint.hf import loading
from lmsprint.hf.weights import Naming, WeightFiles
from lmsprint.tasks.heads import TaskHead, with_head
from lmsprint.training.optimizer_flags import finetuning_lr
from model import ModelConfig, Role, Transformer
from optim import roles_of

GROWTH_POWER = 1.5  # learning rates rise by the weights' growth in pretraining, to this power
HEAD_BOOST = 10  # a new head's learning rate, over that of the trained layers
POOLED = "classify", "regress", "multilabel"
ONLY_FOR = {
    **dict.fromkeys(["ignore_labels", "pooling"], POOLED),
    **dict.fromkeys(["crop_length", "no_answer_threshold"], ("qa",)),
    "label_names": ("classify", "multilabel", "tag"),
    "num_labels": ("classify", "multilabel"),
    "class_weights": ("classify",),
    "label_smoothing": ("classify", "tag"),
    **dict.fromkeys(["threshold", "label_separator"], ("multilabel",)),
    "decimal_mark": ("regress",),
    "doc_stride": ("qa", "tag"),
    "head_dropout": (*POOLED, "tag", "qa"),
    "max_answer_length": ("qa", "seq2seq"),
    "dropout": ("seq2seq",),
}


def base_for_task(
    flags: Any, given: Collection[str], metrics: Collection[str]
) -> tuple[str, ModelConfig]:
    """The base model's name and architecture, once it and the flags are found to suit the task."""
    task, base = flags.task, flags.base_model
    for name, tasks in ONLY_FOR.items():
        if name in given and task not in tasks:
            hint = "; this task has --head_dropout" if name == "dropout" else ""
            raise InputError(f"--{name} is for --task {' or '.join(tasks)}{hint}")
    if flags.metric not in (None, "val_loss", *metrics):
        raise InputError(f"--task {task} has no --metric {flags.metric}")
    if not base:
        raise InputError(
            "give a --base_model: a run's folder, an export, or answerdotai/ModernBERT-base"
        )
    if not flags.train_data and (flags.num_steps or not flags.valid_data):
        raise InputError("give --train_data, or --valid_data with --num_steps 0 to evaluate only")
    config = loading.load_config(base)
    if config.is_decoder:
        raise InputError(f"{base} is a decoder; give --task gpt or --task instruction")
    if bool(config.encoder_layers) != (task == "seq2seq"):
        needed = "an encoder-decoder" if task == "seq2seq" else "an encoder"
        fitting = "seq2seq" if config.encoder_layers else f"{', '.join(POOLED)}, tag or qa"
        raise InputError(
            f"--task {task} needs {needed}, which {base} is not; its --task is {fitting}"
        )
    if 0 < config.learned_positions < flags.max_length:
        raise InputError(f"{base} reads {config.learned_positions} tokens; lower --max_length")
    if config.bert_heads and flags.pooling == "mean":
        raise InputError(
            f"transformers' class for {base} reads the first token; give --pooling cls"
        )
    return base, config


def lengths(values: dict[str, Any], given: dict[str, Any], positions: int = 0) -> dict[str, int]:
    """The lengths and the batch size that the user left out. They follow from those given, and
    from the number of `positions` that the base model has learned, if any."""
    task, usual = given.get("task"), given.get("row_length") or values["row_length"]
    target = given.get("max_answer_length", min(128, usual // 4)) if task == "seq2seq" else 0
    room = usual - (target if "row_length" in given else min(target, usual // 4))
    longest = given.get(
        "max_length", min(max(8, room), 384 if task == "qa" else 512, positions or 512)
    )
    row = given.get("row_length") or max(longest + target, usual)
    batch = given.get("batch_size") or row * math.ceil(values["batch_size"] / row)
    if batch < longest + target:
        raise InputError(
            "--batch_size counts tokens, not examples, and an example may have "
            f"{longest + target}; raise it, or lower --max_length"
        )
    if "row_length" not in given:
        most_rows = max(1, batch // row)
        row = batch // next(rows for rows in range(most_rows, 0, -1) if batch % rows == 0)
    sizes = {"row_length": row, "batch_size": batch, "max_length": longest}
    return sizes | {"doc_stride": min(128, longest // 3), "max_answer_length": target or 30}


def inherited(given: dict[str, Any]) -> dict[str, Any]:
    """A base model that was fine-tuned here for the same task keeps its lengths and stride."""
    head = loading.load_task(given["base_model"]) if given.get("base_model") else None
    recut = {"max_length", "row_length"} & set(given)
    if head is None or head.kind != given.get("task", "classify") or recut:
        return {}
    return {name: getattr(head, name) for name in ("max_length", "doc_stride", "max_answer_length")}


def growth(name: str, config: ModelConfig) -> dict[Role, float]:
    """How many times their initial size the weights of one of our own models are."""
    if config.family or config.init != "uniform":
        return {}
    model, first = loading.load_model(name, needs_head=False)[0], 0.5 * config.model_dim**-0.5
    sizes: dict[Role, list[float]] = {"hidden": [], "embedding": []}
    for key, role in roles_of(model).items():
        sizes.get(role, []).append(model.get_parameter(key).square().mean().sqrt().item())
    return {role: statistics.median(own) / first for role, own in sizes.items()}


def default_lrs(name: str, config: ModelConfig) -> dict[str, float]:
    """Pretraining with Muon leaves weights several times their initial size, so they take larger
    learning rates."""
    lr, grown = finetuning_lr(config), growth(name, config)
    roles: dict[str, Role] = {"lr_hidden": "hidden", "lr_embed": "embedding", "lr_scalar": "scalar"}
    return {"lr_head": lr if config.encoder_layers else HEAD_BOOST * lr} | {
        flag: float(f"{lr * max(1, grown.get(role, 1)) ** GROWTH_POWER:.2g}")
        for flag, role in roles.items()
    }


def fit_head(model: Transformer, head: TaskHead, named: bool, seed: int, base: str = "") -> bool:
    """Returns whether the head is new. A base model that was tuned for the same task and classes
    keeps its own. `named` says that the user gave the classes' names in order."""
    if head.kind == "seq2seq":
        model.task = head
        return False
    old = model.task if model.task and model.task.kind == head.kind else None
    if old and named and old.labels == tuple(f"LABEL_{i}" for i in range(len(head.labels))):
        old = head  # transformers' placeholders get their names
    if old and sorted(old.labels) == sorted(head.labels):
        if old.labels != head.labels:
            order = [old.labels.index(label) for label in head.labels]
            for name in ("head.weight", "head_bias"):
                model.get_parameter(name).data = model.get_parameter(name).data[order]
        model.task = head
        say("keeping the base model's head")
        return False
    if model.task:
        say("the base model's head is for another task or other classes, so a new one starts")
    torch.manual_seed(seed)
    with_head(model, head)
    if base and model.head_pooler is not None:  # BERT's was pretrained, and is used if it is there
        wanted = "head_pooler.weight", "head_pooler.bias"
        stored = Naming(model).from_theirs(WeightFiles(base), wanted)
        model.load_state_dict(dict(stored), strict=False)
    return True
