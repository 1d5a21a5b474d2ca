import json
import os
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from helpers import reviews, write_tsv

from lmsprint.errors import InputError
from lmsprint.tasks import base, cache
from lmsprint.tasks.cache import Stored
from lmsprint.tasks.classify import Classify, class_weights, framed
from lmsprint.tasks.metrics import class_metrics
from lmsprint.text import spool
from lmsprint.text.labelled import TaskFlags
from lmsprint.tokenizer import train_bpe


def task(tmp_path, tokenizer, train, valid=None, **flags):
    flags["train_data"] = (str(write_tsv(tmp_path / "train.tsv", train)),)
    flags["valid_data"] = (str(write_tsv(tmp_path / "dev.tsv", valid)),) if valid else ()
    return Classify(TaskFlags(**flags), tokenizer, None)


def test_metrics_equal_their_definitions():
    truth, said = np.random.default_rng(0).integers(3, size=(2, 200))
    said[:90] = truth[:90]
    confusion = np.zeros((4, 4), int)  # the fourth class never occurs
    np.add.at(confusion, (truth, said), 1)
    x, y = (np.eye(3)[v] - np.eye(3)[v].mean(axis=0) for v in (truth, said))
    f1 = [
        2 / (1 / np.mean(truth[said == c] == c) + 1 / np.mean(said[truth == c] == c))
        for c in range(3)
    ]
    correlation = (x * y).sum() / np.sqrt((x * x).sum() * (y * y).sum())
    counts = np.array([confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal()])
    assert class_metrics(counts) == pytest.approx(
        {"accuracy": np.mean(truth == said), "f1": np.mean(f1), "matthews": correlation}
    )
    assert class_metrics(np.array([[3, 1], [4, 0], [3, 0]]))["matthews"] == 0


def test_pairs_are_cut_as_tokenizers_cuts_them(tokenizer):
    reference = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    for length in (10, 11):
        reference.enable_truncation(length)
        for a in range(1, 10):
            for b in range(1, 10):
                texts = " fox" * a, " mill" * b
                tokens, cut = framed([tokenizer.encode(t) for t in texts], tokenizer, length)
                assert (tokens.tolist(), cut) == (reference.encode(*texts).ids, a + b + 3 > length)


def test_class_weights_in_each_spelling():
    for words in (["2", "1"], ["[2,", "1]"], ["2,1"], ["A=2"], ["balanced"]):
        weights = class_weights(words, ["a", "b"], [10, 20])
        assert weights[0] == 2 * weights[1]
    for words in (["1"], ["c=2"], ["1", "-1"], ["0", "0"], ["1", "nan"]):
        with pytest.raises(InputError, match="each of a, b"):
            class_weights(words, ["a", "b"], [10, 20])


def test_faults_of_a_validation_set_are_named_and_cost_accuracy(tmp_path, tokenizer, capsys):
    train = [("a fox", "wild"), ("a mill", "calm"), ("the fox", "wild"), ("the mill " * 20, "calm")]
    made = task(
        tmp_path,
        tokenizer,
        train,
        [("A fox", "WILD"), ("a mill", "calm"), ("river", "wet")],
        max_length=16,
    )
    err = capsys.readouterr().err
    assert (
        f"'wet' at {tmp_path}/dev.tsv, line 4" in err
        and f"without them ({tmp_path}/dev.tsv, line 2" in err
    )
    assert {k: v for k, v in made.counts.items() if v} == {
        "truncated": 1,
        "unseen_labels": 1,
        "also_in_training": 2,
    }
    scores = made.score({"dev": list(np.log([[0.2, 0.8], [0.6, 0.4], [0.9, 0.1]]))})["dev"]
    assert scores["confusion"] == [[1, 0, 0], [0, 1, 0], [1, 0, 0]] and scores["labels"][2] == "wet"
    assert (scores["accuracy"], scores["val_loss"]) == pytest.approx(
        (2 / 3, -np.log(0.8 * 0.6) / 2)
    )
    assert (scores["unseen"]["examples"], scores["unseen"]["accuracy"]) == (1, 0)


