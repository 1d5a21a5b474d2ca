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

from lmsprint.errors import InputError
from lmsprint.text.paths import COMPRESSIONS, JSON_SUFFIXES, ZSTD, suffix

BLOCK = 2**20  # bytes or characters read at once
MAX_RECORD = 2**27  # characters in one line or JSON record
MAX_DEPTH = 100  # lists and objects within each other
MAX_PRINTED = 2**20  # characters in a list as Python prints it, whose parser needs much memory
MAX_FILLER = 2**26  # bytes in a row that are blank, or that are compressed over MAX_RATIO times
MAX_RATIO = 200  # prose compresses about 4 times, and logs about 30
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),  # first: UTF-16's mark starts one
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
LIKELY_ENCODINGS = (
    "cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5 euc_jp "
    "koi8_r mac_roman"
)
# A closing quote or bracket is optional, so that no match fails late and is tried again.
QUOTED = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
NUMPY_CALL = re.compile(rf"({QUOTED})|(?:array|np\.\w+)\(|,\s*dtype=[^)]*\)?|\)", re.DOTALL)
LIST_ITEM = re.compile(rf"""({QUOTED}|[\d.]+|[\]}}])(\s+(?=['"\d\[{{-]))?""", re.DOTALL)


def records(
    path: Path, encoding: str | None = None, columns: list[str] | None = None
) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON file with its line number, or each row of a Parquet or Arrow file as a
    dict of its `columns`, with its row number."""
    if suffix(path) in JSON_SUFFIXES:
        with open_text(path, encoding) as stream:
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
            if is_too_deep(value):
                raise RecursionError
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
                f"{path}, line {line}: a value is too deep (over {MAX_DEPTH} levels), or a number "
                "too long; remove the record"
            ) from None
        else:
            yield line, value
            at = end


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, list | dict)]):
            return False
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    return True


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
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Text as its byte-order mark says, or else in `encoding`, or else in UTF-8."""
    with open_bytes(path) as stream:
        head = stream.peek()
        marked = (name for name, marks in BYTE_ORDER_MARKS.items() if head.startswith(marks))
        encoding = next(marked, encoding)
        # Zeros are valid UTF-8, but text has next to none. UTF-16 and binary files have many.
        if not encoding and head.count(0) > len(head) / 1000 + 1:
            likely = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
            raise InputError(
                f"{path} holds binary data, or UTF-16 with no byte-order mark. If it is text, give "
                f"--encoding {likely}; token shards must end in .bin"
            )
        try:
            yield io.TextIOWrapper(stream, encoding or "utf-8")
        except UnicodeError:
            raise _wrong_encoding(path, (encoding or "utf-8").removesuffix("-sig")) from None


