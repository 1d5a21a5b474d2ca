"""The size of a decoder's steps, and of the micro-batches that fit in memory. The memory of the
fullest rank is estimated before any weight is read; docs/scaling.md gives the arithmetic."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from data import StepFlags
from lmsprint.decoders.parallel import ROUND, Grid
from lmsprint.decoders.sources import DecoderDataFlags
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from model import ModelConfig
from ops import LOGITS_AT_ONCE, LOGITS_AT_ONCE_CPU

MAX_MICRO_BATCH = {"cuda": 2**14, "cpu": 2**11}  # tokens; more gains no speed
GIB = 2**30
USABLE = 0.9  # share of a GPU's memory; the rest goes to CUDA's context, NCCL and fragmentation
SUGGESTED_LORA_RANK = 16


@dataclass(frozen=True)
class DecoderStepFlags(StepFlags, DecoderDataFlags):
    global_batch_size: Positive[int | None] = None  # --batch_size in rows, or in conversations
    micro_batch_size: Positive[int | None] = None  # rows or conversations a pass; else all that fit
    eval_iters: int | None = None  # --valid_tokens in batches; 0 turns validation off
    memory_gib: Positive[float | None] = None  # memory a rank may use; by default the device's
    rampup_batch_size: tuple[int, ...] = ()  # first batch size, increment, samples in the ramp


Flags = TypeVar("Flags", bound=DecoderStepFlags)


def choose_row_length(given: int | None, usual: int, config: ModelConfig) -> int:
    context = config.learned_positions or config.context_length
    row = min(usual, context) if given is None else given
    if row > context and config.learned_positions:
        raise InputError(f"--row_length {row} passes the model's {context} learned positions")
    if row > context:
        say(
            f"warning: --row_length {row} passes the model's context of {context}; see "
            "--rope_factor"
        )
    return row


def in_tokens(flags: Flags, example_length: float) -> Flags:
    """Converts Megatron-LLM's counts of examples to tokens. Packed examples share rows."""

    def rows(examples: int) -> int:
        return max(1, round(examples * example_length / flags.row_length))

    if flags.global_batch_size:
        flags = replace(flags, batch_size=rows(flags.global_batch_size) * flags.row_length)
        say(
            f"--global_batch_size {flags.global_batch_size} makes steps of {flags.batch_size:,} "
            "tokens"
        )
    if flags.rampup_batch_size:
        start, increment, samples = flags.rampup_batch_size
        grown = flags.batch_size // flags.row_length - rows(start)  # rounded, it may not divide
        flags = replace(
            flags,
            batch_size_start=(rows(start) + grown % rows(increment)) * flags.row_length,
            batch_size_increment=rows(increment) * flags.row_length,
            batch_ramp_tokens=max(1, round(samples * example_length)),
        )
    if flags.eval_iters:
        flags = replace(flags, valid_tokens=flags.eval_iters * flags.batch_size)
    return replace(flags, micro_batch_size=flags.micro_batch_size and rows(flags.micro_batch_size))


