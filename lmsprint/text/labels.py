"""How a column's cells spell classes, numbers and sets of labels. A column has one layout, which
its cells decide together; a cell that does not fit it is never read in another way."""

import difflib
import math
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.text.records import has_content, structure

ENTITY_TAG = re.compile(r"O|[BIMELSU]-\S+")
YES_NO = dict.fromkeys(["1", "true", "yes", "y", "x"], True)
YES_NO |= dict.fromkeys(["0", "false", "no", "n", ""], False)
EXCEL_ERROR = re.compile(r"#(n/a|[a-z/0]+[!?])")
MISSING_NUMBERS = {"na", "n/a", "null", "none", "?"}
PRINTED_LIST = re.compile(r"""[\[{(] ?('[^']*'|"[^"]*"|[\d.]+)[, ]+['"\d].*[\]})]""")
MAYBE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")
# A piece of a list that was cut off or is printed in another way, or a probability.
NO_LABEL = re.compile(r"""[\[{(] ?['"]|^[\[{]\d[^]}]*$|^\s*0\.\d*[1-9]\d*\s*$""")
DELIMITERS = ",;|"
MAX_COMPARED_CLASSES = 200  # among more, similar names are usual


def tidy_label(label: str) -> str:
    """Whole numbers often come back from a spreadsheet as 1.0 or 1E+00."""
    label = " ".join(label.split())
    if re.fullmatch(r"-?\d{1,9}(\.0+|(\.\d+)?[eE]\+0\d)", label):
        value = float(label)
        return str(int(value)) if value.is_integer() else label
    return label


@lru_cache(2**16)
def label_key(label: str) -> str:
    """A key that is equal for all spellings of one class."""
    return unicodedata.normalize("NFKC", tidy_label(label)).casefold()


def gaps(labels: Iterable[str]) -> set[str]:
    """The keys that mean "no label" in a column that has these labels. \\N is a database's."""
    keys = set(map(label_key, labels))
    found = {"", "nan", "\\n", *filter(EXCEL_ERROR.fullmatch, keys)}
    if "+" not in keys:
        found.add("-")  # SNLI's label where its annotators disagreed
    if all(key.lstrip("-").isdigit() for key in keys - found - MISSING_NUMBERS):
        found |= MISSING_NUMBERS
    return found


def is_gap(cell: Any) -> bool:
    return cell is None or label_key(str(cell)) in ("", "nan")


def class_spellings(labels: Iterable[str]) -> tuple[str, ...]:
    """Each class in its commonest spelling: numbers in numerical order, then names sorted."""
    spellings: dict[str, list[str]] = {}
    for label, _ in Counter(labels).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    for same in spellings.values():
        if len(same) > 1:
            say(f"the labels {', '.join(map(repr, same))} count as one, {same[0]!r}")
    order = sorted(
        spellings, key=lambda s: (0, int(s), s) if re.fullmatch(r"-?\d{1,18}", s) else (1, 0, s)
    )
    return tuple(spellings[key][0] for key in order)


def likely_typos(sizes: Counter[str]) -> dict[str, str]:
    """For a key that is a commoner key with a stop or a quote added, or a rare one that is a letter
    away from a common one: that commoner key."""
    found = {}
    for key in sizes if len(sizes) <= MAX_COMPARED_CLASSES else []:
        if sizes[bare := key.strip(" .,;:!?'\"")] > sizes[key]:
            found[key] = bare
        elif not any(map(str.isdigit, key)):
            common = [
                x for x in sizes if sizes[x] >= 10 * sizes[key] and abs(len(x) - len(key)) < 2
            ]
            common = [x for x in common if x[0] == key[0]]  # `atypical` is no slip for `typical`
            for near in difflib.get_close_matches(key, common, 1, cutoff=0.85):
                found[key] = near
    return found


def joined_labels(labels: Collection[str]) -> set[str]:
    """The values that hold several labels: printed lists, and delimited values if most of those
    consist of parts that other values have too. So `Arts, Culture` and `very good` are one label
    each."""
    keys = {label: label_key(label) for label in labels}
    found = {label for label in labels if PRINTED_LIST.fullmatch(keys[label])}
    whole = set(keys.values())
    for delimiter in (f" ?[{DELIMITERS}] ?", " "):
        parts = {key: re.split(delimiter, key) for key in whole}
        uses = Counter(part for own in parts.values() for part in set(own))
        known = whole if delimiter == " " else {part for part in uses if uses[part] > 1}
        joined = [key for key in whole if len(parts[key]) > 1]
        made = {key for key in joined if known.issuperset(parts[key])}
        if len(made) > len(joined) / 2 and len(set(map(len, parts.values()))) > 1:
            found |= {label for label in labels if keys[label] in made}
    return found


