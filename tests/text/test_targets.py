import json

import numpy as np
import pytest
from helpers import write_records, write_tsv

from lmsprint.errors import InputError
from lmsprint.text.labelled import LabelledReader, LabelSetReader, NumberReader, TaskFlags

SETS = [["red"], ["blue"], ["blue", "red"], [], ["wet"], ["red", "wet"]]
NAMES = "blue", "red", "wet"


def read(kind, tokenizer, *paths, **flags):
    return [json.loads(row.label) for row in kind(TaskFlags(**flags), tokenizer).read(paths)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " -2.5 ", "1e6", "−3", "1.234"], [1, -2.5, 1e6, -3, 1.234]),
        (["3,5", "1,234", "7"], [3.5, 1.234, 7]),
        (["0.5", "", "n/a", "NaN", "#DIV/0!", "-", "-1"], [0.5, -1]),
    ],
)
def test_numbers_as_people_write_them(cells, expected, tokenizer, tmp_path):
    path = write_tsv(tmp_path / "a.tsv", [("a fox", x) for x in cells], ("text", "score"))
    assert read(NumberReader, tokenizer, path) == expected


@pytest.mark.parametrize("cell", ["1,234.5", "1_0", "5%", "inf", "high"])
def test_what_is_no_plain_number_is_refused_with_advice_that_works(cell, tokenizer, tmp_path):
    path = write_tsv(tmp_path / "a.tsv", [("a", 1), ("b", cell), ("Total", 9)])
    with pytest.raises(InputError, match=f"line 3: '{cell}' is not a plain number"):
        read(NumberReader, tokenizer, path)
    assert read(NumberReader, tokenizer, path, ignore_labels=(cell,)) == [1]


@pytest.mark.parametrize(
    "spell",
    [
        ",".join, " | ".join, ";".join, " ".join, list, str, json.dumps,
        lambda x: str(np.array(x)), lambda x: str(tuple(x)), lambda x: f"[{', '.join(x)}]",
        lambda x: f"{{{','.join(x)}}}", lambda x: str(set(x)),
        lambda x: f"c({json.dumps(x)[1:-1]})",
        lambda x: [NAMES.index(name) for name in x],
        lambda x: ",".join(str(NAMES.index(name)) for name in x),
        lambda x: [float(name in x) for name in NAMES],
    ],
)  # fmt: skip
def test_each_spelling_of_several_labels(spell, tokenizer, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"text": "a", "labels": spell(x)} for x in SETS])
    assert read(LabelSetReader, tokenizer, path, label_names=NAMES) == SETS


@pytest.mark.parametrize("marks", [(0, 1), ("FALSE", "TRUE"), ("", "x"), (0.0, 1.0)])
def test_a_column_for_each_label(marks, tokenizer, tmp_path):
    def saved(name, order):
        rows = [(i, f"a fox {i}", *(marks[x in own] for x in order)) for i, own in enumerate(SETS)]
        return write_tsv(tmp_path / name, rows, ("id", "comment_text", *order))

    first, second = saved("a.tsv", NAMES), saved("b.tsv", NAMES[::-1])
    assert read(LabelSetReader, tokenizer, first, second) == SETS * 2
    chosen = read(LabelSetReader, tokenizer, first, label_field="red,wet")
    assert chosen == [[x for x in own if x != "blue"] for own in SETS]
    with pytest.raises(InputError, match="line 2: 'comment_text' holds 'a fox 0', not 0 or 1"):
        read(LabelSetReader, tokenizer, first, label_field="red,comment_text")
    with pytest.raises(InputError, match="give --task multilabel"):
        read(LabelledReader, tokenizer, first)


def test_a_stray_cell_or_a_total_does_not_cost_a_label_its_column(tokenizer, tmp_path):
    rows = [("a", 1, 0, 1), ("b", "n/a", 1, 0), ("c", 1, 1, 0), ("Total", 2, 2, 1)]
    path = write_tsv(tmp_path / "a.tsv", rows, ("text", *NAMES))
    with pytest.raises(InputError, match="line 3: 'blue' holds 'n/a', not 0 or 1"):
        read(LabelSetReader, tokenizer, path)
    kept = read(LabelSetReader, tokenizer, path, ignore_labels=("n/a",))
    assert kept == [["blue", "wet"], ["blue", "red"]]


