"""Installed copies. Each environment borrows the dependencies from this one, and no more."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from helpers import ROOT

PIP_FLAGS = "--no-deps", "--no-index", "--no-build-isolation"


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


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.slow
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

    assert not list(tmp_path.glob("env/lib/*/site-packages/lmsprint*.pth"))
    unseen = "import importlib.util; print(*map(importlib.util.find_spec, ['model', 'data']))"
    assert run(python, "-c", unseen, cwd=tmp_path) == "None None"

    for name in ("model.py", "lmsprint/training/run.py"):
        original = (mine / name).read_text()
        (mine / name).write_text("# mine")
        run(lmsprint, "init", "my scripts", status=2, cwd=tmp_path)
        assert (mine / name).read_text() == "# mine"
        (mine / name).write_text(original)
    assert "--train_bpe" in run(lmsprint, "prepare", "--help", cwd=tmp_path)
    run(lmsprint, "model", status=2, cwd=tmp_path)


def test_speedrun_installs_what_the_readmes_commands_need():
    (extra,) = re.findall(r'install.sh" (\w+)', (ROOT / "speedrun.sh").read_text())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    names = {re.match(r"\w+", package)[0] for package in extras[extra]}
    assert names >= {"matplotlib", "scipy", "transformers"}
