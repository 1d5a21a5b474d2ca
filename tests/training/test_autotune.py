"""Warm-up's choice of kernels, in Triton's interpreter and with stand-ins for a card."""

import importlib
from unittest.mock import MagicMock

import pytest
import torch
from helpers import (
    CPU,
    allowed_pairs,
    as_batches,
    dense_attention,
    kbert_config,
    loss_of,
    random_model,
    random_rows,
    run_main,
    with_backend,
)
from torch import nn
from torch.nn.attention import _registry
from torch.testing import assert_close

import model as model_module
import ops
import train_mlm
from lmsprint.devices import World
from lmsprint.training import autotune, edits, warmup
from lmsprint.training.warmup import describe_path
from model import StepOptions
from ops import Backend, make_masks
from optim import OptimFlags, Optimizer

pytestmark = pytest.mark.skipif(not ops.HAS_TRITON, reason="Triton is not installed")


def flash(q, k, v, offsets, _, longest, __, window_size):
    """As torch documents varlen_attn."""
    lengths, (before, after) = offsets.diff().tolist(), window_size
    assert max(lengths) == longest and offsets.dtype == torch.int32
    before, after = (len(q) if reach == -1 else reach for reach in (before, after))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    allowed = allowed_pairs(lengths, None) & (distance <= before) & (-distance <= after)
    return dense_attention(q, k, v, allowed).to(q.dtype)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch, tmp_path_factory):
    """Flex attention has no backward on a CPU. Flash attention 3 joins torch's own registry."""

    def flex(q, k, v, layout):
        return ops.attend(q, k, v, ops.Layout(layout.first, layout.stop))

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", flash)
    monkeypatch.setattr(ops, "_attend_flex", flex)
    package = tmp_path_factory.mktemp("packages") / "flash_attn_interface.py"
    package.touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, "FA3", MagicMock())
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", None)
    name, _, digest = edits.identify(flex)
    monkeypatch.setitem(edits.DIGESTS, name, digest)
    return package


def small_model(dtype, **settings):
    model = random_model(model_dim=64, layer_pattern="LG", local_window=5, **settings)
    with_backend(model, dtype=dtype, attention="flex")
    return model, *as_batches(random_rows([20]), 1)


@pytest.mark.parametrize("causal", [False, True])
def test_the_fastest_path_gives_the_plain_loss_and_gradients(causal):
    model, batch = small_model(torch.float32, causal=causal)

    def outputs():
        loss = loss_of(model, batch)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    with_backend(model, kernels=("heads", "mlp", "loss"))
    fused = outputs()
    with_backend(model, flash="LG")
    flashed = outputs()
    model.backend = Backend()
    for ours in (fused, flashed):
        assert_close(ours, outputs(), atol=1e-3, rtol=1e-3)


def tuned(monkeypatch, *times, windows=None):
    """In fp16, as the interpreter has no bf16. `times` are the kernel's and the twin's, in turn."""
    model, batch = small_model(torch.float16)
    with_backend(model, kernels=("loss",))
    clock, options = iter(times), StepOptions(windows)
    monkeypatch.setattr(autotune, "seconds", lambda action, _: action() and next(clock))
    timings = [*autotune.choose_kernels(Optimizer(model, OptimFlags(), 1, CPU), batch, [options])]
    return [*timings, *autotune.choose_flash(model, batch, options, CPU)], describe_path(model)


def test_the_faster_side_is_taken_and_named(monkeypatch, capsys):
    _, path = tuned(monkeypatch, *(1, 2), *(2, 1), *(1, 2), *(2, 1), *(1, 2))
    assert path.endswith(
        "flex attention (flash attention 3 in L layers), Triton kernels (heads loss)"
    )
    said = "the mlp kernel: 2000.000 ms with it, 1000.000 ms without; it loses"
    assert said in capsys.readouterr().err


def test_an_edit_to_a_twin_turns_its_kernel_off(monkeypatch, capsys):
    monkeypatch.setattr(model_module, "relu2", lambda x: 1.001 * ops.relu2(x))
    monkeypatch.setattr(model_module, "rms_norm", lambda x: 1.001 * ops.rms_norm(x))
    timings, path = tuned(monkeypatch, *[1, 2] * 2, windows={"G": 8})
    assert len(timings) == 2  # G's window still grows
    assert path.endswith("(flash attention 3 in L layers), Triton kernels (loss)")
    assert capsys.readouterr().err.count("kernel is off, since it would skip your edit") == 2


