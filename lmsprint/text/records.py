"""Users' files as text and as records, for pretraining and fine-tuning alike.

`records` reads JSON, Parquet and Arrow in memory that does not grow with the file, and `pick` finds
a field in a record. `open_text` handles compression and character encodings.
"""

import ast
import codecs
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from lmsprint.errors import InputError, say
from lmsprint.text.paths import COMPRESSIONS, JSON_SUFFIXES, suffix

BLOCK = 2**20  # bytes or characters read at once
MAX_RECORD = 2**27  # characters in one line or JSON record
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
NUMPY_CALL = re.compile(rf"({QUOTED})|(?:array|np\.\w+)\(|(?:,\s*dtype=[^)]*)?\)", re.DOTALL)
LIST_ITEM = re.compile(rf"""({QUOTED}|[\d.]+|[\]}}])(\s+(?=['"\d\[{{-]))?""", re.DOTALL)


def records(
    path: Path,
    encoding: str | None = None,
    inspected_bytes: int = BLOCK,
    columns: list[str] | None = None,
) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON file with its line number, or each row of a Parquet or Arrow file as a
    dict of its `columns`, with its row number."""
    if suffix(path) in JSON_SUFFIXES:
        with open_text(path, encoding, inspected_bytes) as stream:
            yield from _json_values(stream, path)
    else:
        with open_arrow(path) as (_, batches):
            rows = (row for batch in batches(columns=columns) for row in batch.to_pylist())
            yield from enumerate(rows, 1)


def pick(record: Any, name: str, default: Any = None) -> Any:
    """The value at a dotted name such as `meta.title`, whatever the keys' case and padding. In a
    list, `turns.0` is the first item, and `turns.text` lists that field of every item."""
    if (value := structure(record)) is None:
        return None
    if isinstance(value, list):
        return _pick_in_list(value, name.split("."), default)
    if not isinstance(value, dict):
        return default
    if name in value:
        return value[name]
    by_plain_key = {str(key).strip().casefold(): item for key, item in value.items()}
    steps = name.strip().split(".")
    for length in range(len(steps), 0, -1):  # a key may itself hold dots
        key, rest = ".".join(steps[:length]), ".".join(steps[length:])
        if key.casefold() in by_plain_key:
            found = value.get(key, by_plain_key[key.casefold()])
            return pick(found, rest, default) if rest else found
    return default


def _pick_in_list(items: list[Any], steps: list[str], default: Any) -> Any:
    found: Any
    if fields := list(itertools.takewhile(lambda step: not step.isdecimal(), steps)):
        picked = (pick(item, ".".join(fields)) for item in items)
        found, rest = [value for value in picked if value is not None], steps[len(fields) :]
    else:
        index, rest = int(steps[0]), steps[1:]
        found = items[index] if index < len(items) else None
    return pick(found, ".".join(rest), default) if rest else found


def _json_values(stream: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number, from values in a row or from the items of one array."""
    decode, gap = json.JSONDecoder(strict=False).raw_decode, re.compile(r"[\s,\ufeff]*")
    text, at, ended = "", 0, False  # the buffer, the position in it, and whether the file is read
    line, counted = 1, 0  # the line number at position `counted`
    brackets = 0  # seen of the outer array: 1 inside it, 2 after it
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


def unwrap(value: Any, fields: Collection[str]) -> list[Any]:
    """The records in a file that is one JSON value: an object around a list of records, one of
    pandas' layouts, or a single record. `fields` are a record's own field names, in lower case: an
    object that has one of them is taken for a record."""
    if not isinstance(value, dict) or not value:
        return [value]
    match value:
        case {"columns": list(names), "data": list(data)} if all(type(r) is list for r in data):
            return [dict(zip(map(str, names), row, strict=False)) for row in data]
    items = list(value.values())
    named = [item for key, item in value.items() if key.strip().lower() in fields]
    lists = [x for x in named or items if isinstance(x, list) and x]
    if len(wrapped := [x for x in lists if isinstance(x[0], dict)]) == 1:  # {"data": [{...}, ...]}
        return wrapped[0]
    if all(isinstance(x, list) and len(x) == len(items[0]) for x in items):  # a list a column
        return [dict(zip(value, row, strict=True)) for row in zip(*items, strict=True)]
    if all(isinstance(x, dict) for x in items):
        rows = dict.fromkeys(key for column in items for key in column)
        if all(key.isdigit() for key in rows):  # {"text": {"0": ..., "1": ...}}
            return [{name: column.get(key) for name, column in value.items()} for key in rows]
        return [value] if named else items
    return lists[0] if named and len(lists) == 1 else [value]


