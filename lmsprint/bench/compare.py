"""Is a change a real gain? A is the baseline, and B has the change.

    python bench.py compare "python train_mlm.py"                    # the last commit, your edits
    python bench.py compare "python train_mlm.py" --against main     # any git revision
    python bench.py compare "python train_mlm.py" "python train_mlm.py --lr_hidden 0.02"
    python bench.py compare runs/before runs/after                   # folders of finished runs

A's command sets the length of a run, and B gets as many steps as fill the same training time. Pairs
of runs are added until B is better, worse or no gain, or until --seeds are spent.
"""

import glob
import itertools
import math
import operator
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lmsprint.__main__ import scripts_folder
from lmsprint.bench import verdict
from lmsprint.bench.commands import (
    Quoted,
    Run,
    differing,
    digest,
    edited,
    figure_in,
    lower_is_better,
    read_command,
    read_run,
    require_same_validation,
)
from lmsprint.bench.measure import Results
from lmsprint.bench.score import MEAN_OF_TASKS, Score, task_folders
from lmsprint.bench.verdict import FIRST_LOOK, Gain
from lmsprint.errors import InputError, RunError, say
from lmsprint.files import locked, read_json
from lmsprint.flags import Positive
from lmsprint.training import reports
from lmsprint.training.folder import logged_settings
from lmsprint.training.launcher import Diverged, Job, launch
from lmsprint.training.reports import git
from lmsprint.training.run import default_preset

Judged = tuple[str, Gain | None, float | None]  # the verdict, the gain, and B's time over A's
KEPT = Path("runs/baselines")
LENGTHS = "num_steps", "epochs", "min_epochs", "minutes", "train_samples"
CPU_MINUTES = 0.3  # of a pretraining run at the cpu preset, if its command gives no length
REHEARSAL_STEPS = 30
VALIDATIONS = 6  # in the runs of the first two seeds, for the picture
# A winner may have trained this much longer: where we set the steps, and in finished runs.
MOST_LONGER = {"set": 1.25, "finished": 1.02}
LOSSES = "train_loss", "val_loss"
DIFF_LINES = 200  # to print


@dataclass(frozen=True)
class Compare:
    sides: tuple[str, ...] = ()  # one command, or A and B; they may stand first without this flag
    against: str | None = None  # the git revision that runs A; for one command, the last commit
    equal: Literal["time", "steps"] = "time"  # what the sides get the same of
    roofline: bool = False  # also give each side's estimated time for a step on an H100
    seeds: int = verdict.SEEDS  # the most pairs of runs
    # a smaller gain is `no gain`; by default twice the deviation of A's runs
    smallest_gain: Positive[float | None] = None
    output_dir: str | None = None  # for B's runs and the plot; name the same folder to add seeds
    figure: str = "val_loss"  # the metric to judge by, such as far_context, blimp or a task's name
    blimp: str | None = None  # BLiMP's files, for --figure blimp
    blimp_pairs: int = Score.blimp_pairs  # sentence pairs to score from each BLiMP paradigm
    tasks: tuple[str, ...] = ()  # folders to fine-tune on, if --figure names a task

    def __post_init__(self) -> None:
        if len(self.sides) not in (1, 2):
            raise InputError('usage: python bench.py compare "COMMAND" [--against REVISION]')
        if self.seeds < 2:
            raise InputError("--seeds must be at least 2, to tell a gain from noise")
        if self.judges_time and self.equal == "time":
            raise InputError(f"--figure {self.figure} measures time itself; add --equal steps")
        if self.figure.startswith("blimp") != bool(self.blimp):
            raise InputError("--figure blimp and --blimp PATH go together")
        if self.tasks and self.figure not in (names := [*task_folders(self.tasks), MEAN_OF_TASKS]):
            raise InputError(f"with --tasks, --figure takes one of {', '.join(names)}")

    @property
    def scoring(self) -> list[str]:
        """The flags of `bench.py score`, if the figure is none that a run reports itself."""
        if self.blimp:
            return ["--blimp", self.blimp, "--blimp_pairs", str(self.blimp_pairs)]
        return ["--tasks", *self.tasks] if self.tasks else []

    @property
    def judges_time(self) -> bool:
        return "second" in self.figure or self.figure == "mfu"

    @property
    def sign(self) -> int:
        return -1 if lower_is_better(self.figure) else 1


# ------------------------------ A side, and its runs


