"""Sentences with a tag for each word: CoNLL files, and tables of `tokens` and `ner_tags`."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lmsprint.errors import InputError, say
from lmsprint.text.labelled import ENTITY_TAG, WORD_FIELDS
from lmsprint.text.paths import JSON_SUFFIXES, suffix
from lmsprint.text.records import read_lines, structure, without_surrogates
from lmsprint.text.tables import (
    CONLL_SUFFIXES,
    HEAD_ROWS,
    Record,
    TableFlags,
    open_table,
    plain_name,
)

TAG_FIELDS = "ner_tags", "tags", "labels", "ner", "tag", "label", "pos_tags", "upos"
COMMENT = re.compile(r"# ([\w.]+ =|id\b)[^\t]*")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # empty when predicting
    line: int
    where: str


def _lines(path: Path, flags: TableFlags) -> Iterator[list[str]]:
    """The cells of each line. In a line with tabs, a word may hold a space."""
    for line in read_lines(path, flags.encoding):
        line = line.lstrip("\ufeff").strip(" \t\n")
        if line.strip() and not COMMENT.fullmatch(line):
            yield re.split(r" *\t *" if "\t" in line else " +", line)
        else:
            yield [line] if line.strip() else []


def _conll_head(path: Path, flags: TableFlags) -> list[list[str]] | None:
    """The first lines of a CoNLL file, or None if the file is a table."""
    if path.is_dir() or suffix(path) in (*JSON_SUFFIXES, ".csv", ".parquet", ".arrow"):
        return None
    head = list(itertools.islice(filter(None, _lines(path, flags)), HEAD_ROWS))
    names = {plain_name(x) for x in (*WORD_FIELDS, flags.text_field) if x and not x.isdigit()}
    top = head[0] if head and not ENTITY_TAG.fullmatch(head[0][-1]) else []
    return None if top[1:] and names.intersection(map(plain_name, top)) else head


def holds_sentences(path: Path, flags: TableFlags) -> bool:
    """For predict.py: whether the file's text is already split into words, as for training."""
    if (head := _conll_head(path, flags)) is None:
        return bool(
            not flags.text_field and open_table(path, flags, WORD_FIELDS, {}).find(*WORD_FIELDS)
        )
    tagged = sum(bool(cells[1:] and ENTITY_TAG.fullmatch(cells[-1])) for cells in head)
    return suffix(path) in CONLL_SUFFIXES or tagged > len(head) / 2


def sentences_in(
    path: Path, flags: TableFlags, label_field: str | None, tagged: bool = True
) -> Iterator[Sentence]:
    if (head := _conll_head(path, flags)) is None:
        return _from_table(path, flags, label_field, tagged)
    if not head:
        raise InputError(f"{path} holds no rows; check the file")
    return _from_conll(path, flags, head, label_field, tagged)


def _from_conll(
    path: Path, flags: TableFlags, head: Sequence[list[str]], label_field: str | None, tagged: bool
) -> Iterator[Sentence]:
    width = statistics.mode(len(cells) for cells in head)
    numbers = flags.text_field or "1", label_field or str(width)
    if not {*numbers} <= {str(i + 1) for i in range(width)} or (tagged and len({*numbers}) < 2):
        raise InputError(
            f"{path} has {width} column(s). CoNLL has a word and its tag on each line, split by "
            "a tab or spaces; --text_field and --label_field take their columns' numbers from 1"
        )
    word, tag = (int(number) - 1 for number in numbers)
    if not flags.text_field and sum(cells[0].isdigit() for cells in head) > len(head) / 2:
        raise InputError(
            f"the first column of {path} holds numbers. Give the words' and the tags', as in "
            "--text_field 2 --label_field 4"
        )
    say(f"{path}: CoNLL, with words in column {word + 1}" + f" and tags in {tag + 1}" * tagged)

    def is_word(number: int, cells: list[str]) -> bool:
        header = plain_name(cells[0]) in ("word", "token") and plain_name(cells[-1]) in TAG_FIELDS
        if header or cells[0] == "-DOCSTART-" or (cells[0][0] == "#" and len(cells) != width):
            return False
        if len(cells) != width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} column(s), where most lines have {width}; "
                "mend or remove it"
            )
        return not (word and re.fullmatch(r"\d+[-.]\d+", cells[0]))  # CoNLL-U's ranges of words

    for filled, run in itertools.groupby(enumerate(_lines(path, flags), 1), lambda x: bool(x[1])):
        if rows := [row for row in run if filled and is_word(*row)]:
            words, tags = ([cells[at] for _, cells in rows] for at in (word, tag))
            yield Sentence(words, tags if tagged else [], rows[0][0], f"{path}, line {rows[0][0]}")


def _items(record: Record, column: str) -> list[str]:
    """The items of a cell that holds a list, or words separated by spaces."""
    if isinstance(value := structure(record.cells[column]), list):
        return [without_surrogates(str(item)) for item in value]
    return record.text(column).split()


def _from_table(
    path: Path, flags: TableFlags, label_field: str | None, tagged: bool
) -> Iterator[Sentence]:
    table = open_table(path, flags, [label_field or "", *WORD_FIELDS, *TAG_FIELDS])
    words = table.choose(flags.text_field, "--text_field", *WORD_FIELDS)
    tags = table.choose(label_field, "--label_field", *TAG_FIELDS) if tagged else None
    if not words:
        raise table.lacks("column of a sentence's words, such as `tokens`,", "--text_field")
    if tagged and not tags:
        raise table.lacks("column of tags, such as `ner_tags`,", "--label_field")
    say(
        f"{path}: {len(table.rows):,} rows, with words in {words!r}"
        + f" and tags in {tags!r}" * tagged
    )
    if tagged:
        table.name_unused([words, tags], "--text_field or --label_field", set())
    names = {str(i): name for i, name in enumerate(table.class_names.get(tags or "", []))}
    for record in table.records([words, tags]):
        own = [names.get(tag, tag) for tag in _items(record, tags)] if tags else []
        sentence = Sentence(_items(record, words), own, record.line, record.where)
        if tagged and len(own) != len(sentence.words):
            raise InputError(
                f"{record.where}: {len(sentence.words)} word(s) and {len(own)} tag(s); each word "
                "needs one, so mend or remove the row"
            )
        yield sentence