@pytest.mark.parametrize(
    ("name", "content", "task"),
    [
        ("a.csv", "text,score\n" + "".join(f"a b,{i / 7}\n" for i in range(9)), "regress"),
        ("a.jsonl", '{"tokens": ["a", "b"], "ner_tags": [0, 1]}\n', "tag"),
        ("a.conll", "a O\n", "tag"),
        ("a.txt", "a\tO\nb\tB-X\n\nc\tO\nd\tO\n", "tag"),
    ],
)
def test_classify_names_the_task_that_fits(name, content, task, tokenizer, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"--task {task}"):
        read(LabelledReader, tokenizer, tmp_path / name)


def table(tmp_path, header, cells, separator=",", name="a.csv"):
    lines = [header, *(f"a fox {i}{separator}{cell}" for i, cell in enumerate(cells))]
    (tmp_path / name).write_text("\n".join(lines))
    return tmp_path / name


@pytest.mark.parametrize(
    ("cells", "separator", "mark", "expected"),
    [
        (["850", "12.500", "1.200"], ";", ",", [850, 12500, 1200]),
        (["850", "12.500", "1.200"], "\t", ".", [850, 12.5, 1.2]),
        (["12.500", "1.200"], "\t", ",", [12500, 1200]),
        (["12.500", "7.995"], "\t", ",", [12500, 7995]),
        (["12.513", "1.207"], ";", ",", [12513, 1207]),
        (["12,513", "1,207"], "\t", ".", [12513, 1207]),
        (["1.234.567,5", "3,5"], ";", ",", [1234567.5, 3.5]),
    ],
)
def test_thousands_need_the_decimal_mark(cells, separator, mark, expected, tokenizer, tmp_path):
    path = table(tmp_path, f"text{separator}score", cells, separator)
    with pytest.raises(InputError, match=r"line \d: .*--decimal_mark"):
        read(NumberReader, tokenizer, path)
    assert read(NumberReader, tokenizer, path, decimal_mark=mark) == expected


def test_three_decimals_need_no_flag_where_they_cannot_be_thousands(tokenizer, tmp_path):
    train = table(tmp_path, "text,score", ["0.000", "3.800", "5"])
    dev = table(tmp_path, "text,score", ["4.750", "5"], name="b.csv")
    assert read(NumberReader, tokenizer, train, dev) == [0, 3.8, 5, 4.75, 5]
    assert read(NumberReader, tokenizer, table(tmp_path, "text,score", [3.333, 4])) == [3.333, 4]
    records = [{"text": "a", "score": x} for x in (1.125, 2)]
    assert read(NumberReader, tokenizer, write_records(tmp_path / "a.jsonl", records)) == [1.125, 2]


@pytest.mark.parametrize(
    ("header", "cells"), [("text,score,", ["3,", "3,5"]), ("text,score,note", ["3,", "3,5,"])]
)
def test_an_unquoted_decimal_comma_is_refused(header, cells, tokenizer, tmp_path):
    with pytest.raises(InputError, match=r"line 3: . cells .* in double quotes"):
        read(NumberReader, tokenizer, table(tmp_path, header, cells))
    assert read(NumberReader, tokenizer, table(tmp_path, header, ["3,", '"3,5",'])) == [3, 3.5]


def with_labels(tmp_path, cells):
    return write_records(tmp_path / "a.jsonl", [{"text": "a", "labels": cell} for cell in cells])