def test_a_wrong_kernel_is_left_out(monkeypatch):
    right = ops._relu2_matmul
    monkeypatch.setattr(ops, "_relu2_matmul", lambda *inputs: right(*inputs).roll(1, 0))
    timings, path = tuned(monkeypatch, *[1, 2] * 5)
    assert "off by" in timings[1].fault and path.endswith("Triton kernels (heads loss)")


def test_an_edit_that_starts_as_the_identity_shows_too(monkeypatch):
    """A gain of 1, in the local layers alone. The plain nn.Linear's bias is held in fp32."""
    build, plain = model_module.Block.__init__, model_module.Attention.norm_and_rope

    def with_gain(block, *arguments):
        build(block, *arguments)
        block.attention.gain = nn.Parameter(torch.ones(32)) if block.attention.kind == "L" else 1
        block.mlp_norm = nn.Linear(64, 64)

    def gained(attention, *arguments):
        return (plain(attention, *arguments) * attention.gain).half()

    monkeypatch.setattr(model_module.Block, "__init__", with_gain)
    monkeypatch.setattr(model_module.Attention, "norm_and_rope", gained)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # so that the gain is still 1
    _, path = tuned(monkeypatch, *[1, 2] * 4)
    assert path.endswith("(flash attention 3 in G and L layers), Triton kernels (mlp loss)")


def test_flex_stays_if_flash_attention_3_is_missing_or_broken(monkeypatch, stand_ins):
    broken = MagicMock(side_effect=ImportError("built for another torch"))
    monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, "FA3", broken)
    timings, path = tuned(monkeypatch, *[1, 2] * 3)
    assert "flash" not in path and "another torch" in timings[-1].fault
    stand_ins.unlink()
    importlib.invalidate_caches()
    timings, path = tuned(monkeypatch, *[1, 2] * 3)
    assert "flash" not in path and len(timings) == 3


@pytest.mark.parametrize(
    ("window", "causal", "told"),
    [(5, False, (4, 4)), (5, True, (4, 0)), (48, False, (-1, -1)), (999, True, (-1, 0))],
)
def test_flash_is_told_the_longest_document_and_no_needless_window(window, causal, told):
    (batch,) = as_batches(random_rows([20, 20]), 2)
    config = kbert_config(global_window=window, causal=causal)
    flashed, plain = (
        make_masks(config, batch, backend)["G"].layout
        for backend in (Backend(attention="flex", flash="G"), Backend())
    )
    assert_close(flashed[:2], plain[:2])  # which a user's layer may read
    layout = flashed.flash
    assert len(layout.longest) == (batch.doc_stop - batch.doc_start).max() < 48
    assert layout.window == told


def test_choices_are_timed_on_trainings_own_documents(smoke, shard_folder, tmp_path, monkeypatch):
    def as_on_a_gpu(model, *_):
        with_backend(model, attention="flex")
        return False

    def timed(optimizer, batch, stages):
        raise SystemExit(batch)

    monkeypatch.setattr(warmup, "choose_path", as_on_a_gpu)
    monkeypatch.setattr(autotune, "choose_kernels", timed)
    with pytest.raises(SystemExit) as stop:
        run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    batch = stop.value.code
    assert len(batch.doc_start.unique()) > 5 and len(batch.tokens.unique()) > 10  # in 5 rows


@pytest.mark.parametrize(
    ("other", "won"),
    [(("", 2.5, 2.0), True), (("", 9.0, 2.0), False), (("", 0.0, 0.0, "it failed"), False)],
)
def test_all_ranks_decide_together(monkeypatch, other, won):
    clock = iter([1.0, 2.0])
    monkeypatch.setattr(autotune, "seconds", lambda *_: next(clock))
    monkeypatch.setattr(World, "gather", lambda _, own: [own, autotune.Timing(*other)])
    assert autotune.compare("it", lambda _: [torch.ones(1)], CPU).won == won


def test_the_clock_leaves_out_the_call_that_compiles(monkeypatch):
    now, costs = [0.0], iter([100, *[3] * autotune.TIMED_CALLS, *[2] * autotune.TIMED_CALLS])
    monkeypatch.setattr(autotune.time, "perf_counter", lambda: sum(now))
    assert autotune.seconds(lambda: now.append(next(costs)), CPU.device) == 2
