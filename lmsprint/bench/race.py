"""Time to as good a model as a baseline's.

--recipe mlm races KBERT's recipe, and transformers' ModernBERT with AdamW and with Muon, to both
their validation loss and their far-context gain. --recipe ul2 races transformers' T5 with AdamW,
with nanoT5's optimizer and with Muon, and gpt races its GPT-2, to the loss alone.

Each baseline is tuned in short trials of equal time. It then trains for --peer_tokens twice: as
tuned, and with settings that are known to do well. We search for our shortest run that is as good
as each, and the smaller of the two leads counts. Every run's schedule ends at its last step.

--track cpu-long gives ModernBERT with Muon ten times as long, and keeps its run in the cache. With
--blimp we also train for that long, and both models' grammar is scored.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import train_mlm
import train_mup
import train_ul2
from lmsprint.bench import peers
from lmsprint.bench.commands import digest
from lmsprint.bench.measure import Results, interleaved, seconds
from lmsprint.bench.ours import as_words, pretraining
from lmsprint.bench.score import blimp, masked_loss, read_paradigms
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.devices import World, device_name, has_fast_bf16
from lmsprint.errors import InputError, say
from lmsprint.files import read_json, save_tensors, write_json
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
UL2, _ = train_ul2.configure(["--preset", "cpu"])
T5 = peers.T5.DEFAULTS | dict(row_length=UL2.row_length)
NANO_T5 = T5 | dict(learning_rate=0.05, rms_scaled=True, schedule="cosine")
MUON_T5 = T5 | dict(learning_rate=0.125, lr_hidden=0.01)
TUNED_MUON_T5 = MUON_T5 | dict(num_layers=1, learning_rate=0.083333, lr_hidden=0.006667)
MUON_NAME = "transformers ModernBERT with Muon"
BASELINES = {
    "mlm": {
        "transformers ModernBERT": Entry(ADAMW, ADAMW, ADAMW | dict(num_layers=2)),
        MUON_NAME: Entry(MUON, MUON, MUON | dict(num_layers=2, local_window=3)),
        "KBERT's recipe": Entry(KBERT, BEST_KBERT, BEST_KBERT),
    },
    "ul2": {
        "transformers T5": Entry(T5, T5),
        "transformers T5 with nanoT5's optimizer": Entry(NANO_T5, NANO_T5),
        "transformers T5 with Muon": Entry(MUON_T5, MUON_T5, TUNED_MUON_T5),
    },
    "gpt": {"transformers GPT-2": Entry(GPT2, GPT2)},
}

# The cpu-long track. Our settings are flags of train_mlm.py; the race adds --num_steps.
LONGER = 10  # the baseline's time, over that of the cpu track's known-good baseline with Muon
LONG_MUON = MUON | dict(num_layers=6, batch_size=4096)
# fmt: off
OUR_LONG_CHASE: Settings = dict(  # to reach the baseline's figures soonest
    preset="cpu", num_layers=6, batch_size=4096, lr_hidden=0.012, muon_momentum=0.9, adam_beta1=0.8,
)
OUR_LONG_EQUAL_TIME: Settings = OUR_LONG_CHASE | dict(  # to get furthest in the baseline's time
    model_dim=192, num_attention_heads=3, intermediate_dim=384, lr_hidden=0.009, lr_embed=0.003,
)
# fmt: on
REHEARSAL = 1 / 50  # the share of a long run by which its time is estimated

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
SLOPE, LONG_SLOPE = 0.7, 0.3  # about how far e times the steps lower our loss, on each track
SHORT_RUN = 2500  # in fewer steps a smaller model learns sooner, as the baselines' trials find too
SHORT_RUN_SIZE: Settings = {"num_layers": 2, "intermediate_dim": 128}
CURVE_POINTS = 6
FAR_PER_LOSS = 4  # early in a run, far context rises about this much faster than the loss falls
SCORED_ROWS = 16  # in one forward pass of validation


@dataclass(frozen=True)
class Race(DataFlags):
    recipe: Literal["mlm", "ul2", "gpt"] = "mlm"  # race train_mlm.py, train_ul2.py or train_mup.py
    track: Literal["cpu", "cpu-long"] = "cpu"  # cpu-long: the Muon baseline has ten times as long
    rivals: tuple[str, ...] = ()  # race only baselines with one of these words in their name
    blimp: str | None = None  # cpu-long: also train for equal time, and score this BLiMP on both
    blimp_pairs: Positive[int] = 1000  # pairs to score in each BLiMP paradigm, which has 1,000
    valid_tokens: Positive[int] = DataFlags.valid_tokens  # the most tokens to validate on
    peer_tokens: Positive[int] = 8_000_000  # tokens in a baseline's final run on the cpu track
    trial_tokens: Positive[int] = 1_000_000  # in a baseline's first trial; others get as much time
    trials: int = 8  # tuning trials for each baseline; 0 takes settings found on the cpu track
    compile: bool = True  # let final runs use torch.compile; trials never do
    output_dir: str | None = None  # for the plot and the results; by default runs/race_RECIPE
    seed: int = 0  # seed of the final runs; races with other seeds in one folder share their trials

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.track == "cpu-long" and (self.recipe != "mlm" or self.rivals):
            raise InputError(
                "--track cpu-long has one masked LM as its baseline; drop --recipe and --rivals"
            )
        if self.blimp and self.track != "cpu-long":
            raise InputError("--blimp needs --track cpu-long; `bench.py score` takes any other run")
        if not self.baselines:
            names = "; ".join(BASELINES[self.recipe])
            raise InputError(
                f"--rivals matches no baseline; give a word from one of these: {names}"
            )

    @property
    def baselines(self) -> dict[str, Entry]:
        words = [word.lower() for word in self.rivals] or [""]
        entries = BASELINES[self.recipe].items()
        return {name: entry for name, entry in entries if any(x in name.lower() for x in words)}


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


def budgets(first: int, reached: Callable[[int], float], slope: float = SLOPE) -> Iterator[int]:
    """Steps to try, until the shortest success lies within 10% of a failure.

    `reached` gives a run's loss above the target. e times the steps lower it by about `slope`.
    """
    low, high, steps = 0, math.inf, first
    for attempt in range(1, 2 * MAX_ATTEMPTS + 1):
        yield steps
        excess = reached(steps)
        low, high = (low, steps) if excess <= 0 else (steps, high)
        if high <= BUDGET_STEP * low + 1 or -0.02 < excess <= 0:
            return
        guess = steps * math.exp(max(-1.0, min(1.0, (excess + 0.01) / slope)))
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
    mixture = train_ul2.Objective(UL2, corpus).mixture
    rows = min(UL2.eval_sample, -(-max_tokens // UL2.row_length))
    by_denoiser = validation_pairs(corpus, mixture, UL2.row_length, rows)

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
        self.is_long = flags.track == "cpu-long"
        self.peer_tokens = flags.peer_tokens * (LONGER if self.is_long else 1)
        self.paradigms = read_paradigms(flags.blimp, flags.blimp_pairs) if flags.blimp else {}
        self.corpus = load_corpus(flags, self.peer_tokens)
        self.script, self.preset, self.baseline, scorer = RECIPES[flags.recipe]
        self.score = scorer(self.corpus, flags.valid_tokens, world)
        self.precisions = ["fp32", "bf16"] if has_fast_bf16(world.device) else ["fp32"]
        self.folder = report_folder(flags.output_dir or f"runs/race_{flags.recipe}")
        self.machine = [device_name(world.device), *map(version, ["torch", "transformers"])]
        self.code = [digest(source_files()), *self.machine, flags.recipe]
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

    def run(self, contestant: Any, points: int) -> Settings:
        """Trains, and scores `points` times. The clock leaves out warm-up and scoring."""
        is_ours = not isinstance(contestant, peers.Baseline)
        curve, clock, done = [], contestant.objective.init_seconds if is_ours else 0.0, 0
        stops = {math.ceil(contestant.num_steps * (i + 1) / points) for i in range(points)}
        for stop in sorted(stops):
            clock += (stop - done) * seconds(contestant.step, self.world, stop - done)
            curve.append((clock, self.score(contestant)))
            done = stop
        figures = {"path": contestant.path, "seconds": clock, "loss": curve[-1][1], "curve": curve}
        return figures | self.description(contestant)

    def train(self, settings: Settings, points: int, with_blimp: bool = False) -> Settings:
        """The figures of a run with these settings, which is trained only once."""
        settings = settings | ({"seed": self.flags.seed} if points > 1 else {})

        def run() -> Settings:
            contestant = self.enter(settings)
            figures = {"settings": settings} | self.run(contestant, points)
            return figures | (self.grammar(contestant) if with_blimp else {})

        # A trial gives only a loss. A time holds only for the code that took it.
        key = [settings, self.code if points > 1 else None]
        result = self.remembered([*key, digest(self.paradigms)] if with_blimp else key, run)
        say(f"loss {result['loss']:.3f} in {result['seconds']:.0f} s: {json.dumps(settings)}")
        return result

    def grammar(self, contestant: Any) -> Settings:
        tokenizer, device = self.corpus.tokenizer, self.world.device
        means, each = blimp(contestant.logits, tokenizer, self.paradigms, device)
        return means | {"blimp_by_paradigm": each}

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

    def steps_in_equal_time(self, start: Settings, settings: Settings) -> int:
        """The steps with `settings` that take as long as the whole run `start`."""
        steps = [self.enter(each | {"num_steps": 100}).step for each in (start, settings)]
        usual, own = np.median(interleaved(steps, self.world, min(30, start["num_steps"])), 1)
        return math.ceil(start["num_steps"] * usual / own)

    def tuned(self, name: str, entry: Entry) -> Settings:
        """The settings that won a baseline's trials."""
        if not self.flags.trials:
            return entry.tuned or entry.start
        start = self.fastest(entry.start, may_compile=False)
        start = start | {"num_steps": math.ceil(self.flags.trial_tokens / start["batch_size"])}

        def trial(settings: Settings) -> float:
            if settings != start:
                key = ["steps", start, settings]
                steps = self.remembered(key, partial(self.steps_in_equal_time, start, settings))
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
                runs[kind] = self.train(self.full_length(best), CURVE_POINTS)
        return runs

    def full_length(self, settings: Settings) -> Settings:
        """A baseline's settings with the track's tokens, on its fastest path."""
        steps = math.ceil(self.peer_tokens / settings["batch_size"])
        return self.fastest(settings, self.flags.compile) | {"num_steps": steps}

    def fastest(self, settings: Settings, may_compile: bool) -> Settings:
        if "preset" in settings:  # our warm-up chooses a path itself
            return settings | {"compile": may_compile}
        ways = self.baseline, settings, self.precisions, may_compile, self.corpus, self.world
        repeats = min(10, self.flags.peer_tokens // 10**5 + 1)
        return self.remembered(
            ["fastest", settings, may_compile], partial(peers.fastest, *ways, repeats)
        )

    def our_settings(self, steps: int, chosen: Settings | None = None) -> Settings:
        """The settings `chosen`, or else those with which we chase a baseline, for `steps`."""
        settings = chosen or (OUR_LONG_CHASE if self.is_long else self.preset)
        if self.flags.recipe == "mlm" and not self.is_long and steps < SHORT_RUN:
            settings = settings | SHORT_RUN_SIZE
        return settings | {"compile": self.flags.compile, "num_steps": steps}

    def our_steps(self, tokens: float, chosen: Settings | None = None) -> int:
        flags, _ = self.script.configure(as_words(self.our_settings(1, chosen)))
        return math.ceil(tokens / flags.batch_size)

    def chase(self, target: float, first_tokens: int, far: float | None = None) -> Settings | None:
        """Our shortest run with a loss of at most `target`, and a far-context gain of `far`."""

        def excess(steps: int) -> float:
            run = self.our_runs[steps]
            lacking = -math.inf if far is None else far - run["far_context"]
            return max(run["loss"] - target, lacking / FAR_PER_LOSS)

        first = self.our_steps(first_tokens)
        first = min(self.our_runs, key=lambda steps: abs(excess(steps)), default=first)
        for steps in budgets(first, excess, LONG_SLOPE if self.is_long else SLOPE):
            self.our_runs[steps] = self.train(self.our_settings(steps), CURVE_POINTS)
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
    ours = track.chase(baseline["loss"], track.peer_tokens // (4 if track.is_long else 6), far)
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


def kept_baseline(track: Racetrack) -> Settings:
    """The cpu-long track's baseline. Its figures and weights stay in the cache, so that neither an
    edit to our code nor other BLiMP pairs make it train again."""
    flags, data = track.flags, [track.corpus.digests, track.flags.valid_tokens]
    settings = [MUON, LONG_MUON, track.peer_tokens, flags.compile, flags.seed]
    folder = flags.cache / "race" / digest(track.machine, data, settings)
    path, weights = folder / "run.json", folder / "weights.safetensors"
    if is_kept := path.exists() and weights.exists():
        run = read_json(path)
        say(f"using the baseline's kept run in {folder}; delete that folder to train it anew")
        contestant = track.enter(run["settings"])
        # The machine may have been busier or idler then, so a part of the run is timed again.
        part = math.ceil(REHEARSAL * contestant.num_steps)
        today = contestant.num_steps * seconds(contestant.step, track.world, part)
        contestant.model.load_state_dict(load_file(weights), strict=False)  # its head is tied
    else:
        report_folder(folder)
        usual, own = track.full_length(MUON), track.fastest(LONG_MUON, flags.compile)
        own = own | {"num_steps": track.steps_in_equal_time(usual, own), "seed": flags.seed}
        say(f"training the baseline, to keep in {folder}: {json.dumps(own)}")
        contestant, today = track.enter(own), None
        run = {"settings": own} | track.run(contestant, CURVE_POINTS)
        save_tensors(weights, {k: v.detach() for k, v in contestant.model.named_parameters()}, {})
        write_json(path, run)
    say(f"the baseline has a loss of {run['loss']:.3f} after {run['seconds']:.0f} s")
    if track.paradigms:
        if not (scores := folder / f"blimp_{digest(track.paradigms)}.json").exists():
            write_json(scores, track.grammar(contestant))
        run |= read_json(scores)
    return run | {"kept": is_kept, "seconds_today": today}


def in_equal_time(track: Racetrack, budget: float) -> Settings:
    """Our run of about `budget` seconds, with BLiMP. A step's cost follows the schedules, so the
    number of steps comes from a short but whole run."""
    short = track.our_steps(REHEARSAL * track.peer_tokens, OUR_LONG_EQUAL_TIME)
    rehearsal = track.train(track.our_settings(short, OUR_LONG_EQUAL_TIME), points=2)
    steps = math.ceil(short * budget / rehearsal["seconds"])
    return track.train(
        track.our_settings(steps, OUR_LONG_EQUAL_TIME), CURVE_POINTS, with_blimp=True
    )


def long_race(track: Racetrack) -> Results:
    baseline = kept_baseline(track)
    row = against(track, MUON_NAME, "long", baseline)
    kept = {"kept run": baseline["kept"], "its seconds today": baseline["seconds_today"]}
    yield row | kept | {"counts": True}
    if track.paradigms:
        ours = in_equal_time(track, baseline["seconds"])
        shown = "seconds", "loss", "far_context", "blimp", "blimp_distractors"
        lead = {"points ahead": 100 * (ours["blimp"] - baseline["blimp"])}
        for name, run, more in [(MUON_NAME, baseline, {}), (OURS, ours, lead)]:
            row = {"at equal time": name} | {x.replace("_", " "): run.get(x) for x in shown}
            yield row | {"pairs": sum(map(len, track.paradigms.values()))} | more | {"details": run}


def short_race(track: Racetrack) -> Results:
    finals = {name: track.finals(name, entry) for name, entry in track.flags.baselines.items()}
    for name, entries in finals.items():
        rows = [against(track, name, kind, run) for kind, run in entries.items()]
        closest = min(rows, key=lambda row: row.get("times sooner", 0))
        yield from (row | {"counts": row is closest} for row in rows)


def race(flags: Race, world: World) -> Results:
    require_installed("transformers")
    track = Racetrack(flags, world)
    runs: dict[str, Settings] = {}
    for row in long_race(track) if track.is_long else short_race(track):
        yield row
        if row.get("counts"):
            runs[row["rival"]] = row["details"]["its run"]
            if ours := row["details"]["our run"]:
                runs[f"{OURS}, chasing {row['rival']}"] = ours
    picture = track.folder / ("race_long.png" if track.is_long else "race.png")
    draw(runs, picture, f"{flags.recipe.upper()} pretraining on {device_name(world.device)}")
    say(f"drew {picture}")
