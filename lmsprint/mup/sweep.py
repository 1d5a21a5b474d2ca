"""Train every width at every learning rate, one run on each GPU at a time, and find the best.

The flags of training apply too. The same command resumes a sweep, and a larger grid extends it.
"""

import json
import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.files import locked, write_json
from lmsprint.flags import Command
from lmsprint.originals import mu_scaling, trainer
from lmsprint.training.grid import Point, draw_curves, edges, points_of, run_name, run_points
from lmsprint.training.launcher import Job, each_gpu
from lmsprint.training.reports import (
    add_to_ledger,
    changes,
    logged,
    plot,
    read_report,
    report_folder,
    write_report,
)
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


def outcome(folder: Path, result: dict[str, Any] | None) -> dict[str, Any]:
    """A run that ends worse than it began has diverged too, though its loss is finite."""
    if result is None:
        return {"diverged": True, "val_loss": None}
    first = next((loss for _, loss in logged(folder, "train_loss")), math.inf)
    kept = {name: result[name] for name in ("val_loss", "parameters", "steps", "train_seconds")}
    return kept | {"diverged": result["val_loss"] > first}


def by_width(runs: Sequence[Point], use_mup: bool) -> dict[str, list[Point]]:
    widths: dict[str, list[Point]] = {}
    for run in sorted(runs, key=lambda run: run["model_dim"]):
        if run["use_mup"] == use_mup:
            name = f"width {run['model_dim']}{'' if use_mup else ' without muP'}"
            widths.setdefault(name, []).append(run)
    return widths


def best_runs(runs: Sequence[Point], axes: Sequence[str]) -> Iterator[Point]:
    """For each width, with and without muP. `edges` names the flags that are at the grid's end."""
    for name, tried in (by_width(runs, False) | by_width(runs, True)).items():
        if not (finite := [run for run in tried if not run["diverged"]]):
            say(f"warning: every run of {name} diverged; try lower learning rates")
            continue
        run = min(finite, key=lambda run: run["val_loss"])
        say(f"{name}: loss {run['val_loss']:.4f}" + "".join(f", --{f} {run[f]:g}" for f in axes))
        yield run | {"edges": edges(run, tried, axes)}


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
    points, folder = points_of(grid), report_folder(flags.output_path)
    diff = changes(script.parent)
    identity = run_identity(given, digests) | {
        "--preset": flags.preset,
        "--exit_steps": flags.exit_steps,
        "the axes": list(axes),
    }

    def job_of(point: Point) -> Job:
        config = folder / f"{run_name(point)}.json"
        write_json(config, {"export": False, **given, **point, "overwrite_output_dir": True})
        return Job([sys.executable, str(script), str(config)], folder / run_name(point))

    with locked(folder):
        runs = earlier_runs(folder / REPORT, identity, flags.overwrite_output_dir)
        for stale in folder.glob("use_mup_*/run.json") if runs is None else ():
            stale.unlink()  # or an unfinished run of the replaced sweep would resume
        runs = runs or []
        write_report(folder / REPORT, {"identity": identity, "runs": runs})
        waiting = [p for p in points if not any(p.items() <= run.items() for run in runs)]
        say(f"{len(waiting)} of {len(points)} runs are to do, {len(each_gpu())} at a time")
        with closing(run_points(waiting, job_of, each_gpu())) as ended:
            for point, place, result in ended:
                runs.append(point | outcome(place, result))
                write_report(folder / REPORT, {"identity": identity, "runs": runs})
    best = list(best_runs(runs, list(axes)))
    write_report(folder / REPORT, {"identity": identity, "runs": runs, "best": best})
    kinds = sorted({run["use_mup"] for run in runs}, reverse=True)
    with plot(folder / "sweep.png", len(kinds)) as panels:
        for panel, use_mup in zip(panels, kinds, strict=True):
            draw_curves(panel, by_width(runs, use_mup), next(iter(axes), "model_dim"), "val_loss")
    verdict = ", ".join(run_name({flag: run[flag] for flag in grid}) for run in best) or "none"
    entry = dict(commands=[shlex.join(sys.argv)], figures={"best": best}, folder=str(folder))
    add_to_ledger(script.parent, "HEAD", diff, verdict=f"best: {verdict}", **entry)
    say(f"wrote {REPORT} and sweep.png in {folder}")
    print(json.dumps({"best": best}))
    return 0 if best else 1
