"""A kernel written with no card at hand may be wrong, or slow. These try each one on the card."""

import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import attention

import ops
from lmsprint.devices import World
from lmsprint.errors import say
from lmsprint.training.edits import may_replace, replaced_by
from model import Batch, Context, ModelConfig, StepOptions, Transformer
from optim import Optimizer, orthogonalise

# Of the norm. A wrong kernel is off by about 1.
TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 6e-2}
LAYER_TOLERANCE = 3e-2  # of a whole block, whose residual stream dilutes a kernel's error
TIMED_CALLS = 10
FUSED_KERNELS = "heads", "mlp"  # each stands in for a few lines of a layer
Trial = Callable[[bool], list[Tensor]]  # outputs and gradients: by the kernel, or by its twin


def relative_error(ours: list[Tensor], twins: list[Tensor]) -> float:
    errors = [
        (a.double() - b.double()).norm() / b.double().norm()
        for a, b in zip(ours, twins, strict=True)
    ]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def unedited(path: str, description: str, model: Transformer, world: World) -> bool:
    """Whether the code that a faster path replaces is as it was, on all ranks."""
    return world.all(may_replace(replaced_by(path, model), description))


def _randn(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))
    return values.to(like).requires_grad_()


# ------------------------------ Checks, at small sizes


def check_loss_kernel(config: ModelConfig, like: Tensor) -> float:
    """Each check returns the error against the plain twin, in the device and dtype of `like`."""
    rows, vocab, width = 48, config.vocab_size, config.model_dim
    inputs = [
        _randn(rows, width, like=like),
        _randn(vocab, width, like=like.float()),
        _randn(vocab, like=like.float()),
    ]
    labels = torch.arange(rows, device=like.device) * (vocab - 1) // (rows - 1)
    weights = torch.linspace(0, 1, rows, device=like.device)

    def outputs(kernels: bool) -> list[Tensor]:
        hidden, head, bias = inputs
        loss = ops.linear_cross_entropy(
            hidden, head * (3 / width**0.5), bias, labels, weights, config.logit_softcap, kernels
        )
        return [loss, *torch.autograd.grad(loss, inputs)]

    return relative_error(outputs(True), outputs(False))


def check_muon_kernel(config: ModelConfig, like: Tensor) -> float:
    width = config.model_dim
    stacks = [
        _randn(2, width, columns, like=like).detach()
        for columns in (width, config.intermediate_dim)
    ]
    ours = [orthogonalise(stack, ops.xxt_triton) for stack in stacks]
    return relative_error(ours, [orthogonalise(stack) for stack in stacks])


def check_experts(config: ModelConfig, like: Tensor) -> float:
    width = config.model_dim
    inputs = [_randn(100, width, like=like), _randn(4, config.intermediate_dim, width, like=like)]
    ends = torch.tensor([3, 3, 70, 100], dtype=torch.int32, device=like.device)  # one has no token

    def outputs(kernels: bool) -> list[Tensor]:
        out = ops.grouped_matmul(inputs[0], inputs[1], ends, kernels)
        return [out, *torch.autograd.grad(out, inputs, out.detach())]

    return relative_error(outputs(True), outputs(False))


def check_flex(config: ModelConfig, like: Tensor) -> float:
    length = 1025  # full, partial and ragged blocks
    index = torch.arange(length, device=like.device, dtype=torch.int32)
    bounds = index.new_tensor([0, 5, 135, 144, length])
    document = torch.bucketize(index, bounds, right=True)
    inputs = _randn(4, length, config.num_attention_heads, config.head_dim, like=like)
    compiler = partial(torch.compile, fullgraph=True, dynamic=False)

    def outputs(attend: Callable[..., Tensor], flex: bool, window: int) -> list[Tensor]:
        documents = bounds[document - 1], bounds[document]
        make = partial(ops.flex_layout, compile=compiler) if flex else ops.blocked_layout
        layout = make(*documents, window, window)
        if config.encoder_layers:  # cross-attention's mask is not square
            layout = ops.cross_layout(layout.first[:700], layout.stop[:700], length, flex, compiler)
        queries, groups = len(layout.first), config.kv_heads
        out = attend(inputs[0, :queries], inputs[1, :, :groups], inputs[2, :, :groups], layout)
        return [out, *torch.autograd.grad(out, inputs, inputs[3, :queries].detach())[0][:3]]

    windows = [400, 65] if "L" in config.layer_kinds else [400]  # a narrow one shifts the queries
    ours, twins = (
        [each for window in windows for each in outputs(attend, flex, window)]
        for attend, flex in [(compiler(ops.attend), True), (ops.attend, False)]
    )
    return relative_error(ours, twins)


