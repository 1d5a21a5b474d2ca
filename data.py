"""The data loader: from a stream of tokens to packed batches on the device.

    1. The loader: `RowReader` cuts the stream into rows, a recipe's objective adds targets, and
       `load` packs them into micro-batches of a few static shapes.
    2. The plan: which rows each step reads, and its random numbers.

A step is a function of the seed and the step number alone. So a resume needs no loader state, and
any number of ranks reads the same rows. lmsprint/shards.py has the files behind the stream.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from lmsprint.devices import World
from lmsprint.errors import InputError
from lmsprint.flags import LIMITS, Positive
from lmsprint.shards import TokenStream
from lmsprint.tokenizer import Tokenizer
from model import Batch
from ops import Borders

# ------------------------------ 1. The loader


class RowReader:
    """The stream as rows, in a new order each epoch. Each row starts with BOS and, for an encoder,
    ends with EOS, so that the model sees in training what it will see in use."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, row_length: int, seed: int):
        self.stream, self.tokenizer = stream, tokenizer
        self.row_length, self.seed = row_length, seed
        self.text_length = row_length - tokenizer.num_special_tokens(1)
        self.rows_per_epoch = -(-len(stream) // self.text_length)
        self._order, self._ordered = np.zeros(0, np.int64), range(0)

    def read(self, rows: range) -> np.ndarray:
        """(len(rows), row_length). Rows are numbered through the whole run, across epochs."""
        tokens = np.full((len(rows), self.row_length), self.tokenizer.eos_id or 0)
        tokens[:, 0] = self.tokenizer.bos_id
        text = self.stream.read_rows(self.starts(rows), self.text_length)
        tokens[:, 1 : 1 + self.text_length] = text
        return tokens

    def starts(self, rows: range) -> np.ndarray:
        """Where these rows start in the stream."""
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

    @cached_property
    def token_counts(self) -> np.ndarray:
        """(V,) of ordinary tokens in the first million that the run reads, plus a half each."""
        tokens = self.read(range(min(self.rows_per_epoch, math.ceil(2**20 / self.row_length))))
        is_ordinary = self.tokenizer.is_ordinary
        return np.bincount(tokens.ravel(), minlength=len(is_ordinary)) * is_ordinary + 0.5

    def document_length(self) -> float:
        """The length of the document that a token lies in, on average over the first rows."""
        starts = self.read(range(256)) == self.tokenizer.bos_id
        lengths = np.diff(np.flatnonzero(starts), append=starts.size)
        return float(np.average(lengths, weights=lengths))


class Rows(NamedTuple):
    """What an objective makes of some rows of text. All are (rows, row_length)."""

    tokens: np.ndarray  # the model's input
    is_start: np.ndarray  # true where a document starts; every row starts one
    labels: np.ndarray
    weights: np.ndarray  # of each position's loss; zero where there is nothing to predict
    positions: np.ndarray | None = None  # by default they count from each document's start

    def take(self, start: int, stop: int) -> "Rows":
        return Rows._make(None if array is None else array[start:stop] for array in self)

    def filled_to(self, count: int) -> "Rows":
        """Padded to `count` rows, with rows that have no targets."""
        more = (0, count - len(self.tokens)), (0, 0)
        return Rows._make(None if array is None else np.pad(array, more) for array in self)


class Shape(Protocol):
    """The static shapes of micro-batches. Each shape costs a compilation."""

    @property
    def rows(self) -> int:
        """How many rows of text a micro-batch holds."""

    def batches(self, rows: Any) -> list[Batch]:
        """Packs what an objective made of some rows into micro-batches, on the host."""

    def examples(self) -> list[Batch]:
        """A micro-batch of each shape, to compile before training."""


def load(steps: Iterable[Any], shape: Shape, device: torch.device) -> Iterator[list[Batch]]:
    """From each step's `Rows`, its micro-batches on the device. For a GPU, a thread packs and pins
    them ahead of time; on a CPU such a thread would only take a core from the model."""
    packed: Iterator[list[Batch]] = (shape.batches(rows) for rows in steps)
    if device.type == "cuda":
        packed = prefetch(_pinned(batches, device) for batches in packed)
    return ([to_device(batch, device) for batch in batches] for batches in packed)


def to_device(batch: Batch, device: torch.device) -> Batch:
    return batch.map(lambda tensor: tensor.to(device, non_blocking=True))


def _pinned(batches: list[Batch], device: torch.device) -> list[Batch]:
    with torch.cuda.device(device):  # a new thread starts on GPU 0, and would open a context there
        return [batch.map(torch.Tensor.pin_memory) for batch in batches]


def prefetch(items: Iterator[Any], ahead: int = 2) -> Iterator[Any]:
    """The same items, made in a thread. An error surfaces where its item would have."""
    with ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(ahead))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item


