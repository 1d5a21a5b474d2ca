"""This covers questions.py too."""

import csv
import json
import random

import numpy as np
import pytest
from helpers import SHARED, needs_shared, write_records, write_squad, write_tsv

from lmsprint.errors import InputError
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.metrics import squad_scores
from lmsprint.tasks.qa import Cutter, QuestionAnswering, best_answer, labelled
from lmsprint.text.labelled import TaskFlags
from lmsprint.text.questions import Question, locate, questions_in
from lmsprint.text.tables import TableFlags


def read_questions(path, flags):
    return [question for _, question in questions_in(path, flags, None, set())]


def pointing(example, margin=9.0):
    logits = np.zeros((len(example.tokens), 2))
    logits[[example.place, example.place + example.value], [0, 1]] = margin
    return logits


@pytest.mark.parametrize("stride", [0, 7, 40])
def test_windows_cover_the_context_and_labels_map_back(tokenizer, stride):
    """Doubled spaces, characters of several tokens, and every word in turn as the answer."""
    words = random.Random(0).choices(["fox", "river", "naïve", "水", "[SEP]", "mill  mill"], k=60)
    context = " ".join(words)
    windows = Cutter(tokenizer, TaskHead("qa", 64, doc_stride=stride)).windows(
        Question("", "The fox? " * 9, context, [], "")
    )
    assert len(windows) > 2 and all(len(w.tokens) <= 64 for w in windows)
    joined = [t for i, w in enumerate(windows) for t in w.tokens[w.first + stride * (i > 0) : -1]]
    assert joined == tokenizer.encode(context).tolist()
    start = found = 0
    for word in words:
        for window, example in zip(
            windows, labelled(windows, (start, start + len(word))), strict=True
        ):
            if example.place:
                answer = best_answer(context, [window], [pointing(example)], 30)
                assert (answer.start, answer.end) == (start, start + len(word))
        found += any(example.place for example in labelled(windows, (start, start + len(word))))
        start += len(word) + 1
    assert found == len(words) or (stride == 0 and found > len(words) - len(windows))


def test_a_stride_that_would_not_advance_is_refused(tokenizer):
    with pytest.raises(InputError, match="--doc_stride 64"):
        Cutter(tokenizer, TaskHead("qa", 64, doc_stride=64))


def test_the_best_span_equals_a_search_of_all(tokenizer):
    context, rng = " fox" * 70, np.random.default_rng(0)
    windows = Cutter(tokenizer, TaskHead("qa", 32, doc_stride=8)).windows(
        Question("", "The", context, [], "")
    )
    for _ in range(20):
        logits = [rng.normal(size=(len(w.tokens), 2)) for w in windows]
        score, start, end = max(
            (x[w.first + i, 0] + x[w.first + j, 1], w.spans[i, 0] + 1, w.spans[j, 1])
            for w, x in zip(windows, logits, strict=True)
            for i in range(len(w.spans))
            for j in range(i, min(i + 4, len(w.spans)))
        )
        answer = best_answer(context, windows, logits, 4)
        assert (answer.start, answer.end) == (start, end)
        assert answer.margin == pytest.approx(min(x[0].sum() for x in logits) - score)


# transformers 5 no longer has its SQuAD metrics. The expected values below are what
# `transformers.data.metrics.squad_metrics` of version 4.57.1 gives for the same answers.
@pytest.mark.parametrize(
    ("said", "truth", "expected"),
    [
        ("", "The", (1, 1)),
        ("", "US", (0, 0)),
        ("the U.S.", "US", (1, 1)),
        ("an  Apple, a day", "day day apple", (0, 0.8)),
        ("«the»", "« »", (1, 1)),
        ("A-a", "a", (0, 0)),
        ("théâtre the", "Théâtre", (1, 1)),
        ("day apple", "apple day", (0, 1)),
    ],
)
def test_scores_of_odd_answers_equal_transformers(said, truth, expected):
    assert squad_scores(said, [truth]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (False, (87.5, 92.582126, 86.25, 91.332126)),
        pytest.param(True, (73.650282, 78.688613, 53.263497, 58.360432), marks=needs_shared),
    ],
)
def test_the_scorer_and_its_threshold_agree_with_transformers(tmp_path, tokenizer, real, expected):
    path = SHARED / "squad/dev.json" if real else write_squad(tmp_path / "dev.json", 80)
    flags = TaskFlags(train_data=(str(path),), valid_data=(str(path),), max_length=1024)
    task, rng = QuestionAnswering(flags, tokenizer, None), np.random.default_rng(0)
    assert task.counts["moved_answers"] == task.counts["lost_answers"] == 0
    logits = [pointing(e, 3) + rng.normal(size=(len(e.tokens), 2)) for e in task.valid["dev"]]
    scores = task.score({"dev": logits})["dev"]
    names = "exact", "f1", "exact_at_zero", "f1_at_zero"  # f1 is also its `best_f1`
    assert tuple(100 * scores[name] for name in names) == pytest.approx(expected)
    assert not real or scores["never_answering"] == pytest.approx(705 / 1241)


