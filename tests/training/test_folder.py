import json
import shutil

import pytest
from helpers import refusal, result_of, run_main

import train_mlm
from lmsprint.errors import InputError
from lmsprint.training import folder as folder_module
from lmsprint.training.folder import RunFolder


def claim(path, identity, overwrite=False):
    """Returns whether the folder's checkpoint survived, and leaves one."""
    RunFolder(path, identity, overwrite).close()
    saved = path / "checkpoints/step_000001.safetensors"
    survived = saved.exists()
    saved.parent.mkdir(exist_ok=True)
    saved.touch()
    return survived


def test_overwriting_replaces_only_the_runs_own_files(tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("notes.txt", "model/mine.txt", "model/config.json", "result.json"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="not a run's"):
        claim(tmp_path, {})
    claim(tmp_path, {}, overwrite=True)
    kept = {
        name: (tmp_path / name).exists()
        for name in ("notes.txt", "model/mine.txt", "model/config.json", "result.json")
    }
    assert list(kept.values()) == [True, True, False, False]


def test_adding_overwrite_restarts_but_repeating_it_resumes(tmp_path):
    claim(tmp_path, {"--seed": 0})
    assert claim(tmp_path, {"--seed": 0})
    assert not claim(tmp_path, {"--seed": 0}, overwrite=True)
    assert claim(tmp_path, {"--seed": 0}, overwrite=True)
    assert not claim(tmp_path, {"--seed": 1}, overwrite=True)


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = RunFolder(tmp_path, {}, False)
    with pytest.raises(InputError, match="another run is using"):
        RunFolder(tmp_path, {}, True)
    first.close()
    assert not claim(tmp_path, {})


def test_changed_source_is_reported(tmp_path, monkeypatch, capsys):
    claim(tmp_path, {})
    edited = folder_module.source_files() | {"model.py": "edited"}
    monkeypatch.setattr(folder_module, "source_files", lambda: edited)
    assert (
        claim(tmp_path, {})
        and "changed since this run began: model.py. " in capsys.readouterr().err
    )


@pytest.mark.parametrize("base", ["run", "run/model", "link"])
@pytest.mark.parametrize("final", ["run/model", "link"])
def test_the_final_copy_never_replaces_the_base_model(tmp_path, base, final):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/config.json").write_text('{"lmsprint_format_version": 1}')
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    arguments = str(tmp_path / final), tmp_path / "new", True
    folder_module.refuse_other_export(*arguments, "owner/another")
    with pytest.raises(InputError, match="holds the --base_model"):
        folder_module.refuse_other_export(*arguments, str(tmp_path / base))


def test_more_steps_are_refused_with_advice_that_works(finished_run, smoke, tmp_path, capsys):
    old = shutil.copytree(finished_run, tmp_path / "old")
    longer = *smoke, "--num_steps", result_of(old)["steps"] + 1
    said = refusal(capsys, train_mlm, *longer, "--output_dir", old)
    assert f"To train longer, give --base_model {old} with a new --output_dir" in said
    assert "longer" not in refusal(capsys, train_mlm, *smoke, "--num_steps", 1, "--output_dir", old)
    more = "--base_model", old, "--output_dir", tmp_path / "new", "--export", "false"
    run_main(train_mlm, *longer, *more)
    assert result_of(tmp_path / "new")["val_loss"] < result_of(old)["val_loss"]
    claim(tmp_path / "half", {"--num_steps": 5})
    with pytest.raises(InputError, match="let that run finish with its own command, then give"):
        claim(tmp_path / "half", {"--num_steps": 6})


def test_data_that_release_0_1_read_otherwise_is_explained(tmp_path):
    claim(tmp_path, {"the training data": "a"})
    with pytest.raises(InputError, match=r"--overwrite_output_dir\. To export [^.]*$"):
        claim(tmp_path, {"the training data": "b"})
    run = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(run | {"source": {"corpus.py": ""}}))
    with pytest.raises(InputError, match=r"misread it.*finish the run with 0\.1"):
        claim(tmp_path, {"the training data": "b"})
