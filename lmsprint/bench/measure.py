"""Time and memory of training steps, and the table that sets ours beside a baseline's."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from lmsprint.bench.ours import Recipe
from lmsprint.devices import World

Results = Iterator[dict[str, Any]]  # the rows of a table
REPEATS = {"cpu": 1, "cuda": 10}  # steps that are timed together, as one turn
UNTIMED_STEPS = 2  # of `side_by_side`: a warm-up, and one whose memory is measured


class Contestant(Protocol):
    def step(self) -> float:
        """Loads data and takes an optimizer step. Returns its tokens, without padding."""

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
    actions: Sequence[Callable[[], object]], world: World, rounds: int, repeats: int = 1
) -> np.ndarray:
    """(actions, rounds) seconds a call. Taking turns spreads a machine's slow spells evenly."""
    return np.array([[seconds(x, world, repeats) for x in actions] for _ in range(rounds)]).T


def median_and_range(values: Any) -> dict[str, float]:
    least, median, most = np.quantile(values, [0, 0.5, 1]).tolist()
    return {"median": median, "min": least, "max": most}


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
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events)
    return contestant.held_bytes() + max(itertools.accumulate(size for _, size in changes))


def matmul_ceiling(ours: Recipe) -> float:
    """FLOP/s of the best of several large square matmuls. A tiny model's test gets small ones."""
    best, device, on_cpu = 0.0, ours.world.device, min(2048, 8 * ours.model.config.model_dim)
    for size in (4096, 8192) if device.type == "cuda" else (on_cpu // 2, on_cpu):
        x = torch.randn(size, size, device=device).to(ours.model.backend.dtype)
        times = interleaved([partial(F.linear, x, x.clone())], ours.world, rounds=4, repeats=3)
        best = max(best, 2 * size**3 / float(times.min()))
    return best


def side_by_side(name: str, ours: Recipe, peer: Any, rounds: int, repeats: int = 0) -> Results:
    """Our row and the baseline's. Speeds are for one device."""
    world, sides, tokens = ours.world, (ours, peer), list[float]()
    repeats = repeats or REPEATS[world.device.type]
    for side in sides:  # a first step allocates the optimizer's state, which would count twice
        side.step()
    memory = [peak_bytes(side, world) for side in sides]
    ceiling = matmul_ceiling(ours)
    turns = [partial(lambda side: tokens.append(side.step()), side) for side in sides]
    times = interleaved(turns, world, rounds, repeats)
    speeds = np.reshape(tokens, (rounds, 2, repeats)).mean(axis=2).T / times
    ceiling = max(ceiling, matmul_ceiling(ours))
    flops = float(np.median(speeds[0])) * ours.flops_per_token(range(ours.steps_taken))
    ours_only = {
        "times the peer": median_and_range(speeds[0] / speeds[1]),
        "of its memory": memory[0] / memory[1],
        "of the ceiling": flops / ceiling,
        "ceiling GFLOP/s": ceiling / 1e9,
    }
    for i, model in enumerate(["lmsprint", "transformers"]):
        row = {"recipe": name, "length": ours.flags.row_length, "batch": ours.flags.batch_size}
        row["model"] = model
        row |= {"tokens/s": median_and_range(speeds[i]), "peak MiB": memory[i] / 2**20}
        yield row | ({} if i else ours_only) | {"path": sides[i].path}
