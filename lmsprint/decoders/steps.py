"""The size of a decoder's steps, and of the micro-batches that fit in memory. The memory of the
fullest rank is estimated before any weight is read, and warm-up then tries the micro-batch.
docs/scaling.md gives the arithmetic."""

import gc
import math
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from data import BatchShape, StepFlags, to_device
from lmsprint.decoders.lora import LoraFlags, add_lora
from lmsprint.decoders.parallel import ROUND, Engine, Grid
from lmsprint.decoders.sources import DecoderDataFlags
from lmsprint.decoders.stage import Stage, tensors_of
from lmsprint.devices import World, collecting_rarely, device_memory
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from lmsprint.training.warmup import rows_that_work
from model import Batch, ModelConfig
from ops import LOGITS_AT_ONCE, LOGITS_AT_ONCE_CPU, uncompiled

MAX_MICRO_BATCH = {"cuda": 2**14, "cpu": 2**11}  # tokens; more gains no speed
GIB = 2**30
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


def _local_stand_in(engine: Engine, flags: LoraFlags) -> Stage:
    """A stage with the real one's activations and shard sizes, that runs no collective. One
    block's weights serve in every layer, as FSDP2 gathers one block at a time."""
    real, (_, shards, tensor) = engine.stage, engine.grid
    c = replace(real.config, head_size=real.config.head_dim)
    split = "num_attention_heads", "kv_heads", "intermediate_dim", "vocab_size"
    stage = type(real)(replace(c, **{n: getattr(c, n) // tensor for n in split if getattr(c, n)}))
    stage.backend, stage.dropout = real.backend, real.dropout
    for i in range(1, c.num_layers):
        stage.blocks[i] = stage.blocks[0]
    if flags.lora_rank:
        add_lora(stage, flags, real.tuned_ids, torch.float32)
    stage.to(real.backend.dtype if shards > 1 else torch.float32)
    for value in tensors_of(stage.to_empty(device=engine.world.device)).values():
        value.data.zero_()
    return stage


def _examples(stage: Stage, shape: BatchShape) -> list[Batch]:
    """One batch for each number of target slots to compile. Uncompiled, only the largest."""
    return shape.examples()[-1 if stage.backend.compile is uncompiled else 0 :]


@collecting_rarely()
def shape_that_fits(engine: Engine, flags: LoraFlags, shape: BatchShape) -> BatchShape:
    """A rank that failed in a real step would leave the others waiting in a collective. So each
    tries a local stand-in, and then all agree. If even one row fails, the real step decides."""
    real, world = engine.stage, engine.world

    def attempt(rows: int) -> None:
        for param in (param for param in real.parameters() if param.requires_grad):
            param.grad = torch.zeros_like(param)  # as after a step's first micro-batch
        stage = real if world.size == 1 else _local_stand_in(engine, flags)
        for batch in reversed(_examples(stage, replace(shape, rows=rows))):
            stage(None, batch=to_device(batch, world.device)).sum().backward()

    rows = rows_that_work(attempt, shape.rows, real, world)
    real.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return replace(shape, rows=rows or 1)


@collecting_rarely()
def compile_real_passes(engine: Engine, shape: BatchShape, count: int) -> None:
    """A rank that fails here ends, and torchrun then ends the others."""
    count = count if engine.grid.pipeline > 1 else min(2, count)
    try:
        for batch in _examples(engine.stage, shape):
            engine.backward([to_device(batch, engine.world.device)] * count)
    except torch.OutOfMemoryError:
        cures = ["a lower --micro_batch_size"] * (shape.rows > 1)
        cures += ["--gradient_checkpointing"] * (not engine.stage.backend.recompute)
        raise InputError(
            f"{shape.rows} row(s) of {shape.row_length} tokens do not fit in memory; try "
            f"{', '.join([*cures, 'a lower --row_length'])}, --lora_rank or more ranks"
        ) from None
    engine.stage.zero_grad()
