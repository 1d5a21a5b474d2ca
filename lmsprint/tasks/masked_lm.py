"""Looking into a masked LM: filling masks, and measuring what it gains from distant context."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import share
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.tasks.validation import SEED, validation_pieces
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from model import Transformer, unpadded_batch

# The far-context gain masks a rare token that recurs in a piece of validation text.
PIECE = 128  # tokens in a piece, with its BOS and EOS
COMMON = 500  # this many of the commonest tokens do not count as rare
NEAR = 8  # context up to this many places from the mask is never swapped
FAR = 16  # the masked token recurs, but no nearer than this many places
MAX_PROBES = 1024
ROWS_AT_ONCE = 32

# (padded ids, which are not padding, where logits are wanted), each (rows, length) -> logits
Logits = Callable[[Tensor, Tensor, Tensor], Tensor]


def padded_logits(model: Transformer, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
    batch = unpadded_batch(ids[real], real.sum(dim=1))
    return model.logits(model(batch, keep=wanted[real].nonzero()[:, 0]))


def probes(corpus: Corpus, max_tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At most one from each piece: the piece, and a copy whose distant context is another piece's
    (N, 2, PIECE); the place that is masked in both (N,); and the true token there (N,)."""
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
        row, other = rows[i], rows[i - len(rows) // 2]  # far enough to be another document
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
    """How much a rare token's loss rises, in nats, when its distant context is swapped. A model
    that reads only nearby tokens gains 0. Empty if the text has no such token."""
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


@torch.no_grad()
def best_tokens(
    model: Transformer, tokenizer: Tokenizer, ids: np.ndarray, top_k: int
) -> list[list[tuple[int, float]]]:
    """For each mask in a text, the likeliest tokens that are not special, with probabilities."""
    tokens = torch.from_numpy(tokenizer.frame(ids))[None].to(model.embedding.weight.device)
    if 0 < (limit := model.config.learned_positions) < (length := tokens.shape[1]):
        raise InputError(f"the text has {length:,} tokens, and this model reads {limit}; cut it")
    logits = padded_logits(model, tokens, torch.ones_like(tokens).bool(), tokens == tokenizer.mask)
    ordinary = tokenizer.ordinary_ids
    scores, ranks = logits.softmax(dim=1).cpu()[:, ordinary].topk(min(top_k, len(ordinary)))
    rows = zip(ordinary[ranks.numpy()].tolist(), scores.tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def fill_masks(model: Transformer, tokenizer: Tokenizer, text: str, top_k: int) -> dict[str, Any]:
    # A mask swallows the space before it, since a word's token includes that space.
    first, *rest = re.split(rf" ?(?:\[MASK\]|{re.escape(tokenizer.special['mask'])})", text)
    pieces = [tokenizer.encode(first)]
    for part in rest:
        pieces += [np.array([tokenizer.mask]), tokenizer.encode(part)]
    ids = np.concatenate(pieces).astype(np.int64)
    masks = best_tokens(model, tokenizer, ids, top_k) if rest else []
    ids[ids == tokenizer.mask] = [candidates[0][0] for candidates in masks]
    return {
        "input": text,
        "text": tokenizer.decode(ids) if rest else text,
        "masks": [
            [{"token": tokenizer.decode([i]), "id": i, "score": score} for i, score in best]
            for best in masks
        ],
    }


def show_filled_masks(model: Transformer, tokenizer: Tokenizer, rows: np.ndarray) -> None:
    """Prints the start of a few validation rows with one word masked, and the model's guesses."""
    say("filling masks in validation text:")
    for row in rows[:: math.ceil(len(rows) / 4)]:
        length = np.append(tokenizer.is_ordinary[row[1:]], False).argmin()  # from BOS to EOS
        ids = row[1:][: min(length, 24)].astype(np.int64)
        texts = {i: tokenizer.decode(ids[i : i + 1]) for i in range(len(ids) // 2, len(ids))}
        for at in [i for i in texts if texts[i].strip().isalpha()][:1]:
            truth, ids[at] = texts[at], tokenizer.mask
            (best,) = best_tokens(model, tokenizer, ids, top_k=3)
            guesses = ", ".join(f"{tokenizer.decode([i])!r} {score:.0%}" for i, score in best)
            say(f"  {tokenizer.decode(ids)!r}\n    -> {guesses} (it was {truth!r})")
