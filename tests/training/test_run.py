import json
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from helpers import (
    chats,
    command,
    exported_weights,
    losses,
    refusal,
    result_of,
    reviews,
    run_main,
    write_records,
    write_tsv,
)
from safetensors.torch import load
from torch.testing import assert_close

import finetune
import optim
import predict
import train_mlm
import train_mup
import train_ul2
from lmsprint.devices import World
from lmsprint.errors import RunError
from lmsprint.hf import exports, loading
from lmsprint.training import checkpoint, pretraining, run


def assert_same_run(folder, other):
    assert_close(exported_weights(folder), exported_weights(other), atol=0, rtol=0)
    assert losses(folder) == losses(other)


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in (folder / "checkpoints").iterdir())


def after_step(monkeypatch, when, action):
    step = optim.Optimizer.step

    def hooked(self, number, weight):
        step(self, number, weight)
        if number + 1 == when:
            action(self)

    monkeypatch.setattr(optim.Optimizer, "step", hooked)


@pytest.fixture(params=[0, 1], ids=["as on a cpu", "a step late as on a gpu"])
def lag(request, monkeypatch):
    monkeypatch.setitem(run.STEPS_UNREAD, "cpu", request.param)
    return request.param


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_saves_first(tmp_path, smoke, finished_run, monkeypatch, number, lag):
    with monkeypatch.context() as patch:
        after_step(patch, 3, lambda _: os.kill(os.getpid(), number))
        assert run_main(train_mlm, *smoke, "--output_dir", tmp_path) == 128 + number
    assert saved_steps(tmp_path) == [3] and not (tmp_path / "result.json").exists()
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert_same_run(tmp_path, finished_run)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, smoke):
    """The ranks are started by hand, to know which process is which."""
    flags = *smoke, "--num_steps", 10_000, "--output_dir", tmp_path
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = os.environ | {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(command("train_mlm.py", *flags), env=env | {"RANK": rank}) for rank in "01"
    ]
    try:
        while ranks[0].poll() is None and not any(
            p.stat().st_size for p in tmp_path.glob("metrics.jsonl")
        ):
            time.sleep(0.05)
        ranks[1].terminate()
        assert [rank.wait(120) for rank in ranks] == [143, 143]
    finally:
        for rank in ranks:
            rank.kill()
    assert saved_steps(tmp_path) == [losses(tmp_path)[-1][0]]


def test_a_time_limit_saves_and_ends_with_status_0(tmp_path, smoke, finished_run):
    assert run_main(train_mlm, *smoke, "--output_dir", tmp_path, "--exit_minutes", 1e-9) == 0
    assert saved_steps(tmp_path) == [1]
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert_same_run(tmp_path, finished_run)


def test_a_save_that_cannot_work_fails_before_training(tmp_path, smoke, monkeypatch):
    monkeypatch.setattr(checkpoint, "optimizer_state", lambda _: {"odd": torch.eye(2).to_sparse()})
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)sparse|contiguous"):
        run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "run.json", "run.log"}


def test_a_long_run_saves_by_the_clock(tmp_path, smoke, lag):
    run_main(
        train_mlm, *smoke, "--output_dir", tmp_path, "--save_minutes", 1e-9,
        "--keep_checkpoints", 9, "--exit_steps", 5,
    )  # fmt: skip
    assert len(saved_steps(tmp_path)) >= 3


@pytest.mark.parametrize(
    ("poisoned_after", "what"), [(4, "training loss at step 5"), (6, "weights at step 6")]
)
def test_a_non_finite_run_stops_before_it_saves(
    tmp_path, smoke, monkeypatch, poisoned_after, what, lag
):
    after_step(
        monkeypatch,
        poisoned_after,
        lambda optimizer: optimizer.model.skip_weights.data.fill_(torch.nan),
    )
    with pytest.raises(RunError, match=f"non-finite {what}. The checkpoint of step 3 is untouched"):
        run_main(
            train_mlm, *smoke, "--output_dir", tmp_path, "--save_every", 3, "--keep_checkpoints", 1
        )
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-4] + b"oops"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    tmp_path, smoke, finished_run, capsys, damage
):
    run_main(train_mlm, *smoke, "--output_dir", tmp_path, "--save_every", 3, "--exit_steps", 6)
    newest = tmp_path / "checkpoints/step_000006.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert "is damaged" in capsys.readouterr().err
    assert_same_run(tmp_path, finished_run)


