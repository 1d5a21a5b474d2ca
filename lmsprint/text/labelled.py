"""Texts with a class, a number or a set of labels: read from tables, and read from and written to
KBERT's `CLS, label, 65535` shards."""

import itertools
import json
import math
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import read_json, write_json
from lmsprint.flags import Signed, require_positive
from lmsprint.shards import ShardWriter, open_shard
from lmsprint.text.paths import suffix
from lmsprint.text.records import has_content, structure
from lmsprint.text.spool import Spool
from lmsprint.text.tables import HEAD_ROWS, ID_COLUMN, Record, Table, TableFlags, open_table
from lmsprint.tokenizer import Tokenizer

PAIR_FIELDS = [
    ("premise", "hypothesis"),
    ("prem", "hyp"),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("text", "hypothesis"),
    ("1 string", "2 string"),
    ("question", "sentence"),
    ("question", "passage"),
]
TEXT_FIELDS = [
    "text",
    "sentence",
    "content",
    "review",
    "body",
    "message",
    "tweet",
    "comment",
    "phrase",
    "document",
]
LABEL_FIELDS = [
    "label",
    "gold_label",
    "labels",
    "class",
    "target",
    "category",
    "sentiment",
    "intent",
    "is_duplicate",
    "quality",
]
NUMBER_FIELDS = "score", "rating", "stars", "similarity", "similarity_score", "relatedness_score"
WORD_FIELDS = "tokens", "words"
ENTITY_TAG = re.compile(r"O|[BIMELSU]-\S+")
YES_NO = dict.fromkeys(["1", "true", "yes", "y", "x"], True)  # in an indicator column
YES_NO |= dict.fromkeys(["0", "false", "no", "n", ""], False)
KNOWN_FIELDS = [*itertools.chain(*PAIR_FIELDS), *TEXT_FIELDS, *LABEL_FIELDS]
FIELD_FLAGS = "--text_field, --pair_field or --label_field"
PRINTED_LIST = re.compile(r"""[\[{(] ?('[^']*'|"[^"]*"|[\d.]+)[, ]+['"\d].*[\]})]""")
MISSING_NUMBERS = {"na", "n/a", "null", "none", "?"}
GUESSING_ROWS = 50_000  # about the most rows inspected to guess the columns
MARKER = 65535  # in a shard: follows each label, and stands for a missing label
LABELS_FILE, LABELS_VERSION = "labels.json", 1
DELIMITERS = r"[,;|]"
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class TaskFlags(TableFlags):
    train_data: tuple[str, ...] = ()  # labelled files, folders, globs or hf://datasets/ addresses
    # validation sets, each PATH or NAME=PATH; by default some training rows are held out
    valid_data: tuple[str, ...] = ()
    max_length: int = 512  # the most tokens in an example or a window, special tokens included
    label_field: str | None = None  # the column of the label, answer or target; by default guessed
    label_names: tuple[str, ...] = ()  # the labels in order, which also name the numbers 0, 1, 2...
    ignore_labels: tuple[str, ...] = ()  # label values that mean that a row has no label
    num_labels: int | None = None  # refuse data that has a different number of classes or labels
    # classify: loss weights, as one number for each class, as NAME=WEIGHT, or `balanced`
    class_weights: tuple[str, ...] = ()
    # how a text's token vectors become one; by default as in the base model's head, or else mean
    pooling: Literal["cls", "mean"] | None = None
    doc_stride: int = 128  # qa, tag: tokens of overlap between consecutive windows
    crop_length: int | None = None  # qa: train on one crop of this many tokens from each context
    max_answer_length: int = 30  # the most tokens in a qa answer or a seq2seq target
    # qa: score threshold for "no answer"; by default the best on the first validation set
    no_answer_threshold: Signed | None = None
    # folder for tokenized files; by default $LMSPRINT_CACHE or ~/.cache/lmsprint
    cache_dir: str | None = None
    # multilabel: the probability at which a label is predicted; by default tuned on validation
    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_answer_length", "crop_length")
        check_threshold(self.threshold)
        if self.max_length < 8:
            raise InputError("--max_length must be at least 8, for two texts and special tokens")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 < threshold < 1:
        raise InputError("--threshold is a probability, between 0 and 1")


