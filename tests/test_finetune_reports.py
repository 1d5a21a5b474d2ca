"""What a tuning run trains on, and what it reports beside its score."""

import numpy as np
import pytest
from helpers import losses, predicted, refusal, result_of, reviews, run_main, write_tsv

import finetune

PARSES = [f"sentence{i}_{kind}parse" for kind in ("binary_", "") for i in (1, 2)]
MNLI = ["index", "promptID", "pairID", "genre", *PARSES, "sentence1", "sentence2"]
STS = ["index", "genre", "filename", "year", "old_index", "source1", "source2"]
# The columns that GLUE's download script leaves. Test files lack the labels, and CoLA's other
# files the header.
GLUE = {
    "CoLA": (["source", "LABEL", "mark", "sentence"], "01"),
    "SST-2": (["sentence", "label"], "01"),
    "MRPC": (["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"], "01"),
    "STS-B": ([*STS, "sentence1", "sentence2", "score"], ["0.000", "3.800", "5.000"]),
    "QQP": (["id", "qid1", "qid2", "question1", "question2", "is_duplicate"], "01"),
    "MNLI": ([*MNLI, "label1", "gold_label"], ["neutral", "entailment", "contradiction"]),
    "QNLI": (["index", "question", "sentence", "label"], ["entailment", "not_entailment"]),
    "RTE": (["index", "sentence1", "sentence2", "label"], ["entailment", "not_entailment"]),
    "WNLI": (["index", "sentence1", "sentence2", "label"], "01"),
}
LABELS = "LABEL", "label", "Quality", "score", "is_duplicate", "label1", "gold_label"


def write_glue(folder, name):
    columns, labels = GLUE[name]

    def cell(column, i):
        if column in LABELS:
            return labels[i % len(labels)]
        if column.rstrip("12") in ("sentence", "question") or "String" in column:
            return f'"The fox {i} hides' if i % 5 else f'the "old" mill {i}'  # quotes are text
        return {"mark": "*" * (i % 2), "genre": "ab"[i % 2], "source": "ab"[i % 2]}.get(column, i)

    for split, rows in [("train", range(24)), ("dev", range(24, 32)), ("test", range(32, 40))]:
        own = [column for column in columns if split != "test" or column not in LABELS]
        own = ["index", "sentence"] if (name, split) == ("CoLA", "test") else own
        lines = [own] * (name != "CoLA" or split == "test") + [
            [cell(c, i) for c in own] for i in rows
        ]
        for end in ["_matched", "_mismatched"] if name == "MNLI" and split != "train" else [""]:
            write_tsv(folder / f"{split}{end}.tsv", lines[1:], lines[0])
    (folder / "original").mkdir()
    (folder / "original/raw_train.tsv").write_bytes((folder / "train.tsv").read_bytes())


@pytest.mark.parametrize("name", GLUE)
def test_each_glue_folder_trains_on_its_training_rows_alone(name, finished_run, tmp_path):
    write_glue(tmp_path, name)
    words = ["--preset", "smoke", "--base_model", str(finished_run), "--train_data", str(tmp_path)]
    words += ["--task", "regress"] * (name == "STS-B")
    _, _, task, _ = finetune.load_start(finetune.configure(words))
    assert [len(task.train), *map(len, task.valid.values())] == [24, 8, 8][: 2 + (name == "MNLI")]
    assert len(task.head.labels) == (1 if name == "STS-B" else len(GLUE[name][1]))
    assert len(task.head.fields) == 2 - (name in ("CoLA", "SST-2")) and not task.tests


def tune(base, data, out, *more):
    flags = "--preset", "smoke", "--base_model", base, "--train_data", data, "--output_dir", out
    run_main(finetune, *flags, *more)
    return None if "--exit_steps" in more else result_of(out)


