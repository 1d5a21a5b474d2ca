"""Under torchrun on 3 ranks: buckets of 1 and 4 matrices, so some ranks own none."""

import torch
import torch.distributed as dist
from helpers import CPU, as_batches, random_model, random_rows
from torch.testing import assert_close

from data import share
from lmsprint.devices import start_world
from optim import OptimFlags, Optimizer

issued, unawaited = [], set()


class Handle:
    def __init__(self, work):
        self.work = work
        unawaited.add(self)

    def wait(self):
        unawaited.remove(self)
        return self.work.wait()


def audit(name):
    collective = getattr(dist, name)

    def audited(*tensors, async_op=False):
        assert all(x.is_contiguous() and x.device == world.device and x.numel() for x in tensors)
        issued.append((name, [(x.shape, x.dtype) for x in tensors]))
        work = collective(*tensors, async_op=async_op)
        return Handle(work) if async_op else work

    setattr(dist, name, audited)


def start(world, dtype=torch.float32):
    model = random_model(num_layers=1)
    model.compute_dtype = dtype
    return model, Optimizer(model, OptimFlags(), 4, world)


def train(model, optimizer, steps):
    rows = random_rows([3, 40, 0, 17, 5, 0])
    for step in steps:
        own = share(range(2 if step == 1 else 6), optimizer.world)  # once, a rank has no rows
        weight = torch.zeros(())
        for batch in as_batches(rows.take(own.start, own.stop), 1):
            model(batch).backward()
            weight += batch.target_weight.sum()
        optimizer.step(step, optimizer.world.sum(weight))
        assert not unawaited
        for weights in optimizer.world.gather(model.state_dict()):
            assert_close(weights, model.state_dict(), atol=0, rtol=0)
    return model.state_dict()


with start_world() as world:
    for name in (
        "all_reduce",
        "reduce_scatter_single",
        "all_gather_single",
        "reduce_scatter_tensor",
        "all_gather_into_tensor",
    ):
        if hasattr(dist, name):
            audit(name)
    assert_close(train(*start(world), range(3)), train(*start(CPU), range(3)), atol=2e-5, rtol=0)

    model, optimizer = start(world, torch.bfloat16)
    assert optimizer.buckets[0].state["momentum"].numel() == 2 * 32 * 32  # of four matrices
    resumed, resumed_optimizer = start(world, torch.bfloat16)
    resumed.load_state_dict(train(model, optimizer, range(2)))
    resumed_optimizer.load_state_dict(world.gather(optimizer.state_dict())[0])
    assert_close(
        train(resumed, resumed_optimizer, [2]), train(model, optimizer, [2]), atol=0, rtol=0
    )

    assert issued and all(sequence == issued for sequence in world.gather(issued))
    print("agrees")
