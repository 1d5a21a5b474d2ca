"""Tokenize .txt, .jsonl, .json (gzipped too) and Parquet files into shards, on all cores.

    python prepare.py FILE... --output_dir DIR [--tokenizer gpt2 | --train_bpe 8192]
    python prepare.py train.csv --output_dir DIR --tokenizer BASE_MODEL --task classify

Prints one JSON object: documents, tokens, skipped, and the sha256 of the token stream.
"""

import hashlib
import itertools
import json
import os
import shutil
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from checkpoint import locked
from errors import InputError, clean_exit, say
from flags import Command, build, refuse_together, require_positive
from labelled import LABELS_FILE, LabelledReader, write_labelled_shards
from readers import ReadFlags, find_files, read_documents
from shards import MOVING_IN, SHARD_TOKENS, ShardWriter, open_shard
from tables import TableFlags, find_tables
from task_classify import choose_labels
from tasks import TaskFlags
from tokenizer import Tokenizer, load_tokenizer, train_bpe

SHARD_PATTERN = "shard_" + "[0-9]" * 6 + ".bin"
JOB_CHARACTERS = 2**18
BPE_SAMPLE_CHARACTERS = 2**25
BPE_SAMPLE_FILES = 256
MIN_BYTES_PER_TOKEN = 2.0  # a fitting tokenizer gives about 4
MAX_UNKNOWN_SHARE = 0.01


@dataclass(frozen=True)
class Prepare(ReadFlags, TableFlags):
    files: tuple[str, ...] = ()  # files, folders, globs or hf://datasets/ addresses
    output_dir: str | None = None  # where the shards and their tokenizer.json go
    overwrite_output_dir: bool = False  # replace the shards that the folder already holds
    tokenizer: str = "gpt2"  # a tiktoken name, a Hub id, a tokenizer.json or its folder
    train_bpe: int | None = None  # instead, train a byte-level BPE of this size on a sample
    task: Literal["text", "gpt", "classify"] = "text"  # labelled rows, or else documents
    label_field: str | None = None  # classify: the column of the label; by default a guess
    label_names: tuple[str, ...] = ()  # classify: the classes in order
    ignore_labels: tuple[str, ...] = ()  # classify: further spellings of "no label"
    shard_tokens: int = SHARD_TOKENS  # tokens in each shard but the last
    workers: int | None = None  # threads; by default one a core

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "shard_tokens", "workers")
        if self.shard_tokens >= 2**31:
            raise InputError("--shard_tokens must be less than 2^31, for the header to hold it")


class Part(NamedTuple):
    """A short document, or a stretch of a long one."""

    text: str
    opens: bool
    closes: bool


