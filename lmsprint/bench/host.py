"""The process behind `bench.py roofline --host`: the Python time of the masked LM's step on a GPU.

The step takes a GPU's path, as one of several ranks, but on CPU tensors of tiny sizes, and with
matmuls, Triton kernels and collectives that do nothing. What remains is Python, torch.compile's
guards and wrappers, autograd and the dispatcher. The driver's own cost for a launch is left out.
"""

import json
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import triton
from torch import Tensor
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import extern_kernels
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _triton

import ops
import train_mlm
from lmsprint.bench.gpu import synthetic_corpus
from lmsprint.bench.h100 import always
from lmsprint.bench.measure import seconds
from lmsprint.bench.ours import pretraining
from lmsprint.devices import World
from lmsprint.training import autotune, warmup
from model import Transformer

TINY = dict(model_dim=32, num_attention_heads=1, intermediate_dim=64, row_length=128)
ONE_STAGE = dict(  # of the schedules, so that only its code is compiled
    mask_prob=0.3,
    mask_prob_end=0.3,
    sampled_logits=64,
    sampled_logits_end=0,
    full_softmax_fraction=0,
)
VOCAB, STEPS = 250, 1000


class LoneWorld(World):
    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size


def stand_in_for_flex(q: Tensor, k: Tensor, v: Tensor, layout: Any) -> Tensor:
    """It reads all of the block mask, as flex attention does, so the same guards run."""
    mask = layout.block_mask
    lists = mask.as_tuple()[2:10]
    index = torch.arange(len(k))
    seen = mask.mask_mod(0, 0, index, index)[:, None, None] + sum(x[0, 0, 0].max() for x in lists)
    return (q * k * v * seen).to(q.dtype)


def take_a_gpus_path(model: Transformer, *_: Any) -> bool:
    model.backend = ops.Backend(torch.bfloat16, "flex", kernels=warmup.KERNELS[:4])
    return True


def launch_nothing() -> None:
    config.cpu_backend, config.compile_threads, config.force_disable_caches = "triton", 1, True
    config.autotune_local_cache = False
    for owner, name, value in [
        (_triton, "triton_hash_with_backend", always("none")),
        (torch._inductor.runtime.triton_helpers, "set_driver_to_cpu", always(None)),
        (torch._inductor.codegen.triton.TritonScheduling, "raise_if_unavailable", always(None)),
        (CachingAutotuner, "precompile", always(None)),
        (CachingAutotuner, "run", always(None)),
        (triton.JITFunction, "run", always(None)),
        (extern_kernels, "mm", always(None)),
        (extern_kernels, "addmm", always(None)),
        (torch, "baddbmm", lambda x, *_, **__: torch.empty_like(x)),
        (ops, "_attend_flex", stand_in_for_flex),
        (warmup, "choose_path", take_a_gpus_path),
        (autotune, "choose_kernels", always([])),
        (autotune, "choose_flash", always([])),
    ]:
        setattr(owner, name, value)


def main(folder: str, ranks: str) -> None:
    launch_nothing()
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=int(ranks))
    world = LoneWorld(torch.device("cpu"), 0, int(ranks))
    settings = TINY | {"preset": "gpu", "batch_size": TINY["row_length"] * world.size}
    ours = pretraining(
        train_mlm, settings | ONE_STAGE, synthetic_corpus(Path(folder), VOCAB), world
    )
    times = [seconds(ours.step, world) for _ in range(STEPS)]
    Path(folder, "host.json").write_text(json.dumps({"host_ms": 1e3 * statistics.median(times)}))