# ------------------------------ Races, at the run's sizes


@dataclass(frozen=True)
class Race:
    name: str
    seconds: float = 0.0
    twin_seconds: float = 0.0
    fault: str | None = None

    @property
    def won(self) -> bool:
        return not self.fault and self.seconds < self.twin_seconds


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """Of one call, in the quicker of two rounds."""
    ends = []
    for calls in (1, TIMED_CALLS, TIMED_CALLS):  # the first compiles
        for _ in range(calls):
            action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        ends.append(time.perf_counter())
    return min(ends[1] - ends[0], ends[2] - ends[1]) / TIMED_CALLS


def race(name: str, trial: Trial, world: World, check: bool = True) -> Race:
    """All ranks come to the same verdict, by their mean times."""
    try:
        error = relative_error(trial(True), trial(False)) if check else 0.0
        ours, twin = (seconds(partial(trial, side), world.device) for side in (True, False))
        own = Race(name, ours, twin)
        if not error <= LAYER_TOLERANCE:
            own = Race(name, fault=f"its results are off by {error:.2g}")
    except Exception as failure:  # a compiler or a driver can fail in any way
        own = Race(name, fault=summary(failure))
    races = world.gather(own)
    result = next((each for each in races if each.fault), None) or Race(
        name,
        sum(each.seconds for each in races) / len(races),
        sum(each.twin_seconds for each in races) / len(races),
    )
    times = f"{1e3 * result.seconds:.3f} ms with it, {1e3 * result.twin_seconds:.3f} ms without"
    say(f"{name}: {result.fault or times}; it {'wins' if result.won else 'loses'}")
    return result


def _disturbed(block: nn.Module) -> Any:
    """A copy. An edit that starts as the identity, or behind a matrix of zeros, would not show."""
    replaced = {}
    for i, param in enumerate(block.parameters()):
        noise = _randn(*param.shape, like=param, seed=i)
        values = noise / param.shape[1] ** 0.5 if param.ndim == 2 else param + noise / 4
        replaced[id(param)] = nn.Parameter(values.detach())
    return deepcopy(block, replaced)


def with_kernel(backend: ops.Backend, name: str, on: bool = True) -> ops.Backend:
    return backend._replace(
        kernels=tuple(sorted({*backend.kernels} - {name} | ({name} if on else set())))
    )


def layer_trial(model: Transformer, batch: Batch, kinds: str, kernel: str) -> Trial:
    """Whole blocks, one of each kind, so that what a kernel costs its neighbours counts too.
    Both sides take the kernels that have won so far."""
    stack: Any = model.encoder or model
    batch = batch.encoder_input.source if batch.encoder_input else batch
    like = torch.empty(0, dtype=model.backend.dtype, device=batch.tokens.device)
    x, upstream = (
        _randn(len(batch.tokens), model.config.model_dim, like=like, seed=i) for i in (0, 1)
    )
    blocks = [_disturbed(stack.blocks[stack.config.layer_kinds.index(kind)]) for kind in kinds]

    without = model.backend._replace(flash="")
    with_it = with_kernel(without, kernel) if kernel != "flash" else without._replace(flash=kinds)
    contexts = {
        side: Context(backend, ops.make_masks(stack.config, batch, backend), batch.tokens, upstream)
        for side, backend in [(True, with_it), (False, without)]
    }

    def outputs(side: bool) -> list[Tensor]:
        results, run_blocks = [], model.backend.compile(stack.run_blocks)
        for block in blocks:
            out = run_blocks([block], x, contexts[side], last=False)
            inputs = x, block.attention.query.weight, next(block.mlp.parameters())
            results += [out, *torch.autograd.grad(out, inputs, upstream.detach())]
        return results

    return outputs


