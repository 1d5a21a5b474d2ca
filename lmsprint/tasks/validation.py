"""The validation loss that speedruns are scored by. A recipe may change anything but this file."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from data import BatchShape, Rows, share, to_device
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.text.corpus import Corpus
from model import Batch, StepOptions, Transformer
from ops import logit_chunks

MASK_RATE = 0.15
SEED = 1234


def validation_pieces(corpus: Corpus, max_tokens: int, room: int) -> list[np.ndarray]:
    """Pieces of at most `room` tokens, each from one document, without BOS and EOS."""
    tokenizer, stream = corpus.tokenizer, corpus.valid.read(0, max_tokens)
    special = np.flatnonzero((stream == tokenizer.bos_id) | (stream == tokenizer.eos_id)).tolist()
    return [
        stream[start : min(start + room, stop)]
        for before, stop in itertools.pairwise([-1, *special, len(stream)])
        for start in range(before + 1, stop, room)
    ]


def pack(lengths: Sequence[int], row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Place whole examples of these lengths in rows, in order. Returns the flat place of each of
    their tokens, and `is_start` (rows, row_length), in which a row's padding is a document too."""
    starts, at = [], 0
    for length in lengths:
        if at % row_length + length > row_length:
            at += -at % row_length
        starts.append(at)
        at += length
    is_start = np.zeros(at + -at % row_length + 1, bool)
    is_start[starts] = is_start[np.add(starts, lengths)] = True
    shifts = np.add(starts, lengths) - np.cumsum(lengths)  # the padding before each example
    places = np.arange(sum(lengths)) + np.repeat(shifts, lengths)
    return places, is_start[:-1].reshape(-1, row_length)


def validation_rows(corpus: Corpus, max_tokens: int, length: int, keep_tails: bool) -> Rows:
    """Pieces of at most `length` tokens with their BOS and EOS, masked by a fixed seed."""
    tokenizer = corpus.tokenizer
    room = length - tokenizer.num_special_tokens(1)
    pieces = validation_pieces(corpus, max_tokens, room)
    if not keep_tails:
        whole = [piece for piece in pieces if len(piece) == room]
        if 2 * room * len(whole) >= sum(map(len, pieces)):
            pieces = whole
        else:
            say(f"most validation text is in pieces shorter than {room} tokens, so those count too")
    text = np.concatenate([np.zeros(0, np.int64), *map(tokenizer.frame, pieces)])
    ordinary = np.flatnonzero(tokenizer.is_ordinary[text])
    if not len(ordinary):
        raise InputError(
            f"{corpus.valid.shards[0].path} has no text to validate on; give --valid_data"
        )
    order = np.random.PCG64(SEED).random_raw(len(ordinary)).argsort(kind="stable")
    chosen = ordinary[order[: math.ceil(MASK_RATE * len(ordinary))]]

    places, is_start = pack([len(piece) + length - room for piece in pieces], length)
    labels, weights = np.zeros(is_start.shape, np.int32), np.zeros(is_start.shape, np.float32)
    labels.flat[places], weights.flat[places[chosen]] = text, 1
    return Rows(np.where(weights > 0, tokenizer.mask, labels), is_start, labels, weights)


def validation_batches(rows: Rows, tokens_per_batch: int, world: World) -> list[Batch]:
    """This rank's share, in micro-batches of a single shape."""
    own = share(range(len(rows.tokens)), world)
    rows, length = rows.take(own.start, own.stop), rows.tokens.shape[1]
    shape = BatchShape(max(1, min(len(own), tokens_per_batch // length)), length, ())
    counts = [rows.weights[i : i + shape.rows].sum() for i in range(0, len(own), shape.rows)]
    targets_per_row = math.ceil(max([1, *counts]) / shape.rows)
    return replace(shape, targets_per_row=(targets_per_row,)).batches(rows)


def digest(batches: Sequence[Batch], world: World) -> str:
    """Of all that `evaluate` feeds and scores, so two losses compare only if their digests match.
    It sums a hash for each scored document, which no division among ranks and batches changes."""
    total = 0
    for batch in batches:
        tokens, positions, doc_start, doc_stop, *slots = (x.numpy() for x in batch[:7])
        targets = np.stack(slots, axis=1)[slots[2] != 0].astype(np.float64)  # place, id, weight
        starts, firsts = np.unique(doc_start[targets[:, 0].astype(int)], return_index=True)
        for start, own in zip(starts, np.split(targets, firsts[1:]), strict=False):
            inside = slice(start, doc_stop[start])
            parts = [tokens[inside], positions[inside], own - [start, 0, 0]]
            if source := batch.encoder_input:
                its_source = slice(source.source_start[start], source.source_stop[start])
                parts.append(source.source.tokens[its_source].numpy())
            hashed = hashlib.sha256(b"|".join(x.astype(np.float64).tobytes() for x in parts))
            total += int.from_bytes(hashed.digest()[:8], "little")
    return f"{sum(world.gather(total)) % 2**64:016x}"


@torch.no_grad()
def evaluate(model: Transformer, batches: list[Batch], world: World) -> float:
    """Mean cross-entropy at the targets, at full attention windows. It is taken from the logits,
    so nothing that a recipe adds to its loss counts. Ranks may have unequal shares."""
    sums = torch.zeros(2, dtype=torch.float64, device=world.device)
    for batch in (to_device(batch, world.device) for batch in batches):
        keep = None if batch.encoder_input else batch.target_index  # seq2seq: all are targets
        hidden = model(batch, StepOptions(), keep)
        for rows in logit_chunks(hidden, model.embedding.weight):
            labels, weights = batch.target_value[rows], batch.target_weight[rows]
            losses = F.cross_entropy(model.logits(hidden[rows]), labels, reduction="none")
            sums += torch.stack([(losses * weights).sum(), weights.sum()])
    loss, weight = map(sum, zip(*world.gather(sums.tolist()), strict=True))
    return loss / weight if weight else math.nan
