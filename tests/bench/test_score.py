import json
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
    write_records,
    write_tsv,
)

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


def test_a_glue_folder_gets_each_tasks_own_metric(tmp_path, finished_run, monkeypatch):
    def in_this_process(jobs, environments):
        for job in jobs:
            job.status = run_main(finetune, *job.command[2:], "--output_dir", job.folder)
            job.log.touch()
            yield job

    monkeypatch.setattr("lmsprint.bench.score.launch", in_this_process)
    for seed, split in enumerate(["train", "dev"]):
        rows = [(text, int(label == "wet")) for text, label in reviews(40, seed)]
        for name in ("CoLA", "MRPC", "STS-B"):
            (tmp_path / "glue" / name).mkdir(parents=True, exist_ok=True)
        cola = "".join(f"gj04\t{label}\t{'' if label else '*'}\t{text}\n" for text, label in rows)
        (tmp_path / f"glue/CoLA/{split}.tsv").write_text(cola)
        mrpc = [(label, i, i, text, "The fox.") for i, (text, label) in enumerate(rows)]
        header = "Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"
        write_tsv(tmp_path / f"glue/MRPC/{split}.tsv", mrpc, header)
        stsb = [(i, text, "The fox.", len(text) / 13) for i, (text, _) in enumerate(rows)]
        header = "index", "sentence1", "sentence2", "score"
        write_tsv(tmp_path / f"glue/STS-B/{split}.tsv", stsb, header)
    words = "--tasks", tmp_path / "glue", "--seeds", 2, "--output_dir", tmp_path / "tuned"
    words += "--json", tmp_path / "out.json", "--", "--preset", "smoke", "--num_steps", 4
    run_main(bench, "score", finished_run, *words)
    figures = json.loads((tmp_path / "out.json").read_text())
    expected = {
        "CoLA": ["matthews"],
        "MRPC": ["accuracy", "binary_f1"],
        "STS-B": ["pearson", "spearman"],
    }
    for row, (name, metrics) in zip(figures["rows"][1:], expected.items(), strict=True):
        runs = [result_of(tmp_path / f"tuned/{name}/seed_{seed}") for seed in (0, 1)]
        scores = [statistics.fmean(run[metric] for metric in metrics) for run in runs]
        assert row["metric"] == " and ".join(metrics)
        assert figures[name] == pytest.approx(statistics.fmean(scores))
        assert row["its deviation"] == pytest.approx(statistics.stdev(scores))
    assert figures["mean_of_tasks"] == pytest.approx(statistics.fmean(map(figures.get, expected)))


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