def decimal_mark(cells: Collection[str], earlier: str | None, separator: str | None) -> str | None:
    """The mark of most cells that cannot be thousands, or else an `earlier` file's. None if every
    cell with a mark may be thousands, as 12.500 may."""
    marked = [cell for cell in cells if re.search(r"\d[.,]|[.,]\d", cell)]
    if clear := [cell for cell in marked if not MAYBE_THOUSANDS.fullmatch(cell)]:
        return statistics.mode(re.findall("[.,]", cell)[-1] for cell in clear)
    if earlier or not marked:
        return earlier or "."
    # Among scores below 10, as on a scale of five, a point before three digits is a decimal one.
    is_small = all(re.fullmatch(r"[-+−]?\d(\.\d{3})?", cell) for cell in cells)
    return "." if is_small and separator != ";" else None


def number(cell: str, mark: str, grouped: bool) -> float | None:
    """None if the cell is no finite number. If `grouped`, the other mark may separate thousands."""
    other = "," if mark == "." else "."
    if grouped and re.fullmatch(rf"[-+−]?\d{{1,3}}([{other}]\d{{3}})+([{mark}]\d*)?", cell):
        cell = cell.replace(other, "")
    try:
        value = float(cell.replace("−", "-").replace(mark, "."))
    except ValueError:
        return None
    return value if math.isfinite(value) and other not in cell and "_" not in cell else None


def _items(cell: Any, delimiters: str) -> list[Any] | dict[Any, Any] | str:
    """The list or object that a cell holds or prints, or else its text."""
    value = structure(cell)
    if isinstance(value, list | set | dict):
        return value if isinstance(value, dict) and value else list(value)
    text = str(value).strip()
    if listed := re.fullmatch(r"\[([^]]*)\]|(?:set|c)?\(([^)]*)\)|\{([^}]*)\}", text):
        inner = "".join(listed.groups(""))  # as in [a, b], or as R or PostgreSQL print a list
        return [part.strip(" '\"") for part in re.split(delimiters, inner)]
    return text


@dataclass(frozen=True)
class SetLayout:
    """How a column gives each text its labels."""

    kind: Literal["joined", "lists", "objects"]
    delimiters: str  # a pattern, which splits joined labels
    width: int = 0  # of multi-hot vectors, which have a 0 or a 1 for each label; else 0

    @classmethod
    def of(cls, cells: Collection[Any], separator: str | None, where: str) -> "SetLayout":
        delimiters = re.escape(separator) if separator else f"[{DELIMITERS}]"
        values = [_items(cell, delimiters) for cell in cells]
        texts = [value for value in values if isinstance(value, str)]
        if 2 * sum(isinstance(value, dict) for value in values) >= len(values):
            return cls("objects", delimiters)
        used = [mark for mark in DELIMITERS if any(mark in text for text in texts)]
        if not separator and not used and joined_labels(texts):
            delimiters = r"\s"
        elif not separator and not used and len(texts) == len(values):
            words = Counter(
                word for text in set(map(label_key, texts)) for word in set(text.split())
            )
            if max(words.values(), default=0) > 2:
                raise InputError(
                    f"{where}: a space may separate labels, or be part of a name. Give "
                    "--label_separator ' ' if it separates them, or else --label_separator ,"
                )
        parts = {label_key(part) for text in texts for part in re.split(delimiters, text)}
        if not separator and used[1:] and not parts - {""} <= set(map(label_key, texts)):
            raise InputError(
                f"{where} has both {used[0]!r} and {used[1]!r}, and either may be part of a "
                f"name. Give the one that separates labels, as in --label_separator '{used[1]}'"
            )
        layout = cls("lists" if len(texts) < len(values) else "joined", delimiters)
        lists = [list(map(label_key, layout.parts(cell) or [])) for cell in cells]
        # A list of the labels numbered 0 and 1 never has either twice.
        vectors = [own for own in lists if own[1:] and YES_NO.keys() >= set(own)]
        repeats = any(len(set(own)) < len(own) for own in vectors)
        if 2 * len(vectors) >= len(lists) and (repeats or len(vectors) == len(lists)):
            return cls("lists", delimiters, statistics.mode(map(len, vectors)))
        return layout

    def __str__(self) -> str:
        if self.width:
            return f"vectors of {self.width} zeros and ones"
        names = {"joined": "labels joined in a text", "lists": "lists of labels"}
        return names.get(self.kind, "objects with a 0 or a 1 for each label")

    def parts(self, cell: Any) -> list[str] | dict[str, Any] | None:
        """The cell's labels, or each label with its 0 or 1. None if the cell does not fit."""
        items = _items(cell, self.delimiters)
        if isinstance(items, dict) != (self.kind == "objects"):
            return None
        if isinstance(items, dict):
            return {str(name): mark for name, mark in items.items()}
        if isinstance(items, str):
            items = re.split(self.delimiters, items)
        if any(isinstance(item, list | dict) or NO_LABEL.search(str(item)) for item in items):
            return None
        found = [str(item).strip() for item in items if self.width or has_content(item)]
        if self.width:
            return {str(i): x for i, x in enumerate(found)} if len(found) == self.width else None
        return found
