"""Fine-tuning speed: our packed rows beside transformers' batches, each padded to its longest."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import finetune
import finetune_decoder
from data import plan_steps
from lmsprint.bench.measure import REPEATS, median_and_range, peak_bytes, ratios, seconds
from lmsprint.bench.ours import as_words
from lmsprint.bench.peers import BETAS, IGNORED, PRECISIONS, Rival, require_transformers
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

EXAMPLES = {"cpu": 32, "cuda": 128}  # in the peer's step; ours holds about as many
CONVERSATIONS = {"cpu": 8, "cuda": 32}  # likewise
ROW_LENGTH = {"cpu": 512, "cuda": 2048}  # at which both sides cut them
RATE = 1e-5
UNTRAINED = {"parameters": 0, "tokens": 0}


def shuffled_batches(items: Sequence[Any], size: int) -> Iterator[list[Any]]:
    order = itertools.cycle(np.random.default_rng(0).permutation(len(items)))
    while True:
        yield [items[i] for i in itertools.islice(order, size)]


def uneven_turns(
    steps: Sequence[Callable[[], int]], world: World, rounds: int, repeats: int
) -> tuple[np.ndarray, np.ndarray]:
    """For steps that return how much they held: that, and their seconds. Both are (2, rounds)."""
    sizes: list[int] = []

    def turn(step: Callable[[], int]) -> float:
        return seconds(lambda: sizes.append(step()), world, repeats)

    times = [[turn(step) for step in steps] for _ in range(rounds)]
    return np.reshape(sizes, (rounds, 2, repeats)).mean(axis=2).T, np.transpose(times)


# ------------------------------ Classification


def random_modernbert(tokenizer: Tokenizer, layers: int, width: int) -> Transformer:
    sizes = dict(
        vocab_size=tokenizer.padded_size, num_layers=layers, model_dim=width, layer_pattern="GLL",
        num_attention_heads=max(1, width // 64), intermediate_dim=width * 3 // 2,
    )  # fmt: skip
    return Transformer(config_from(FAMILIES["modernbert"].fixed | sizes))


def our_steps(
    model: Transformer, examples: Sequence[Example], precision: str, world: World
) -> Iterator[int]:
    """Each takes one optimizer step of finetune.py, and yields its number of examples."""
    lengths = [len(example.tokens) for example in examples]
    row = max(*lengths, 8 * round(np.mean(lengths) * EXAMPLES[world.device.type] / 8))
    settings = finetune.PRESETS["gpu" if world.device.type == "cuda" else "cpu"] | {
        **dict.fromkeys(["row_length", "max_length", "batch_size"], row),
        **dict.fromkeys(["epochs", "max_epochs"]),
        "num_steps": 1000,
        "learning_rate": RATE,
        "precision": precision,
    }
    flags = build(finetune.Finetune, settings)
    reader = ExampleReader(examples, row, flags.seed)
    plan = plan_steps(flags, reader.rows_per_epoch)
    optimizer = Optimizer(model, flags, len(plan), world)
    parts = reader.read, [flags.options], finetune.training_loss, finetune.compile_part
    shape = warm_up(optimizer, flags, reader.shape, *parts)
    counter = ExampleReader(examples, row, flags.seed)  # a loading thread may be using the other
    for step, batches in finetune.training_steps(reader, plan, 0, shape, world):
        finetune.train_step(flags, optimizer, step, batches)
        yield len(counter.chosen(step))


def peer_steps(
    folder: Path, examples: Sequence[Example], dtype: torch.dtype, world: World
) -> Iterator[int]:
    """The same weights in transformers."""
    model = require_transformers().AutoModelForSequenceClassification.from_pretrained(folder)
    peer = Rival(model, world, PRECISIONS[dtype], RATE, num_steps=1, betas=BETAS, weight_decay=0)
    model.eval()  # which only turns BERT's dropout off, as we apply none
    for chosen in shuffled_batches(examples, EXAMPLES[world.device.type]):
        labels = torch.tensor([e.value for e in chosen]).to(world.device, non_blocking=True)
        peer.run_padded(peer.padded([e.tokens for e in chosen]), labels).loss.backward()
        peer.update()
        yield len(chosen)


def classify_speed(
    model: Transformer,
    tokenizer: Tokenizer,
    head: TaskHead,
    examples: Sequence[Example],
    precision: str,
    rounds: int,
    world: World,
) -> Iterator[dict[str, Any]]:
    """A row for each side, on one device."""
    world, repeats = World(world.device), 10 if world.device.type == "cuda" else 2
    with_head(model, head)
    with tempfile.TemporaryDirectory() as folder:
        exports.write(Path(folder), model, tokenizer, UNTRAINED, {})
        ours = our_steps(model.to(world.device), examples, precision, world)
        next(ours)
        peer = peer_steps(Path(folder), examples, model.backend.dtype, world)
        next(peer)
        steps = partial(next, ours), partial(next, peer)
        sizes, times = uneven_turns(steps, world, rounds, repeats)
    paths = {"lmsprint": describe_path(model), "transformers": "uncompiled, sdpa, dynamic padding"}
    speeds = sizes / times
    for i, (name, path) in enumerate(paths.items()):
        yield {
            "classifier": name,
            "examples/s": median_and_range(speeds[i].tolist()),
            "times the peer": ratios(speeds[0], speeds[1]) if name == "lmsprint" else None,
            "examples a step": sizes[i].mean(),
            "path": path,
        }


# ------------------------------ Instruction tuning


def random_llama(folder: Path, tokenizer: Tokenizer, layers: int, width: int) -> str:
    sizes = SizeFlags("llama2", layers, width, max(1, width // 64), intermediate_dim=3 * width)
    model = Transformer(replace(architecture(sizes, None, 2048), vocab_size=tokenizer.size))
    exports.write(folder, model, DecoderTokenizer.for_new_model(tokenizer), UNTRAINED, {})
    return str(folder)


class Packed:
    """finetune.py's steps, without its output folder."""

    def __init__(self, base: str, data: Sequence[str], precision: str, world: World):
        kind = world.device.type
        settings = dict(
            task="instruction", base_model=base, precision=precision, learning_rate=RATE,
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
        """Returns its real tokens."""
        step, batches = next(self.steps)
        finetune_decoder.train_step(self.tuner, self.optimizer, step, batches)
        return self.tuner.task.train.tokens(self.tuner.plan[step])

    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.optimizer.state().values())


