"""How bench.py takes a contestant's time and memory, or a command's result."""

import itertools
import shlex
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from lmsprint.devices import World
from lmsprint.errors import InputError, RunError
from lmsprint.files import read_json
from lmsprint.training.folder import SOURCE_CHANGED

Name = TypeVar("Name")
REPEATS = {"cpu": 1, "cuda": 10}  # steps in a turn


class Contestant(Protocol):
    num_steps: int
    path: str

    def step(self) -> int:
        """Load data, and take the next optimizer step. Returns its tokens on all ranks."""

    def held_bytes(self) -> int:
        """What stays allocated between steps."""


def seconds(action: Callable[[], object], world: World, repeats: int = 1) -> float:
    """For one call."""
    world.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    world.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(
    actions: Mapping[Name, Callable[[], object]], world: World, rounds: int, repeats: int = 1
) -> dict[Name, list[float]]:
    """Seconds a call. Taking turns spreads a machine's slow spells over all the actions."""
    times: dict[Name, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action, world, repeats))
    return times


def peak_bytes(contestant: Any, world: World) -> int:
    """The most tensor memory that a step holds at once, weights and optimizer state included."""
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contestant.step()
        return contestant.held_bytes() + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        contestant.step()
    assert profile.kineto_results is not None
    changes = sorted(
        (e.start_ns(), e.nbytes())
        for e in profile.kineto_results.events()
        if e.name() == "[memory]"
    )
    return contestant.held_bytes() + max(itertools.accumulate(size for _, size in changes))


def finished_run(
    words: Sequence[str], seed: int, folder: Path, environment: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Runs or resumes a recipe's command, and returns its result.json."""
    command = [*words, "--seed", str(seed), "--output_dir", str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if done.returncode or not (folder / "result.json").exists():
        failure = InputError if done.returncode == 2 else RunError
        raise failure(f"{shlex.join(command)} did not finish:\n{done.stderr[-2000:].strip()}")
    if SOURCE_CHANGED in done.stderr:
        raise InputError(f"{folder} was run with other code; choose another --output_dir")
    return read_json(folder / "result.json")


def median_and_range(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def ratios(above: Any, below: Any) -> dict[str, float]:
    """Turn by turn."""
    return median_and_range(np.divide(above, below).tolist())
