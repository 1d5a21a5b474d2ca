"""Raw files to token shards, on all cores and in bounded memory."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from data import SHARD_TOKENS, ShardWriter
from lmsprint.errors import InputError, say
from lmsprint.text.readers import Document, ReadFlags, read_documents, suffix
from lmsprint.tokenizer import Tokenizer

JOB_CHARACTERS = 2**18
BPE_SAMPLE_CHARACTERS = 2**25
BPE_SAMPLE_FILES = 256
MIN_BYTES_PER_TOKEN = 2.0  # a fitting tokenizer gives about 4
MAX_UNKNOWN_SHARE = 0.01


class Part(NamedTuple):
    """A short document, or a stretch of a long one."""

    text: str
    opens: bool
    closes: bool


def documents_in(path: Path, flags: ReadFlags) -> Iterable[Document]:
    """A spreadsheet is read whole, as in fine-tuning. The texts of a pair make one document."""
    if suffix(path) not in (".csv", ".tsv"):
        return read_documents(path, flags)
    # Imported here, as pretraining on any other kind of file needs neither.
    from lmsprint.text.labelled import KNOWN_FIELDS, text_columns
    from lmsprint.text.tables import TableFlags, read_table

    table_flags = TableFlags(text_field=flags.text_field, encoding=flags.encoding)
    table = read_table(path, table_flags, KNOWN_FIELDS)
    if not (columns := text_columns(table, table_flags)):
        raise table.lacks("obvious column of text", "--text_field")
    say(f"{path}: reading {' and '.join(map(repr, columns))}")
    return (["\n".join(texts)] for texts in zip(*map(table.texts, columns), strict=True))


def sample_texts(files: Sequence[Path], flags: ReadFlags) -> Iterator[str]:
    """A bounded sample for training a BPE: the starts of files spread over the corpus."""
    chosen = files[:: -(-len(files) // BPE_SAMPLE_FILES)]
    for path in chosen:
        left = BPE_SAMPLE_CHARACTERS // len(chosen)
        for block in itertools.chain.from_iterable(documents_in(path, flags)):
            # Short pieces, as the trainer is quadratic in the length of a text with no spaces.
            yield from (block[i : i + 4096] for i in range(0, min(left, len(block)), 4096))
            if (left := left - len(block)) <= 0:
                break


def _parts(
    files: Sequence[Path], tokenizer: Tokenizer, flags: ReadFlags, counts: dict[str, Any]
) -> Iterator[Part]:
    for path in files:
        for document in documents_in(path, flags):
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
    writer, text_bytes, unknown = ShardWriter(folder, tokenizer, shard_tokens), 0, 0
    parts = _parts(files, tokenizer, flags, counts)
    with tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False) as progress:
        for tokens, size in _encode_in_order(parts, tokenizer, workers):
            writer.write(tokens)
            text_bytes += size
            unknown += int((tokens == tokenizer.unknown).sum())
            progress.update(len(tokens))
    writer.close()
    if not writer.tokens:
        raise InputError(f"{files[0]}{' and the other files' * (len(files) > 1)}: found no text")
    tokenizer.save(folder)

    text_tokens = max(1, writer.tokens - counts["documents"] * tokenizer.marks(1))
    if text_bytes < MIN_BYTES_PER_TOKEN * text_tokens or unknown > MAX_UNKNOWN_SHARE * text_tokens:
        say(
            f"warning: the tokenizer fits this text poorly: {text_bytes / text_tokens:.1f} bytes a "
            f"token (about 4 is usual), {unknown / text_tokens:.1%} unknown. --train_bpe 32768 "
            "trains one on it"
        )
    return counts | {"tokens": writer.tokens, "sha256": writer.sha256.hexdigest()}
