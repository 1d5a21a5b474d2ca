"""Warm-up's choice of GPU kernels. It takes one only if the code that the kernel replaces is
unedited, if the kernel is right, and if it is faster than that code at the run's own sizes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ops
from lmsprint.devices import World
from lmsprint.errors import say, summary
from lmsprint.training.edits import may_replace, replaced_by
from lmsprint.training.kernel_checks import (
    CASES,
    TOLERANCE,
    flash_versions,
    randn,
    relative_error,
    use_flash,
)
from lmsprint.training.leaks import disturbed
from model import Batch, Context, StepOptions, Transformer
from optim import Optimizer, orthogonalise

BLOCK_TOLERANCE = 3e-2  # of a whole block, whose residual stream dilutes a kernel's error
TIMED_CALLS = 10
FUSED_KERNELS = "heads", "mlp"  # each stands in for a few lines of a layer
Trial = Callable[[bool], list[Tensor]]  # outputs and gradients, with the kernel or without


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float = 0.0
    reference_seconds: float = 0.0
    fault: str | None = None

    @property
    def won(self) -> bool:
        return not self.fault and self.seconds < self.reference_seconds


def unedited(path: str, description: str, model: Transformer, world: World) -> bool:
    """Whether the code that a faster path replaces is as it was, on all ranks."""
    return world.all(may_replace(replaced_by(path, model), description))


def usable(path: str, model: Transformer, world: World, timings: list[Timing]) -> bool:
    """Whether it is unedited, and passes its checks on every rank. `timings` receives a fault."""
    description = "flex attention" if path == "flex" else f"the {path} kernel"
    if not unedited(path, description, model, world):
        return False
    like, fault = torch.empty(0, dtype=model.backend.dtype, device=world.device), None
    try:
        for case in CASES[path](model.config, like):
            if not (error := case.error()) <= TOLERANCE[like.dtype]:
                fault = f"it is off by {error:.2g}"
    except Exception as failure:  # a compiler or a driver can fail in any way
        fault = summary(failure)
    for rank, fault_there in enumerate(world.gather(fault)):
        if fault_there:
            timings.append(Timing(description, fault=fault_there))
            say(
                f"warning: {description} failed its check on rank {rank} ({fault_there}); all "
                "ranks take a slower path"
            )
            return False
    return True


def take_usable(
    model: Transformer, world: World, kernels: bool, muon: bool, flex: bool, faults: list[Timing]
) -> None:
    """Switches on what is wanted and usable. `choose_kernels` tries heads and mlp, in a block."""
    has_softmax, has_experts = model.task is None or model.encoder, model.config.num_experts > 1
    wanted = itertools.compress(["loss", "muon", "experts"], [has_softmax, muon, has_experts])
    taken = tuple(name for name in wanted if kernels and usable(name, model, world, faults))
    model.backend = model.backend._replace(kernels=taken)
    if flex and usable("flex", model, world, faults):
        model.backend = model.backend._replace(attention="flex")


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


def compare(name: str, trial: Trial, world: World, check: bool = True) -> Timing:
    """Times a kernel and its reference. All ranks come to one verdict, by their mean times."""
    try:
        error = relative_error(trial(True), trial(False)) if check else 0.0
        ours, reference = (seconds(partial(trial, side), world.device) for side in (True, False))
        own = Timing(name, ours, reference)
        if not error <= BLOCK_TOLERANCE:
            own = Timing(name, fault=f"its results are off by {error:.2g}")
    except Exception as failure:  # a compiler or a driver can fail in any way
        own = Timing(name, fault=summary(failure))
    timings = world.gather(own)
    result = next((each for each in timings if each.fault), None) or Timing(
        name,
        sum(each.seconds for each in timings) / len(timings),
        sum(each.reference_seconds for each in timings) / len(timings),
    )
    times = (
        f"{1e3 * result.seconds:.3f} ms with it, {1e3 * result.reference_seconds:.3f} ms without"
    )
    say(f"{name}: {result.fault or times}; it {'wins' if result.won else 'loses'}")
    return result


def with_kernel(backend: ops.Backend, name: str, on: bool = True) -> ops.Backend:
    others = tuple(kernel for kernel in backend.kernels if kernel != name)
    return backend._replace(kernels=(*others, name) if on else others)


def layer_trial(model: Transformer, batch: Batch, kinds: str, kernel: str) -> Trial:
    """Whole blocks, one of each kind, so that what a kernel costs its neighbours counts too.
    Both sides take the kernels that have won so far."""
    stack: Any = model.encoder or model
    batch = batch.encoder_input.source if batch.encoder_input else batch
    like = torch.empty(0, dtype=model.backend.dtype, device=batch.tokens.device)
    x, upstream = (
        randn(len(batch.tokens), model.config.model_dim, like=like, seed=i).requires_grad_()
        for i in (0, 1)
    )
    blocks = [disturbed(stack.blocks[stack.config.layer_kinds.index(kind)]) for kind in kinds]

    without = model.backend._replace(flash="")
    with_it = with_kernel(without, kernel) if kernel != "flash" else without._replace(flash=kinds)
    ids = batch.tokens, batch.doc_start, batch.doc_stop
    contexts = {
        side: Context(backend, ops.make_masks(stack.config, batch, backend), *ids, upstream)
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
    hidden = randn(len(batch.target_value), model.config.model_dim, like=like).requires_grad_()

    def outputs(side: bool) -> list[Tensor]:
        model.backend = with_kernel(model.backend, "loss", side)
        loss = model.loss(hidden, batch)
        return list(torch.autograd.grad(loss, hidden))

    return outputs


def muon_trial(optimizer: Optimizer) -> Trial:
    like = torch.empty(0, dtype=optimizer.model.backend.dtype, device=optimizer.world.device)
    stacks = [
        randn(bucket.grid[0], *bucket.matrix_shape, like=like)
        for bucket in optimizer.buckets
        if bucket.matrix_shape
    ]
    xxt = {True: ops.xxt_triton, False: ops.xxt_plain}
    return lambda side: [orthogonalise(stack, xxt[side]) for stack in stacks]


def choose_kernels(
    optimizer: Optimizer, batch: Batch, stages: Sequence[StepOptions]
) -> Iterator[Timing]:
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
        result = compare(f"the {name} kernel", trial(), world, name in FUSED_KERNELS)
        model.backend = with_kernel(model.backend, name, result.won)
        yield result


def choose_flash(
    model: Transformer, batch: Batch, options: StepOptions, world: World
) -> Iterator[Timing]:
    """Flash attention 3, where it is installed, against flex in each kind of layer. Version 2,
    which comes with torch, is not tried: it is slower than flex on an H100."""
    config = model.config
    if not batch.borders or model.backend.dtype.itemsize > 2 or config.kv_heads:
        return
    if 3 not in flash_versions(world) or not unedited("flash", "flash attention", model, world):
        return

    def with_version_3(trial: Trial, side: bool) -> list[Tensor]:
        use_flash(3)  # within `compare`, which reports a package that fails to load
        return trial(side)

    for kind in sorted(set(config.layer_kinds)):
        # Flash attention's window is compiled in, so it cannot follow a schedule.
        if config.window(kind, options.windows) == config.window(kind):
            trial = partial(with_version_3, layer_trial(model, batch, kind, "flash"))
            result = compare(f"flash attention 3 in place of flex, in {kind} layers", trial, world)
            if result.won:
                model.backend = model.backend._replace(flash=model.backend.flash + kind)
            yield result
