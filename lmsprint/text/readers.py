"""Users' files as a stream of documents, in memory that does not grow with the file."""

import codecs
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal, TextIO

from lmsprint.errors import InputError, say
from lmsprint.text.arrow import import_pyarrow as import_pyarrow
from lmsprint.text.arrow import open_arrow
from lmsprint.text.paths import COMPRESSIONS, JSON_SUFFIXES, RAW_SUFFIXES, suffix
from lmsprint.text.paths import TEXT_SUFFIXES as TEXT_SUFFIXES
from lmsprint.text.paths import find_files as find_files
from lmsprint.text.paths import without_validation as without_validation

TEXT_FIELDS = ("text", "content", "body", "document")
BLOCK = 2**20
MAX_RECORD = 2**27  # characters in one line or JSON record

Document = Iterable[str]  # its text, in one block or several


@dataclass(frozen=True)
class ReadFlags:
    text_field: str | None = None  # the field or column of the text; by default `text` or the like
    split_on: Literal["file", "blank", "line"] = "file"  # what ends a document in a .txt file
    encoding: str | None = None  # of text and JSON files; by default it is recognised

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is unknown; try utf-8 or cp1252"
            ) from None


def read_documents(path: Path, flags: ReadFlags) -> Iterator[Document]:
    """A record with no text gives a blank document, for the caller to count as skipped."""
    kind = suffix(path)
    if kind not in RAW_SUFFIXES:
        raise InputError(
            f"{path}: cannot read this kind of file; use {', '.join(RAW_SUFFIXES)}, .csv or .tsv"
        )
    if kind == ".parquet":
        yield from _parquet_documents(path, flags)
    elif kind in JSON_SUFFIXES:
        with open_text(path, flags) as stream:
            yield from _json_documents(stream, path, flags)
    elif flags.split_on == "file":
        yield _text_blocks(path, flags)
    else:
        with open_text(path, flags) as stream:
            if flags.split_on == "line":
                yield from ([line.removesuffix("\n")] for line in lines(stream, path))
            else:
                runs = itertools.groupby(lines(stream, path), str.isspace)
                yield from (_paragraph(run) for blank, run in runs if not blank)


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


def _json_documents(stream: TextIO, path: Path, flags: ReadFlags) -> Iterator[Document]:
    field: str | None = None
    values = json_values(stream, path)
    head = list(itertools.islice(values, 2))
    wanted = [flags.text_field.lower()] if flags.text_field else TEXT_FIELDS
    for line, value in itertools.chain(head, values):
        where = f"{path}, line {line}"
        for record in records_of(value, wanted) if len(head) == 1 else [value]:
            if isinstance(record, dict) and record:
                if field not in record:
                    field = _choose_field(list(record), field or flags.text_field, where)
                record = record[field]
            if record not in (None, {}) and not isinstance(record, str):
                raise InputError(
                    f"{where}: expected text, not {json.dumps(record)[:40]}; name the field that "
                    "holds the text with --text_field"
                )
            yield [without_surrogates(record or "")]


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


def without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character and no tokenizer accepts."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def _choose_field(names: list[str], wanted: str | None, where: str) -> str:
    if wanted in names:
        return str(wanted)
    spelled = {name.strip().lower(): name for name in names}
    for candidate in [wanted.strip().lower()] if wanted else TEXT_FIELDS:
        if candidate in spelled:
            if not wanted and candidate != "text":
                say(
                    f"{where}: taking the text from {spelled[candidate]!r} (--text_field names "
                    "another)"
                )
            return spelled[candidate]
    raise InputError(
        f"{where}: no field {wanted or 'text'!r} among {', '.join(map(repr, names[:20]))}; "
        "name the one that holds the text with --text_field"
    )


def _parquet_documents(path: Path, flags: ReadFlags) -> Iterator[Document]:
    with open_arrow(path) as (schema, batches):
        column = _choose_field(schema.names, flags.text_field, str(path))
        for batch in batches(columns=[column]):
            for text in batch.column(0).to_pylist():
                if not isinstance(text, str | None):
                    raise InputError(
                        f"{path}: {column!r} is not text; name another with --text_field"
                    )
                yield [text or ""]