@dataclass
class Side:
    flags: Compare
    label: str
    quoted: Quoted | None = None  # without a command, its runs are finished ones
    runs: list[Run] = field(default_factory=list)
    code: Any = None  # whatever tells its code from other code
    cost: dict[str, float] = field(default_factory=dict)  # by the roofline
    failed: bool = False

    @property
    def command(self) -> Quoted:
        assert self.quoted is not None
        return self.quoted

    @property
    def code_folder(self) -> Path:
        return self.quoted.code if self.quoted else scripts_folder()

    @property
    def figures(self) -> list[float]:
        return [run["figure"] for run in self.runs]

    def launch(self, folder: Path, index: int, steps: int | None, **wanted: Any) -> None:
        """With the whole machine, and from the start, since its time counts. `index` counts seeds
        from the command's own. The flags `wanted` hold unless the command gives them."""
        wanted["export"] = bool(self.flags.scoring)
        own = {name: value for name, value in wanted.items() if name not in self.command.flags}
        if steps:
            own |= dict.fromkeys(LENGTHS) | {"num_steps": steps}
        words = self.command.with_flags(seed=int(self.command.number("seed") or 0) + index, **own)
        shutil.rmtree(folder, ignore_errors=True)
        (job,) = launch([Job(words, folder)], [dict(os.environ)])
        if job.status:
            self.failed = True
            job.result()  # raises the run's error
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)

    def train(self, folder: Path, index: int, steps: int | None, validations: int = 0) -> Run:
        """Tuning chooses its weights by its validations, so only pretraining's are changed."""
        free = steps and is_pretraining(self.command) and not self.flags.judges_time
        every = (validations and math.ceil(steps / validations)) if steps and free else None
        self.launch(folder, index, steps, valid_loss_every=every)
        return read_run(folder)

    def seconds_now(self, kept: Run, index: int, scratch: Path) -> float:
        """What a kept run would take today, from a repeat of its first quarter."""
        quarter = math.ceil(kept["steps"] / 4)
        self.launch(scratch, index, kept["steps"], exit_steps=quarter)
        now, then = (reports.logged(Path(x), "train_loss") for x in (scratch, kept["folder"]))
        shutil.rmtree(scratch)
        return kept["train_seconds"] * now[-1][0] / then[len(now) - 1][0]

    def bench(self, name: str, *words: str, after: Sequence[str] = ()) -> dict[str, Any]:
        """The figures from a command of this side's own bench.py."""
        script = str(self.code_folder / "bench.py")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "figures.json")
            line = [sys.executable, script, name, *words, "--json", str(path), *after]
            if status := subprocess.run(line, stdout=subprocess.DEVNULL, check=False).returncode:
                failure = InputError if status == 2 else RunError
                raise failure(f"`bench.py {name}` failed for {self.label}; its message is above")
            return read_json(path)

    def scored(self, run: Run) -> Run:
        scoring = self.flags.scoring
        figures = self.bench("score", run["folder"], *scoring) if scoring else run
        return run | {"figure": figure_in(figures, self.flags.figure)}

    def roofline_ms(self) -> float:
        recipe = Path(self.command.launcher[-1]).stem.removeprefix("train_")
        words = "--recipe", recipe, "--ranks", "8" if is_pretraining(self.command) else "1"
        after = ["--", *self.command.words, "--compile", "true"]
        return self.bench("roofline", *words, "--assemble", "false", after=after)["roofline_ms"]


def is_pretraining(command: Quoted) -> bool:
    return Path(command.launcher[-1]).name.startswith("train_")


def at_revision(command: Quoted, revision: str, copy: Path) -> Quoted:
    """The command with its script, and its config file, from a copy of that revision."""
    script = Path(command.launcher[-1])
    top = git(command.code, "rev-parse", "--show-toplevel").strip()
    if script.suffix != ".py" or not top:
        raise InputError(
            "to compare with a revision, name a script in a git repository, as in "
            '"python train_mlm.py". Without git, give two commands'
        )
    if not (commit := git(command.code, "rev-parse", "--verify", f"{revision}^{{commit}}").strip()):
        raise InputError(f"git knows no commit {revision} in {top}; see `git log`")
    git(Path(top), "archive", "--output", str(copy / "code.tar"), commit)
    subprocess.run(["tar", "-xf", "code.tar"], cwd=copy, check=True)

    def then(name: str) -> Path:
        return copy / os.path.relpath(Path(name).resolve(), top)

    if not then(str(script)).is_file():
        raise InputError(f"{revision} has no {script}; commit the baseline first")
    words = list(command.words)
    for i, word in enumerate(words):
        is_config = (i == 0 or words[i - 1] == "--config") and then(word).is_file()
        if is_config and Path(word).resolve().is_relative_to(top):
            words[i] = str(then(word))
    # Without this path, a script in a subfolder would import the working tree's package.
    path = os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")]))
    launcher = ["env", f"PYTHONPATH={path}", *command.launcher[:-1], str(then(str(script)))]
    return Quoted(command.text, launcher, words)


