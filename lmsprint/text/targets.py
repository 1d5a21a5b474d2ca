"""Texts whose target is a number, or a set of labels. A row's `label` spells it as JSON."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from typing import Any

from lmsprint.errors import InputError
from lmsprint.text.cells import has_content, structure
from lmsprint.text.labelled import (
    GAPS_AMONG_NUMBERS,
    LABEL_FIELDS,
    MARKS,
    NUMBER_FIELDS,
    LabelledReader,
    Labelling,
    indicator_columns,
    label_key,
    no_label,
    several_labels,
    total_line,
)
from lmsprint.text.tables import Record, Table

JOINTS = r"[,;|]"
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class NumberReader(LabelledReader):
    usual_labels = (*NUMBER_FIELDS[:1], *LABEL_FIELDS, *NUMBER_FIELDS[1:])

    def _labelling(self, table: Table) -> Labelling:
        (texts, column), total = self._columns(table), total_line(table)
        cells = {record.text(column).strip() for record in table.records([column])}
        gaps = no_label(cells, self.flags) | GAPS_AMONG_NUMBERS
        # A comma is a decimal mark if some cell can mean nothing else, and none has a point.
        commas = any("," in cell and not MAYBE_THOUSANDS.fullmatch(cell) for cell in cells)
        commas = commas and not any("." in cell for cell in cells)

        def number(record: Record) -> str:
            cell = record.text(column).strip()
            if label_key(cell) in gaps or record.line == total:
                return ""
            try:
                value = float(cell.replace("−", "-").replace(",", "." if commas else ","))
            except ValueError:
                value = math.nan
            if not math.isfinite(value):
                raise InputError(
                    f"{record.where}: {cell[:40]!r} is not a plain number. Write it as in 1234.5, "
                    "with no unit, or leave it out with --ignore_labels. If these are classes, "
                    "give --task classify"
                )
            return repr(value)

        return texts, [column], (), number


def _parts(cell: Any, joints: str) -> list[str]:
    value = structure(cell)
    if not isinstance(value, list | set):
        text = str(value).strip() if has_content(value) else ""
        if re.fullmatch(r"\[.*\]|\(.*\)", text):  # printed, but not as Python reads a list
            value = [part.strip(" '\"") for part in re.split(JOINTS, text[1:-1])]
        else:
            value = re.split(joints, text)
    return [str(part).strip() for part in value if has_content(part)]


class LabelSetReader(LabelledReader):
    usual_labels = (*LABEL_FIELDS, "tags", "categories", "topics")
    indicators: Collection[str] = ()  # the first file's columns, where each label has one

    def _labelling(self, table: Table) -> Labelling:
        given = self.flags.label_field
        if names := self.indicators or (given and not table.find(given) and given.split(",")):
            columns = [table.require(name.strip(), "--label_field") for name in names]
        else:
            columns = [] if given or table.find(*self.usual_labels) else indicator_columns(table)
        return self._of_columns(table, columns) if columns else self._of_cells(table)

    def _of_columns(self, table: Table, columns: list[str]) -> Labelling:
        self.indicators = self.class_names = self.class_names or tuple(columns)
        (texts, _), total = self._columns(table, columns), total_line(table)
        ignored = set(map(label_key, self.flags.ignore_labels))

        def labels(record: Record) -> str:
            cells = {column: label_key(record.text(column)) for column in columns}
            if record.line == total or ignored.intersection(cells.values()):
                return ""
            if odd := [column for column in columns if cells[column] not in MARKS]:
                raise InputError(
                    f"{record.where}: {odd[0]!r} holds {cells[odd[0]][:40]!r}, not 0 or 1. List "
                    "the labels' columns as --label_field a,b,c, or skip rows with --ignore_labels"
                )
            return json.dumps([column for column in columns if MARKS[cells[column]]])

        return texts, columns, (), labels

    def _of_cells(self, table: Table) -> Labelling:
        (texts, column), total = self._columns(table), total_line(table)
        cells = {str(cell) for cell in table.cells(column) if has_content(cell)}
        if not cells:
            raise InputError(f"{table.path} has no labels in {column!r}; check --label_field")
        spaced = not any(re.search(JOINTS, cell) for cell in cells) and several_labels(cells)
        joints = r"\s" if spaced else JOINTS
        lists = [list(map(label_key, _parts(cell, joints))) for cell in cells]
        # As transformers' Trainer wants them: a 0 or a 1 in the place of each label.
        by_place = all(len(own) == len(lists[0]) > 1 and MARKS.keys() >= {*own} for own in lists)

        def found(cell: Any) -> Iterator[str]:
            parts = _parts(cell, joints)
            places = (str(i) for i, part in enumerate(parts) if MARKS[label_key(part)])
            return places if by_place else iter(parts)

        every = set(itertools.chain.from_iterable(map(found, table.cells(column))))
        named = self._named(table.path, every, table.class_names.get(column, []))
        gaps = no_label(every, self.flags)

        def labels(record: Record) -> str:
            own = (named[part] for part in found(record.cells[column]))
            kept = sorted({label for label in own if label_key(label) not in gaps})
            return "" if record.line == total else json.dumps(kept, ensure_ascii=False)

        return texts, [column], (), labels
