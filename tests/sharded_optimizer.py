"""Under torchrun on 3 ranks: buckets of 1 and 4 matrices, so some ranks own none."""

import torch
import torch.distributed as dist
from helpers import CPU, as_batches, loss_of, random_model, random_rows, with_backend
from torch.testing import assert_close

from data import share
from lmsprint.devices import start_world
from lmsprint.training.checkpoint import load_optimizer_state, master_weights, optimizer_state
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

    def audited(*arguments, async_op=False):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        owners = [x for x in arguments if isinstance(x, int)]
        assert all(x.is_contiguous() and x.device == world.device and x.numel() for x in tensors)
        issued.append(((name, *owners), [(x.shape, x.dtype) for x in tensors]))
        work = collective(*arguments, async_op=async_op)
        return Handle(work) if async_op else work

    setattr(dist, name, audited)


class OddState(Optimizer):
    """With state of other shapes and types, each of which shows in the weights."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        for bucket in (bucket for bucket in self.buckets if bucket.matrix_shape):
            count, (rows, columns) = bucket.grid[0], bucket.matrix_shape
            bucket.state |= {
                "by row": torch.zeros(count, rows, 1),
                "by column": torch.zeros(count * columns, dtype=torch.float64),
                "by matrix": torch.zeros(count),
            }
            bucket.unsharded_state |= {
                "count": torch.zeros((), dtype=torch.int64),
                "shared": torch.zeros(7, 3, dtype=torch.bfloat16),
            }

    def _muon(self, bucket, *more):
        state, weights = (
            bucket.state | bucket.unsharded_state,
            bucket.own_weights.view(-1, *bucket.matrix_shape),
        )
        state["by row"] += weights.mean(2, keepdim=True)
        state["by column"] += weights.mean(1).flatten()
        state["by matrix"] += weights.mean((1, 2))
        state["count"] += 1
        state["shared"] += 1
        shift = state["by row"] + state["by column"].view(len(weights), 1, -1)
        weights += 1e-2 * (shift + state["by matrix"][:, None, None])
        weights *= 1 + 1e-3 * (state["count"] + state["shared"][0, 0].float())
        super()._muon(bucket, *more)


def resumed(optimizer, world, dtype):
    saved = optimizer.world.gather(optimizer_state(optimizer) | master_weights(optimizer))[0]
    model, optimizer = start(world, dtype)
    model.load_state_dict({name: saved[name] for name in model.state_dict()})
    load_optimizer_state(optimizer, saved)
    return model, optimizer


def start(world, dtype=torch.float32):
    model = random_model(num_layers=1)
    with_backend(model, dtype=dtype)
    optimizer = OddState(model, OptimFlags(), 4, world)
    optimizer.hold_matrices_as(dtype)
    return model, optimizer


def train(model, optimizer, steps):
    rows = random_rows([3, 40, 0, 17, 5, 0])
    for step in steps:
        own = share(range(2 if step == 1 else 6), optimizer.world)  # once, a rank has no rows
        weight = torch.zeros(())
        batches, before = as_batches(rows.take(own.start, own.stop), 1), len(issued)
        for batch in optimizer.summing_gradients(batches):
            assert len(issued) == before
            loss_of(model, batch).backward()
            weight += batch.target_weight.sum()
            sent = len(issued) - before
        if batches and optimizer.world.size > 1:  # all of them, and none after backward
            assert sent == len(optimizer.chunks) + sum(
                max(0, b.num_sent_singly - 1) for b in optimizer.buckets
            )
        optimizer.step(step, optimizer.world.sum(weight))
        assert not unawaited
        for weights in optimizer.world.gather(model.state_dict()):
            assert_close(weights, model.state_dict(), atol=0, rtol=0)
    return model.state_dict()


with start_world() as world:
    for name in (
        "all_reduce",
        "reduce",
        "broadcast",
        "reduce_scatter_single",
        "all_gather_single",
        "reduce_scatter_tensor",
        "all_gather_into_tensor",
    ):
        if hasattr(dist, name):
            audit(name)
    alone = train(*start(CPU), range(3))
    assert_close(train(*start(world), range(3)), alone, atol=2e-5, rtol=0)
    for first, second in (world, CPU), (CPU, world):
        model, optimizer = start(first)
        train(model, optimizer, range(2))
        assert_close(
            train(*resumed(optimizer, second, torch.float32), [2]), alone, atol=2e-5, rtol=0
        )

    model, optimizer = start(world, torch.bfloat16)
    (square,) = [bucket for bucket in optimizer.buckets if bucket.matrix_shape == (32, 32)]
    assert square.state["momentum"].numel() == 2 * 32 * 32  # of four matrices
    before = len(issued)
    train(model, optimizer, range(2))
    wire = [tensor for _, tensors in issued[before:] for tensor in tensors]
    assert {dtype for shape, dtype in wire if shape.numel() > 32 * 32} == {torch.bfloat16}
    exact = world.gather(master_weights(optimizer))[0]
    for name, value in model.state_dict().items():
        assert exact[name].dtype == torch.float32 and exact[name].to(value).equal(value)
        assert value.ndim < 2 or not exact[name].equal(value.float())
    again = resumed(optimizer, world, torch.bfloat16)
    assert_close(train(*again, [2]), train(model, optimizer, [2]), atol=0, rtol=0)
    again[1].hold_matrices_as(None)
    assert_close(again[0].state_dict(), world.gather(master_weights(optimizer))[0], atol=0, rtol=0)

    assert issued and all(sequence == issued for sequence in world.gather(issued))
    print("agrees")
