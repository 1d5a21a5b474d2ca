"""What earlier releases offered and wrote."""

import json
import shutil

import pytest
import torch
from helpers import ROUNDING, exported_weights, losses, predicted, result_of, run_main
from store import (
    RUNS,
    STORED,
    current_commands,
    current_flags,
    pinned_flags,
    words_of,
)

import train_mup


def test_no_flag_is_lost_and_every_new_one_is_pinned():
    current, pinned = current_flags(), pinned_flags()
    for name, command in current_commands().items():  # ignored flags still parse
        current[name] |= pinned[name] & command.ignored.keys()
    assert {
        name: flags - current[name] for name, flags in pinned.items() if flags - current[name]
    } == {}
    assert current == pinned, "run `python tests/store.py`"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return STORED / request.param


@pytest.mark.parametrize(
    ("release", "name"),
    [path.parts[-3:-1] for path in sorted(STORED.glob("*/*/run.json"))],
    indirect=["release"],
)
def test_a_stored_run_predicts_and_resumes_to_its_stored_end(release, name, capsys, tmp_path):
    (prediction,) = predicted(capsys, "--model", name, "--text", "The red [MASK] hides.")
    assert prediction.keys() & {"text", "label", "labels", "score", "entities"}
    folder = tmp_path / "copy" / name
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | {"finished": False}))
    assert run_main(RUNS[name][0], *words_of(name), "--output_dir", name) == 0
    assert result_of(folder)["resumed_from"] == 2
    assert dict(losses(folder)) == pytest.approx(dict(losses(release / name)), abs=ROUNDING)
    torch.testing.assert_close(
        exported_weights(folder), exported_weights(release / name), atol=5e-3, rtol=0
    )


def test_a_stored_sweep_has_nothing_left_to_run(release, capsys):
    flags = "sweep --preset smoke --train_data shards --learning_rates 0.01 --output_dir sweep"
    assert run_main(train_mup, *flags.split(), "--widths", 16, 32) == 0
    assert "0 of 2 runs are to do" in capsys.readouterr().err
