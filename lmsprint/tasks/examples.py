"""Whole examples, packed into rows for training and into one run of tokens for inference."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from data import SHUFFLE, BatchShape, Rows, shuffled
from lmsprint.errors import InputError
from lmsprint.tasks.cache import Stored
from lmsprint.tasks.flops import flops_per_token
from lmsprint.tasks.heads import task_logits
from lmsprint.tokenizer import Tokenizer
from model import Batch, StepOptions, Transformer, unpadded_batch

OPEN_ROWS = 16  # rows that an example may still join; more would pack no better
INFERENCE_TOKENS = {"cpu": 2**10, "cuda": 2**15}
MAX_WINDOWED = 2**22  # characters in a text that is read whole, in windows


class Example(NamedTuple):
    """One document with its special tokens, and its target: the `value` to predict at the token
    `place`. An array of values stands for as many targets, from `place` on."""

    tokens: np.ndarray
    value: Any = 0
    place: int = 0
    weight: float = 1.0


def ids_to_truncate(tokenizer: Tokenizer, text: str, most: int) -> np.ndarray:
    """The text's ids. Of a longer text than `most` tokens, only one more than truncation keeps, so
    that a huge text takes little memory."""
    ids = np.zeros(0, np.uint32)
    for part in tokenizer.parts([text]):
        ids = tokenizer.truncate(np.concatenate([ids, tokenizer.encode(part)]), most + 1)
        if len(ids) > most and tokenizer.settings.get("truncation_side") != "left":
            break
    return ids


def check_windowed(text: str, where: str) -> None:
    if len(text) > MAX_WINDOWED:
        raise InputError(f"{where}: over {MAX_WINDOWED:,} characters in one text; split it")


def _row_numbers(lengths: Iterable[int], row_length: int) -> Iterator[int]:
    """Best-fit packing: an example joins the fullest open row that has room for it."""
    room: dict[int, int] = {}
    unused = itertools.count()
    for length in lengths:
        fitting = [row for row in room if room[row] >= length]
        if not fitting:
            if len(room) == OPEN_ROWS:
                del room[min(room, key=room.__getitem__)]
            fitting = [next(unused)]
            room[fitting[0]] = row_length
        row = min(fitting, key=room.__getitem__)
        room[row] -= length
        yield row


def fill_rows(lengths: Sequence[int], row_length: int) -> list[list[int]]:
    """The indices of the examples in each row."""
    rows: dict[int, list[int]] = {}
    for index, row in enumerate(_row_numbers(lengths, row_length)):
        rows.setdefault(row, []).append(index)
    return list(rows.values())


class ExampleReader:
    """Rows are packed once, so every epoch has the same number of them. Each epoch shuffles the
    rows, and shuffles the examples among the slots of their own length."""

    def __init__(self, examples: Sequence[Example], row_length: int, seed: int):
        self.examples, self.row_length, self.seed = examples, row_length, seed
        self.lengths = self._lengths()
        order = self._random_keys(-1).argsort(kind="stable")
        rows = np.fromiter(_row_numbers(map(int, self.lengths[order]), row_length), np.int64)
        sizes = np.bincount(rows)
        self.rows_per_epoch, self.most_per_row = len(sizes), int(sizes.max(initial=1))
        self._places = order[rows.argsort(kind="stable")]  # the slots, row by row
        self._starts = np.append(0, sizes.cumsum())  # of each row, in `_places`
        self._filled = np.bincount(rows, self.lengths[order]).astype(np.int64)
        self._epoch, self._dealt = -1, order

    def _lengths(self) -> np.ndarray:
        if isinstance(self.examples, Stored):  # its lengths need no reading
            return self.examples.lengths
        return np.array([len(example.tokens) for example in self.examples])

    def _random_keys(self, epoch: int) -> np.ndarray:
        return np.random.PCG64([self.seed, SHUFFLE, epoch + 1, 1]).random_raw(len(self.lengths))

    def chosen(self, row: int) -> list[Example]:
        """The examples in a row. Rows are numbered through the whole run, across epochs."""
        epoch, index = divmod(row, self.rows_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._dealt = epoch, np.empty(len(self.lengths), np.int64)
            anew = np.lexsort((self._random_keys(epoch), self.lengths))
            self._dealt[self.lengths.argsort(kind="stable")] = anew
        (index,) = shuffled(np.array([index]), self.rows_per_epoch, self.seed, epoch)
        places = self._places[self._starts[index] : self._starts[index + 1]]
        return [self.examples[i] for i in self._dealt[places]]

    def tokens(self, rows: range) -> int:
        """How many tokens these rows hold, without their padding."""
        epochs, places = np.divmod(np.arange(rows.start, rows.stop), self.rows_per_epoch)
        orders = (
            shuffled(places[epochs == epoch], self.rows_per_epoch, self.seed, epoch)
            for epoch in np.unique(epochs).tolist()
        )
        return sum(int(self._filled[order].sum()) for order in orders)

    def read(self, rows: range) -> Rows:
        shape = len(rows), self.row_length
        made = Rows(*(np.zeros(shape, dtype) for dtype in (np.int64, bool, np.int64, np.float32)))
        for i, row in enumerate(rows):
            at = 0
            for tokens, value, place, weight in self.chosen(row):
                made.tokens[i, at : at + len(tokens)], made.is_start[i, at] = tokens, True
                targets = slice(at + place, at + place + np.size(value))
                made.labels[i, targets], made.weights[i, targets] = value, weight
                at += len(tokens)
            made.is_start[i, at : at + 1] = True  # the padding is a document too
        return made

    def shape(self, rows: int) -> BatchShape:
        by_token = self.examples and isinstance(self.examples[0].value, np.ndarray)
        targets = self.row_length if by_token else self.most_per_row
        return BatchShape(rows, self.row_length, (targets,))

    def flops_per_token(self, model: Transformer, options: StepOptions) -> float:
        length = float(np.average(self.lengths, weights=self.lengths))  # of a token's document
        return flops_per_token(model, 1.0, length, options)


def packed(documents: Sequence[np.ndarray], device: torch.device) -> Batch:
    """For inference: the documents end to end, with no padding and no targets."""
    lengths = torch.tensor([len(ids) for ids in documents], device=device)
    return unpadded_batch(torch.from_numpy(np.concatenate(documents)).long().to(device), lengths)


def _chunks(documents: Sequence[np.ndarray], tokens: int) -> Iterator[Sequence[np.ndarray]]:
    start = size = 0
    for stop, document in enumerate(documents, 1):
        if (size := size + len(document)) >= tokens or stop == len(documents):
            yield documents[start:stop]
            start, size = stop, 0


@torch.inference_mode()
def infer(model: Transformer, documents: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each document, its labels' logits; or each token's, if the task is not pooled."""
    device = model.embedding.weight.device
    for chunk in _chunks(documents, INFERENCE_TOKENS[device.type]):
        batch = packed(chunk, device)
        logits = task_logits(model, batch, (batch.positions == 0).nonzero()[:, 0]).cpu()
        by_document = logits if model.task.pooled else logits.split(list(map(len, chunk)))
        yield from (own.numpy() for own in by_document)