@pytest.mark.parametrize("gap", [None, float("nan"), "NaN", "", "#N/A"])
@pytest.mark.parametrize("spell", [list, str, lambda x: dict(zip(NAMES, x, strict=True))])
def test_a_gap_among_vectors_costs_only_its_row(gap, spell, tokenizer, tmp_path):
    cells = [gap, *(spell([int(name in own) for name in NAMES]) for own in SETS)]
    assert read(LabelSetReader, tokenizer, with_labels(tmp_path, cells), label_names=NAMES) == SETS


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ([[0, 1, 0], [1, 1, 0]], [0, 1]),
        ([[0, 1, 0], [1, 1, 0]], "unsure"),
        ([{"a": 1, "b": 0}, {"a": 0, "b": 0}], "a"),
        (["a", "a,b"], "['a', 'b"),
        ([["a"], ["a", "b"]], "array(['a', 'b'], dtype=object)"),
        ([[0, 1, 0], [1, 1, 0]], [0.2, 0.8, 0]),
        ([["a"], ["a", "b"]], [{"name": "a"}]),
    ],
)
def test_a_row_in_another_layout_is_that_rows_error(usual, odd, tokenizer, tmp_path):
    path = with_labels(tmp_path, [*usual, odd])
    with pytest.raises(InputError, match=r"line 3: .* does not fit .* --ignore_labels"):
        read(LabelSetReader, tokenizer, path)
    assert len(read(LabelSetReader, tokenizer, path, ignore_labels=(str(odd),))) == 2


def test_numbered_labels_are_no_vectors(tokenizer, tmp_path):
    path = with_labels(tmp_path, [[0, 1], [0, 1], [1], [0]])
    assert read(LabelSetReader, tokenizer, path) == [["0", "1"], ["0", "1"], ["1"], ["0"]]


def test_an_ignored_label_leaves_its_row_out(tokenizer, tmp_path):
    path = with_labels(tmp_path, ["red", "TODO", "", "red,wet"])
    found = read(LabelSetReader, tokenizer, path, ignore_labels=("todo",))
    assert found == [["red"], [], ["red", "wet"]]


def test_a_row_that_ends_before_its_labels_is_no_row_without_any(tokenizer, tmp_path):
    path = table(tmp_path, "text,labels", ["red", "", "wet\nExported on Monday"])
    assert read(LabelSetReader, tokenizer, path) == [["red"], [], ["wet"]]


def test_spaces_that_may_separate_labels_need_the_flag(tokenizer, tmp_path):
    path = with_labels(tmp_path, ["cs.AI cs.LG", "cs.AI cs.CL", "cs.CV cs.AI"])
    with pytest.raises(InputError, match="--label_separator ' '"):
        read(LabelSetReader, tokenizer, path)
    assert read(LabelSetReader, tokenizer, path, label_separator=" ")[0] == ["cs.AI", "cs.LG"]


def test_a_note_under_no_name_is_no_part_of_a_text(tokenizer, tmp_path):
    path = table(tmp_path, "text,label,", ["1,", "2,", "1,check this"])
    assert read(LabelledReader, tokenizer, path) == [1, 2, 1]
    with pytest.raises(InputError, match="line 4: 3 cells under 2 named"):
        read(LabelledReader, tokenizer, table(tmp_path, "text,label,", ["1,", "2,", " so,1"]))


def test_a_column_of_splits_is_refused(tokenizer, tmp_path):
    with pytest.raises(InputError, match="several splits"):
        read(LabelledReader, tokenizer, table(tmp_path, "text,label,split", ["1,train", "2,test"]))
    assert read(LabelledReader, tokenizer, table(tmp_path, "text,label,split", ["1,train"])) == [1]


def test_two_delimiters_need_the_flag(tokenizer, tmp_path):
    path = with_labels(tmp_path, ["Arts, Culture|Food", "Food", "Arts, Culture"])
    with pytest.raises(InputError, match=r"--label_separator '\|'"):
        read(LabelSetReader, tokenizer, path)
    assert read(LabelSetReader, tokenizer, path, label_separator="|")[0] == [
        "Arts, Culture",
        "Food",
    ]


@pytest.mark.parametrize("names", [["price", "quality", "speed"], ["bill", "member ID", "class"]])
def test_a_labels_column_may_have_any_name(names, tokenizer, tmp_path):
    cells = [f"{i},{i % 2},{i // 2 % 2},{i // 4}" for i in range(8)]
    found = read(LabelSetReader, tokenizer, table(tmp_path, ",".join(["text,id", *names]), cells))
    assert found[7] == names and found[2] == [names[1]]


def test_two_likely_columns_of_labels_need_the_flag(tokenizer, tmp_path):
    path = table(tmp_path, "text,category,sentiment", ["1,3", "2,4"])
    with pytest.raises(InputError, match="--label_field 'category'"):
        read(LabelledReader, tokenizer, path)
    assert read(LabelledReader, tokenizer, path, label_field="category") == [1, 2]
