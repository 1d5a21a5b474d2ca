import json
import math
import shutil
import statistics

import pytest
import torch
import transformers
from helpers import (
    CPU,
    documents,
    refusal,
    result_of,
    reviews,
    run_main,
    write_jsonl,
    write_records,
    write_tsv,
)
from safetensors.torch import load_file

import bench
import finetune
import train_mlm
from lmsprint.bench.gpu import synthetic_corpus
from lmsprint.bench.score import load_masked_lm, pseudo_log_likelihoods

FIELDS = "UID", "sentence_good", "sentence_bad"


def scored(tmp_path, *words):
    assert run_main(bench, "score", *words, "--json", tmp_path / "out.json") == 0
    return json.loads((tmp_path / "out.json").read_text())


def plain_likelihood(model, tokenizer, text):
    ids, total = torch.from_numpy(tokenizer.frame(tokenizer.encode(text))).long(), 0.0
    for place in range(1, len(ids) - 1):
        masked = ids.index_fill(0, torch.tensor(place), tokenizer.mask)
        total += model(masked[None]).logits[0, place].log_softmax(0)[ids[place]].item()
    return total


def test_a_run_scores_what_it_reported(tmp_path):
    (tmp_path / "text").mkdir()
    synthetic_corpus(tmp_path / "text", 900).tokenizer.save(tmp_path / "text")
    flags = "--preset", "smoke", "--train_data", tmp_path / "text", "--num_steps", 2
    flags += "--valid_data", tmp_path / "text", "--valid_tokens", 20_000
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "run")
    own, figures = result_of(tmp_path / "run"), scored(tmp_path, tmp_path / "run")
    for name in ("val_loss", "far_context"):
        assert figures[name] == pytest.approx(own[name], abs=1e-5) and own[name]
    zipf = [math.log((i + 1) / i, 900) for i in range(1, 900)]  # each token's share of that text
    entropy = -sum(share * math.log(share) for share in zipf)
    assert figures["no_context_loss"] == pytest.approx(entropy, abs=0.1)


def test_any_model_of_transformers_is_scored_as_we_would_run_it(tmp_path, modernbert, smoke):
    flags = "--valid_data", smoke[3], "--valid_length", 64, "--valid_tokens", 4096, "--valid_tails"
    words = "--base_model", modernbert, "--num_steps", 0, "--output_dir", tmp_path / "run"
    run_main(train_mlm, *smoke[:4], *flags, *words, "--export", "false")
    expected = result_of(tmp_path / "run")["val_loss"]
    assert scored(tmp_path, modernbert, *flags)["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_blimp_is_a_plain_loop_of_masks_from_a_folder_or_a_table(
    tmp_path, modernbert, shard_folder
):
    logits, tokenizer = load_masked_lm(str(modernbert), CPU.device)
    model = transformers.AutoModelForMaskedLM.from_pretrained(modernbert)
    texts = [text for text in documents(60) if len(text) < 90][:12]
    sums = [plain_likelihood(model, tokenizer, text) for text in texts]
    assert pseudo_log_likelihoods(logits, tokenizer, texts, CPU.device) == pytest.approx(sums, 1e-4)

    names = 2 * ["distractor_agreement_x"] + 4 * ["islands"]
    rows = list(zip(names, texts[::2], texts[1::2], strict=True))
    (tmp_path / "blimp").mkdir()
    for name in set(names):
        records = [dict(zip(FIELDS, row, strict=True)) for row in rows if row[0] == name]
        write_records(tmp_path / f"blimp/{name}.jsonl", records)
    wins = [good > bad for good, bad in zip(sums[::2], sums[1::2], strict=True)]
    distractors, others = statistics.fmean(wins[:2]), statistics.fmean(wins[2:5])
    flags = "--valid_data", shard_folder, "--valid_tokens", 500, "--blimp_pairs", 3
    for path in (tmp_path / "blimp", write_tsv(tmp_path / "all.tsv", rows, FIELDS)):
        figures = scored(tmp_path, modernbert, *flags, "--blimp", path)
        assert figures["blimp"] == pytest.approx((distractors + others) / 2)
        assert figures["blimp_distractors"] == distractors


@pytest.fixture
def in_this_process(monkeypatch):
    def launch(jobs, environments):
        for job in jobs:
            job.status = run_main(finetune, *job.command[2:], "--output_dir", job.folder)
            yield job

    monkeypatch.setattr("lmsprint.bench.score.launch", launch)


NLI = [
    "index",
    "promptID",
    "pairID",
    "genre",
    "sentence1_binary_parse",
    "sentence2_binary_parse",
    "sentence1_parse",
    "sentence2_parse",
    "sentence1",
    "sentence2",
    "label1",
    "gold_label",
]
ENTAILS = "entailment", "not_entailment"
GLUE = {  # as its download script leaves it: the header, a row from (i, text, 0 or 1), the metrics
    "CoLA": (None, lambda i, a, y: ("gj04", y, "" if y else "*", a), ["matthews"]),
    "MNLI": (
        NLI,
        lambda i, a, y: (
            i,
            i,
            f"{i}e",
            "fiction",
            *4 * ["( a )"],
            a,
            "The fox.",
            *2 * [ENTAILS[y]],
        ),
        ["accuracy"],
    ),
    "MRPC": (
        ["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"],
        lambda i, a, y: (y, i, i, a, "The fox."),
        ["accuracy", "binary_f1"],
    ),
    "QNLI": (
        ["index", "question", "sentence", "label"],
        lambda i, a, y: (i, "The fox?", a, ENTAILS[y]),
        ["accuracy"],
    ),
    "QQP": (
        ["id", "qid1", "qid2", "question1", "question2", "is_duplicate"],
        lambda i, a, y: (i, i, i, a, "The fox?", y),
        ["accuracy", "binary_f1"],
    ),
    "RTE": (
        ["index", "sentence1", "sentence2", "label"],
        lambda i, a, y: (i, a, "The fox.", ENTAILS[y]),
        ["accuracy"],
    ),
    "SST-2": (["sentence", "label"], lambda i, a, y: (a, y), ["accuracy"]),
    "STS-B": (
        [
            "index",
            "genre",
            "filename",
            "year",
            "old_index",
            "source1",
            "source2",
            "sentence1",
            "sentence2",
            "score",
        ],
        lambda i, a, y: (i, "news", "MSRvid", 2012, i, "none", "none", a, "The fox.", len(a) / 13),
        ["pearson", "spearman"],
    ),
    "WNLI": (
        ["index", "sentence1", "sentence2", "label"],
        lambda i, a, y: (i, a, "The fox.", y),
        ["accuracy"],
    ),
}


