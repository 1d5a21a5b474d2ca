"""Run a command with every combination of some flags' values, one run to a GPU, and find the best.

    python bench.py sweep "python train_mlm.py --minutes 1" --lr_hidden 0.005 0.01 0.02
    python bench.py sweep "python train_mlm.py --minutes 1" --num_layers 2 3 --mlp relu2 geglu

Any flag that is not listed below is an axis of the grid. The same command resumes a sweep, and a
larger grid extends it. Each point is one seed, so let `compare` confirm the winner.
"""

import math
import os
import shlex
import shutil
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from lmsprint.bench import commands
from lmsprint.bench.measure import Results
from lmsprint.errors import InputError, say
from lmsprint.files import locked
from lmsprint.training import grid, reports
from lmsprint.training.launcher import Job, each_gpu

LONGER = 1.25  # a best run that trained this much longer than another is remarked on


@dataclass(frozen=True)
class Sweep:
    command: tuple[str, ...] = ()  # the quoted command, which may stand first without this flag
    figure: str = "val_loss"  # the figure of result.json to choose by
    output_dir: str | None = None  # by default a folder in runs/ for this command and this code


def as_number(word: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            if math.isfinite(kind(word)):
                return kind(word)
    return word


def sweep(flags: Sweep, axes: Mapping[str, list[str]]) -> Results:
    if len(flags.command) != 1 or not axes or not all(axes.values()):
        raise InputError('usage: python bench.py sweep "COMMAND" --FLAG A B ...; see --help')
    command, figure = commands.read_command(flags.command[0]), flags.figure
    values = {flag: [*dict.fromkeys(map(as_number, words))] for flag, words in axes.items()}
    key = commands.digest(command.text, command.flags, command.code_digest())
    home = reports.report_folder(flags.output_dir or f"runs/sweep_{key}")
    diff = reports.changes(command.code)

    def job_of(point: grid.Point) -> Job:
        words = command.with_flags(**{"export": command.flags.get("export", False)} | point)
        return Job(words, home / quote(grid.run_name(point), safe=""))

    # A command that starts its own ranks gets the whole machine.
    has_ranks = any("torchrun" in word or "torch.distributed" in word for word in command.launcher)
    points, finished, runs = grid.points_of(values), [], list[grid.Point]()
    environments = [dict(os.environ)] if has_ranks else each_gpu()
    with locked(home), closing(grid.run_points(points, job_of, environments)) as ended:
        for point, folder, result in ended:
            runs.append(point | {figure: None, "diverged": result is None})
            if result is not None:
                finished.append(run := commands.read_run(folder))
                commands.require_same_validation(finished)
                runs[-1] |= {name: run[name] for name in ("steps", "train_seconds")}
                runs[-1][figure] = commands.figure_in(run, figure)
                shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    runs.sort(key=lambda run: points.index({flag: run[flag] for flag in axes}))
    yield from runs
    if not finished:
        raise InputError("every run diverged; try lower learning rates")

    best_of = min if commands.lower_is_better(figure) else max
    best = best_of((run for run in runs if not run["diverged"]), key=lambda run: run[figure])
    chosen = shlex.join(word for flag in axes for word in (f"--{flag}", str(best[flag])))
    verdict, edges = f"best: {chosen}", grid.edges(best, runs, list(axes))
    verdict += "".join(f"; --{flag} is at the edge of the grid" for flag in edges)
    verdict += "; but a run LEAKS" * any(run.get("leak") for run in finished)
    if best["train_seconds"] > LONGER * min(run["train_seconds"] for run in finished):
        say("the best run trained longer than another; --minutes in the command evens the times")
    with reports.plot(home / "sweep.png", len(axes)) as panels:
        for panel, flag in zip(panels, axes, strict=True):
            label = "the best over the other flags" if len(axes) > 1 else ""
            grid.draw_curves(panel, {label: runs}, flag, figure, best_of)
    say(f"drew {home / 'sweep.png'}")
    last = {"best_command": f"{command.text} {chosen}", figure: best[figure], "verdict": verdict}
    figures = last | {"best figure": best[figure], "runs": runs}
    entry = dict(commands=[command.text], figures=figures, folder=str(home))
    reports.add_to_ledger(command.code, "HEAD", diff, verdict=verdict, **entry)
    yield last | {"details": {"edges": edges}}
