"""Fine-tuning speed: our packed rows beside transformers' batches, each padded to its longest."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import finetune
import finetune_decoder
from data import plan_steps
from lmsprint.bench import measure, peers
from lmsprint.bench.measure import REPEATS, Results, median_and_range, take_turns, two_rows
from lmsprint.bench.ours import as_words
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.instruction import Instruction
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.decoders.steps import in_tokens
from lmsprint.devices import World
from lmsprint.flags import build
from lmsprint.hf import exports
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES
from lmsprint.tasks.examples import Example, ExampleReader
from lmsprint.tasks.heads import TaskHead, with_head
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.warmup import describe_path, warm_up
from model import Transformer
from optim import Optimizer

EXAMPLES = {"cpu": 32, "cuda": 128}  # in the baseline's step; ours holds about as many
CONVERSATIONS = {"cpu": 8, "cuda": 32}  # in the baseline's step; ours holds about as many
ROW_LENGTH = {"cpu": 512, "cuda": 2048}  # both sides truncate conversations to this
LEARNING_RATE = 1e-5
UNTRAINED = {"parameters": 0, "tokens": 0}


def shuffled_batches(items: Sequence[Any], size: int) -> Iterator[list[Any]]:
    order = itertools.cycle(np.random.default_rng(0).permutation(len(items)))
    while True:
        yield [items[i] for i in itertools.islice(order, size)]


class Padded(peers.Baseline):
    """Our weights in transformers, at a constant learning rate."""

    def __init__(self, model: Any, dtype: torch.dtype, batches: Any, world: World, **adamw: Any):
        settings = peers.Settings(LEARNING_RATE, num_steps=1, precision=peers.PRECISIONS[dtype])
        super().__init__(model, settings, world, **adamw)
        self.batches, self.path = batches, f"{self.path}, dynamic padding"


# ------------------------------ Classification


def modernbert_sizes(layers: int, width: int) -> dict[str, Any]:
    heads, inner = max(1, width // 64), width * 3 // 2
    sizes = dict(num_layers=layers, model_dim=width, num_attention_heads=heads)
    return {**sizes, "intermediate_dim": inner, "layer_pattern": "GLL"}


def random_modernbert(tokenizer: Tokenizer, layers: int, width: int) -> Transformer:
    sizes = modernbert_sizes(layers, width) | {"vocab_size": tokenizer.padded_size}
    return Transformer(config_from(FAMILIES["modernbert"].fixed | sizes))


class OurClassifier:
    """finetune.py's steps, without its output folder."""

    def __init__(
        self, model: Transformer, examples: Sequence[Example], precision: str, world: World
    ):
        lengths = [len(example.tokens) for example in examples]
        row = max(*lengths, 8 * round(np.mean(lengths) * EXAMPLES[world.device.type] / 8))
        settings = finetune.PRESETS["gpu" if world.device.type == "cuda" else "cpu"] | dict(
            row_length=row, max_length=row, batch_size=row, epochs=None, max_epochs=None,
            num_steps=1000, learning_rate=LEARNING_RATE, precision=precision,
        )  # fmt: skip
        self.flags = flags = build(finetune.Finetune, settings)
        reader = ExampleReader(examples, row, flags.seed)
        plan = plan_steps(flags, reader.rows_per_epoch)
        self.optimizer = Optimizer(model, flags, len(plan), world)
        parts = reader.read, [flags.options], finetune.training_loss, finetune.compile_part
        shape = warm_up(self.optimizer, flags, reader.shape, *parts)
        self.steps = finetune.training_steps(reader, plan, 0, shape, world)
        self.counter = ExampleReader(examples, row, flags.seed)  # a thread may be using `reader`

    def step(self) -> int:
        """Returns the number of examples."""
        step, batches = next(self.steps)
        finetune.train_step(self.flags, self.optimizer, step, batches)
        return len(self.counter.chosen(step))


class PaddedClassifier(Padded):
    def backward(self) -> int:
        chosen = next(self.batches)
        labels = torch.tensor([e.value for e in chosen]).to(self.device, non_blocking=True)
        self.run_padded(self.padded([e.tokens for e in chosen]), labels).loss.backward()
        return len(chosen)


