"""Time to as good a model as a baseline's.

--recipe mlm races KBERT's recipe, and transformers' ModernBERT with AdamW and with Muon, to both
their validation loss and their far-context gain. --recipe ul2 races transformers' T5, and gpt its
GPT-2, to the loss alone.

Each baseline is tuned in short trials of equal time. It then trains for --peer_tokens twice: as
tuned, and with settings that are known to do well. We search for our shortest run that is as good
as each, and the smaller of the two leads counts. Every run's schedule ends at its last step.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import train_mlm
import train_mup
import train_ul2
from lmsprint.bench import peers
from lmsprint.bench.measure import Results, interleaved, seconds
from lmsprint.bench.ours import pretraining
from lmsprint.bench.score import masked_loss
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.devices import World, device_name, has_fast_bf16
from lmsprint.errors import say
from lmsprint.files import read_json, write_json
from lmsprint.flags import Positive
from lmsprint.tasks import next_token
from lmsprint.tasks.denoisers import validation_pairs
from lmsprint.tasks.masked_lm import far_context
from lmsprint.tasks.validation import validation_rows
from lmsprint.text.corpus import Corpus, load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.training.folder import source_files
from lmsprint.training.reports import plot, report_folder, require_installed

Settings = dict[str, Any]
Scorer = Callable[[Any], float]  # validation loss from a contestant's logits, alike for both sides


class Entry(NamedTuple):
    """A baseline's settings. Short trials favour narrow windows, few layers and small batches."""

    start: Settings  # the settings of its first trial
    known_good: Settings | None = None  # the best in long runs on the cpu track
    tuned: Settings | None = None  # what eight trials found on the cpu track, for --trials 0


OURS = "lmsprint"
ROW_LENGTH = 128
ADAMW, GPT2 = peers.ModernBert.DEFAULTS, peers.Gpt2.DEFAULTS
MUON = ADAMW | dict(learning_rate=4e-3, lr_hidden=0.01)
# fmt: off
KBERT: Settings = dict(  # at the other baselines' scale. Its layers come in fours, with one window
    preset="base", num_layers=4, model_dim=128, num_attention_heads=4, intermediate_dim=336,
    global_window=5, window_start=None, ramp_fraction=1.0, row_length=ROW_LENGTH, batch_size=2048,
    lr_hidden=0.009, lr_embed=0.006, muon_momentum_warmup_steps=300,
    mask_prob=0.2, mask_prob_end=0.12,
)
# fmt: on
BEST_KBERT = KBERT | dict(lr_hidden=0.0135, lr_embed=0.009, mask_prob=0.3, mask_prob_end=0.18)
BASELINES = {
    "mlm": {
        "transformers ModernBERT": Entry(ADAMW, ADAMW, ADAMW | dict(num_layers=2)),
        "transformers ModernBERT with Muon": Entry(
            MUON, MUON, MUON | dict(num_layers=2, local_window=3)
        ),
        "KBERT's recipe": Entry(KBERT, BEST_KBERT, BEST_KBERT),
    },
    "ul2": {"transformers T5": Entry(peers.T5.DEFAULTS)},
    "gpt": {"transformers GPT-2": Entry(GPT2, GPT2)},
}
# Our GPT is the speedrun's, at the size of the `cpu` preset, which is also GPT-2's size here.
SIZES = "num_layers", "model_dim", "size_per_head", "row_length", "batch_size", "sampled_logits"
SMALL_SPEEDRUN: Settings = {"preset": "speedrun"}
SMALL_SPEEDRUN |= {name: train_mup.PRESETS["cpu"][name] for name in SIZES}
# A trial multiplies a knob's settings, where the baseline has them, by its factor or the inverse.
KNOBS = {
    "mask rate": (["mask_prob", "mask_prob_end"], 1.5),
    "depth": (["num_layers"], 1 / 1.5),
    "learning rate": (["learning_rate", "lr_hidden", "lr_embed"], 1 / 1.5),
    "window": (["local_window", "global_window"], 0.6),
    "width": (["model_dim", "num_attention_heads", "intermediate_dim"], 1.5),
    "batch": (["batch_size"], 2.0),
}
MIN_GAIN = 0.02  # about the noise between seeds; a short trial's smaller gain means nothing
BUDGET_STEP = 1.1  # our shortest run is searched for to within this factor
MAX_ATTEMPTS = 5
SHORT_RUN = 2500  # in fewer steps a smaller model learns sooner, as the baselines' trials find too
SHORT_RUN_SIZE: Settings = {"num_layers": 2, "intermediate_dim": 128}
CURVE_POINTS = 6
FAR_PER_LOSS = 4  # early in a run, far context rises about this much faster than the loss falls
SCORED_ROWS = 16  # in one forward pass of validation


