"""Time and memory of training steps, and tables that set ours beside a baseline's."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from lmsprint.devices import World

Name = TypeVar("Name")
Results = Iterator[dict[str, Any]]  # the rows of a table
SIDES = ["lmsprint", "transformers"]
REPEATS = {"cpu": 1, "cuda": 10}  # steps that are timed together, as one turn


class Contestant(Protocol):
    path: str  # how it runs: precision, compilation, attention

    def step(self) -> int:
        """Loads data and takes an optimizer step. Returns the step's tokens, or its examples."""

    def held_bytes(self) -> int:
        """The memory that stays allocated between steps."""


def seconds(action: Callable[[], object], world: World, repeats: int = 1) -> float:
    """The mean time of one call."""
    world.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    world.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(
    actions: Mapping[Name, Callable[[], object]], world: World, rounds: int, repeats: int = 1
) -> dict[Name, list[float]]:
    """Seconds a call, in each round. Taking turns spreads a machine's slow spells evenly."""
    times: dict[Name, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action, world, repeats))
    return times


def peak_bytes(contestant: Contestant, world: World) -> int:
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


def take_turns(
    sides: Sequence[Any], world: World, rounds: int, repeats: int
) -> tuple[np.ndarray, np.ndarray]:
    """The mean size of a step, and its seconds. Both are (sides, rounds)."""
    sizes: list[list[int]] = [[] for _ in sides]

    def step(i: int) -> None:
        sizes[i].append(sides[i].step())

    times = interleaved({i: partial(step, i) for i in range(len(sides))}, world, rounds, repeats)
    mean_sizes = np.reshape(sizes, (len(sides), rounds, repeats)).mean(axis=2)
    return mean_sizes, np.array([*times.values()])


def two_rows(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Our row and the baseline's. A column with only one value is ours alone."""
    return [{name: own[i] for name, own in columns.items() if i < len(own)} for i in range(2)]


def median_and_range(values: Any) -> dict[str, float]:
    least, median, most = np.quantile(values, [0, 0.5, 1]).tolist()
    return {"median": median, "min": least, "max": most}


def ratios(above: Any, below: Any) -> dict[str, float]:
    """The median and range of the ratios within each round."""
    return median_and_range(np.divide(above, below))
