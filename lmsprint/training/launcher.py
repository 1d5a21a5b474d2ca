"""Runs training commands, each in a process of its own. Recipes resume by themselves, so launching
the same list again continues where it stopped."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmsprint.errors import InputError, RunError, say
from lmsprint.files import read_json


class Diverged(RunError):
    """A run's loss or weights stopped being finite."""


@dataclass
class Job:
    command: Sequence[str]  # without --output_dir
    folder: Path  # its --output_dir
    status: int | None = None  # its exit status, once it has ended

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def result(self) -> dict[str, Any]:
        """Raises the run's own error, if it did not finish."""
        if self.status == 0 and (path := self.folder / "result.json").exists():
            return read_json(path)
        lines = self.log.read_text(errors="replace").strip().splitlines() or [""]
        messages = [line for line in lines if line.startswith("error: ")]
        error = (messages or lines)[-1].removeprefix("error: ")
        failure: type[Exception] = Diverged if error.startswith("non-finite") else RunError
        if self.status == 2:
            failure = InputError
        raise failure(f"the run in {self.folder} did not finish ({error}); see {self.log}")


def each_gpu() -> list[dict[str, str]]:
    """For each GPU, the environment that shows only that GPU. Without any, one for the CPU."""
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [
        os.environ | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in visible.split(",")[:count] or [""]
    ]


def launch(jobs: Iterable[Job], environments: list[dict[str, str]]) -> Generator[Job, None, None]:
    """Runs one job at a time in each environment, and yields each job as it ends. Ctrl-C, SIGTERM
    and closing the generator stop the running jobs, which save a checkpoint first."""
    waiting, free = deque(jobs), deque(environments)
    running: dict[subprocess.Popen[bytes], tuple[Job, dict[str, str]]] = {}
    usual_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        while waiting or running:
            while waiting and free:
                job, env = waiting.popleft(), free.popleft()
                say(f"running {job.folder}")
                job.log.parent.mkdir(parents=True, exist_ok=True)
                command = [*job.command, "--output_dir", str(job.folder)]
                with job.log.open("wb") as log:
                    running[subprocess.Popen(command, stdout=log, stderr=log, env=env)] = job, env
            time.sleep(0.02)
            for process in [process for process in running if process.poll() is not None]:
                job, env = running.pop(process)
                job.status = process.returncode
                free.append(env)
                yield job
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
        signal.signal(signal.SIGTERM, usual_handler)
