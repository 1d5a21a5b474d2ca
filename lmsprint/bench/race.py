"""Time to as good an encoder: our recipe, KBERT's, and transformers' ModernBERT with AdamW and
with Muon. The finishing line is both a rival's loss and its far-context gain. With --recipe ul2,
the one rival is transformers' T5, and with gpt its GPT-2. There the line is the loss alone.

Each rival tunes itself in trials of equal time, then trains for --peer_tokens, both as tuned and
with settings that are known to do well. Ours trains for shorter and shorter budgets until it misses
each line. The smaller of our two leads counts. Every schedule ends at its budget.
"""

import importlib.util
import json
import math
import statistics
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

import train_ul2
from data import Rows
from lmsprint.bench.gpt_race import SMALL_SPEEDRUN, Gpt2Peer, Gpt2Settings, GptScorer
from lmsprint.bench.measure import Contestant, interleaved, seconds
from lmsprint.bench.ours import Ours, OursGpt, OursUl2
from lmsprint.bench.peers import T5, Peer, PeerSettings, T5Settings, fastest_of, fastest_peer
from lmsprint.bench.score import masked_loss
from lmsprint.devices import World, device_name, has_fast_bf16
from lmsprint.errors import InputError, say
from lmsprint.files import read_json, write_json
from lmsprint.flags import require_positive
from lmsprint.mup.reports import plot
from lmsprint.tasks.denoisers import validation_pairs
from lmsprint.tasks.masked_lm import far_context
from lmsprint.tasks.validation import validation_rows
from lmsprint.text.corpus import Corpus, load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.training.folder import source_files

Settings = dict[str, Any]
PEER, KBERT, OURS = "transformers ModernBERT", "KBERT's recipe", "lmsprint"
MUON_PEER, T5_PEER = "transformers ModernBERT with Muon", "transformers T5"
GPT2_PEER = "transformers GPT-2"
RIVALS = {"mlm": (PEER, MUON_PEER, KBERT), "ul2": (T5_PEER,), "gpt": (GPT2_PEER,)}
SIDES: dict[str, Any] = {"mlm": (Ours, Peer), "ul2": (OursUl2, T5), "gpt": (OursGpt, Gpt2Peer)}
# KBERT's recipe at the peer's scale. Its layers come in fours, and all share one window.
KBERT_START: Settings = {
    "preset": "base",
    "num_layers": 4,
    "model_dim": 128,
    "num_attention_heads": 4,
    "intermediate_dim": 336,
    "global_window": 5,
    "window_start": None,
    "ramp_fraction": 1.0,
    "row_length": 128,
    "batch_size": 2048,
    "lr_hidden": 0.009,
    "lr_embed": 0.006,
    "mask_prob": 0.2,
    "mask_prob_end": 0.12,
    "muon_momentum_warmup_steps": 300,
}
# Short trials favour narrow windows, few layers and small batches. These did best at 8M tokens of
# the cpu track, and GPT-2's at 3M.
KNOWN_GOOD: dict[str, Settings] = {
    PEER: vars(PeerSettings()),
    MUON_PEER: vars(PeerSettings(learning_rate=4e-3, lr_hidden=0.01)),
    KBERT: KBERT_START | dict(lr_hidden=0.0135, lr_embed=0.009, mask_prob=0.3, mask_prob_end=0.18),
    GPT2_PEER: vars(Gpt2Settings()),
}
TUNED: dict[str, Settings] = {  # what eight trials found on that track
    PEER: KNOWN_GOOD[PEER] | dict(num_layers=2),
    MUON_PEER: KNOWN_GOOD[MUON_PEER] | dict(num_layers=2, local_window=3),
    KBERT: KNOWN_GOOD[KBERT],
}
# A knob scales those of these settings that a rival has: by its factor, or by the inverse.
KNOBS = {
    "mask rate": (["mask_prob", "mask_prob_end"], 1.5),
    "depth": (["num_layers"], 1 / 1.5),
    "learning rate": (["learning_rate", "lr_hidden", "lr_embed"], 1 / 1.5),
    "window": (["local_window", "global_window"], 0.6),
    "width": (["model_dim", "num_attention_heads", "intermediate_dim"], 1.5),
    "batch": (["batch_size"], 2.0),
}
MIN_GAIN = 0.02  # about the noise between seeds; a short trial's smaller gain means nothing
BUDGET_STEP = 1.1
MAX_ATTEMPTS = 5
SHORT_RUN = 2500  # steps. In less, a smaller model learns sooner, as the rivals find too
SHORT_RUN_SIZE: Settings = {"num_layers": 2, "intermediate_dim": 128}
CURVE_POINTS = 6
FAR_PER_LOSS = 4  # early in a run, far context rises about this much faster than the loss falls
SCORED_ROWS = 16


