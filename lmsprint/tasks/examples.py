"""Whole examples, packed into rows for training and into one run of tokens for inference."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from data import SHUFFLE, BatchShape, Rows, shuffled
from lmsprint.tasks.cache import Stored
from lmsprint.tasks.flops import flops_per_token
from lmsprint.tasks.heads import task_logits
from model import StepOptions, Transformer, unpadded_batch

OPEN_ROWS = 16  # that an example may still join; more would fill them no better
INFERENCE_TOKENS = {"cpu": 2**11, "cuda": 2**15}


class Example(NamedTuple):
    """One framed document and its one target, as `Batch` describes it. An array of values stands
    for as many targets, from `place` on."""

    tokens: np.ndarray
    value: Any = 0
    place: int = 0
    weight: float = 1.0


def _row_numbers(lengths: Iterable[int], row_length: int) -> Iterator[int]:
    """An example joins the fullest open row that has room for it."""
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
    """The indices in each row."""
    rows: dict[int, list[int]] = {}
    for index, row in enumerate(_row_numbers(lengths, row_length)):
        rows.setdefault(row, []).append(index)
    return list(rows.values())


class ExampleReader:
    """Rows are laid out once, so all epochs have equally many. Each epoch shuffles them, and deals
    the examples anew among the places of their length."""

    def __init__(self, examples: Sequence[Example], row_length: int, seed: int):
        self.examples, self.row_length, self.seed = examples, row_length, seed
        self.lengths = self._lengths()
        order = self._random_keys(-1).argsort(kind="stable")
        rows = np.fromiter(_row_numbers(map(int, self.lengths[order]), row_length), np.int64)
        sizes = np.bincount(rows)
        self.rows_per_epoch, self.most_per_row = len(sizes), int(sizes.max(initial=1))
        self._places, self._starts = (
            order[rows.argsort(kind="stable")],
            np.append(0, sizes.cumsum()),
        )
        self._filled = np.bincount(rows, self.lengths[order]).astype(np.int64)
        self._epoch, self._dealt = -1, order

    def _lengths(self) -> np.ndarray:
        if isinstance(self.examples, Stored):  # which saves reading them
            return self.examples.lengths
        return np.array([len(example.tokens) for example in self.examples])

    def _random_keys(self, epoch: int) -> np.ndarray:
        return np.random.PCG64([self.seed, SHUFFLE, epoch + 1, 1]).random_raw(len(self.lengths))

    def chosen(self, row: int) -> list[Example]:
        """The examples of a row, which is numbered through the whole run."""
        epoch, index = divmod(row, self.rows_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._dealt = epoch, np.empty(len(self.lengths), np.int64)
            anew = np.lexsort((self._random_keys(epoch), self.lengths))
            self._dealt[self.lengths.argsort(kind="stable")] = anew
        (index,) = shuffled(np.array([index]), self.rows_per_epoch, self.seed, epoch)
        places = self._places[self._starts[index] : self._starts[index + 1]]
        return [self.examples[i] for i in self._dealt[places]]

    def tokens(self, rows: range) -> int:
        """Of the examples in these rows, without the rows' unused tails."""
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
                made.tokens[i, at : at + len(tokens)], made.opens[i, at] = tokens, True
                targets = slice(at + place, at + place + np.size(value))
                made.labels[i, targets], made.weights[i, targets] = value, weight
                at += len(tokens)
            made.opens[i, at : at + 1] = True  # the unused tail is a document too
        return made

    def shape(self, rows: int) -> BatchShape:
        by_token = self.examples and isinstance(self.examples[0].value, np.ndarray)
        return BatchShape(
            rows, self.row_length, (self.row_length if by_token else self.most_per_row,)
        )

    def flops_per_token(self, model: Transformer, options: StepOptions) -> float:
        length = float(np.average(self.lengths, weights=self.lengths))  # that a token lies in
        return flops_per_token(model, 1.0, length, options)


def _runs(documents: Sequence[np.ndarray], tokens: int) -> Iterator[Sequence[np.ndarray]]:
    start = size = 0
    for stop, document in enumerate(documents, 1):
        if (size := size + len(document)) >= tokens or stop == len(documents):
            yield documents[start:stop]
            start, size = stop, 0


@torch.no_grad()
def infer(model: Transformer, documents: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """For each framed document, its labels' logits; or each token's, if the task is not pooled."""
    device = model.embedding.weight.device
    for run in _runs(documents, INFERENCE_TOKENS[device.type]):
        lengths = torch.tensor([len(document) for document in run], device=device)
        batch = unpadded_batch(torch.from_numpy(np.concatenate(run)).long().to(device), lengths)
        logits = task_logits(model, batch, lengths.cumsum(0) - lengths).cpu()
        per_token = model.task is not None and not model.task.pooled
        yield from (x.numpy() for x in (logits.split(lengths.tolist()) if per_token else logits))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Along the first axis."""
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=0)
