"""Train every width at every learning rate, one run on each GPU at a time, and find the best.

The flags of training apply too. The same command resumes a sweep, and a larger grid extends it.
"""

import itertools
import json
import math
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.files import locked, read_json, write_json
from lmsprint.flags import Command
from lmsprint.mup.reports import plot, read_report, report_folder, write_report
from lmsprint.originals import mu_scaling, trainer
from lmsprint.training.launcher import Job, each_gpu, launch
from lmsprint.training.run import run_identity
from model import ModelConfig

REPORT = "sweep.json"
DEFAULT_WIDTHS = 4  # from the base width up, each twice the last; `fit` needs four
REFUSED = {
    **dict.fromkeys(
        ["base_model", "final_output_dir", "hf_model_name"], "it trains many new models"
    ),
    **dict.fromkeys(["tensorboard_dir", "wandb_id"], "its runs would write over each other"),
    **dict.fromkeys(
        ["per_device_train_batch_size", "gradient_accumulation_steps"],
        "each run has one device, so give the whole step as --batch_size, in tokens",
    ),
}
ADAMW_RATES = tuple(1e-3 * 2.0**k for k in range(-1, 5))
MUON_RATES = tuple(0.0025 * 2.0**k for k in range(6))
RATE_FLAGS = "learning_rate", "lr_hidden"
Point = dict[str, Any]  # one point of the grid: the flags that it sets


@dataclass(frozen=True)
class Sweep:
    widths: tuple[int, ...] = ()  # model widths; by default 1, 2, 4 and 8 times muP's base width
    learning_rates: tuple[float, ...] = ()  # to try: AdamW's, or Muon's with --optimizer muon
    initializer_ranges: tuple[float, ...] = ()  # values of --initializer_range to try
    output_mults: tuple[float, ...] = ()  # values of --output_mult to try
    baseline: bool = False  # also run the whole grid without muP

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if isinstance(values, tuple) and 0 in values:
                raise InputError(f"--{name} must all be greater than 0")

    def axes(self, given: Mapping[str, Any], uses_muon: bool) -> dict[str, Sequence[float]]:
        """The values to try, by flag. A learning rate among the training flags is not swept."""
        by_role = given.keys() & {"optimizer", "lr_embed", "lr_head", "lr_scalar"}
        muon = uses_muon and (by_role or not self.learning_rates)
        fixed = any(map(given.get, RATE_FLAGS))
        usual = () if fixed else MUON_RATES if muon else ADAMW_RATES
        axes = {
            "lr_hidden" if muon else "learning_rate": self.learning_rates or usual,
            "initializer_range": self.initializer_ranges,
            "output_mult": self.output_mults,
        }
        for flag in (flag for flag, values in axes.items() if values and flag in given):
            raise InputError(f"--{flag} is an axis of the grid; give only the list")
        return {flag: sorted(set(values)) for flag, values in axes.items() if values}


def run_name(point: Point) -> str:
    return "-".join(f"{flag}_{value}".lower() for flag, value in point.items())


def run_points(
    points: Sequence[Point], script: Path, given: Mapping[str, Any], home: Path
) -> Generator[Point, None, None]:
    """Yields each point with its outcome, as its run ends."""
    jobs, by_folder = [], {home / run_name(point): point for point in points}
    for folder, point in by_folder.items():
        if (folder / "result.json").exists():  # it ended just before the sweep was stopped
            yield point | outcome(folder)
            continue
        config = folder.with_name(f"{folder.name}.json")
        write_json(config, {"export": False, **given, **point, "overwrite_output_dir": True})
        jobs.append(Job([sys.executable, str(script), str(config)], folder))
    with closing(launch(jobs, each_gpu())) as ended:
        for job in ended:
            if job.diverged:
                yield by_folder[job.folder] | {"diverged": True, "val_loss": None}
            else:
                job.require_finished()
                yield by_folder[job.folder] | outcome(job.folder)


def outcome(folder: Path) -> dict[str, Any]:
    """A run that ends worse than it began has diverged too, though its loss is finite."""
    result = read_json(folder / "result.json")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first = next((line["train_loss"] for line in lines if "train_loss" in line), math.inf)
    kept = {name: result[name] for name in ("val_loss", "parameters", "steps", "train_seconds")}
    return kept | {"diverged": result["val_loss"] > first}


def best_runs(runs: Sequence[Point], axes: Sequence[str]) -> list[Point]:
    """For each width, with and without muP. `edges` names the flags that are at the grid's end."""
    best = []
    for use_mup, width in sorted({(run["use_mup"], run["model_dim"]) for run in runs}):
        tried = [r for r in runs if (r["use_mup"], r["model_dim"]) == (use_mup, width)]
        own = [run for run in tried if not run["diverged"]]
        what = f"width {width}{'' if use_mup else ' without muP'}"
        if not own:
            say(f"warning: every run of {what} diverged; try lower learning rates")
            continue
        run = min(own, key=lambda run: run["val_loss"])
        grids = {flag: sorted({run[flag] for run in tried}) for flag in axes}
        edges = [f for f, grid in grids.items() if grid[1:] and run[f] in (grid[0], grid[-1])]
        say(f"{what}: loss {run['val_loss']:.4f}" + "".join(f", --{f} {run[f]:g}" for f in axes))
        for flag in edges:
            say(f"warning: the best --{flag} lies at the edge of the grid; extend the grid")
        best.append(run | {"edges": edges})
    return best


