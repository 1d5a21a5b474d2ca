"""A run after another, and a run whose data or precision changes."""

import shutil

import pytest
from helpers import losses, result_of, run_main
from store import STORED

import data
import finetune
import finetune_decoder
import optim
import train_mlm
import train_mup
import train_ul2
from lmsprint.errors import RunError


@pytest.fixture
def steps_read(monkeypatch):
    """The rows of each step that is planned."""
    plans = []
    for script in (train_mlm, train_ul2, train_mup, finetune_decoder):
        monkeypatch.setattr(
            script, "plan_steps", lambda *a: plans.append(data.plan_steps(*a)) or plans[-1]
        )
    return plans


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup, finetune])
def test_a_run_on_a_base_reads_on_where_that_stopped(
    script, llama, shard_folder, tmp_path, steps_read, capsys
):
    flags = "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 2, "--batch_size", 256
    flags += ("--row_length", 64, *["--task", "gpt"] * (script is finetune))
    first = ["--base_model", llama] * (script is finetune)
    run_main(script, *flags, *first, "--output_dir", tmp_path / "a")
    run_main(script, *flags, "--base_model", tmp_path / "a", "--output_dir", tmp_path / "b")
    assert "going on where" in capsys.readouterr().err
    last = *flags, "--base_model", tmp_path / "b/model", "--export", "false"
    run_main(script, *last, "--output_dir", tmp_path / "c")
    assert [row for plan in steps_read for rows in plan for row in rows] == list(range(24))
    assert result_of(tmp_path / "c")["epochs"] == result_of(tmp_path / "a")["epochs"]
    if script is train_mlm:
        moved = shutil.copytree(tmp_path / "b/model", tmp_path / "elsewhere/model")
        run_main(script, *last, "--output_dir", tmp_path / "f", "--exit_steps", 1)
        run_main(script, *last, "--output_dir", tmp_path / "f", "--base_model", moved)
        assert losses(tmp_path / "f") == losses(tmp_path / "c")
        run_main(script, *last, "--output_dir", tmp_path / "d", "--first_row", 0)
        run_main(script, *last, "--output_dir", tmp_path / "e", "--seed", 1)
        assert steps_read[-2][0].start == steps_read[-1][0].start == 0
        assert "with --seed 0, this run goes on" in capsys.readouterr().err


def test_a_run_of_0_1_keeps_its_slower_ramps(tmp_path):
    folder = shutil.copytree(STORED / "0.1/mlm", tmp_path / "run")
    words = ["--output_dir", str(folder)]
    assert train_mlm.configure(words)[0].ramp_fraction == 1
    assert train_mlm.configure([*words, "--overwrite_output_dir"])[0].ramp_fraction == 0.8


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--preset cpu", ("L", 128, 4000, 0.4, 0.4)),
        ("--preset cpu --depth 2 --mask_prob 0.3", ("LL", 256, 8000, 0.3, 0.3)),
        ("--preset gpu --mask_prob 0.1", (6 * "GLL" + "GL", 768, 2000, 0.1, 0.15)),
    ],
)
def test_a_run_of_0_1_keeps_its_preset(words, expected):
    flags, config = train_mlm.configure([*words.split(), "--output_dir", str(STORED / "0.1/mlm")])
    schedule = flags.num_steps, flags.mask_prob, flags.mask_prob_end
    assert (config.layer_kinds, config.model_dim, *schedule) == expected
    assert not config.copy_tokens


def test_a_replaced_shard_stops_the_run_saved(
    smoke, shard_folder, finished_run, tmp_path, monkeypatch
):
    shards, step = shutil.copytree(shard_folder, tmp_path / "shards"), optim.Optimizer.step
    flags = *smoke, "--train_data", shards, "--output_dir", tmp_path / "run"

    def then_replace(self, number, weight):
        step(self, number, weight)
        for path in shards.glob("*.bin") if number == 3 else ():
            content = path.read_bytes()
            path.write_bytes(content[:1024] + bytes(len(content) - 1024))

    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"changed .* saved at step 4"),
    ):
        patch.setattr(optim.Optimizer, "step", then_replace)
        run_main(train_mlm, *flags)
    shutil.copytree(shard_folder, shards, dirs_exist_ok=True)
    run_main(train_mlm, *flags)
    assert result_of(tmp_path / "run")["resumed_from"] == 4
    assert losses(tmp_path / "run") == losses(finished_run)


def test_a_change_of_precision_is_reported(smoke, tmp_path, capsys):
    flags = *smoke, "--output_dir", tmp_path
    run_main(train_mlm, *flags, "--exit_steps", 1)
    run_main(train_mlm, *flags, "--exit_steps", 2)
    assert "has trained in" not in capsys.readouterr().err
    run_main(train_mlm, *flags, "--exit_steps", 3, "--precision", "bf16")
    assert "has trained in fp32, and goes on in bf16" in capsys.readouterr().err
