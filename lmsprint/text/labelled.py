"""Texts with labels: from tables, and from and to KBERT's `CLS, label, 65535` shards."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from data import ShardWriter, TokenStream, open_shard
from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import read_json, write_json
from lmsprint.flags import Signed, require_positive
from lmsprint.text.readers import suffix
from lmsprint.text.tables import Table, TableFlags, read_table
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
KNOWN_FIELDS = [*itertools.chain(*PAIR_FIELDS), *TEXT_FIELDS, *LABEL_FIELDS]
GAPS_AMONG_NUMBERS = {"na", "n/a", "null", "none", "?"}
MARKER = 65535  # after a shard's label, and in place of a missing one
LABELS_FILE, LABELS_VERSION = "labels.json", 1


@dataclass(frozen=True)
class TaskFlags(TableFlags):
    train_data: tuple[str, ...] = ()  # labelled files, folders, globs or hf://datasets/ addresses
    valid_data: tuple[str, ...] = ()  # one or more sets, each PATH or NAME=PATH; else rows held out
    max_length: int = 512  # tokens in an example or a window, its marks included
    label_field: str | None = None  # of the label, answers or target; by default a guess
    label_names: tuple[str, ...] = ()  # classify: the classes in order; they also name 0, 1, 2...
    ignore_labels: tuple[str, ...] = ()  # classify: further spellings of "no label"
    num_labels: int | None = None  # classify: refuse data with another number of classes
    class_weights: tuple[str, ...] = ()  # classify: one a class, NAME=WEIGHT, or `balanced`
    pooling: Literal["cls", "mean"] | None = None  # classify: by default the head's own, or mean
    doc_stride: int = 128  # qa: tokens that a window shares with the one before it
    crop_length: int | None = None  # qa: train on one stretch of this many tokens of each context
    max_answer_length: int = 30  # in tokens, of an answer or of a seq2seq target
    no_answer_threshold: Signed | None = None  # qa: by default, the first validation set's best

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_answer_length", "crop_length")
        if self.max_length < 8:
            raise InputError("--max_length must be at least 8, to hold two texts and their marks")


def count(counts: dict[str, int], name: str, places: Sequence[str], what: str) -> None:
    """Count rows of some kind under `name`, and say where the first few are."""
    counts[name] = counts.get(name, 0) + len(places)
    if places:
        more = "; ..." if len(places) > 3 else ""
        say(f"warning: {len(places):,} {what} ({'; '.join(places[:3])}{more})")


class Labelled(NamedTuple):
    ids: tuple[np.ndarray, ...]  # of one text or two
    label: str
    where: str

    @property
    def key(self) -> tuple[bytes, ...]:
        return tuple(ids.astype(np.uint32).tobytes() for ids in self.ids)


def tidy_label(label: str) -> str:
    """Whole numbers often come back from a spreadsheet as 1.0 or 1E+00."""
    label = " ".join(label.split())
    if re.fullmatch(r"-?\d{1,9}(\.0+|(\.\d+)?[eE]\+0\d)", label):
        number = float(label)
        return str(int(number)) if number.is_integer() else label
    return label


@lru_cache(4096)
def label_key(label: str) -> str:
    """Equal for the spellings of one class."""
    return unicodedata.normalize("NFKC", tidy_label(label)).casefold()


def _no_label(rows: Sequence[Labelled], flags: TaskFlags) -> set[str]:
    """Those of a file's labels that mean that there is none."""
    sizes = Counter(label_key(row.label) for row in rows)
    missing = {"", "nan", *map(label_key, flags.ignore_labels)}
    missing |= {key for key in sizes if re.fullmatch(r"#(n/a|[a-z/0]+[!?])", key)}  # Excel's errors
    if "+" not in sizes:
        missing.add("-")  # SNLI's, where its labellers disagreed
    if all(key.lstrip("-").isdigit() for key in set(sizes) - missing - GAPS_AMONG_NUMBERS):
        missing |= GAPS_AMONG_NUMBERS
    return missing - set(map(label_key, flags.label_names))


