import json

import numpy as np
import pytest
from helpers import refusal, run_main

import train_mup
from lmsprint.mup import fit as mup_fit

# Mu-scaling's published table, in units of 2^20 parameters.
SIZES = [8.53, 21.56, 39.09, 61.12, 87.65, 118.68, 154.21]
LOSSES = [3.9181, 3.6054, 3.4431, 3.3542, 3.2902, 3.2478, 3.2240]
PNG = b"\x89PNG"


@pytest.mark.parametrize("tied", ["true", "false"])
@pytest.mark.parametrize("optimizer", [[], ["--learning_rate", 0.004]], ids=["muon", "adamw"])
@pytest.mark.slow
def test_the_check_passes_with_mup_only(shard_folder, tmp_path, optimizer, tied):
    flags = "check", "--preset", "smoke", "--train_data", shard_folder, "--output_dir", tmp_path
    flags += "--widths", 32, 64, 256, "--hp_tune_base_width", 32, "--check_tokens", 128
    for use_mup, status in [("true", 0), ("false", 1)]:
        assert (
            run_main(train_mup, *flags, *optimizer, "--tie_head", tied, "--use_mup", use_mup)
            == status
        )
        layers = json.loads((tmp_path / "check.json").read_text())["layers"]
        assert layers["embedding"]["verdict"] == "passes" or status
        assert layers["mlp 1"]["verdict"] == ("grows" if status else "passes")
    assert (tmp_path / "check.png").read_bytes().startswith(PNG)


def test_the_check_follows_an_edit_to_the_recipes_loss(shard_folder, tmp_path, monkeypatch):
    def scaled_by(factor, original=train_mup.training_loss):
        def loss(model, batch, options):
            assert options.vocab_sample is None and not any(options.dropout)
            return factor * original(model, batch, options)

        monkeypatch.setattr(train_mup, "training_loss", loss)
        run_main(train_mup, *flags, "--dropout", 0.1, "--sampled_logits", 8)
        return json.loads((tmp_path / "check.json").read_text())["layers"]["logits"]

    flags = "check", "--preset", "smoke", "--train_data", shard_folder, "--output_dir", tmp_path
    flags += "--widths", 16, 32, "--check_tokens", 64
    assert min(scaled_by(1)["changes"]) > 0
    assert scaled_by(0)["changes"] == [0, 0]


@pytest.mark.slow
def test_a_sweep_records_divergence_warns_of_edges_and_resumes(shard_folder, tmp_path, capsys):
    flags = "sweep", "--preset", "smoke", "--train_data", shard_folder, "--output_dir", tmp_path
    flags += "--widths", 16, "--num_steps", 6, "--learning_rates", 0.01, 1e15
    assert run_main(train_mup, *flags) == 0
    assert "lies at the edge" in capsys.readouterr().err
    assert run_main(train_mup, *flags, 0.0001) == 0
    said, report = capsys.readouterr().err, json.loads((tmp_path / "sweep.json").read_text())
    assert "1 of 3 runs are to do" in said and "edge" not in said
    diverged = {run["learning_rate"]: run["diverged"] for run in report["runs"]}
    assert (diverged[0.01], diverged[1e15], report["best"][0]["learning_rate"]) == (
        False,
        True,
        0.01,
    )
    assert (tmp_path / "sweep.png").read_bytes().startswith(PNG)
    assert "differs in --num_steps" in refusal(capsys, train_mup, *flags, "--num_steps", 7)
    assert "at least 4 sizes" in refusal(capsys, train_mup, "fit", tmp_path, "--at", 1e6)


def fitted(capsys, path, at=1446.72):
    capsys.readouterr()
    run_main(train_mup, "fit", path, "--at", at, "--output_dir", path.parent / "fit")
    return json.loads(capsys.readouterr().out)


def table(rows, header="parameters,loss", between=","):
    return "\n".join([header, *(between.join(map(str, row)) for row in rows)]) + "\n"


PUBLISHED = table(zip(SIZES, LOSSES, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        PUBLISHED.encode(),
        ("Our runs\n\n" + PUBLISHED.title()).replace("\n", "\r\n").encode("utf-16"),
        PUBLISHED.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        table(((f"{n:.3f}", y) for n, y in zip(SIZES, LOSSES, strict=True)), "parameters;loss", ";")
        .replace(".", ",")
        .encode(),
        table(
            zip(LOSSES[::-1], "abcdefg", SIZES[::-1], strict=True), " Loss , name, Parameters", ", "
        ).encode(),
    ],
    ids=["plain", "utf-16 with a title", "decimal commas", "three decimals", "other order"],
)
def test_the_published_fit(tmp_path, capsys, content):
    (tmp_path / "a.csv").write_bytes(content)
    law = fitted(capsys, tmp_path / "a.csv")
    assert [law[k] for k in ("a", "b", "c", "loss")] == pytest.approx(
        [2.46943, -0.423108, 2.92330, 3.0369], abs=1e-4
    )
    assert law["interval"][0] < 3.0425 < law["interval"][1]  # what that model scored
    assert json.loads((tmp_path / "fit/fit.json").read_text())["loss"] == law["loss"]
    assert (tmp_path / "fit/fit.png").read_bytes().startswith(PNG)


def test_a_sweep_is_fitted_at_one_setting_in_any_units(tmp_path, capsys):
    runs = [
        dict(
            use_mup=mup,
            learning_rate=rate,
            diverged=False,
            parameters=size * 2**20,
            val_loss=loss + more,
        )
        for size, loss in zip(SIZES, LOSSES, strict=True)
        for mup, rate, more in [(True, 0.1, 0), (True, 0.2, 0.1), (False, 0.1, -1)]
    ]
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text(json.dumps({"runs": runs, "format_version": 1}))
    assert fitted(capsys, tmp_path / "sweep", 1446.72 * 2**20)["loss"] == pytest.approx(
        3.0369, abs=1e-4
    )


def test_the_interval_holds_about_as_often_as_it_says():
    rng, sizes, inside = np.random.default_rng(0), np.array([*SIZES, 1000]), 0
    for _ in range(100):
        losses = 2.5 * sizes**-0.4 + 3 + rng.normal(0, 0.005, len(sizes))
        low, high = mup_fit.fit(sizes[:-1], losses[:-1], 1000)["interval"]
        inside += low < losses[-1] < high
    assert 88 <= inside <= 99


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (LOSSES[:3], "at least 4 sizes"),
        (LOSSES[::-1], "does not fall"),
        ([3.0] * 7, "does not fall"),
        ([3.9, 3.2, 3.8, 3.1, 3.7, 3.0, 3.6], "scatter"),
        ([4 - size / 200 for size in SIZES], "means nothing"),
        ([5.0, 4.5, 4.45, 4.1], "means nothing"),
        ([*LOSSES[:6], "nan"], "line 8: loss is 'nan'"),
    ],
)
def test_a_fit_that_means_nothing_is_refused(tmp_path, capsys, losses, message):
    (tmp_path / "a.csv").write_text(table(zip(SIZES, losses, strict=False)))
    assert message in refusal(capsys, train_mup, "fit", tmp_path / "a.csv", "--at", 1000)
