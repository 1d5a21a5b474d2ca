"""What tuning an encoder or an encoder-decoder takes from its base model: sizes, rates, a head."""

import math
import statistics
from typing import Any

import torch

from lmsprint.errors import InputError, say
from lmsprint.hf import loading
from lmsprint.training.optimizer_flags import gentle_rate
from model import ModelConfig, Role, TaskHead, Transformer

GROWTH_POWER = 1.5
HEAD_BOOST = 10  # of a new head's rate


def lengths(values: dict[str, Any], given: dict[str, Any]) -> dict[str, int]:
    """Those of the sizes that the user left out follow those that were given."""
    task, usual = given.get("task"), given.get("row_length") or values["row_length"]
    target = given.get("max_answer_length", min(128, usual // 4)) if task == "seq2seq" else 0
    room = usual - (target if "row_length" in given else min(target, usual // 4))
    longest = given.get("max_length", min(max(8, room), 384 if task == "qa" else 512))
    row = given.get("row_length") or max(longest + target, usual)
    batch = given.get("batch_size") or row * math.ceil(values["batch_size"] / row)
    if batch < longest + target:
        raise InputError(
            "--batch_size counts tokens, not examples, and an example may have "
            f"{longest + target}; "
            "raise it, or lower --max_length"
        )
    if "row_length" not in given:
        row = batch // next(
            rows for rows in range(max(1, batch // row), 0, -1) if batch % rows == 0
        )
    sizes = {"row_length": row, "batch_size": batch, "max_length": longest}
    return sizes | {"doc_stride": min(128, longest // 3), "max_answer_length": target or 30}


def inherited(given: dict[str, Any]) -> dict[str, Any]:
    """A base model that was tuned here for the same task goes on cutting text as it did."""
    head = loading.load_task(given["base_model"]) if given.get("base_model") else None
    if (
        head is None
        or head.kind != given.get("task", "classify")
        or {"max_length", "row_length"} & set(given)
    ):
        return {}
    return {name: getattr(head, name) for name in ("max_length", "doc_stride", "max_answer_length")}


def growth(name: str, config: ModelConfig) -> dict[Role, float]:
    """How many times their initial size the weights of one of our own models are."""
    if config.family or config.init != "uniform":
        return {}
    model, first = loading.load_model(name, needs_head=False)[0], 0.5 * config.model_dim**-0.5
    sizes: dict[Role, list[float]] = {"hidden": [], "embedding": []}
    for key, role in model.roles().items():
        sizes.get(role, []).append(model.get_parameter(key).square().mean().sqrt().item())
    return {role: statistics.median(own) / first for role, own in sizes.items()}


def default_rates(name: str, config: ModelConfig) -> dict[str, float]:
    """Muon's pretraining leaves weights several times their first size, and a step must match."""
    rate, grown = gentle_rate(config), growth(name, config)
    roles: dict[str, Role] = {"lr_hidden": "hidden", "lr_embed": "embedding", "lr_scalar": "scalar"}
    return {"lr_head": rate if config.encoder_layers else HEAD_BOOST * rate} | {
        flag: float(f"{rate * max(1, grown.get(role, 1)) ** GROWTH_POWER:.2g}")
        for flag, role in roles.items()
    }


def fit_head(model: Transformer, head: TaskHead, named: bool, seed: int) -> bool:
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
    model.replace_head(head)
    return True
