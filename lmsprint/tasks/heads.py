"""The heads that fine-tuning puts on an encoder, and their losses.

Exports carry this file, so it imports nothing but torch, `model` and `ops`.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    INFERENCE,
    Batch,
    Extras,
    Linear,
    StepOptions,
    Transformer,
    unpadded_batch,
    with_source,
)
from ops import upcast


@dataclass(frozen=True)
class TaskHead:
    """What a fine-tuned model predicts, and how text is cut for it."""

    kind: Literal["classify", "regress", "multilabel", "tag", "qa", "seq2seq"]
    max_length: int
    labels: tuple[str, ...] = ()
    pooling: Literal["cls", "mean"] = "mean"
    fields: tuple[str, ...] = ()  # the one or two columns of text that it was trained on
    doc_stride: int = 128
    max_answer_length: int = 30  # or the most tokens that seq2seq writes
    no_answer_threshold: float | None = None  # without one, every question gets an answer
    threshold: float = 0.5  # the probability from which multilabel gives a label
    joins_unspaced: bool = False  # tag: listed words of scripts such as Chinese have no spaces

    @property
    def pooled(self) -> bool:
        """Whether it predicts for a whole text, and not for each token."""
        return self.kind in ("classify", "regress", "multilabel")


def with_head(model: Transformer, task: TaskHead | None) -> Transformer:
    """Gives the model a fresh head of one logit a label, or for question answering two logits a
    token: the answer starts here, and it ends here. seq2seq goes on predicting tokens."""
    model.task, width = task, model.config.model_dim
    if task is None or task.kind == "seq2seq":
        return model
    outputs = 2 if task.kind == "qa" else len(task.labels)
    model.head = Linear(width, outputs, role="head")
    model.head_bias = nn.Parameter(torch.zeros(outputs))
    if model.config.bert_heads:
        model.head_projection = model.head_norm = None
        model.head_pooler = Linear(width, width, bias=True) if task.pooled else None
    return model


def task_logits(
    model: Transformer,
    batch: Batch,
    starts: Tensor,
    options: StepOptions = INFERENCE,
    dropout: float = 0.0,
    extras: Extras = Extras(),
) -> Tensor:
    """Of the documents that begin at `starts`, if the task is pooled; else of all T tokens."""
    pooling = model.task.pooling if model.task.pooled else None
    hidden = model(batch, options, starts if pooling == "cls" else None, extras)
    if pooling == "mean":
        sums, lengths = document_sums(upcast(hidden), batch), batch.doc_stop - batch.doc_start
        hidden = (sums[starts] / lengths[starts, None]).to(hidden.dtype)
    if model.head_pooler is not None:
        hidden = model.head_pooler(hidden).tanh()
    hidden, head, bias = model.head_operands(hidden)
    if model.head is None:  # transformers' wrapper has put a head of its own after this
        return hidden
    head = upcast(head)
    hidden = F.dropout(hidden.to(head.dtype), dropout)
    return F.linear(hidden, head, None if bias is None else upcast(bias))


def document_logits(model: Transformer, tokens: Tensor) -> Tensor:
    """Whatever the head predicts for one document. An encoder-decoder gets it on both sides."""
    batch = unpadded_batch(tokens, torch.tensor([len(tokens)]))
    if model.encoder:
        batch = with_source(batch, batch, torch.zeros_like(tokens))
    elif model.task:
        return task_logits(model, batch, torch.tensor([0]))
    return model.logits(model(batch))


def task_loss(
    model: Transformer,
    batch: Batch,
    options: StepOptions,
    head_dropout: float = 0.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The weighted sum of the losses of classes, numbers, sets of labels, tags or answers.

    A text's target stands at its first token. For a number or several labels, the target's value
    is a row of floats. An answer's target stands at the answer's first token, and its value is the
    distance to the last.
    """
    index, labels, kind = batch.target_index, batch.target_value, model.task.kind
    if limit := model.config.learned_positions:  # which only a long row's padding can pass
        batch = batch._replace(positions=batch.positions.clamp(max=limit - 1))
    logits = task_logits(model, batch, index, options, head_dropout)
    if kind == "qa":
        log_odds = document_log_softmax(logits, batch)
        losses = -(log_odds[index, 0] + log_odds[index + labels, 1]) / 2
    elif kind == "regress":
        losses = (logits - labels).square().mean(dim=1)
    elif kind == "multilabel":
        losses = (F.softplus(logits) - logits * labels).mean(dim=1)
    else:
        logits = logits[index] if kind == "tag" else logits
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    return (losses * batch.target_weight).sum()


def document_sums(x: Tensor, batch: Batch) -> Tensor:
    """(T, channels), with each document's sum at its start."""
    return torch.zeros_like(x).index_add(0, batch.doc_start.long(), x)


def document_log_softmax(x: Tensor, batch: Batch) -> Tensor:
    """Over the tokens of each document, for each channel of (T, channels)."""
    start = batch.doc_start.long()
    tops = x.detach().scatter_reduce(0, start[:, None].expand_as(x), x.detach(), "amax")
    x = x - tops[start]
    return x - document_sums(x.exp(), batch)[start].log()