def read_side(flags: Compare, text: str) -> Side:
    places = [text] if os.path.exists(text) else sorted(glob.glob(text))
    patterns = "result.json", "*/result.json"
    results = [x for place in places for p in patterns for x in sorted(Path(place).glob(p))]
    if not results:
        command = read_command(text)
        exits = command.flags.keys() & {"exit_steps", "exit_minutes"}
        if exits or command.number("num_steps") == 0:
            raise InputError(f"{text!r} stops early; give it only a length, such as --minutes 1")
        return Side(flags, text, command)
    runs = [read_run(result.parent) for result in results]
    if len(set(seeds := [run.get("--seed") for run in runs])) < max(2, len(seeds)):
        raise InputError(f"{text} has the seeds {seeds}; it needs two or more, all different")
    settings = {name for run in runs for name in run if name.startswith(("--", "the "))}
    if all(run.get("--minutes") for run in runs):
        settings.discard("--num_steps")
    if any("source_changed" in run for run in runs):
        raise InputError(f"a run of {text} was resumed with other code; run it again")
    if names := differing(runs, sorted(settings - {"--seed"})) + edited(runs):
        raise InputError(f"the runs of {text} differ in {', '.join(names)}, not only in the seed")
    return Side(flags, text, runs=runs)


def require_comparable(runs: Sequence[Run], equal: str) -> None:
    require_same_validation(runs)
    if names := differing(runs, ["the training data", "hardware"][: 2 if equal == "time" else 1]):
        raise InputError(f"the runs differ in {' and '.join(names)}; give both sides the same")
    tokens = [run.get("tokens", 0) for run in runs]
    if equal == "steps" and (differing(runs, ["steps"]) or max(tokens) > 1.1 * min(tokens)):
        raise InputError("--equal steps needs runs of as many steps and tokens; drop that flag")


# ------------------------------ Pairs of runs


def pace(run: Run) -> float:
    return run["train_seconds"] / run["steps"]


def is_near(seconds: float, others: float) -> bool:
    return max(seconds, others) <= MOST_LONGER["set"] * min(seconds, others)