@dataclass(frozen=True)
class BatchShape:
    """Micro-batches of whole rows. Logits are computed at targets only, so the number of targets is
    part of the shape: it is padded to the smallest of a few capacities that holds it."""

    rows: int
    row_length: int
    targets_per_row: tuple[int, ...]  # the capacities, ascending

    @property
    def slots(self) -> list[int]:
        return sorted({16 * math.ceil(self.rows * count / 16) for count in self.targets_per_row})

    def batches(self, rows: Rows) -> list[Batch]:
        starts = range(0, len(rows.tokens), self.rows)
        return [self._batch(rows.take(start, start + self.rows)) for start in starts]

    def examples(self) -> list[Batch]:
        zeros = np.zeros((self.rows, self.row_length), np.int64)
        scored = (zeros + (np.arange(self.row_length) < count) for count in self.targets_per_row)
        return [self._batch(Rows(zeros, zeros > 0, zeros, weights)) for weights in scored]

    def _batch(self, rows: Rows) -> Batch:
        """With too few rows, it is padded with rows that have no targets."""
        size, used = self.rows * self.row_length, rows.tokens.size
        tokens, is_start = np.zeros(size, np.int64), np.zeros(size + 1, bool)
        tokens[:used], is_start[:used] = rows.tokens.ravel(), rows.is_start.ravel()
        is_start[:: self.row_length] = True
        offsets = np.flatnonzero(is_start).astype(np.int32)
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


def capacities(target_counts: Iterable[int], most: int = 3) -> tuple[int, ...]:
    """At most three evenly spaced capacities that cover a schedule's counts of targets a row."""
    counts = sorted({max(1, count) for count in target_counts})
    span = counts[-1] - counts[0]
    limits = (counts[0] + span * (i + 1) / most for i in range(most))
    return tuple(sorted({max(count for count in counts if count <= limit) for limit in limits}))


def weight_of(batches: Sequence[Batch], device: torch.device) -> torch.Tensor:
    """The summed weight of their targets. A rank may have no batch at all."""
    return sum((batch.target_weight.sum() for batch in batches), torch.zeros((), device=device))


# ------------------------------ 2. The plan

SHUFFLE, NOISE, VOCAB_SAMPLE, DROPOUT, DENOISER = range(5)  # independent uses of one seed


