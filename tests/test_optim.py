import copy

import pytest
import torch
from helpers import CPU, as_batches, launch, loss_of, random_model, random_rows, with_backend
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lmsprint.devices import World
from lmsprint.training.checkpoint import master_weights, optimizer_state
from lmsprint.training.warmup import warm_up_optimizer
from optim import OptimFlags, Optimizer, muon_momentum, orthogonalise, rate_factor, roles_of

CONSTANT = dict(warmup_fraction=0, cooldown_fraction=0)


def muon_by_the_formula(weight, buffer, grad, rate, beta):
    buffer.copy_(beta * buffer + (1 - beta) * grad)
    left, singular, right = torch.linalg.svd((1 - beta) * grad + beta * buffer, full_matrices=False)
    singular = singular / (singular.norm() + 1e-7)
    for _ in range(5):
        singular = 3.4445 * singular - 4.7750 * singular**3 + 2.0315 * singular**5
    weight -= rate * max(1, weight.shape[0] / weight.shape[1]) ** 0.5 * (left * singular) @ right


def set_random_grads(model, twin, total_weight):
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = torch.randn_like(other)
        param.grad = (total_weight * other.grad).to(param.dtype)


def test_steps_equal_muons_formula_and_torchs_adam():
    model = random_model(tie_head=False)
    twin = copy.deepcopy(model).double()
    flags = OptimFlags(lr_head=0.02, muon_momentum_warmup_steps=2, **CONSTANT)
    optimizer = Optimizer(model, flags, 3, CPU)
    matrices = {p: torch.zeros_like(p) for p in twin.blocks.parameters() if p.ndim == 2}
    groups = [
        ([twin.embedding.weight], 0.006),
        ([twin.head.weight], 0.02),
        ([p for p in twin.parameters() if p.ndim == 1], 0.003),
    ]
    adam = torch.optim.Adam(
        [{"params": params, "lr": rate} for params, rate in groups], betas=(0.8, 0.95)
    )
    for step, beta in enumerate([0.85, 0.9, 0.95]):
        set_random_grads(model, twin, 7 + step)
        optimizer.step(step, torch.tensor(7.0 + step))
        adam.step()
        for param, buffer in matrices.items():
            muon_by_the_formula(param.data, buffer, param.grad, 0.003, beta)
    assert_close(model.state_dict(), twin.float().state_dict(), atol=1e-6, rtol=0)


def test_one_learning_rate_means_adamw_with_decay_on_hidden_matrices():
    model = random_model()
    twin = copy.deepcopy(model)
    optimizer = Optimizer(
        model, OptimFlags(learning_rate=0.01, weight_decay=0.1, **CONSTANT), 3, CPU
    )
    groups = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim == 2 and "blocks" in name)}
        for name, p in twin.named_parameters()
    ]
    adamw = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.95))
    for step in range(3):
        set_random_grads(model, twin, 1)
        optimizer.step(step, torch.tensor(1.0))
        adamw.step()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 64, 16)])
def test_orthogonalising_in_bf16_brings_singular_values_near_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    singular = torch.linalg.svdvals(orthogonalise(matrices.bfloat16()).float())
    assert singular.min() > 0.6 and singular.max() < 1.3


def test_schedules_are_kberts_and_hold_for_one_step():
    flags = OptimFlags()
    factors = [rate_factor(flags, step, 50_000) for step in (0, 999, 1999, 10_000, 30_000, 49_999)]
    assert factors == [1 / 2000, 0.5, 1, 1, 0.5, 1 / 40_000]
    assert [muon_momentum(flags, s, 50_000) for s in (0, 150, 300, 900)] == pytest.approx(
        [0.85, 0.9, 0.95, 0.95]
    )
    assert rate_factor(flags, 0, 1) == 1


def test_accumulation_weighs_every_target_alike():
    def moments(rows_per_batch):
        model = random_model()
        optimizer = Optimizer(model, OptimFlags(), 1, CPU)
        for batch in as_batches(random_rows([3, 40, 0]), rows_per_batch):
            loss_of(model, batch).backward()
        optimizer.step(0, torch.tensor(43.0))
        return optimizer_state(optimizer)

    assert_close(moments(1), moments(3))