def test_flat_layouts_equal_the_nested_one(tmp_path):
    nested = read_questions(write_squad(tmp_path / "squad.json", 9), TableFlags())
    records = [
        {"id": q.id, "context": q.context, "question": q.text,
         "answers": {"text": [a[0] for a in q.answers], "answer_start": [a[1] for a in q.answers]}}
        for q in nested
    ]  # fmt: skip
    (tmp_path / "flat.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = [(q.id, q.text, q.context, *(q.answers or [("", "")])[0]) for q in nested]
    write_tsv(tmp_path / "flat.tsv", rows, ("ID", "Question", "Context", "Answer", "Answer start"))
    write_tsv(tmp_path / "cells.tsv", [record.values() for record in records], records[0])
    for name in ("flat.jsonl", "flat.tsv", "cells.tsv"):
        assert [q[:4] for q in read_questions(tmp_path / name, TableFlags())] == [
            q[:4] for q in nested
        ]
    assert {len(q.answers) for q in nested} == {0, 1}


def test_a_wrong_start_finds_the_nearest_whole_word():
    context = "one stone, one  more, one"
    assert [locate(context, "one", start) for start in (6, 7, 99, None)] == [
        (6, 9),
        (11, 14),
        (22, 25),
        (0, 3),
    ]
    assert locate(context, "One more", None) == (11, 20) and locate(context, "two", 0) is None


def test_a_crop_holds_the_answer_or_else_the_words_of_the_question(tokenizer):
    context = (
        "The old mill watches. " * 20 + "The red fox hides the deep river." + " The old mill." * 20
    )
    cutter = Cutter(tokenizer, TaskHead("qa", 384))
    question = Question("", " red fox hides", context, [], "")
    for span, word in [(None, "red fox hides"), ((8, 12), "mill")]:
        window = cutter.crop(question, span, 12)
        assert len(window.spans) == 12 and word in context[window.spans[0, 0] : window.spans[-1, 1]]
    (example,) = labelled([window], span)
    assert tokenizer.decode(example.tokens[example.place :][: example.value + 1]) == " mill"


ANSWERS = [('old "red" mill', 4), ("it's (a) mill", 31)]
TEXTS, STARTS = (np.array(column) for column in zip(*ANSWERS, strict=True))
OBJECTS = [{"text": text, "answer_start": start} for text, start in ANSWERS]


@pytest.mark.parametrize(
    "cells",
    [
        {"answers": TEXTS, "answer_start": STARTS},
        {"answers.text": TEXTS.tolist(), "answers.answer_start": STARTS.tolist()},
        {"answers": {"text": TEXTS.astype(object), "answer_start": STARTS.astype(np.int32)}},
        {"answers": {"text": list(TEXTS), "answer_start": list(STARTS)}},
        {"answers": np.array(OBJECTS)},
        {"answers": json.dumps([own | {"sure": True} for own in OBJECTS])},
    ],
)
def test_printed_arrays_give_each_answer_at_its_offset(tmp_path, cells):
    context = ' \r\n old "red" mill,\r\n and so:  it\'s (a) mill'
    with (path := tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["question", "context", *cells], ["?", context, *cells.values()]]
        )
    (question,) = read_questions(path, TableFlags())
    assert question.answers == ANSWERS
    assert all(question.context.startswith(*answer) for answer in ANSWERS)


@pytest.mark.parametrize("layout", ["array", "wrapped", "lines", "one"])
def test_paragraphs_without_articles_are_read(tmp_path, layout, capsys):
    whole = write_squad(tmp_path / "squad.json", 1 if layout == "one" else 4)
    paragraphs = json.loads(whole.read_text())["data"][0]["paragraphs"]
    values = {"array": [paragraphs], "wrapped": [{"data": paragraphs}], "one": paragraphs}
    path = write_records(tmp_path / "t.json", values.get(layout, [{"header": {}}, *paragraphs]))
    found, expected = ([q[:4] for q in read_questions(p, TableFlags())] for p in (path, whole))
    assert found == expected and capsys.readouterr().err.count("not using 'title';") == 1
    assert read_questions(whole, TableFlags(text_field="title"))[0].text == "t"


def test_answers_that_are_too_long_to_give_are_counted(tmp_path, tokenizer, capsys):
    rows = [("Who?", "The" + " fox" * 9, " ".join(["fox"] * size)) for size in (3, 4, 5, 9)]
    path = str(write_tsv(tmp_path / "t.tsv", rows, ("question", "context", "answer")))
    flags = TaskFlags(valid_data=(path,), max_answer_length=4)
    assert QuestionAnswering(flags, tokenizer, None).counts["long_answers"] == 2
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "--max_answer_length" in warning and "line 4" in warning


def test_a_row_of_totals_is_no_unanswerable_question(tmp_path, tokenizer):
    rows = [(1, "Who?", "The fox", "fox"), ("Total", "", "", "")]
    path = (str(write_tsv(tmp_path / "t.tsv", rows, ("id", "question", "context", "answer"))),)
    task = QuestionAnswering(TaskFlags(train_data=path, valid_data=path), tokenizer, None)
    assert (len(task.train), task.counts["empty"], task.head.no_answer_threshold) == (1, 2, None)