@dataclass(frozen=True)
class StepFlags:
    num_steps: int = 1000  # optimizer steps; 0 only validates and exports
    epochs: Positive[float | None] = None  # in place of --num_steps: passes over the training data
    minutes: Positive[float | None] = None  # in place of --num_steps: minutes of training
    max_epochs: Positive[float | None] = None  # shorten the run and its schedules to these passes
    min_epochs: Positive[float | None] = None  # lengthen the run to at least this many passes
    row_length: int = 1024  # sequence length: tokens in a row; longer documents are split
    batch_size: Positive[int] = 2**19  # tokens a step, over all ranks; a multiple of --row_length
    grad_accum_per_device: Positive[int | None] = None  # micro-batches a rank; else as few as fit
    batch_size_start: Positive[int | None] = None  # tokens in the first step, if the batch grows
    batch_size_increment: int | None = None  # tokens added to the batch at each stage of its ramp
    batch_ramp_tokens: int | None = None  # tokens until the batch is full; by default the whole run
    first_row: int | None = None  # row to start at; by default where --base_model's run stopped

    def __post_init__(self) -> None:
        if self.row_length < 3:
            raise InputError("--row_length must be at least 3, to hold a token between BOS and EOS")
        start = self.batch_size_start or self.batch_size
        if self.batch_ramp_tokens or self.batch_size_increment:
            if not (self.batch_size_start and self.batch_ramp_tokens):
                raise InputError("a ramp needs both --batch_size_start and --batch_ramp_tokens")
            rest, increment = self.batch_size - start, self.batch_size_increment or start
            if rest < 0 or rest % increment or math.gcd(start, increment) % self.row_length:
                raise InputError(
                    f"--batch_size {self.batch_size} must be --batch_size_start {start} plus a "
                    f"multiple of --batch_size_increment {increment}, in whole rows"
                )
        elif start % self.row_length or self.batch_size % start:
            through = f"--batch_size_start {start}, and that of " if self.batch_size_start else ""
            raise InputError(
                f"--batch_size {self.batch_size} must be a multiple of {through}--row_length "
                f"{self.row_length}"
            )


def plan_steps(flags: StepFlags, rows_per_epoch: int, first_row: int = 0) -> list[range]:
    """The rows of each step, numbered through the run. An epoch limit may shorten the last step."""
    start = (flags.batch_size_start or flags.batch_size) // flags.row_length  # these count rows
    full = flags.batch_size // flags.row_length
    increment = (flags.batch_size_increment or 0) // flags.row_length or start

    def step_borders(num_steps: int) -> np.ndarray:
        borders = [0]
        for step in range(num_steps):
            if flags.batch_ramp_tokens:  # Megatron-LM's ramp
                done = min(1, borders[-1] * flags.row_length / flags.batch_ramp_tokens)
                stage = int(done * (full - start) / increment)
            else:  # stages of equally many steps
                stage = step * (full // start) // num_steps
            borders.append(borders[-1] + start + increment * stage)
        return np.array(borders)

    epochs, borders = flags.epochs, step_borders(flags.num_steps)
    if not epochs and 0 < borders[-1] < (flags.min_epochs or 0) * rows_per_epoch:
        epochs = flags.min_epochs
    limit = math.ceil(min(epochs or math.inf, flags.max_epochs or 2**32) * rows_per_epoch)
    if epochs or borders[-1] > limit:  # then the data decides the number of steps
        enough = math.ceil(limit / (start if flags.batch_ramp_tokens else (start + full) / 2))
        if limit / full > (most := LIMITS["num_steps"]):
            raise InputError(f"that is over {most:,} steps; shorten the run, or raise --batch_size")
        while (borders := step_borders(enough))[-1] < limit:
            enough += 1
        borders = np.unique(borders.clip(max=limit))
    return list(itertools.starmap(range, itertools.pairwise((first_row + borders).tolist())))


def epochs_of(steps: Sequence[range], rows_per_epoch: int) -> float:
    """The passes over the data that these steps of a plan make."""
    return (steps[-1].stop - steps[0].start) / rows_per_epoch if steps else 0.0


def share(rows: range, world: World) -> range:
    """This rank's rows. Where they do not divide, some ranks get one fewer, which may be none."""
    start, stop = (-(-len(rows) * rank // world.size) for rank in (world.rank, world.rank + 1))
    return rows[start:stop]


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
    """64 random bits for each token of these rows, the same whichever rank asks."""
    bits = np.random.PCG64([seed, NOISE]).advance(rows.start * row_length)
    return bits.random_raw((len(rows), row_length))


def seed_dropout(seed: int, step: int, world: World) -> None:
    """So that a resumed run draws what it would have drawn. It seeds every device's generator,
    which is slow, so call it only in a step that draws random numbers."""
    torch.manual_seed(int(np.random.PCG64([seed, DROPOUT, step, world.rank]).random_raw()))
