import json
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.attention.flex_attention as flex
from faulty_ranks import faulty_compile
from helpers import ROOT, exported_weights, launch, losses, refusal, result_of, run_main
from released import save_decoder
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import finetune
import finetune_decoder
from data import BatchShape
from lmsprint.decoders.parallel import Engine, Grid
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.decoders.sharded_adamw import AdamFlags, ShardedAdamW
from lmsprint.decoders.stage import Stage, local
from lmsprint.decoders.steps import GIB, Footprint
from lmsprint.devices import World
from lmsprint.errors import InputError
from lmsprint.training.warmup import start_compiling
from ops import Backend

TENSOR, PIPELINE = ["--tensor_model_parallel_size", 2], ["--pipeline_model_parallel_size", 2]
STEPS = [
    "--preset", "smoke", "--num_steps", 4, "--lr", 0.01, "--batch_size", 9 * 64, "--row_length", 64,
]  # fmt: skip
LLAMA_8B = SizeFlags("llama3", 32, 4096, 32, 8, intermediate_dim=14336)
LLAMA_70B = SizeFlags("llama3", 80, 8192, 64, 8, intermediate_dim=28672)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory, llama, chat_file, shard_folder, tokenizer):
    """Each has been run in one process. Their 9 rows a step divide among no number of ranks."""
    folder = tmp_path_factory.mktemp("alone")
    text = ["--task", "gpt", "--train_data", shard_folder, *STEPS]
    flags = {
        "tied": ["--task", "instruction", "--base_model", llama, "--train_data", chat_file, *STEPS],
        "biases": [*text, "--base_model", save_decoder(folder / "gpt", "gpt", tokenizer)],
        "new": [*text, "--model_name", "mistral", "--num_layers", 3, "--recompute_activations"],
        "falcon": [*text, "--base_model", save_decoder(folder / "40b", "falcon-40b", tokenizer)],
        "qwen3": [*text, "--base_model", save_decoder(folder / "qwen", "qwen3", tokenizer)],
    }
    flags["lora"] = [*flags["tied"], "--lora_rank", 3]
    for name, words in flags.items():
        run_main(finetune, *words, "--output_dir", folder / name)
    return flags, folder


def on_ranks(ranks, runs):
    launch(
        "tests/several_runs.py", json.dumps([list(map(str, words)) for words in runs]), ranks=ranks
    )


def assert_same(folder, alone):
    for name in ("train_loss", "val_loss", "accuracy"):
        ours, expected = dict(losses(folder, name)), dict(losses(alone, name))
        assert {step: ours[step] for step in expected} == pytest.approx(expected, abs=1e-5), name
    torch.testing.assert_close(exported_weights(folder), exported_weights(alone), atol=1e-4, rtol=0)
    assert result_of(folder)["tokens"] == result_of(alone)["tokens"]


