"""Raw files to token shards, on all cores and in bounded memory."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lmsprint.errors import InputError, say
from lmsprint.flags import build
from lmsprint.shards import SHARD_TOKENS, ShardWriter
from lmsprint.text.fields import INSPECTED_RECORDS, Note, note_unused
from lmsprint.text.paths import suffix
from lmsprint.text.readers import Document, ReadFlags, read_documents, split_at_marks
from lmsprint.tokenizer import Tokenizer

JOB_CHARACTERS = 2**18
BPE_SAMPLE_CHARACTERS = 2**25
BPE_SEARCHED = 16  # times as many are read, at most, to draw the sample from
BPE_PIECE = 4096  # characters, as the trainer is quadratic in the length of a text with no spaces
END_MARKS = re.compile(r"<(\|end_?of_?text\||/s|eos|EOD)>")
MAX_NOTES = 30
MIN_BYTES_PER_TOKEN = 2.0  # a fitting tokenizer gives about 4
MAX_UNKNOWN_SHARE = 0.01


class Part(NamedTuple):
    """A short document, or a stretch of a long one."""

    text: str
    opens: bool
    closes: bool


def documents_in(
    path: Path, flags: ReadFlags, note: Note = lambda topic, message: None
) -> Iterable[Document]:
    """A spreadsheet is read whole, as in fine-tuning. The texts of a pair make one document."""
    if suffix(path) not in (".csv", ".tsv"):
        return read_documents(path, flags, note)
    # Imported here, as pretraining on any other kind of file needs neither.
    from lmsprint.text.labelled import KNOWN_FIELDS, text_columns
    from lmsprint.text.tables import TableFlags, read_table

    names = flags.text_field.split(",") if flags.text_field else []
    own = {"text_field": names[0] if names else None, "pair_field": None}
    table_flags = build(TableFlags, vars(flags) | own)
    table = read_table(path, table_flags, [*KNOWN_FIELDS, *names], flags)
    if flags.text_field and table.find(flags.text_field):
        names = [flags.text_field]
    columns = [table.require(name, "--text_field") for name in names]
    if not (columns := columns or text_columns(table, table_flags)):
        raise table.lacks("obvious column of text", "--text_field")
    note(f"columns {columns}", f"{path}: reading {' and '.join(map(repr, columns))}")
    cells = ((c, value) for c in table.columns for value in table.values(c)[:INSPECTED_RECORDS])
    note_unused(cells, columns, str(path), note)
    rows = zip(*map(table.texts, columns), strict=True)
    return split_at_marks((["\n".join(texts)] for texts in rows), flags)


def _starts(files: Sequence[Path], flags: ReadFlags, characters: int) -> Iterator[str]:
    """At most about this many characters, shared among the files by their sizes."""
    sizes, owed = [path.stat().st_size for path in files], 0.0
    per_byte = characters / max(1, sum(sizes))
    for path, size in zip(files, sizes, strict=True):
        if (owed := owed + size * per_byte) <= 0:
            continue
        blocks = itertools.chain.from_iterable(documents_in(path, flags))
        for piece in (b[i : i + BPE_PIECE] for b in blocks for i in range(0, len(b), BPE_PIECE)):
            yield piece
            if (owed := owed - len(piece)) <= 0:
                break


def sample_texts(files: Sequence[Path], flags: ReadFlags) -> Iterator[str]:
    """A bounded sample for training a BPE: a small corpus whole, or else evenly spaced pieces."""
    searched = BPE_SEARCHED * BPE_SAMPLE_CHARACTERS
    total, owed = sum(map(len, _starts(files, flags, searched))), 0
    for piece in _starts(files, flags, searched):
        if (owed := owed + len(piece) * BPE_SAMPLE_CHARACTERS) > 0:
            owed -= len(piece) * total
            yield piece


def report_short_vocabulary(tokenizer: Tokenizer, size: int) -> None:
    if tokenizer.size < size:
        say(
            f"warning: this text yields only {tokenizer.size:,} of the BPE's {size:,} entries; "
            f"add text, or give --train_bpe {tokenizer.size}"
        )


def _parts(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    flags: ReadFlags,
    counts: dict[str, Any],
    note: Note,
) -> Iterator[Part]:
    def checked(text: str) -> str:
        if mark := END_MARKS.search(text):
            note(
                "marks",
                f"warning: {path} spells {mark[0]}, which is learned as ordinary text; "
                f"--split_on '{mark[0]}' ends documents there",
            )
        return text

    empty = []
    for path in files:
        before = counts["documents"]
        for document in documents_in(path, flags, note):
            parts = tokenizer.parts(map(checked, document))
            text, opens = next(parts), True
            for following in parts:
                yield Part(text, opens, False)
                text, opens = following, False
            blank = opens and not text.strip()
            counts["skipped" if blank else "documents"] += 1
            if not blank:
                yield Part(text, opens, True)
        empty += [path] * (counts["documents"] == before)
    if 0 < len(empty) < len(files):
        note("empty", f"warning: {len(empty):,} file(s) hold no text, such as {empty[0]}")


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
    said: dict[str, str] = {}

    def note(topic: str, message: str) -> None:
        if topic not in said and len(said) < MAX_NOTES:
            say(said.setdefault(topic, message))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = workers or cores or 1
    say(
        f"tokenizing {len(files)} file(s) with {'tiktoken' if tokenizer.fast else 'tokenizers'} on "
        f"{workers} thread(s)"
    )
    counts: dict[str, Any] = {"documents": 0, "tokens": 0, "skipped": 0}
    writer, text_bytes, unknown = ShardWriter(folder, tokenizer, shard_tokens), 0, 0
    parts = _parts(files, tokenizer, flags, counts, note)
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
        note(
            "poor fit",
            f"warning: the tokenizer fits this text poorly: {text_bytes / text_tokens:.1f} bytes a "
            f"token (about 4 is usual), {unknown / text_tokens:.1%} unknown. For a new model, "
            "--train_bpe 32768 in place of --tokenizer trains one on it",
        )
    return counts | {"tokens": writer.tokens, "sha256": writer.sha256.hexdigest()}