def test_a_failed_export_loses_neither_result_nor_training(
    tmp_path, smoke, finished_run, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(exports, "write", lambda *_, **__: 1 / 0)
        run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    first = json.loads((tmp_path / "result.json").read_text())
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    second = json.loads((tmp_path / "result.json").read_text())
    assert (second["resumed_from"], second["val_loss"]) == (10, first["val_loss"])
    assert_same_run(tmp_path, finished_run)


def test_a_finished_folder_is_left_alone_and_another_run_is_refused(
    tmp_path, smoke, finished_run, shard_folder, capsys
):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    assert run_main(train_mlm, *smoke, "--output_dir", folder) == 0
    assert "is finished" in capsys.readouterr().err
    flags = *smoke, "--output_dir", folder
    assert "--model_dim was 32, and is now 64" in refusal(
        capsys, train_mlm, *flags, "--model_dim", 64
    )
    assert "training data is not the same" in refusal(
        capsys, train_mlm, *flags, "--train_data", shard_folder / "shard_000000.bin"
    )
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_a_run_without_an_export_makes_one_when_asked_later(tmp_path, smoke, finished_run, capsys):
    words = *smoke, "--output_dir", tmp_path / "run"
    run_main(train_mlm, *words, "--export", "false")
    assert "Run its command again" in refusal(
        capsys, predict, "--model", tmp_path / "run", "--text", "[MASK]"
    )
    run_main(train_mlm, *words)
    first = capsys.readouterr().out
    torch.testing.assert_close(exported_weights(tmp_path / "run"), exported_weights(finished_run))
    run_main(train_mlm, *words)
    assert capsys.readouterr().out == first

    for name in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / "run" / name)
    said = refusal(capsys, train_mlm, *words, "--final_output_dir", tmp_path / "final")
    assert "holds no export" in said and len(losses(tmp_path / "run")) == 10


@pytest.mark.parametrize("recipe", ["mlm", "ul2", "mup", "classify", "instruction"])
@pytest.mark.slow
def test_a_run_whose_data_reads_differently_is_refused_and_still_exports(
    recipe, tmp_path, shard_folder, finished_run, llama, capsys
):
    script = {"mlm": train_mlm, "ul2": train_ul2, "mup": train_mup}.get(recipe, finetune)
    old, new, more = shard_folder, shard_folder / "shard_000000.bin", []
    if recipe == "classify":
        old, new = (write_tsv(tmp_path / f"{n}.tsv", reviews(n)) for n in (60, 50))
        more = ["--base_model", finished_run]
    if recipe == "instruction":  # whose batch size follows from the data
        old, new = (write_records(tmp_path / f"{n}.jsonl", chats(n)) for n in (60, 50))
        more = ["--task", recipe, "--base_model", llama, "--global_batch_size", 40]
    folder = tmp_path / "run"
    words = script, "--preset", "smoke", *more, "--output_dir", folder, "--train_data"
    assert "holds a checkpoint" in refusal(capsys, *words, old, "--export_checkpoint")
    run_main(*words, old, "--exit_steps", 2)
    shutil.rmtree(folder / "model", ignore_errors=True)
    before = {path: path.read_bytes() for path in folder.glob("checkpoints/**/*.safetensors")}
    assert "add --export_checkpoint" in refusal(capsys, *words, new, "--exit_steps", 2)
    asked = *words, new, "--exit_steps", 2, "--export_checkpoint"
    assert "conflicts" in refusal(capsys, *asked, "--overwrite_output_dir")
    assert "--seed was 0" in refusal(capsys, *asked, "--seed", 1)

    assert run_main(*asked) == 0
    assert (result_of(folder)["steps"], result_of(folder)["steps_left"]) == (2, 8)
    assert result_of(folder)["val_loss"] > 0
    saved = {k: v for file in before.values() for k, v in load(file).items()}
    exported = loading.load_model(str(folder))[0].state_dict()
    name = "blocks.0.mlp.down.weight"
    assert_close(exported[name], saved[name], atol=0, rtol=0)
    assert {path: path.read_bytes() for path in before} == before
    run_main(*words, old)  # with the data as it was, the run still goes on
    assert (result_of(folder)["resumed_from"], result_of(folder)["steps"]) == (2, 10)