def count(counts: dict[str, int], name: str, places: Sequence[str], what: str) -> None:
    """Adds the rows at `places` to `counts[name]`, and warns of them, naming the first three."""
    counts[name] = counts.get(name, 0) + len(places)
    if places:
        more = "; ..." if len(places) > 3 else ""
        say(f"warning: {len(places):,} {what} ({'; '.join(places[:3])}{more})")


class Labelled(NamedTuple):
    ids: tuple[np.ndarray, ...]  # the token ids of one text or two
    label: str
    where: str

    @property
    def key(self) -> tuple[bytes, ...]:
        return tuple(ids.astype(np.uint32).tobytes() for ids in self.ids)


class Keyed(NamedTuple):
    """A `Labelled` row with its ids as bytes, which are much quicker to pickle."""

    key: tuple[bytes, ...]
    label: str
    where: str


LabelsAndRows = tuple[Iterable[str], Iterator[Labelled]]  # a file's distinct labels, and its rows
# A table's text columns, label columns and distinct labels, and a function from a row to its label.
Labelling = tuple[list[str], list[str], Iterable[str], Callable[[Record], str]]


def tidy_label(label: str) -> str:
    """Whole numbers often come back from a spreadsheet as 1.0 or 1E+00."""
    label = " ".join(label.split())
    if re.fullmatch(r"-?\d{1,9}(\.0+|(\.\d+)?[eE]\+0\d)", label):
        number = float(label)
        return str(int(number)) if number.is_integer() else label
    return label


@lru_cache(2**16)
def label_key(label: str) -> str:
    """A key that is equal for all spellings of one class."""
    return unicodedata.normalize("NFKC", tidy_label(label)).casefold()


def _missing_labels(labels: Iterable[str], flags: TaskFlags) -> set[str]:
    """The keys that mean "no label" in a file that has these labels."""
    keys = set(map(label_key, labels))
    missing = {"", "nan", *map(label_key, flags.ignore_labels)}
    missing |= {key for key in keys if re.fullmatch(r"#(n/a|[a-z/0]+[!?])", key)}  # Excel's errors
    if "+" not in keys:
        missing.add("-")  # SNLI's label where its annotators disagreed
    if all(key.lstrip("-").isdigit() for key in keys - missing - MISSING_NUMBERS):
        missing |= MISSING_NUMBERS
    return missing - set(map(label_key, flags.label_names))


def text_columns(table: Table, flags: TableFlags, earlier: Sequence[str] = ()) -> list[str]:
    """The one or two columns of text: by the flags, else by an `earlier` file's columns, else by
    the usual names. Empty if none is found."""
    if flags.text_field:
        given = [(flags.text_field, "--text_field"), (flags.pair_field, "--pair_field")]
        return [table.require(name, flag) for name, flag in given if name]
    if flags.pair_field:
        second = table.require(flags.pair_field, "--pair_field")
        firsts = [table.find(name) for name in (*(a for a, _ in PAIR_FIELDS), *TEXT_FIELDS)]
        return next(([first, second] for first in firsts if first and first != second), [])
    for names in (earlier, *PAIR_FIELDS, *((name,) for name in TEXT_FIELDS)):
        columns = [column for name in names if (column := table.find(name))]
        if columns and len(columns) == len(names):
            return columns
    return []


