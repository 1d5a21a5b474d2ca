"""Before a decoder's first step: its initial weights, and warm-up."""

import gc
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from data import BatchShape, to_device
from lmsprint.decoders.lora import LoraFlags, add_lora
from lmsprint.decoders.parallel import Engine
from lmsprint.decoders.stage import VOCAB_ROWS, Stage
from lmsprint.devices import collecting_rarely
from lmsprint.errors import InputError
from lmsprint.hf import loading
from lmsprint.hf.added import added_names, partly_built
from lmsprint.hf.weights import Weights
from lmsprint.training.warmup import rows_that_work
from model import Batch, ModelConfig, Transformer, gpt2_values
from ops import uncompiled


def meta_model(config: ModelConfig) -> Transformer:
    with torch.device("meta"):
        return Transformer(config)


def tensors_of(model: Transformer) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def initial_weights(
    base_model: str | None,
    model: Transformer,
    wanted: dict[str, torch.Size],
    known_tokens: int,
    added: Sequence[int],
    copied_from: Mapping[int, int],
    seed: int,
) -> Weights:
    """Yields one tensor at a time. An added token's embedding starts as the mean of the others, so
    that it disturbs no prediction, unless `copied_from` names a token to copy."""
    whole, left = tensors_of(model), dict(wanted)
    if base_model:
        base = meta_model(loading.load_config(base_model))
        stored = wanted.keys() & base.state_dict()
        for name, value in loading.stream_weights(base_model, base, stored):
            by_token = name in VOCAB_ROWS or value.shape != whole[name].shape
            if by_token and added:
                mean = value[:known_tokens].mean(dim=0)
                value = torch.cat([value, mean.expand(len(whole[name]) - len(value), -1)])
                value[list(added)] = mean
            if by_token and copied_from:
                value[list(copied_from)] = value[list(copied_from.values())]
            del left[name]
            yield name, value
    # model.py initialises the vectors, and whatever an edit adds. Matrices are drawn one by one.
    small = [name for name, tensor in whole.items() if tensor.ndim < 2]
    made = tensors_of(partly_built(model.config, {*small, *added_names(model)}, seed))
    for name, shape in left.items():
        torch.manual_seed(zlib.crc32(f"{seed} {name}".encode()))  # the same in any layout of ranks
        if name in made:
            value = made[name]
            yield name, gpt2_values(model, name, value.shape) if value.is_meta else value
        else:  # LoRA's factors, whose product starts at zero
            yield name, torch.randn(shape) * shape[1] ** -0.5 * name.endswith("lora_in")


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
