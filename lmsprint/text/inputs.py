"""The texts of a file to predict on, read as the model's training file was."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmsprint.errors import say
from lmsprint.text.delimited import HEAD_ROWS, MAX_TITLE_ROWS, Faults, plain_name
from lmsprint.text.labelled import KNOWN_FIELDS, guess_by_content, text_columns
from lmsprint.text.labels import label_key
from lmsprint.text.paths import TEXT_SUFFIXES, suffix
from lmsprint.text.records import read_lines
from lmsprint.text.tables import FASTTEXT_LABEL, TableFlags, open_table


def _lines(path: Path, flags: TableFlags) -> Iterator[str]:
    return (line.removesuffix("\n") for line in read_lines(path, flags.encoding))


def _is_table(path: Path, flags: TableFlags, task: Any) -> bool:
    """Whether a .txt file is a table. Prose has commas too, so the file must resemble the training
    file: by its header, by its labels, or by tabs if that file had no header."""
    head = list(itertools.islice(filter(str.strip, _lines(path, flags)), HEAD_ROWS))
    rows = [[cell.strip('" ') for cell in re.split(r"[\t,;|]", line)] for line in head]
    first = plain_name(task.fields[0] if task.fields else "text")
    if not first.isdigit() and any(
        row[1:] and first in map(plain_name, row) for row in rows[:MAX_TITLE_ROWS]
    ):
        return True
    labels = {*map(label_key, task.labels), *map(str, range(len(task.labels) + 1))}
    signs = [
        bool(FASTTEXT_LABEL.search(line))
        or ("\t" in line and first.isdigit())
        or (len(row) > 1 and not labels.isdisjoint(map(label_key, row)))
        for line, row in zip(head, rows, strict=True)
    ]
    return sum(signs) > len(signs) / 2


def input_texts(
    path: Path,
    flags: TableFlags,
    fields: Sequence[str],
    task: Any,  # the model's `TaskHead`, if it has one
    faults: Faults | None,
) -> Iterator[tuple[int, Sequence[str]]]:
    """Each row's line number, and its text or pair. `fields` are the training file's columns."""
    optional = task is not None and task.kind == "seq2seq"  # an instruction may have no input
    is_text = suffix(path) in TEXT_SUFFIXES and not (flags.text_field or flags.separator)
    if is_text and (len(fields) < 2 or optional) and not (task and _is_table(path, flags, task)):
        if task:
            say(f"{path}: reading one text a line; with --text_field it is read as a table")
        yield from enumerate(([line] for line in _lines(path, flags)), 1)
        return
    # Naming a column by its number makes the reader assume no header, unless it sees known names.
    headless = not flags.text_field and (is_text or any(map(str.isdigit, fields)))
    reading = replace(flags, text_field="1") if headless else flags
    table = open_table(path, reading, [*fields, *KNOWN_FIELDS], faults)
    if optional and len(fields) > 1 and not table.find(fields[1]):
        fields = fields[:1]
    columns = text_columns(table, flags, fields)
    if not columns and task and len(fields) < 2 and not flags.pair_field:
        columns = guess_by_content(table, [], None, None)[0]
    if not columns:
        raise table.lacks("obvious column of text", "--text_field (and --pair_field)")
    say(f"{path}: {len(table.rows):,} rows, with text in {' and '.join(map(repr, columns))}")
    yield from table.each(columns, lambda row: list(map(row.text, columns)), faults)