class Pairs:
    """Adds runs to both sides, a seed at a time.

    A machine's speed drifts, so only times that were taken side by side are ever compared. Each
    pair's times set B's steps in the next pair. An error of timing is then noise in one pair, which
    the interval counts, and never a bias in all of them. A kept run of A gives its figure, which
    does not depend on the machine's speed, and a repeat of its start gives its present time.
    """

    def __init__(self, a: Side, b: Side, home: Path):
        """Rehearses both sides, which finds bad flags, leaks and unequal validations early."""
        self.a, self.b, self.flags = a, b, a.flags
        short = math.ceil(min(REHEARSAL_STEPS, (a.command.number("num_steps") or math.inf) / 3))
        try:
            self.first_b = b.train(home / "rehearsal_B", 0, short)
        except Diverged:  # which counts against B only if A does not diverge
            a.train(home / "rehearsal_A", 0, short)
            raise
        first_a = a.train(home / "rehearsal_A", 0, short)
        require_comparable([first_a, self.first_b], self.flags.equal)
        self.first_a = first_a if self.flags.judges_time else a.scored(first_a)
        self.slower = pace(self.first_b) / pace(first_a)  # B's time for a step, over A's
        versions = logged_settings(home / "rehearsal_A").get("versions")
        for name in "AB":
            shutil.rmtree(home / f"rehearsal_{name}")

        def key(side: Side, first: Run) -> str:
            facts = {name: x for name, x in first.items() if name.startswith(("--", "the "))}
            facts |= {"hardware": first["hardware"], "exports": bool(self.flags.scoring)}
            code = side.code, side.command.code_digest(), versions
            return digest(code, side.command.text, side.command.flags, facts)

        self.kept = (home if self.flags.judges_time else KEPT) / key(a, first_a)
        scoring = self.flags.equal, self.flags.figure, self.flags.scoring
        self.own = home / f"B_{digest(self.kept.name, key(b, self.first_b), scoring)}"
        self.kept.mkdir(parents=True, exist_ok=True)
        self.longer: list[float] = []  # log(B's time / A's), of each pair that was timed
        if (self.own / "pairs.json").exists():
            stored = reports.read_report(self.own / "pairs.json")
            a.runs, b.runs, self.longer, self.slower = stored["state"]

    def train_baseline(self, folder: Path, index: int, validations: int) -> Run:
        """As long as A's first run was, or else as A's command asks."""
        command = self.a.command
        minutes, steps = command.number("minutes"), command.number("num_steps")
        is_cpu = command.flags.get("preset", default_preset()) == "cpu" and is_pretraining(command)
        if index > 0:
            minutes, steps = None, self.a.runs[0]["steps"]
        elif is_cpu and not command.flags.keys() & set(LENGTHS):
            say(f"the command gives no length, so each run trains for --minutes {CPU_MINUTES}")
            minutes = CPU_MINUTES
        if not minutes:
            return self.a.train(folder, index, math.ceil(steps) if steps else None, validations)
        run = self.first_a
        for _ in range(2):  # a rehearsal is short, so a stall can double its time
            run = self.a.train(folder, index, math.ceil(60 * minutes / pace(run)), validations)
            if is_near(run["train_seconds"], 60 * minutes):
                break
        return run

    @property
    def slope(self) -> float:
        """Roughly what e times the steps are worth, from A's rehearsal and its first run."""
        short, full = self.first_a, self.a.runs[0]
        times = max(1.0, abs(math.log(full["steps"] / short["steps"])))
        return abs(full["figure"] - short["figure"]) / times

    @property
    def gains(self) -> list[float]:
        pairs = zip(self.a.figures, self.b.figures, strict=True)
        return [self.flags.sign * (b - a) for a, b in pairs]

    def add(self) -> None:
        a, b, index = self.a, self.b, len(self.a.runs)
        folder, validations = self.kept / f"seed_{index}", VALIDATIONS * (index < 2)
        if is_kept := (folder / "run.json").exists() and read_json(folder / "run.json")["finished"]:
            say(f"A's run is kept in {folder}")
            run_a = read_run(folder)
        else:
            run_a = self.train_baseline(folder, index, validations)
            self.require_unchanged(run_a, self.first_a)
        steps, is_timed = run_a["steps"], self.flags.equal == "time"
        seconds = None if is_kept else run_a["train_seconds"]
        a.runs.append(a.scored(run_a))
        for _ in range(2):  # one pair of very unequal times would widen the interval for good
            own_steps = max(1, round(steps / self.slower)) if is_timed else steps
            run_b = b.train(self.own / f"seed_{index}", index, own_steps, validations)
            self.require_unchanged(run_b, self.first_b)
            require_comparable([run_a, run_b], self.flags.equal)
            b.runs[index:] = [b.scored(run_b)]
            if seconds is None and not self.needs_timing():
                break
            seconds = seconds or a.seconds_now(run_a, index, self.own / "timing_A")
            self.slower = pace(run_b) / (seconds / steps)
            if not is_timed or is_near(run_b["train_seconds"], seconds):
                break
        if seconds:
            self.longer.append(math.log(run_b["train_seconds"] / seconds))
        state = a.runs, b.runs, self.longer, self.slower
        reports.write_report(self.own / "pairs.json", {"state": state})

    def needs_timing(self) -> bool:
        """Not if the times were equal, and even twice the time would not explain any gap."""
        if self.flags.equal == "steps":
            return False
        equal = self.longer and abs(statistics.fmean(self.longer)) < math.log(1.15)
        return not equal or min(map(abs, self.gains)) <= self.slope * math.log(2)

    @staticmethod
    def require_unchanged(run: Run, rehearsal: Run) -> None:
        both = run, rehearsal
        if edited(both) or differing(both, ["the training data", "--batch_size"]):
            shutil.rmtree(run["folder"])
            raise InputError(
                "a run's code, data or batch is not its rehearsal's. Edit nothing while compare "
                "runs, and give --batch_size if it would follow from --epochs"
            )

    def gain(self) -> Gain:
        gain = verdict.paired_gain(self.gains, max(self.flags.seeds, len(self.gains)))
        if self.flags.equal == "steps":
            return gain
        # Neither side gets credit for the time that it had over the other, nor for a rounded step.
        longer, step = statistics.fmean(self.longer), 1 / self.b.runs[-1]["steps"]
        low = gain.low - self.slope * (max(0, longer) + step)
        return Gain(gain.mean, low, gain.high + self.slope * (max(0, -longer) + step))


