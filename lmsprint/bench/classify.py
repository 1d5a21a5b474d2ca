"""Fine-tuning speed: our packed rows beside transformers' batches, each padded to its longest."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import finetune
from data import plan_steps
from lmsprint.bench.contestants import interleaved, median_and_range, require_transformers
from lmsprint.devices import World
from lmsprint.flags import build
from lmsprint.hf import exports
from lmsprint.hf.families import FAMILIES
from lmsprint.tasks.examples import Example, ExampleReader
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.warmup import describe_path, warm_up
from model import ModelConfig, TaskHead, Transformer
from optim import Optimizer

PEER_BATCH = {"cpu": 32, "cuda": 128}  # examples; our step holds about as many
RATE = 1e-5


def random_modernbert(tokenizer: Tokenizer, layers: int, width: int) -> Transformer:
    return Transformer(
        ModelConfig(
            vocab_size=tokenizer.padded_size,
            num_layers=layers,
            model_dim=width,
            num_attention_heads=max(1, width // 64),
            **FAMILIES["modernbert"].fixed,
            intermediate_dim=width * 3 // 2,
            layer_pattern="GLL",
        )
    )


def our_steps(
    model: Transformer, examples: Sequence[Example], precision: str, world: World
) -> Iterator[int]:
    """Each takes one optimizer step of finetune.py, and yields its number of examples."""
    lengths = [len(example.tokens) for example in examples]
    row = max(*lengths, 8 * round(np.mean(lengths) * PEER_BATCH[world.device.type] / 8))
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
    parts = flags.options, finetune.training_loss, finetune.compile_part
    shape = warm_up(optimizer, flags, reader.shape, *parts)
    counter = ExampleReader(examples, row, flags.seed)  # a loading thread may be using the other
    for step, batches in finetune.training_steps(reader, plan, 0, shape, world):
        finetune.train_step(flags, optimizer, step, batches)
        yield len(counter.chosen(step))


def peer_steps(
    folder: Path, examples: Sequence[Example], dtype: torch.dtype, world: World
) -> Iterator[int]:
    """The same weights in transformers, with SDPA, clipping and fused AdamW."""
    auto = require_transformers().AutoModelForSequenceClassification
    model = auto.from_pretrained(folder).to(world.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.98), weight_decay=0, fused=True)
    order = itertools.cycle(np.random.default_rng(0).permutation(len(examples)))
    while True:
        chosen = [examples[i] for i in itertools.islice(order, PEER_BATCH[world.device.type])]
        ids = pad_sequence([torch.from_numpy(e.tokens).long() for e in chosen], True, -1)
        inputs = ids.clamp(min=0), (ids >= 0).long(), torch.tensor([e.value for e in chosen])
        ids, mask, labels = (x.to(world.device, non_blocking=True) for x in inputs)
        with torch.autocast(world.device.type, torch.bfloat16, dtype == torch.bfloat16):
            loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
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
    model.replace_head(head)
    with tempfile.TemporaryDirectory() as folder:
        exports.write(Path(folder), model, tokenizer, {"parameters": 0, "tokens": 0}, {})
        ours = our_steps(model.to(world.device), examples, precision, world)
        next(ours)
        peer = peer_steps(Path(folder), examples, model.compute_dtype, world)
        next(peer)
        sides = {"lmsprint": ours, "transformers": peer}
        sizes: dict[str, list[int]] = {name: [] for name in sides}

        def step_of(name: str) -> Any:
            return lambda: sizes[name].append(next(sides[name]))

        times = interleaved({name: step_of(name) for name in sides}, world, rounds, repeats)
    speeds = {
        name: np.reshape(sizes[name], (rounds, -1)).mean(axis=1) / times[name] for name in sides
    }
    ratios = (speeds["lmsprint"] / speeds["transformers"]).tolist()
    for name, path in zip(
        sides, [describe_path(model), "uncompiled, sdpa, dynamic padding"], strict=True
    ):
        yield {
            "classifier": name,
            "examples/s": median_and_range(speeds[name].tolist()),
            "times the peer": median_and_range(ratios) if name == "lmsprint" else None,
            "examples a step": float(np.mean(sizes[name])),
            "path": path,
        }
