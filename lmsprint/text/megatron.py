"""Megatron's indexed data sets, and its arithmetic for splits and blends. See docs/formats.md."""

import itertools
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lmsprint.errors import InputError
from lmsprint.shards import Shard, TokenStream

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
MAGIC = b"MMIDIDX\0\0"
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
CHECKED_AT_ONCE = 2**22  # sequences


def prefix_of(name: str) -> Path | None:
    """The path of an indexed data set without `.idx` or `.bin`, or None if `name` is not one."""
    prefix = Path(re.sub(r"\.(idx|bin)$", "", name)).expanduser()
    return prefix if Path(f"{prefix}.idx").is_file() else None


@dataclass(frozen=True)
class Indexed:
    """Sequences that lie end to end in one file."""

    shard: Shard
    offsets: np.ndarray  # (sequences,) in bytes, mapped from the index

    def __len__(self) -> int:
        return len(self.offsets)

    def start(self, sequence: int) -> int:
        """The position of a sequence's first token, or the token count if it is past the end."""
        if sequence >= len(self):
            return self.shard.length
        return int(self.offsets[sequence]) // self.shard.dtype.itemsize

    def stream(self, sequences: range, vocab_size: int) -> TokenStream:
        bounds = self.start(sequences.start), self.start(sequences.stop)
        return TokenStream([self.shard], vocab_size, *bounds)


def read_idx(prefix: Path) -> Indexed:
    """Reads and checks the .idx file, without opening the .bin file."""
    path = Path(f"{prefix}.idx")
    with path.open("rb") as file:
        header = file.read(HEADER.size).ljust(HEADER.size, b"\0")
    magic, version, code, count, borders = HEADER.unpack(header)
    if (magic, version) != (MAGIC, 1):
        raise InputError(
            f"{path} is not an index of version 1; preprocess the data with --dataset_impl mmap"
        )
    if code not in DTYPES:
        raise InputError(f"{path} has the dtype code {code}, which is not that of whole numbers")
    if not count:
        raise InputError(f"{path} lists no sequences; preprocess the data again")
    if path.stat().st_size < HEADER.size + 12 * count + 8 * borders:
        raise InputError(f"{path} is cut short; copy or preprocess it again")
    dtype, end = np.dtype(DTYPES[code]), 0
    lengths = np.memmap(path, "<i4", "r", HEADER.size, (count,))
    offsets = np.memmap(path, "<i8", "r", HEADER.size + 4 * count, (count,))
    for first in range(0, count, CHECKED_AT_ONCE):
        part = slice(first, first + CHECKED_AT_ONCE)
        sizes = lengths[part].astype(np.int64) * dtype.itemsize
        ends = end + sizes.cumsum()
        if (wrong := (sizes < 0) | (offsets[part] != ends - sizes)).any():
            raise InputError(
                f"{path} is damaged: sequence {first + wrong.argmax():,} does not start where the "
                "one before it ends. Preprocess the data again"
            )
        end = int(ends[-1])
    return Indexed(Shard(Path(f"{prefix}.bin"), dtype, 0, end // dtype.itemsize), offsets)


def open_indexed(prefix: Path) -> Indexed:
    indexed = read_idx(prefix)
    shard = indexed.shard
    size = shard.path.stat().st_size if shard.path.is_file() else 0
    promised = shard.length * shard.dtype.itemsize
    if size != promised or not size:
        raise InputError(
            f"{shard.path} has {size:,} bytes, and its index lists {promised:,}; copy or "
            "preprocess both files again"
        )
    return indexed


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def split_weights(split: str) -> list[float]:
    """The shares of training, validation and test in --split, which sum to 1."""
    numbers = [_number(word) for word in re.split("[,/]", split)]
    weights = [x for x in numbers if x is not None and 0 <= x < math.inf]
    if not len(weights) == len(numbers) <= 3 or not sum(weights):
        raise InputError(f"--split takes up to three weights, such as 969,30,1; not {split!r}")
    return [weight / sum(weights) for weight in [*weights, 0, 0][:3]]


def split_ranges(split: str, count: int) -> list[range]:
    """The sequences of each split. The training split absorbs any error of rounding."""
    ends = list(itertools.accumulate(round(weight * count) for weight in split_weights(split)))
    borders = [0, *(max(0, end - (ends[-1] - count)) for end in ends)]
    return [range(start, stop) for start, stop in itertools.pairwise(borders)]


def weighted_sources(words: Sequence[str]) -> list[tuple[float, tuple[str, ...]]]:
    """`w1 path1 w2 path2` gives several sources, with weights scaled to sum to 1. Paths with no
    weights make one source."""
    if not words or _number(words[0]) is None or Path(words[0]).exists():
        return [(1.0, tuple(words))] if words else []
    weights = [_number(word) or 0.0 for word in words[::2]]
    if len(words) % 2 or not all(0 < weight < math.inf for weight in weights):
        raise InputError(
            "a blend is a weight above 0, a path, a weight, a path and so on; not "
            f"{' '.join(words)}"
        )
    return [(w / sum(weights), (path,)) for w, path in zip(weights, words[1::2], strict=True)]


class Blend:
    """Row i comes from the source that lags most behind its share of i rows."""

    def __init__(self, weights: Sequence[float]):
        self.weights = list(weights)
        self._drawn = [0] * len(weights)

    def draw(self, rows: range) -> list[tuple[int, int]]:
        """Each row's source, and its index within that source. Ascending calls are fastest."""
        if len(self.weights) == 1:
            return [(0, row) for row in rows]
        if rows.start < sum(self._drawn):
            self._drawn = [0] * len(self.weights)
        drawn, chosen = self._drawn, []
        for row in range(sum(drawn), rows.stop):
            lags = [w * max(row, 1) - n for w, n in zip(self.weights, drawn, strict=True)]
            source = lags.index(max(lags))
            if row >= rows.start:
                chosen.append((source, drawn[source]))
            drawn[source] += 1
        return chosen
