"""Warm-up's races, with the kernels in Triton's interpreter and stand-ins for a card."""

import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, allowed_pairs, as_batches, dense_attention, random_model, random_rows
from torch import nn
from torch.testing import assert_close

import model as model_module
import ops
from lmsprint.devices import World
from lmsprint.training import trials
from lmsprint.training.warmup import describe_path
from model import StepOptions
from optim import OptimFlags, Optimizer

pytestmark = pytest.mark.skipif(not ops.HAS_TRITON, reason="Triton is not installed")


def flash(q, k, v, offsets, _, longest, __, window_size):
    """As torch documents varlen_attn."""
    lengths, (before, after) = offsets.diff().tolist(), window_size
    assert max(lengths) <= longest and offsets.dtype == torch.int32
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    allowed = allowed_pairs(lengths, None) & (distance <= before) & (-distance <= after)
    return dense_attention(q, k, v, allowed).to(q.dtype)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """Flex attention has no backward on a CPU."""

    def flex(q, k, v, layout):
        q = q.narrow(0, (len(q) - len(k)) // 2, len(k))
        return ops.attend(q, k, v, ops.Layout(layout.first, layout.stop))

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash)
    monkeypatch.setattr(ops, "_attend_flex", flex)


def small_model(dtype, **settings):
    model = random_model(model_dim=64, layer_pattern="LG", local_window=5, **settings)
    model.compute_dtype, model.kernels, model.flex = dtype, True, True
    return model, *as_batches(random_rows([20]), 1)


@pytest.mark.parametrize("causal", [False, True])
def test_the_fastest_path_gives_the_plain_loss_and_gradients(causal):
    model, batch = small_model(torch.float32, causal=causal)

    def outputs():
        loss = model(batch)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    model.kernel_names = {"heads", "mlp", "loss"}
    fused = outputs()
    model.flash = "LG"
    flashed = outputs()
    model.kernels = model.flex = False
    for ours in (fused, flashed):
        assert_close(ours, outputs(), atol=1e-3, rtol=1e-3)


def raced(monkeypatch, *times, windows=None):
    """In fp16, as the interpreter has no bf16. `times` are the kernel's and the twin's, in turn."""
    model, batch = small_model(torch.float16)
    model.kernel_names, clock, options = {"loss"}, iter(times), StepOptions(windows)
    monkeypatch.setattr(trials, "seconds", lambda action, _: action() and next(clock))
    races = [*trials.race_kernels(Optimizer(model, OptimFlags(), 1, CPU), batch, options)]
    return [*races, *trials.race_flash(model, batch, options, CPU)], describe_path(model)


def test_the_faster_side_is_taken_and_named(monkeypatch, capsys):
    _, path = raced(monkeypatch, *(1, 2), *(2, 1), *(1, 2), *(2, 1), *(1, 2))
    assert path.endswith("flex attention (flash in L layers), Triton kernels (heads loss)")
    said = "the mlp kernel: 2000.000 ms with it, 1000.000 ms without; all ranks leave it"
    assert said in capsys.readouterr().err


def test_an_edit_to_a_twin_turns_its_kernel_off(monkeypatch, capsys):
    monkeypatch.setattr(model_module, "relu2", lambda x: F.leaky_relu(x, 0.3).square())
    monkeypatch.setattr(model_module, "rms_norm", lambda x: 1.1 * ops.rms_norm(x))
    races, path = raced(monkeypatch, *[1, 2] * 5, windows={"G": 8})
    assert [race.won for race in races] == [False, False, True, True]  # G's window still grows
    assert path.endswith("(flash in L layers), Triton kernels (loss)")
    assert capsys.readouterr().err.count("as after an edit") == 2


def test_an_edit_that_starts_as_the_identity_shows_too(monkeypatch):
    """In the local layers alone. The plain nn.Linear has a bias, which is held in fp32."""
    build, plain = model_module.Block.__init__, model_module.Attention.norm_and_rope

    def with_gain(block, *arguments):
        build(block, *arguments)
        block.attention.gain = nn.Parameter(torch.ones(32)) if block.kind == "L" else 1
        block.mlp_norm = nn.Linear(64, 64)

    def gained(attention, *arguments):
        return (plain(attention, *arguments) * attention.gain).half()

    monkeypatch.setattr(model_module.Block, "__init__", with_gain)
    monkeypatch.setattr(model_module.Attention, "norm_and_rope", gained)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # so that the gain is still 1
    races, _ = raced(monkeypatch, *[1, 2] * 5)
    assert "as after an edit" in races[0].fault and all(race.won for race in races[1:])


@pytest.mark.parametrize(
    ("other", "won"),
    [(("", 2.5, 2.0), True), (("", 9.0, 2.0), False), (("", 0.0, 0.0, "it failed"), False)],
)
def test_all_ranks_decide_together(monkeypatch, other, won):
    clock = iter([1.0, 2.0])
    monkeypatch.setattr(trials, "seconds", lambda *_: next(clock))
    monkeypatch.setattr(World, "gather", lambda _, own: [own, trials.Race(*other)])
    assert trials.race("it", lambda _: [torch.ones(1)], CPU).won == won


def test_the_clock_leaves_out_the_call_that_compiles(monkeypatch):
    now, costs = [0.0], iter([100, *[3] * trials.TIMED_CALLS, *[2] * trials.TIMED_CALLS])
    monkeypatch.setattr(trials.time, "perf_counter", lambda: sum(now))
    assert trials.seconds(lambda: now.append(next(costs)), CPU.device) == 2
