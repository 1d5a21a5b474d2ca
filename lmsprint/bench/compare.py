"""Is B a real gain over A? Each is a quoted command, or a folder or glob of finished runs.

    python bench.py compare "python train_mlm.py" "python train_mlm.py --lr_hidden 0.02"
    python bench.py compare runs/before runs/after
    python bench.py compare runs/before runs/after --figure blimp --blimp blimp/data

The verdict is on validation loss, or on any --figure of result.json or of `bench.py score`, by
Welch's t-test at p < 0.01. The ratio of the training times is reported too.
"""

import glob
import importlib.util
import json
import math
import os
import re
import shlex
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmsprint.bench.score import MEAN_OF_TASKS, Score, figures, score, task_folders
from lmsprint.devices import World, start_world
from lmsprint.errors import InputError, say
from lmsprint.files import read_json
from lmsprint.flags import require_positive
from lmsprint.mup.reports import plot, require_installed
from lmsprint.training.launcher import Job, launch

ALPHA = 0.01  # the test's significance level
POWER = 0.8  # the chance of detecting a real gain, for which seeds are counted
MUST_MATCH = [
    "the training data",
    "the validation data",
    "the tokenizer",
    "--valid_tokens",
    "--valid_length",
    "--valid_tails",
    "hardware",
]


@dataclass(frozen=True)
class Compare:
    sides: tuple[str, ...] = ()  # A and B, which may also stand first without this flag
    seeds: int = 3  # runs of each command
    smallest_gain: float = 0.02  # the smallest difference in --figure that is worth more seeds
    output_dir: str | None = None  # for the runs and the plot; name the same folder to add seeds
    figure: str = "val_loss"  # the metric to judge by, such as far_context, blimp or a task's name
    blimp: str | None = None  # BLiMP's files, for --figure blimp
    blimp_pairs: int = Score.blimp_pairs  # sentence pairs to score from each BLiMP paradigm
    tasks: tuple[str, ...] = ()  # folders to fine-tune on, if --figure names a task

    def __post_init__(self) -> None:
        require_positive(self, "smallest_gain")
        if len(self.sides) != 2:
            raise InputError(
                'usage: python bench.py compare "COMMAND A" "COMMAND B", or two folders'
            )
        if self.seeds < 2:
            raise InputError("--seeds must be at least 2, to tell a gain from noise")
        if self.figure.startswith("blimp") != bool(self.blimp):
            raise InputError("--figure blimp and --blimp PATH go together")
        if self.tasks and self.figure not in (names := [*task_folders(self.tasks), MEAN_OF_TASKS]):
            raise InputError(f"with --tasks, --figure takes one of {', '.join(names)}")

    @property
    def home(self) -> Path:
        return Path(self.output_dir or time.strftime("runs/compare-%Y%m%d-%H%M%S")).expanduser()


def welch(a: Sequence[float], b: Sequence[float]) -> tuple[float, float, float]:
    """B's mean minus A's, the half-width of its 99% interval, and the p-value."""
    from scipy import stats

    difference = statistics.fmean(b) - statistics.fmean(a)
    if len(set(a)) == len(set(b)) == 1:  # no variance, for which scipy gives NaN
        return difference, 0.0, float(difference == 0)
    with warnings.catch_warnings(action="ignore"):  # scipy warns if one side has no variance
        test = stats.ttest_ind(b, a, equal_var=False)
    margin = test.confidence_interval(1 - ALPHA).high - difference
    return difference, float(margin), float(test.pvalue)


def seeds_needed(a: Sequence[float], b: Sequence[float], difference: float) -> int:
    """Seeds on each side to detect `difference` four times in five, at the variance seen so far."""
    from scipy import stats

    variance = statistics.variance(a) + statistics.variance(b)
    seeds = max(2, math.floor(variance * (3.4 / difference) ** 2))  # a lower bound, from a z-test
    while True:
        standard_errors = stats.t.ppf([1 - ALPHA / 2, POWER], df=2 * seeds - 2).sum()
        if standard_errors * math.sqrt(variance / seeds) <= difference:
            return seeds
        seeds = max(seeds + 1, math.floor(1.01 * seeds))


def finished_runs(side: str) -> list[Path]:
    places = [side] if os.path.exists(side) else sorted(glob.glob(side))
    patterns = "result.json", "*/result.json"
    results = (sorted(Path(place).glob(pattern)) for place in places for pattern in patterns)
    return [result.parent for found in results for result in found]


def as_command(side: str) -> list[str]:
    try:
        words = shlex.split(side)
    except ValueError as error:
        raise InputError(f"cannot read the command {side!r}: {error}") from None
    if words and words[0].endswith(".py"):
        words.insert(0, sys.executable)
    if not words or not shutil.which(words[0]):
        raise InputError(f"{side!r} is neither a command nor a folder of finished runs")
    given = {word.partition("=")[0].replace("train.", "") for word in words}
    if given & {"--seed", "--output_dir"}:
        raise InputError(f"compare sets --seed and --output_dir itself; take them out of {side!r}")
    return words


