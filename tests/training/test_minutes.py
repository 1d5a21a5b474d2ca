"""--minutes, under a clock that only the steps advance."""

import time

import pytest
from helpers import CPU, exported_weights, launch, losses, refusal, result_of, run_main
from torch.testing import assert_close

import train_mlm
import train_mup
import train_ul2
from lmsprint.training import folder, minutes

TINY = "--preset", "smoke", "--num_layers", 1, "--batch_size", 128


def with_cost(monkeypatch, script, cost):
    """`cost` gives a step's seconds from its objective and its number."""
    now, usual = [0.0], getattr(script.train_step, "usual", script.train_step)

    def train_step(objective, optimizer, step, batches):
        now[0] += cost(objective, step)
        return usual(objective, optimizer, step, batches)

    train_step.usual = usual
    monkeypatch.setattr(script, "train_step", train_step)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup])
@pytest.mark.slow
def test_a_timed_run_resumes_and_is_repeated_by_its_steps(
    script, shard_folder, tmp_path, monkeypatch
):
    words = script, *TINY, "--train_data", shard_folder, "--output_dir"
    timed, counted = tmp_path / "timed", tmp_path / "counted"
    with_cost(monkeypatch, script, lambda *_: 5.0)
    run_main(*words, timed, "--minutes", 1, "--exit_steps", 5)
    with_cost(monkeypatch, script, lambda *_: 0.5)  # on a faster machine, it keeps its steps
    run_main(*words, timed, "--minutes", 1)
    assert (result_of(timed)["steps"], result_of(timed)["resumed_from"]) == (12, 5)
    assert result_of(timed)["train_seconds"] == 5 * 5.0 + 7 * 0.5
    run_main(*words, counted, "--num_steps", 12)
    assert_close(exported_weights(timed), exported_weights(counted), atol=0, rtol=0)
    assert losses(timed) == losses(counted)


def by_rows(objective, step):
    return 0.3 + 0.3 * len(objective.plan[step])


SCHEDULES = {
    "--sampled_logits 64 --sampled_logits_end 256 --full_softmax_fraction 0.08": (
        lambda objective, step: 0.5 + (objective.softmax.size(step) or 1500) / 400
    ),
    "--window_start 128 --global_window 1024": (
        lambda objective, step: 0.2 + objective.options(step).windows["G"] / 512
    ),
    "--batch_size 512 --batch_size_start 64": by_rows,
    "--batch_size 512 --batch_size_start 64 --batch_ramp_tokens 9000": by_rows,
}


@pytest.mark.parametrize("flags", SCHEDULES)
@pytest.mark.slow
def test_steps_whose_cost_grows_still_end_on_time(flags, shard_folder, tmp_path, monkeypatch):
    with_cost(monkeypatch, train_mlm, SCHEDULES[flags])
    words = *TINY, "--train_data", shard_folder, "--export", "false", "--output_dir", tmp_path
    run_main(train_mlm, *words, *flags.split(), "--minutes", 1.5)
    assert result_of(tmp_path)["train_seconds"] == pytest.approx(90, rel=0.07)


@pytest.mark.slow
def test_only_the_same_run_keeps_its_steps(shard_folder, tmp_path, monkeypatch, capsys):
    words = train_mlm, *TINY, "--train_data", shard_folder, "--export", "false"
    words = *words, "--output_dir", tmp_path, "--minutes", 1
    assert "conflict" in refusal(capsys, *words, "--num_steps", 3)

    def steps_at(seconds, *more):
        with_cost(monkeypatch, train_mlm, lambda *_: seconds)
        run_main(
            *words, "--overwrite_output_dir", "--exit_steps", 1, "--keep_checkpoints", 1, *more
        )
        return folder.logged_settings(tmp_path)["num_steps"]

    assert steps_at(10) == 6
    assert "--minutes was 1.0, and is now 2.0" in refusal(capsys, *words, "--minutes", 2)
    assert steps_at(15, "--exit_steps", 2) == 6  # as a job that is requeued
    assert steps_at(15, "--model_dim", 16) == 4
    edited = folder.source_files() | {"model.py": "edited"}
    monkeypatch.setattr(folder, "source_files", lambda: edited)
    assert steps_at(20, "--model_dim", 16) == 3


def test_a_rehearsal_of_slow_steps_is_short(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0 * len(taken))
    mean = minutes.mean_step_seconds(lambda i: map(taken.append, range(i, 512)), 512, 600, CPU)
    assert mean == 10 and len(taken) <= 25


@pytest.mark.slow
def test_all_ranks_choose_the_same_steps(shard_folder, tmp_path):
    words = "train_mlm.py", *TINY, "--train_data", shard_folder, "--output_dir"
    launch(*words, tmp_path / "timed", "--minutes", 0.003, ranks=2)
    steps = result_of(tmp_path / "timed")["steps"]
    launch(*words, tmp_path / "counted", "--num_steps", steps, ranks=2)
    assert losses(tmp_path / "timed") == losses(tmp_path / "counted")
