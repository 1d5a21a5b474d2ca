import ctypes
import json
import re
import shutil
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType

import pytest
from helpers import losses, refusal, result_of, run_main

import train_mlm
from lmsprint.errors import InputError
from lmsprint.training import folder as folder_module
from lmsprint.training.final_copy import FinalCopy
from lmsprint.training.folder import RunFolder
from lmsprint.training.run import RunFlags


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


def edit(monkeypatch, name="ops.py"):
    usual = folder_module.source_files
    monkeypatch.setattr(folder_module, "source_files", lambda: usual() | {name: "# edited"})


def test_a_finished_run_is_refused_after_an_edit(
    finished_run, smoke, tmp_path, monkeypatch, capsys
):
    words = train_mlm, *smoke, "--output_dir", shutil.copytree(finished_run, tmp_path / "run")
    edit(monkeypatch)
    said = refusal(capsys, *words)
    assert "other code: ops.py changed" in said and "--overwrite_output_dir" in said
    run_main(*words, "--overwrite_output_dir")
    assert "resumed_from" not in result_of(tmp_path / "run")
    assert run_main(*words) == 0 and "is finished" in capsys.readouterr().err


@pytest.mark.parametrize("edited", [False, True])
def test_a_requeued_job_resumes_only_with_the_same_code(edited, smoke, tmp_path, monkeypatch):
    words = train_mlm, *smoke, "--output_dir", tmp_path, "--overwrite_output_dir", "--export=false"
    run_main(*words, "--exit_steps", 3)
    if edited:
        edit(monkeypatch)
    run_main(*words)
    assert result_of(tmp_path).get("resumed_from") == (None if edited else 3)
    assert "source_changed" not in result_of(tmp_path)


@pytest.mark.slow
def test_a_run_of_two_codes_says_so_in_its_result(smoke, tmp_path, monkeypatch, capsys):
    words = train_mlm, *smoke, "--output_dir", tmp_path, "--export=false"
    run_main(*words, "--exit_steps", 3)
    edit(monkeypatch)
    run_main(*words, "--exit_steps", 6)
    assert "changed since this run began: ops.py. " in capsys.readouterr().err
    run_main(*words)
    assert result_of(tmp_path)["source_changed"] == ["ops.py"]
    assert run_main(*words) == 0
    edit(monkeypatch, "model.py")
    assert "other code: model.py changed" in refusal(capsys, *words)


def test_a_run_that_never_saved_starts_again_after_an_edit(tmp_path, monkeypatch):
    RunFolder(tmp_path, {}, False).close()
    (tmp_path / "metrics.jsonl").touch()
    edit(monkeypatch)
    RunFolder(tmp_path, {}, False).close()
    assert "source_changed" not in json.loads((tmp_path / "run.json").read_text())


def test_an_upgrade_is_no_edit_but_a_later_edit_is(tmp_path, monkeypatch):
    claim(tmp_path, {}, overwrite=True)
    run = json.loads((tmp_path / "run.json").read_text())
    del run["release"]
    (tmp_path / "run.json").write_text(json.dumps(run | {"source": {"ops.py": "as in 0.2"}}))
    assert claim(tmp_path, {}, overwrite=True) and claim(tmp_path, {}, overwrite=True)
    edit(monkeypatch)
    assert not claim(tmp_path, {}, overwrite=True)


def test_the_source_has_the_users_own_modules_and_no_library(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "getfile", lambda _: str(tmp_path / "model.py"))
    files = {"act": "act.py", "mine.act": "mine/act.py", "other": ".venv/lib/other.py"}
    for name, file in files.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__file__ = str(tmp_path / file)
    found = folder_module.source_files().keys()
    assert found & {*files.values()} == {"act.py", "mine/act.py"} and "lmsprint/flags.py" in found


@contextmanager
def read_only(folder):
    """Root ignores permissions, so this thread lays that capability aside meanwhile."""
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    usual, cap_dac_override = (ctypes.c_uint32 * 6)(), 1 << 1
    try:
        for path, mode in modes.items():
            path.chmod(mode & ~0o222)
        if sys.platform == "linux":
            libc.capget(header, usual)
            libc.capset(header, (ctypes.c_uint32 * 6)(usual[0] & ~cap_dac_override, *usual[1:]))
        with pytest.raises(PermissionError):
            (folder / "new").touch()
        yield
    finally:
        if sys.platform == "linux":
            libc.capset(header, usual)
        for path, mode in modes.items():
            path.chmod(mode)


def test_read_only_folders(smoke, tmp_path, capsys):
    run, final = tmp_path / "run", tmp_path / "final"
    words = train_mlm, *smoke, "--num_steps", 1, "--output_dir", run, "--final_output_dir", final
    final.mkdir()
    with read_only(final):
        assert "cannot write --final_output_dir" in refusal(capsys, *words)
    assert not run.exists()
    run_main(*words)
    printed = capsys.readouterr().out
    with read_only(tmp_path):
        assert run_main(*words) == 0 and capsys.readouterr().out == printed
        assert "cannot write" in refusal(capsys, *words[:-2], "--overwrite_output_dir")
        assert "cannot write" in refusal(capsys, *words[:-3], tmp_path / "other")
    assert len(losses(run)) == 1


def test_a_run_tells_its_time_near_its_start(smoke, tmp_path, monkeypatch, capsys):
    now, step = [0.0], train_mlm.train_step

    def taking_time(objective, optimizer, number, batches):
        now[0] += 0.75 if number else 30
        return step(objective, optimizer, number, batches)

    monkeypatch.setattr(train_mlm, "train_step", taking_time)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    run_main(train_mlm, *smoke, "--num_steps", 804, "--exit_steps", 6, "--output_dir", tmp_path)
    told = re.findall("at this pace.*", capsys.readouterr().err)
    assert told == ["at this pace, the other 800 steps will take about 10 minutes of training"]


@pytest.mark.parametrize("base", ["run", "run/model", "link"])
@pytest.mark.parametrize("final", ["run/model", "link"])
def test_the_final_copy_never_replaces_the_base_model(tmp_path, base, final):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/config.json").write_text('{"lmsprint_format_version": 1}')
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    flags = RunFlags(output_dir="new", overwrite_output_dir=True, final_output_dir=tmp_path / final)
    FinalCopy(replace(flags, base_model="owner/another"))
    with pytest.raises(InputError, match="holds the --base_model"):
        FinalCopy(replace(flags, base_model=str(tmp_path / base)))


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


def test_data_that_an_earlier_release_read_otherwise_is_explained(tmp_path):
    claim(tmp_path, {"the training data": "a"})
    with pytest.raises(InputError, match=r"--overwrite_output_dir\. To export [^.]*$"):
        claim(tmp_path, {"the training data": "b"})
    run = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(run | {"release": None}))
    with pytest.raises(InputError, match=r"read it otherwise.*finish the run with that release"):
        claim(tmp_path, {"the training data": "b"})
