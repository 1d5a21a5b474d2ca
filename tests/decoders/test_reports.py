"""What a decoder's run reports beside its last validation, and how long it trains."""

import math
import time
from collections import Counter

import pytest
import torch
from helpers import chats, exported_weights, predicted, result_of, run_main, write_records

import finetune
import finetune_decoder
from lmsprint.decoder_tokenizer import load_decoder_tokenizer
from lmsprint.hf import probe


@pytest.fixture
def tune(llama, chat_file, tmp_path):
    return (
        finetune, "--task", "instruction", "--preset", "smoke", "--base_model", llama,
        "--train_data", chat_file, "--export", "false", "--output_dir", tmp_path / "run",
    )  # fmt: skip


def pairs(numbers, replies=("mill", "mill", "fox")):
    return [{"prompt": f"red {i}", "completion": replies[i % len(replies)]} for i in numbers]


def evaluated(tune, folder, *words):
    run_main(*tune, "--num_steps", 0, "--output_dir", folder, *words)
    return result_of(folder)


def test_before_is_the_bases_score_also_after_a_resume(tune, shard_folder, tmp_path, capsys):
    tune = *tune, "--task", "gpt", "--train_data", shard_folder, "--lr", 0.01, "--num_steps", 4
    run_main(*tune, "--exit_steps", 2)
    run_main(*tune)
    result, base = result_of(tmp_path / "run"), evaluated(tune, tmp_path / "base")
    assert result["before"] == {name: base[name] for name in result["trivial"]}
    assert result["val_loss"] < base["val_loss"] and result["resumed_from"] == 2
    assert f"{result['before']['val_loss']:.4f}" in capsys.readouterr().err


def test_the_validation_digest_follows_what_is_scored(tune, tmp_path):
    changes = ["--lr 0.1 --micro_batch_size 1", "--seed 5", "--valid_tokens 99"]
    a, b, c = (
        evaluated(tune, tmp_path / str(i), *words.split())["validation_digest"]
        for i, words in enumerate(changes)
    )
    assert a == b != c


def test_trivial_is_a_unigram_model_of_the_training_replies(tune, llama, tmp_path, capsys):
    replies = "mill mill mill", "mill mill fox"
    train, valid = pairs(range(30), replies), pairs([40, 41], ["mill mill", "river"])
    run_main(
        *tune, "--num_steps", 1, "--train_data", write_records(tmp_path / "a.jsonl", train),
        "--valid_data", write_records(tmp_path / "b.jsonl", valid),
    )  # fmt: skip
    tokenizer = load_decoder_tokenizer(str(llama))
    counts, targets = (
        Counter(i for row in rows for i in [*tokenizer.encode(row["completion"]), "stop"])
        for rows in (train, valid)
    )
    spare, total = len(counts) / (tokenizer.size + 2), counts.total() + len(counts)
    loss = sum(n * math.log(total / (counts[i] + spare)) for i, n in targets.items())
    trivial = result_of(tmp_path / "run")["trivial"]
    assert trivial["val_loss"] == pytest.approx(loss / targets.total())
    assert trivial["accuracy"] * targets.total() == pytest.approx(
        targets[max(counts, key=counts.get)]
    )
    assert f"trivial: val_loss {trivial['val_loss']:.4f}" in capsys.readouterr().err