@dataclass(frozen=True)
class Race(DataFlags):
    recipe: Literal["mlm", "ul2", "gpt"] = "mlm"  # which of ours runs
    peer_tokens: int = 8_000_000  # the length of each rival's final run
    trial_tokens: int = 1_000_000  # of its first trial; later trials get as much time
    trials: int = 8  # for each rival; with 0, it takes settings found on the cpu track
    compile: bool = True  # in final runs; trials are never compiled
    output_dir: str | None = None  # of the picture and finished runs; by default runs/race_RECIPE
    seed: int = 0  # of the final runs; races with other seeds in one folder share their trials

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "peer_tokens", "trial_tokens", "valid_tokens")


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
    """Turn each knob once; then go on with those that gained, then turn the others back."""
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

    `reached` gives a budget's loss above the target. Loss falls by about 0.7 for each factor e.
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


def score(contestant: Any, valid: Rows, world: World) -> float:
    return masked_loss(contestant.logits, valid, world)


class Ul2Scorer:
    """The one scorer of both sides, on the `cpu` preset's validation. It takes the loss itself."""

    def __init__(self, corpus: Corpus, max_tokens: int):
        flags, _ = train_ul2.configure(["--preset", "cpu"])
        self.mixture = train_ul2.Objective(flags, corpus).mixture
        rows = min(flags.eval_sample, -(-max_tokens // flags.row_length))
        self.pairs = validation_pairs(corpus, self.mixture, flags.row_length, rows)

    @torch.no_grad()
    def __call__(self, contestant: Any) -> float:
        sums = np.zeros(len(self.pairs))
        for i, pairs in enumerate(self.pairs):
            for first in np.unique(pairs.rows // SCORED_ROWS) * SCORED_ROWS:
                part = pairs.take(first, first + SCORED_ROWS)
                logits = contestant.target_logits(part).float().cpu()
                labels = torch.from_numpy(part.target)
                sums[i] += F.cross_entropy(logits, labels, reduction="sum").item()
        shares = self.mixture.shares
        return float(shares @ sums / (shares @ [len(pairs.target) for pairs in self.pairs]))


class Racetrack:
    def __init__(self, flags: Race, world: World):
        self.flags, self.world = flags, world
        self.corpus = load_corpus(flags, flags.peer_tokens)
        self.ours, self.peer = SIDES[flags.recipe]
        self.precisions = ["fp32", "bf16"] if has_fast_bf16(world.device) else ["fp32"]
        self.repeats = min(10, flags.peer_tokens // 10**5 + 1)  # steps that a path is timed by
        self.score: Callable[[Contestant], float]
        if flags.recipe == "ul2":
            self.score = Ul2Scorer(self.corpus, flags.valid_tokens)
        elif flags.recipe == "gpt":
            self.score = GptScorer(self.corpus, flags.valid_tokens)
        else:
            valid = validation_rows(self.corpus, flags.valid_tokens, 128, keep_tails=False)
            self.score = partial(score, valid=valid, world=world)
        self.folder = Path(flags.output_dir or f"runs/race_{flags.recipe}").expanduser()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.code = [
            zlib.crc32(str(source_files()).encode()),
            version("torch"),
            version("transformers"),
            torch.get_num_threads(),
            flags.recipe,
        ]
        self.made: set[str] = set()
        self.trials: list[Settings] = []
        self.our_runs: dict[int, Settings] = {}  # by their steps
        say(self.corpus.description)

    def remembered(self, what: list[Any], make: Callable[[], Any]) -> Any:
        """An interrupted race goes on where it was. Other data or hardware start afresh."""
        path, chip = self.folder / "runs.json", device_name(self.world.device).partition(",")[0]
        key = json.dumps([what, self.corpus.digests, self.flags.valid_tokens, chip], sort_keys=True)

        def known() -> dict[str, Any]:
            return read_json(path) if path.exists() else {}

        if key not in known():
            made = {key: make()}
            write_json(path, known() | made)
            self.made.add(key)
        elif key not in self.made and self.code in what:
            say(f"warning: a time comes from an earlier race; delete {path} to take all in one go")
        return known()[key]

    def enter(self, settings: Settings) -> Contestant:
        return (self.ours if "preset" in settings else self.peer)(settings, self.corpus, self.world)

    def train(self, settings: Settings, points: int) -> Settings:
        """The clock leaves out warm-up and scoring."""
        settings = settings | ({"seed": self.flags.seed} if points > 1 else {})

        def run() -> Settings:
            contestant, curve, clock, done = self.enter(settings), [], 0.0, 0
            for stop in sorted(
                {math.ceil(contestant.num_steps * (i + 1) / points) for i in range(points)}
            ):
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
        """Of a trained contestant: its size and, of an encoder, how far it reads."""
        found: Settings = {"parameters": sum(p.numel() for p in contestant.model.parameters())}
        if self.flags.recipe == "mlm":
            logits, most = contestant.logits, self.flags.valid_tokens
            found |= far_context(logits, self.corpus, most, self.world)
        if isinstance(contestant, Ours):
            config = contestant.model.config
            reach = sum(config.window(kind) - 1 for kind in config.layer_kinds) + config.neighbours
            found["model"] = f"{config.layer_kinds} x {config.model_dim}"
            found["reach"] = min(reach, contestant.flags.row_length - 1)
        return found

    def tuned(self, name: str) -> Settings:
        """The settings that won a rival's trials."""
        if not self.flags.trials and name in TUNED:
            return TUNED[name]
        starts = {T5_PEER: vars(T5Settings()), KBERT: KBERT_START}
        start = self.fastest(name, (KNOWN_GOOD | starts)[name], False)
        start = start | {
            "compile": False,
            "num_steps": math.ceil(self.flags.trial_tokens / start["batch_size"]),
        }

        def steps_in_equal_time(settings: Settings) -> int:
            pair = {
                i: self.enter(s | {"num_steps": 100}).step for i, s in enumerate([start, settings])
            }
            times = interleaved(pair, self.world, rounds=min(15, start["num_steps"]))
            return math.ceil(
                start["num_steps"] * statistics.median(times[0]) / statistics.median(times[1])
            )

        def trial(settings: Settings) -> float:
            if settings != start:
                steps = self.remembered(
                    ["steps", start, settings], lambda: steps_in_equal_time(settings)
                )
                settings = settings | {"num_steps": steps}
            result = self.train(settings, points=1)
            self.trials.append({"rival": name, "settings": settings, "loss": result["loss"]})
            return result["loss"]

        return tune(start, trial, self.flags.trials)

    def finals(self, name: str) -> dict[str, Settings]:
        entries = {"tuned": self.tuned(name)}
        entries |= {"known good": KNOWN_GOOD[name]} if name in KNOWN_GOOD else {}
        return {kind: self.final(name, settings) for kind, settings in entries.items()}

    def final(self, name: str, best: Settings) -> Settings:
        """A rival's whole run, on its fastest path."""
        best = best | {"num_steps": math.ceil(self.flags.peer_tokens / best["batch_size"])}
        return self.train(self.fastest(name, best, self.flags.compile), CURVE_POINTS)

    def fastest(self, name: str, settings: Settings, may_compile: bool) -> Settings:
        if name == KBERT:
            return settings | {"compile": may_compile}
        own = {T5_PEER: self.fastest_t5, GPT2_PEER: self.fastest_gpt2}
        return own.get(name, self.fastest_peer)(settings, may_compile)

    def fastest_peer(self, settings: Settings, may_compile: bool) -> Settings:
        def choose() -> Settings:
            ways = settings | {"num_steps": 1000}, self.precisions, may_compile
            peer = fastest_peer(*ways, self.corpus, self.world, self.repeats)
            return vars(replace(peer.settings, num_steps=settings["num_steps"]))

        return self.remembered(["fastest", settings, may_compile], choose)

    def fastest_t5(self, settings: Settings, may_compile: bool) -> Settings:
        return self.fastest_way("fastest T5", settings, may_compile, [{}])

    def fastest_gpt2(self, settings: Settings, may_compile: bool) -> Settings:
        kinds = [{"attention": "sdpa"}, {"attention": "eager"}]
        return self.fastest_way("fastest GPT-2", settings, may_compile, kinds)

    def fastest_way(
        self, key: str, settings: Settings, may_compile: bool, kinds: list[Settings]
    ) -> Settings:
        def choose() -> Settings:
            ways = product(self.precisions, {False, may_compile}, kinds)
            peers = [
                self.enter(settings | kind | dict(precision=p, compile=c, num_steps=1000))
                for p, c, kind in ways
            ]
            best: Any = fastest_of(peers, self.world, self.repeats)
            return vars(replace(best.settings, num_steps=settings["num_steps"]))

        return self.remembered([key, settings, may_compile], choose)

    def chase(self, target: float, first_tokens: int, far: float | None = None) -> Settings | None:
        """Our shortest run that ends at or under the target, with at least the gain `far`."""

        def excess(steps: int) -> float:
            run = self.our_runs[steps]
            lacking = -math.inf if far is None else far - run["far_context"]
            return max(run["loss"] - target, lacking / FAR_PER_LOSS)

        first = math.ceil(first_tokens / self.ours.script.PRESETS["cpu"]["batch_size"])
        first = min(self.our_runs, key=lambda steps: abs(excess(steps)), default=first)
        for steps in budgets(first, excess):
            settings = SMALL_SPEEDRUN if self.flags.recipe == "gpt" else {"preset": "cpu"}
            settings = settings | {"compile": self.flags.compile, "num_steps": steps}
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


def against(track: Racetrack, name: str, kind: str, rival: Settings) -> dict[str, Any]:
    far = rival.get("far_context")
    ours = track.chase(rival["loss"], track.flags.peer_tokens // 6, far)
    row = {"rival": name, "settings": kind, "loss": rival["loss"]}
    row |= ({} if far is None else {"far context": far}) | {"its seconds": rival["seconds"]}
    if ours:
        shown = "loss", "far_context", "seconds", "model", "parameters", "reach"
        row |= {f"our {name}".replace("_", " "): ours[name] for name in shown if name in ours}
        row["times sooner"] = rival["seconds"] / ours["seconds"]
    else:
        row["note"] = "we did not reach its line"
    trials = [trial for trial in track.trials if trial["rival"] == name and kind == "tuned"]
    return row | {"details": {"its run": rival, "its trials": trials, "our run": ours}}


def race(flags: Race, world: World) -> Iterator[dict[str, Any]]:
    if not all(map(importlib.util.find_spec, ["matplotlib", "transformers"])):
        raise InputError("the race needs matplotlib and transformers; run `pip install '.[bench]'`")
    track = Racetrack(flags, world)
    finals = {name: track.finals(name) for name in RIVALS[flags.recipe]}
    runs: dict[str, Settings] = {}
    for name, entries in finals.items():
        rows = [against(track, name, kind, rival) for kind, rival in entries.items()]
        closest = min(rows, key=lambda row: row.get("times sooner", 0))
        yield from (row | {"counts": row is closest} for row in rows)
        runs[name] = closest["details"]["its run"]
        if ours := closest["details"]["our run"]:
            runs[f"{OURS}, chasing {name}"] = ours
    picture = track.folder / "race.png"
    draw(runs, picture, f"{flags.recipe.upper()} pretraining on {device_name(world.device)}")
    say(f"drew {picture}")
