"""The sampled softmax that grows, and is whole at the end."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import ROUNDING, compile_afresh_with, exported_weights, launch, losses, run_main
from torch._dynamo.utils import counters

import train_mlm
from lmsprint.bench.gpu import synthetic_corpus

GROWING = "--sampled_logits", 64, "--sampled_logits_end", 300, "--full_softmax_fraction", 0.2


@pytest.fixture(scope="module")
def gpu_objective(tmp_path_factory):
    corpus = synthetic_corpus(tmp_path_factory.mktemp("synthetic"), 50_257)
    return lambda *words: train_mlm.Objective(
        *train_mlm.configure(["--preset", "gpu", *map(str, words)]), corpus
    )


def test_the_gpu_presets_sample_grows_in_thirds_and_ends_whole(gpu_objective):
    softmax = gpu_objective("--num_steps", 75).softmax
    sizes = [softmax.size(step) for step in range(75)]
    assert sizes == [8192] * 23 + [14_080] * 23 + [24_576] * 23 + [None] * 6
    assert softmax.first_steps() == [0, 23, 46, 69]
    assert [len(softmax.draw(step).ids.unique()) for step in (0, 23, 68)] == [8192, 14_080, 24_576]
    assert [gpu_objective("--num_steps", 1).softmax.size(0)] == [None]


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("--sampled_logits 0", {None: 100}),
        ("--sampled_logits 30000", {30_000: 92, None: 8}),
        ("--sampled_logits_end 0 --full_softmax_fraction 0", {8192: 100}),
        ("--sampled_logits_end 131072", {8192: 31, 32_768: 31, None: 38}),
    ],
)
def test_flags_change_the_schedule(gpu_objective, words, sizes):
    softmax = gpu_objective("--num_steps", 100, *words.split()).softmax
    assert Counter(map(softmax.size, range(100))) == sizes


def test_mfu_counts_only_the_logits_that_are_computed(gpu_objective):
    same = "--num_steps", 75, "--mask_prob", 0.25
    growing, whole = gpu_objective(*same), gpu_objective(*same, "--sampled_logits", 0)
    with torch.device("meta"):
        model = train_mlm.Transformer(growing.config)
    mean_size = np.average([8192, 14_080, 24_576, 50_432], weights=[23, 23, 23, 6])
    for steps, size in [(None, mean_size), (range(30, 31), 14_080)]:
        spared = whole.flops_per_token(model, steps) - growing.flops_per_token(model, steps)
        assert spared == pytest.approx(6 * 0.25 * 768 * (50_432 - size))


@pytest.mark.slow
def test_no_stage_compiles_after_warm_up(smoke, tmp_path, monkeypatch, capsys):
    compile_afresh_with("eager", monkeypatch)
    run_main(train_mlm, *smoke, *GROWING, "--num_layers", 1, "--compile", "--output_dir", tmp_path)
    assert (
        "compiled, blocked SDPA, plain kernels, softmax sampled at 64 then 256 then 300 then full"
        in (capsys.readouterr().err)
    )
    assert len(losses(tmp_path)) == 10 and not counters["graph_break"]


@pytest.mark.slow
def test_ranks_and_a_resume_change_nothing(smoke, tmp_path):
    flags = *smoke, *GROWING, "--output_dir"
    run_main(train_mlm, *flags, tmp_path / "alone")
    for stop in (["--exit_steps", 4], []):
        run_main(train_mlm, *flags, tmp_path / "resumed", *stop)
    alone, resumed = (exported_weights(tmp_path / name) for name in ("alone", "resumed"))
    torch.testing.assert_close(resumed, alone, atol=0, rtol=0)
    launch("train_mlm.py", *flags, tmp_path / "two", ranks=2)
    assert dict(losses(tmp_path / "two")) == pytest.approx(
        dict(losses(tmp_path / "alone")), abs=ROUNDING
    )