def guess_by_content(
    table: Table, texts: list[str], label: str | None, excluded: str | None
) -> tuple[list[str], str | None]:
    """Fills in whichever of `texts` and `label` is unknown. The label's column is the only one with
    a few values that repeat, and the text's the only one of prose. With several, none is
    guessed."""
    if (share := GUESSING_ROWS / len(table.rows)) < 1:
        chance = random.Random(0).random
        table = replace(table, rows=[row for row in table.rows if chance() < share])
    others = {}
    for column in table.columns:
        if column not in (*texts, label, excluded) and table.columns.count(column) == 1:
            others[column] = [str(v).strip() for v in table.values(column) if v not in (None, "")]
    few = [c for c, values in others.items() if 1 < len(set(values)) <= len(values) / 2]
    prose = [c for c, values in others.items() if sum(" " in v for v in values) > len(values) / 2]
    if not texts:
        prose = [c for c in prose if c not in few] or prose
        texts = prose if len(prose) == 1 else []
    few = [c for c in few if c not in texts]
    return texts, label or (few[0] if len(few) == 1 else None)


def _label(record: Record, column: str) -> str:
    """A row's label as text. A list of one label gives that label."""
    if isinstance(cell := record.cells[column], list):
        record = record._replace(cells={column: cell[0] if len(cell) == 1 else str(cell or "")})
    return record.text(column)


def _multi_labels(labels: Collection[str]) -> set[str]:
    """The values that hold several labels: printed lists, and delimited values if most of those
    consist of parts that other values have too. So `Arts, Culture` and `very good` are one label
    each."""
    keys = {label: label_key(label) for label in labels}
    found = {label for label in labels if PRINTED_LIST.fullmatch(keys[label])}
    whole = set(keys.values())
    for delimiter in (r" ?[,;|] ?", " "):
        parts = {key: re.split(delimiter, key) for key in whole}
        uses = Counter(part for own in parts.values() for part in set(own))
        known = whole if delimiter == " " else {part for part in uses if uses[part] > 1}
        joined = [key for key in whole if len(parts[key]) > 1]
        made = {key for key in joined if known.issuperset(parts[key])}
        if len(made) > len(joined) / 2 and len(set(map(len, parts.values()))) > 1:
            found |= {label for label in labels if keys[label] in made}
    return found


def _total_line(table: Table) -> int | None:
    """The line of a spreadsheet's last row, if a cell of that row says `total` or `sum`."""
    line, cells = table.rows[-1]
    return line if {label_key(str(x)).rstrip(":") for x in cells} & {"total", "sum"} else None


def _indicator_columns(table: Table) -> list[str]:
    """The columns whose first rows are mostly 0 and 1, or yes and no, if there are several.
    "Mostly", so that a stray cell is refused with its line and its column is not dropped."""
    head = replace(table, rows=list(itertools.islice(table.rows, HEAD_ROWS)))
    found = []
    for column in itertools.filterfalse(ID_COLUMN.search, table.columns):
        yes_no = [
            label_key(str(cell)) in YES_NO for cell in head.cells(column) if has_content(cell)
        ]
        if 2 * sum(yes_no) >= len(yes_no) and any(map(has_content, table.cells(column))):
            found.append(column)
    return found if found[1:] else []


def _task_advice(table: Table) -> str:
    """Names the --task that suits a table in which classify finds no text or no label."""
    ends = [str(cells[-1]).split()[-1:] for _, cells in itertools.islice(table.rows, HEAD_ROWS)]
    tagged = sum(any(map(ENTITY_TAG.fullmatch, end)) for end in ends) > len(ends) / 2
    if tagged or table.find(*WORD_FIELDS):
        return ". For a tag on each word, give --task tag"
    if _indicator_columns(table):
        return ". For a column of 0 and 1 for each label, give --task multilabel"
    return ". To predict a number, give --task regress" if table.find(*NUMBER_FIELDS) else ""


