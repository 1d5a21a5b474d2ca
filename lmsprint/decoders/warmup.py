"""Before the clock starts: find a path and a micro-batch that work on every rank.

A spread model's step holds collectives, so a rank that failed in it would leave the others waiting.
Each rank therefore tries a stand-in that needs no other rank, and then they agree.
"""

import gc
import math
from dataclasses import replace

import torch

from data import BatchShape, to_device
from lmsprint.decoders.lora import LoraFlags, add_lora
from lmsprint.decoders.parallel import Engine
from lmsprint.decoders.stage import Stage
from lmsprint.decoders.start import tensors_of
from lmsprint.errors import InputError, say


def stand_in(engine: Engine, flags: LoraFlags) -> Stage:
    """This rank's share of each matrix. One block's weights serve in every layer, as FSDP gathers
    one at a time. The activations are the real step's, or a pipeline's first stage's."""
    real, (_, copies, tensor) = engine.stage, engine.grid
    c = replace(real.config, head_size=real.config.head_dim)
    split = "num_attention_heads", "kv_heads", "intermediate_dim", "vocab_size"
    stage = type(real)(replace(c, **{n: getattr(c, n) // tensor for n in split if getattr(c, n)}))
    for setting in ("compute_dtype", "flex", "kernels", "recompute", "dropout"):
        setattr(stage, setting, getattr(real, setting))
    for i in range(1, c.num_layers):
        stage.blocks[i] = stage.blocks[0]
    if flags.lora_rank:
        add_lora(stage, flags, real.tuned_ids, torch.float32)
    stage.to(real.compute_dtype if copies > 1 else torch.float32)
    for value in tensors_of(stage.to_empty(device=engine.world.device)).values():
        value.data.zero_()
    return stage


def _fault(
    engine: Engine, flags: LoraFlags, shape: BatchShape, compiled: bool
) -> tuple[str, str] | None:
    from torch._dynamo.exc import ShortenTraceback as CompilerError  # slow to import

    try:
        for param in (param for param in engine.stage.parameters() if param.requires_grad):
            param.grad = torch.zeros_like(param)  # as after a step's first micro-batch
        stage = engine.stage if engine.world.size == 1 else stand_in(engine, flags)
        stage.compile_blocks("inductor" if compiled else None)
        for batch in reversed(shape.examples()[0 if compiled else -1 :]):
            stage(None, batch=to_device(batch, engine.world.device)).sum().backward()
    except (torch.OutOfMemoryError, CompilerError) as error:
        memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        return "memory" if memory else "compiler", " ".join(str(error).split())[:200]
    return None


def rehearse(
    engine: Engine, flags: LoraFlags, shape: BatchShape, compiled: bool
) -> tuple[BatchShape, bool]:
    """Returns the shape and whether to compile. If even one row fails, the real step decides."""
    while True:
        faults = dict(filter(None, engine.world.gather(_fault(engine, flags, shape, compiled))))
        engine.stage.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        if "compiler" in faults:
            say(f"warning: compiling failed ({faults['compiler']}); all ranks take a slower path")
            compiled = engine.stage.flex = False
        elif faults and shape.rows > 1:
            shape = replace(shape, rows=math.ceil(shape.rows / 2))
            say(f"warning: out of memory; all ranks halve the micro-batch to {shape.rows} row(s)")
        else:
            return shape, compiled


def first_steps(engine: Engine, shape: BatchShape, count: int, compiled: bool) -> None:
    """The real passes, which compile. A rank that fails here ends, and torchrun ends the others."""
    count = count if engine.grid.pipeline > 1 else min(2, count)
    try:
        for batch in shape.examples()[0 if compiled else -1 :]:
            engine.backward([to_device(batch, engine.world.device)] * count)
    except torch.OutOfMemoryError:
        cures = ["a lower --micro_batch_size"] * (shape.rows > 1)
        cures += ["--gradient_checkpointing"] * (not engine.stage.recompute)
        raise InputError(
            f"{shape.rows} row(s) of {shape.row_length} tokens do not fit in memory; try "
            f"{', '.join([*cures, 'a lower --row_length'])}, --lora_rank or more ranks"
        ) from None
    engine.stage.zero_grad()
