"""Each recipe's own step, through Inductor's CUDA code generation."""

import json
import shutil

import pytest
import torch
from helpers import launch, refusal, reviews, run_main, write_tsv

import bench
import ops
from lmsprint.bench import roofline
from lmsprint.bench.speed import Speed
from lmsprint.errors import RunError
from lmsprint.hf import exports
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES
from model import Transformer

pytestmark = pytest.mark.skipif(
    not (
        ops.HAS_TRITON
        and shutil.which("g++")
        and torch.__version__.startswith(roofline.KNOWN_TORCH)
    ),
    reason="the roofline needs Triton, g++ and a torch that it knows",
)
ONE_LAYER = "--num_layers", 1, "--model_dim", 128


def counted(tmp_path, capfd, *words):
    assert run_main(bench, "roofline", "--json", tmp_path / "a.json", *words) == 0
    figures = json.loads((tmp_path / "a.json").read_text())
    assert "warning: " not in capfd.readouterr().err and figures["lowering_cpu_seconds"] > 0
    assert "compiled, flex attention" in figures["details"]["path"]
    rows = {next(iter(row.values())): row for row in figures["rows"][:-1]}
    return figures, rows


def test_the_masked_lms_counts_equal_formulas(tmp_path, capfd):
    tokens, width, inner, vocab = 2048, 128, 256, 50_432
    figures, rows = counted(
        tmp_path, capfd, "--assemble", "false", "--kernels_shown", 99, "--", *ONE_LAYER,
        "--num_attention_heads", 2, "--intermediate_dim", inner, "--batch_size", 8 * tokens,
        "--layer_pattern", "L", "--neighbours", 0, "--mask_prob", 0.25, "--mask_prob_end", 0.25,
        "--keep_replace_prob", 0, "--keep_replace_prob_end", 0,
        "--optimizer", "adamw", "--lr_hidden", 0.001, "--sampled_logits", 0,
    )  # fmt: skip
    targets = tokens // 4
    assert figures["details"]["path"].endswith("Triton kernels (heads mlp loss)")
    products = tokens * 3 * width**2 + targets * width * (width + 2 * inner + vocab)
    assert rows["matmuls"]["TFLOP"] * 1e12 == pytest.approx(6 * products)
    assert rows["softmax_loss_kernel"]["GB"] * 1e9 == pytest.approx(4 * targets * vocab, rel=0.01)
    assert rows["relu2_kernel"]["GB"] * 1e9 == pytest.approx(
        2 * (2 * targets * width + 2 * inner * width + 3 * targets * inner)
    )
    tiles = rows["attention"]["TFLOP"] * 1e12 / (9 * 2 * 64**2 * width)
    # A block of 64 queries meets three blocks of keys, and fewer where a document ends.
    assert 2.5 * tokens / 64 < tiles <= 3 * tokens / 64 and tiles == pytest.approx(round(tiles))
    matrices = width * (vocab + 4 * width + 2 * inner)
    assert figures["collective_gb"] * 1e9 == pytest.approx(4 * matrices + 8 * vocab, rel=1e-3)
    assert figures["launches"] == rows["all"]["launches"]
    assert not {"sort", "cos", "maximum", "bitwise_and"} & rows.keys()  # no eager work on masks
    assert figures["memory_bound_gb"] == rows["memory-bound"]["GB"]
    assert 0 < figures["roofline_mfu"] < 798 / 989 and figures["peak_gb"] * 1e9 > 8 * matrices


@pytest.mark.slow
def test_the_gpt_lowers_and_its_heads_of_64_do_not_spill(tmp_path, capfd):
    _, rows = counted(
        tmp_path,
        capfd,
        "--recipe",
        "mup",
        "--",
        "--kernels",
        "false",
        *ONE_LAYER,
        "--batch_size",
        8192,
    )
    assert rows["attention"]["launches"] == 2 and rows["none"] == {
        "kernel that spills": "none",
        "bytes a thread": 0,
    }


@pytest.mark.slow
def test_the_speedruns_gpt_takes_the_masked_lms_kernels(tmp_path, capfd):
    words = "--preset speedrun --num_layers 2 --model_dim 128 --batch_size 16384"
    own = "--recipe", "gpt", "--assemble", "false"
    figures, rows = counted(tmp_path, capfd, *own, "--", *words.split())
    assert figures["details"]["path"].endswith("Triton kernels (heads mlp loss muon)")
    assert rows["attention"]["launches"] == 4


