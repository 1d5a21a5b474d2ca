"""What bench.py measures: our recipe and transformers' ModernBERT, behind one small interface."""

import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_mlm
from data import RowReader, Rows, noise, share
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.text.corpus import Corpus
from lmsprint.training.pretraining import new_model
from lmsprint.training.trials import Race
from lmsprint.training.warmup import describe_path, warm_up
from model import ModelConfig, unpadded_batch
from optim import OptimFlags, Optimizer, rate_factor

Name = TypeVar("Name")
AnyPeer = TypeVar("AnyPeer", bound="Contestant")
PEER_SCHEDULE = OptimFlags(warmup_fraction=0.05, cooldown_fraction=0.4)
MAX_EAGER_ATTENTION = 1024  # past this row length, transformers' whole score matrices only lose


class Contestant(Protocol):
    num_steps: int
    path: str

    def step(self) -> int:
        """Load data, and take the next optimizer step. Returns its tokens on all ranks."""

    def held_bytes(self) -> int:
        """What stays allocated between steps."""


def as_words(settings: Mapping[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


class Recipe:
    """One of our pretraining scripts under some flags, without its output folder."""

    script: Any

    def __init__(self, settings: Mapping[str, Any], corpus: Corpus, world: World):
        self.flags, config = self.script.configure(as_words(settings))
        self.corpus = corpus
        self.objective = objective = self.new_objective(config)
        self.plan, self.num_steps, self.world = objective.plan, len(objective.plan), world
        model = new_model(config, objective.tokenizer, objective.target_counts, self.flags.seed)
        self.model = model.to(world.device)
        self.optimizer = Optimizer(self.model, self.flags, self.num_steps, world)
        self.races: list[Race] = []
        parts = objective.options(0), self.script.training_loss, self.script.compile_part
        self.shape = warm_up(self.optimizer, self.flags, objective.shape, *parts, self.races)
        self.path = describe_path(self.model)
        self.steps = objective.steps(0, self.shape, world)

    def new_objective(self, config: ModelConfig) -> Any:
        return self.script.Objective(self.flags, self.corpus)

    def step(self) -> int:
        step, batches = next(self.steps)
        self.script.train_step(self.objective, self.optimizer, step, batches)
        return len(self.plan[step]) * self.flags.row_length

    def held_bytes(self) -> int:
        buckets = self.optimizer.buckets
        return sum(x.nbytes for b in buckets for x in (b.weights, b.grads, *b.state.values()))

    def flops_per_token(self) -> float:
        return self.objective.flops_per_token(self.model)


class Ours(Recipe):
    script = train_mlm

    def new_objective(self, config: ModelConfig) -> train_mlm.Objective:
        return train_mlm.Objective(self.flags, config, self.corpus)

    def logits(self, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
        model, batch = self.model, unpadded_batch(ids[real], real.sum(dim=1))
        geometry = model.geometry(batch, flex=False)
        return model.logits(model.encode(batch, geometry, keep=wanted[real].nonzero()[:, 0]))


def require_transformers() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise InputError("the peer needs transformers; run `pip install '.[bench]'`")
    return importlib.import_module("transformers")


def update_peer(optimizer: torch.optim.Optimizer, rate: float, step: int, num_steps: int) -> None:
    (group,) = optimizer.param_groups
    torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
    group["lr"] = rate * rate_factor(PEER_SCHEDULE, step, num_steps)
    optimizer.step()
    optimizer.zero_grad()


@dataclass(frozen=True)
class PeerSettings:
    """The names are train_mlm.py's. The defaults learn well on the cpu track."""

    num_layers: int = 3
    model_dim: int = 128
    num_attention_heads: int = 4
    intermediate_dim: int = 192
    local_window: int = 5
    learning_rate: float = 1.5e-3
    mask_prob: float = 0.3
    row_length: int = 128
    batch_size: int = 2048
    grad_accum_per_device: int = 1
    num_steps: int = 1000
    seed: int = 0
    precision: str = "fp32"
    attention: str = "sdpa"
    compile: bool = False


class Peer:
    """transformers' ModernBERT with sparse prediction and fused AdamW, on the same rows as ours.

    It runs on one device: under torchrun each rank has its own, which pays for no communication.
    """

    def __init__(self, settings: Mapping[str, Any], corpus: Corpus, world: World):
        transformers = require_transformers()
        self.settings = s = PeerSettings(**settings)
        self.device, self.num_steps, self.taken = world.device, s.num_steps, 0
        self.reader = RowReader(corpus.train, corpus.tokenizer, s.row_length, s.seed)
        config = transformers.AutoConfig.for_model(
            "modernbert",
            vocab_size=corpus.tokenizer.padded_size,
            hidden_size=s.model_dim,
            intermediate_size=s.intermediate_dim,
            num_hidden_layers=s.num_layers,
            num_attention_heads=s.num_attention_heads,
            local_attention=2 * (s.local_window - 1),
            sparse_prediction=True,
            **{f"{role}_token_id": None for role in ("pad", "bos", "eos", "cls", "sep")},
        )
        torch.manual_seed(s.seed)
        self.model = transformers.AutoModelForMaskedLM.from_config(
            config, attn_implementation=s.attention
        ).to(self.device)
        if s.compile:  # the body only: sparse prediction has a shape that depends on the data
            self.model.model.compile(dynamic=False)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), s.learning_rate, (0.9, 0.98), fused=True
        )
        self.path = (
            f"{s.precision}, {'compiled' if s.compile else 'uncompiled'}, {s.attention} attention"
        )
        self._backward(0)  # warm-up
        self.optimizer.zero_grad()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16")

    def _backward(self, step: int) -> None:
        s = self.settings
        count = s.batch_size // s.row_length
        rows = range(step * count, (step + 1) * count)
        made = train_mlm.corrupt(
            self.reader.read(rows),
            noise(s.seed, rows, s.row_length),
            s.mask_prob,
            0,
            self.reader.tokenizer,
        )
        both = torch.from_numpy(
            np.stack([made.tokens, np.where(made.weights > 0, made.labels, -100)])
        )
        for ids, labels in both.to(self.device, non_blocking=True).chunk(
            s.grad_accum_per_device, 1
        ):
            with self._autocast():
                loss = self.model(input_ids=ids, labels=labels).loss
            (loss / s.grad_accum_per_device).backward()

    def step(self) -> int:
        self._backward(self.taken)
        update_peer(self.optimizer, self.settings.learning_rate, self.taken, self.num_steps)
        self.taken += 1
        return self.settings.batch_size

    def logits(self, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
        labels = torch.where(wanted, 0, -100)  # these only tell sparse prediction where to look
        with self._autocast(), torch.compiler.set_stance("force_eager"):
            return self.model(input_ids=ids, attention_mask=real.long(), labels=labels).logits

    def held_bytes(self) -> int:
        return 3 * sum(p.nbytes for p in self.model.parameters())  # with AdamW's two moments


def peer_of_same_shape(ours: Ours) -> dict[str, Any]:
    known = vars(ours.flags) | vars(ours.model.config)
    shape = "num_layers", "model_dim", "num_attention_heads", "intermediate_dim", "local_window"
    settings = {name: known[name] for name in (*shape, "row_length", "mask_prob", "num_steps")}
    if ours.model.config.mlp != "geglu":  # as many parameters, in three matrices and not two
        settings["intermediate_dim"] = 16 * round(settings["intermediate_dim"] / 24)
    rows = len(share(ours.plan[0], ours.world))
    return settings | {
        "batch_size": rows * ours.flags.row_length,
        "grad_accum_per_device": -(-rows // ours.shape.rows),
        "precision": "bf16" if ours.model.compute_dtype == torch.bfloat16 else "fp32",
    }


def seconds(action: Callable[[], object], world: World, repeats: int = 1) -> float:
    """For one call."""
    world.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    world.synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(
    actions: Mapping[Name, Callable[[], object]], world: World, rounds: int, repeats: int = 1
) -> dict[Name, list[float]]:
    """Seconds a call. Taking turns spreads a machine's slow spells over all the actions."""
    times: dict[Name, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            times[name].append(seconds(action, world, repeats))
    return times


def fastest_of(peers: Sequence[AnyPeer], world: World, repeats: int = 1) -> AnyPeer:
    if len(peers) == 1:
        return peers[0]
    rounds = 3 if repeats > 1 else 2  # a step that is timed alone is long, and steady
    times = interleaved({peer: peer.step for peer in peers}, world, rounds, repeats)
    for peer in peers:
        say(f"peer, {peer.path}: {min(times[peer]):.3g} s a step")
    return min(peers, key=lambda peer: min(times[peer]))


def fastest_peer(
    settings: Mapping[str, Any],
    precisions: Sequence[str],
    may_compile: bool,
    corpus: Corpus,
    world: World,
    repeats: int,
) -> Peer:
    """The best of its attention kinds and the precisions, then of each kind compiled."""
    kinds = ["sdpa"]
    if world.device.type == "cpu" and PeerSettings(**settings).row_length <= MAX_EAGER_ATTENTION:
        kinds.append("eager")
    if world.device.type == "cuda" and importlib.util.find_spec("flash_attn"):
        kinds.append("flash_attention_2")

    whole = PeerSettings(**settings)
    rows = -(-whole.batch_size // whole.row_length // whole.grad_accum_per_device)

    def probe(**choice: Any) -> Peer:  # one micro-batch a step is enough to choose by
        small = replace(whole, batch_size=rows * whole.row_length, grad_accum_per_device=1)
        return Peer(vars(small) | choice, corpus, world)

    peers = [probe(precision=p, attention=kind) for p in precisions for kind in kinds]
    best = fastest_of(peers, world, repeats)
    if may_compile:
        precision = best.settings.precision
        peers = [probe(precision=precision, attention=k, compile=True) for k in kinds]
        best = fastest_of([best, *peers], world, repeats)
    best.settings = replace(
        best.settings,
        batch_size=whole.batch_size,
        grad_accum_per_device=whole.grad_accum_per_device,
    )
    return best


def peak_bytes(contestant: Any, world: World) -> int:
    """The most tensor memory that a step holds at once, weights and optimizer state included."""
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        contestant.step()
        return contestant.held_bytes() + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        contestant.step()
    assert profile.kineto_results is not None
    changes = sorted(
        (e.start_ns(), e.nbytes())
        for e in profile.kineto_results.events()
        if e.name() == "[memory]"
    )
    return contestant.held_bytes() + max(itertools.accumulate(size for _, size in changes))


@torch.no_grad()
def score(contestant: Any, valid: Rows, world: World) -> float:
    """The one scorer: it shows each validation piece as a padded row, and takes the loss itself."""
    starts = np.flatnonzero(valid.opens)
    lengths = np.diff(starts, append=valid.opens.size)
    columns, total = np.arange(valid.tokens.shape[1]), 0.0
    for first in range(0, len(starts), 32):
        real = columns < lengths[first : first + 32, None]
        places = np.where(real, starts[first : first + 32, None] + columns, 0)
        wanted = real & (valid.weights.flat[places] > 0)
        if wanted.any():
            arrays = valid.tokens.flat[places], real, wanted, valid.labels.flat[places][wanted]
            ids, real_, wanted_, labels = (torch.from_numpy(a).to(world.device) for a in arrays)
            logits = contestant.logits(ids.long(), real_, wanted_).float()
            total += F.cross_entropy(logits, labels.long(), reduction="sum").item()
    return total / float(valid.weights.sum())


def median_and_range(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