def judge(a: Side, gain: Gain, time_ratio: float | None, most: float, last_look: bool) -> str:
    """`time_ratio` is B's training time over A's. A winner's may be `most` times longer."""
    flags = a.flags
    smallest = flags.smallest_gain or 2 * statistics.stdev(a.figures)
    word = gain.verdict(smallest, last_look)
    if flags.equal == "time" and time_ratio and word != "undecided":
        side, ratio = ("B", time_ratio) if word == "better" else ("A", 1 / time_ratio)
        if ratio > most:
            return f"undecided: {side} trained {ratio:.2f} times as long"
    return f"{word}{f' over {smallest:.2g}' * (word == 'no gain')} at equal {flags.equal}"


def judge_pairs(a: Side, b: Side, home: Path) -> Judged:
    pairs, budget = Pairs(a, b, home), a.flags.seeds
    with locked(pairs.kept):
        while True:
            if (count := len(a.runs)) >= min(FIRST_LOOK, budget):
                gain = pairs.gain()
                ratio = math.exp(statistics.fmean(pairs.longer)) if pairs.longer else None
                found = judge(a, gain, ratio, MOST_LONGER["set"], count >= budget)
                say(f"{count} seeds: B gains {gain.mean:.4f} ({gain.low:.4f} to {gain.high:.4f})")
                if count >= budget or not found.startswith("undecided"):
                    return found, gain, ratio
            pairs.add()


def judge_finished(a: Side, b: Side, home: Path) -> Judged:
    """Finished runs keep their lengths. A command beside them gets as many seeds."""
    count = len(a.runs or b.runs)
    for side in (a, b):
        folders = (home / f"run_{digest(side.label)}" / f"seed_{i}" for i in range(count))
        side.runs = side.runs or [side.train(x, i, None) for i, x in enumerate(folders)]
    require_comparable(a.runs + b.runs, a.flags.equal)
    a.runs, b.runs = (list(map(side.scored, side.runs)) for side in (a, b))
    gain = verdict.unpaired_gain(*([a.flags.sign * x for x in side.figures] for side in (a, b)))
    time_a, time_b = (sum(run["train_seconds"] for run in s.runs) / len(s.runs) for s in (a, b))
    ratio = time_b / time_a if time_a else None
    most = MOST_LONGER["finished"]
    if "loss" in a.flags.figure:  # a loss never falls by a larger share than the time grows
        most = max(most, 1 + max(gain.low, -gain.high) / max(a.figures + b.figures))
    return judge(a, gain, ratio, most, True), gain, ratio


# ------------------------------ The report