def write_glue(home):
    """Test files have no labels, and most folders hold a copy of the data in `original`."""
    for name, (header, row, _) in GLUE.items():
        (home / name / "original").mkdir(parents=True)
        (home / name / "original/train.txt").write_text("another layout\n")
        kinds = ["_matched", "_mismatched"] if name == "MNLI" else [""]
        for seed, split in enumerate(["train", *(f"dev{kind}" for kind in kinds)]):
            examples = enumerate(reviews(8 if seed else 24, seed))
            rows = [row(i, f'"{text}', i % 2) for i, (text, _) in examples]
            header_, *rest = [header, *rows] if header else rows
            write_tsv(home / name / f"{split}.tsv", rest, header_)
        for kind in kinds:
            write_tsv(home / name / f"test{kind}.tsv", [(0, "The fox.")], ("index", "sentence"))
    (home / "diagnostic").mkdir()


@pytest.mark.slow
def test_all_of_glue_gets_each_tasks_own_metric(tmp_path, finished_run, in_this_process):
    write_glue(tmp_path / "glue")
    words = "--tasks", tmp_path / "glue", "--seeds", 2, "--output_dir", tmp_path / "tuned"
    words += "--json", tmp_path / "out.json", "--", "--preset", "smoke", "--num_steps", 2
    run_main(bench, "score", finished_run, *words)
    figures = json.loads((tmp_path / "out.json").read_text())
    for row, (name, (*_, metrics)) in zip(figures["rows"][1:], GLUE.items(), strict=True):
        runs = [result_of(tmp_path / f"tuned/{name}/seed_{seed}") for seed in (0, 1)]
        scores = [statistics.fmean(run[metric] for metric in metrics) for run in runs]
        assert (row["metric"], runs[0]["examples"]) == (" and ".join(metrics), 8)
        assert figures[name] == pytest.approx(statistics.fmean(scores))
        assert row["its deviation"] == pytest.approx(statistics.stdev(scores))
    assert figures["mean_of_tasks"] == pytest.approx(statistics.fmean(map(figures.get, GLUE)))


def test_tags_are_scored_by_their_entities(tmp_path, finished_run, in_this_process):
    (tmp_path / "names").mkdir()
    for split, first in [("train", 0), ("dev", 50)]:
        lines = (f"red B-PER\nfox I-PER\nhides O\n{first + i} O\n\n" for i in range(20))
        (tmp_path / f"names/{split}.conll").write_text("".join(lines))
    words = "--tasks", tmp_path / "names", "--seeds", 1, "--output_dir", tmp_path / "tuned"
    words += "--json", tmp_path / "out.json", "--", "--preset", "smoke", "--num_steps", 1
    run_main(bench, "score", finished_run, *words)
    result = result_of(tmp_path / "tuned/names/seed_0")
    assert json.loads((tmp_path / "out.json").read_text())["names"] == result["f1"]
    assert result["f1"] != result["accuracy"]


def test_a_run_whose_data_lost_a_file_is_refused(tmp_path, shard_folder, capsys):
    (tmp_path / "text").mkdir()
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"text/{name}.jsonl", documents(60, seed))
    flags = "--preset", "smoke", "--train_data", tmp_path / "text", "--tokenizer", shard_folder
    run_main(train_mlm, *flags, "--num_steps", 1, "--output_dir", tmp_path / "run")
    assert scored(tmp_path, tmp_path / "run")["val_loss"] > 0
    (tmp_path / "text/b.jsonl").unlink()
    assert "--valid_data" in refusal(capsys, bench, "score", tmp_path / "run")
    unseen = write_jsonl(tmp_path / "unseen.jsonl", documents(20, 9))
    assert scored(tmp_path, tmp_path / "run", "--valid_data", unseen)["val_loss"] > 0


def test_a_pickle_is_never_opened(tmp_path, modernbert, shard_folder, capsys):
    folder = shutil.copytree(modernbert, tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    for more in ([], ["--tasks", tmp_path]):
        words = "score", folder, "--valid_data", shard_folder, *more
        assert "pickles are never opened" in refusal(capsys, bench, *words)


def test_bad_input_is_refused_before_any_scoring(tmp_path, finished_run, llama, capsys):
    table = write_tsv(tmp_path / "a.tsv", reviews(3))
    for words, message in [
        ([], "usage"),
        ([finished_run, "--blimp", table], "needs the fields UID"),
        ([finished_run, "--tasks", table], "takes folders"),
        ([finished_run, "--", "--num_steps", 3], "only with --tasks"),
        ([llama], "cannot load"),
    ]:
        assert message in refusal(capsys, bench, "score", *words)
