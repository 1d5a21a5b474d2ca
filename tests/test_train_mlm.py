import json
import math

import numpy as np
import pytest
import torch
from helpers import ROUNDING, exported_weights, launch, losses, refusal, result_of, run_main
from torch.testing import assert_close

import train_mlm
from data import noise
from train_mlm import configure, corrupt, global_window, rates, target_capacities


@pytest.mark.parametrize(
    "words",
    [
        "--preset gpu --window_start 128",
        "--preset base",
        "--preset gpu --window_start 9 --global_window 1000 --mask_prob 0.1 --mask_prob_end 0.255",
    ],
)
def test_every_schedule_reaches_its_end_well_before_the_last_step(words):
    flags, config = configure(words.split())
    ends = flags.mask_prob_end, flags.keep_replace_prob_end, config.global_window
    for done in (0.8, 0.9, 0.9999):
        assert (*rates(flags, done), global_window(flags, config, done)) == ends
    assert global_window(flags, config, 0) == flags.window_start
    assert global_window(flags, config, 0.7) < config.global_window


def test_base_follows_kberts_schedules():
    flags, config = configure(["--preset", "base", "--ramp_fraction", "1"])
    schedule = [
        (*rates(flags, done), global_window(flags, config, done))
        for done in (0, 0.01, 0.5, 0.99999)
    ]
    assert np.allclose(
        schedule,
        [(0.2, 0.09, 1024), (0.19, 0.0825, 1024), (0.16, 0.0525, 4608), (0.12, 0.015, 8064)],
    )
    assert len(target_capacities(flags, 1000)) == 3 and target_capacities(flags, 1000)[
        -1
    ] == math.ceil(0.38 * 8192)


@pytest.mark.parametrize(
    ("mask", "replace", "length"), [(0.2, 0.09, 128), (0.15, 0, 3), (0.12, 0.015, 50), (1, 0, 9)]
)
def test_corruption_has_the_rates_and_spares_special_tokens(tokenizer, mask, replace, length):
    rng, rows = np.random.default_rng(0), 200_000 // length
    labels = np.where(
        rng.random((rows, length)) < 0.1,
        tokenizer.bos_id,
        rng.choice(tokenizer.ordinary_ids, (rows, length)),
    )
    made = corrupt(labels, noise(0, range(rows), length), mask, replace, tokenizer)
    ordinary = tokenizer.is_ordinary[labels]
    scored = made.weights > 0
    masked = made.tokens == tokenizer.mask
    changed = made.tokens != labels
    assert not (changed & ~scored).any() and not (scored & ~ordinary).any()
    assert tokenizer.is_ordinary[made.tokens[changed & ~masked]].all()
    shares = [
        kind.sum() / ordinary.sum() for kind in (masked, changed & ~masked, scored & ~changed)
    ]
    assert shares == pytest.approx([mask, replace, replace], abs=0.003)
    assert scored.sum(axis=1).max() <= math.ceil((mask + 2 * replace) * length)
    by_column = scored.sum(axis=0) / ordinary.sum(axis=0)
    assert np.abs(by_column - (mask + 2 * replace)).max() < 0.06


def test_a_run_leaves_the_promised_files(finished_run):
    result = json.loads((finished_run / "result.json").read_text())
    assert (result["steps"], result["tokens"], result["seconds_to_target"]) == (10, 3200, 0)
    assert result["parameters"] == sum(
        weight.numel() for weight in exported_weights(finished_run).values()
    )
    assert 0 < result["train_seconds"] < result["wall_seconds"]
    assert result["tokens_per_second"] == pytest.approx(3200 / result["train_seconds"])
    assert [step for step, _ in losses(finished_run)] == list(range(1, 11))
    assert [step for step, _ in losses(finished_run, "val_loss")] == [0, 5, 10]
    assert losses(finished_run, "val_loss")[-1][1] == result["val_loss"]
    log = (finished_run / "run.log").read_text()
    for expected in (
        "def corrupt(",
        "class Transformer",
        '"batch_size": 320',
        torch.__version__[:4],
        "training data",
        "\npath: fp32, uncompiled",
    ):
        assert expected in log


def test_the_cpu_recipe_learns_from_context(tmp_path, shard_folder, capsys):
    flags = (
        "--train_data", shard_folder, "--num_steps", 60, "--batch_size", 1024, "--compile", "false",
        "--precision", "fp32",
    )  # fmt: skip
    run_main(train_mlm, *flags, "--output_dir", tmp_path)
    out, err = capsys.readouterr()
    assert json.loads(out)["val_loss"] < 1.5  # using no context scores about 2.7
    assert "[MASK]" in err and "(it was " in err


