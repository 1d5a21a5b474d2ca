"""From token shards to packed batches on the device.

    1. Shards: their format (see docs/formats.md), and a stream over many of them.
    2. Steps: which rows of the stream each one reads, and their noise.
    3. Batches: rows packed into a few static shapes, and loaded ahead of time.

A step is a function of the seed and the step number alone. So a resume needs no loader state,
and any number of ranks reads the same rows.
"""

import hashlib
import itertools
import math
import os
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from lmsprint.devices import World
from lmsprint.errors import InputError, RunError
from lmsprint.flags import require_positive
from lmsprint.tokenizer import Tokenizer
from model import Batch, VocabSample
from ops import Borders

# ------------------------------ 1. Shards

MAGIC = 20240520
HEADER_BYTES = 1024
SHARD_TOKENS = 10**8
SHARD_PATTERN = "shard_" + "[0-9]" * 6 + ".bin"
DTYPES = {(MAGIC, 1): "<u2", (MAGIC, 2): "<u4", (20240801, 7): "<u4"}  # the last is llm.c's uint32
SIGNATURE, RECORD_VERSION = b"lmsp", 1
# Magic, version and token count; then our record, in what other readers ignore: signature, its
# version, the tokenizer's fingerprint, the tokens' SHA-256 and the tokenizer's name.
HEADER = struct.Struct("<iii4si32s32s128s")
SCANNED_BYTES = 2**28  # of a corpus, before training; the loader checks the rest as it reads
MAPPED_BYTES = 2**26  # the most that stays mapped, so that memory does not grow with the corpus
MOVING_IN = ".moving"  # stands in a folder while new shards replace its old ones
MAX_OPEN_SHARDS = 128
PAGES_PER_FAULT = 2**16  # bytes that the kernel maps around each touched page


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int
    fingerprint: str | None = None  # only shards that we wrote record their tokenizer
    tokenizer_name: str = ""
    sha256: bytes = b""

    def map(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.length,)))


