"""Files as documents for pretraining: which fields hold the text, and where a document ends."""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError
from lmsprint.flags import build
from lmsprint.text.flags import SPLIT_CHOICES, ReadFlags
from lmsprint.text.labelled import KNOWN_FIELDS, text_columns
from lmsprint.text.paths import DATA_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES, suffix
from lmsprint.text.records import (
    BLOCK,
    arrow_schema,
    open_text,
    pick,
    read_lines,
    records,
    unwrap,
    without_surrogates,
)
from lmsprint.text.tables import TableFlags, read_table

Document = Iterable[str]  # a document's text, in one block or several
TEXT_FIELDS = ("text", "content", "body", "document")
INSPECTED_RECORDS = 256  # unused text is sought in the first 256 records, then in every 256th

Note = Callable[[str, str], None]  # takes a topic and a warning, which is printed once a topic


def read_documents(
    path: Path, flags: ReadFlags, note: Note = lambda topic, message: None
) -> Iterator[Document]:
    """A record with no text gives a blank document, for the caller to count as skipped."""
    kind = suffix(path)
    if kind in TEXT_SUFFIXES:
        return _split_at_delimiter(_text_documents(path, flags), flags)
    if kind in JSON_SUFFIXES:
        texts = _json_texts(path, flags, note)
    elif kind in (".parquet", ".arrow"):
        texts = _arrow_texts(path, flags, note)
    elif kind in (".csv", ".tsv"):
        texts = _table_texts(path, flags, note)
    else:
        raise InputError(
            f"{path}: cannot read this kind of file; use {', '.join(DATA_SUFFIXES)}. If it is "
            "plain text, end its name in .txt"
        )
    return _split_at_delimiter(([text] for text in texts), flags)


def _text_documents(path: Path, flags: ReadFlags) -> Iterator[Document]:
    if flags.split_on == "line":
        return ([line.removesuffix("\n")] for line in read_lines(path, flags.encoding))
    if flags.split_on == "blank":
        runs = itertools.groupby(read_lines(path, flags.encoding), str.isspace)
        return (_paragraph(run) for blank, run in runs if not blank)
    return iter([_text_blocks(path, flags)])


def _split_at_delimiter(documents: Iterator[Document], flags: ReadFlags) -> Iterator[Document]:
    """If --split_on is a delimiter, cuts there, and drops it with the white space around it."""
    if flags.split_on in SPLIT_CHOICES:
        yield from documents
        return
    for document in documents:
        for _, run in itertools.groupby(_numbered_blocks(document, flags.split_on), itemgetter(0)):
            blocks = map(itemgetter(1), run)
            yield itertools.chain([next(blocks).lstrip()], blocks)


def _numbered_blocks(document: Document, delimiter: str) -> Iterator[tuple[int, str]]:
    """The document's text in blocks, each with the number of delimiters before it."""
    seen, held, tail = 0, "", BLOCK + len(delimiter)
    for block in document:
        *ended, held = (held + block).split(delimiter)
        yield from enumerate(map(str.rstrip, ended), seen)
        seen += len(ended)
        if len(held) > 2 * tail:  # keep the tail, where a delimiter may have begun
            yield seen, held[:-tail]
            held = held[-tail:]
    if held.strip() or not seen:
        yield seen, held.rstrip()


def _paragraph(run: Iterable[str]) -> Iterator[str]:
    """The lines, without the last line's newline."""
    return (("\n" if i else "") + line.removesuffix("\n") for i, line in enumerate(run))


def _text_blocks(path: Path, flags: ReadFlags) -> Iterator[str]:
    with open_text(path, flags.encoding) as stream:
        while block := stream.read(BLOCK):
            yield block


def _json_texts(path: Path, flags: ReadFlags, note: Note) -> Iterator[str]:
    values = records(path, flags.encoding)
    head = list(itertools.islice(values, 2))
    if len(head) == 1:  # one JSON value may wrap all the records
        line, whole = head[0]
        items = unwrap(whole, _outer_fields(flags.text_field))
        wrapper_key = (flags.text_field or "").rpartition(".")[0]
        if isinstance(whole, dict) and whole.get(wrapper_key) is items:  # --text_field data.text
            items = [{wrapper_key: item} for item in items]
        head = [(line, item) for item in items]
    return _texts(itertools.chain(head, values), f"{path}, line", flags.text_field, note)


def _arrow_texts(path: Path, flags: ReadFlags, note: Note) -> Iterator[str]:
    """Only the first rows are read with all their columns, to warn of text that goes unused."""
    schema, wanted, place = arrow_schema(path), _outer_fields(flags.text_field), f"{path}, row"
    used = [name for name in schema.names if name.strip().lower() in wanted]
    # Images would be large, and nanoseconds do not convert to Python's times.
    plain = [field.name for field in schema if not re.search(r"binary|\[ns", str(field.type))]
    whole_rows = records(path, columns=list(dict.fromkeys(used + plain)))
    list(_texts(itertools.islice(whole_rows, INSPECTED_RECORDS), place, flags.text_field, note))
    return _texts(records(path, columns=used), place, flags.text_field, note)