@pytest.mark.parametrize(("ranks", "accumulation"), [(None, 3), (3, 2), (8, 1)])
@pytest.mark.slow
def test_ranks_and_accumulation_do_not_change_the_result(
    tmp_path, smoke, finished_run, ranks, accumulation
):
    """With 8 ranks, some have no training rows and some no validation rows."""
    flags = (
        *smoke, "--output_dir", tmp_path, "--valid_loss_every", 5,
        "--grad_accum_per_device", accumulation,
    )  # fmt: skip
    if ranks:
        assert len(launch("train_mlm.py", *flags, ranks=ranks).stdout.splitlines()) == 1
    else:
        run_main(train_mlm, *flags)
    for name in ("train_loss", "val_loss"):
        assert_close(losses(tmp_path, name), losses(finished_run, name), atol=ROUNDING, rtol=0)


def test_ranks_in_bf16_resume_exactly_and_export_their_fp32_masters(smoke, finished_run, tmp_path):
    flags = *smoke, "--precision", "bf16", "--output_dir", tmp_path, "--save_every", 5
    launch("train_mlm.py", *flags, ranks=2)
    whole, curve = exported_weights(tmp_path), losses(tmp_path)
    assert_close(curve, losses(finished_run), atol=0.02, rtol=0)
    assert not any(weight.equal(weight.bfloat16().float()) for weight in whole.values())
    (tmp_path / "checkpoints/step_000010.safetensors").unlink()
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"finished": False}))
    launch("train_mlm.py", *flags, ranks=2)
    assert result_of(tmp_path)["resumed_from"] == 5 and losses(tmp_path) == curve
    assert_close(exported_weights(tmp_path), whole, atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_continues_on_another_number_of_ranks(tmp_path, smoke, finished_run):
    run_main(train_mlm, *smoke, "--output_dir", tmp_path, "--exit_steps", 3)
    launch(
        "train_mlm.py", *smoke, "--output_dir", tmp_path, "--exit_steps", 7, ranks=2, torchrun=True
    )
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert_close(losses(tmp_path), losses(finished_run), atol=ROUNDING, rtol=0)


@pytest.mark.slow
def test_under_torchrun_bad_input_is_reported_once():
    done = launch("train_mlm.py", "--num_steps", "many", ranks=2, status=1, torchrun=True)
    assert done.stderr.count("error: --num_steps") == 1


def test_a_base_model_is_the_start_and_zero_steps_only_score_it(
    tmp_path, smoke, finished_run, capsys
):
    run_main(
        train_mlm, *smoke, "--base_model", finished_run, "--num_steps", 0, "--output_dir", tmp_path
    )
    assert (
        json.loads(capsys.readouterr().out)["val_loss"] == losses(finished_run, "val_loss")[-1][1]
    )
    assert_close(exported_weights(tmp_path), exported_weights(finished_run), atol=0, rtol=0)
    assert "base model is not the same" in refusal(
        capsys, train_mlm, *smoke, "--num_steps", 0, "--output_dir", tmp_path
    )
    assert "its own --base_model" in refusal(
        capsys, train_mlm, *smoke, "--base_model", tmp_path, "--output_dir", tmp_path,
        "--overwrite_output_dir",
    )  # fmt: skip


def test_an_epoch_limit_ends_the_run_cleanly(tmp_path, smoke, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_main(train_mlm, *smoke, "--num_steps", 1000, "--max_epochs", 0.05)
    result = json.loads(capsys.readouterr().out)
    assert result["epochs"] == pytest.approx(0.05, abs=0.004) and result["steps"] < 10
    assert len(list(tmp_path.glob("runs/*/model/config.json"))) == 1


def test_steps_with_nothing_to_predict_do_no_harm(tmp_path, smoke, capsys):
    run_main(train_mlm, *smoke, "--row_length", 3, "--batch_size", 3, "--output_dir", tmp_path)
    out, err = capsys.readouterr()
    assert "had nothing to predict" in err and math.isfinite(json.loads(out)["val_loss"])


def test_depth_is_one_dial_and_flags_override_it():
    assert configure(["--preset", "gpu", "--depth", "12"])[1] == configure(["--preset", "gpu"])[1]
    (full, _), (flags, config) = (configure(["--preset", "gpu", "--depth", d]) for d in ("12", "6"))
    sizes = config.layer_kinds, config.model_dim, config.head_dim, config.intermediate_dim
    assert sizes == ("LGLLGL", 384, 128, 1024) and config.copy_tokens
    assert (flags.batch_size, flags.num_steps) == (full.batch_size // 4, full.num_steps // 2)
    assert configure(["--depth", "4", "--num_steps", "7"])[0].num_steps == 7


def test_the_two_speedrun_models_differ_only_in_size():
    cpu, gpu = (vars(configure(["--preset", name])[1]) for name in ("cpu", "gpu"))
    sizes = "num_layers model_dim num_attention_heads intermediate_dim local_window global_window"
    assert {name for name in cpu if cpu[name] != gpu[name]} == set(sizes.split())


def test_only_the_default_text_shortens_the_cpu_preset():
    own, default = (configure(words)[0].num_steps for words in (["--train_data", "a"], []))
    assert own == train_mlm.PRESETS["cpu"]["num_steps"] > 3 * default


def test_a_low_mask_rate_does_not_rise():
    flags, _ = configure(["--mask_prob", "0.15"])
    assert rates(flags, 0) == rates(flags, 1) == (0.15, 0)