@dataclass(frozen=True)
class Race(DataFlags):
    recipe: Literal["mlm", "ul2", "gpt"] = "mlm"  # race train_mlm.py, train_ul2.py or train_mup.py
    valid_tokens: Positive[int] = DataFlags.valid_tokens  # the most tokens to validate on
    peer_tokens: Positive[int] = 8_000_000  # tokens in each baseline's final run
    trial_tokens: Positive[int] = 1_000_000  # in a baseline's first trial; others get as much time
    trials: int = 8  # tuning trials for each baseline; 0 takes settings found on the cpu track
    compile: bool = True  # let final runs use torch.compile; trials never do
    output_dir: str | None = None  # for the plot and the results; by default runs/race_RECIPE
    seed: int = 0  # seed of the final runs; races with other seeds in one folder share their trials


def scaled(settings: Settings, knob: str, factor: float) -> Settings:
    names = [name for name in KNOBS[knob][0] if name in settings]
    new = {name: settings[name] * factor for name in names}
    if knob == "width":  # whole heads of the same size
        heads = max(1, round(new["num_attention_heads"]))
        new = {name: settings[name] * heads / settings["num_attention_heads"] for name in names}
    return settings | {
        n: round(v) if isinstance(settings[n], int) else round(v, 6) for n, v in new.items()
    }


def tune(start: Settings, trial: Callable[[Settings], float], trials: int) -> Settings:
    """Coordinate search: try each knob once, repeat those that gained, then reverse the others."""
    if trials == 0:
        return start
    best, best_loss = start, trial(start)
    knobs = [knob for knob, (names, _) in KNOBS.items() if start.keys() & set(names)]
    knobs = [knob for knob in knobs if knob != "depth" or "preset" not in start]
    turns = [(0, knob, KNOBS[knob][1]) for knob in knobs]  # the lowest number goes first
    for _ in range(trials - 1):
        if not turns:
            break
        turns.sort(key=lambda turn: turn[0])
        order, knob, factor = turns.pop(0)
        candidate = scaled(best, knob, factor)
        if (loss := trial(candidate)) < best_loss - MIN_GAIN:
            best, best_loss = candidate, loss
            turns.append((1, knob, factor))
        elif order == 0:
            turns.append((2, knob, 1 / factor))
    return best


def budgets(first: int, reached: Callable[[int], float]) -> Iterator[int]:
    """Steps to try, until the shortest success lies within 10% of a failure.

    `reached` gives a run's loss above the target. e times the steps lower the loss by about 0.7.
    """
    low, high, steps = 0, math.inf, first
    for attempt in range(1, 2 * MAX_ATTEMPTS + 1):
        yield steps
        excess = reached(steps)
        low, high = (low, steps) if excess <= 0 else (steps, high)
        if high <= BUDGET_STEP * low + 1 or -0.02 < excess <= 0:
            return
        guess = steps * math.exp(max(-1.0, min(1.0, (excess + 0.01) / 0.7)))
        steps = round(guess if low < guess < high else (low + high) / 2)
        steps = max(steps, low + 1)
        if attempt >= MAX_ATTEMPTS:
            if high < math.inf:
                return
            steps = max(steps, round(BUDGET_STEP * low))  # loss falls more slowly than guessed