@pytest.mark.slow
def test_ul2_lowers_with_experts(tmp_path, capfd):
    words = *ONE_LAYER, "--num_attention_heads", 1, "--num_experts", 2, "--aux_loss"
    own = "--recipe", "ul2", "--assemble", "false", "--kernels_shown", 99
    _, rows = counted(
        tmp_path, capfd, *own, "--", *words, "--batch_size", 8192, "--qk_norm", "false"
    )
    assert rows["attention"]["launches"] == 6 and rows["_grouped_mm"]["launches"] == 12


@pytest.mark.parametrize("task", ["classify", "instruction"])
@pytest.mark.slow
def test_fine_tuning_lowers(task, modernbert, tokenizer, chat_file, tmp_path, capfd):
    words = ["--train_data", chat_file, "--model_name", "llama2", "--tokenizer", modernbert]
    words += [*ONE_LAYER, "--num_attention_heads", 2, "--row_length", 256]
    if task == "classify":
        sizes = Speed(num_layers=1, model_dim=128).modernbert_sizes
        sizes |= {"vocab_size": tokenizer.padded_size}
        model = Transformer(config_from(FAMILIES["modernbert"].fixed | sizes))
        exports.write(tmp_path / "base", model, tokenizer, {"parameters": 0, "tokens": 0}, {})
        words = ["--train_data", write_tsv(tmp_path / "a.tsv", reviews(3000))]
        words += ["--base_model", tmp_path / "base"]
    own = "--recipe", "finetune", "--ranks", 1, "--assemble", "false"
    _, rows = counted(tmp_path, capfd, *own, "--", "--task", task, *words)
    assert rows["attention"]["launches"] >= 2 and rows["matmuls"]["TFLOP"] > 0


@pytest.mark.slow
def test_flash_attention_compiles_once_for_any_documents(tmp_path, capfd, monkeypatch):
    """Warm-up and the counted step, under fail_on_recompile, have other documents."""
    flash_wins = (
        "from lmsprint.training import autotune\n"
        "autotune.choose_flash = lambda model, *_: setattr(\n"
        "    model, 'backend', model.backend._replace(flash='LG')) or []\n"
    )
    monkeypatch.setattr(
        roofline, "WORKER", roofline.WORKER.replace("main(*", flash_wins + "main(*")
    )
    words = "--num_layers 2 --model_dim 128 --num_attention_heads 1 --batch_size 65536"
    words += " --mask_prob 0.25 --sampled_logits_end 0 --full_softmax_fraction 0 --kernels false"
    figures, rows = counted(
        tmp_path, capfd, "--assemble", "false", "--kernels_shown", 99, "--", *words.split()
    )
    assert "flash attention 2 in L and G layers" in figures["details"]["path"]
    assert rows["_flash_attention_forward"]["launches"] == 2 and "flex attention" not in rows


@pytest.mark.slow
def test_the_hosts_time_is_measured_on_a_gpus_path(tmp_path, capsys):
    code = f"from lmsprint.bench import host; host.STEPS = 3; host.main({str(tmp_path)!r}, '8')"
    (tmp_path / "timing.py").write_text(code)
    said = launch(tmp_path / "timing.py", env={"TRITON_INTERPRET": "0"}, fresh=True).stderr
    assert "bf16, compiled, flex attention, Triton kernels (heads mlp loss muon)" in said
    assert json.loads((tmp_path / "host.json").read_text())["host_ms"] > 0
    assert "masked LM's gpu preset" in refusal(
        capsys, bench, "roofline", "--host", "--recipe", "ul2"
    )


def test_an_unknown_torch_is_named(monkeypatch, capsys):
    monkeypatch.setattr(roofline, "KNOWN_TORCH", ("1.0",))
    monkeypatch.setattr(roofline, "WORKER", "raise SystemExit(1)")
    with pytest.raises(RunError, match=r"knows torch 1\.0, not 2.*environment with one of those"):
        run_main(bench, "roofline")
    assert "it may fail or miscount" in capsys.readouterr().err
    assert "--ranks must be greater than 0" in refusal(capsys, bench, "roofline", "--ranks", 0)
