"""Installed copies. Each environment borrows the dependencies from this one, and no more."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest
from helpers import ROOT, ROUNDING, losses
from store import STORED, words_of

PIP_FLAGS = "--no-deps", "--no-index", "--no-build-isolation"
# An old name comes first, and needs no torch. It prints the file that answered.
OLD_PROGRAM = "import errors, lmsprint.errors as new; assert errors is new; print(new.__file__)"


def run(*words, cwd, status=0, **env):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | env
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr[-3000:]
    return done.stdout.strip()


def checkout_and_python(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "tests", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=ignored)
    venv.create(folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return folder / "source", folder / "env/bin/python"


def check_old_names(python, tree, package, elsewhere):
    """They answer wherever `tree` is on the path, from `package`, and nowhere else."""
    expected = str(package / "errors.py")
    (tree / "mine.py").write_text(OLD_PROGRAM)
    assert run(python, tree / "mine.py", cwd=elsewhere) == expected
    (tree / "mine.py").unlink()
    assert run(python, "-c", OLD_PROGRAM, cwd=tree) == expected
    assert run(python, "-c", OLD_PROGRAM, cwd=elsewhere, PYTHONPATH=str(tree)) == expected
    inserted = f"import sys; sys.path.insert(0, {str(tree)!r}); {OLD_PROGRAM}"
    assert run(python, "-c", inserted, cwd=elsewhere) == expected
    dotted = "from lmsprint.scripts import errors; print(errors.__file__)"
    assert run(python, "-c", dotted, cwd=tree) == expected
    unseen = (
        "import importlib.util, sys; print('lmsprint' in sys.modules); import lmsprint; "
        "print(*map(importlib.util.find_spec, ['errors', 'layers', 'model']))"
    )
    assert run(python, "-c", unseen, cwd=elsewhere) == "False\nNone None None"


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url_runs_outside_the_checkout(tmp_path, smoke):
    source, python = checkout_and_python(tmp_path)
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m a"):
        run("git", *words.split(), cwd=source)
    address = f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", *PIP_FLAGS, "--ignore-installed", address, cwd=tmp_path)
    shutil.rmtree(source)
    words = "train_mlm", *smoke, "--num_steps", 2, "--export", "false"
    assert json.loads(run(tmp_path / "env/bin/lmsprint", *words, cwd=tmp_path))["steps"] == 2


def test_the_wheel_runs_outside_the_checkout(tmp_path, smoke):
    source, python = checkout_and_python(tmp_path)
    run(sys.executable, "-m", "pip", "wheel", *PIP_FLAGS, source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "lmsprint"
    }
    run(python, "-m", "pip", "install", *PIP_FLAGS, "--ignore-installed", wheel, cwd=tmp_path)
    lmsprint, flags = tmp_path / "env/bin/lmsprint", [*smoke, "--num_steps", 2, "--export", "false"]

    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"
    two = json.loads(run(*torchrun, "-m", "lmsprint", "train_mlm", *flags, cwd=tmp_path))
    run(lmsprint, "init", "my scripts", cwd=tmp_path)
    mine = tmp_path / "my scripts"
    assert {path.relative_to(mine) for path in mine.rglob("*.*")} == {
        path.relative_to(ROOT) for path in (*ROOT.glob("*.py"), *ROOT.glob("lmsprint/**/*.py"))
    }
    one = json.loads(run(python, "train_mlm.py", *flags, cwd=mine))
    assert abs(one["val_loss"] - two["val_loss"]) < 1e-3 and two["hardware"].startswith("2 x")

    (installed,) = tmp_path.glob("env/lib/*/site-packages/lmsprint")
    check_old_names(python, source, source / "lmsprint", tmp_path)
    check_old_names(python, mine, mine / "lmsprint", tmp_path)
    check_old_names(python, installed / "scripts", installed, tmp_path)
    old = tmp_path / "init of 0.1"  # has every module as a file, and no package
    old.mkdir()
    for name in ("model", "ops", "errors"):
        (old / f"{name}.py").write_text("print(__file__)")
    assert run(python, "-c", "import errors", cwd=old) == str(old / "errors.py")
    # 0.1's architecture.py imported no other file: it needed no place on sys.path, and no model.py.
    (tmp_path / "model.py").write_text("raise SystemExit('the user has one too')")
    alone = "import lmsprint.scripts.architecture as a, layers; print(a is layers, a.__file__)"
    assert run(python, "-c", alone, cwd=tmp_path) == f"True {installed}/scripts/model.py"

    for name in ("model.py", "lmsprint/training/run.py"):
        original = (mine / name).read_text()
        (mine / name).write_text("# mine")
        run(lmsprint, "init", "my scripts", status=2, cwd=tmp_path)
        assert (mine / name).read_text() == "# mine"
        (mine / name).write_text(original)
    assert "--train_bpe" in run(lmsprint, "prepare", "--help", cwd=tmp_path)
    run(lmsprint, "model", status=2, cwd=tmp_path)


def test_the_old_recipe_trains_as_it_did_in_an_editable_checkout(tmp_path):
    source, python = checkout_and_python(tmp_path)
    editable = *PIP_FLAGS, "--ignore-installed", "--editable", source
    run(python, "-m", "pip", "install", *editable, cwd=tmp_path)
    check_old_names(python, source, source / "lmsprint", tmp_path)
    shutil.copytree(STORED / "0.1/shards", tmp_path / "shards")
    recipe = shutil.copyfile(STORED / "0.1/train_mlm.py.txt", source / "my_recipe.py")
    run(python, recipe, *words_of("mlm"), "--output_dir", "mlm", cwd=tmp_path)
    for name in ("train_loss", "val_loss"):
        stored = dict(losses(STORED / "0.1/mlm", name))
        assert dict(losses(tmp_path / "mlm", name)) == pytest.approx(stored, abs=ROUNDING)
    assert (tmp_path / "mlm/model/model.safetensors").exists()