def draw(sides: dict[str, Side], path: Path, title: str) -> None:
    """Each run's losses against its steps' share of the side's time. The first quarter of a run
    is left out, since its steep fall would hide any gap."""
    with reports.plot(path, panels=2, sharey=False) as (left, right):
        for color, (name, side) in zip(("C0", "C1"), sides.items(), strict=True):
            left.plot([], color=color, label=f"{name}: {textwrap.shorten(side.label, 130)}")
            for folder in (Path(run["folder"]) for run in side.runs):
                if not (folder / "metrics.jsonl").exists():
                    continue
                train, valid = (np.array(reports.logged(folder, x)) for x in LOSSES)
                window = max(1, len(train) // 20)
                train = np.lib.stride_tricks.sliding_window_view(train, window, 0).mean(axis=2)
                for axes, points, mark in [(left, train, "-"), (right, valid, ".-")]:
                    share, loss = points[:, 0] / valid[-1, 0], points[:, 1]
                    late, style = share >= 0.25, dict(color=color, linewidth=0.8, alpha=0.7)
                    axes.plot(share[late], loss[late], mark, **style)
        left.set(xlabel="share of the run's training time", ylabel="training loss, smoothed")
        right.set(xlabel="share of the run's training time", ylabel="validation loss")
        left.figure.suptitle(textwrap.shorten(f"B is {title}", 100), fontsize="medium")
        left.figure.legend(loc="outside lower left", frameon=False, fontsize="small")
    say(f"drew {path}")


def remarks(sides: dict[str, Side]) -> Iterator[str]:
    for name, side in sides.items():
        if leak := next((run["leak"] for run in side.runs if run.get("leak")), None):
            yield f"but {name} LEAKS ({leak})"
        if not all("validation_digest" in run for run in side.runs):
            yield f"{name} predates the checks of leaks and of what validation scores"


def flag_rows(a: Side, b: Side) -> Results:
    """The settings by which the sides differ, whether a command or a preset changed them."""
    typed = [side.quoted.flags if side.quoted else {} for side in (a, b)]
    settled = [
        {f"--{name}": own.get(name, "its default") for name in typed[0] | typed[1]}
        | {name: x for run in side.runs[:1] for name, x in run.items() if name.startswith("--")}
        for side, own in zip((a, b), typed, strict=True)
    ]
    shared = settled[0].keys() & settled[1].keys() - {"--num_steps"}
    for name in differing(settled, sorted(shared)):
        yield {"flag": name, "A": str(settled[0][name]), "B": str(settled[1][name])}


def labels(a: str, b: str, against: str | None) -> list[str]:
    """For two commands: their revisions, and their words from where they first differ."""
    words = a.split(), b.split()
    shared = len([*itertools.takewhile(bool, map(operator.eq, *words))])
    if shared and words[0][shared:] and not words[0][shared].startswith("--"):
        shared -= 1  # a value keeps its flag
    codes = ([against], ["the working tree"]) if against else ([], [])
    rests = (" ".join(code + own[shared:]) for code, own in zip(codes, words, strict=True))
    return [rest or "the command as it is" for rest in rests]


def side_row(name: str, side: Side) -> dict[str, Any]:
    row = {
        "side": name,
        "seeds": len(side.runs),
        side.flags.figure.removeprefix("val_"): statistics.fmean(side.figures),
        "its deviation": statistics.stdev(side.figures),
        "steps": statistics.fmean(run.get("steps", 0) for run in side.runs),
        "seconds": statistics.fmean(run["train_seconds"] for run in side.runs),
    }
    runs = {run["folder"]: run["figure"] for run in side.runs}
    return row | side.cost | {"runs": side.label, "details": runs}


def compare(flags: Compare) -> Results:
    reports.require_installed("scipy")
    a, b = (read_side(flags, text) for text in (flags.sides[0], flags.sides[-1]))
    against = flags.against or ("HEAD" if len(flags.sides) == 1 else None)
    if (against or flags.roofline) and (a.runs or b.runs):
        raise InputError("finished runs need a second side, and take no --against or --roofline")
    code, revision = b.code_folder, against or "HEAD"
    diff = reports.changes(code, revision)
    if not (a.runs or b.runs):
        a.label, b.label = labels(a.label, b.label, against)
    with ExitStack() as stack:
        if against:
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            a.quoted = at_revision(a.command, against, copy)
        stack.enter_context(locked(home := reports.report_folder(flags.output_dir)))
        for side in (a, b) if flags.roofline else ():
            side.cost = {"ms a step on an H100, estimated": side.roofline_ms()}
        files = git(code, "ls-tree", "-r", revision).splitlines()
        modules = digest([line for line in files if line.endswith(".py")])
        a.code, b.code = (modules, "" if against else diff), (modules, diff)
        try:
            found, gain, ratio = (judge_finished if a.runs or b.runs else judge_pairs)(a, b, home)
        except Diverged as error:
            if a.failed:
                raise
            found, gain, ratio = f"worse: B diverged; {error}", None, None
    sides = {"A": a, "B": b}
    last: dict[str, Any] = {"verdict": "; ".join([found, *remarks(sides)])}
    rows = [side_row(*named) for named in sides.items() if gain]
    if gain:
        last |= {"B's gain": gain.mean, "99% interval": [gain.low, gain.high], "time, B / A": ratio}
        draw(sides, home / "compare.png", last["verdict"])
    entry = dict(commands=flags.sides, figures=last | {"sides": rows}, folder=str(home))
    reports.add_to_ledger(code, revision, diff, verdict=last["verdict"], **entry)
    if against:
        (home / "changes.diff").write_text(diff, encoding="utf-8")
        lines = diff.splitlines() or [f"the working tree does not differ from {against}"]
        more = [f"... {home}/changes.diff has it all"] * (len(lines) > DIFF_LINES)
        print(*lines[:DIFF_LINES], *more, "", sep="\n")
    yield from (*flag_rows(a, b), *rows, last | {"details": {"diff": diff if against else None}})