def loss_trial(model: Transformer, batch: Batch) -> Trial:
    like = torch.empty(0, dtype=model.backend.dtype, device=batch.tokens.device)
    hidden = _randn(len(batch.target_value), model.config.model_dim, like=like)

    def outputs(side: bool) -> list[Tensor]:
        model.backend = with_kernel(model.backend, "loss", side)
        loss = model.loss(hidden, batch)
        return list(torch.autograd.grad(loss, hidden))

    return outputs


def muon_trial(optimizer: Optimizer) -> Trial:
    like = torch.empty(0, dtype=optimizer.model.backend.dtype, device=optimizer.world.device)
    stacks = [
        _randn(bucket.grid[0], *bucket.matrix_shape, like=like).detach()
        for bucket in optimizer.buckets
        if bucket.matrix_shape
    ]
    grams = {True: ops.xxt_triton, False: ops.xxt_plain}
    return lambda side: [orthogonalise(stack, grams[side]) for stack in stacks]


def race_kernels(
    optimizer: Optimizer, batch: Batch, stages: Sequence[StepOptions]
) -> Iterator[Race]:
    """Leaves the winners switched on in the model, which is compiled, with flex attention."""
    model, world = optimizer.model, optimizer.world
    block, config = model.blocks[0], (model.encoder or model).config
    kinds = "".join(sorted(set(config.layer_kinds)))
    fusing = model.backend.dtype.itemsize == 2  # fp32 would round to TF32
    fusable = {
        "heads": block.attention.fusable,
        "mlp": getattr(block.mlp, "fusable", False) and not stages[0].dropout.inner,
    }
    trials: dict[str, Callable[[], Trial]] = {
        name: partial(layer_trial, model, batch, kinds, name)
        for name in FUSED_KERNELS
        if fusing and fusable[name] and unedited(name, f"the {name} kernel", model, world)
    }
    # These two have passed their checks already.
    if "loss" in model.backend.kernels and not all(options.vocab_sample for options in stages):
        trials["loss"] = partial(loss_trial, model, batch)
    if "muon" in model.backend.kernels:
        trials["muon"] = partial(muon_trial, optimizer)
    for name in ("loss", "muon"):
        model.backend = with_kernel(model.backend, name, on=False)
    for name, trial in trials.items():
        result = race(f"the {name} kernel", trial(), world, name in FUSED_KERNELS)
        model.backend = with_kernel(model.backend, name, result.won)
        yield result


def flash_versions(world: World) -> list[int]:
    """torch has flash attention 2. It can call version 3, which is a package of its own."""
    installed = importlib.util.find_spec("flash_attn_interface") is not None
    return [2, 3] if world.all(installed) else [2]


def flash_version() -> int:
    return 3 if attention.current_flash_attention_impl() == "FA3" else 2


def use_flash(version: int) -> None:
    """For the whole process. Compiled code follows, with no new compilation."""
    if version > flash_version():
        attention.activate_flash_attention_impl("FA3")
    elif version < flash_version():
        attention.restore_flash_attention_impl()


def race_flash(
    model: Transformer, batch: Batch, options: StepOptions, world: World
) -> Iterator[Race]:
    """Each version against flex, in each kind of layer. A process can use only one version, so
    the one that saves the most is taken, in the kinds of layer where it wins."""
    config = model.config
    if not batch.borders or model.backend.dtype.itemsize > 2 or config.kv_heads:
        return
    if not unedited("flash", "flash attention", model, world):
        return
    # Flash attention's window is compiled in, so it cannot follow a schedule.
    kinds = sorted(set(config.layer_kinds))
    fixed = [kind for kind in kinds if config.window(kind, options.windows) == config.window(kind)]
    trials = {kind: layer_trial(model, batch, kind, "flash") for kind in fixed}

    def under(version: int, kind: str, side: bool) -> list[Tensor]:
        use_flash(version)  # within the race, which reports a version that fails to load
        return trials[kind](side)

    saved: dict[int, dict[str, float]] = {version: {} for version in flash_versions(world)}
    for version, kind in itertools.product(saved, fixed):
        name = f"flash attention {version} in place of flex, in {kind} layers"
        result = race(name, partial(under, version, kind), world)
        if result.won:
            layers = config.layer_kinds.count(kind)
            saved[version][kind] = layers * (result.twin_seconds - result.seconds)
        yield result
    best = max(saved, key=lambda version: sum(saved[version].values()))
    use_flash(best)
    model.backend = model.backend._replace(flash="".join(saved[best]))
