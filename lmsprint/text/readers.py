"""Users' files as a stream of documents, in memory that does not grow with the file."""

import codecs
import io
import itertools
import json
import re
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from lmsprint.errors import InputError, say
from lmsprint.text.arrow import open_arrow
from lmsprint.text.fields import INSPECTED_RECORDS, Note, outer_fields, texts_of
from lmsprint.text.paths import COMPRESSIONS, DATA_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES, suffix
from lmsprint.text.read_flags import SPLIT_CHOICES
from lmsprint.text.read_flags import ReadFlags as ReadFlags

BLOCK = 2**20
MAX_RECORD = 2**27  # characters in one line or JSON record

Document = Iterable[str]  # its text, in one block or several


def read_documents(
    path: Path, flags: ReadFlags, note: Note = lambda topic, message: None
) -> Iterator[Document]:
    """A record with no text gives a blank document, for the caller to count as skipped."""
    kind = suffix(path)
    if kind in TEXT_SUFFIXES:
        return split_at_marks(_text_documents(path, flags), flags)
    if kind not in (*JSON_SUFFIXES, ".parquet", ".arrow"):
        raise InputError(
            f"{path}: cannot read this kind of file; use {', '.join(DATA_SUFFIXES)}. If it is "
            "plain text, end its name in .txt"
        )
    texts = (_json_texts if kind in JSON_SUFFIXES else _arrow_texts)(path, flags, note)
    return split_at_marks(([text] for text in texts), flags)


def _text_documents(path: Path, flags: ReadFlags) -> Iterator[Document]:
    if flags.split_on not in ("line", "blank"):
        yield _text_blocks(path, flags)
        return
    with open_text(path, flags) as stream:
        if flags.split_on == "line":
            yield from ([line.removesuffix("\n")] for line in lines(stream, path))
        else:
            runs = itertools.groupby(lines(stream, path), str.isspace)
            yield from (_paragraph(run) for blank, run in runs if not blank)


def split_at_marks(documents: Iterator[Document], flags: ReadFlags) -> Iterator[Document]:
    """Where --split_on is a mark. It is dropped, with the white space around it."""
    if flags.split_on in SPLIT_CHOICES:
        yield from documents
        return
    for document in documents:
        for _, run in itertools.groupby(_numbered(document, flags.split_on), itemgetter(0)):
            blocks = map(itemgetter(1), run)
            yield itertools.chain([next(blocks).lstrip()], blocks)


def _numbered(document: Document, mark: str) -> Iterator[tuple[int, str]]:
    """Its text in blocks, each with the count of the marks before it."""
    marks, held, tail = 0, "", BLOCK + len(mark)
    for block in document:
        *ended, held = (held + block).split(mark)
        yield from enumerate(map(str.rstrip, ended), marks)
        marks += len(ended)
        if len(held) > 2 * tail:  # its end may be the start of a mark
            yield marks, held[:-tail]
            held = held[-tail:]
    if held.strip() or not marks:
        yield marks, held.rstrip()


def _too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: over {MAX_RECORD:,} characters in one line or record; split it"
    )


