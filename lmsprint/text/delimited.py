"""CSV and TSV files as people and spreadsheets save them: finding a file's separator, header and
quoting, and reading all of its rows in that one layout."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.text.spool import Spool

SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}
NO_SEPARATOR = "\x1f"  # for a table of one column
HEAD_ROWS = 200  # rows inspected to find the separator and the header
MAX_TITLE_ROWS = 20  # the header is sought among this many rows, as titles may precede it
MAX_COLUMNS = 4096
MAX_FIRST_SEPARATORS = 2**20  # in line 1, counted before parsing, so with a text's own commas
DECIMAL = re.compile(r"-?\d+[.,]\d+")  # no header holds one

Row = tuple[int, list[Any]]  # the line (or row number) where a row starts, and its cells
Faults = dict[int, str]  # the error message of each unreadable row, by its line


@lru_cache(MAX_COLUMNS)
def plain_name(name: str) -> str:
    """So that `Sentence 1`, `sentence_1` and `sentence1` are one name."""
    return re.sub(r"[\s_\-\"#\ufeff]+", "", name).casefold()


def note_fault(faults: Faults | None, line: int, message: str) -> None:
    """Records a bad row in `faults`, or raises its error if there is no `faults`."""
    if faults is None:
        raise InputError(message)
    faults[line] = message


def check_column_count(columns: int, where: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{where}: over {MAX_COLUMNS:,} columns; keep only those that are needed")


@dataclass(frozen=True)
class Layout:
    """How a delimited file is written. One layout holds for all of its rows."""

    separator: str
    first_line: int = 1  # titles may stand above it
    quoted: bool = True  # whether quotes enclose cells, as in CSV, or are text, as in GLUE's files
    keeps_spaces: bool = False  # whether the spaces that open an unquoted cell belong to it

    def rows(self, text: Iterable[str], strict: bool = False) -> Iterator[Row]:
        """The rows that are not blank. A quoted cell may span lines, and may follow a space."""
        csv.field_size_limit(2**31 - 1)
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        parse = partial(csv.reader, delimiter=self.separator, quoting=quoting)
        text, again = itertools.tee(itertools.islice(text, self.first_line - 1, None))
        reader = parse(text, skipinitialspace=self.separator != " ", strict=strict)
        line = self.first_line
        try:
            for cells in reader:
                own = list(itertools.islice(again, self.first_line + reader.line_num - line))
                if self.keeps_spaces and f"{self.separator} " in self.separator + "".join(own):
                    whole = next(parse(own))
                    if [cell.lstrip(" ") for cell in whole] == [cell.lstrip(" ") for cell in cells]:
                        cells = whole
                if any(map(str.strip, cells)):
                    yield line, cells
                line += len(own)
        except csv.Error:
            raise csv.Error(line) from None


def _filled_cells(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(rows: Sequence[Row]) -> float:
    """The share of rows that have the commonest number of cells, or 0 if that number is 1."""
    widths = [len(cells) for _, cells in rows] or [0]
    usual = statistics.mode(widths)
    return widths.count(usual) / len(widths) if usual > 1 else 0.0


def _looks_like_data(first: Sequence[str], rows: Iterable[Row]) -> bool:
    """Whether a cell of the first row recurs in its column. Labels do, and headers do not."""
    others = (cells for _, cells in rows if not _is_header_again(cells, first))
    pairs = (pair for cells in others for pair in zip(first, cells, strict=False))
    return any(a.strip() and a.strip() == b.strip() for a, b in pairs)


def _is_header_again(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    pairs = itertools.zip_longest(cells, header, fillvalue="")
    return len(header) > 1 and all(a.strip("\ufeff \t") == b.strip() for a, b in pairs)


def _find_header(
    text: Sequence[str], layouts: Sequence[Layout], expected: set[str]
) -> tuple[Layout, bool]:
    """The layout's separator and first line, and whether that line holds `expected` names."""

    def head(layout: Layout) -> list[Row]:
        """With tabs, quotes may be plain text."""
        readings = layout, replace(layout, quoted=layout.separator != "\t")
        found = [list(itertools.islice(own.rows(text), HEAD_ROWS)) for own in readings]
        return max(found, key=_regularity)

    heads = {layout.separator: head(layout) for layout in layouts}
    best = max(heads, key=lambda separator: _regularity(heads[separator]))
    named = []
    for separator, rows in heads.items():
        for i, (line, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
            known, regularity = len(expected & set(map(plain_name, cells))), _regularity(rows[i:])
            # One known word may be a text or a label, so it needs the look of a header too.
            fits = len(cells) > 1 and regularity >= max(0.6, _regularity(heads[best]) - 0.2)
            under_title = all(_filled_cells(above) < _filled_cells(cells) for _, above in rows[:i])
            if (known > 1 and (i == 0 or regularity > 0.5)) or (
                known and fits and under_title and not _looks_like_data(cells, rows[i:])
            ):
                named.append((-min(known, 2), -regularity, line, separator))
    if named:
        *_, line, separator = min(named)
        return Layout(separator, line), True
    rows, even = heads[best], _regularity(heads[best]) > 0.5
    if rows and plain_name(best.join(rows[0][1])) in expected and (best == "," or not even):
        return Layout(NO_SEPARATOR, rows[0][0]), True
    if not even:
        return Layout(NO_SEPARATOR, layouts[0].first_line), False
    # A title has one cell, even where a spreadsheet pads it with empty ones.
    return Layout(best, next((at for at, c in rows if _filled_cells(c) > 1), rows[0][0])), False


def _quoted_rows(text: Sequence[str], layout: Layout) -> Spool[Row]:
    """A quote in a cell is doubled, as spreadsheets write it, or follows a backslash, as R and
    Spark write it. Spaces may follow a closing quote."""
    for spelled in (text, (line.replace('\\"', '""') for line in text)):
        with suppress(csv.Error):
            return Spool(layout.rows(spelled, strict=True))
    padding = re.compile(rf'" +(?=[{re.escape(layout.separator)}\r\n]|$)')
    return Spool(layout.rows((padding.sub('"', line) for line in text), strict=True))


def _rows_if_quoted(
    path: Path, text: Sequence[str], layout: Layout, quoted: bool | None
) -> Spool[Row] | None:
    """The rows if quotes enclose cells, or None if quotes are text, which may be unbalanced."""
    plain, has_tabs = partial(replace(layout, quoted=False).rows, text), layout.separator == "\t"
    _, first = next(plain(), (1, []))
    fits = Counter(len(cells) == len(first) for _, cells in plain())
    even, nearly_even = not fits[False], fits[True] > 4 * fits[False]
    with_quotes = (cell.strip() for _, cells in plain() for cell in cells if '"' in cell)
    quoted = quoted or all(re.fullmatch(r'"[^"]*"|', cell.strip()) for cell in first)
    try:
        rows = _quoted_rows(text, layout)
    except csv.Error as error:
        if not quoted and (
            has_tabs or (even and not any(x[0] == x[-1] == '"' for x in with_quotes))
        ):
            return None
        raise InputError(
            f"{path}, line {error}: a quote in this row is not closed where its cell ends. "
            "Mend it, or give --quoted false if quotes are plain text"
        ) from None
    merged = (at for at, cells in rows for x in cells if "\n" in x and "\t" in x)
    if has_tabs and nearly_even and not (quoted or even) and (line := next(merged, None)):
        raise InputError(
            f"{path}, line {line}: a quoted cell here may hold whole rows. Give --quoted false if "
            "quotes are plain text, or else --quoted true"
        )
    if quoted or not even or not has_tabs:
        return rows
    # The file is a table whether quotes are CSV's or plain text. A CSV writer would have quoted
    # every cell that has a quote inside, and doubled that quote.
    if len(rows) == sum(1 for _ in plain()) and all(len(c) == len(first) for _, c in rows):
        return rows if all(cell[0] == '"' for cell in with_quotes) else None
    return rows if any(cell[0] == '"' and '""' in cell for cell in with_quotes) else None


def _rows_that_fit(
    path: Path, rows: Sequence[Row], columns: list[str], separator: str, faults: Faults | None
) -> Iterator[Row]:
    """An unquoted separator in a cell pushes a row's last cells past the named columns. Where the
    last column may be empty, even an empty cell there shows that. A note under a column with no
    name is told from such a cell by a label before it that other rows have too."""
    width = max((i + 1 for i, name in enumerate(columns) if name), default=len(columns))
    may_shift = any(len(cells) == width and not cells[-1].strip() for _, cells in rows)
    plain_rows = (
        cells for _, cells in rows if columns[width:] and not _filled_cells(cells[width:])
    )
    usual = {cells[width - 1] for cells in plain_rows if len(cells) >= width}
    for line, cells in rows:
        has_more = len(cells) > width and _filled_cells(cells[width - may_shift :])
        if has_more and not (
            cells[width - 1] in usual and not cells[width].isdigit() and len(cells) <= len(columns)
        ):
            note_fault(
                faults,
                line,
                f"{path}, line {line}: {len(cells)} cells under {width} named columns. Put a "
                f"cell that holds {SEPARATORS.get(separator, repr(separator))} in double quotes, "
                "name each column in the header, or give --separator or --quoted",
            )
        else:
            yield line, cells


def read_delimited(
    path: Path,
    text: Sequence[str],
    flags: Any,  # a `TableFlags`
    expected: Collection[str],
    faults: Faults | None,
    as_0_1: bool,
) -> tuple[list[str], Sequence[Row], str]:
    """The columns' names, the rows and the separator. The arguments are as in `open_table`."""
    given = [name for name in (flags.text_field, flags.pair_field, *expected) if name]
    names = {plain_name(n) for name in given for n in (name, name.partition(".")[0])}
    stated = "\t" if flags.separator in ("tab", "\\t") else flags.separator
    layouts, top = [Layout(separator) for separator in stated or SEPARATORS], next(iter(text), "")
    if hint := re.fullmatch(r'"?sep=(.)"?[\r\n]+', top):  # Excel's line naming the separator
        layouts = [Layout(hint[1], first_line=2)]
    if (widest := max(top.count(layout.separator) for layout in layouts)) > MAX_FIRST_SEPARATORS:
        check_column_count(widest, f"{path}, line 1")
    layout, named = _find_header(text, layouts, {n for n in names if not n.isdigit()})
    separator, top = layout.separator, text[layout.first_line - 1] if text else ""
    padded = 0 < top.count(separator) == top.count(f"{separator} ")  # as in `text, label`
    layout = replace(layout, keeps_spaces=not (padded or as_0_1))
    has_quotes = flags.quoted is not False and any('"' in line for line in text)
    quoted = _rows_if_quoted(path, text, layout, flags.quoted) if has_quotes else None
    if not (rows := quoted or Spool(replace(layout, quoted=False).rows(text))):
        return [], [], separator

    line, first = rows[0]
    columns = [cell.strip() for cell in first]
    check_column_count(len(columns), f"{path}, line {line}")
    numbered = (flags.text_field or "").isdigit() or any(map(str.isdigit, names - set(columns)))
    from_pandas = [name for name in columns if name][:2] == ["0", "1"] and columns[-1].isdigit()
    is_data = any(map(DECIMAL.fullmatch, columns)) or _looks_like_data(first, rows)
    if has_header := named or not (numbered or (is_data and not from_pandas)):
        rows = Spool(
            row for row in itertools.islice(rows, 1, None) if not _is_header_again(row[1], columns)
        )
    else:
        columns = [str(i + 1) for i in range(len(columns))]

    found = [
        f"separated by {SEPARATORS.get(separator, repr(separator))}"
        if columns[1:]
        else "one column"
    ]
    found.append(f"a header on line {line}" if has_header else f"no header, from line {line}")
    if has_quotes:
        found.append(f"quotes as {'in CSV' if quoted else 'text'} (--quoted overrides it)")
    say(f"{path}: {', '.join(found)}")
    fitting = Spool(_rows_that_fit(path, rows, columns, separator, faults))
    return columns, fitting, separator