def draw(runs: Sequence[Point], axis: str, path: Path) -> None:
    """Each point is the best over the other axes. A cross at the top is a diverged run."""
    kinds = sorted({run["use_mup"] for run in runs}, reverse=True)
    finite = sorted(run["val_loss"] for run in runs if not run["diverged"]) or [0.0]
    with plot(path, len(kinds), xscale="log") as panels:
        for axes, use_mup in zip(panels, kinds, strict=True):
            for width in sorted({run["model_dim"] for run in runs}):
                own = [r for r in runs if (r["use_mup"], r["model_dim"]) == (use_mup, width)]
                ranked = sorted((r for r in own if not r["diverged"]), key=lambda r: -r["val_loss"])
                losses = dict(sorted({run[axis]: run["val_loss"] for run in ranked}.items()))
                (line,) = axes.plot([*losses], [*losses.values()], ".-", label=f"width {width}")
                for run in ranked[-1:]:
                    axes.plot(run[axis], run["val_loss"], "o", color=line.get_color())
                for value in {run[axis] for run in own} - set(losses):
                    axes.plot(value, finite[-1], "x", color=line.get_color())
            grid = sorted({run[axis] for run in runs})
            axes.set_xticks(grid, [f"{value:g}" for value in grid])
            axes.set_xticks([], minor=True)
            axes.set(xlabel=axis, title="muP" if use_mup else "standard")
        panels[0].set(ylabel="validation loss")


def earlier_runs(path: Path, identity: Mapping[str, Any], overwrite: bool) -> list[Point] | None:
    """None for a fresh start. A requeued job repeats --overwrite_output_dir, and keeps its runs."""
    if not path.exists():
        return None
    try:
        old, new = read_report(path), json.loads(json.dumps(identity))
        ignored = Command("", {}, originals=[mu_scaling.ORIGINAL, trainer.ORIGINAL]).ignored
        names = {*old["identity"], *new} - {f"--{name}" for name in ignored}  # 0.2 recorded some
        differ = sorted(k for k in names if old["identity"].get(k) != new.get(k))
        if not differ and not (overwrite and "best" in old):
            return list(old["runs"])
    except (ValueError, KeyError, TypeError):
        differ = ["its file format"]
    if overwrite:
        return None
    raise InputError(
        f"{path} is of another sweep, which differs in {', '.join(differ)}. Choose another "
        "--output_dir, or add --overwrite_output_dir"
    )


def sweep(
    own: Sweep,
    flags: Any,  # of training
    given: Mapping[str, Any],
    configs: Sequence[ModelConfig],
    digests: Mapping[str, str],
    script: Path,
) -> int:
    axes = own.axes(given, flags.uses_muon)
    grid: dict[str, Sequence[Any]] = {
        "use_mup": [True, False] if own.baseline else [configs[0].use_mup],
        "model_dim": [config.model_dim for config in configs],
        **axes,
    }
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    folder = report_folder(flags.output_path)
    identity = run_identity(given, digests) | {
        "--preset": flags.preset,
        "--exit_steps": flags.exit_steps,
        "the axes": list(axes),
    }
    with locked(folder):
        runs = earlier_runs(folder / REPORT, identity, flags.overwrite_output_dir)
        for name in ("result.json", "run.json") if runs is None else ():
            for stale in folder.glob(f"use_mup_*/{name}"):
                stale.unlink()
        runs = runs or []
        write_report(folder / REPORT, {"identity": identity, "runs": runs})
        waiting = [p for p in points if not any(p.items() <= run.items() for run in runs)]
        say(f"{len(waiting)} of {len(points)} runs are to do, {len(each_gpu())} at a time")
        with closing(run_points(waiting, script, given, folder)) as ended:
            for run in ended:
                runs.append(run)
                write_report(folder / REPORT, {"identity": identity, "runs": runs})
                loss = "diverged" if run["diverged"] else f"{run['val_loss']:.4f}"
                say(f"{run_name({flag: run[flag] for flag in grid})}: {loss}")
    best = best_runs(runs, list(axes))
    write_report(folder / REPORT, {"identity": identity, "runs": runs, "best": best})
    draw(runs, next(iter(axes), "model_dim"), folder / "sweep.png")
    say(f"wrote {REPORT} and sweep.png in {folder}")
    print(json.dumps({"best": best}))
    return 0 if best else 1
