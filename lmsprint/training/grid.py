"""A grid of runs, for muP's sweep and bench.py's. A point is the flags that it sets, and a run is
a point with its figures."""

import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from lmsprint.errors import say
from lmsprint.training.launcher import Diverged, Job, launch

Point = dict[str, Any]


def points_of(grid: Mapping[str, Sequence[Any]]) -> list[Point]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def run_name(point: Point) -> str:
    return "-".join(f"{flag}_{value}".lower() for flag, value in point.items())


def run_points(
    points: Sequence[Point], job_of: Callable[[Point], Job], environments: list[dict[str, str]]
) -> Generator[tuple[Point, Path, dict[str, Any] | None], None, None]:
    """As each run ends: its point, its folder, and its result, which is None if it diverged."""
    jobs = list(map(job_of, points))
    with closing(launch(jobs, environments)) as ended:
        for job in ended:
            try:
                result = job.result()
            except Diverged:
                result = None
            point = points[jobs.index(job)]
            outcome = f"loss {result.get('val_loss', math.nan):.4f}" if result else "diverged"
            say(f"{run_name(point)}: {outcome}")
            yield point, job.folder, result


def edges(best: Point, runs: Sequence[Point], axes: Sequence[str]) -> list[str]:
    """The numeric flags whose best value ends the grid. No grid can be extended below 0."""
    found = []
    for flag in axes:
        grid = {run[flag] for run in runs}
        numeric = len(grid) > 1 and not any(isinstance(value, str) for value in grid)
        if numeric and best[flag] != 0 and best[flag] in (min(grid), max(grid)):
            say(f"warning: the best --{flag} lies at the edge of the grid; extend the grid")
            found.append(flag)
    return found


def draw_curves(
    axes: Any, curves: Mapping[str, Sequence[Point]], flag: str, figure: str, best_of: Any = min
) -> None:
    """Each curve's best figure at each value of `flag`. A cross at the top is a diverged run."""
    grid = list(dict.fromkeys(run[flag] for runs in curves.values() for run in runs))
    if not any(isinstance(value, str) for value in grid):
        grid.sort()
    for label, runs in curves.items():
        finite = [run for run in runs if not run["diverged"]]
        at = [[run[figure] for run in finite if run[flag] == value] for value in grid]
        curve = {place: best_of(figures) for place, figures in enumerate(at) if figures}
        (line,) = axes.plot([*curve], [*curve.values()], ".-", label=label)
        if curve:
            place = best_of(curve, key=curve.get)
            axes.plot(place, curve[place], "o", color=line.get_color())
        for place in {grid.index(run[flag]) for run in runs} - set(curve):
            at_top = axes.get_xaxis_transform()  # y runs from 0 to 1
            axes.plot(place, 0.97, "x", color=line.get_color(), transform=at_top)
    axes.set_xticks(range(len(grid)), map(str, grid))
    axes.set(xlabel=flag, ylabel=figure, xlim=(-0.3, len(grid) - 0.7))
