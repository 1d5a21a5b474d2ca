"""Sources and targets, each side packed end to end into micro-batches of one static shape."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from model import Batch, EncoderInput

GRAIN = 64  # tokens; a side's capacity is a multiple of this


class Pairs(NamedTuple):
    """Examples end to end. The examples of one row are never split between micro-batches."""

    source: np.ndarray
    source_lengths: np.ndarray
    target: np.ndarray
    target_lengths: np.ndarray
    rows: np.ndarray  # each example's row, ascending

    def take(self, start: int, stop: int) -> "Pairs":
        """The examples of these rows, which are numbered from 0 again."""
        own = (self.rows >= start) & (self.rows < stop)
        return Pairs(
            self.source[own.repeat(self.source_lengths)],
            self.source_lengths[own],
            self.target[own.repeat(self.target_lengths)],
            self.target_lengths[own],
            self.rows[own] - start,
        )

    def totals(self) -> np.ndarray:
        """(2, rows + 1): the tokens of each side that come before each row."""
        sides = self.source_lengths, self.target_lengths
        sizes = np.stack([np.bincount(self.rows + 1, lengths, minlength=1) for lengths in sides])
        return sizes.astype(np.int64).cumsum(axis=1)

    def with_next_sources(self) -> "Pairs":
        """Each target with another example's source."""
        source = np.roll(self.source, -self.source_lengths[:1].sum())
        return self._replace(source=source, source_lengths=np.roll(self.source_lengths, -1))


def _side(tokens: np.ndarray, lengths: np.ndarray, size: int) -> tuple[Batch, np.ndarray]:
    """The sources or the targets as a batch of `size` tokens, and the example of each token. The
    padding is one more document."""
    lengths = np.append(lengths, size - len(tokens))
    example, stops = np.arange(len(lengths)).repeat(lengths), lengths.cumsum().astype(np.int32)
    start, none = (stops - lengths.astype(np.int32))[example], np.zeros(0, np.int64)
    padded = np.pad(tokens.astype(np.int64), (0, lengths[-1]))
    positions = np.arange(size, dtype=np.int32) - start
    arrays = padded, positions, start, stops[example], none, none, none
    return Batch._make([*map(torch.from_numpy, arrays), None, None]), example


@dataclass(frozen=True)
class PairShape:
    rows: int
    source_size: int
    target_size: int
    start: int  # the id that the decoder reads first

    @classmethod
    def fitting(cls, sample: Pairs, rows: int, least: int, start: int) -> "PairShape":
        """Sized for the largest `rows` consecutive rows in a sample, plus 1%: a rank that needs
        a second micro-batch keeps all the others waiting. No single row may exceed `least`."""
        totals = sample.totals()
        run = min(rows, totals.shape[1] - 1)
        largest = (totals[:, run:] - totals[:, : totals.shape[1] - run]).max(axis=1)
        largest = (largest + largest // 100).clip(min=least)
        source_size, target_size = (largest + -largest % GRAIN).tolist()
        return cls(rows, source_size, target_size, start)

    def batches(self, pairs: Pairs) -> list[Batch]:
        """A rare row that does not fit starts another micro-batch, so nothing is dropped."""
        totals, batches, first = pairs.totals(), [], 0
        while first < totals.shape[1] - 1:
            sizes = totals[:, first + 1 :][:, : self.rows] - totals[:, first : first + 1]
            count = int(((sizes[0] <= self.source_size) & (sizes[1] <= self.target_size)).sum())
            assert count > 0, "the objective made a longer row than it declared"
            if sizes[1, count - 1]:
                batches.append(self._batch(pairs.take(first, first + count)))
            first += count
        return batches

    def examples(self) -> list[Batch]:
        sizes = np.array([self.source_size, self.target_size]) // self.rows
        source, target = (np.zeros(size * self.rows, np.int64) for size in sizes)
        lengths = sizes[:, None].repeat(self.rows, axis=1)
        return [self._batch(Pairs(source, lengths[0], target, lengths[1], np.arange(self.rows)))]

    def _batch(self, pairs: Pairs) -> Batch:
        source, source_example = _side(pairs.source, pairs.source_lengths, self.source_size)
        target, example = _side(pairs.target, pairs.target_lengths, self.target_size)
        # Padding cross-attends to the last source token, as every query must see some key.
        stops = pairs.source_lengths.cumsum()
        first = np.append(stops - pairs.source_lengths, stops[-1] - 1).astype(np.int32)
        stop = np.append(stops, stops[-1]).astype(np.int32)
        rows = np.append(pairs.rows, self.rows)
        weights = np.bincount(pairs.rows, pairs.target_lengths, self.rows + 1).astype(np.float32)
        arrays = first[example], stop[example], rows[example], rows[source_example], weights
        return target._replace(
            tokens=target.tokens.roll(1).masked_fill(target.positions == 0, self.start),
            target_index=torch.arange(self.target_size),
            target_value=target.tokens,
            target_weight=torch.from_numpy(example < len(pairs.rows)).float(),
            encoder_input=EncoderInput._make([source, *map(torch.from_numpy, arrays)]),
        )