@dataclass
class LabelledReader:
    """Reads a run's files in turn. The first decides the columns, and may name the classes."""

    flags: TaskFlags
    tokenizer: Tokenizer
    fields: tuple[str, ...] = ()
    label_field: str | None = None
    class_names: tuple[str, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    first_number: int | None = None  # 0 or 1: the number of the first of --label_names
    unused: set[str] = field(default_factory=set)  # columns that a warning has named
    usual_labels: ClassVar[Sequence[str]] = LABEL_FIELDS

    def read(self, paths: Iterable[Path]) -> list[Labelled]:
        return list(self.stream(paths))

    def stream(self, paths: Iterable[Path], apply: Callable[..., Any] = map) -> Iterator[Labelled]:
        """The rows that have both a text and a label. `apply` is the `map` that tokenizes them."""
        for path in paths:
            labels, rows = self._shard(path) if suffix(path) == ".bin" else self._table(path, apply)
            blank, kept = _missing_labels(labels, self.flags), 0
            unlabelled, empty = Spool[str](), Spool[str]()
            for row in rows:
                if label_key(row.label) in blank:
                    unlabelled.append(row.where)
                elif not any(map(len, row.ids)):
                    empty.append(row.where)
                else:
                    kept += 1
                    yield row
            count(self.counts, "unlabelled", unlabelled, "row(s) with no label are left out")
            count(self.counts, "empty", empty, "row(s) with no text are left out")
            if not kept:
                raise InputError(
                    f"{path} has no row with both a text and a label; check --text_field and "
                    "--label_field. predict.py takes unlabelled files"
                )

    def _require_same_texts(self, path: Path, fields: Sequence[str]) -> None:
        if self.fields and len(fields) != len(self.fields):
            raise InputError(
                f"{path} has {len(fields)} text(s) a row, and the other data {len(self.fields)}; "
                "give all files the same columns, and name them with --text_field and --pair_field"
            )
        self.fields = self.fields or tuple(fields)

    def _classes(
        self, path: Path, labels: Iterable[str], own_names: Sequence[str]
    ) -> dict[str, str]:
        """The class of each label value. Where classes have names, numbers stand for those names,
        and -1 for no label. A file's own names come first; then the training data's or those of
        --label_names, unless these names are numbers too."""
        ignored = set(map(label_key, self.flags.ignore_labels))

        def spelled(labels: dict[str, str], names: Sequence[str], first: int) -> dict[str, str]:
            numbers = {str(i): name for i, name in enumerate(names, first) if str(i) not in ignored}
            numbers |= {"-1": ""} if names else {}
            return {cell: tidy_label(numbers.get(label, label)) for cell, label in labels.items()}

        self.class_names = self.class_names or tuple(own_names)
        named = spelled({label: tidy_label(label) for label in labels}, own_names, 0)
        lists = [self.class_names, self.flags.label_names]
        names = next((n for n in lists if n and not any(x.lstrip("-").isdigit() for x in n)), ())
        if names and set(named.values()) - {""} == {str(i - 1) for i in range(len(names))}:
            raise InputError(
                f"the labels of {path} run from -1, but names stand for 0, 1, 2 and so on; drop "
                "--label_names, or renumber the labels"
            )
        by_flag = names and names is self.flags.label_names
        return spelled(named, names, self._first_number(path, named.values()) if by_flag else 0)

    def _first_number(self, path: Path, labels: Iterable[str]) -> int:
        """The number that the first of --label_names stands for: 1 if the labels lack 0 and reach
        the count of the names, else 0."""
        names, numbers = self.flags.label_names, {x for x in labels if x.isdecimal()}
        used = numbers - set(map(label_key, self.flags.ignore_labels))
        from_one = str(len(names)) in numbers and all(0 < int(x) <= len(names) for x in used)
        conflicts = "0" in used if self.first_number else from_one and str(len(names)) in used
        if self.first_number is None and numbers:
            self.first_number = int(from_one)
            pairs = [f"{i} is {name}" for i, name in enumerate(names[:3], self.first_number)]
            say(f"--label_names count from {self.first_number}: {', '.join(pairs)}")
        elif conflicts:
            raise InputError(
                f"the labels of {path} count from {int(from_one)}, but those of an earlier file "
                f"were taken to count from {self.first_number}; number all from 0"
            )
        return self.first_number or 0

    def _columns(self, table: Table, indicators: Sequence[str] = ()) -> tuple[list[str], str]:
        flags = self.flags
        texts = text_columns(table, flags, self.fields)
        usual = *filter(None, [self.label_field]), *self.usual_labels
        label = indicators[0] if indicators else None
        if not indicators:
            label = table.choose(flags.label_field, "--label_field", *usual)
        if not (texts and label):
            second = table.find(flags.pair_field) if flags.pair_field else None
            texts, label = guess_by_content(table, texts, label, second)
            texts += [second] if second and len(texts) == 1 else []
        if not texts:
            advice = "--text_field (and --pair_field)" + _task_advice(table)
            raise table.lacks("obvious column of text", advice)
        if not label or label in texts:
            raise table.lacks("obvious column of labels", "--label_field" + _task_advice(table))
        self._require_same_texts(table.path, texts)
        self.label_field = self.label_field or label
        labels = ", ".join(map(repr, indicators or [label]))
        found = f"text in {' and '.join(map(repr, texts))} and labels in {labels}"
        say(f"{table.path}: {len(table.rows):,} rows, with {found}")
        table.name_unused([*texts, label, *indicators], FIELD_FLAGS, self.unused)
        return texts, label

    def _refuse_several(self, table: Table, column: str, cells: Collection[str]) -> None:
        stated = (*self.flags.label_names, *self.flags.ignore_labels, *self.class_names)
        keys = set(map(label_key, stated))
        several = {cell for cell in _multi_labels(cells) if label_key(cell) not in keys}
        for record in table.records([column]) if several else []:
            if (cell := _label(record, column)) in several:
                raise InputError(
                    f"{record.where}: {cell[:60]!r} holds several labels, which is for --task "
                    f"{'tag' if table.find(*WORD_FIELDS) else 'multilabel'}. To classify, make "
                    "each combination a class by listing all classes in --label_names, or leave "
                    "its rows out with --ignore_labels"
                )

    def _labelling(self, table: Table) -> Labelling:
        texts, label = self._columns(table)
        sizes = Counter(_label(record, label) for record in table.records([label]))
        end, total = replace(table, rows=table.rows[-1:]), None
        if _total_line(table):
            last = _label(next(end.records([label])), label)
            if tidy_label(last).isdigit() and sizes[last] == 1:  # a spreadsheet's sum of the labels
                total = last
        cells = [cell for cell in sizes if cell != total]
        named = self._classes(table.path, cells, table.class_names.get(label, []))
        self._refuse_several(table, label, cells)
        return texts, [label], named.values(), lambda record: named.get(_label(record, label), "")

    def _table(self, path: Path, apply: Callable[..., Any]) -> LabelsAndRows:
        expected = [self.flags.label_field or "", *KNOWN_FIELDS, *self.usual_labels]
        table = open_table(path, self.flags, expected)
        texts, columns, labels, label_of = self._labelling(table)

        def rows() -> Iterator[tuple[Sequence[str], str, str]]:
            for record in table.records([*columns, *texts]):
                yield [record.text(column) for column in texts], label_of(record), record.where

        def encoded(row: tuple[Sequence[str], str, str]) -> Labelled:
            return Labelled(tuple(self.tokenizer.encode(text.strip()) for text in row[0]), *row[1:])

        return labels, apply(encoded, rows())

    def _shard(self, path: Path) -> LabelsAndRows:
        shard, tokenizer = open_shard(path), self.tokenizer
        if shard.fingerprint not in (None, tokenizer.fingerprint):
            raise InputError(
                f"{path} was made with another tokenizer ({shard.tokenizer_name}) than the base "
                "model's; prepare it again"
            )
        tokens = shard.map()
        starts = np.flatnonzero(tokens[2:] == MARKER)
        starts = starts[tokens[starts] == tokenizer.bos_id]
        starts = starts[np.diff(starts, prepend=-2) > 1]  # a label may equal BOS's id
        if starts[:1].tolist() != [0]:
            raise InputError(
                f"{path} does not begin with {tokenizer.special['cls']}, a label and {MARKER}; "
                "give labelled shards that the base model's tokenizer made"
            )
        numbers = np.setdiff1d(tokens[starts + 1], [MARKER])
        named = self._classes(path, map(str, numbers.tolist()), _stored_names(path))

        def rows() -> Iterator[Labelled]:
            for i, (start, stop) in enumerate(itertools.pairwise(np.append(starts, len(tokens)))):
                text, where = tokens[start + 3 : stop].astype(np.int64), f"{path}, example {i + 1}"
                if len(beyond := text[(text < 0) | (text >= tokenizer.size)]):
                    raise InputError(
                        f"{where}: the id {beyond[0]:,} is beyond the base model's tokenizer; "
                        "prepare the shard with that one"
                    )
                ends = np.flatnonzero(text == tokenizer.separator).tolist()
                if tokenizer.eos_id is None or not ends:  # else padding may follow
                    ends.append(len(text))
                ids = tuple(text[a + 1 : b] for a, b in itertools.pairwise([-1, *ends]))
                if len(ids) > 2:
                    raise InputError(f"{where}: found {len(ids)} texts; an example has one or two")
                self._require_same_texts(path, ("text", "text_pair")[: len(ids)])
                yield Labelled(ids, named.get(str(tokens[start + 1]), ""), where)

        return named.values(), rows()


def class_spellings(rows: Iterable[Labelled | Keyed]) -> tuple[str, ...]:
    """Each class in its commonest spelling: numbers in numerical order, then names sorted."""
    spellings: dict[str, list[str]] = {}
    for label, _ in Counter(row.label for row in rows).most_common():
        spellings.setdefault(label_key(label), []).append(label)
    for same in spellings.values():
        if len(same) > 1:
            say(f"warning: the labels {', '.join(map(repr, same))} count as one, {same[0]!r}")
    order = sorted(
        spellings, key=lambda s: (0, int(s), s) if re.fullmatch(r"-?\d{1,18}", s) else (1, 0, s)
    )
    return tuple(spellings[key][0] for key in order)


def _stored_names(shard: Path) -> list[str]:
    path = shard.with_name(LABELS_FILE)
    if not path.exists():
        return []
    try:
        stored = read_json(path)
        refuse_newer(path, stored["format_version"], LABELS_VERSION)
        return [str(label) for label in stored["labels"]]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; prepare the shards again") from None


def write_labelled_shards(
    rows: Sequence[Labelled],
    labels: Sequence[str],
    folder: Path,
    tokenizer: Tokenizer,
    shard_tokens: int,
) -> str:
    """Returns the SHA-256 of the tokens. No example crosses shards."""
    if len(labels) >= MARKER:
        raise InputError(f"shards hold fewer than {MARKER:,} classes; check --label_field")
    numbers = {label_key(label): i for i, label in enumerate(labels)}
    writer = ShardWriter(folder, tokenizer, shard_tokens)
    for row in rows:
        label = [numbers[label_key(row.label)], MARKER]
        writer.write_whole(np.insert(tokenizer.frame(*row.ids), 1, label))
    writer.close()
    tokenizer.save(folder)
    write_json(folder / LABELS_FILE, {"format_version": LABELS_VERSION, "labels": labels})
    return writer.sha256.hexdigest()


class NumberReader(LabelledReader):
    """For regression. A row's `label` is its number, as JSON."""

    usual_labels = (*NUMBER_FIELDS[:1], *LABEL_FIELDS, *NUMBER_FIELDS[1:])

    def _labelling(self, table: Table) -> Labelling:
        (texts, column), total = self._columns(table), _total_line(table)
        cells = {record.text(column).strip() for record in table.records([column])}
        gaps = _missing_labels(cells, self.flags) | MISSING_NUMBERS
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


def _split_labels(cell: Any, delimiters: str) -> list[str]:
    value = structure(cell)
    if not isinstance(value, list | set):
        text = str(value).strip() if has_content(value) else ""
        if re.fullmatch(r"\[.*\]|\(.*\)", text):  # printed, but not as Python reads a list
            value = [part.strip(" '\"") for part in re.split(DELIMITERS, text[1:-1])]
        else:
            value = re.split(delimiters, text)
    return [str(part).strip() for part in value if has_content(part)]


class LabelSetReader(LabelledReader):
    """For several labels a text. A row's `label` is the list of its labels, as JSON."""

    usual_labels = (*LABEL_FIELDS, "tags", "categories", "topics")
    indicators: Collection[str] = ()  # the first file's 0/1 columns, if each label has one

    def _labelling(self, table: Table) -> Labelling:
        given = self.flags.label_field
        names = self.indicators
        if not names and given and not table.find(given):  # as in --label_field a,b,c
            names = given.split(",")
        if names:
            columns = [table.require(name.strip(), "--label_field") for name in names]
        else:
            columns = [] if given or table.find(*self.usual_labels) else _indicator_columns(table)
        return self._from_indicators(table, columns) if columns else self._from_lists(table)

    def _from_indicators(self, table: Table, columns: list[str]) -> Labelling:
        self.indicators = self.class_names = self.class_names or tuple(columns)
        (texts, _), total = self._columns(table, columns), _total_line(table)
        ignored = set(map(label_key, self.flags.ignore_labels))

        def labels(record: Record) -> str:
            cells = {column: label_key(record.text(column)) for column in columns}
            if record.line == total or ignored.intersection(cells.values()):
                return ""
            if odd := [column for column in columns if cells[column] not in YES_NO]:
                raise InputError(
                    f"{record.where}: {odd[0]!r} holds {cells[odd[0]][:40]!r}, not 0 or 1. List "
                    "the labels' columns as --label_field a,b,c, or skip rows with --ignore_labels"
                )
            return json.dumps([column for column in columns if YES_NO[cells[column]]])

        return texts, columns, (), labels

    def _from_lists(self, table: Table) -> Labelling:
        (texts, column), total = self._columns(table), _total_line(table)
        cells = {str(cell) for cell in table.cells(column) if has_content(cell)}
        if not cells:
            raise InputError(f"{table.path} has no labels in {column!r}; check --label_field")
        spaced = not any(re.search(DELIMITERS, cell) for cell in cells) and _multi_labels(cells)
        delimiters = r"\s" if spaced else DELIMITERS
        lists = [list(map(label_key, _split_labels(cell, delimiters))) for cell in cells]
        # Multi-hot lists, as transformers' Trainer takes them: a 0 or a 1 for each label.
        multi_hot = all(len(own) == len(lists[0]) > 1 and YES_NO.keys() >= {*own} for own in lists)

        def found(cell: Any) -> Iterator[str]:
            parts = _split_labels(cell, delimiters)
            places = (str(i) for i, part in enumerate(parts) if YES_NO[label_key(part)])
            return places if multi_hot else iter(parts)

        every = set(itertools.chain.from_iterable(map(found, table.cells(column))))
        named = self._classes(table.path, every, table.class_names.get(column, []))
        gaps = _missing_labels(every, self.flags)

        def labels(record: Record) -> str:
            own = (named[part] for part in found(record.cells[column]))
            kept = sorted({label for label in own if label_key(label) not in gaps})
            return "" if record.line == total else json.dumps(kept, ensure_ascii=False)

        return texts, [column], (), labels