@contextmanager
def open_text(
    path: Path, encoding: str | None, inspected_bytes: int = BLOCK
) -> Iterator[io.TextIOWrapper]:
    """Without an `encoding`, the first `inspected_bytes` of the file decide it."""
    with open_bytes(path) as stream:
        encoding = encoding or _guess_encoding(stream, path, inspected_bytes)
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
    """Decompresses by the file's suffix. Gzip alone is recognised by its first bytes, because
    browsers unpack a .gz file without renaming it."""
    name = COMPRESSIONS.get(path.suffix.lower(), "io")  # of the module that opens the file
    if name == "gzip":
        name = "io"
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
    # UTF-16 with no byte order mark has a zero in every other byte of Latin text.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > len(head) / 1000 + 1:
        raise InputError(f"{path} holds binary data, not text; token shards must end in .bin")
    decode, invalid = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode, False
    while head and inspected_bytes > 0:
        text = decode(head, final=len(head) < BLOCK)
        if not text.isascii() and re.search("[^\0-\x7f\udc80-\udcff]", text):
            return "utf-8"  # it has a valid character of several bytes
        invalid |= not text.isascii()
        head, inspected_bytes = stream.read(BLOCK), inspected_bytes - BLOCK
    if invalid:
        say(f"warning: {path} is not UTF-8; reading it as Windows-1252 (--encoding names another)")
        return "cp1252"
    return "utf-8"


def read_lines(
    path: Path, encoding: str | None, inspected_bytes: int = BLOCK, keep_crs: bool = False
) -> Iterator[str]:
    """Each line with its newline, as LF unless `keep_crs`. An endless line is refused."""
    with open_text(path, encoding, inspected_bytes) as stream:
        stream.reconfigure(newline="" if keep_crs else None)
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise _too_long(path, number)
            yield line


def _too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: over {MAX_RECORD:,} characters in one line or record; split it"
    )


def without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character and no tokenizer accepts."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@contextmanager
def open_arrow(path: Path) -> Iterator[tuple[Any, Callable[..., Iterator[Any]]]]:
    """The schema, and a function `batches(columns=names)` that reads the file from its start."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    kind = "Arrow" if path.suffix.lower() == ".arrow" else "Parquet"

    def stream() -> Any:
        return pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))

    try:
        if kind == "Arrow":
            yield stream().schema, lambda columns: (batch.select(columns) for batch in stream())
        else:
            with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
                yield file.schema_arrow, partial(file.iter_batches, batch_size=256)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or cut short, and not a whole {kind} file ({error}); copy it again"
        ) from None


def structure(cell: Any) -> Any:
    """The list or object that a string spells, as JSON or as Python or NumPy print it, since CSV
    holds them as text. Any other cell is returned unchanged."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy prints no commas, and Python would join neighbouring strings into one.
    spelled = NUMPY_CALL.sub(lambda match: match[1] or "", cell.strip())
    spelled = LIST_ITEM.sub(lambda match: match[1] + "," * bool(match[2]), spelled)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(spelled)
    return cell


def leaves(name: str, cell: Any, depth: int = 4) -> list[str]:
    """The dotted names of a cell's innermost fields."""
    if not (depth and isinstance(value := structure(cell), dict)):
        return [name]
    return [x for key, item in value.items() for x in leaves(f"{name}.{key}", item, depth - 1)]


def has_content(cell: Any) -> bool:
    """False for None, NaN, white space, and an empty list or object."""
    return cell is not None and cell == cell and str(cell).strip() not in ("", "[]", "{}")


def arrow_schema(path: Path) -> Any:
    with open_arrow(path) as (schema, _):
        return schema