def test_the_report_has_the_start_the_trivial_the_unseen_and_the_test(
    finished_run, tmp_path, capsys
):
    train, out = list(dict.fromkeys(reviews(200))), tmp_path / "run"
    fresh = [(f"old {text}", label) for text, label in reviews(60, seed=1)]
    splits = {"train": train, "dev": fresh[:30] + train[:10], "test": fresh[30:]}
    for name, rows in splits.items():
        write_tsv(tmp_path / f"{name}.tsv", rows)
    words = finished_run, tmp_path / "train.tsv", out, "--num_steps", 6, "--lr", 0.01
    tune(*words, "--exit_steps", 2)
    result, shown = tune(*words), capsys.readouterr().err

    def accuracy(name, rows=slice(None)):
        said = predicted(capsys, "--model", out, "--input", tmp_path / f"{name}.tsv")
        pairs = list(zip(said, splits[name], strict=True))[rows]
        return pytest.approx(np.mean([own["label"] == label for own, (_, label) in pairs]))

    assert result["accuracy"] == accuracy("dev") and result["test"]["accuracy"] == accuracy("test")
    assert (result["unseen"]["accuracy"], result["unseen"]["examples"]) == (
        accuracy("dev", slice(30)),
        30,
    )
    labels = [label for _, label in train]
    commonest = max(sorted(set(labels)), key=labels.count)
    assert result["trivial"]["accuracy"] == np.mean([x == commonest for _, x in splits["dev"]])
    start = tune(*words[:2], tmp_path / "start", "--num_steps", 0, "--export", "false")
    assert result["before"] == {name: start[name] for name in result["before"]} == start["before"]
    assert result["resumed_from"] == 2 and not losses(out, "test/accuracy")
    assert all(f"\n{row} " in shown for row in ("trivial", "before", "now"))
    assert f"{result['test']['accuracy']:.4f}" in (out / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("task", "placeholder"),
    [("classify", -1), ("classify", ""), ("classify", 4), ("regress", -1.0)],
)
def test_a_test_split_without_answers_is_not_scored(
    task, placeholder, finished_run, tmp_path, capsys
):
    write_tsv(tmp_path / "train.tsv", [(text, len(label)) for text, label in reviews(40)])
    write_tsv(tmp_path / "test.tsv", [(text, placeholder) for text, _ in reviews(9, seed=1)])
    result = tune(
        finished_run,
        tmp_path,
        tmp_path / "run",
        "--task",
        task,
        "--num_steps",
        1,
        "--export",
        "false",
    )
    assert "test" not in result and "split test is not scored" in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "epochs"), [(40, 3), (400, 1)])
def test_the_cpu_preset_sees_all_of_the_data(rows, epochs, finished_run, tmp_path, monkeypatch):
    monkeypatch.setitem(finetune.PRESETS["cpu"], "num_steps", 4)
    data = write_tsv(tmp_path / "a.tsv", reviews(rows))
    result = tune(finished_run, data, tmp_path / "run", "--preset", "cpu", "--export", "false")
    assert result["epochs"] == epochs


def test_targets_that_float32_cannot_tell_apart_are_refused(finished_run, tmp_path, capsys):
    def data(offset):
        rows = [(text, offset + i % 60) for i, (text, _) in enumerate(reviews(60))]
        return write_tsv(tmp_path / "a.tsv", rows)

    words = "--task", "regress", "--num_steps", 1, "--export", "false"
    message = refusal(
        capsys, finetune, *words, "--base_model", finished_run, "--train_data", data(17e8)
    )
    offset = 17e8 - float(message.split("subtract ")[1].split()[0])
    result = tune(finished_run, data(offset), tmp_path / "run", *words)
    assert result["trivial"]["mse"] == pytest.approx(result["mse_of_the_mean"])


def test_a_tagger_of_characters_finds_its_entities_in_running_text(finished_run, tmp_path, capsys):
    rows = [
        (a, b, c) for a in ("你到", "她们在") for b in ("广州", "西安") for c in ("吃饭", "读书了")
    ]
    tags = [["O"] * len(a) + ["B-LOC", "I-LOC"] + ["O"] * len(c) for a, _, c in rows]
    lines = (
        "".join(map("{} {}\n".format, "".join(x), own)) for x, own in zip(rows, tags, strict=True)
    )
    (data := tmp_path / "a.conll").write_text("\n".join(lines))
    (tmp_path / "new.txt").write_text("\n".join(map("".join, rows)))
    more = "--task", "tag", "--valid_data", data, "--num_steps", 40, "--lr", 0.01
    result = tune(finished_run, data, tmp_path / "run", *more)
    said = predicted(capsys, "--model", tmp_path / "run", "--input", tmp_path / "new.txt")
    assert [[x["text"] for x in own["entities"]] for own in said] == [[b] for _, b, _ in rows]
    assert (result["f1"], result["trivial"]["f1"], result["unseen"]) == (1, 0, {"examples": 0})