def text_columns(table: Table, flags: TableFlags, earlier: Sequence[str] = ()) -> list[str]:
    """By the flags, else by an earlier file's columns, else by the usual names. Or none."""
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


def _guess_by_content(
    table: Table, texts: list[str], label: str | None, but: str = ""
) -> tuple[list[str], str | None]:
    """Obvious only if one column alone has a few values that repeat, and one alone is prose."""
    others = {}
    for column in table.columns:
        if column not in (*texts, label, but) and table.columns.count(column) == 1:
            others[column] = [str(v).strip() for v in table.values(column) if v not in (None, "")]
    few = [c for c, values in others.items() if 1 < len(set(values)) <= len(values) / 2]
    prose = [c for c, values in others.items() if sum(" " in v for v in values) > len(values) / 2]
    if not texts:
        prose = [c for c in prose if c not in few] or prose
        texts = prose if len(prose) == 1 else []
    few = [c for c in few if c not in texts]
    return texts, label or (few[0] if len(few) == 1 else None)


@dataclass
class LabelledReader:
    """Reads a run's files in turn. The first decides the columns, and may name the classes."""

    flags: TaskFlags
    tokenizer: Tokenizer
    fields: tuple[str, ...] = ()
    label_field: str | None = None
    class_names: tuple[str, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)

    def read(self, paths: Iterable[Path]) -> list[Labelled]:
        rows: list[Labelled] = []
        for path in paths:
            found = self._shard(path) if suffix(path) == ".bin" else self._table(path)
            blank = _no_label(found, self.flags)
            unlabelled = [row.where for row in found if label_key(row.label) in blank]
            count(self.counts, "unlabelled", unlabelled, "row(s) with no label are left out")
            found = [row for row in found if label_key(row.label) not in blank]
            empty = [row.where for row in found if not any(map(len, row.ids))]
            count(self.counts, "empty", empty, "row(s) with no text are left out")
            if len(empty) == len(found):
                raise InputError(
                    f"{path} has no row with both a text and a label; check --label_field. "
                    "predict.py takes unlabelled files"
                )
            rows += [row for row in found if any(map(len, row.ids))]
        return rows

    def _settle(self, path: Path, fields: Sequence[str]) -> None:
        if self.fields and len(fields) != len(self.fields):
            raise InputError(
                f"{path} has {len(fields)} text(s) a row, and the other data {len(self.fields)}; "
                "check --text_field and --pair_field"
            )
        self.fields = self.fields or tuple(fields)

    def _named(self, path: Path, labels: Iterable[str], own_names: Sequence[str]) -> list[str]:
        """Where classes have names, numbers stand for them, and -1 for no label. A file's own
        names come first; then the training data's, or the flag's, unless they are numbers too."""

        def spelled(labels: Iterable[str], names: Sequence[str]) -> list[str]:
            numbers = {str(i): name for i, name in enumerate(names)} | ({"-1": ""} if names else {})
            return [tidy_label(numbers.get(label, label)) for label in map(tidy_label, labels)]

        self.class_names = self.class_names or tuple(own_names)
        labels = spelled(labels, own_names)
        lists = [self.class_names, self.flags.label_names]
        names = next((n for n in lists if n and not any(x.lstrip("-").isdigit() for x in n)), ())
        if names and set(labels) - {""} == {str(i - 1) for i in range(len(names))}:
            raise InputError(
                f"the labels of {path} run from -1, but names stand for 0, 1, 2 and so on; drop "
                "--label_names, or renumber the labels"
            )
        return spelled(labels, names)

    def _table(self, path: Path) -> list[Labelled]:
        flags = self.flags
        table = read_table(path, flags, [flags.label_field or "", *KNOWN_FIELDS])
        texts = text_columns(table, flags, self.fields)
        if flags.label_field:
            label: str | None = table.require(flags.label_field, "--label_field")
        else:
            label = table.find(*filter(None, [self.label_field]), *LABEL_FIELDS)
        if not (texts and label):
            texts, label = _guess_by_content(table, texts, label)
        if not texts:
            raise table.lacks("obvious column of text", "--text_field (and --pair_field)")
        if not label or label in texts:
            raise table.lacks("obvious column of labels", "--label_field")
        if not (self.fields or flags.text_field or len(texts) > 1):
            for other in _guess_by_content(table, [], label, but=texts[0])[0]:
                say(f"warning: {path} has more text in {other!r}; --pair_field would add it")
        self._settle(path, texts)
        self.label_field = self.label_field or label
        say(
            f"{path}: {len(table.rows):,} rows, with text in {' and '.join(map(repr, texts))} and "
            f"labels in {label!r}"
        )
        labels = self._named(path, table.texts(label), table.class_names.get(label, []))
        last = {label_key(str(cell)).rstrip(":") for cell in table.rows[-1][1]}
        if last & {"total", "sum"} and labels[-1].isdigit() and labels.count(labels[-1]) == 1:
            labels[-1] = ""  # a spreadsheet's sum of the labels
        ids = [[self.tokenizer.encode(text.strip()) for text in table.texts(c)] for c in texts]
        rows = enumerate(zip(zip(*ids, strict=True), labels, strict=True))
        return [Labelled(pair, name, table.where(i)) for i, (pair, name) in rows]

    def _shard(self, path: Path) -> list[Labelled]:
        shard, tokenizer = open_shard(path), self.tokenizer
        if shard.fingerprint not in (None, tokenizer.fingerprint):
            raise InputError(
                f"{path} was made with another tokenizer ({shard.tokenizer_name}) than the base "
                "model's; prepare it again"
            )
        tokens = TokenStream([shard], 2**32).read(0, shard.length)
        starts = np.flatnonzero((tokens[:-2] == tokenizer.opener) & (tokens[2:] == MARKER))
        starts = starts[np.diff(starts, prepend=-2) > 1].tolist()  # a label may equal the opener
        if starts[:1] != [0]:
            raise InputError(
                f"{path} does not begin with {tokenizer.special['cls']}, a label and {MARKER}; "
                "give labelled shards that the base model's tokenizer made"
            )
        numbers = [
            "" if tokens[start + 1] == MARKER else str(tokens[start + 1]) for start in starts
        ]
        labels, rows = self._named(path, numbers, _stored_names(path)), []
        for i, (start, stop) in enumerate(itertools.pairwise([*starts, len(tokens)])):
            text, where = tokens[start + 3 : stop], f"{path}, example {i + 1}"
            if text.max(initial=0) >= tokenizer.size:
                raise InputError(
                    f"{where}: the id {text.max():,} is beyond the base model's tokenizer; prepare "
                    "the shard with that one"
                )
            ends = np.flatnonzero(text == tokenizer.separator).tolist()
            ends += (
                [len(text)] if tokenizer.closer is None or not ends else []
            )  # padding may follow
            ids = tuple(text[a + 1 : b] for a, b in itertools.pairwise([-1, *ends]))
            if len(ids) > 2:
                raise InputError(f"{where}: found {len(ids)} texts; an example has one or two")
            self._settle(path, ("text", "text_pair")[: len(ids)])
            rows.append(Labelled(ids, labels[i], where))
        return rows


def class_spellings(rows: Sequence[Labelled]) -> tuple[str, ...]:
    """Each class in its commonest spelling: numbers in their order, then names in theirs."""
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
        marks = [numbers[label_key(row.label)], MARKER]
        writer.write_whole(np.insert(tokenizer.frame(*row.ids), 1, marks))
    writer.close()
    tokenizer.save(folder)
    write_json(folder / LABELS_FILE, {"format_version": LABELS_VERSION, "labels": labels})
    return writer.sha256.hexdigest()
