"""What earlier releases offered and wrote."""

import json
import re
import shutil

import pytest
import torch
from helpers import ROOT, ROUNDING, exported_weights, losses, predicted, result_of, run_main
from store import (
    RUNS,
    STORED,
    arguments_of,
    current_flags,
    current_interface,
    pinned_flags,
    words_of,
)

import train_mup


def test_no_flag_is_lost_and_every_new_one_is_pinned():
    current, pinned = current_flags(), pinned_flags()
    assert {
        name: flags - current[name] for name, flags in pinned.items() if flags - current[name]
    } == {}
    assert current == pinned, "run `python tests/store.py`"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return STORED / request.param


def test_no_function_class_or_argument_is_lost(release):
    """New arguments and fields go last. A name that leaves its module needs a row in old_names."""
    stored, changed = json.loads((release / "interface.json").read_text()), {}
    assert "train_mlm.corrupt" in stored and (release.name != "0.1" or len(stored) == 904)
    for name, arguments in stored.items():
        try:
            if arguments_of(name)[: len(arguments.split())] != arguments.split():
                changed[name] = f"{arguments_of(name)} must begin with {arguments}"
        except (ImportError, AttributeError, KeyError) as error:
            changed[name] = f"lost: {error!r}"
    assert changed == {}


def test_the_next_release_would_pin_all_that_the_root_files_define_and_no_more():
    current = current_interface()
    assert {name.split(".")[0] for name in current} == {path.stem for path in ROOT.glob("*.py")}
    for path in ROOT.glob("*.py"):
        defined = re.findall(r"^(?:def|class) ([a-zA-Z]\w*)", path.read_text(), re.MULTILINE)
        assert {f"{path.stem}.{name}" for name in defined} <= current.keys()
    assert current["model.Transformer.__init__"].startswith("config")
    assert not {"train_mlm.Transformer", "train_mlm.Command"} & current.keys()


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
