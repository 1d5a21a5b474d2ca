"""Our pretraining recipes as contestants. Each runs its script's own loss, compiler and step."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import train_mlm
import train_mup
import train_ul2
from data import Rows, to_device
from lmsprint.devices import World
from lmsprint.tasks.masked_lm import padded_logits
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.text.corpus import Corpus
from lmsprint.training.autotune import Timing
from lmsprint.training.pretraining import new_model
from lmsprint.training.warmup import describe_path
from model import ModelConfig
from optim import Optimizer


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
        self.timings: list[Timing] = []
        self.shape = self.script.setup(objective, self.optimizer, self.timings)
        self.path = describe_path(self.model)
        self.steps, self.steps_taken = objective.steps(0, self.shape, world), 0

    def new_objective(self, config: ModelConfig) -> Any:
        return self.script.Objective(self.flags, self.corpus)

    def step(self) -> int:
        step, batches = next(self.steps)
        self.script.train_step(self.objective, self.optimizer, step, batches)
        self.steps_taken += 1
        return len(self.plan[step]) * self.flags.row_length

    def held_bytes(self) -> int:
        """Each storage once, since a bucket's tensors may be views of one another."""
        held = [x for b in self.optimizer.buckets for x in (*vars(b).values(), *b.state.values())]
        storages = {x.untyped_storage() for x in held if isinstance(x, Tensor)}
        return sum(storage.nbytes() for storage in storages)

    def flops_per_token(self) -> float:
        """The mean over the steps taken so far."""
        return self.objective.flops_per_token(self.model, range(max(1, self.steps_taken)))


class Ours(Recipe):
    script = train_mlm

    def new_objective(self, config: ModelConfig) -> train_mlm.Objective:
        return train_mlm.Objective(self.flags, config, self.corpus)

    def logits(self, ids: Tensor, real: Tensor, wanted: Tensor) -> Tensor:
        return padded_logits(self.model, ids, real, wanted)


class OursUl2(Recipe):
    script = train_ul2

    def logits(self, pairs: Pairs) -> Tensor:
        sizes = int(pairs.rows[-1]) + 1, len(pairs.source), len(pairs.target)
        (batch,) = PairShape(*sizes, self.objective.control.start).batches(pairs)
        model, batch = self.model, to_device(batch, self.world.device)
        return model.logits(model(batch))


class OursGpt(Recipe):
    script = train_mup

    def logits(self, rows: Rows) -> Tensor:
        (batch,) = self.objective.shape(len(rows.tokens)).batches(rows)
        model, batch = self.model, to_device(batch, self.world.device)
        return model.logits(model(batch))
