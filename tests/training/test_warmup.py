"""The choice of path, and the GPU's branches forced on the CPU or on the meta device."""

import dataclasses
from functools import cache, partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.attention.flex_attention as flex
from helpers import (
    CPU,
    ROUNDING,
    compile_afresh_with,
    exported_weights,
    kbert_config,
    loss_of,
    losses,
    random_model,
    run_main,
    with_backend,
)
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import ops
import train_mlm
from data import BatchShape, StepFlags, load, noise
from lmsprint.devices import World
from lmsprint.training import autotune, kernel_checks, warmup
from lmsprint.training.run import TrainingFlags
from model import StepOptions, Transformer
from ops import Backend
from optim import Optimizer, roles_of

needs_triton = pytest.mark.skipif(not ops.HAS_TRITON, reason="Triton is not installed")
META = World(torch.device("meta"))
SMALL = kbert_config(vocab_size=256, model_dim=32, num_attention_heads=2, intermediate_dim=48)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def worst_error(path):
    return max(case.error() for case in kernel_checks.CASES[path](SMALL, torch.empty(0)))


@needs_triton
@pytest.mark.parametrize(
    ("path", "kernel", "spoil"),
    [
        ("loss", "softmax_loss_triton", lambda out: (out[0], out[1].roll(1, 1))),
        ("muon", "xxt_triton", torch.tril),
        ("heads", "_rotated_heads", lambda out: (out[0].flip(2), out[1])),
        ("mlp", "_relu2_matmul", lambda out: out.roll(1, 0)),
        ("experts", "_grouped_plain", lambda out: out.roll(1, 0)),
        ("blocked", "_attend_plain", lambda out: out.roll(1, 0)),
    ],
)
def test_checks_pass_a_right_kernel_and_catch_a_wrong_one(monkeypatch, path, kernel, spoil):
    assert worst_error(path) < 1e-4
    right = getattr(ops, kernel)
    monkeypatch.setattr(ops, kernel, lambda *args, **more: spoil(right(*args, **more)))
    assert not worst_error(path) < kernel_checks.TOLERANCE[torch.bfloat16]


def checks_give(monkeypatch, **errors):
    """Each path's one case has an error of 0, or whatever the function of that name gives."""
    for path in kernel_checks.CASES:
        case = MagicMock(error=errors.get(path, lambda: 0.0))
        monkeypatch.setitem(kernel_checks.CASES, path, lambda *_, case=case: [case])


def fail(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("change", "expected", "said"),
    [
        ({}, (torch.bfloat16, {"loss", "muon"}, True, True), ""),
        ({"has_fast_bf16": lambda _: False}, (torch.float32, {"loss"}, True, True), "no bf16"),
        (
            {"loss": lambda *_: float("nan")},
            (torch.bfloat16, {"muon"}, True, True),
            "loss kernel failed",
        ),
        (
            {"muon": lambda *_: 0.5},
            (torch.bfloat16, {"loss"}, True, True),
            "off by 0.5",
        ),
        ({"flex": fail}, (torch.bfloat16, {"loss", "muon"}, False, False), "no C compiler"),
        (
            {"ops": MagicMock(HAS_TRITON=False)},
            (torch.bfloat16, set(), False, False),
            "Triton is not installed",
        ),
    ],
)
def test_a_gpu_takes_a_slower_path_and_says_so(monkeypatch, capsys, change, expected, said):
    checks_give(monkeypatch, **change)
    for name, value in {"has_fast_bf16": lambda _: True, "ops": MagicMock()}.items():
        monkeypatch.setattr(warmup, name, change.get(name, value))
    model = random_model()
    compiled = warmup.choose_path(model, TrainingFlags(), META)
    err = capsys.readouterr().err
    taken = set(model.backend.kernels)
    assert (model.backend.dtype, taken, model.backend.attention == "flex", compiled) == expected
    assert said in err and bool(said) == bool(err)


def test_a_fault_on_one_rank_turns_the_path_off_on_all(monkeypatch, capsys):
    monkeypatch.setattr(World, "gather", lambda self, own: [own, "it is off by 1"])
    checks_give(monkeypatch)
    faults = []
    assert not autotune.usable("loss", random_model(), CPU, faults)
    assert [timing.fault for timing in faults] == ["it is off by 1"]
    assert "on rank 1" in capsys.readouterr().err


def test_running_out_of_memory_halves_the_micro_batch(
    tmp_path, smoke, finished_run, monkeypatch, capsys
):
    loss = Transformer.loss

    def cramped(self, hidden, batch, *rest):
        if len(batch.tokens) > 128:
            raise torch.OutOfMemoryError
        return loss(self, hidden, batch, *rest)

    monkeypatch.setattr(Transformer, "loss", cramped)
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert capsys.readouterr().err.count("halve the micro-batch") == 2
    assert_close(losses(tmp_path), losses(finished_run), atol=ROUNDING, rtol=0)


@pytest.mark.parametrize(("gibibytes", "rows"), [(80, [64]), (24, range(16, 33)), (8, range(2, 9))])
def test_the_micro_batch_follows_the_cards_memory(monkeypatch, gibibytes, rows):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: MagicMock(total_memory=gibibytes * 2**30)
    )
    with torch.device("meta"):
        model = Transformer(kbert_config())
    with_backend(model, dtype=torch.bfloat16)
    assert (
        warmup.micro_batch_rows(model, StepFlags(batch_size=2**18), World(torch.device("cuda")))
        in rows
    )