def test_warm_up_and_a_step_with_nothing_to_score_change_nothing():
    model = random_model()
    before = copy.deepcopy(model.state_dict())
    optimizer = Optimizer(model, OptimFlags(weight_decay=0.5), 1, CPU)
    loss_of(model, *as_batches(random_rows([9]), 1)).backward()
    warm_up_optimizer(optimizer)
    optimizer = Optimizer(model, OptimFlags(), 1, CPU)
    loss_of(model, *as_batches(random_rows([0]), 1)).backward()
    optimizer.step(0, torch.tensor(0.0))
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_small_steps_survive_in_bf16_training():
    model = random_model()
    with_backend(model, dtype=torch.bfloat16).skip_weights.data = torch.ones(2)
    optimizer = Optimizer(model, OptimFlags(lr_scalar=1e-4, **CONSTANT), 1, CPU)
    loss_of(model, *as_batches(random_rows([9]), 1)).backward()
    optimizer.step(0, torch.tensor(9.0))
    assert_close((model.skip_weights - 1).abs(), torch.full((2,), 1e-4), atol=1e-6, rtol=0)
    assert {x.dtype for x in [*model.parameters(), *optimizer_state(optimizer).values()]} == {
        torch.float32
    }


def test_rounded_weights_keep_small_steps_and_long_sums():
    model = random_model()
    with_backend(model, dtype=torch.bfloat16)
    before = model.embedding.weight.detach().clone()
    optimizer = Optimizer(model, OptimFlags(lr_embed=1e-5, **CONSTANT), 1, CPU)
    optimizer.hold_matrices_as(torch.bfloat16)
    warm_up_optimizer(optimizer)
    for _ in optimizer.summing_gradients(range(1024)):  # in bf16, a sum of ones stops at 256
        model.embedding.weight.sum().backward()
    optimizer.step(0, torch.tensor(1024.0))
    assert model.embedding.weight.dtype == torch.bfloat16
    assert_close(optimizer_state(optimizer)["embedding.weight/mean"], torch.full_like(before, 0.2))
    assert_close(master_weights(optimizer)["embedding.weight"], before - 1e-5, atol=1e-7, rtol=0)


def test_a_second_backward_is_refused_where_its_gradient_would_be_lost(monkeypatch):
    for collective in ("reduce_scatter", "reduce"):
        monkeypatch.setattr(World, collective, lambda *_: None)
    model = random_model()
    optimizer = Optimizer(model, OptimFlags(), 1, World(CPU.device, 0, 2))
    batch = next(optimizer.summing_gradients(as_batches(random_rows([9]), 1)))
    loss_of(model, batch).backward()
    with pytest.raises(RuntimeError, match="call backward once"):
        loss_of(model, batch).backward()


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_no_padding_of_muons_buckets_is_sent(ranks, monkeypatch):
    sent = []
    monkeypatch.setattr(World, "reduce_scatter", lambda _, part, whole: sent.append(whole.numel()))
    monkeypatch.setattr(World, "reduce", lambda _, tensor, owner: sent.append(tensor.numel()))
    model = random_model(num_layers=12, neighbours=1)
    optimizer = Optimizer(model, OptimFlags(), 1, World(CPU.device, 0, ranks))
    optimizer.chunks = [each for each in optimizer.chunks if each.bucket.matrix_shape]
    optimizer.zero_grad()
    assert list(optimizer.summing_gradients([])) == []
    hidden = [name for name, role in roles_of(model).items() if role == "hidden"]
    assert sum(sent) == sum(model.get_parameter(name).numel() for name in hidden)


def test_a_lone_gpu_sums_its_micro_batches_in_as_many_launches_at_any_depth():
    class Counting(TorchDispatchMode):
        writes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.writes += function._schema.is_mutable
            return function(*args, **kwargs or {})

    def launches(num_layers):
        model = random_model(num_layers=num_layers)
        optimizer = Optimizer(model, OptimFlags(), 1, CPU)
        optimizer.hold_matrices_as(torch.bfloat16)
        with Counting() as counting:
            for _ in optimizer.summing_gradients(range(3)):
                for param in model.parameters():
                    param.grad = torch.ones_like(param)
        return counting.writes

    assert launches(4) == launches(12) > 0


def test_a_parameter_that_takes_no_part_keeps_no_old_gradient():
    model = random_model()
    optimizer = Optimizer(model, OptimFlags(adam_beta1=0.5), 2, CPU)
    model.embedding.weight.sum().backward()
    for step in range(2):
        optimizer.step(step, torch.tensor(1.0))
    assert (optimizer_state(optimizer)["embedding.weight/mean"] == 0.25).all()


def test_three_ranks_equal_one_and_issue_collectives_that_nccl_accepts():
    assert launch("tests/sharded_optimizer.py", ranks=3).stdout.count("agrees") == 3


def test_a_new_input_layer_is_sent_last_wherever_it_is_declared():
    model = random_model()
    model.bigram = torch.nn.Linear(32, 32, bias=False)
    buckets = Optimizer(model, OptimFlags(), 10, CPU).buckets
    (bucket,) = (bucket for bucket in buckets if "bigram.weight" in bucket.params)
    assert len(bucket.params) > 1 and list(bucket.params)[-1] == "bigram.weight"
