"""From token shards to packed batches on the device.

    1. Shards: their format (see docs/formats.md), and a stream over many of them.
    2. Steps: which rows of the stream each one reads, and their noise.
    3. Batches: rows packed into a few static shapes, and loaded ahead of time.

A step is a function of the seed and the step number alone. So a resume needs no loader state,
and any number of ranks reads the same rows.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from lmsprint.devices import World
from lmsprint.errors import InputError
from lmsprint.flags import require_positive
from lmsprint.shards import TokenStream
from lmsprint.tokenizer import Tokenizer
from model import Batch, VocabSample
from ops import Borders

# ------------------------------ 2. Steps

Item = TypeVar("Item")
SHUFFLE, NOISE, VOCAB_SAMPLE, DROPOUT, DENOISER = range(5)  # independent uses of one seed
MAX_CAPACITIES = 3
PREFETCHED_STEPS = 2


class Rows(NamedTuple):
    """What an objective makes of some rows of text. All are (rows, row_length)."""

    tokens: np.ndarray
    opens: np.ndarray  # true where a document starts; every row starts one
    labels: np.ndarray
    weights: np.ndarray  # zero where there is nothing to predict
    positions: np.ndarray | None = None  # by default they count from each document's start

    def take(self, start: int, stop: int) -> "Rows":
        return Rows._make(None if array is None else array[start:stop] for array in self)

    def filled_to(self, count: int) -> "Rows":
        """With rows that weigh nothing."""
        more = (0, count - len(self.tokens)), (0, 0)
        return Rows._make(None if array is None else np.pad(array, more) for array in self)


@dataclass(frozen=True)
class StepFlags:
    num_steps: int = 1000  # optimizer steps; 0 only validates and exports
    epochs: float | None = None  # in place of --num_steps: passes over the training data
    max_epochs: float | None = None  # shorten the run and its schedules to this many passes at most
    row_length: int = 1024  # tokens in a row; longer documents are split
    batch_size: int = 2**19  # tokens a step, over all ranks; a multiple of --row_length
    batch_size_start: int | None = None  # grow to --batch_size in equal stages of this size
    grad_accum_per_device: int | None = None  # micro-batches a rank; by default as few as fit
    batch_ramp_tokens: int | None = field(default=None, kw_only=True)  # end that growth after these
    batch_size_increment: int | None = field(default=None, kw_only=True)  # then grow by this much
    first_row: int | None = field(default=None, kw_only=True)  # else where --base_model stopped

    def __post_init__(self) -> None:
        require_positive(
            self, "epochs", "max_epochs", "batch_size", "batch_size_start", "grad_accum_per_device"
        )
        if self.row_length < 3:
            raise InputError("--row_length must be at least 3, to hold a token between two marks")
        start = self.batch_size_start or self.batch_size
        if self.batch_ramp_tokens or self.batch_size_increment:
            self._check_ramp(start, self.batch_size_increment or start)
        elif (
            self.batch_size % self.row_length or start % self.row_length or self.batch_size % start
        ):
            through = f"--batch_size_start {start}, and that of " if self.batch_size_start else ""
            raise InputError(
                f"--batch_size {self.batch_size} must be a multiple of {through}--row_length "
                f"{self.row_length}"
            )

    def _check_ramp(self, start: int, increment: int) -> None:
        if not (self.batch_size_start and self.batch_ramp_tokens):
            raise InputError("a ramp needs both --batch_size_start and --batch_ramp_tokens")
        rest = self.batch_size - start
        if rest < 0 or rest % increment or math.gcd(start, increment) % self.row_length:
            raise InputError(
                f"--batch_size {self.batch_size} must be --batch_size_start {start} plus a "
                f"multiple of --batch_size_increment {increment}, in whole rows"
            )


def plan_steps(flags: StepFlags, rows_per_epoch: int, first_row: int = 0) -> list[range]:
    """The rows of each step, numbered through the run. An epoch limit may shorten the last."""
    unit = (flags.batch_size_start or flags.batch_size) // flags.row_length
    whole = flags.batch_size // flags.row_length
    stages, increment = whole // unit, (flags.batch_size_increment or 0) // flags.row_length or unit

    def ends(num_steps: int) -> np.ndarray:
        rows = [0]
        for step in range(num_steps):
            if flags.batch_ramp_tokens:
                done = min(1, rows[-1] * flags.row_length / flags.batch_ramp_tokens)
                rows.append(rows[-1] + unit + increment * int(done * (whole - unit) / increment))
            else:
                rows.append(rows[-1] + unit * (1 + step * stages // num_steps))
        return np.array(rows)

    limit = math.ceil(
        min(flags.epochs or math.inf, flags.max_epochs or math.inf, 2**32) * rows_per_epoch
    )
    bounds = ends(flags.num_steps)
    if flags.epochs or bounds[-1] > limit:
        enough = math.ceil(limit / (unit if flags.batch_ramp_tokens else (unit + whole) / 2))
        while (bounds := ends(enough))[-1] < limit:
            enough += 1
        bounds = np.unique(bounds.clip(max=limit))
    return [range(start, stop) for start, stop in itertools.pairwise((first_row + bounds).tolist())]


def epochs_of(steps: Sequence[range], rows_per_epoch: int) -> float:
    """The passes over the data that a run's first `steps` make."""
    return (steps[-1].stop - steps[0].start) / rows_per_epoch if steps else 0.0