def lines(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        yield line


def _paragraph(run: Iterable[str]) -> Iterator[str]:
    """Line by line, without the last one's end."""
    return (("\n" if i else "") + line.removesuffix("\n") for i, line in enumerate(run))


def _text_blocks(path: Path, flags: ReadFlags) -> Iterator[str]:
    with open_text(path, flags) as stream:
        while block := stream.read(BLOCK):
            yield block


@contextmanager
def open_text(path: Path, flags: ReadFlags, inspected_bytes: int = BLOCK) -> Iterator[TextIO]:
    with open_bytes(path) as stream:
        encoding = flags.encoding or _guess_encoding(stream, path, inspected_bytes)
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding)
    except UnicodeError:
        with open_bytes(path) as stream:
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            line = next((n for n, line in enumerate(text, 1) if "\ufffd" in line), 1)
        raise InputError(
            f"{path}, line {line}: not valid {encoding.removesuffix('-sig')}; name the file's "
            "encoding with --encoding, such as cp1252"
        ) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Unpacked as its name says. Gzip goes by its first bytes, as browsers unpack it unasked."""
    name = COMPRESSIONS.get(path.suffix.lower(), "io").replace("gzip", "io")
    try:
        with path.open("rb") as file:
            codec = import_module("gzip" if file.read(2) == b"\x1f\x8b" else name)
    except ImportError:
        cure = "run `pip install backports.zstd`" if "zstd" in name else "unpack the file"
        raise InputError(f"reading {path} needs Python's {name}; {cure}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    own_errors = [getattr(codec, kind, OSError) for kind in ("LZMAError", "ZstdError")]
    try:
        with codec.open(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, zlib.error, *own_errors) as error:
        raise InputError(
            f"{path} is unreadable or cut short ({error}); copy it again, or unpack it"
        ) from None


def _guess_encoding(stream: BinaryIO, path: Path, inspected_bytes: int) -> str:
    head = stream.read(BLOCK)
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 1000 + 1:
        raise InputError(f"{path} holds binary data, not text; token shards must end in .bin")
    decode, invalid = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode, False
    while head and inspected_bytes > 0:
        text = decode(head, final=len(head) < BLOCK)
        if not text.isascii() and re.search("[^\0-\x7f\udc80-\udcff]", text):
            return "utf-8"
        invalid |= not text.isascii()
        head, inspected_bytes = stream.read(BLOCK), inspected_bytes - BLOCK
    if invalid:
        say(f"warning: {path} is not UTF-8; reading it as Windows-1252 (--encoding names another)")
        return "cp1252"
    return "utf-8"


def json_values(stream: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Values with their line numbers: one after another, or the items of one array."""
    decode, gap = json.JSONDecoder(strict=False).raw_decode, re.compile(r"[\s,\ufeff]*")
    text, at, counted, line, brackets, ended = "", 0, 0, 1, 0, False
    while True:
        at = gap.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if text.startswith("]" if brackets == 1 else "[", at):
            if brackets == 2:
                raise InputError(
                    f"{path}, line {line}: found a second array; give one text or object a line"
                )
            brackets, at = brackets + 1, at + 1
            continue
        if ended and at == len(text):
            if brackets == 1:
                raise InputError(
                    f"{path}, line {line}: the array never closes; the file is cut short"
                )
            return
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            may_go_on = error.pos > len(text) - 16 or error.msg.startswith("Unterminated string")
            if may_go_on and len(text) - at > MAX_RECORD:
                raise _too_long(path, line) from None
            if ended or not may_go_on:
                found = line + text.count("\n", at, error.pos)
                raise InputError(
                    f"{path}, line {line}: the record that starts here is not valid JSON "
                    f"({error.msg.removesuffix(' at')}, in line {found}); mend or remove it"
                ) from None
            held = len(text) - at  # doubling keeps a long record linear
            more = stream.read(max(BLOCK, min(held, MAX_RECORD + 1 - held)))
            text, at, counted, ended = text[at:] + more, 0, 0, not more
        except (RecursionError, ValueError):
            raise InputError(
                f"{path}, line {line}: a value is too deep or too long; remove it"
            ) from None
        else:
            yield line, value
            at = end


def _json_texts(path: Path, flags: ReadFlags, note: Note) -> Iterator[str]:
    with open_text(path, flags) as stream:
        values = json_values(stream, path)
        if len(head := list(itertools.islice(values, 2))) == 1:
            (line, whole), outer = head[0], (flags.text_field or "").rpartition(".")[0]
            items = records_of(whole, outer_fields(flags.text_field))
            through = isinstance(whole, dict) and whole.get(outer) is items  # as `data.text` leads
            head = [(line, {outer: item} if through else item) for item in items]
        records = ((f"{path}, line {n}", value) for n, value in itertools.chain(head, values))
        yield from texts_of(records, flags.text_field, note)


def records_of(value: Any, fields: Collection[str]) -> list[Any]:
    """The records of a file that is one value: a wrapper, pandas' layouts, or one record.
    `fields` are a record's own, in lower case, so an object that has one is no wrapper."""
    if not isinstance(value, dict) or not value:
        return [value]
    match value:
        case {"columns": list(names), "data": list(data)} if all(type(r) is list for r in data):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
    items = list(value.values())
    named = [item for key, item in value.items() if key.strip().lower() in fields]
    lists = [x for x in named or items if isinstance(x, list) and x]
    if len(wrapped := [x for x in lists if isinstance(x[0], dict)]) == 1:
        return wrapped[0]
    if all(isinstance(x, list) and len(x) == len(items[0]) for x in items):
        return [dict(zip(value, row, strict=True)) for row in zip(*items, strict=True)]
    if all(isinstance(x, dict) for x in items):
        rows = dict.fromkeys(key for column in items for key in column)
        if all(key.isdigit() for key in rows):
            return [{name: column.get(key) for name, column in value.items()} for key in rows]
        return [value] if named else items
    return lists[0] if named and len(lists) == 1 else [value]


def _arrow_texts(path: Path, flags: ReadFlags, note: Note) -> Iterator[str]:
    """Only the first rows are read whole, to see what else they hold."""
    with open_arrow(path) as (schema, batches):

        def records(columns: list[str]) -> Iterator[tuple[str, Any]]:
            rows = (row for batch in batches(columns=columns) for row in batch.to_pylist())
            return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))

        used = [
            name for name in schema.names if name.strip().lower() in outer_fields(flags.text_field)
        ]
        # Images would be large, and nanoseconds do not convert to Python's times.
        plain = [f.name for f in schema if not re.search(r"binary|\[ns", str(f.type))]
        head = itertools.islice(records(list(dict.fromkeys(used + plain))), INSPECTED_RECORDS)
        deque(texts_of(head, flags.text_field, note), maxlen=0)
        yield from texts_of(records(used), flags.text_field, note)
