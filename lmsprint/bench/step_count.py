"""The process behind `bench.py roofline`: a recipe's own warm-up and step, on a pretended H100."""

import json
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import finetune
import ops
import train_mlm
import train_mup
import train_ul2
from data import to_device
from lmsprint.bench.gpu import synthetic_corpus
from lmsprint.bench.h100 import always
from lmsprint.bench.launches import Launch, LaunchCounter, bytes_in, spilled_bytes
from lmsprint.bench.ours import DecoderTuning, EncoderTuning, Pretraining, Recipe
from lmsprint.bench.roofline import Roofline
from lmsprint.devices import World, peak_flops
from lmsprint.errors import InputError, clean_exit, say, summary
from lmsprint.training import autotune, kernel_checks
from lmsprint.training.pretraining import load_start
from model import StepOptions, Transformer

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
PRETRAINING = {"mlm": train_mlm, "ul2": train_ul2, "mup": train_mup, "gpt": train_mup}


def matmul_cost(x: Tensor, matrix: Tensor, **_: Any) -> tuple[float, int]:
    return 2 * len(x) * matrix.numel(), 0


def xxt_cost(x: Tensor, TILE: int, **_: Any) -> tuple[float, int]:
    tiles = -(-x.shape[1] // TILE)  # of which one triangle is computed
    return x.numel() * x.shape[1] * (tiles + 1) / tiles, 0


KERNEL_COSTS: dict[str, Callable[..., tuple[float, int]]] = {
    "rotated_heads_kernel": matmul_cost,
    "relu2_kernel": matmul_cost,
    "xxt_kernel": xxt_cost,
    "softmax_loss_kernel": lambda logits, **_: (0, bytes_in(logits)),  # which it also writes
}


@dataclass(frozen=True)
class CountedWorld(World):
    """Stands for the first of several ranks, and only counts the bytes of its collectives."""

    sent: list[int] = field(default_factory=list)

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def sum(self, tensor: Tensor) -> Tensor:
        self.sent.append(2 * tensor.nbytes * (self.size > 1))
        return tensor

    def reduce_scatter(self, part: Tensor, whole: Tensor) -> Any:
        return self.broadcast(whole, 0)

    def all_gather(self, whole: Tensor, part: Tensor) -> Any:
        return self.broadcast(whole, 0)

    def reduce(self, tensor: Tensor, owner: int) -> Any:
        return self.broadcast(tensor, owner)

    def broadcast(self, tensor: Tensor, owner: int) -> Any:
        self.sent.append(tensor.nbytes)
        return SimpleNamespace(wait=always(None))


def on_fake_gpu(model: Transformer) -> Transformer:
    for module in model.modules():
        for name, x in [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]:
            fake = torch.empty(x.shape, dtype=x.dtype, device=GPU)
            is_parameter = isinstance(x, nn.Parameter)
            setattr(module, name, nn.Parameter(fake, x.requires_grad) if is_parameter else fake)
    return model


def recipe_of(name: str, words: Sequence[str], world: World, folder: Path) -> Recipe:
    """Without --train_data, the text is made up, in documents of FineWeb-Edu's lengths."""
    if script := PRETRAINING.get(name):
        flags, _ = script.configure(words)
        has_text = flags.train_data or flags.base_model
        corpus = load_start(flags)[1] if has_text else synthetic_corpus(folder, 50_257)
        return Pretraining(script, words, corpus, world)
    if not finetune.is_for_a_decoder(words):
        return EncoderTuning(words, world)
    if world.size > 1:
        raise InputError("the roofline counts decoder tuning on one GPU only; give --ranks 1")
    return DecoderTuning(words, world)


def count(recipe: Recipe, world: CountedWorld) -> tuple[list[Launch], dict[str, Any]]:
    """Of pretraining's step halfway through its schedules, or of tuning's first."""
    counter, tiles, make_mask = LaunchCounter(KERNEL_COSTS), deque[int](), ops.BlockMask

    def counted_mask(*parts: Any) -> Any:
        """A fake mask has no values, so its tiles are counted on the host first."""
        mask: Any = make_mask(*parts)
        if not mask.kv_num_blocks.is_cuda:
            tiles.append(int(mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum()))
        elif tiles:
            counter.tiles[id(storage := mask.kv_num_blocks.untyped_storage())] = tiles.popleft()
            weakref.finalize(storage, counter.tiles.pop, id(storage))
        return mask

    def our_kernels_win(name: str, trial: autotune.Trial, *_: Any) -> autotune.Timing:
        try:
            trial(True), trial(False)
        except Exception as failure:
            say(f"warning: {name} does not lower ({summary(failure)})")
            return autotune.Timing(name, fault="it does not lower")
        return autotune.Timing(name, 0.0, float("kernel" in name))

    vars(ops).update(BlockMask=counted_mask)
    vars(autotune).update(compare=our_kernels_win)
    vars(kernel_checks).update(relative_error=always(0.0))
    with counter:
        began = time.process_time()
        model, step, windows = recipe.start(on_fake_gpu).model, 0, None
        if isinstance(recipe, Pretraining):
            step = len(recipe.plan) // 2
            with torch.no_grad():  # validation's graphs
                example = to_device(recipe.shape.examples()[0], GPU)
                model(example, StepOptions(), None if model.encoder else example.target_index)
        lowering = time.process_time() - began
    if isinstance(recipe, Pretraining):
        windows = recipe.objective.options(step).windows
    if model.backend.attention != "flex":
        raise InputError(
            "only a compiled step with flex attention can be counted; see the path above"
        )
    _, batches = next(recipe.batches(step, replace(world, device=CPU)))
    flops = recipe.tokens(step) * recipe.flops_per_token(range(step, step + 1))
    uncompiled = ops.Backend(attention="flex")
    for batch in batches:  # in the order in which a pass makes them
        ops.make_masks(model.config, batch, uncompiled, windows)
        if model.encoder and batch.encoder_input:
            ops.make_masks(model.encoder.config, batch.encoder_input.source, uncompiled)
    with counter, torch.compiler.set_stance("fail_on_recompile"):
        batches = [to_device(batch, GPU) for batch in batches]
        world.sent.clear()
        with counter.recording() as launches:
            recipe.train_step(step, batches)
    seconds = sum(launch.seconds for launch in launches)
    return launches, {
        "memory_bound_gb": sum(x.bytes for x in launches if x.kind == "memory-bound") / 1e9,
        "collective_gb": sum(world.sent) / 1e9,
        "peak_gb": counter.peak_bytes / 1e9,
        "launches": len(launches),
        "roofline_ms": 1e3 * seconds,
        "roofline_mfu": flops / world.size / seconds / (peak_flops(GPU) or 1),
        "lowering_cpu_seconds": lowering,
        "details": {"path": recipe.path},
    }


def totals(launches: Sequence[Launch]) -> dict[str, Any]:
    return {
        "launches": len(launches),
        "GB": sum(x.bytes for x in launches) / 1e9,
        "TFLOP": sum(x.flops for x in launches) / 1e12,
        "estimated ms": 1e3 * sum(x.seconds for x in launches),
    }


def tables(launches: list[Launch], flags: Roofline) -> Iterator[dict[str, Any]]:
    for kind in ("matmuls", "attention", "memory-bound", "all"):
        yield {"kind": kind} | totals([x for x in launches if kind in (x.kind, "all")])
    by_name = defaultdict(list)
    for launch in launches:
        by_name[launch.name].append(launch)
    costliest = sorted(by_name, key=lambda name: -totals(by_name[name])["estimated ms"])
    for name in costliest[: flags.kernels_shown]:
        yield {"kernel": name[:70]} | totals(by_name[name])
    if flags.assemble:
        builds = {launch.build: launch.name for launch in launches if launch.build}
        say(f"assembling {len(builds)} kernels")
        spills = {(name[:70], spilled_bytes(build())) for build, name in builds.items()}
        for name, spilled in sorted(x for x in spills if x[1]) or [("none", 0)]:
            yield {"kernel that spills": name, "bytes a thread": spilled}


def main(folder: str, settings: str, *words: str) -> None:
    flags = Roofline(**json.loads(settings))
    world = CountedWorld(GPU, 0, flags.ranks)
    with clean_exit():
        launches, figures = count(recipe_of(flags.recipe, words, world, Path(folder)), world)
    Path(folder, "rows.json").write_text(json.dumps([*tables(launches, flags), figures]))
