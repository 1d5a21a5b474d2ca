"""Which fields of a JSON or Parquet record make its document, and which hold text besides."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lmsprint.errors import InputError

TEXT_FIELDS = ("text", "content", "body", "document")
INSPECTED_RECORDS = 256  # for unused text: the first so many, and then one in so many

Note = Callable[[str, str], None]  # takes a topic and a message, to say once for each topic


def without_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character and no tokenizer accepts."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def outer_fields(given: str | None) -> list[str]:
    """A record's own fields that may lead to its text, in lower case."""
    given = (given or ",".join(TEXT_FIELDS)).lower()
    names = [name.strip().split(".") for name in (given, *given.split(","))]
    return [".".join(parts[: i + 1]) for parts in names for i in range(len(parts))]


def texts_of(records: Iterable[tuple[str, Any]], given: str | None, note: Note) -> Iterator[str]:
    """One for each record, which comes with its place. `given` is --text_field."""
    fields: list[str] = []
    unseen, where = set[str](), ""
    for number, (where, record) in enumerate(records):
        if not isinstance(record, dict) or not record:
            yield _as_text(record, where)
            continue
        if not fields:
            fields = _choose_fields(record, given, where, note)
            unseen = set(fields)
        if not (found := _present(record, fields)):
            raise _lacks(record, fields, where, keeping=fields)
        unseen.difference_update(found)
        if number < INSPECTED_RECORDS or number % INSPECTED_RECORDS == 0:
            note_unused(_leaves(record), fields, where, note)
        yield "\n".join(filter(None, (_as_text(v, where, name) for name, v in found.items())))
    for name in sorted(unseen):
        note(f"no {name}", f"warning: no record up to {where} has {name!r}; check --text_field")


def note_unused(
    cells: Iterable[tuple[str, Any]], fields: Sequence[str], where: str, note: Note
) -> None:
    used = [name.strip().lower() for name in fields]
    for name, value in cells:
        if name.strip().lower() not in used and _is_prose(value):
            flag = f"--text_field {shlex.quote(','.join([*fields, name]))}"
            message = f"warning: {where}: the text in {name!r} goes unused; {flag} would add it"
            note(f"unused {name}", message)


def _is_prose(value: Any) -> bool:
    """Words with a space between them, or in a script that has none; so not ids, dates or URLs."""
    start = value[:200].strip() if isinstance(value, str) else ""
    return bool(re.search(r"[^\W\d_]{2}\S*\s|\s[^\W\d_]{2}|[^\W\0-\x7f]{4}", start))


def _choose_fields(record: dict[str, Any], given: str | None, where: str, note: Note) -> list[str]:
    if given:
        fields = [given] if _present(record, [given]) else given.split(",")
    else:
        fields = [*_present(record, TEXT_FIELDS), "text"][:1]
    if not _present(record, fields):
        raise _lacks(record, fields, where, keeping=[])
    if not given and fields != ["text"]:
        note("field", f"{where}: taking the text from {fields[0]!r} (--text_field names another)")
    return fields


def _present(record: Any, names: Sequence[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with suppress(KeyError):
            found[name] = _value_at(record, name)
    return found


def _value_at(value: Any, name: str) -> Any:
    """A dotted name leads into objects, and through lists of them. Case and padding may differ."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_present(item, [name]).get(name) for item in value]
    if isinstance(value, dict):
        if name in value:
            return value[name]
        spelled = {key.strip().lower(): item for key, item in value.items()}
        if (plain := name.strip().lower()) in spelled:
            return spelled[plain]
        for key, item in spelled.items():
            if plain.startswith(f"{key}."):
                return _value_at(item, plain[len(key) + 1 :])
    raise KeyError(name)


def _leaves(record: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each value under its dotted name, outer ones first."""
    found = list(record.items())
    for name, value in found:  # which grows
        if isinstance(value, dict):
            found += [(f"{name}.{key}", item) for key, item in value.items()]
        elif isinstance(value, list):
            found += [(name, item) for item in value[:8]]
    return [(name, value) for name, value in found if not isinstance(value, dict | list)]


def _lacks(
    record: dict[str, Any], fields: Sequence[str], where: str, keeping: Sequence[str]
) -> InputError:
    leaves = _leaves(record)
    names = list(dict.fromkeys(name for name, _ in leaves)) or list(record)
    cure = "mend or remove the record" if keeping else "name the one with the text by --text_field"
    if lengths := {name: len(value) for name, value in leaves if _is_prose(value)}:
        advised = ",".join([*keeping, max(lengths, key=lengths.__getitem__)])
        cure = f"name those that hold the text, as in --text_field {shlex.quote(advised)}"
    among = ", ".join(map(repr, names[:20]))
    return InputError(f"{where}: no field {','.join(fields)!r} among {among}; {cure}")


def _as_text(value: Any, where: str, name: str | None = None) -> str:
    """A list of texts gives a line each."""
    if isinstance(value, str | None):
        return without_surrogates(value or "")
    if isinstance(value, list) and name:
        return "\n".join(filter(None, (_as_text(item, where, name) for item in value)))
    if value == {}:
        return ""
    if name and isinstance(value, dict):
        raise _lacks({name: value}, [name], where, keeping=[])
    cure = "mend or remove the record"
    if name:
        cure = f"{name!r} is not text, so name another field with --text_field, or {cure}"
    raise InputError(f"{where}: expected text, not {json.dumps(value, default=str)[:40]}; {cure}")
