import sys
from contextlib import closing

import pytest
import torch

from lmsprint.errors import InputError, RunError
from lmsprint.training.launcher import Diverged, Job, each_gpu, launch

START = """import os, pathlib, signal, sys, time
folder, gpu = pathlib.Path(sys.argv[-1]), os.environ["CUDA_VISIBLE_DEVICES"]
folder.mkdir()
"""
FINISH = "(folder / 'result.json').write_text('{\"gpu\": \"%s\"}' % gpu)"


def job(folder, code):
    return Job([sys.executable, "-c", START + code], folder)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    return each_gpu()


@pytest.mark.parametrize(("visible", "expected"), [("", ["0", "1"]), ("5,3", ["5", "3"])])
def test_each_environment_shows_one_gpu(two_gpus, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [env["CUDA_VISIBLE_DEVICES"] for env in each_gpu()] == expected


def test_each_gpu_takes_one_run_at_a_time(tmp_path, two_gpus):
    alone = f"(lock := folder.parent / gpu).mkdir(); time.sleep(0.2); lock.rmdir(); {FINISH}"
    jobs = [job(tmp_path / f"run_{i}", alone) for i in range(5)]
    gpus = [each.result()["gpu"] for each in launch(jobs, two_gpus)]
    assert len(gpus) == 5 and set(gpus) == {"5", "3"}


@pytest.mark.parametrize(
    ("code", "failure", "message"),
    [
        ("print('error: bad flag\\nmore'); sys.exit(2)", InputError, r"\(bad flag\); see .*a.log"),
        ("1 / 0", RunError, "ZeroDivisionError"),
        ("sys.exit('error: non-finite loss')", Diverged, "non-finite"),
        ("pass", RunError, "did not finish"),
    ],
)
def test_a_run_with_no_valid_result_says_why(tmp_path, two_gpus, code, failure, message):
    (ended,) = launch([job(tmp_path / "a", code)], two_gpus)
    with pytest.raises(failure, match=message) as raised:
        ended.result()
    assert raised.type is failure


def test_stopping_lets_running_jobs_save_and_starts_no_other(tmp_path, two_gpus):
    saves = """signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / 'saved').touch()))
(folder / 'ready').touch(); time.sleep(60)"""
    waits = "while not (folder.parent / 'a/ready').exists(): time.sleep(0.01)"
    jobs = [job(tmp_path / "a", saves), job(tmp_path / "b", waits), job(tmp_path / "c", FINISH)]
    with closing(launch(jobs, two_gpus)) as ended:
        assert next(ended) is jobs[1]
    assert (tmp_path / "a/saved").exists() and not (tmp_path / "c").exists()
