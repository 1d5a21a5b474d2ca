"""Texts with a class, a number or a set of labels: read from tables, and read from and written to
KBERT's `CLS, label, 65535` shards."""

import itertools
import json
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import read_json, write_json
from lmsprint.flags import BelowOne, Positive, Signed
from lmsprint.shards import ShardWriter, open_shard
from lmsprint.text import labels
from lmsprint.text.labels import ENTITY_TAG, label_key, tidy_label
from lmsprint.text.paths import suffix
from lmsprint.text.records import has_content
from lmsprint.text.spool import Spool
from lmsprint.text.tables import ID_COLUMN, Record, Table, TableFlags, open_table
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
LABEL_FIELDS = ["label", "gold_label", "labels"]
# These are taken only where none of LABEL_FIELDS is, and only if the table has just one of them.
OTHER_LABEL_FIELDS = [
    "class",
    "target",
    "category",
    "sentiment",
    "intent",
    "is_duplicate",
    "quality",
]
NUMBER_FIELDS = ["score", "rating", "stars", "similarity", "similarity_score", "relatedness_score"]
WORD_FIELDS = "tokens", "words"
KNOWN_FIELDS = [*itertools.chain(*PAIR_FIELDS), *TEXT_FIELDS, *LABEL_FIELDS, *OTHER_LABEL_FIELDS]
FIELD_FLAGS = "--text_field, --pair_field or --label_field"
GUESSING_ROWS = 50_000  # about the most rows inspected to guess the columns
MARKER = 65535  # in a shard: follows each label, and stands for a missing label
LABELS_FILE, LABELS_VERSION = "labels.json", 1


