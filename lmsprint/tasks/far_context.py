"""What a rare token gains from distant text. A model that reads only its neighbours gains 0."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import share
from lmsprint.devices import World
from lmsprint.errors import say
from lmsprint.tasks.validation import SEED, validation_pieces
from lmsprint.text.corpus import Corpus
from model import Transformer, unpadded_batch

PIECE = 128  # tokens, with the marks
COMMON = 500  # so many of the commonest tokens are never asked for
NEAR = 8  # text up to this many places away is never swapped
FAR = 16  # the token recurs, but no nearer than this
MAX_PROBES = 1024
ROWS_AT_ONCE = 32

# Takes padded ids, which of them are real, and which are wanted: each (rows, length).
Logits = Callable[[Tensor, Tensor, Tensor], Tensor]


def padded_logits(model: Transformer, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
    batch = unpadded_batch(ids[real], real.sum(dim=1))
    return model.logits(model(batch, keep=wanted[real].nonzero()[:, 0]))


def probes(corpus: Corpus, max_tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At most one from each piece: the piece and its twin with another's distant text (N, 2,
    PIECE), the place that is masked in both (N,), and the token that stood there (N,)."""
    tokenizer = corpus.tokenizer
    room = PIECE - tokenizer.num_special_tokens(1)
    whole = [piece for piece in validation_pieces(corpus, max_tokens, room) if len(piece) == room]
    rows = np.array([tokenizer.frame(piece) for piece in whole], np.int64).reshape(-1, PIECE)
    rare = tokenizer.is_ordinary.copy()
    counts = np.bincount(rows.ravel(), minlength=len(rare)) * rare
    rare[np.argsort(-counts, kind="stable")[:COMMON]] = False
    distance = np.abs(np.arange(PIECE) - np.arange(PIECE)[:, None])
    bits = np.random.PCG64(SEED).random_raw(len(rows))
    texts, places, labels = [], [], []
    for i in bits.argsort(kind="stable")[: MAX_PROBES if len(rows) > 1 else 0]:
        row, other = rows[i], rows[i - len(rows) // 2]  # far enough for another document's
        same = (row == row[:, None]) & (distance > 0)
        fit = np.flatnonzero(rare[row] & same.any(axis=1) & ~(same & (distance < FAR)).any(axis=1))
        if len(fit):
            place = fit[int(bits[i]) % len(fit)]
            both = np.stack([row, np.where(distance[place] <= NEAR, row, other)])
            texts.append(np.where(distance[place] == 0, tokenizer.mask, both))
            places.append(place)
            labels.append(row[place])
    return np.array(texts), np.array(places), np.array(labels)


@torch.no_grad()
def far_context(
    model: Transformer | Logits, corpus: Corpus, max_tokens: int, world: World
) -> dict[str, float]:
    """The mean gain in nats, as a metric; or none, if the text has nothing to ask."""
    texts, places, labels = (
        torch.from_numpy(array).to(world.device) for array in probes(corpus, max_tokens)
    )
    if not len(labels):
        say(f"no far-context gain: no rare token recurs in a validation piece of {PIECE} tokens")
        return {}
    logits = partial(padded_logits, model) if isinstance(model, Transformer) else model
    own, gain = share(range(len(labels)), world), 0.0
    for first in own[:: ROWS_AT_ONCE // 2]:
        part = slice(first, min(first + ROWS_AT_ONCE // 2, own.stop))
        ids = texts[part].flatten(0, 1)
        wanted = F.one_hot(places[part].repeat_interleave(2), PIECE).bool()
        scores = logits(ids, torch.ones_like(wanted), wanted).float()
        losses = F.cross_entropy(scores, labels[part].repeat_interleave(2), reduction="none")
        gain += (losses[1::2] - losses[::2]).sum().item()
    return {"far_context": sum(world.gather(gain)) / len(labels)}