def _wrong_encoding(path: Path, encoding: str) -> InputError:
    """Names the first bad line and the likely encodings, each with its reading of that line: only
    someone who knows the language can be sure."""
    from charset_normalizer import from_bytes

    sample, bad = b"", (1, b"")
    decode = codecs.getincrementaldecoder(encoding)("replace").decode
    with open_bytes(path) as stream:
        for number, line in enumerate(iter(partial(stream.readline, BLOCK), b""), 1):
            if not bad[1] and "\ufffd" in decode(line):
                bad = number, line
            if len(sample) < 2**16 and not line.isascii():
                sample += line
            if bad[1] and number > bad[0] + 1000:
                break
    found = f"{path}, line {bad[0]}: not valid {encoding}"
    faulty = ["\ufffd" in line for line in sample.decode(encoding, "replace").splitlines()]
    if encoding == "utf-8" and 2 * sum(faulty) <= len(faulty):
        return InputError(f"{found}, unlike other lines. Mend it: no --encoding fits them all")
    matches = list(from_bytes(sample, threshold=0.5, cp_isolation=LIKELY_ENCODINGS.split()))
    names = [match.encoding for match in matches]
    if any("cp1252" in m.could_be_from_charset and m.chaos <= matches[0].chaos for m in matches):
        names.insert(0, "cp1252")  # the commonest, where it fits as well as any
    start = max(0, len(re.split(b"[\x80-\xff]", bad[1])[0]) - 10)
    readings = {bad[1][start:].decode(name, "replace")[:40].strip(): name for name in names[::-1]}
    best = sorted(readings.items(), key=lambda item: names.index(item[1]))[:3]
    advice = ", or ".join(f"--encoding {name} if it reads {text!r}" for text, name in best)
    return InputError(f"{found}. Give {advice or 'its --encoding, such as cp1252'}")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Decompresses by the file's suffix. Gzip alone is recognised by its first bytes, because
    browsers unpack a .gz file without renaming it."""
    errors: tuple[type[Exception], ...] = OSError, EOFError, zlib.error
    name = COMPRESSIONS.get(path.suffix.lower(), "gzip")  # of the module that opens the file
    try:
        with path.open("rb") as file:
            stream: Any = file
            if name != "gzip" or file.peek().startswith(b"\x1f\x8b"):
                codec = import_module(name)
                errors += tuple(
                    getattr(codec, kind, OSError) for kind in ("LZMAError", "ZstdError")
                )
                stream = _open_zstd(codec, file, path) if name == ZSTD else codec.open(file)
            yield io.BufferedReader(_Joined(_without_filler(stream, file, path)), 2**16)
    except ImportError:
        raise InputError(f"reading {path} needs Python's {name}; unpack the file") from None
    except errors as error:
        raise InputError(
            f"{path} is unreadable or cut short ({error}); copy it again, or unpack it"
        ) from None


def _open_zstd(zstd: Any, file: BinaryIO, path: Path) -> Any:
    """Allows windows of 2 GiB, as `zstd --long=31` declares. The decoder would reserve them whole,
    so the declared size is lowered to the most that this file may unpack to (RFC 8878, 3.1.1.1)."""
    header = bytearray(file.read(6))
    if len(header) == 6 and header.startswith(b"\x28\xb5\x2f\xfd") and not header[4] & 0x20:
        window_log = (MAX_FILLER + MAX_RATIO * path.stat().st_size).bit_length()
        header[5] = min(header[5], (window_log - 10) << 3)
    blocks = itertools.chain([bytes(header)], iter(partial(file.read, 2**16), b""))
    return zstd.open(_Joined(blocks), options={zstd.DecompressionParameter.window_log_max: 31})


def _without_filler(stream: BinaryIO, file: BinaryIO, path: Path) -> Iterator[bytes]:
    """The blocks of `stream`, which unpacks `file`. Blocks that are blank or that took next to no
    room are held back, so that a small file of endless lines is refused before any is parsed."""
    held, start = list[bytes](), 0
    while block := stream.read(2**16):
        held.append(block)
        if (size := len(held) * 2**16) > MAX_FILLER:
            raise InputError(
                f"{path}: over {MAX_FILLER // 2**20} MiB in a row are blank, or are compressed "
                f"over {MAX_RATIO} times. If it is real data, unpack it and remove its blank lines"
            )
        if not block.isspace() and size <= MAX_RATIO * (file.tell() - start):
            yield from held
            held, start = [], file.tell()
    yield from held


class _Joined(io.RawIOBase):
    """A stream of these blocks."""

    def __init__(self, blocks: Iterator[bytes]):
        self.blocks, self.rest = blocks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.rest or next(self.blocks, b"")
        size = min(len(block), len(buffer))
        buffer[:size], self.rest = block[:size], block[size:]
        return size


def read_lines(path: Path, encoding: str | None, keep_crs: bool = False) -> Iterator[str]:
    """Each line with its newline, as LF unless `keep_crs`. An endless line is refused."""
    with open_text(path, encoding) as stream:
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
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        try:
            value = json.loads(cell)
        except json.JSONDecodeError:
            if len(cell) > MAX_PRINTED:
                raise
            # NumPy prints no commas, and Python would join neighbouring strings into one.
            spelled = NUMPY_CALL.sub(lambda match: match[1] or "", cell.strip())
            value = ast.literal_eval(LIST_ITEM.sub(lambda m: m[1] + "," * bool(m[2]), spelled))
        return cell if is_too_deep(value) else value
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