@dataclass(frozen=True)
class TaskFlags(TableFlags):
    train_data: tuple[str, ...] = ()  # labelled files, folders, globs or hf://datasets/ addresses
    # validation sets, each PATH or NAME=PATH; by default some training rows are held out
    valid_data: tuple[str, ...] = ()
    max_length: int = 512  # the most tokens in an example or a window, special tokens included
    label_field: str | None = None  # the column of the label, answer or target; by default guessed
    label_names: tuple[str, ...] = ()  # the labels in order, which also name the numbers 0, 1, 2...
    ignore_labels: tuple[str, ...] = ()  # label values that mean that a row has no label
    label_separator: str | None = None  # multilabel: the text between two labels in a cell
    # regress: the targets' decimal mark; the other of the two may then separate thousands
    decimal_mark: Literal[".", ","] | None = None
    num_labels: int | None = None  # refuse data that has a different number of classes or labels
    # classify: loss weights, as one number for each class, as NAME=WEIGHT, or `balanced`
    class_weights: tuple[str, ...] = ()
    # how a text's token vectors become one; by default as in the base model's head, or else mean
    pooling: Literal["cls", "mean"] | None = None
    doc_stride: int = 128  # qa, tag: tokens of overlap between consecutive windows
    # qa: train on one crop of this many tokens from each context
    crop_length: Positive[int] | None = None
    max_answer_length: Positive[int] = 30  # the most tokens in a qa answer or a seq2seq target
    # qa: score threshold for "no answer"; by default the best on the first validation set
    no_answer_threshold: Signed | None = None
    # folder for tokenized files; by default $LMSPRINT_CACHE or ~/.cache/lmsprint
    cache_dir: str | None = None
    # multilabel: the probability at which a label is predicted; by default tuned on validation
    threshold: Positive[BelowOne[float]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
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
    texts: tuple[str | bytes, ...]  # one or two; from a shard, their token ids as uint32
    label: str
    where: str

    def ids(self, encode: Callable[[str], np.ndarray]) -> list[np.ndarray]:
        return [
            encode(x) if isinstance(x, str) else np.frombuffer(x, np.uint32) for x in self.texts
        ]


LabelOf = Callable[[Record], str]  # a row's label, which is empty if the row has none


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
            others[column] = [str(v).strip() for v in table.cells(column) if v not in (None, "")]
    few = [c for c, values in others.items() if 1 < len(set(values)) <= len(values) / 2]
    prose = [c for c, values in others.items() if sum(" " in v for v in values) > len(values) / 2]
    if not texts:
        prose = [c for c in prose if c not in few] or prose
        texts = prose if len(prose) == 1 else []
        # A column's name that has as many words as one of its texts may be the first text.
        for name in texts if table.separator else []:
            if name.count(" ") >= min(text.count(" ") for text in others[name] if " " in text):
                texts = []
    few = [c for c in few if c not in texts]
    return texts, label or (few[0] if len(few) == 1 else None)


def _is_cola(table: Table) -> bool:
    """GLUE's CoLA has no header. Its columns are a source, the label, a linguist's mark such as
    `*`, and the sentence."""
    rows = ("\t".join(cells[1:3]) for _, cells in table.head().rows)
    return table.columns == list("1234") and all(re.fullmatch(r"[01]\t[*?#%!]*", x) for x in rows)


def _label(record: Record, column: str) -> str:
    """A row's label as text. A list of one label gives that label."""
    if isinstance(cell := record.cells[column], list):
        record = record._replace(cells={column: cell[0] if len(cell) == 1 else str(cell or "")})
    return record.text(column)


def _indicator_columns(table: Table) -> list[str]:
    """The columns whose first rows are mostly 0 and 1, or yes and no, if there are several.
    "Mostly", so that a stray cell is refused with its line and its column is not dropped."""
    found = []
    for column in table.columns:
        cells = [label_key(str(cell)) for cell in table.head().cells(column) if has_content(cell)]
        is_id = ID_COLUMN.search(column) and len(set(cells)) == len(cells)
        is_yes_no = 2 * sum(cell in labels.YES_NO for cell in cells) >= len(cells)
        if is_yes_no and not is_id and any(map(has_content, table.cells(column))):
            found.append(column)
    return found if found[1:] else []


def _task_advice(table: Table) -> str:
    """Names the --task that suits a table in which classify finds no text or no label."""
    ends = [str(cells[-1]).split()[-1:] for _, cells in table.head().rows]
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
    counts: dict[str, int] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    label_columns: Sequence[str] = ()
    class_names: tuple[str, ...] = ()
    first_number: int | None = None  # 0 or 1: the number of the first of --label_names
    unused: set[str] = field(default_factory=set)  # columns that a warning has named
    usual_labels: ClassVar[Sequence[str]] = LABEL_FIELDS
    other_labels: ClassVar[Sequence[str]] = OTHER_LABEL_FIELDS

    def read(self, paths: Iterable[Path]) -> list[Labelled]:
        return list(self.stream(paths))

    def stream(self, paths: Iterable[Path]) -> Iterator[Labelled]:
        """The rows that have both a text and a label."""
        for path in paths:
            unlabelled, empty, kept = Spool[str](), Spool[str](), 0
            for row in self._shard(path) if suffix(path) == ".bin" else self._table(path):
                if not row.label:
                    unlabelled.append(row.where)
                elif not any(row.texts):
                    empty.append(row.where)
                else:
                    kept += 1
                    yield row
            if not kept:
                raise InputError(
                    f"{path} has no row with both a text and a label; check --text_field and "
                    "--label_field. predict.py takes unlabelled files"
                )
            count(self.counts, "unlabelled", unlabelled, "row(s) with no label are left out")
            count(self.counts, "empty", empty, "row(s) with no text are left out")

    def _table(self, path: Path) -> Iterator[Labelled]:
        expected = [self.flags.label_field or "", *KNOWN_FIELDS, *self.usual_labels]
        table = open_table(path, self.flags, [*expected, *self.other_labels])
        texts, columns = self._columns(table)
        self._require_same_texts(path, texts)
        self.label_columns = self.label_columns or columns
        found = f"{' and '.join(map(repr, texts))} and labels in {', '.join(map(repr, columns))}"
        say(f"{path}: {len(table.rows):,} rows, with text in {found}")
        table.name_unused([*texts, *columns], FIELD_FLAGS, self.unused)
        if total := self._total(table, columns[0]):
            table = replace(table, rows=Spool(row for row in table.rows if row[0] != total.line))
        label_of = self._labelling(table, columns)
        for record in table.records([*columns, *texts]):
            own = tuple(record.text(column).strip() for column in texts)
            ends_early = table.separator and all(record.cells[c] is None for c in columns)
            yield Labelled(own, "" if ends_early else label_of(record), record.where)
        if total:
            yield Labelled((), "", total.where)

    def _total(self, table: Table, column: str) -> Record | None:
        """A spreadsheet's last row, if it says `total` or `sum` and has no label of another row."""
        (last,) = replace(table, rows=table.rows[-1:]).records([column])
        if not {label_key(str(x)).rstrip(":") for x in table.rows[-1][1]} & {"total", "sum"}:
            return None
        label = str(last.cells[column] or "")
        is_amount = not re.search(r"[^\d\s.,+-]", label)
        is_alone = sum(cell == last.cells[column] for cell in table.cells(column)) == 1
        return last if is_amount and (is_alone or type(self) is not LabelledReader) else None

    def _label_columns(self, table: Table) -> list[str]:
        """By the flag or by name. Empty if none is found."""
        usual = *self.label_columns, *self.usual_labels
        column = table.choose(self.flags.label_field, "--label_field", *usual)
        column = column or table.only(self.other_labels, "--label_field")
        return [column] if column else []

    def _columns(self, table: Table) -> tuple[list[str], list[str]]:
        """Those of the texts, and those of the labels."""
        texts, columns = text_columns(table, self.flags, self.fields), self._label_columns(table)
        if _is_cola(table):
            texts, columns = texts or ["4"], columns or ["2"]
        if not (texts and columns):
            second = table.find(self.flags.pair_field) if self.flags.pair_field else None
            found, label = guess_by_content(table, texts, next(iter(columns), None), second)
            # A file with an earlier file's texts and without its labels is an unlabelled one.
            if label and not (texts and tuple(texts) == self.fields):
                columns = columns or [label]
            texts = [*found, second] if second and len(found) == 1 else found
        if not texts:
            advice = "--text_field (and --pair_field)" + _task_advice(table)
            raise table.lacks("obvious column of text", advice)
        if not columns or columns[0] in texts:
            raise table.lacks("obvious column of labels", "--label_field" + _task_advice(table))
        return texts, columns

    def _require_same_texts(self, path: Path, fields: Sequence[str]) -> None:
        if self.fields and len(fields) != len(self.fields):
            raise InputError(
                f"{path} has {len(fields)} text(s) a row, and the other data {len(self.fields)}; "
                "give all files the same columns, and name them with --text_field and --pair_field"
            )
        self.fields = self.fields or tuple(fields)

    def _labelling(self, table: Table, columns: list[str]) -> LabelOf:
        (column,), flags = columns, self.flags
        cells = {_label(record, column) for record in table.records(columns)}
        named = self._classes(table.path, cells, table.class_names.get(column, []))
        stated = set(map(label_key, (*flags.label_names, *flags.ignore_labels, *self.class_names)))
        several = {cell for cell in labels.joined_labels(cells) if label_key(cell) not in stated}

        def label(record: Record) -> str:
            if (cell := _label(record, column)) in several:
                raise InputError(
                    f"{record.where}: {cell[:60]!r} holds several labels, which is for --task "
                    f"{'tag' if table.find(*WORD_FIELDS) else 'multilabel'}. To classify, make "
                    "each combination a class by listing all classes in --label_names, or leave "
                    "its rows out with --ignore_labels"
                )
            return named[cell]

        return label

    def _classes(self, path: Path, cells: Iterable[str], own: Sequence[str]) -> dict[str, str]:
        """Each cell's class, or "" for none. Where classes have names, numbers stand for those
        names, and -1 for no label. The file's `own` names come first; then the training data's or
        those of --label_names, unless these names are numbers too."""
        flags, ignored = self.flags, set(map(label_key, self.flags.ignore_labels))

        def spelled(classes: dict[str, str], names: Sequence[str], first: int) -> dict[str, str]:
            numbers = {str(i): name for i, name in enumerate(names, first) if str(i) not in ignored}
            numbers |= {"-1": ""} if names else {}
            return {cell: tidy_label(numbers.get(label, label)) for cell, label in classes.items()}

        self.class_names = self.class_names or tuple(own)
        named = spelled({cell: tidy_label(cell) for cell in cells}, own, 0)
        lists = [self.class_names, flags.label_names]
        names = next((n for n in lists if n and not any(x.lstrip("-").isdigit() for x in n)), ())
        if names and set(named.values()) - {""} == {str(i - 1) for i in range(len(names))}:
            raise InputError(
                f"the labels of {path} run from -1, but names stand for 0, 1, 2 and so on; drop "
                "--label_names, or renumber the labels"
            )
        by_flag = names and names is flags.label_names
        named = spelled(named, names, self._first_number(path, named.values()) if by_flag else 0)
        gaps = labels.gaps(x for x in named.values() if label_key(x) not in ignored) | ignored
        gaps -= set(map(label_key, flags.label_names))
        return {cell: "" if label_key(name) in gaps else name for cell, name in named.items()}

    def _first_number(self, path: Path, classes: Iterable[str]) -> int:
        """The number that the first of --label_names stands for: 1 if the labels lack 0 and reach
        the count of the names, else 0."""
        names, numbers = self.flags.label_names, {x for x in classes if x.isdecimal()}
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

    def _shard(self, path: Path) -> Iterator[Labelled]:
        shard, tokenizer = open_shard(path), self.tokenizer
        if type(self) is not LabelledReader:
            raise InputError(f"{path}: labelled shards hold classes; give the table itself")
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
        for i, (start, stop) in enumerate(itertools.pairwise(np.append(starts, len(tokens)))):
            text, where = tokens[start + 3 : stop].astype(np.uint32), f"{path}, example {i + 1}"
            if text.max(initial=0) >= tokenizer.size:
                raise InputError(
                    f"{where}: the id {text.max():,} is beyond the base model's tokenizer; "
                    "prepare the shard with that one"
                )
            ends = np.flatnonzero(text == tokenizer.separator).tolist()
            if tokenizer.eos_id is None or not ends:  # else padding may follow
                ends.append(len(text))
            texts = [text[a + 1 : b].tobytes() for a, b in itertools.pairwise([-1, *ends])]
            if len(texts) == 3 and not texts[1]:  # RoBERTa has two separators within a pair
                del texts[1]
            if len(texts) > 2:
                raise InputError(f"{where}: found {len(texts)} texts; an example has one or two")
            self._require_same_texts(path, ("text", "text_pair")[: len(texts)])
            yield Labelled(tuple(texts), named.get(str(tokens[start + 1]), ""), where)


class NumberReader(LabelledReader):
    """For regression. A row's `label` is its number, as JSON."""

    usual_labels = (NUMBER_FIELDS[0], *LABEL_FIELDS, "target")
    other_labels = (*NUMBER_FIELDS, "quality", "sentiment", "class")
    decimal_mark: str | None = None  # of the first file that had one

    def _labelling(self, table: Table, columns: list[str]) -> LabelOf:
        (column,), stated = columns, self.flags.decimal_mark
        written = {cell.strip() for cell in table.cells(column) if isinstance(cell, str)}
        gaps = labels.gaps(written) | labels.MISSING_NUMBERS
        gaps |= set(map(label_key, self.flags.ignore_labels))
        written = {cell for cell in written if label_key(cell) not in gaps}
        mark = stated or labels.decimal_mark(written, self.decimal_mark, table.separator)
        if any(mark in cell for cell in written if mark):
            say(f"{table.path}: reading {mark!r} as the decimal mark")
            self.decimal_mark = mark

        def number(record: Record) -> str:
            if label_key(cell := record.text(column).strip()) in gaps:
                return ""
            if mark is None and labels.MAYBE_THOUSANDS.fullmatch(cell):
                raise InputError(
                    f"{record.where}: {cell!r} may be thousands or a decimal. Give the file's "
                    "decimal mark, as --decimal_mark . or --decimal_mark ,"
                )
            own_mark = mark if mark and isinstance(record.cells[column], str) else "."
            if (value := labels.number(cell, own_mark, grouped=bool(stated))) is None:
                raise InputError(
                    f"{record.where}: {cell[:40]!r} is not a plain number, such as "
                    f"1234{own_mark}5. Mend it, or leave it out with --ignore_labels. Thousands "
                    "separators need --decimal_mark. If these are classes, give --task classify"
                )
            return repr(value)

        return number


class LabelSetReader(LabelledReader):
    """For several labels a text. A row's `label` is the list of its labels, as JSON."""

    other_labels = (*OTHER_LABEL_FIELDS, "tags", "categories", "topics")

    def _label_columns(self, table: Table) -> list[str]:
        given = self.flags.label_field
        if self.label_columns[1:] or (given and not table.find(given)):  # --label_field a,b,c
            names = self.label_columns or (given or "").split(",")
            return [table.require(name.strip(), "--label_field") for name in names]
        indicators = [] if given or self.label_columns else _indicator_columns(table)
        usual = filter(None, map(table.find, (*self.usual_labels, *self.other_labels)))
        if indicators and set(usual) <= set(indicators):  # a label may be named `quality`
            return indicators
        return super()._label_columns(table)

    def _labelling(self, table: Table, columns: list[str]) -> LabelOf:
        column, where = columns[0], f"{table.path}, column {columns[0]!r}"
        if columns[1:]:
            self.class_names = self.class_names or tuple(columns)
            return lambda record: self._marked(record, {c: record.text(c) for c in columns})
        cells = {str(cell): cell for cell in table.cells(column) if not labels.is_gap(cell)}
        if not cells:
            raise InputError(f"{table.path} has no labels in {column!r}; check --label_field")
        layout = labels.SetLayout.of(cells.values(), self.flags.label_separator, where)
        say(f"{where}: reading {layout}")
        parts = {text: layout.parts(cell) for text, cell in cells.items()}
        every = dict.fromkeys(name for own in parts.values() for name in own or [])
        named = self._classes(table.path, every, table.class_names.get(column, []))
        ignored = set(map(label_key, self.flags.ignore_labels))
        if layout.width or layout.kind == "objects":  # these name even a label that no row has
            self.class_names = self.class_names or tuple(filter(None, named.values()))

        def label_set(record: Record) -> str:
            cell = record.cells[column]
            if label_key(str(cell)) in ignored or labels.EXCEL_ERROR.fullmatch(
                label_key(str(cell))
            ):
                return ""
            if labels.is_gap(cell):  # only joined names have no other way to say "none of them"
                return "[]" if layout.kind == "joined" else ""
            if (own := parts[str(cell)]) is None:
                raise InputError(
                    f"{record.where}: {str(cell)[:60]!r} does not fit the other rows, which hold "
                    f"{layout}. Mend it, or leave it out with --ignore_labels"
                )
            if isinstance(own, dict):
                return self._marked(
                    record, {named[x]: own[x] for x in sorted(own, key=named.__getitem__)}
                )
            if own and ignored.issuperset(map(label_key, own)):
                return ""
            return json.dumps(sorted({named[name] for name in own} - {""}), ensure_ascii=False)

        return label_set

    def _marked(self, record: Record, marks: dict[str, Any]) -> str:
        """From a 0 or a 1 for each label."""
        keys = {name: label_key(str(mark)) for name, mark in marks.items()}
        if not set(keys.values()).isdisjoint(map(label_key, self.flags.ignore_labels)):
            return ""
        if odd := [name for name in keys if keys[name] not in labels.YES_NO]:
            raise InputError(
                f"{record.where}: {odd[0]!r} holds {keys[odd[0]][:40]!r}, not 0 or 1. Skip such "
                "rows with --ignore_labels, or list the labels' columns as --label_field a,b,c"
            )
        return json.dumps(
            [name for name in keys if name and labels.YES_NO[keys[name]]], ensure_ascii=False
        )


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
    classes: Sequence[str],
    folder: Path,
    tokenizer: Tokenizer,
    shard_tokens: int,
) -> str:
    """Returns the SHA-256 of the tokens. No example crosses shards."""
    if len(classes) >= MARKER:
        raise InputError(f"shards hold fewer than {MARKER:,} classes; check --label_field")
    numbers = {label_key(label): i for i, label in enumerate(classes)}
    writer = ShardWriter(folder, tokenizer, shard_tokens)
    for row in rows:
        label = [numbers[label_key(row.label)], MARKER]
        writer.write_whole(np.insert(tokenizer.frame(*row.ids(tokenizer.encode)), 1, label))
    writer.close()
    tokenizer.save(folder)
    write_json(folder / LABELS_FILE, {"format_version": LABELS_VERSION, "labels": classes})
    return writer.sha256.hexdigest()