@pytest.mark.slow
def test_each_way_of_splitting_equals_one_process(recipes, tmp_path):
    flags, alone = recipes
    runs = [
        (name, way) for name in flags for way in ([], TENSOR, PIPELINE) if name != "lora" or not way
    ]
    on_ranks(
        2, [[*flags[name], *way, "--save", tmp_path / str(i)] for i, (name, way) in enumerate(runs)]
    )
    for i, (name, _) in enumerate(runs):
        assert_same(tmp_path / str(i), alone / name)
    file = "adapter/adapter_model.safetensors"  # of the last run
    adapters = load_file(tmp_path / str(i) / file), load_file(alone / "lora" / file)
    torch.testing.assert_close(*adapters, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_all_three_on_eight_ranks_and_checkpoints_that_change_layout(recipes, tmp_path):
    flags, alone = recipes
    moved = [*flags["tied"], "--save", tmp_path / "moved"]
    run_main(finetune, *moved, "--exit_steps", 1)
    runs = [
        [*flags[name], *TENSOR, *PIPELINE, "--save", tmp_path / name] for name in ("tied", "new")
    ]
    runs += [[*moved, *TENSOR, *PIPELINE, "--exit_steps", 2], [*moved, *TENSOR, "--exit_steps", 3]]
    on_ranks(8, runs)
    run_main(finetune, *moved)
    assert result_of(tmp_path / "moved")["resumed_from"] == 3
    for name, same in [("tied", "tied"), ("new", "new"), ("moved", "tied")]:
        assert_same(tmp_path / name, alone / same)


@pytest.mark.slow
def test_a_middle_stage_and_bf16(recipes, tmp_path):
    flags, alone = recipes
    three = ["--pipeline_model_parallel_size", 3]
    runs = {
        "three": [*flags["tied"], *three],
        "one micro-batch": [*flags["tied"], *three, "--grad_accum_per_device", 1],
        "two rounds": [*flags["tied"], *three, "--batch_size", 27 * 64],
        "bf16 stages": [*flags["tied"], *three, "--precision", "bf16"],
        "bf16 shards": [*flags["tied"], "--precision", "bf16", "--recompute_activations"],
    }
    on_ranks(3, [[*words, "--save", tmp_path / name] for name, words in runs.items()])
    run_main(finetune, *flags["tied"], "--batch_size", 27 * 64, "--save", alone / "two rounds")
    expected = result_of(alone / "tied")["val_loss"]
    for name in runs:
        if "bf16" in name:
            assert result_of(tmp_path / name)["val_loss"] == pytest.approx(expected, abs=0.03)
        else:
            assert_same(tmp_path / name, alone / (name if "rounds" in name else "tied"))


@pytest.mark.slow
def test_two_nodes_train_together(recipes, tmp_path):
    flags, alone = recipes
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master_addr=127.0.0.1",
    ]
    script = [ROOT / "finetune.py", *flags["tied"], *PIPELINE, "--save", tmp_path]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--master_port={port}", f"--node_rank={i}", *map(str, script)]
        )
        for i in range(2)
    ]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same(tmp_path, alone / "tied")


@pytest.mark.parametrize("broken", [False, True])
@pytest.mark.slow
def test_one_process_falls_back_and_trains_the_same(recipes, tmp_path, monkeypatch, capsys, broken):
    flags, alone = recipes
    words = *flags["tied"], "--compile", "--output_dir"
    monkeypatch.setattr(torch, "compile", faulty_compile(broken, 3 * 64))
    run_main(finetune, *words, tmp_path / "a")
    said = capsys.readouterr().err
    assert "to 5 row(s)" in said and "3 micro-batch(es) of 3 x 64" in said
    assert ("no compiler" in said) == (", uncompiled," in said) == broken
    assert_same(tmp_path / "a", alone / "tied")
    monkeypatch.setattr(torch, "compile", faulty_compile(broken, 63))
    message = refusal(capsys, finetune, *words, tmp_path / "b")
    assert "1 row(s) of 64 tokens do not fit in memory; try --gradient_checkpointing" in message


@pytest.mark.slow
def test_all_ranks_fall_back_when_one_fails(recipes, tmp_path):
    flags, alone = recipes
    runs = [("tied", [], False), ("lora", [], True), ("tied", TENSOR, True)]
    runs += [("biases", [*PIPELINE, "--micro_batch_size", 2], False)]
    asked = [
        (broken, [*map(str, [*flags[name], *way, "--compile", "--save", tmp_path / str(i)])])
        for i, (name, way, broken) in enumerate(runs)
    ]
    launch("tests/decoders/faulty_ranks.py", json.dumps(asked), ranks=2)
    for i, (name, _, broken) in enumerate(runs):
        path = (tmp_path / f"{i}/run.log").read_text().rpartition("path: ")[2]
        assert "micro-batch(es) of 1 x 64" in path and (", uncompiled," in path) == broken
        assert_same(tmp_path / str(i), alone / name)