def host_memory() -> int:
    """The machine's memory in bytes, or the container's if that is less."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total


def device_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return USABLE * torch.cuda.get_device_properties(device).total_memory
    return host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclass(frozen=True)
class Footprint:
    """The estimated memory of the fullest rank."""

    config: ModelConfig
    grid: Grid
    row_length: int
    rows: int = 1  # in a micro-batch
    recompute: bool = False
    lora_rank: int = 0
    itemsize: int = 2  # of activations
    frozen_itemsize: int = 4  # of the weights that LoRA freezes
    on_gpu: bool = True

    def parts(self) -> dict[str, float]:
        """In bytes."""
        c, (stages, shards, tensor), size = self.config, self.grid, self.itemsize
        heads = c.num_attention_heads + (c.kv_heads or c.num_attention_heads)
        matrices = 3 if "glu" in c.mlp else 2
        inner = (2 * heads * c.head_dim + matrices * c.intermediate_dim) / tensor
        block, table = c.model_dim * inner, c.model_dim * c.vocab_size / tensor
        layers, tables = -(-c.num_layers // stages), 1 if c.tie_head or stages > 1 else 2
        weights = layers * block + tables * table
        state = 16 * weights  # weights, gradients and two moments, in fp32
        if self.lora_rank:
            adapters = layers * self.lora_rank * (inner + (4 + matrices) * c.model_dim)
            state = self.frozen_itemsize * weights + 16 * adapters

        if shards > 1:  # the all-gathered weights, and their unsharded gradients
            working = (size + 4) * (weights if stages > 1 else 2 * block + tables * table)
        elif size < (self.frozen_itemsize if self.lora_rank else 4):  # bf16 copies, for backward
            working = size * (block if self.recompute else layers * block)
        else:
            working = 0
        tokens = self.rows * self.row_length
        at_once = LOGITS_AT_ONCE if self.on_gpu else LOGITS_AT_ONCE_CPU
        logits = min(tokens * c.vocab_size / tensor, max(at_once, 256 * c.vocab_size / tensor))
        head = 8 * table + logits * (size if self.on_gpu and tensor == 1 else 16)

        # The first stage keeps one micro-batch per stage in flight: as much as all layers would.
        channels = inner + (matrices - 1) * c.intermediate_dim / tensor
        per_layer = 2 * (4 + size) * c.model_dim + size * channels
        kept = size * c.model_dim if self.recompute else per_layer
        passed = min(2, stages - 1) * ROUND * stages * size * c.model_dim
        activations = tokens * (c.num_layers * kept + per_layer + passed)
        return {
            "state": state / shards,
            "working copies": working + head,
            "activations": activations,
        }

    @property
    def total(self) -> float:
        return sum(self.parts().values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts().items())
        return f"about {self.total / GIB:.1f} GiB a rank ({parts})"

    def cures(self, available: float) -> list[str]:
        """Sets of flags, each of which would fit."""
        small = replace(self, rows=1, recompute=True)
        for footprint in (replace(self, rows=1), small):
            if footprint.total <= available:
                return [self._flags_for(footprint)]
        ranks, rank = math.prod(self.grid), self.lora_rank or SUGGESTED_LORA_RANK
        lora = [replace(small, lora_rank=rank, grid=Grid(data=ranks))]
        shorter = [replace(small, row_length=self.row_length // 2**i) for i in range(1, 4)]
        spread = [
            replace(small, grid=grid)
            for count in (ranks * 2**i for i in range(10))
            for tensor in ([1] if self.lora_rank else [1, 2, 4, 8])
            if count % tensor == 0
            and not (grid := Grid(1, count // tensor, tensor)).fault(self.config)
        ]
        ways = [[f for f in way if f.total <= available] for way in (lora, shorter, spread)]
        return [self._flags_for(way[0]) for way in ways if way]

    def _flags_for(self, other: "Footprint") -> str:
        def flags(f: Footprint) -> list[str]:
            return [
                f"--micro_batch_size {f.rows}",
                "--gradient_checkpointing" * f.recompute,
                f"--lora_rank {f.lora_rank}",
                f"--row_length {f.row_length}",
                f"--tensor_model_parallel_size {f.grid.tensor}",
                f"--pipeline_model_parallel_size {f.grid.pipeline}",
                f"on {math.prod(f.grid)} ranks",
            ]

        return " ".join(flag for flag in flags(other) if flag not in flags(self))

    def require_fit(self, available: float) -> None:
        if self.total > available:
            cures = "; or with ".join(self.cures(available)) or "a smaller model"
            raise InputError(
                f"this needs {self}, and a rank has {available / GIB:.1f}. It would fit with "
                f"{cures}. That is an estimate: --memory_gib overrules the limit"
            )


def micro_batch_rows(flags: DecoderStepFlags, one_row: Footprint, world: World) -> int:
    """The rows in a micro-batch. A run that cannot fit in memory is refused."""
    grid, available = one_row.grid, min(world.gather(device_memory(world.device)))
    available = flags.memory_gib * GIB if flags.memory_gib else available
    own = math.ceil(flags.batch_size // flags.row_length / grid.data)
    if flags.batch_size // flags.row_length < grid.data:
        say("warning: a step has fewer rows than there are FSDP2 shards; raise --batch_size")
    if flags.micro_batch_size or flags.grad_accum_per_device:
        rows = min(
            own, flags.micro_batch_size or math.ceil(own / (flags.grad_accum_per_device or 1))
        )
    else:  # a pipeline's bubble shrinks with more micro-batches
        most = MAX_MICRO_BATCH[world.device.type] // flags.row_length
        most = min(most, own // (4 * grid.pipeline - 3))
        fitting = [n for n in range(1, most + 1) if replace(one_row, rows=n).total <= available]
        rows = math.ceil(own / math.ceil(own / max(fitting, default=1)))
    footprint = replace(one_row, rows=rows)
    if flags.num_steps or footprint.parts()["state"] / 4 > available:  # the weights alone
        footprint.require_fit(available)
    say(f"estimated memory: {footprint}")
    return rows
