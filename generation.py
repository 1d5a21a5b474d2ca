"""Writing text with an encoder-decoder, several sources at a time, with a key-value cache."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from denoisers import Control
from errors import InputError
from flags import require_fraction, require_positive
from layers import Cache
from model import Batch, Transformer, unpadded_batch, with_source

SOURCES_AT_ONCE = 16


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int | None = None  # by default a tuned model's target length, or 64
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_k: int | None = None  # sample among this many at most; or the candidates shown for a mask
    top_p: float = 1.0  # and among the fewest that have this probability together
    seed: int = 0  # of the sampling

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens", "top_k", "top_p")
        require_fraction(self, "top_p")

    def pick(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self.temperature < 1e-6:
            return logits.argmax(dim=1)
        best, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]), dim=1)
        odds = ((best - best[:, :1]) / self.temperature).softmax(dim=1)
        odds = odds * (odds.cumsum(dim=1) - odds < self.top_p)
        return ids.gather(1, odds.multinomial(1, generator=generator))[:, 0]


@torch.no_grad()
def generate(
    model: Transformer, control: Control, sources: Sequence[np.ndarray], sampling: Sampling
) -> Iterator[np.ndarray]:
    """For each framed source, the ids written before the end token."""
    device = model.embedding.weight.device
    most = sampling.max_new_tokens or (model.task.max_answer_length if model.task else 64)
    generator = torch.Generator(device).manual_seed(sampling.seed)
    for at in range(0, len(sources), SOURCES_AT_ONCE):
        some = sources[at : at + SOURCES_AT_ONCE]
        lengths = torch.tensor([len(ids) for ids in some], device=device)
        source = unpadded_batch(torch.from_numpy(np.concatenate(some)).long().to(device), lengths)
        index = torch.arange(len(some), device=device)
        starts, none = (index * most).int(), index[:0]
        cache = Cache(len(some) * most, index)
        written = torch.full_like(index, control.start)[:, None]  # (sources, tokens so far)
        for position in range(most):
            positions, cache.slots = torch.full_like(index, position), index * most + position
            batch = Batch(written[:, -1], positions, starts, starts + most, none, none, none)
            batch = with_source(batch, source, index)
            hidden = model.encode(
                batch, model.geometry(batch, flex=False, cache=cache), cache=cache
            )
            picked = sampling.pick(model.logits(hidden)[:, : control.tokenizer.size], generator)
            written = torch.cat([written, picked[:, None]], dim=1)
            if (written == control.end).any(dim=1).all():
                break
        for ids in written[:, 1:].cpu().numpy():
            yield ids[: np.append(ids == control.end, True).argmax()]


def as_text(ids: np.ndarray, control: Control, goes_on: bool = False) -> str:
    """Some tokenizers drop the space that starts a text, so a later part follows a word."""
    tokenizer = control.tokenizer
    before = tokenizer.encode("a" if goes_on else "")
    whole = tokenizer.decode([*before, *ids[tokenizer.is_ordinary[ids]]])
    return whole.removeprefix(tokenizer.decode(before))


def complete(
    model: Transformer, control: Control, texts: Sequence[str], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    """Fills each [MASK] of a text with a span, or continues a text that has none."""
    parts = [re.split(r" ?\[MASK\]", text) for text in texts]
    if (masks := max(map(len, parts), default=1) - 1) >= len(control.sentinels) and masks:
        raise InputError(
            f"this model fills {max(0, len(control.sentinels) - 1)} masks a text at most"
        )
    sources = []
    for clean in parts:
        pieces = [control.tokenizer.encode(part) for part in clean]
        if len(clean) > 1:  # in training, a source of spans always ends in a sentinel
            count = len(clean) - (clean[-1] == "")
            pieces = [np.append(pieces[i], control.sentinels[i]) for i in range(count)]
        sources.append(control.source(np.concatenate(pieces), "R" if len(clean) > 1 else "S"))
    for text, clean, ids in zip(
        texts, parts, generate(model, control, sources, sampling), strict=True
    ):
        if len(clean) == 1:
            yield {"input": text, "text": as_text(ids, control, goes_on=True)}
            continue
        runs = np.split(ids, np.flatnonzero(np.isin(ids, control.sentinels)))[1:]
        by_sentinel = {run[0]: as_text(run, control, goes_on=True) for run in reversed(runs)}
        spans = [by_sentinel.get(sentinel, "") for sentinel in control.sentinels[: len(clean) - 1]]
        filled = "".join(part + span for part, span in zip(clean, [*spans, ""], strict=True))
        yield {"input": text, "text": filled, "spans": spans}
