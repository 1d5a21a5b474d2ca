"""Before the clock starts: find a path and a micro-batch that work on every rank.

A spread model's step holds collectives, so a rank that failed in it would leave the others waiting.
Each rank therefore tries a stand-in that needs no other rank, and then they agree.
"""

import gc
from dataclasses import replace

import torch

from data import BatchShape, to_device
from lmsprint.decoders.lora import LoraFlags, add_lora
from lmsprint.decoders.parallel import Engine
from lmsprint.decoders.stage import Stage
from lmsprint.decoders.start import tensors_of
from lmsprint.devices import collecting_rarely
from lmsprint.errors import InputError
from lmsprint.training.warmup import rows_that_work
from model import Batch
from ops import uncompiled


def stand_in(engine: Engine, flags: LoraFlags) -> Stage:
    """This rank's share of each matrix. One block's weights serve in every layer, as FSDP gathers
    one at a time. The activations are the real step's, or a pipeline's first stage's."""
    real, (_, copies, tensor) = engine.stage, engine.grid
    c = replace(real.config, head_size=real.config.head_dim)
    split = "num_attention_heads", "kv_heads", "intermediate_dim", "vocab_size"
    stage = type(real)(replace(c, **{n: getattr(c, n) // tensor for n in split if getattr(c, n)}))
    stage.backend, stage.dropout = real.backend, real.dropout
    for i in range(1, c.num_layers):
        stage.blocks[i] = stage.blocks[0]
    if flags.lora_rank:
        add_lora(stage, flags, real.tuned_ids, torch.float32)
    stage.to(real.backend.dtype if copies > 1 else torch.float32)
    for value in tensors_of(stage.to_empty(device=engine.world.device)).values():
        value.data.zero_()
    return stage


def _examples(stage: Stage, shape: BatchShape) -> list[Batch]:
    """Each capacity compiles. Uncompiled, only the largest matters."""
    return shape.examples()[-1 if stage.backend.compile is uncompiled else 0 :]


@collecting_rarely()
def rehearse(engine: Engine, flags: LoraFlags, shape: BatchShape) -> BatchShape:
    """Returns the shape that fits. If even one row fails, the real step decides."""
    real, world = engine.stage, engine.world

    def attempt(rows: int) -> None:
        for param in (param for param in real.parameters() if param.requires_grad):
            param.grad = torch.zeros_like(param)  # as after a step's first micro-batch
        stage = real if world.size == 1 else stand_in(engine, flags)
        for batch in reversed(_examples(stage, replace(shape, rows=rows))):
            stage(None, batch=to_device(batch, world.device)).sum().backward()

    rows = rows_that_work(attempt, shape.rows, real, world)
    real.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    return replace(shape, rows=rows or 1)


@collecting_rarely()
def first_steps(engine: Engine, shape: BatchShape, count: int) -> None:
    """The real passes, which compile. A rank that fails here ends, and torchrun ends the others."""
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