def collect(flags: Compare) -> list[list[Path]]:
    """Each side's run folders. Commands take turns, so that both meet the machine's slow spells.
    Each run has the whole machine, since its time counts and its command may use torchrun."""
    folders = [finished_runs(side) for side in flags.sides]
    commands = {i: as_command(side) for i, side in enumerate(flags.sides) if not folders[i]}
    jobs = []
    for seed in range(flags.seeds):
        for i, words in commands.items():
            folders[i].append(flags.home / "AB"[i] / f"seed_{seed}")
            jobs.append(Job([*words, "--seed", str(seed)], folders[i][-1]))
    with closing(launch(jobs, [dict(os.environ)])) as ended:
        for job in ended:
            job.result()  # raises if the run failed
    return folders


def read_run(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json(folder / "run.json")
        run = manifest["identity"] | read_json(folder / "result.json")
        run["recipe"] = json.dumps(
            [manifest["identity"] | {"--seed": None}, manifest.get("source")]
        )
        if "the published corpus" in run:  # a shorter run downloads fewer of its shards
            run["the training data"] = run["the published corpus"]
        return run | {name: float(run[name]) for name in ("val_loss", "train_seconds")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a finished run ({error!r})") from None


def figure_of(folder: Path, flags: Compare, world: World) -> float:
    found = read_json(folder / "result.json")
    if flags.figure not in found and (flags.blimp or flags.tasks or flags.figure == "far_context"):
        checks = {name: getattr(flags, name) for name in ("blimp", "blimp_pairs", "tasks")}
        found = figures(list(score(Score(model=(str(folder),), **checks), world)))
    if not isinstance(found.get(flags.figure), int | float):
        names = ", ".join(name for name, value in found.items() if isinstance(value, float))
        raise InputError(f"{folder} has no figure {flags.figure}; it has {names}")
    return found[flags.figure]


def draw_curves(sides: list[list[Path]], path: Path) -> None:
    """Each run's training and validation loss against its training time."""
    if importlib.util.find_spec("matplotlib") is None:
        return say("to have the loss curves drawn, run `pip install matplotlib`")
    path.parent.mkdir(parents=True, exist_ok=True)
    with plot(path, panels=2) as panels:
        for axes, kind, mark in zip(panels, ("train_loss", "val_loss"), ",.", strict=True):
            for side, folders in enumerate(sides):
                logs = [log for folder in folders for log in folder.glob("metrics.jsonl")]
                for log in logs:
                    lines = map(json.loads, log.read_text().splitlines())
                    points = [(line["train_seconds"], line[kind]) for line in lines if kind in line]
                    style = dict(color=f"C{side}", marker=mark, linewidth=0.7, alpha=0.7)
                    label = "AB"[side] if log == logs[0] else None
                    axes.plot(*zip(*points, strict=True), label=label, **style)
            axes.set(xlabel="seconds of training", title=kind)
    say(f"drew {path}")


def compare(flags: Compare) -> Iterator[dict[str, Any]]:
    require_installed("scipy")
    flags = replace(flags, output_dir=str(flags.home))
    folders = collect(flags)
    sides = [[read_run(folder) for folder in side] for side in folders]
    for given, runs in zip(flags.sides, sides, strict=True):
        seeds = [run.get("--seed") for run in runs]
        if len(set(seeds)) < max(2, len(seeds)):
            raise InputError(
                f"{given} has runs with the seeds {seeds}; it needs two or more, all different"
            )
        if len({run["recipe"] for run in runs}) > 1:
            raise InputError(
                f"the runs of {given} differ in settings or code, not only in the seed"
            )
    draw_curves(folders, flags.home / "compare.png")
    with start_world() as world:
        a, b = ([figure_of(folder, flags, world) for folder in side] for side in folders)
    times = [[run["train_seconds"] for run in runs] for runs in sides]
    figure = flags.figure.removeprefix("val_")
    for name, values, seconds in zip("AB", (a, b), times, strict=True):
        yield {
            "side": name,
            "seeds": len(values),
            figure: statistics.fmean(values),
            "its deviation": statistics.stdev(values),
            "seconds": statistics.fmean(seconds),
            "their deviation": statistics.stdev(seconds),
        }
    difference, margin, p = welch(a, b)
    lower_is_better = bool(re.search("loss|seconds|perplexity|error|mse", figure))
    verdict, more = f"{'B' if (difference < 0) == lower_is_better else 'A'} is better", 0
    if p >= ALPHA:
        needed = seeds_needed(a, b, max(abs(difference), flags.smallest_gain))
        fewest = int(abs(difference) > flags.smallest_gain)  # a large gap is worth one more seed
        verdict, more = "equal within noise", max(fewest, needed - min(len(a), len(b)))
    every = [run for runs in sides for run in runs]
    if differing := [name for name in MUST_MATCH if len({str(run.get(name)) for run in every}) > 1]:
        verdict = f"void: the runs differ in {', '.join(differing)}"
    time_a, time_b = map(statistics.fmean, times)
    yield {
        "verdict": verdict,
        f"{figure}, B - A": difference,
        "99% interval": [difference - margin, difference + margin],
        "p": p,
        "more seeds needed": more,
        "time, B / A": time_b / time_a if all(times[0]) else None,
    }