def test_repeats_of_training_are_counted_and_the_test_split_is_scored_last(tune, tmp_path):
    (data := tmp_path / "data").mkdir()
    splits = {"train": range(30), "dev": range(27, 35), "test": [29, 40, 41, 42]}
    for name, numbers in splits.items():
        write_records(data / f"{name}.jsonl", pairs(numbers))
    run_main(*tune, "--train_data", data, "--num_steps", 3, "--lr", 0.01, "--export", "true")
    result = result_of(tmp_path / "run")
    assert result["row_counts"]["also_in_training"] == 3 + 1
    for found, numbers in [
        (result["unseen"], range(30, 35)),
        (result["test"], splits["test"]),
        (result["test"]["unseen"], splits["test"][1:]),
    ]:
        file = write_records(tmp_path / "alone.jsonl", pairs(numbers))
        words = "--base_model", tmp_path / "run", "--valid_data", file, "--overwrite_output_dir"
        alone = evaluated(tune, tmp_path / "alone", *words)
        assert found["val_loss"] == pytest.approx(alone["val_loss"], abs=1e-5)
        assert found["val_loss"] != pytest.approx(result["val_loss"], abs=1e-5)

    write_records(data / "test.jsonl", [{"prompt": "red"}] * 2)  # published without its answers
    other = "--train_data", data / "train.jsonl", "--output_dir", tmp_path / "other"
    run_main(*tune, *other, "--num_steps", 3, "--lr", 0.01)
    assert "test" not in result_of(tmp_path / "other")
    assert result_of(tmp_path / "other")["val_loss"] == result["val_loss"]


def test_the_replies_shown_are_the_exports_and_are_plain_text(tune, tmp_path, capsys):
    valid = [{"prompt": f"deep{end}", "completion": "ri\x1b[2Jver"} for end in ("", "\x9b\x07")]
    words = "--valid_data", write_records(tmp_path / "b.jsonl", valid), "--export", "true"
    run_main(*tune, *words, "--num_steps", 30, "--lr", 0.01)
    said = capsys.readouterr().err
    (reply,) = predicted(capsys, "--model", tmp_path / "run", "--text", "deep")
    assert f"deep assistant\nreply:    {reply['text']}\nexpected: ri\ufffd[2Jver\n" in said
    assert said.count("reply: ") == 2 and not {"\x1b", "\x9b", "\x07"} & set(said)


def test_the_model_is_compared_with_its_family_once(tune, monkeypatch):
    calls, usual = [], probe.objection
    monkeypatch.setattr(probe, "objection", lambda *given: calls.append(given) or usual(*given))
    run_main(*tune, "--num_steps", 1, "--export", "true", "--lora_rank", 2)
    assert len(calls) == 1


def test_the_cpu_preset_sees_all_the_data_and_small_data_three_times(tune, tmp_path):
    def epochs(count, *more):
        data = write_records(tmp_path / "a.jsonl", chats(count))
        words = *tune[1:], "--preset", "cpu", "--train_data", data, "--row_length", 64
        flags, config = finetune_decoder.configure([*map(str, words), "--batch_size", "64", *more])
        task, known = finetune_decoder.read_task(flags, config)
        world = finetune_decoder.World(torch.device("cpu"))
        plan = finetune_decoder.Tuner(flags, config, task, known, world).plan
        return plan[-1].stop / task.train.rows_per_epoch

    assert (epochs(400), epochs(20)) == (1, 3) and epochs(400, "--num_steps", "100") < 1


@pytest.mark.slow
def test_a_timed_run_resumes_and_is_repeated_by_its_steps(tune, tmp_path, monkeypatch):
    now, cost, usual = [0.0], [10.0], finetune_decoder.train_step

    def train_step(*arguments):
        now[0] += cost[0]
        return usual(*arguments)

    monkeypatch.setattr(finetune_decoder, "train_step", train_step)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    tune = *tune, "--preset", "cpu", "--batch_size", 128, "--row_length", 128, "--export", "true"
    run_main(*tune, "--minutes", 1, "--exit_steps", 2)
    cost[0] = 0.5  # on a faster machine, it keeps its steps
    run_main(*tune, "--minutes", 1)
    assert [result_of(tmp_path / "run")[name] for name in ("steps", "resumed_from")] == [6, 2]
    run_main(*tune, "--num_steps", 6, "--output_dir", tmp_path / "counted")
    weights = exported_weights(tmp_path / "run"), exported_weights(tmp_path / "counted")
    torch.testing.assert_close(*weights, atol=0, rtol=0)
