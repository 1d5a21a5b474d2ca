"""slurm.sh against stand-ins for Slurm's commands and for torchrun."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT

# Like torchrun, it would die of a USR1, passes TERM on, and fails if its rank does.
TORCHRUN = """rank & rank=$!
trap 'kill -TERM $rank' TERM
while kill -0 $rank 2>/dev/null; do wait $rank; done
wait $rank"""
RANK = """import os, pathlib, signal, sys, time
def save(number, _):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.3)
    pathlib.Path("saved").touch()
    sys.exit(int(os.environ["STATUS"]))
signal.signal(signal.SIGUSR1, save), signal.signal(signal.SIGTERM, save)
pathlib.Path("training").touch()
time.sleep(30)"""


@pytest.mark.parametrize(
    ("signals", "status", "requeued"),
    [
        ([signal.SIGUSR1], 138, True),
        ([signal.SIGUSR1], 0, False),  # it finished in time
        ([signal.SIGTERM], 143, False),
        ([signal.SIGUSR1, signal.SIGTERM], 138, False),  # cancelled while it saves
    ],
)
@pytest.mark.slow
def test_the_ranks_save_and_only_its_own_signal_requeues(tmp_path, signals, status, requeued):
    stand_ins = {
        "srun": 'echo $$ > step; exec "$@"',
        "scancel": 'kill -s "${1#--signal=}" $(cat step)',
        "scontrol": 'echo "$@" > asked',
        "torchrun": TORCHRUN,
        "rank": f"exec {sys.executable} -S rank.py",
    }
    (tmp_path / "rank.py").write_text(RANK)
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | dict(
        PATH=f"{tmp_path}:{os.environ['PATH']}", PYTHON="torchrun", STATUS=str(status),
        SLURM_JOB_ID="7", SLURM_JOB_NUM_NODES="1", SLURMD_NODENAME="127.0.0.1",
    )  # fmt: skip
    with subprocess.Popen([ROOT / "slurm.sh", "train_mlm.py"], env=env, cwd=tmp_path) as job:
        while job.poll() is None and not (tmp_path / "training").exists():
            time.sleep(0.02)
        for number in signals:
            job.send_signal(number)
    assert job.returncode == status and (tmp_path / "saved").exists()
    assert [path.read_text() for path in tmp_path.glob("asked")] == ["requeue 7\n"] * requeued


def test_it_asks_for_the_memory_that_exclusive_does_not_grant():
    lines = (ROOT / "slurm.sh").read_text().partition("\nset ")[0].splitlines()
    assert "--mem=0" in [line.split()[1] for line in lines if line.startswith("#SBATCH")]