def classify_speed(
    model: Transformer,
    tokenizer: Tokenizer,
    head: TaskHead,
    examples: Sequence[Example],
    precision: str,
    rounds: int,
    world: World,
) -> Results:
    """A row for each side, on one device."""
    world, repeats = World(world.device), 10 if world.device.type == "cuda" else 2
    with_head(model, head)
    auto = peers.require_transformers().AutoModelForSequenceClassification
    with tempfile.TemporaryDirectory() as folder:
        exports.write(Path(folder), model, tokenizer, UNTRAINED, {})
        theirs = auto.from_pretrained(folder)
    ours = OurClassifier(model.to(world.device), examples, precision, world)
    batches = shuffled_batches(examples, EXAMPLES[world.device.type])
    adamw = {"betas": peers.BETAS, "weight_decay": 0}
    peer = PaddedClassifier(theirs, model.backend.dtype, batches, world, **adamw)
    theirs.eval()  # which only turns BERT's dropout off, as we apply none
    take_turns([ours, peer], world, 1, 1)  # warm-up
    sizes, times = take_turns([ours, peer], world, rounds, repeats)
    speeds = sizes / times
    columns: dict[str, list[Any]] = {
        "classifier": measure.SIDES,
        "examples/s": [median_and_range(own) for own in speeds],
        "times the peer": [measure.ratios(*speeds), None],
        "examples a step": sizes.mean(axis=1).tolist(),
        "path": [describe_path(model), peer.path],
    }
    yield from two_rows(columns)


# ------------------------------ Instruction tuning


def random_llama(folder: Path, tokenizer: Tokenizer, layers: int, width: int) -> str:
    sizes = SizeFlags("llama2", layers, width, max(1, width // 64), intermediate_dim=3 * width)
    model = Transformer(replace(architecture(sizes, None, 2048), vocab_size=tokenizer.size))
    exports.write(folder, model, DecoderTokenizer.for_new_model(tokenizer), UNTRAINED, {})
    return str(folder)


class OurDecoder:
    """finetune_decoder.py's steps, without its output folder."""

    def __init__(self, base: str, data: Sequence[str], precision: str, world: World):
        kind = world.device.type
        settings = dict(
            task="instruction", base_model=base, precision=precision, learning_rate=LEARNING_RATE,
            num_steps=1000, row_length=ROW_LENGTH[kind], global_batch_size=CONVERSATIONS[kind],
        )  # fmt: skip
        flags, config = finetune_decoder.configure([*as_words(settings), "--train_data", *data])
        task, known = finetune_decoder.read_task(flags, config)
        self.tuner = finetune_decoder.Tuner(
            in_tokens(flags, task.example_length), config, task, known, world
        )
        self.optimizer, self.steps = self.tuner.load(), self.tuner.steps(0)
        self.tuner.warm_up()
        self.path = describe_path(self.tuner.engine.stage, self.tuner.compiled)

    def step(self) -> int:
        """Returns the number of tokens, without padding."""
        step, batches = next(self.steps)
        finetune_decoder.train_step(self.tuner, self.optimizer, step, batches)
        return self.tuner.task.train.tokens(self.tuner.plan[step])

    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.optimizer.state().values())

    def baseline(self) -> Padded:
        """The same weights and conversations in transformers."""
        tuner, auto = self.tuner, peers.require_transformers().AutoModelForCausalLM

        def fetch(name: str) -> torch.Tensor:
            return tuner.engine.fetch(name, tuner.model.get_parameter(name).shape)

        with tempfile.TemporaryDirectory() as folder:
            exports.write(Path(folder), tuner.model, tuner.task.tokenizer, UNTRAINED, {}, fetch)
            model = auto.from_pretrained(folder, dtype=torch.float32)
        assert isinstance(tuner.task, Instruction)
        conversations = [c for _, part in tuner.task.sets["train"] for c in part]
        batches = shuffled_batches(conversations, CONVERSATIONS[tuner.world.device.type])
        return PaddedDecoder(model, tuner.engine.stage.backend.dtype, batches, tuner.world)


class PaddedDecoder(Padded):
    def backward(self) -> int:
        chosen = next(self.batches)
        ids = self.padded([c.ids for c in chosen])
        labels = self.padded([np.where(c.replies, c.ids, peers.IGNORED) for c in chosen])
        self.run_padded(ids, labels, use_cache=False).loss.backward()
        return sum(len(c.tokens) for c in chosen)


def instruction_speed(
    base: str, data: Sequence[str], precision: str, rounds: int, world: World
) -> Results:
    """A row for each side, on one device. Padded steps vary, so speeds are over all turns."""
    world, repeats = World(world.device), REPEATS[world.device.type]
    ours = OurDecoder(base, data, precision, world)
    peer = ours.baseline()
    take_turns([ours, peer], world, 1, 1)  # warm-up
    tokens, times = take_turns([ours, peer], world, rounds, repeats)
    overall = (tokens.mean(axis=1) / times.mean(axis=1)).tolist()
    memory = [max(measure.peak_bytes(side, world) for _ in range(2)) for side in (ours, peer)]
    columns: dict[str, list[Any]] = {
        "instructions": measure.SIDES,
        "real tokens/s": overall,
        "by turns": [median_and_range(own) for own in tokens / times],
        "peak MiB": [own / 2**20 for own in memory],
        "times the peer": [overall[0] / overall[1]],
        "of its memory": [memory[0] / memory[1]],
        "estimated MiB": [replace(ours.tuner.footprint, rows=ours.tuner.shape.rows).total / 2**20],
        "path": [ours.path, peer.path],
    }
    yield from two_rows(columns)