class Padded(Rival):
    """The same weights and conversations in transformers."""

    held_bytes = Rival.held_bytes

    def __init__(self, ours: Packed, folder: Path):
        tuner, auto = ours.tuner, require_transformers().AutoModelForCausalLM

        def fetch(name: str) -> torch.Tensor:
            return tuner.engine.fetch(name, tuner.model.get_parameter(name).shape)

        exports.write(folder, tuner.model, tuner.task.tokenizer, UNTRAINED, {}, fetch)
        model = auto.from_pretrained(folder, dtype=torch.float32)
        precision = PRECISIONS[tuner.engine.stage.backend.dtype]
        super().__init__(model, tuner.world, precision, RATE, num_steps=1)
        self.path += ", dynamic padding"
        assert isinstance(tuner.task, Instruction)
        conversations = [c for _, part in tuner.task.sets["train"] for c in part]
        self.batches = shuffled_batches(conversations, CONVERSATIONS[self.device.type])

    def step(self) -> int:
        chosen = next(self.batches)
        ids = self.padded([c.ids for c in chosen])
        labels = self.padded([np.where(c.replies, c.ids, IGNORED) for c in chosen])
        self.run_padded(ids, labels, use_cache=False).loss.backward()
        self.update()
        return sum(len(c.tokens) for c in chosen)


def instruction_speed(
    base: str, data: Sequence[str], precision: str, rounds: int, world: World
) -> Iterator[dict[str, Any]]:
    """A row for each side, on one device. The peer's steps vary, so speeds are of all together."""
    world, repeats = World(world.device), REPEATS[world.device.type]
    ours = Packed(base, data, precision, world)
    with tempfile.TemporaryDirectory() as folder:
        peer = Padded(ours, Path(folder))
    for side in (ours, peer):
        side.step()  # warm-up
    tokens, times = uneven_turns([ours.step, peer.step], world, rounds, repeats)
    overall = tokens.mean(axis=1) / times.mean(axis=1)
    memory = [max(peak_bytes(side, world) for _ in range(2)) for side in (ours, peer)]
    for i, (name, path) in enumerate([("lmsprint", ours.path), ("transformers", peer.path)]):
        row = {
            "instructions": name,
            "real tokens/s": overall[i],
            "by turns": median_and_range((tokens[i] / times[i]).tolist()),
            "peak MiB": memory[i] / 2**20,
        }
        if name == "lmsprint":
            estimate = replace(ours.tuner.footprint, rows=ours.tuner.shape.rows).total
            row |= {
                "times the peer": overall[0] / overall[1],
                "of its memory": memory[0] / memory[1],
                "estimated MiB": estimate / 2**20,
            }
        yield row | {"path": path}
