"""Release 0.1's imports, in this process. test_package.py tries them in installed copies."""

import importlib
import json
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT
from store import STORED

import model
import optim
from lmsprint import errors
from lmsprint.old_names import MODULES, MOVED, Finder
from lmsprint.training.optimizer_flags import gentle_rate


def test_every_module_of_the_release_is_the_same_object_under_both_names():
    pinned = json.loads((STORED / "0.1/interface.json").read_text())
    at_root = {path.stem for path in ROOT.glob("*.py")}
    assert {name.split(".")[0] for name in pinned} - at_root <= MODULES.keys()
    assert len(MODULES.keys() | at_root) == 88
    for old, new in MODULES.items():
        assert importlib.import_module(old) is importlib.import_module(new)
        assert sys.modules[old].__spec__.name == new


def test_old_pickles_load():
    assert pickle.loads(b"carchitecture\nModelConfig\n.") is model.ModelConfig
    assert type(pickle.loads(b"cerrors\nInputError\n(Vwhy\ntR.")) is errors.InputError


def test_a_name_that_left_a_module_is_found_there():
    """A root file needs `__getattr__ = moved_from(...)` for this."""
    rows = [(old, name, home) for old, names, home in MOVED for name in names.split()]
    for old, name, home in rows:
        there, here = map(importlib.import_module, (old, home))
        assert getattr(there, name) is vars(here)[name]
    only_imported = """checkpoint.RunError modeling_lmsprint.Block predict.unpadded_batch
        tasks.Signed tasks.require_positive tasks.TableFlags"""
    assert set(only_imported.split()) <= {f"{old}.{name}" for old, name, _ in rows}


def test_a_star_brings_the_names_that_left_but_not_their_new_neighbours():
    names = {}
    exec("from optim import *", names)
    assert (names["gentle_rate"], names["Optimizer"]) == (gentle_rate, optim.Optimizer)
    assert not [name for name in names if name.startswith("_") and name != "__builtins__"]
    with pytest.raises(AttributeError, match=r"'lmsprint\.hf\.weights' has no attribute 'upload'"):
        importlib.import_module("weights").upload  # noqa: B018
    assert "upload" in vars(importlib.import_module("hub"))


def write_files(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")


TREE = "tree/model.py tree/ops.py tree/lmsprint/old_names.py"


@pytest.mark.parametrize(
    ("name", "files", "path", "winner"),
    [
        ("tables", "", "tree", "alias"),
        ("tables", "", "mine", None),
        ("tables", "mine/tables.py", "mine tree", "mine/tables.py"),
        ("tables", "mine/tables.py", "tree mine", "alias"),
        ("tables", "tree/tables.py", "tree", "tree/tables.py"),
        ("shards", "mine/shards/a.bin", "mine tree", "alias"),
        ("shards", "tree/shards/a.bin", "tree", "alias"),
        ("shards", "mine/shards/__init__.py", "mine tree", "mine/shards/__init__.py"),
        ("shards", "mine/shards/__init__.py", "tree mine", "alias"),
        ("tables", "mine/model.py mine/ops.py", "mine", None),
        ("tables", "site/model.py site/lmsprint/old_names.py", "site", None),
    ],
)
def test_a_users_module_wins_or_loses_as_against_the_old_file(
    tmp_path, monkeypatch, name, files, path, winner
):
    def found_in(root, files):
        write_files(root, files)
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, name, raising=False)
            patch.setattr(sys, "path", [str(root / folder) for folder in path.split()])
            spec = find_spec(name)
        if spec and type(spec.loader).__name__ == Finder.__name__:  # the .pth has its own class
            return "alias"
        return spec and str(Path(spec.origin).relative_to(root))

    assert found_in(tmp_path / "new", f"{TREE} {files}") == winner
    as_before = f"tree/{name}.py" if winner == "alias" else winner
    assert found_in(tmp_path / "old", f"tree/{name}.py {files}") == as_before
