"""Instruction tuning: our packed rows beside transformers' batches, each padded to its longest."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import finetune_decoder
from lmsprint.bench.contestants import (
    as_words,
    interleaved,
    median_and_range,
    peak_bytes,
    require_transformers,
    update_peer,
)
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.instruction import Conversation, Instruction
from lmsprint.decoders.megatron_flags import SizeFlags, architecture
from lmsprint.decoders.steps import in_tokens
from lmsprint.devices import World
from lmsprint.hf import exports
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.warmup import describe_path
from model import Transformer

PEER_BATCH = {"cpu": 8, "cuda": 32}  # conversations; our step holds as many on average
ROW_LENGTH = {"cpu": 512, "cuda": 2048}  # at which both sides cut them
RATE = 1e-5
UNTRAINED = {"parameters": 0, "tokens": 0}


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
            num_steps=1000, row_length=ROW_LENGTH[kind], global_batch_size=PEER_BATCH[kind],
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


class Padded:
    """The same weights and conversations in transformers, with SDPA, clipping and fused AdamW."""

    def __init__(self, ours: Packed, folder: Path):
        tuner, auto = ours.tuner, require_transformers().AutoModelForCausalLM
        shapes = {name: param.shape for name, param in tuner.model.named_parameters()}
        exports.write(
            folder,
            tuner.model,
            tuner.task.tokenizer,
            UNTRAINED,
            {},
            lambda name: tuner.engine.fetch(name, shapes[name]),
        )
        self.device = tuner.world.device
        self.bf16 = tuner.engine.stage.compute_dtype == torch.bfloat16
        self.model = auto.from_pretrained(folder, dtype=torch.float32).to(self.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        assert isinstance(tuner.task, Instruction)
        conversations = [c for _, part in tuner.task.sets["train"] for c in part]
        order = np.random.default_rng(0).permutation(len(conversations))
        self.conversations: Iterator[Conversation] = itertools.cycle(
            conversations[i] for i in order
        )
        self.path = f"{'bf16' if self.bf16 else 'fp32'}, uncompiled, sdpa, dynamic padding"

    def step(self) -> int:
        chosen = list(itertools.islice(self.conversations, PEER_BATCH[self.device.type]))
        rows = [
            torch.from_numpy(np.stack([c.ids, np.where(c.replies, c.ids, -100)], 1)) for c in chosen
        ]
        ids, labels = (
            pad_sequence(rows, True, -100)
            .long()
            .to(self.device, non_blocking=True)
            .permute(2, 0, 1)
        )
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            loss = self.model(
                ids.clamp(min=0), (ids >= 0).long(), labels=labels, use_cache=False
            ).loss
        loss.backward()
        update_peer(self.optimizer, RATE, 0, 1)
        return sum(len(c.tokens) for c in chosen)

    def held_bytes(self) -> int:
        return 3 * sum(p.nbytes for p in self.model.parameters())


def instruction_speed(
    base: str, data: Sequence[str], precision: str, rounds: int, world: World
) -> Iterator[dict[str, Any]]:
    """A row for each side, on one device. The peer's steps vary, so speeds are of all together."""
    world, repeats = World(world.device), 10 if world.device.type == "cuda" else 1
    ours = Packed(base, data, precision, world)
    with tempfile.TemporaryDirectory() as folder:
        sides: dict[str, Packed | Padded] = {
            "lmsprint": ours,
            "transformers": Padded(ours, Path(folder)),
        }
    tokens: dict[str, list[int]] = {name: [] for name in sides}
    for side in sides.values():
        side.step()  # warm-up

    def step_of(name: str) -> Callable[[], None]:
        return lambda: tokens[name].append(sides[name].step())

    times = interleaved({name: step_of(name) for name in sides}, world, rounds, repeats)
    speeds = {
        name: np.reshape(tokens[name], (rounds, -1)).mean(axis=1) / times[name] for name in sides
    }
    overall = {name: float(np.mean(tokens[name]) / np.mean(times[name])) for name in sides}
    memory = {name: max(peak_bytes(side, world) for _ in range(2)) for name, side in sides.items()}
    for name, side in sides.items():
        row = {
            "instructions": name,
            "real tokens/s": overall[name],
            "by turns": median_and_range(speeds[name].tolist()),
            "peak MiB": memory[name] / 2**20,
        }
        if side is ours:
            row |= {
                "times the peer": overall[name] / overall["transformers"],
                "of its memory": memory[name] / memory["transformers"],
                "estimated MiB": replace(ours.tuner.footprint, rows=ours.tuner.shape.rows).total
                / 2**20,
            }
        yield row | {"path": side.path}
