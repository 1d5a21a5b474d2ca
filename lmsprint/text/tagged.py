"""Sentences with a tag for each word: CoNLL files, and tables of `tokens` and `ner_tags`."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lmsprint.errors import InputError, say
from lmsprint.text.delimited import HEAD_ROWS, plain_name
from lmsprint.text.labelled import WORD_FIELDS
from lmsprint.text.labels import ENTITY_TAG
from lmsprint.text.paths import JSON_SUFFIXES, suffix
from lmsprint.text.records import read_lines, structure, without_surrogates
from lmsprint.text.tables import CONLL_SUFFIXES, Record, TableFlags, open_table

TAG_FIELDS = "ner_tags", "tags", "labels", "ner", "tag", "label", "pos_tags", "upos"
COMMENT = re.compile(r"# [\w. ]+=[^\t]*|# id\b.*")  # as in `# sent_id = 1`
CONLLU_COLUMNS = 10  # the word is in the second, and its part of speech in the fourth
# The ways to spell where in its entity a word stands, and the entity's type.
SCHEMES = {
    "B-X and I-X": re.compile(r"(?i)(?P<place>[BIMELSU])[-_](?P<type>.+)"),
    "X-B and X-I": re.compile(r"(?i)(?P<type>.+)[-_](?P<place>[BIMELSU])"),
    "B and I": re.compile(r"(?P<place>[BIMELSU])"),
}
ONE_TAG = r"(O|[BIMELSU]-[^\s,;|+/#]+|[^\s,;|+/#]+-[BIMELSU])"
SEVERAL_TAGS = re.compile(rf"{ONE_TAG}([\s,;|+/#]+{ONE_TAG})+")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # empty when predicting
    line: int
    where: str
    names: Sequence[str] = ()  # of the tags' numbers, if the file has them


def scheme_of(sizes: Counter[str]) -> str:
    """The scheme that most tags follow, from how often each occurs. Where tags do not mark a word's
    place, a run of one tag is an entity if some words are O; else, as with parts of speech, each
    word is."""
    tags = Counter({tag: size for tag, size in sizes.items() if tag.upper() != "O"})
    for name, pattern in SCHEMES.items():
        if 2 * sum(tags[tag] for tag in filter(pattern.fullmatch, tags)) > tags.total():
            return name
    has_outside = len(tags) < len(sizes) and any(len(tag) > 1 for tag in tags)
    return "runs of X" if has_outside else "one for each word"


def spelled_out(tag: str, scheme: str, where: str) -> str:
    """As O, or as a place and a type, such as B-PER."""
    if SEVERAL_TAGS.fullmatch(tag):
        raise InputError(f"{where}: {tag[:40]!r} is several tags, and a word takes one; keep one")
    if tag.upper() == "O":
        return "O"
    if scheme == "one for each word":
        return f"S-{tag}"
    if scheme == "runs of X" and not SCHEMES["B-X and I-X"].fullmatch(tag):
        return f"I-{tag}"
    if scheme not in SCHEMES or not (found := SCHEMES[scheme].fullmatch(tag)):
        raise InputError(
            f"{where}: the tag {tag[:40]!r} is not like the others ({scheme}); mend it"
        )
    return f"{found['place'].upper()}-{found.groupdict().get('type', 'ENTITY')}"


def _lines(path: Path, flags: TableFlags) -> Iterator[list[str]]:
    """The cells of each line, and a comment as one cell. With tabs, a word may hold a space."""
    for line in read_lines(path, flags.encoding):
        line = line.lstrip("\ufeff").strip(" \t\n")
        if line.strip() and not COMMENT.fullmatch(line):
            yield re.split(r" *\t *" if "\t" in line else " +", line)
        else:
            yield [line] if line.strip() else []


def _conll_head(path: Path, flags: TableFlags) -> list[list[str]] | None:
    """The first lines of a CoNLL file but those that may be comments, or None for a table."""
    if path.is_dir() or suffix(path) in (*JSON_SUFFIXES, ".csv", ".parquet", ".arrow"):
        return None
    lines = (cells for cells in _lines(path, flags) if cells and not cells[0].startswith("#"))
    head = list(itertools.islice(lines, HEAD_ROWS))
    names = {plain_name(x) for x in (*WORD_FIELDS, flags.text_field) if x and not x.isdigit()}
    top = head[0] if head and not ENTITY_TAG.fullmatch(head[0][-1]) else []
    has_sentences = any(re.search(r"^\[.|. .", cell) for cells in head[1:] for cell in cells)
    return None if has_sentences and top[1:] and names & set(map(plain_name, top)) else head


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


def _conll_columns(
    path: Path, head: Sequence[list[str]], given: tuple[str | None, str | None], tagged: bool
) -> tuple[int, int]:
    """The indices of the words' and the tags' columns. They are the first and the last, unless
    their numbers are `given`. A file in which others are likelier is refused."""
    columns = list(zip(*head, strict=True))
    numbers, valid = (given[0] or "1", given[1] or str(len(columns))), range(1, len(columns) + 1)
    if not set(numbers) <= set(map(str, valid)) or (tagged and numbers[0] == numbers[1]):
        raise InputError(
            f"{path} has {len(columns)} column(s). CoNLL has a word and its tag on each line, "
            "split by a tab or spaces; --text_field and --label_field take column numbers from 1"
        )
    word, tag = (int(number) - 1 for number in numbers)

    def mostly(pattern: str | re.Pattern[str], cells: Sequence[str]) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells)

    if tagged and mostly(r"\S+( \S+){2,}", columns[tag]):
        raise InputError(
            f"{path} seems to have a sentence a line. Put a header above them that names the "
            "columns `tokens` and `tags`"
        )
    with_tags = [i for i, cells in enumerate(columns) if mostly(ENTITY_TAG, cells)]
    kinds = [0 if columns[2:] and mostly(r"[\d.-]+", x) else len(set(x)) for x in columns]
    no_words = word in with_tags or kinds[tag] > 2 * kinds[word] or not kinds[word]
    no_tags = tagged and tag not in with_tags and (with_tags or mostly("[-_]", columns[tag]))
    if (no_words and not given[0]) or (no_tags and not given[1]):
        words = 1 if len(columns) == CONLLU_COLUMNS else kinds.index(max(kinds))
        usual = 3 if len(columns) == CONLLU_COLUMNS else (word if words == tag else tag)
        tags = max(with_tags, key=kinds.__getitem__, default=usual)
        raise InputError(
            f"{path} does not seem to have its words first and its tags last. Give their columns, "
            f"as in --text_field {words + 1}" + f" --label_field {tags + 1}" * tagged
        )
    return word, tag


def _from_conll(
    path: Path, flags: TableFlags, head: Sequence[list[str]], label_field: str | None, tagged: bool
) -> Iterator[Sentence]:
    width = statistics.mode(map(len, head))
    head = [cells for cells in head if len(cells) == width]
    word, tag = _conll_columns(path, head, (flags.text_field, label_field), tagged)
    say(f"{path}: CoNLL, with words in column {word + 1}" + f" and tags in {tag + 1}" * tagged)
    is_numbered = word > 0 and head[-1][0].isdigit()

    def is_word(number: int, cells: list[str]) -> bool:
        names = [plain_name(cells[at]) for at in (word, tag) if at < len(cells)]
        header = (
            names[1:]
            and names[0] in ("word", "token", *WORD_FIELDS)
            and names[1] in map(plain_name, TAG_FIELDS)
        )
        is_comment = cells[0][0] == "#" and (is_numbered or len(cells) != width)
        if header or is_comment or cells[0] == "-DOCSTART-":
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
    spans = table.find("spans", "entities") if tagged and not tags else tags
    for record in table.head().records([spans]) if spans else []:
        if re.match(r"\[\s*[\[{(]", str(record.cells[spans])):
            raise InputError(
                f"{record.where}: {spans!r} holds spans, which are not read. Convert each row to a "
                "list of words, `tokens`, and a list with a tag for each, `ner_tags`"
            )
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
    names = table.class_names.get(tags or "", [])
    for record in table.records([words, tags]):
        own = _items(record, tags) if tags else []
        sentence = Sentence(_items(record, words), own, record.line, record.where, names)
        if tagged and len(own) != len(sentence.words):
            raise InputError(
                f"{record.where}: {len(sentence.words)} word(s) and {len(own)} tag(s); each word "
                "needs one, so mend or remove the row"
            )
        yield sentence
