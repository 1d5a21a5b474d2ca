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


@pytest.mark.parametrize("cell", ["1,234", "5%", "inf", "high"])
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