def test_an_export_from_exit_steps_never_passes_for_the_last(tmp_path, shard_folder):
    words = "--preset", "smoke", "--train_data", shard_folder, "--output_dir", tmp_path
    run_main(train_mup, *words, "--exit_steps", 4)
    assert result_of(tmp_path)["steps_left"] == 6 and (tmp_path / "model/config.json").exists()
    run_main(train_mup, *words, "--export", "false")
    assert "steps_left" not in result_of(tmp_path) and not any((tmp_path / "model").iterdir())


def test_a_copy_leaves_nothing_of_an_earlier_export_that_would_load(tmp_path, smoke, finished_run):
    final = shutil.copytree(finished_run / "model", tmp_path / "final")
    stale = "chat_template.jinja", "model-00001-of-00002.safetensors"
    for name in (*stale, "notes.txt"):
        (final / name).write_text("earlier")
    words = "--num_steps", 1, "--final_output_dir", final, "--overwrite_output_dir"
    run_main(train_mlm, *smoke, *words, "--output_dir", tmp_path / "run")
    own, copied = (
        {p.name: p.read_bytes() for p in x.iterdir()} for x in (tmp_path / "run/model", final)
    )
    assert copied == own | {"notes.txt": b"earlier"}


def test_an_edit_that_adds_a_parameter_cannot_resume(tmp_path, smoke, monkeypatch, capsys):
    run_main(train_mlm, *smoke, "--exit_steps", 1, "--output_dir", tmp_path)
    original = pretraining.new_model

    def edited(*arguments):
        model = original(*arguments)
        model.gate = torch.nn.Parameter(torch.ones(1))
        return model

    monkeypatch.setattr(pretraining, "new_model", edited)
    said = refusal(capsys, train_mlm, *smoke, "--output_dir", tmp_path)
    assert "the set of parameters is not the same" in said


def votes_of_a_second_rank(monkeypatch):
    """As if there were one. Returns, for each vote that is read, the steps taken since it began."""
    taken, ages, count = [], [], run.Run.count_step

    def vote(_, *conditions):
        began = len(taken)
        return lambda: ages.append(len(taken) - began) or list(conditions)

    class OneOfTwo(World):
        gather = staticmethod(lambda value: [value])

    training = run.Run.training

    def among_two(self, steps):
        self.world = OneOfTwo(self.world.device, size=2)
        return training(self, steps)

    monkeypatch.setattr(World, "vote", vote)
    monkeypatch.setattr(run.Run, "training", among_two)
    monkeypatch.setattr(run.Run, "count_step", lambda *a, **k: taken.append(count(*a, **k)))
    return ages


@pytest.mark.parametrize(("slow_seconds", "stopped_at"), [(1e9, 5), (0, 4)])
def test_no_quick_step_waits_for_its_own_vote(
    tmp_path, smoke, monkeypatch, slow_seconds, stopped_at
):
    ages = votes_of_a_second_rank(monkeypatch)
    monkeypatch.setattr(run, "SLOW_STEP_SECONDS", slow_seconds)
    after_step(monkeypatch, 4, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert saved_steps(tmp_path) == [stopped_at]
    assert ages[:2] == [1, 0] and set(ages[2:]) == ({1} if slow_seconds else {0, 1})


def test_a_late_vote_does_not_save_twice(tmp_path, smoke, monkeypatch):
    votes_of_a_second_rank(monkeypatch)
    monkeypatch.setattr(run, "SLOW_STEP_SECONDS", 1e9)
    now = [0.0]
    monkeypatch.setattr(run.time, "monotonic", lambda: now[0])
    after_step(monkeypatch, 4, lambda _: now.insert(0, 3600.0))
    run_main(train_mlm, *smoke, "--keep_checkpoints", 9, "--output_dir", tmp_path)
    assert saved_steps(tmp_path) == [5, 10]


@pytest.mark.parametrize(("dropout", "seedings"), [(0, 0), (0.1, 3)])
def test_only_a_step_with_dropout_seeds_it(tmp_path, shard_folder, monkeypatch, dropout, seedings):
    seeded = []
    monkeypatch.setattr(train_mup, "seed_dropout", lambda *arguments: seeded.append(arguments))
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 3, "--export", "false"
    run_main(train_mup, *flags, "--resid_pdrop", dropout, "--output_dir", tmp_path)
    assert len(seeded) == seedings