def test_a_folder_that_splits_one_data_set_in_two_ways_is_refused(tmp_path, tokenizer):
    rows = [(f"fox {i}", "ab"[i % 2]) for i in range(100)]
    for name, order in [("forward", rows), ("backward", rows[::-1])]:
        (tmp_path / name).mkdir()
        write_tsv(tmp_path / name / "train.tsv", order[:70])
        write_tsv(tmp_path / name / "dev.tsv", order[70:])
    with pytest.raises(InputError, match=r"30 of the 30 rows of .*dev\.tsv are in the training"):
        Classify(TaskFlags(train_data=(str(tmp_path),)), tokenizer, None)
    one = Classify(TaskFlags(train_data=(str(tmp_path / "forward"),)), tokenizer, None)
    assert (len(one.train), one.counts["also_in_training"]) == (70, 0)
    named = TaskFlags(train_data=(str(tmp_path),), valid_data=(str(tmp_path / "forward/dev.tsv"),))
    assert Classify(named, tokenizer, None).counts["also_in_training"] == 30


def test_held_out_rows_share_no_text_with_training(tmp_path, tokenizer):
    made = task(tmp_path, tokenizer, reviews(100) * 3)
    assert (
        30 <= len(made.valid["held_out"]) <= 39
        and len(made.train) + len(made.valid["held_out"]) == 300
    )
    assert made.counts["also_in_training"] == 0


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        (["a"] * 9, {}, "two labels or more"),
        (range(99), {}, "look like ids"),
        ([i % 20 / 4 for i in range(99)], {}, "--task regress"),
        ("abc" * 3, {"num_labels": 2}, "--num_labels is 2"),
        ("abc" * 3, {"label_names": ("a", "b")}, "line 4: the label 'c'"),
        ("01" * 3, {"valid": [("x", "yes")]}, "give --label_names"),
    ],
)
def test_labels_that_make_no_sense_are_refused(tmp_path, tokenizer, labels, flags, expected):
    with pytest.raises(InputError, match=expected):
        task(tmp_path, tokenizer, [(f"text {i}", label) for i, label in enumerate(labels)], **flags)


def test_a_large_set_on_disk_and_on_all_cores_equals_a_small_one(tmp_path, tokenizer, monkeypatch):
    flags = {"max_length": 12, "class_weights": ("balanced",)}
    small = task(tmp_path, tokenizer, reviews(300), **flags)
    for module, name in [(base, "MAX_LISTED"), (cache, "JOB"), (spool, "BLOCK")]:
        monkeypatch.setattr(module, name, 7)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    large = task(tmp_path, tokenizer, reviews(300), **flags)
    assert (type(small.train), type(large.train)) == (list, Stored)
    assert large.counts == small.counts and small.counts["truncated"] > 7
    assert base.digest(large.valid["held_out"]) == base.digest(small.valid["held_out"])
    np.testing.assert_equal(*(made.reader(64, 0).read(range(90)) for made in (large, small)))


def test_a_second_start_tokenizes_nothing_and_warns_alike(tmp_path, tokenizer, monkeypatch, capsys):
    first = task(tmp_path, tokenizer, [*reviews(40), ("a", "")], max_length=12)
    said = capsys.readouterr().err.splitlines()
    with monkeypatch.context() as patch:
        patch.setattr(tokenizer, "encode", None)
        second = Classify(first.flags, tokenizer, None)
    assert capsys.readouterr().err.splitlines()[:-1] == said[:-1] and "no label" in "".join(said)
    assert (second.head, second.counts) == (first.head, first.counts)
    assert base.digest(second.train) == base.digest(first.train)
    other = Classify(first.flags, tokenizer, replace(first.head, labels=first.head.labels[::-1]))
    assert [e.value for e in other.train] == [2 - e.value for e in first.train]
    assert not Classify(replace(first.flags, max_length=99), tokenizer, None).counts["truncated"]