def llama3(sizes):
    return replace(architecture(sizes, None, 4096), vocab_size=128_256)


def test_a_save_that_cannot_work_fails_before_training(recipes, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardedAdamW, "state", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_main(finetune, *recipes[0]["new"], "--output_dir", tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "run.json", "run.log"}


def test_layouts_that_do_not_divide_are_refused():
    config = llama3(LLAMA_8B)
    assert "does not divide the 8 heads" in Grid(tensor=16).fault(config)
    assert "more than the 32 layers" in Grid(pipeline=33).fault(config)
    assert Grid(4, 3, 8).fault(config) is None


def test_the_flags_that_a_refusal_names_would_fit():
    one = Footprint(llama3(LLAMA_8B), Grid(), 4096, frozen_itemsize=2)
    assert one.parts()["state"] == pytest.approx(16 * 8_030_261_248, rel=1e-4)
    with pytest.raises(InputError, match=r"checkpointing --lora_rank 16; or with .* on \d ranks"):
        one.require_fit(72 * GIB)
    for cure in (dict(lora_rank=16), dict(grid=Grid(data=4))):
        replace(one, recompute=True, **cure).require_fit(72 * GIB)
    assert replace(one, grid=Grid(data=8), rows=4).cures(72 * GIB) == ["--micro_batch_size 1"]


def test_the_documented_estimates_are_current():
    rows = [line.split("|")[1:-1] for line in (ROOT / "docs/scaling.md").read_text().splitlines()]
    rows = [[cell.strip() for cell in row] for row in rows if row and "Llama 3" in row[0]]
    assert len(rows) > 5
    for name, ranks, tensor, pipeline, more, stated in rows:
        layout = finetune_decoder.GridFlags(int(tensor), int(pipeline)).grid(int(ranks))
        config = llama3(LLAMA_70B if "70B" in name else LLAMA_8B)
        settings = "checkpointing" in more, 16 * ("LoRA" in more), 2, 2 if ranks == "1" else 4
        assert f"{Footprint(config, layout, 4096, 1, *settings).total / GIB:.0f} GiB" == stated


@pytest.mark.parametrize("layout", [Grid(data=8), Grid(data=2, tensor=4)], ids=str)
@pytest.mark.slow
def test_the_llama_3_8b_step_traces_on_eight_ranks(layout, monkeypatch):
    """Fake tensors hold no values, so a step that reads one on the host is an error."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch._dynamo.reset()
    counters.clear()
    graphs, stage = [], Stage(llama3(LLAMA_8B))
    stage.backend = Backend(torch.bfloat16, "flex", kernels=("loss",), recompute=True)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    start_compiling(stage, partial(torch.compile, fullgraph=True, dynamic=False, backend=backend))
    (batch,) = BatchShape(1, 4096, (4096,)).examples()
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    try:
        engine = Engine(stage, layout, World(torch.device("cpu"), 5, 8))
        with FakeTensorMode(allow_non_fake_inputs=True) as fake:
            engine.load([])
            optimizer = ShardedAdamW(engine, AdamFlags(), 10)
            engine.backward([batch.map(fake.from_tensor)])
            held = sum(local(param.grad).numel() for param in stage.parameters())
            optimizer.step(0, torch.ones(()))
    finally:
        dist.destroy_process_group()
    assert held == pytest.approx(8_030_261_248 / 8, rel=1e-3)
    # The block mask, the RoPE tables, a block, and the last block.
    assert ["flex_attention" in code for code in graphs] == [False, False, True, True]
    assert not counters["graph_break"]


@pytest.mark.slow
def test_compiled_blocks_train_as_uncompiled_ones(recipes, tmp_path):
    flags, alone = recipes
    run_main(finetune, *flags["new"], "--compile", "--output_dir", tmp_path)
    assert "compiled" in (tmp_path / "run.log").read_text().rpartition("path: ")[2].split(", ")
    assert_same(tmp_path, alone / "new")