def open_shard(path: Path, headerless_dtype: str | None = None) -> Shard:
    if (path.parent / MOVING_IN).exists():
        raise InputError(f"prepare.py did not finish in {path.parent}; run the same command again")
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(HEADER.size).ljust(HEADER.size, b"\0")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    magic, version, length, signature, record_version, fingerprint, sha256, name = HEADER.unpack(
        head
    )
    has_header = magic in {known for known, _ in DTYPES}
    if size == 0 or (has_header and length == 0):
        raise InputError(f"{path} holds no tokens; remove it or prepare it again")
    if not has_header:
        if headerless_dtype is None:
            raise InputError(
                f"{path} is not a token shard: its header is missing. If it holds bare ids, as "
                "nanoGPT's files do, add --token_dtype uint16 or uint32"
            )
        dtype = np.dtype(headerless_dtype).newbyteorder("<")
        if size % dtype.itemsize:
            raise InputError(f"{path} is cut short or not {headerless_dtype}: it has {size} bytes")
        return Shard(path, dtype, 0, size // dtype.itemsize)
    ours = signature == SIGNATURE
    if (magic, version) not in DTYPES or (ours and record_version != RECORD_VERSION):
        raise InputError(
            f"{path} is a shard of an unknown version; update lmsprint or prepare it again"
        )
    dtype = np.dtype(DTYPES[magic, version])
    if size != HEADER_BYTES + length * dtype.itemsize:
        raise InputError(
            f"{path} is truncated or damaged: its header promises {length:,} tokens, but it holds "
            f"{max(0, size - HEADER_BYTES) // dtype.itemsize:,}. Download or prepare it again"
        )
    if not ours:
        return Shard(path, dtype, HEADER_BYTES, length)
    name = name.rstrip(b"\0").decode(errors="replace")
    return Shard(path, dtype, HEADER_BYTES, length, fingerprint.hex(), name, sha256)


class ShardWriter:
    """Fills a folder with numbered shards. Each one's header is written last."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, shard_tokens: int = SHARD_TOKENS):
        self.folder, self.tokenizer, self.shard_tokens = folder, tokenizer, shard_tokens
        self.tokens, self.sha256 = 0, hashlib.sha256()  # of all shards together
        self._version, self._count = 1 if tokenizer.size <= 2**16 else 2, 0
        self._file: BinaryIO | None = None
        self._length, self._sha256 = 0, hashlib.sha256()  # of the open one

    def write(self, tokens: np.ndarray) -> None:
        """Fills each shard to the brim."""
        while len(tokens):
            room = self.shard_tokens - self._length % self.shard_tokens
            self.write_whole(tokens[:room])
            tokens = tokens[room:]

    def write_whole(self, tokens: np.ndarray) -> None:
        """Keeps these tokens in one shard."""
        if self._length + len(tokens) > self.shard_tokens:
            self.close()
        if self._file is None:
            self._file = (self.folder / f"shard_{self._count:06}.bin").open("wb")
            self._file.write(bytes(HEADER_BYTES))
        data = tokens.astype(DTYPES[MAGIC, self._version]).tobytes()
        self._file.write(data)
        self._sha256.update(data)
        self.sha256.update(data)
        self._length, self.tokens = self._length + len(tokens), self.tokens + len(tokens)

    def close(self) -> None:
        if self._file is None:
            return
        fingerprint, name = bytes.fromhex(self.tokenizer.fingerprint), self.tokenizer.name.encode()
        record = SIGNATURE, RECORD_VERSION, fingerprint, self._sha256.digest(), name[-128:]
        with self._file as file:
            file.seek(0)
            file.write(HEADER.pack(MAGIC, self._version, self._length, *record))
            file.flush()
            os.fsync(file.fileno())
        self._file, self._length, self._sha256 = None, 0, hashlib.sha256()
        self._count += 1


class ShardChanged(RunError):
    """What is read from now on would not be the data that the run began with."""


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except FileNotFoundError:
        return None


class TokenStream:
    """The tokens `start` to `stop` of shards laid end to end. Every id read is checked."""

    def __init__(
        self, shards: Sequence[Shard], vocab_size: int, start: int = 0, stop: int | None = None
    ):
        self.shards, self.vocab_size = list(shards), vocab_size
        self.bounds = np.cumsum([0, *(shard.length for shard in shards)])
        self.start, self.stop = start, int(self.bounds[-1]) if stop is None else stop
        self._maps: dict[int, np.ndarray] = {}
        self._mapped_bytes = 0
        self._stamps = [_stamp(shard.path) for shard in shards]

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        shards, vocab, middle = self.shards, self.vocab_size, self.start + at
        return TokenStream(shards, vocab, self.start, middle), TokenStream(
            shards, vocab, middle, self.stop
        )

    def read(self, start: int, count: int) -> np.ndarray:
        """Up to `count` tokens; fewer at the end of the stream."""
        at, stop = self.start + start, min(self.start + start + count, self.stop)
        parts = [np.zeros(0, np.int64)]
        while at < stop:
            index = int(np.searchsorted(self.bounds, at, "right")) - 1
            wanted = min(stop, int(self.bounds[index + 1])) - at
            tokens = self._map(index, 4 * wanted + PAGES_PER_FAULT)
            parts.append(self._checked(tokens[at - self.bounds[index] :][:wanted], index))
            at += wanted
        return np.concatenate(parts)

    def read_rows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(rows, length). A row that passes the end of the stream goes on from its start."""
        rows, at = np.empty((len(starts), length), np.int64), starts + self.start
        shard = np.searchsorted(self.bounds, at, "right") - 1
        whole = at + length <= np.minimum(self.bounds[shard + 1], self.stop)
        for index in np.unique(shard[whole]).tolist():
            chosen = whole & (shard == index)
            tokens = self._map(index, int(chosen.sum()) * (4 * length + PAGES_PER_FAULT))
            windows = np.lib.stride_tricks.sliding_window_view(tokens, length)
            rows[chosen] = self._checked(windows[at[chosen] - self.bounds[index]], index)
        for row in np.flatnonzero(~whole):
            tail = self.read(int(starts[row]), length)
            rest = length - len(tail)
            rows[row] = np.concatenate([tail, np.resize(self.read(0, rest), rest)])
        return rows

    def scan(self) -> str:
        """Check ids early, and return a digest. Large shards are sampled at even spaces."""
        digest = hashlib.sha256(f"{self.start} {self.stop}".encode())
        for index, shard in enumerate(self.shards):
            block = 2**17
            blocks = max(2, SCANNED_BYTES // len(self.shards) // (block * shard.dtype.itemsize))
            stride = max(block, -(-(shard.length - block) // (blocks - 1)))
            digest.update(f"{shard.length}".encode() + shard.sha256)
            for start in range(0, shard.length, stride):
                tokens = self._map(index, 4 * block)[start : start + block]
                digest.update(self._checked(tokens, index).tobytes())
        return digest.hexdigest()

    def _map(self, index: int, touched_bytes: int) -> np.ndarray:
        if _stamp(path := self.shards[index].path) != self._stamps[index]:
            raise ShardChanged(f"{path} was changed or removed while it was being read")
        self._mapped_bytes += touched_bytes
        too_much = self._mapped_bytes > MAPPED_BYTES and 2 * self.bounds[-1] > MAPPED_BYTES
        if too_much or len(self._maps) >= MAX_OPEN_SHARDS:
            self._maps, self._mapped_bytes = {}, touched_bytes
        if index not in self._maps:
            self._maps[index] = self.shards[index].map()
        return self._maps[index]

    def _checked(self, tokens: np.ndarray, index: int) -> np.ndarray:
        if tokens.dtype.kind == "i" and tokens.min() < 0:
            raise InputError(f"{self.shards[index].path} holds a negative id; prepare it again")
        if (largest := int(tokens.max())) >= self.vocab_size:
            raise InputError(
                f"{self.shards[index].path} holds the id {largest:,}, beyond the tokenizer's "
                f"{self.vocab_size:,} entries; give the --tokenizer (and --token_dtype) that made "
                "it"
            )
        return tokens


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