def test_the_report_on_thousands_of_classes_is_small(tmp_path, tokenizer):
    rows = [(f"{i}", f"c{i % 1500:04}") for i in range(3000)]
    made = task(tmp_path, tokenizer, rows, rows[:4] + rows[3:4])
    scores = made.score({"dev": list(np.eye(1500)[[0, 1, 0, 9, 9]])})["dev"]
    assert scores["mistakes"] == [
        {"true": "c0003", "predicted": "c0009", "count": 2},
        {"true": "c0002", "predicted": "c0000", "count": 1},
    ]
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((2 / 5, (2 / 3 + 1) / 5))
    assert len(json.dumps(scores)) < 500 and "mistakes" in made.describe(scores)


def test_two_classes_also_get_the_second_ones_f1(tokenizer, tmp_path):
    path = str(write_tsv(tmp_path / "a.tsv", [("a", label) for label in "00111"]))
    task = Classify(TaskFlags(train_data=(path,), valid_data=(path,)), tokenizer, None)
    assert task.score({"a": list(np.eye(2)[[0, 1, 1, 1, 0]])})["a"]["binary_f1"] == 2 / 3


@pytest.mark.parametrize("rare", [2, 5, 30])
def test_each_class_is_held_out_in_proportion(tmp_path, tokenizer, rare):
    for seed in range(5):
        rows = [(f"{seed} row {i}", "fraud" if i < rare else "ok") for i in range(200)]
        made = task(tmp_path, tokenizer, rows)
        held = np.bincount([example.value for example in made.valid["held_out"]])
        assert abs(held - [rare / 10, (200 - rare) / 10]).max() < 1 and held[0] > 0


def test_a_class_with_no_validation_row_is_named_and_never_counted_right(tmp_path, tokenizer):
    made = task(tmp_path, tokenizer, zip("abc", "xyz", strict=True), [("d", "x"), ("e", "y")])
    scores = made.with_trivial(made.score({"dev": list(np.eye(3)[[0, 0]])}))["dev"]
    assert scores["f1"] == pytest.approx((2 / 3 + 0) / 2) and scores["unscored_labels"] == ["z"]
    assert "no row has the label(s) z" in made.report(scores, None)


def test_the_held_out_rows_depend_on_neither_the_tokenizer_nor_the_order(tmp_path, tokenizer):
    def held(tokenizer, rows):
        made = task(tmp_path, tokenizer, rows)
        return sorted(tokenizer.decode(example.tokens[1:-1]) for example in made.valid["held_out"])

    other, rows = train_bpe(["mill and fox"], 262), reviews(200)
    assert held(tokenizer, rows) == held(other, rows) == held(other, rows[::-1])


@pytest.mark.parametrize("slip", ["negative.", "negativ", '"negative"', "Positve"])
def test_a_slip_in_a_label_is_refused_with_its_line(tmp_path, tokenizer, slip):
    rows = [(f"row {i}", ["negative", "positive"][i % 2]) for i in range(40)]
    rows[7] = "row 7", slip
    with pytest.raises(InputError, match=r"line 9: the label .* looks like a slip"):
        task(tmp_path, tokenizer, rows, quoted=False)
    assert (
        len(task(tmp_path, tokenizer, rows, quoted=False, ignore_labels=(slip,)).head.labels) == 2
    )
    names = "negative", "positive", slip
    assert task(tmp_path, tokenizer, rows, quoted=False, label_names=names).head.labels == names


def test_names_that_differ_by_a_sign_or_a_digit_are_no_slips(tmp_path, tokenizer):
    names = ["C"] * 30 + ["C#", "C++", "topic_11", "atypical"] + ["topic_1", "typical"] * 30
    assert len(task(tmp_path, tokenizer, enumerate(names)).head.labels) == 7


def test_only_the_start_of_a_huge_cell_is_tokenized(tmp_path, tokenizer, monkeypatch):
    text, encode, seen = "the red fox " * 200_000, tokenizer.encode, []
    monkeypatch.setattr(tokenizer, "encode", lambda part: seen.append(len(part)) or encode(part))
    made = task(tmp_path, tokenizer, [(text, "a"), ("mill", "b")], [("fox", "a")], max_length=16)
    assert made.train[0].tokens[1:-1].tolist() == encode(text[:999])[:14].tolist()
    assert made.counts["truncated"] == 1 and sum(seen) < len(text) / 10
