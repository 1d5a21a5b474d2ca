"""Token shards: their format (see docs/formats.md), a writer, and one stream over many of them."""

import hashlib
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lmsprint.errors import InputError, RunError
from lmsprint.tokenizer import Tokenizer

MAGIC = 20240520
HEADER_BYTES = 1024
SHARD_TOKENS = 10**8
SHARD_PATTERN = "shard_" + "[0-9]" * 6 + ".bin"
DTYPES = {(MAGIC, 1): "<u2", (MAGIC, 2): "<u4", (20240801, 7): "<u4"}  # the last is llm.c's uint32
SIGNATURE, RECORD_VERSION = b"lmsp", 1
# Magic, version and token count; then our record, in what other readers ignore: signature, its
# version, the tokenizer's fingerprint, the tokens' SHA-256 and the tokenizer's name.
HEADER = struct.Struct("<iii4si32s32s128s")
SCANNED_BYTES = 2**28  # checked before training; the loader checks the rest as it reads
MAPPED_BYTES = 2**26  # the most that stays mapped, so that memory does not grow with the corpus
MOVING_IN = ".moving"  # a marker file, present while new shards replace its old ones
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
    magic, version, length, *record = HEADER.unpack(head)
    signature, record_version, fingerprint, sha256, name = record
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
        self._length, self._sha256 = 0, hashlib.sha256()  # of the open shard

    def write(self, tokens: np.ndarray) -> None:
        """Fills each shard completely before it starts the next."""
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


def _size_and_mtime(path: Path) -> tuple[int, int] | None:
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
        self._stamps = [_size_and_mtime(shard.path) for shard in shards]

    def __len__(self) -> int:
        return self.stop - self.start

    def split(self, at: int) -> tuple["TokenStream", "TokenStream"]:
        part, middle = partial(TokenStream, self.shards, self.vocab_size), self.start + at
        return part(self.start, middle), part(middle, self.stop)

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
        """(rows, length). A row that passes the end of the stream wraps around to its start."""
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
        """Checks ids before training, and returns a digest. Large shards are sampled evenly."""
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
        if _size_and_mtime(path := self.shards[index].path) != self._stamps[index]:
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
                f"{self.vocab_size:,} entries; give the --tokenizer (and --token_dtype) "
                "that made it"
            )
        return tokens
