"""regress, multilabel and tag, from files to predictions."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    ROUNDING,
    VERBS,
    launch,
    losses,
    predicted,
    refusal,
    result_of,
    reviews,
    run_main,
    write_squad,
    write_tsv,
)
from released import save_encoder
from safetensors.torch import load_file
from torch.testing import assert_close

import finetune
import predict

PRICES = {"mill": 2e5, "fox": 3e5, "river": 7e5}
KINDS = {"regress": "tsv", "multilabel": "csv", "tag": "conll"}


def made_up(count):
    """Words, and the nouns among them."""
    rng = random.Random(count)
    for _ in range(count):
        nouns = sorted(rng.sample(list(PRICES), rng.randint(1, 2)))
        yield ["The", *rng.sample([*nouns, *rng.choices(VERBS, k=4)], len(nouns) + 4)], nouns


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, count in [("train", 300), ("dev", 30)]:
        rows = list(made_up(count))
        pairs = [("The", " ".join(words), sum(map(PRICES.get, nouns))) for words, nouns in rows]
        write_tsv(folder / f"{name}.tsv", pairs, ("sentence1", "sentence2", "score"))
        sets = [(" ".join(words), "|".join(nouns)) for words, nouns in rows]
        write_tsv(folder / f"{name}.csv", sets, ("text", "labels"))
        lines = ([f"{w}\t{f'B-{w}' if w in nouns else 'O'}\n" for w in own] for own, nouns in rows)
        ends = ("\n" * (name == "dev" or i % 30 < 6) for i in range(count))  # some pass a row
        (folder / f"{name}.conll").write_text("".join("".join(x) + next(ends) for x in lines))
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tokenizer, finished_run, modernbert):
    folder = tmp_path_factory.mktemp("bases")
    for family, head in [("bert", "ForPreTraining"), ("roberta", "ForMaskedLM")]:
        save_encoder(folder / family, family, tokenizer, head, num_hidden_layers=2)
    own = {"ours": finished_run, "modernbert": modernbert}
    return own | {name: folder / name for name in ("bert", "roberta")}


def words(task, base, files, out):
    train, dev = (files / f"{name}.{KINDS[task]}" for name in ("train", "dev"))
    data = "--train_data", train, "--valid_data", dev, "--output_dir", out
    return ["--preset", "smoke", "--task", task, "--base_model", base, *data]


def tuned(task, base, files, out, capsys):
    """Its result, its predictions, and its pipeline. Evaluating it again gives the same result."""
    run_main(finetune, *words(task, base, files, out / "a"), "--num_steps", 50, "--lr", 0.005)
    run_main(finetune, *words(task, out / "a", files, out / "b"), "--num_steps", 0)
    result = result_of(out / "a")
    assert result_of(out / "b")["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    ours = predicted(capsys, "--model", out / "a", "--input", files / f"dev.{KINDS[task]}")
    kind = "token-classification" if task == "tag" else "text-classification"
    return result, ours, transformers.pipeline(kind, str(out / "a/model"), trust_remote_code=True)


@pytest.mark.parametrize("base", ["ours", "bert"])
@pytest.mark.slow
def test_regression_predicts_on_the_datas_scale(base, bases, files, tmp_path, capsys):
    from scipy import stats

    result, ours, theirs = tuned("regress", bases[base], files, tmp_path, capsys)
    said = np.array([row["score"] for row in ours])
    truth = np.array([sum(map(PRICES.get, nouns)) for _, nouns in made_up(30)])
    assert 0.9 < result["pearson"] == pytest.approx(stats.pearsonr(said, truth)[0], abs=1e-4)
    assert result["spearman"] == pytest.approx(stats.spearmanr(said, truth)[0], abs=0.01)
    assert truth.var() / 4 > result["mse"] == pytest.approx(np.mean((said - truth) ** 2), rel=1e-3)
    pairs = [{"text": row["input"], "text_pair": row["pair"]} for row in ours]
    assert [row["score"] for row in theirs(pairs, batch_size=8)] == pytest.approx(said, rel=1e-4)

    write_tsv(tmp_path / "train.tsv", [("a b", "c", i / 9) for i in range(9)], "abc")
    small = "--train_data", tmp_path / "train.tsv", "--valid_data", tmp_path / "train.tsv"
    fields = "--text_field", "a", "--pair_field", "b", "--label_field", "c", "--num_steps", 1
    run_main(finetune, *words("regress", tmp_path / "a", files, tmp_path / "c"), *small, *fields)
    assert "another scale" in capsys.readouterr().err and result_of(tmp_path / "c")["mse"] < 0.2


@pytest.mark.parametrize("base", ["ours", "roberta"])
@pytest.mark.slow
def test_several_labels_get_a_threshold_that_is_saved(base, bases, files, tmp_path, capsys):
    from sklearn.metrics import f1_score

    result, ours, theirs = tuned("multilabel", bases[base], files, tmp_path, capsys)
    truth = [[name in nouns for name in PRICES] for _, nouns in made_up(30)]
    said = [[name in row["labels"] for name in PRICES] for row in ours]
    assert 0.9 < result["f1"] == pytest.approx(f1_score(truth, said, average="macro"))
    assert result["micro_f1"] == pytest.approx(f1_score(truth, said, average="micro"))
    config = json.loads((tmp_path / "a/model/config.json").read_text())
    assert config["lmsprint_task"]["threshold"] == result["threshold"]
    for own, other in zip(ours, theirs([row["input"] for row in ours], top_k=None), strict=True):
        assert own["scores"] == pytest.approx({x["label"]: x["score"] for x in other}, abs=1e-4)
    flags = "--model", tmp_path / "a", "--text", "The fox", "--threshold"
    assert len(predicted(capsys, *flags, 1e-9)[0]["labels"]) == 3
    assert "between 0 and 1" in refusal(capsys, predict, *flags, 2)


def test_the_threshold_is_the_one_with_the_best_f1(tokenizer, tmp_path):
    train = write_tsv(tmp_path / "a.tsv", [("a", "x"), ("b", "y")])
    dev = write_tsv(tmp_path / "b.tsv", [("a", "x"), ("b", "x,y"), ("c", "y,z")])
    flags = finetune.TaskFlags(train_data=(str(train),), valid_data=(str(dev),))
    odds = torch.tensor([[0.3, 0.1], [0.205, 0.4], [0.15, 0.9]])
    scores = finetune.Multilabel(flags, tokenizer, None).score({"b": list(odds.logit().numpy())})[
        "b"
    ]
    assert (scores["threshold"], scores["f1_by_label"]) == (0.2, [1, 1, 0])  # z is always missed
    assert (scores["f1_at_half"], scores["micro_f1"]) == pytest.approx((2 / 9, 8 / 9))


@pytest.mark.parametrize("base", ["ours", "roberta"])
@pytest.mark.slow
def test_entities_have_their_offsets_also_in_a_long_text(base, bases, files, tmp_path, capsys):
    result, ours, theirs = tuned("tag", bases[base], files, tmp_path, capsys)
    assert result["f1"] == 1
    texts = [" ".join(own) for own, _ in made_up(30)]
    for own, other in zip(ours, theirs(texts, aggregation_strategy="simple"), strict=True):
        spans = [(x["label"], x["start"], x["end"]) for x in own["entities"]]
        assert spans and spans == [(x["entity_group"], x["start"], x["end"]) for x in other]
    text = " ".join(texts)
    (long,) = predicted(capsys, "--model", tmp_path / "a", "--text", text)
    found = [(x["label"], x["text"], text[x["start"] : x["end"]]) for x in long["entities"]]
    assert found == [(word,) * 3 for word in text.split() if word in PRICES]
    (tmp_path / "in.txt").write_text("The fox\n\n \n")
    lines = predicted(capsys, "--model", tmp_path / "a", "--input", tmp_path / "in.txt")
    assert [len(row["entities"]) for row in lines] == [1, 0, 0]


@pytest.mark.parametrize("task", KINDS)
def test_the_packed_loss_is_that_of_transformers_class(task, bases, files, tmp_path):
    """One step holds all of the validation file."""
    flags = *words(task, bases["bert"], files, tmp_path / "a"), "--batch_size", 1024, "--epochs", 1
    flags += "--train_data", files / f"dev.{KINDS[task]}", "--lr", 1e-12
    run_main(finetune, *flags)
    head = "Token" if task == "tag" else "Sequence"
    model = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(
        tmp_path / "a/model"
    )
    _, _, own, _ = finetune.load_start(finetune.configure(list(map(str, flags))))
    each = []
    for tokens, value, *_ in own.train:
        ids = torch.tensor(tokens)[None].long()
        logits = model(ids, token_type_ids=(ids == 2).cumsum(1).sub((ids == 2).long())).logits[0]
        if task == "tag":
            each += F.cross_entropy(logits[1:-1], torch.tensor(value).long(), reduction="none")
        elif task == "regress":
            each.append(
                (logits[0] - own.numbers[value]) ** 2
                / np.var([own.numbers[x.value] for x in own.train])
            )
        else:
            marks = torch.tensor([x in own.targets[value][0] for x in own.head.labels]).float()
            each.append(F.binary_cross_entropy_with_logits(logits, marks))
    assert losses(tmp_path / "a") == [(1, pytest.approx(torch.stack(each).mean().item(), abs=1e-4))]
    if task != "tag":
        pooler = load_file(bases["bert"] / "model.safetensors")["bert.pooler.dense.weight"]
        assert_close(model.bert.pooler.dense.weight.data, pooler)


@pytest.mark.slow
def test_three_ranks_and_a_resume_equal_one_straight_run(bases, files, tmp_path):
    """They leave no export, whose check would cost a new process the import of transformers."""

    def flags(task, name):
        own = words(task, bases["modernbert"], files, tmp_path / task / name)
        own += "--batch_size", 256, "--num_steps", 4, "--valid_loss_every", 2, "--export", "false"
        return list(map(str, own))

    for task in KINDS:
        run_main(finetune, *flags(task, "alone"))
        run_main(finetune, *flags(task, "ranks"), "--exit_steps", 2)
    launch("tests/several_runs.py", json.dumps([flags(task, "ranks") for task in KINDS]), ranks=3)
    for alone, ranks in ((tmp_path / task / "alone", tmp_path / task / "ranks") for task in KINDS):
        assert result_of(ranks)["resumed_from"] == 2
        for name in ("train_loss", "val_loss"):
            assert_close(losses(ranks, name), losses(alone, name), atol=ROUNDING, rtol=0)
        assert result_of(ranks)["best_step"] == result_of(alone)["best_step"]


def test_answers_lie_past_robertas_two_separators(bases, tmp_path, capsys):
    data = "--train_data", write_squad(tmp_path / "a.json", 200, impossible=False), "--task", "qa"
    run_main(
        finetune, *data, "--base_model", bases["roberta"], "--preset", "smoke", "--lr", 0.005,
        "--num_steps", 40, "--output_dir", tmp_path / "a",
    )  # fmt: skip
    context = "The red fox hides deep river watches."
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "a/model")
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path / "a/model")
    inputs = encode("The fox?", context, return_tensors="pt")
    start, end = (int(logits.argmax()) for logits in model(**inputs)[:2])
    assert encode.decode(inputs.input_ids[0, start : end + 1]) == " deep river"
    (ours,) = predicted(capsys, "--model", tmp_path / "a", "--text", "The fox?", "--pair", context)
    assert ours["answer"] == "deep river"


def test_a_row_may_be_longer_than_the_learned_positions(bases, files, tmp_path):
    """Even its unused tail is."""
    write_tsv(tmp_path / "a.tsv", [("a", 1), ("b", 2)])
    flags = *words("regress", bases["bert"], files, tmp_path / "a"), "--row_length", 128
    data = "--train_data", tmp_path / "a.tsv", "--valid_data", tmp_path / "a.tsv"
    run_main(finetune, *flags, *data, "--lr", 0.005)
    assert result_of(tmp_path / "a")["mse"] < 0.1


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--pooling", "mean"], "give --pooling cls"),
        (["--max_length", 41], "reads 40 tokens"),
        (["--threshold", 0.5], "is for --task multilabel"),
        (["--metric", "f1"], "no --metric f1"),
    ],
)
def test_what_does_not_fit_is_refused(flags, expected, bases, files, tmp_path, capsys):
    given = words("regress", bases["bert"], files, tmp_path / "a")
    assert expected in refusal(capsys, finetune, *given, *flags)


@pytest.mark.parametrize("cell", ["|".join, str], ids=["joined", "as a list"])
def test_classify_points_to_the_task_that_reads_it(cell, finished_run, tmp_path_factory, capsys):
    topics = [
        ["billing"],
        ["delivery", "refund"],
        ["refund"],
        ["billing", "delivery"],
        ["delivery"],
    ]
    rows = [(text, cell(topics[i % 5])) for i, (text, _) in enumerate(reviews(40))]
    table, tmp_path = (tmp_path_factory.mktemp(name) for name in ("table", "run"))
    flags = "--base_model", finished_run, "--train_data", write_tsv(table / "topics.tsv", rows)
    flags += "--preset", "smoke", "--num_steps", 1, "--export", "false", "--output_dir", tmp_path
    assert "--task multilabel" in refusal(capsys, finetune, *flags)
    run_main(finetune, *flags, "--task", "multilabel")
    assert result_of(tmp_path)["labels"] == ["billing", "delivery", "refund"]
