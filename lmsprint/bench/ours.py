"""Our recipes as contestants. Each runs its script's own loss, compiler and step."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import finetune
import finetune_decoder
import train_mlm
from data import Rows, plan_steps, to_device
from lmsprint.decoders.sharded_adamw import ShardedAdamW
from lmsprint.decoders.steps import in_tokens
from lmsprint.devices import World
from lmsprint.tasks.masked_lm import padded_logits
from lmsprint.tasks.pairs import PairShape
from lmsprint.text.corpus import Corpus
from lmsprint.training.autotune import Timing
from lmsprint.training.warmup import describe_path, warm_up
from model import Batch, Transformer
from optim import Optimizer

Steps = Iterator[tuple[int, list[Batch]]]


def as_words(settings: Mapping[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


class Recipe(ABC):
    """Making one reads its data, and `start` warms it up. The roofline does that on fake tensors,
    for which it gives `start` a function that puts a model on its pretended GPU."""

    flags: Any
    model: Transformer
    optimizer: Any
    plan: list[range]
    world: World
    steps_taken = 0

    @abstractmethod
    def start(self, pretend: Any = None) -> Self: ...

    @abstractmethod
    def batches(self, first: int, world: World) -> Steps: ...

    @abstractmethod
    def train_step(self, step: int, batches: list[Batch]) -> object: ...

    @abstractmethod
    def tokens(self, step: int) -> int:
        """Over all ranks, without padding."""

    @abstractmethod
    def flops_per_token(self, steps: range) -> float: ...

    @cached_property
    def steps(self) -> Steps:
        return self.batches(0, self.world)

    @property
    def num_steps(self) -> int:
        return len(self.plan)

    @property
    def path(self) -> str:
        return describe_path(self.model)

    def step(self) -> float:
        """Returns this rank's share of the tokens."""
        step, batches = next(self.steps)
        self.train_step(step, batches)
        self.steps_taken += 1
        return self.tokens(step) / self.world.size

    def held_bytes(self) -> int:
        """Each storage once, since a bucket's tensors may be views of one another."""
        held = [x for b in self.optimizer.buckets for x in (*vars(b).values(), *b.state.values())]
        storages = {x.untyped_storage() for x in held if isinstance(x, Tensor)}
        return sum(storage.nbytes() for storage in storages)


class Pretraining(Recipe):
    def __init__(self, script: Any, words: Sequence[str], corpus: Corpus, world: World):
        self.script, self.corpus, self.world = script, corpus, world
        self.flags, self.config = script.configure(words)
        config = [self.config] if script is train_mlm else []
        self.objective = script.Objective(self.flags, *config, corpus)
        self.plan, self.timings = self.objective.plan, list[Timing]()

    def start(self, pretend: Any = None) -> Self:
        objective, world = self.objective, self.world
        if pretend:
            vocab = self.config.vocab_size if self.flags.base_model else None
            config = replace(self.config, vocab_size=vocab or objective.tokenizer.padded_size)
            with torch.device("meta"):
                model = Transformer(config)
        else:
            model = objective.untrained_model(self.config)
        self.model = pretend(model) if pretend else model.to(world.device)
        self.optimizer = Optimizer(self.model, self.flags, len(self.plan), world)
        self.shape = self.script.setup(objective, self.optimizer, self.timings)
        return self

    def batches(self, first: int, world: World) -> Steps:
        return self.objective.steps(first, self.shape, world)

    def train_step(self, step: int, batches: list[Batch]) -> object:
        return self.script.train_step(self.objective, self.optimizer, step, batches)

    def tokens(self, step: int) -> int:
        return len(self.plan[step]) * self.flags.row_length

    def flops_per_token(self, steps: range) -> float:
        return self.objective.flops_per_token(self.model, steps)

    def logits(self, *inputs: Any) -> Tensor:
        """From what the recipe's baseline takes: padded ids with two masks, Rows, or Pairs."""
        if self.script is train_mlm:
            return padded_logits(self.model, *inputs)
        if isinstance(text := inputs[0], Rows):
            shape = self.objective.shape(len(text.tokens))
        else:
            sizes = int(text.rows[-1]) + 1, len(text.source), len(text.target)
            shape = PairShape(*sizes, self.objective.control.start)
        (batch,) = shape.batches(text)
        return self.model.logits(self.model(to_device(batch, self.world.device)))


def pretraining(script: Any, settings: Mapping[str, Any], corpus: Corpus, world: World) -> Any:
    return Pretraining(script, as_words(settings), corpus, world).start()


class EncoderTuning(Recipe):
    def __init__(self, words: Sequence[str], world: World, examples_a_step: int = 0):
        """With `examples_a_step`, a step is one row that holds about that many."""
        flags, self.world = finetune.configure(words), world
        self.model, self.tokenizer, self.task, _ = finetune.load_start(flags)
        if examples_a_step:
            lengths = self.task.reader(flags.row_length, flags.seed).lengths
            row = max(int(lengths.max()), 8 * round(np.mean(lengths) * examples_a_step / 8))
            flags = replace(flags, row_length=row, max_length=row, batch_size=row)
        self.reader = self.task.reader(flags.row_length, flags.seed)
        self.flags = finetune.with_larger_batch(flags, self.reader.rows_per_epoch)
        self.plan = plan_steps(self.flags, self.reader.rows_per_epoch)

    def start(self, pretend: Any = None) -> Self:
        flags, reader = self.flags, self.reader
        model = pretend(self.model) if pretend else self.model.to(self.world.device)
        self.optimizer = Optimizer(model, flags, len(self.plan), self.world)
        parts = reader.read, [flags.options], finetune.training_loss, finetune.compile_part
        self.shape = warm_up(self.optimizer, flags, reader.shape, *parts)
        return self

    def batches(self, first: int, world: World) -> Steps:
        return finetune.training_steps(self.reader, self.plan, first, self.shape, world)

    def train_step(self, step: int, batches: list[Batch]) -> object:
        return finetune.train_step(self.flags, self.optimizer, step, batches)

    def tokens(self, step: int) -> int:
        return self.reader.tokens(self.plan[step])

    def flops_per_token(self, steps: range) -> float:
        return self.reader.flops_per_token(self.model, self.flags.options)


class DecoderTuning(Recipe):
    def __init__(self, words: Sequence[str], world: World):
        flags, self.config = finetune_decoder.configure(words)
        self.task, self.known_tokens = finetune_decoder.read_task(flags, self.config)
        self.flags, self.world = in_tokens(flags, self.task.example_length), world

    def start(self, pretend: Any = None) -> Self:
        start = self.flags, self.config, self.task, self.known_tokens, self.world
        self.tuner = tuner = finetune_decoder.Tuner(*start)
        self.model, self.plan = tuner.engine.stage, tuner.plan
        if pretend:
            pretend(self.model)
            self.optimizer = ShardedAdamW(tuner.engine, self.flags, len(self.plan))
        else:
            self.optimizer = tuner.load()
        tuner.warm_up()
        return self

    def batches(self, first: int, world: World) -> Steps:
        tuner = copy(self.tuner)
        tuner.world = world
        return tuner.steps(first)

    def train_step(self, step: int, batches: list[Batch]) -> object:
        return finetune_decoder.train_step(self.tuner, self.optimizer, step, batches)

    def tokens(self, step: int) -> int:
        return self.task.train.tokens(self.plan[step])

    def flops_per_token(self, steps: range) -> float:
        return self.tuner.flops_per_token()

    @property
    def path(self) -> str:
        return describe_path(self.model, self.tuner.compiled)

    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.optimizer.state().values())