def mlm_scorer(corpus: Corpus, max_tokens: int, world: World) -> Scorer:
    valid = validation_rows(corpus, max_tokens, ROW_LENGTH, keep_tails=False)
    return lambda contestant: masked_loss(contestant.logits, valid, world)


@torch.no_grad()
def token_losses(contestant: Any, inputs: Any, labels: np.ndarray) -> np.ndarray:
    logits = contestant.logits(inputs).float().cpu()
    return F.cross_entropy(logits, torch.from_numpy(labels).flatten(), reduction="none").numpy()


def ul2_scorer(corpus: Corpus, max_tokens: int, world: World) -> Scorer:
    flags, _ = train_ul2.configure(["--preset", "cpu"])
    mixture = train_ul2.Objective(flags, corpus).mixture
    rows = min(flags.eval_sample, -(-max_tokens // flags.row_length))
    by_denoiser = validation_pairs(corpus, mixture, flags.row_length, rows)

    def score(contestant: Any) -> float:
        sums = np.zeros(len(by_denoiser))
        for i, pairs in enumerate(by_denoiser):
            for first in np.unique(pairs.rows // SCORED_ROWS) * SCORED_ROWS:
                part = pairs.take(first, first + SCORED_ROWS)
                sums[i] += token_losses(contestant, part, part.target).sum()
        counts = [len(pairs.target) for pairs in by_denoiser]
        return float(mixture.shares @ sums / (mixture.shares @ counts))

    return score


def gpt_scorer(corpus: Corpus, max_tokens: int, world: World) -> Scorer:
    tokenizer = DecoderTokenizer.for_new_model(corpus.tokenizer)
    length = SMALL_SPEEDRUN["row_length"]
    rows = next_token.validation_rows(corpus.valid, tokenizer, max_tokens, length)
    parts = [rows.take(i, i + SCORED_ROWS) for i in range(0, len(rows.tokens), SCORED_ROWS)]

    def score(contestant: Any) -> float:
        losses = [token_losses(contestant, part, part.labels) for part in parts]
        return float(np.average(np.concatenate(losses), weights=rows.weights.ravel()))

    return score


RECIPES: dict[str, Any] = {  # our script and its settings, transformers' model, and the scorer
    "mlm": (train_mlm, {"preset": "cpu"}, peers.ModernBert, mlm_scorer),
    "ul2": (train_ul2, {"preset": "cpu"}, peers.T5, ul2_scorer),
    "gpt": (train_mup, SMALL_SPEEDRUN, peers.Gpt2, gpt_scorer),
}


class Racetrack:
    def __init__(self, flags: Race, world: World):
        self.flags, self.world = flags, world
        self.corpus = load_corpus(flags, flags.peer_tokens)
        self.script, self.our_settings, self.baseline, scorer = RECIPES[flags.recipe]
        self.score = scorer(self.corpus, flags.valid_tokens, world)
        self.precisions = ["fp32", "bf16"] if has_fast_bf16(world.device) else ["fp32"]
        self.folder = report_folder(flags.output_dir or f"runs/race_{flags.recipe}")
        source, libraries = str(source_files()).encode(), map(version, ["torch", "transformers"])
        self.code = [zlib.crc32(source), *libraries, torch.get_num_threads(), flags.recipe]
        self.made: set[str] = set()
        self.trials: list[Settings] = []
        self.our_runs: dict[int, Settings] = {}  # by their steps
        say(self.corpus.description)

    def remembered(self, what: list[Any], make: Callable[[], Any]) -> Any:
        """Caches `make()` on disk, so that a race resumes. Other data or hardware start afresh."""
        path, chip = self.folder / "runs.json", device_name(self.world.device).partition(",")[0]
        key = json.dumps([what, self.corpus.digests, self.flags.valid_tokens, chip], sort_keys=True)

        def known() -> dict[str, Any]:
            return read_json(path) if path.exists() else {}

        if key not in known():
            made = {key: make()}
            write_json(path, known() | made)
            self.made.add(key)
        elif key not in self.made and self.code in what:
            say(f"warning: a time comes from an earlier race; delete {path} to time every run anew")
        return known()[key]

    def enter(self, settings: Settings) -> Any:
        """Settings with a preset are for our own code, which also runs KBERT's recipe."""
        kind = partial(pretraining, self.script) if "preset" in settings else self.baseline
        return kind(settings, self.corpus, self.world)

    def train(self, settings: Settings, points: int) -> Settings:
        """A run that is scored `points` times. The clock leaves out warm-up and scoring."""
        settings = settings | ({"seed": self.flags.seed} if points > 1 else {})

        def run() -> Settings:
            contestant, curve, clock, done = self.enter(settings), [], 0.0, 0
            stops = {math.ceil(contestant.num_steps * (i + 1) / points) for i in range(points)}
            for stop in sorted(stops):
                clock += (stop - done) * seconds(contestant.step, self.world, stop - done)
                curve.append((clock, self.score(contestant)))
                done = stop
            return {
                "settings": settings,
                "path": contestant.path,
                "seconds": clock,
                "loss": curve[-1][1],
                "curve": curve,
            } | self.description(contestant)

        # A trial gives only a loss. A time holds only for the code that took it.
        result = self.remembered([settings, self.code if points > 1 else None], run)
        say(f"loss {result['loss']:.3f} in {result['seconds']:.0f} s: {json.dumps(settings)}")
        return result

    def description(self, contestant: Any) -> Settings:
        """A trained contestant's size and, for an encoder, its use of distant text."""
        found: Settings = {"parameters": sum(p.numel() for p in contestant.model.parameters())}
        if self.flags.recipe != "mlm":
            return found
        found |= far_context(contestant.logits, self.corpus, self.flags.valid_tokens, self.world)
        if not isinstance(contestant, peers.Baseline):
            config = contestant.model.config
            reach = sum(config.window(kind) - 1 for kind in config.layer_kinds) + config.neighbours
            found["model"] = f"{config.layer_kinds} x {config.model_dim}"
            found["reach"] = min(reach, contestant.flags.row_length - 1)
        return found

    def tuned(self, name: str, entry: Entry) -> Settings:
        """The settings that won a baseline's trials."""
        if not self.flags.trials and entry.tuned:
            return entry.tuned
        start = self.fastest(entry.start, may_compile=False)
        start = start | {"num_steps": math.ceil(self.flags.trial_tokens / start["batch_size"])}

        def steps_in_equal_time(settings: Settings) -> int:
            steps = [self.enter(each | {"num_steps": 100}).step for each in (start, settings)]
            usual, own = np.median(interleaved(steps, self.world, min(15, start["num_steps"])), 1)
            return math.ceil(start["num_steps"] * usual / own)

        def trial(settings: Settings) -> float:
            if settings != start:
                key = ["steps", start, settings]
                steps = self.remembered(key, lambda: steps_in_equal_time(settings))
                settings = settings | {"num_steps": steps}
            result = self.train(settings, points=1)
            self.trials.append({"rival": name, "settings": settings, "loss": result["loss"]})
            return result["loss"]

        return tune(start, trial, self.flags.trials)

    def finals(self, name: str, entry: Entry) -> dict[str, Settings]:
        """A baseline's full-length runs, each on its fastest path."""
        runs, choices = {}, {"tuned": self.tuned(name, entry), "known good": entry.known_good}
        for kind, best in choices.items():
            if best is not None:
                best = best | {"num_steps": math.ceil(self.flags.peer_tokens / best["batch_size"])}
                runs[kind] = self.train(self.fastest(best, self.flags.compile), CURVE_POINTS)
        return runs

    def fastest(self, settings: Settings, may_compile: bool) -> Settings:
        if "preset" in settings:  # our warm-up chooses a path itself
            return settings | {"compile": may_compile}
        ways = self.baseline, settings, self.precisions, may_compile, self.corpus, self.world
        repeats = min(10, self.flags.peer_tokens // 10**5 + 1)
        return self.remembered(
            ["fastest", settings, may_compile], partial(peers.fastest, *ways, repeats)
        )

    def chase(self, target: float, first_tokens: int, far: float | None = None) -> Settings | None:
        """Our shortest run with a loss of at most `target`, and a far-context gain of `far`."""

        def excess(steps: int) -> float:
            run = self.our_runs[steps]
            lacking = -math.inf if far is None else far - run["far_context"]
            return max(run["loss"] - target, lacking / FAR_PER_LOSS)

        first = math.ceil(first_tokens / self.script.PRESETS["cpu"]["batch_size"])
        first = min(self.our_runs, key=lambda steps: abs(excess(steps)), default=first)
        for steps in budgets(first, excess):
            settings = self.our_settings | {"compile": self.flags.compile, "num_steps": steps}
            if self.flags.recipe == "mlm" and steps < SHORT_RUN:
                settings |= SHORT_RUN_SIZE
            self.our_runs[steps] = self.train(settings, CURVE_POINTS)
        enough = [run for steps, run in self.our_runs.items() if excess(steps) <= 0]
        return min(enough, key=lambda run: run["seconds"], default=None)


def draw(runs: dict[str, Settings], path: Path, title: str) -> None:
    with plot(path) as (axes,):
        for name, run in runs.items():
            label = f"{name}: {run['loss']:.2f} in {run['seconds']:.0f} s"
            if "far_context" in run:
                label += f", far context {run['far_context']:.2f}"
            (line,) = axes.plot(*zip(*run["curve"], strict=True), ".-", label=label)
            if not name.startswith(OURS):
                axes.axhline(run["loss"], color=line.get_color(), linestyle=":", linewidth=1)
        axes.set(xlabel="seconds of training", ylabel="validation loss", title=title)
        axes.set_xlim(left=0)
        axes.figure.set_figheight(5)  # the labels are too long to stand between the curves
        axes.figure.legend(loc="outside lower left", frameon=False, fontsize="small")


def against(track: Racetrack, name: str, kind: str, baseline: Settings) -> dict[str, Any]:
    far = baseline.get("far_context")
    ours = track.chase(baseline["loss"], track.flags.peer_tokens // 6, far)
    row = {"rival": name, "settings": kind, "loss": baseline["loss"]}
    row |= ({} if far is None else {"far context": far}) | {"its seconds": baseline["seconds"]}
    if ours:
        shown = "loss", "far_context", "seconds", "model", "parameters", "reach"
        row |= {f"our {name}".replace("_", " "): ours[name] for name in shown if name in ours}
        row["times sooner"] = baseline["seconds"] / ours["seconds"]
    else:
        row["note"] = "no run of ours was as good"
    trials = [trial for trial in track.trials if trial["rival"] == name and kind == "tuned"]
    return row | {"details": {"its run": baseline, "its trials": trials, "our run": ours}}


def race(flags: Race, world: World) -> Results:
    require_installed("transformers")
    track = Racetrack(flags, world)
    finals = {name: track.finals(name, entry) for name, entry in BASELINES[flags.recipe].items()}
    runs: dict[str, Settings] = {}
    for name, entries in finals.items():
        rows = [against(track, name, kind, run) for kind, run in entries.items()]
        closest = min(rows, key=lambda row: row.get("times sooner", 0))
        yield from (row | {"counts": row is closest} for row in rows)
        runs[name] = closest["details"]["its run"]
        if ours := closest["details"]["our run"]:
            runs[f"{OURS}, chasing {name}"] = ours
    picture = track.folder / "race.png"
    draw(runs, picture, f"{flags.recipe.upper()} pretraining on {device_name(world.device)}")
    say(f"drew {picture}")
