"""Train every width at every learning rate, one run on each GPU at a time, and find the best.

It takes the flags of training too. The same command resumes it, and a larger grid extends it.
"""

import itertools
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmsprint.errors import InputError, RunError, say
from lmsprint.files import locked, read_json, write_json
from lmsprint.flags import Command
from lmsprint.mup.reports import plot, read_report, report_folder, write_report
from lmsprint.originals import mu_scaling, trainer
from lmsprint.training.run import run_identity
from model import ModelConfig

REPORT = "sweep.json"
DEFAULT_WIDTHS = 4  # from the base width up, each twice the last; a fit needs as many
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
Point = dict[str, Any]  # the flags of one run that the grid sets


@dataclass(frozen=True)
class Sweep:
    widths: tuple[int, ...] = ()  # by default the base width, doubled three times
    learning_rates: tuple[float, ...] = ()  # AdamW's, or with --optimizer muon, Muon's
    initializer_ranges: tuple[float, ...] = ()  # a further axis of the grid
    output_mults: tuple[float, ...] = ()  # and another
    baseline: bool = False  # run the grid without muP too

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if isinstance(values, tuple) and 0 in values:
                raise InputError(f"--{name} must all be greater than 0")

    def axes(self, given: Mapping[str, Any], uses_muon: bool) -> dict[str, Sequence[float]]:
        """By the flag that each sets. A rate that is given leaves no axis of rates."""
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


class Launcher:
    """Each run is the training script in a process of its own, which sees one GPU."""

    def __init__(self, script: Path, given: Mapping[str, Any], folder: Path):
        self.script, self.given, self.folder = script, given, folder
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = torch.cuda.device_count()
        gpus = (visible.split(",") if visible else [str(i) for i in range(count)])[:count]
        self.free = queue.SimpleQueue[str]()
        for gpu in gpus or [""]:
            self.free.put(gpu)
        self.slots = self.free.qsize()
        self.running: set[subprocess.Popen[bytes]] = set()
        self.stopped = threading.Event()

    def run(self, point: Point) -> dict[str, Any]:
        if ((folder := self.folder / run_name(point)) / "result.json").exists():
            return point | outcome(folder)  # it ended just before the sweep was stopped
        gpu = self.free.get()
        flags, log = (folder.with_name(f"{folder.name}.{kind}") for kind in ("json", "log"))
        place = {"output_dir": str(folder), "overwrite_output_dir": True}
        write_json(flags, {"export": False, **self.given, **point, **place})
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [sys.executable, str(self.script), str(flags)],
                    stdout=output,
                    stderr=output,
                    env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                )
            self.running.add(process)
            if self.stopped.is_set():
                process.terminate()
            status = process.wait()
            self.running.discard(process)
        finally:
            self.free.put(gpu)
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        if status == 1 and last.startswith("error: non-finite"):
            return point | {"diverged": True, "val_loss": None}
        if status:
            failure = InputError if status == 2 else RunError
            raise failure(f"a run failed ({last.removeprefix('error: ')}); see {log}")
        return point | outcome(folder)

    def stop(self) -> None:
        """The runs save, and the same command resumes them."""
        self.stopped.set()
        for process in list(self.running):
            process.terminate()


def outcome(folder: Path) -> dict[str, Any]:
    """A run that ends worse than it began has diverged too, though its loss is finite."""
    result = read_json(folder / "result.json")
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first = next((line["train_loss"] for line in lines if "train_loss" in line), math.inf)
    kept = {name: result[name] for name in ("val_loss", "parameters", "steps", "train_seconds")}
    return kept | {"diverged": result["val_loss"] > first}


def best_runs(runs: Sequence[Point], axes: Sequence[str]) -> list[Point]:
    """For each width, with and without muP. `edges` names the flags whose best may lie beyond."""
    best = []
    for use_mup, width in sorted({(run["use_mup"], run["model_dim"]) for run in runs}):
        tried = [r for r in runs if (r["use_mup"], r["model_dim"]) == (use_mup, width)]
        own = [run for run in tried if not run["diverged"]]
        what = f"width {width}{'' if use_mup else ' without muP'}"
        if not own:
            say(f"warning: every run of {what} diverged; try lower rates")
            continue
        run = min(own, key=lambda run: run["val_loss"])
        grids = {flag: sorted({run[flag] for run in tried}) for flag in axes}
        edges = [f for f, grid in grids.items() if grid[1:] and run[f] in (grid[0], grid[-1])]
        say(f"{what}: loss {run['val_loss']:.4f}" + "".join(f", --{f} {run[f]:g}" for f in axes))
        for flag in edges:
            say(f"warning: that --{flag} lies at the edge of the grid; extend it")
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
        differ = ["its form"]
    if overwrite:
        return None
    raise InputError(
        f"{path} is of another sweep, which differs in {', '.join(differ)}. Choose another "
        "--output_dir, or add --overwrite_output_dir"
    )


def run_all(launcher: Launcher, points: Sequence[Point]) -> Generator[Point, None, None]:
    """As they end. Ctrl-C and SIGTERM stop the runs, which save."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with ThreadPoolExecutor(launcher.slots) as pool:
        try:
            for done in as_completed([pool.submit(launcher.run, point) for point in points]):
                yield done.result()
        finally:
            launcher.stop()
            pool.shutdown(cancel_futures=True)
            signal.signal(signal.SIGTERM, earlier)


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
        launcher = Launcher(script, given, folder)
        say(
            f"{len(waiting)} of {len(points)} runs are to do, {launcher.slots} at a time, in "
            f"{folder}"
        )
        with closing(run_all(launcher, waiting)) as ended:
            for run in ended:
                runs.append(run)
                write_report(folder / REPORT, {"identity": identity, "runs": runs})
                loss = "diverged" if run["diverged"] else f"{run['val_loss']:.4f}"
                say(f"{run_name({flag: run[flag] for flag in grid})}: {loss}")
    best = best_runs(runs, list(axes))
    write_report(folder / REPORT, {"identity": identity, "runs": runs, "best": best})
    draw(runs, next(iter(axes), "model_dim"), folder / "sweep.png")
    print(json.dumps({"best": best}))
    return 0 if best else 1