def test_without_a_compiler_the_run_is_uncompiled_and_says_so(
    tmp_path, smoke, finished_run, monkeypatch, capsys
):
    compile_afresh_with(fail, monkeypatch)
    run_main(train_mlm, *smoke, "--output_dir", tmp_path, "--compile")
    err = capsys.readouterr().err
    assert "compiling failed" in err and "path: fp32, uncompiled" in err
    assert losses(tmp_path) == losses(finished_run)


def test_an_edit_turns_a_gpus_kernel_off_before_its_check(monkeypatch, capsys):
    checks_give(monkeypatch)
    monkeypatch.setattr(warmup, "has_fast_bf16", lambda _: True)
    monkeypatch.setattr(ops, "HAS_TRITON", True)
    monkeypatch.setattr(ops, "softmax_loss_plain", partial(ops.softmax_loss_plain))
    model = random_model()
    assert warmup.choose_path(model, TrainingFlags(), META) and model.backend.kernels == ("muon",)
    assert "the loss kernel is off" in capsys.readouterr().err


# RoPE, the embedding and three blocks, which all capacities share; the last block and the head
# for each of three; and for validation, RoPE, the embedding and four blocks.
def test_nothing_compiles_after_warm_up(tmp_path, smoke, monkeypatch):
    """Documents, window, rates and mask rate all change, and the last step is short."""
    compile_afresh_with("eager", monkeypatch)
    flags = *smoke, "--num_steps", 100, "--max_epochs", 0.33, "--global_window", 1032, "--compile"
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "a", "--valid_loss_every", 7)
    assert len(losses(tmp_path / "a")) >= 15
    assert counters["stats"]["unique_graphs"] == 5 + 2 * 3 + 6 and not counters["graph_break"]
    torch.compiler.reset()
    examples = BatchShape.examples
    monkeypatch.setattr(BatchShape, "examples", lambda shape: examples(shape)[-1:])
    with pytest.raises(RuntimeError, match="fail_on_recompile"):
        run_main(train_mlm, *flags, "--output_dir", tmp_path / "b")


@pytest.mark.slow
def test_compiled_training_equals_uncompiled_and_resumes_exactly(tmp_path, shard_folder, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)  # with one, sums have only one order
    flags = (
        "--train_data", shard_folder, "--num_steps", 12, "--precision", "fp32",
        "--valid_loss_every", 0, "--num_layers", 2,
        "--mask_prob", 0.3, "--mask_prob_end", 0.3,  # as each capacity of targets is a graph
    )  # fmt: skip
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "plain", "--compile", "false")
    run_main(train_mlm, *flags, "--output_dir", tmp_path / "alone")
    for stop in (["--exit_steps", 5], []):
        run_main(train_mlm, *flags, "--output_dir", tmp_path / "resumed", *stop)
    assert "path: fp32, compiled" in (tmp_path / "alone/run.log").read_text()
    # On so few words the gradients have low rank, and Muon soon magnifies their rounding.
    assert_close(losses(tmp_path / "alone")[:3], losses(tmp_path / "plain")[:3], atol=1e-4, rtol=0)
    assert_close(
        exported_weights(tmp_path / "resumed"), exported_weights(tmp_path / "alone"), atol=0, rtol=0
    )


@needs_triton
@pytest.mark.slow
def test_a_full_width_gpu_step_traces_whole_on_eight_ranks(tokenizer, monkeypatch):
    """The meta device holds no values, so reading one, or a tensor left on the CPU, is an error."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(ops, "xxt_kernel", MagicMock())
    flags, config = train_mlm.configure(["--preset", "gpu", "--num_layers", "4"])
    with torch.device("meta"):
        model = Transformer(dataclasses.replace(config, vocab_size=50432))
    graphs = []

    def backend(graph, inputs):
        graphs.append("".join(module.code for module in graph.modules() if hasattr(module, "code")))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiler = cache(partial(torch.compile, backend=backend, fullgraph=True, dynamic=False))
    model.backend = Backend(torch.bfloat16, "flex", kernels=("loss", "muon"), compile=compiler)
    rows = flags.batch_size // flags.row_length // 8
    labels = np.random.default_rng(0).integers(tokenizer.size, size=(rows, flags.row_length))
    steps = [
        train_mlm.corrupt(labels, noise(0, range(rows), flags.row_length), rate, 0, tokenizer)
        for rate in (0.3, 0.29)
    ]
    shape = BatchShape(rows, flags.row_length, train_mlm.target_capacities(flags, flags.num_steps))
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=8)
    try:
        optimizer = Optimizer(model, flags, flags.num_steps, World(META.device, 3, 8))
        reached = set()
        for name, param in model.named_parameters():
            param.register_post_accumulate_grad_hook(lambda _, name=name: reached.add(name))
        for step, (batch,) in enumerate(load(steps, shape, META.device)):
            window = train_mlm.global_window(flags, config, step / 2)
            loss_of(model, batch, StepOptions({"G": window})).backward()
            optimizer.step(step, optimizer.world.sum(batch.target_weight.sum()))
    finally:
        dist.destroy_process_group()
    code = "".join(graphs)
    assert (
        code.count("higher_order.flex_attention(") == config.num_layers and "loss_and_grads" in code
    )
    assert not counters["graph_break"] and reached == set(roles_of(model))
    assert ops.xxt_kernel.__getitem__.call_count == 2 * 4 * 10  # steps, shapes, products
