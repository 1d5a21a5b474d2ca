"""Throughput and memory beside transformers' ModernBERT of the same shape and precision.

Also how time grows with the micro-batch; the loader and prepare.py, and their growth with the
corpus; fine-tuning a classifier on --labelled_data and a decoder on --instruction_data; and UL2
beside T5, and muP's GPT beside GPT-2.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F

from lmsprint.bench import finetuning, input_path, peers
from lmsprint.bench.measure import (
    REPEATS,
    Contestant,
    interleaved,
    median_and_range,
    peak_bytes,
    ratios,
)
from lmsprint.bench.ours import Ours, OursGpt, OursUl2, Recipe
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.flags import require_positive
from lmsprint.hf.families import family_of
from lmsprint.hf.loading import load_model
from lmsprint.tasks.classify import Classify
from lmsprint.text.corpus import Corpus, load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.text.labelled import TaskFlags

Part = Literal[
    "step", "scaling", "loader", "prepare", "corpus", "classify", "ul2", "gpt", "instruction",
    "labelled",
]  # fmt: skip


@dataclass(frozen=True)
class Speed(DataFlags):
    parts: tuple[Part, ...] = get_args(Part)  # what to measure
    lengths: tuple[int, ...] = (512, 8192)  # of rows
    model_dim: int = 512  # of both models, with heads of 64 and ModernBERT's MLP
    num_layers: int = 3  # one global and two local, repeated
    batch_sizes: tuple[int, ...] = (32768, 8192)  # tokens a step, at each length
    labelled_data: tuple[str, ...] = ()  # for the classifier
    base_model: str | None = None  # an encoder for it; by default a random ModernBERT of that size
    instruction_data: tuple[str, ...] = ()  # conversations
    base_decoder: str | None = None  # to tune on them; by default a random Llama of the size above
    rounds: int = 3  # turns that each side takes
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of both models
    compile: bool = True  # ours, and the peer if that makes it faster

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rounds")
        if len(self.lengths) != len(self.batch_sizes):
            raise InputError("give as many --batch_sizes as --lengths")

    @property
    def original_recipe(self) -> dict[str, Any]:
        """A `base` preset at this size, with the first length and the last batch size."""
        return {
            "preset": "base",
            "num_layers": self.num_layers,
            "model_dim": self.model_dim,
            "row_length": self.lengths[0],
            "batch_size": max(self.lengths[0], self.batch_sizes[-1]),
            "precision": self.precision,
            "compile": self.compile,
        }

    def settings(self, length: int, batch_size: int) -> dict[str, Any]:
        """ModernBERT's shape and its full softmax, in our flags."""
        return {
            "preset": "base",
            "num_layers": self.num_layers,
            "model_dim": self.model_dim,
            "num_attention_heads": max(1, self.model_dim // 64),
            "intermediate_dim": self.model_dim * 3 // 2,
            "mlp": "geglu",
            "layer_pattern": "GLL",
            "head_projection": True,
            "head_bias": True,
            "logit_softcap": 0,
            "window_start": None,
            "global_window": length,
            "row_length": length,
            "batch_size": batch_size,
            "num_steps": 1000,
            **dict.fromkeys(["mask_prob", "mask_prob_end"], 0.3),
            **dict.fromkeys(["keep_replace_prob", "keep_replace_prob_end"], 0),
            "precision": self.precision,
            "compile": self.compile,
        }


def product_ceiling(dtype: torch.dtype, world: World, on_cpu: int = 2048) -> float:
    """FLOP/s of the best of several large square products."""
    best = 0.0
    for size in (4096, 8192) if world.device.type == "cuda" else (on_cpu // 2, on_cpu):
        x = torch.randn(size, size, device=world.device).to(dtype)
        times = interleaved({0: partial(F.linear, x, x.clone())}, world, rounds=4, repeats=3)
        best = max(best, 2 * size**3 / min(times[0]))
    return best


def side_by_side(
    ours: Recipe, peer: Contestant, world: World, rounds: int, repeats: int, recipe: str = ""
) -> Iterator[dict[str, Any]]:
    """A row for each, led by `recipe` if there is one. Speeds are for one device."""
    sides: dict[str, Contestant] = {"lmsprint": ours, "transformers": peer}
    memory = {name: peak_bytes(side, world) for name, side in sides.items()}
    size = min(2048, 8 * ours.model.config.model_dim)  # or a rehearsal would do little else
    ceiling = product_ceiling(ours.model.backend.dtype, world, size)
    times = interleaved({name: side.step for name, side in sides.items()}, world, rounds, repeats)
    ceiling = max(ceiling, product_ceiling(ours.model.backend.dtype, world, size))
    tokens = ours.flags.batch_size / world.size
    for name, side in sides.items():
        speed = median_and_range([tokens / t for t in times[name]])
        row: dict[str, Any] = {"recipe": recipe} if recipe else {}
        row |= {
            "length": ours.flags.row_length,
            "model": name,
            "tokens/s": speed,
            "peak MiB": memory[name] / 2**20,
        }
        if side is ours:
            row |= {
                "times the peer": ratios(times["transformers"], times["lmsprint"]),
                "of its memory": memory[name] / memory["transformers"],
                "of the ceiling": speed["median"] * ours.flops_per_token() / ceiling,
                "ceiling GFLOP/s": ceiling / 1e9,
            }
        yield row | {"path": side.path}


def step(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    repeats = REPEATS[world.device.type]
    for length, batch_size in zip(flags.lengths, flags.batch_sizes, strict=True):
        ours = Ours(flags.settings(length, batch_size), corpus, world)
        shape = peers.peer_of_same_shape(ours)
        ways = [shape["precision"]], flags.compile
        peer = peers.fastest_peer(shape, *ways, corpus, world, repeats)
        yield from side_by_side(ours, peer, world, flags.rounds, repeats)


def scaling(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    """Forward and backward only: the optimizer's fixed cost would flatter the ratio. Uncompiled,
    as each size would cost a compilation."""
    length, passes = flags.lengths[0], {}
    for tokens in (2 * length, 20 * length):
        settings = flags.settings(length, tokens) | {"grad_accum_per_device": 1, "compile": False}
        ours = Ours(settings, corpus, world)
        _, (batch,) = next(ours.steps)
        loss = partial(ours.script.training_loss, ours.model, batch, ours.objective.options(0))
        passes[tokens] = lambda loss=loss: loss().backward()
    small, large = interleaved(passes, world, flags.rounds).values()
    yield {"micro-batch": " and ".join(map(str, passes)), "times the time": ratios(large, small)}


def classify(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    if not flags.labelled_data:
        yield {"part": "classify", "skipped": "it needs --labelled_data"}
        return
    if flags.base_model:
        model, tokenizer = load_model(flags.base_model, needs_head=False)
    else:
        tokenizer = corpus.tokenizer
        model = finetuning.random_modernbert(tokenizer, flags.num_layers, flags.model_dim)
    if model.config.causal or not family_of(model.config):
        raise InputError("--base_model must be a ModernBERT, BERT or RoBERTa, as transformers has")
    pooling: Any = "cls" if model.config.bert_heads else None
    task = Classify(TaskFlags(train_data=flags.labelled_data, pooling=pooling), tokenizer, None)
    yield from finetuning.classify_speed(
        model, tokenizer, task.head, task.train, flags.precision, flags.rounds, world
    )


def ul2(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    """ROT5's architecture and AdamW beside T5."""
    settings = flags.original_recipe | {
        "num_attention_heads": max(1, flags.model_dim // 64),
        "head_size": min(64, flags.model_dim),
        "intermediate_dim": 4 * flags.model_dim,
        "dropout": 0,
    }
    ours = OursUl2(settings, corpus, world)
    peer = peers.t5_of_same_size(ours, flags.compile)
    yield from side_by_side(ours, peer, world, flags.rounds, REPEATS[world.device.type], "ul2")


def gpt(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    """GPT-2 under muP, with AdamW and the whole softmax."""
    settings = flags.original_recipe | {
        "size_per_head": min(64, flags.model_dim),
        "unified_dropout": 0,
    }
    ours = OursGpt(settings, corpus, world)
    peer = peers.fastest_gpt2(ours, flags.compile)
    yield from side_by_side(ours, peer, world, flags.rounds, REPEATS[world.device.type], "gpt")


def instruction(flags: Speed, corpus: Corpus, world: World) -> Iterator[dict[str, Any]]:
    if not flags.instruction_data:
        yield {"part": "instruction", "skipped": "it needs --instruction_data"}
        return
    with tempfile.TemporaryDirectory() as folder:
        base = flags.base_decoder or finetuning.random_llama(
            Path(folder), corpus.tokenizer, flags.num_layers, flags.model_dim
        )
        yield from finetuning.instruction_speed(
            base, flags.instruction_data, flags.precision, flags.rounds, world
        )


def speed(flags: Speed, world: World) -> Iterator[dict[str, Any]]:
    corpus = load_corpus(flags, 10**8)
    say(corpus.description)
    parts: dict[Part, Callable[..., Iterator[dict[str, Any]]]] = {
        "step": step,
        "scaling": scaling,
        "loader": partial(input_path.loader, rounds=flags.rounds),
        "prepare": partial(input_path.prepare, rounds=flags.rounds),
        "corpus": input_path.tenfold_corpus,
        "classify": classify,
        "ul2": ul2,
        "gpt": gpt,
        "instruction": instruction,
        "labelled": input_path.labelled_rows,
    }
    for part in flags.parts:
        yield from parts[part](flags, corpus, world)
