"""Runs one document through our model or through transformers', so that they can be compared."""

from typing import Any

import torch
from torch import Tensor

from lmsprint.tasks.heads import task_logits
from model import Batch, Transformer, unpadded_batch, with_source


def one_document(model: Transformer, tokens: Tensor) -> Batch:
    batch = unpadded_batch(tokens, torch.tensor([len(tokens)]))
    return with_source(batch, batch, torch.zeros_like(tokens)) if model.encoder else batch


def document_logits(model: Transformer, tokens: Tensor) -> Tensor:
    """Whatever the head predicts. An encoder-decoder gets the document on both sides."""
    batch = one_document(model, tokens)
    if model.task and not model.encoder:
        return task_logits(model, batch, torch.tensor([0]))
    return model.logits(model(batch))


def transformers_logits(theirs: Any, tokens: Tensor, **inputs: Tensor) -> Tensor:
    """As `document_logits`, for a model that transformers has built."""
    out = theirs(tokens[None], **{name: value[None] for name, value in inputs.items()})
    return out.logits[0] if "logits" in out else torch.cat(out[:2]).T