def shuffled(indices: np.ndarray, count: int, seed: int, epoch: int) -> np.ndarray:
    """A permutation of range(count) at `indices`, with no table: a Feistel network on two halves
    of the bits, applied again to whatever lands past the end."""
    half = max(1, -(-(count - 1).bit_length() // 2))
    keys = np.random.PCG64([seed, SHUFFLE, epoch]).random_raw(4)
    values, outside = indices.astype(np.uint64), np.ones(len(indices), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & ((1 << half) - 1)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            left, right = right, left ^ ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> (64 - half))
        values[outside] = left << half | right
        outside = values >= count
    return values.astype(np.int64)


def noise(seed: int, rows: range, row_length: int) -> np.ndarray:
    """64 random bits for each token of the run's rows `rows`, whichever rank asks."""
    bits = np.random.PCG64([seed, NOISE]).advance(rows.start * row_length)
    return bits.random_raw((len(rows), row_length))


def seed_dropout(seed: int, step: int, world: World) -> None:
    """So that a resumed run draws what it would have drawn. It seeds every device's generator,
    which is slow, so call it only in a step that draws random numbers."""
    torch.manual_seed(int(np.random.PCG64([seed, DROPOUT, step, world.rank]).random_raw()))


def share(rows: range, world: World) -> range:
    """A rank's rows. Where they do not divide, the last ranks get one fewer, or none."""
    return rows[
        -(-len(rows) * world.rank // world.size) : -(-len(rows) * (world.rank + 1) // world.size)
    ]


class VocabSampler:
    """Draws the `size` tokens of a sampled softmax (Jean et al., 2015), anew for each step.
    `counts` (V,) say how often each token is a target; the token `always` is in every sample."""

    def __init__(self, counts: np.ndarray, always: int, size: int, seed: int):
        self.size, self.seed, weights = size, seed, counts**0.75
        # A tied head starts out predicting the input, so one that is no target needs refuting.
        weights[always] = weights.sum()
        descending = np.sort(weights)[::-1]
        scales = (size - np.arange(size)) / descending[::-1].cumsum()[::-1][:size]  # if i reach 1
        q = np.minimum(1, weights * scales.max())  # each token's probability of being drawn
        self.ends, self.log_q = q.cumsum()[:-1], np.log(q).astype(np.float32)

    def draw(self, step: int) -> VocabSample:
        """Systematic sampling: the probabilities lie end to end on a line of length `size`, and
        points at a spacing of 1 pick from it, so no token is picked twice."""
        offset = np.random.PCG64([self.seed, VOCAB_SAMPLE, step]).random_raw() / 2**64
        ids = np.searchsorted(self.ends, offset + np.arange(self.size), "right")
        return VocabSample(torch.from_numpy(ids), torch.from_numpy(self.log_q[ids]))


class RowReader:
    """The stream as rows, in a new order each epoch. Each row is framed like a document, so that
    the model sees in training what it will see in use."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, row_length: int, seed: int):
        self.stream, self.tokenizer = stream, tokenizer
        self.row_length, self.seed = row_length, seed
        self.text_length = row_length - tokenizer.marks(1)
        self.rows_per_epoch = -(-len(stream) // self.text_length)
        self._order, self._ordered = np.zeros(0, np.int64), range(0)

    def starts(self, rows: range) -> np.ndarray:
        """In the stream. Rows are numbered through the whole run."""
        if rows.start < self._ordered.start or rows.stop > self._ordered.stop:
            self._ordered = range(rows.start, rows.stop + 4096)  # shuffling is cheaper in bulk
            epochs, order = np.divmod(
                np.arange(rows.start, self._ordered.stop), self.rows_per_epoch
            )
            for epoch in np.unique(epochs).tolist():
                chosen = epochs == epoch
                order[chosen] = shuffled(order[chosen], self.rows_per_epoch, self.seed, epoch)
            self._order = order
        return self._order[rows.start - self._ordered.start :][: len(rows)] * self.text_length

    def read(self, rows: range) -> np.ndarray:
        """(len(rows), row_length)."""
        tokens = np.full((len(rows), self.row_length), self.tokenizer.closer or 0)
        tokens[:, 0] = self.tokenizer.opener
        tokens[:, 1 : 1 + self.text_length] = self.stream.read_rows(
            self.starts(rows), self.text_length
        )
        return tokens

    @cached_property
    def token_counts(self) -> np.ndarray:
        """Of ordinary tokens in the first million that the run reads, plus a half for every id."""
        tokens = self.read(range(min(self.rows_per_epoch, math.ceil(2**20 / self.row_length))))
        is_ordinary = self.tokenizer.is_ordinary
        return np.bincount(tokens.ravel(), minlength=len(is_ordinary)) * is_ordinary + 0.5

    def document_length(self) -> float:
        """The length of the document that a token lies in, on average over the first rows."""
        opens = self.read(range(256)) == self.tokenizer.opener
        lengths = np.diff(np.flatnonzero(opens), append=opens.size)
        return float(np.average(lengths, weights=lengths))


# ------------------------------ 3. Batches


def pack(lengths: Sequence[int], row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Place whole examples of these lengths in rows, in order. Returns the flat place of each of
    their tokens, and `opens` (rows, row_length), in which a row's unused tail is a document too."""
    starts, at = [], 0
    for length in lengths:
        if at % row_length + length > row_length:
            at += -at % row_length
        starts.append(at)
        at += length
    opens = np.zeros(at + -at % row_length + 1, bool)
    opens[starts] = opens[np.add(starts, lengths)] = True
    places = np.arange(sum(lengths)) + np.repeat(
        np.add(starts, lengths) - np.cumsum(lengths), lengths
    )
    return places, opens[:-1].reshape(-1, row_length)


def capacities(target_counts: Iterable[int]) -> tuple[int, ...]:
    """At most three sizes that cover a schedule's counts of targets a row, in even steps."""
    counts = sorted({max(1, count) for count in target_counts})
    span = counts[-1] - counts[0]
    limits = (counts[0] + span * (i + 1) / MAX_CAPACITIES for i in range(MAX_CAPACITIES))
    return tuple(sorted({max(count for count in counts if count <= limit) for limit in limits}))


class Shape(Protocol):
    """The static shapes of micro-batches, each of which costs a compilation."""

    @property
    def rows(self) -> int:
        """That a micro-batch is sized for."""

    def batches(self, rows: Any) -> list[Batch]:
        """Micro-batches on the host, of what an objective made of some rows."""

    def examples(self) -> list[Batch]:
        """One of each shape."""


@dataclass(frozen=True)
class BatchShape:
    """Of whole rows, with a few capacities for their targets."""

    rows: int
    row_length: int
    targets_per_row: tuple[int, ...]  # ascending

    @property
    def slots(self) -> list[int]:
        return sorted(
            {16 * math.ceil(self.rows * targets / 16) for targets in self.targets_per_row}
        )

    def batches(self, rows: Rows) -> list[Batch]:
        """Empty rows fill the last."""
        return [
            self._batch(rows.take(i, i + self.rows)) for i in range(0, len(rows.tokens), self.rows)
        ]

    def examples(self) -> list[Batch]:
        zeros = np.zeros((self.rows, self.row_length), np.int64)
        scored = (zeros + (np.arange(self.row_length) < count) for count in self.targets_per_row)
        return [self._batch(Rows(zeros, zeros > 0, zeros, weights)) for weights in scored]

    def _batch(self, rows: Rows) -> Batch:
        size, used = self.rows * self.row_length, rows.tokens.size
        tokens, opens = np.zeros(size, np.int64), np.zeros(size + 1, bool)
        tokens[:used], opens[:used] = rows.tokens.ravel(), rows.opens.ravel()
        opens[:: self.row_length] = True
        offsets = np.flatnonzero(opens).astype(np.int32)
        lengths = np.diff(offsets)
        doc_start, doc_stop = np.repeat(offsets[:-1], lengths), np.repeat(offsets[1:], lengths)
        positions = np.arange(size, dtype=np.int32) - doc_start
        if rows.positions is not None:
            positions[:used] = rows.positions.ravel()

        targets = np.flatnonzero(rows.weights != 0)
        assert len(targets) <= self.slots[-1], "the objective made more targets than it declared"
        slots = next(slots for slots in self.slots if slots >= len(targets))
        index = np.arange(slots) % size  # spare slots point apart, so that no writes collide
        value, weight = np.zeros(slots, np.int64), np.zeros(slots, np.float32)
        index[: len(targets)] = targets
        value[: len(targets)] = rows.labels.ravel()[targets]
        weight[: len(targets)] = rows.weights.ravel()[targets]
        arrays = tokens, positions, doc_start, doc_stop, index, value, weight
        borders = Borders(torch.from_numpy(offsets), self.row_length, int(lengths.max()))
        return Batch._make([*map(torch.from_numpy, arrays), None, borders])


def weight_of(batches: Sequence[Batch], device: torch.device) -> torch.Tensor:
    """Of all their targets. A rank may have no batch at all."""
    return sum((batch.target_weight.sum() for batch in batches), torch.zeros((), device=device))


def to_device(batch: Batch, device: torch.device) -> Batch:
    return batch.map(lambda tensor: tensor.to(device, non_blocking=True))


def load(steps: Iterable[Any], shape: Shape, device: torch.device) -> Iterator[list[Batch]]:
    """Each step's micro-batches. For a GPU, a thread packs and pins them ahead of time; on a CPU
    such a thread would only take a core from the model."""
    packed: Iterator[list[Batch]] = (shape.batches(rows) for rows in steps)
    if device.type == "cuda":
        packed = prefetch(_pinned(batches, device) for batches in packed)
    return ([to_device(batch, device) for batch in batches] for batches in packed)


def _pinned(batches: list[Batch], device: torch.device) -> list[Batch]:
    with torch.cuda.device(device):  # a new thread starts on GPU 0, and would open a context there
        return [batch.map(torch.Tensor.pin_memory) for batch in batches]


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, made in a thread. Its errors surface where the item would have."""
    with ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(PREFETCHED_STEPS))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
