import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile

from helpers import ROOT


def test_the_wheel_runs_outside_the_checkout(tmp_path, smoke):
    """Its environment borrows the dependencies from this one, and sees nothing of the checkout."""
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words, status=0, cwd=tmp_path):
        done = subprocess.run(
            list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr[-3000:]
        return done.stdout

    run(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation",
        "--no-index", source,
    )  # fmt: skip
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "lmsprint"
    }
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
    lmsprint, flags = tmp_path / "env/bin/lmsprint", [*smoke, "--num_steps", 2, "--export", "false"]

    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"
    two = json.loads(run(*torchrun, "-m", "lmsprint", "train_mlm", *flags))
    run(lmsprint, "init", "my scripts")
    assert {path.name for path in tmp_path.glob("my scripts/*")} == {
        path.name for path in ROOT.glob("*.py")
    }
    one = json.loads(run(python, "train_mlm.py", *flags, cwd=tmp_path / "my scripts"))
    assert abs(one["val_loss"] - two["val_loss"]) < 1e-3 and two["hardware"].startswith("2 x")
    (tmp_path / "my scripts/model.py").write_text("# mine")
    run(lmsprint, "init", "my scripts", status=2)
    assert (tmp_path / "my scripts/model.py").read_text() == "# mine"
    assert "--train_bpe" in run(lmsprint, "prepare", "--help")
    run(lmsprint, "model", status=2)