def _table_texts(path: Path, flags: ReadFlags, note: Note) -> Iterator[str]:
    """A spreadsheet is read whole, as in fine-tuning. The texts of a pair make one document."""
    names = flags.text_field.split(",") if flags.text_field else []
    first_column = {"text_field": names[0] if names else None, "pair_field": None}
    table_flags = build(TableFlags, vars(flags) | first_column)
    table = read_table(path, table_flags, [*KNOWN_FIELDS, *names], flags)
    if flags.text_field and table.find(flags.text_field):
        names = [flags.text_field]
    columns = [table.require(name, "--text_field") for name in names]
    if not (columns := columns or text_columns(table, table_flags)):
        raise table.lacks("obvious column of text", "--text_field")
    note(f"columns {columns}", f"{path}: reading {' and '.join(map(repr, columns))}")
    cells = ((c, value) for c in table.columns for value in table.head(INSPECTED_RECORDS).cells(c))
    _note_unused(cells, columns, str(path), note)
    return map("\n".join, zip(*map(table.texts, columns), strict=True))


def _outer_fields(given: str | None) -> list[str]:
    """The top-level fields, in lower case, that may lead to the text of --text_field `given`."""
    given = (given or ",".join(TEXT_FIELDS)).lower()
    names = [name.strip().split(".") for name in (given, *given.split(","))]
    return [".".join(parts[: i + 1]) for parts in names for i in range(len(parts))]


def _texts(
    numbered: Iterable[tuple[int, Any]], place: str, given: str | None, note: Note
) -> Iterator[str]:
    """The text of each numbered record. `place` is as in `a.jsonl, line`, and `given` is
    --text_field. The first record decides the fields for all."""
    fields: list[str] = []
    unseen, where = set[str](), ""
    for index, (number, record) in enumerate(numbered):
        where = f"{place} {number}"
        if not isinstance(record, dict) or not record:
            yield _as_text(record, where)
            continue
        if not fields:
            fields = _choose_fields(record, given, where, note)
            unseen = set(fields)
        if not (found := _present(record, fields)):
            raise _missing_field(record, fields, where, keeping=fields)
        unseen.difference_update(found)
        if index < INSPECTED_RECORDS or index % INSPECTED_RECORDS == 0:
            _note_unused(_flattened(record), fields, where, note)
        yield "\n".join(filter(None, (_as_text(v, where, name) for name, v in found.items())))
    for name in sorted(unseen):
        note(f"no {name}", f"warning: no record up to {where} has {name!r}; check --text_field")


def _note_unused(
    cells: Iterable[tuple[str, Any]], fields: Sequence[str], where: str, note: Note
) -> None:
    """Warns of each cell that holds prose but is not among the chosen `fields`."""
    used = [name.strip().lower() for name in fields]
    for name, value in cells:
        if name.strip().lower() not in used and _is_prose(value):
            flag = f"--text_field {shlex.quote(','.join([*fields, name]))}"
            message = f"warning: {where}: the text in {name!r} goes unused; {flag} would add it"
            note(f"unused {name}", message)


def _is_prose(value: Any) -> bool:
    """Whether a value has words with spaces between them, or in a script that uses no spaces. Ids,
    dates and URLs do not."""
    start = value[:200].strip() if isinstance(value, str) else ""
    return bool(re.search(r"[^\W\d_]{2}\S*\s|\s[^\W\d_]{2}|[^\W\0-\x7f]{4}", start))


def _choose_fields(record: dict[str, Any], given: str | None, where: str, note: Note) -> list[str]:
    if given:
        fields = [given] if _present(record, [given]) else given.split(",")
    else:
        fields = [*_present(record, TEXT_FIELDS), "text"][:1]
    if not _present(record, fields):
        raise _missing_field(record, fields, where, keeping=[])
    if not given and fields != ["text"]:
        note("field", f"{where}: taking the text from {fields[0]!r} (--text_field names another)")
    return fields


def _present(record: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The values of those `names` that the record has. A null counts as present."""
    found = {name: pick(record, name, default=...) for name in names}
    return {name: value for name, value in found.items() if value is not ...}


def _flattened(record: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each innermost value of a record under its dotted name, outer ones first."""
    found = list(record.items())
    for name, value in found:  # the loop also visits what it appends
        if isinstance(value, dict):
            found += [(f"{name}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list):
            found += [(name, item) for item in value[:8]]
    return [(name, value) for name, value in found if not isinstance(value, dict | list)]


def _missing_field(
    record: dict[str, Any], fields: Sequence[str], where: str, keeping: Sequence[str]
) -> InputError:
    """The error for a record that lacks `fields`. It advises a --text_field of the names in
    `keeping` and the record's longest prose."""
    leaves = _flattened(record)
    names = list(dict.fromkeys(name for name, _ in leaves)) or list(record)
    cure = "mend or remove the record" if keeping else "name the one with the text by --text_field"
    if lengths := {name: len(value) for name, value in leaves if _is_prose(value)}:
        advised = ",".join([*keeping, max(lengths, key=lengths.__getitem__)])
        cure = f"name those that hold the text, as in --text_field {shlex.quote(advised)}"
    among = ", ".join(map(repr, names[:20]))
    return InputError(f"{where}: no field {','.join(fields)!r} among {among}; {cure}")


def _as_text(value: Any, where: str, name: str | None = None) -> str:
    """The text in the field `name`, or in a whole record. A list of texts gives a line each."""
    if isinstance(value, str | None):
        return without_surrogates(value or "")
    if isinstance(value, list) and name:
        return "\n".join(filter(None, (_as_text(item, where, name) for item in value)))
    if value == {}:
        return ""
    if name and isinstance(value, dict):
        raise _missing_field({name: value}, [name], where, keeping=[])
    cure = "mend or remove the record"
    if name:
        cure = f"{name!r} is not text, so name another field with --text_field, or {cure}"
    raise InputError(f"{where}: expected text, not {json.dumps(value, default=str)[:40]}; {cure}")