def sample_texts(files: Sequence[Path], flags: ReadFlags) -> Iterator[str]:
    """A bounded sample for training a BPE: the starts of files spread over the corpus."""
    chosen = files[:: -(-len(files) // BPE_SAMPLE_FILES)]
    for path in chosen:
        left = BPE_SAMPLE_CHARACTERS // len(chosen)
        for block in itertools.chain.from_iterable(read_documents(path, flags)):
            # Short pieces, as the trainer is quadratic in the length of a text with no spaces.
            yield from (block[i : i + 4096] for i in range(0, min(left, len(block)), 4096))
            if (left := left - len(block)) <= 0:
                break


def _parts(
    files: Sequence[Path], tokenizer: Tokenizer, flags: ReadFlags, counts: dict[str, Any]
) -> Iterator[Part]:
    for path in files:
        for document in read_documents(path, flags):
            parts = tokenizer.parts(document)
            text, opens = next(parts), True
            for following in parts:
                yield Part(text, opens, False)
                text, opens = following, False
            blank = opens and not text.strip()
            counts["skipped" if blank else "documents"] += 1
            if not blank:
                yield Part(text, opens, True)


def _encode(job: list[Part], tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
    """The tokens of some parts, and the size of their text in bytes."""
    opener = np.array([tokenizer.opener], np.uint32)
    closer = np.array([] if tokenizer.closer is None else [tokenizer.closer], np.uint32)
    ids = []
    for text, opens, closes in job:
        ids += [opener[: int(opens)], tokenizer.encode(text), closer[: int(closes)]]
    return np.concatenate(ids), sum(len(part.text.encode()) for part in job)


def _encode_in_order(
    parts: Iterator[Part], tokenizer: Tokenizer, workers: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Threads suffice, as both tokenizers release the interpreter lock. Few jobs are in flight."""
    pending: deque[Future[tuple[np.ndarray, int]]] = deque()
    job: list[Part] = []
    size = 0
    with ThreadPoolExecutor(workers) as pool:
        for part in parts:
            job.append(part)
            if (size := size + len(part.text)) >= JOB_CHARACTERS:
                pending.append(pool.submit(_encode, job, tokenizer))
                job, size = [], 0
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        if job:
            pending.append(pool.submit(_encode, job, tokenizer))
        yield from (future.result() for future in pending)


def write_shards(
    files: Sequence[Path],
    folder: Path,
    tokenizer: Tokenizer,
    flags: ReadFlags,
    shard_tokens: int = SHARD_TOKENS,
    workers: int | None = None,
) -> dict[str, Any]:
    """Fill an empty folder with shards and their tokenizer, and return the counts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = workers or cores or 1
    say(
        f"tokenizing {len(files)} file(s) with {'tiktoken' if tokenizer.fast else 'tokenizers'} on "
        f"{workers} thread(s)"
    )
    counts: dict[str, Any] = {"documents": 0, "tokens": 0, "skipped": 0}
    sha256, text_bytes, unknown, writer = hashlib.sha256(), 0, 0, None
    with tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False) as progress:
        for tokens, size in _encode_in_order(
            _parts(files, tokenizer, flags, counts), tokenizer, workers
        ):
            text_bytes, unknown = (
                text_bytes + size,
                unknown + int((tokens == tokenizer.unknown).sum()),
            )
            progress.update(len(tokens))
            while len(tokens):
                index, used = divmod(counts["tokens"], shard_tokens)
                if writer is None or used == 0:
                    if writer:
                        writer.close()
                    path = folder / f"shard_{index:06}.bin"
                    writer = ShardWriter(
                        path, tokenizer.size, tokenizer.fingerprint, tokenizer.name
                    )
                fitting, tokens = tokens[: shard_tokens - used], tokens[shard_tokens - used :]
                sha256.update(writer.write(fitting))
                counts["tokens"] += len(fitting)
    if writer is None:
        raise InputError(f"{files[0]}{' and the other files' * (len(files) > 1)}: found no text")
    writer.close()
    tokenizer.save(folder)

    text_tokens = max(1, counts["tokens"] - counts["documents"] * tokenizer.marks(1))
    if text_bytes < MIN_BYTES_PER_TOKEN * text_tokens or unknown > MAX_UNKNOWN_SHARE * text_tokens:
        say(
            f"warning: the tokenizer fits this text poorly: {text_bytes / text_tokens:.1f} bytes a "
            f"token (about 4 is usual), {unknown / text_tokens:.1%} unknown. --train_bpe 32768 "
            "trains one on it"
        )
    return counts | {"sha256": sha256.hexdigest()}


def write_labelled(
    files: Sequence[Path], folder: Path, tokenizer: Tokenizer, flags: Prepare
) -> dict[str, Any]:
    """As `write_shards`, for a classifier."""
    reader = LabelledReader(build(TaskFlags, vars(flags)), tokenizer)
    rows = reader.read(files)
    labels = choose_labels(reader.flags, rows, reader.class_names, ())
    sha256 = write_labelled_shards(rows, labels, folder, tokenizer, flags.shard_tokens)
    tokens = sum(open_shard(path).length for path in folder.glob(SHARD_PATTERN))
    skipped = sum(reader.counts.values())
    return {"documents": len(rows), "tokens": tokens, "skipped": skipped, "sha256": sha256}


@contextmanager
def replacing(folder: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yields a folder to fill, whose files then replace those of these patterns. Bad input leaves
    the old ones whole, and a kill leaves them whole or marked as unfinished."""
    folder.mkdir(parents=True, exist_ok=True)
    partial, moving = folder / ".partial", folder / MOVING_IN
    with locked(folder):
        shutil.rmtree(partial, ignore_errors=True)  # a killed run's
        try:
            partial.mkdir()
            yield partial
            moving.mkdir(exist_ok=True)
            for path in [path for pattern in patterns for path in folder.glob(pattern)]:
                path.unlink()
            for path in list(partial.iterdir()):
                path.rename(folder / path.name)
            moving.rmdir()
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def main(words: Sequence[str]) -> None:
    command = Command(__doc__, {"prepare": Prepare}, positional="files")
    command.exit_if_help(words)
    given = command.parse(words)
    refuse_together(given, "tokenizer", "train_bpe")
    flags = build(Prepare, given)
    if not flags.files or not flags.output_dir:
        raise InputError("usage: python prepare.py FILE... --output_dir DIR; see --help")
    folder = Path(flags.output_dir).expanduser()
    if flags.task == "classify":
        if "tokenizer" not in given:
            raise InputError("--task classify needs the base model as --tokenizer")
        files = [path for pattern in flags.files for path in find_tables(pattern)]
    elif stray := set(given) & (set(vars(TaskFlags())) - set(vars(ReadFlags()))):
        raise InputError(f"--{min(stray)} is for --task classify")
    else:
        files = find_files(flags.files)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file; name a folder")
    own = SHARD_PATTERN, "tokenizer.json", LABELS_FILE
    old = [path for pattern in own for path in folder.glob(pattern)]
    if old and not (flags.overwrite_output_dir or (folder / MOVING_IN).exists()):
        raise InputError(
            f"{folder} already holds {old[0].name}; add --overwrite_output_dir to replace it"
        )
    if flags.train_bpe is None:
        tokenizer = load_tokenizer(flags.tokenizer)
    else:
        tokenizer = train_bpe(sample_texts(files, flags), flags.train_bpe)

    with replacing(folder, own) as partial:
        if flags.task == "classify":
            counts = write_labelled(files, partial, tokenizer, flags)
        else:
            counts = write_shards(
                files, partial, tokenizer, flags, flags.shard_tokens, flags.workers
            )
    print(json.dumps(counts))


if __name__ == "__main__":
    with clean_exit():
        main(sys.argv[1:])
