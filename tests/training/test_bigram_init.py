"""--bigram_init_tokens, against a dense formula and a language whose word classes are known."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import exported_weights, refusal, result_of, run_main
from torch.testing import assert_close

import train_mlm
import train_mup
import train_ul2
from lmsprint.training import pretraining
from lmsprint.training.bigram_init import SMOOTHING, neighbour_matrix, start_from_bigrams


def test_the_matrix_equals_its_dense_formula():
    rows = np.random.default_rng(0).integers(0, 7, (5, 30))
    counts = torch.zeros(9, 9)
    for row in rows:
        for first, second in itertools.pairwise(row):
            counts[first, second] += 1
    totals = (counts.sum(1, keepdim=True) + SMOOTHING) * (counts.sum(0) + SMOOTHING)
    wanted = counts.sqrt() / totals**0.25
    assert_close(neighbour_matrix(rows, 9).to_dense(), torch.cat([wanted, wanted.T], dim=1))


@pytest.mark.parametrize("dtype", [np.uint16, np.int64])
def test_tokens_of_one_word_class_start_alike_and_an_unseen_token_stays_random(dtype):
    """Nine classes of 40 tokens follow one another in a cycle. Ids squared pass 16 bits."""
    rng = np.random.default_rng(0)
    rows = 40 * (np.arange(90) % 9) + rng.integers(0, 40, (400, 90))
    torch.manual_seed(0)
    before = torch.randn(361, 8)
    table = before.clone()
    start_from_bigrams(table, rows.astype(dtype))
    directions, word_class = F.normalize(table[:360]), torch.arange(360) // 40
    cosines, same = directions @ directions.T, word_class[:, None] == word_class
    assert cosines[same].min() > 0.8 > cosines[~same].max()
    assert torch.equal(table[360], before[360]) and len(table.unique(dim=0)) == 361


def test_a_table_wider_than_its_vocabulary_stays_finite():
    table = torch.randn(4, 16)
    start_from_bigrams(table, np.array([[0, 1, 1, 2]]))
    assert table.isfinite().all() and table.any(dim=1).all()


@pytest.mark.parametrize("script", [train_mlm, train_ul2])
def test_a_run_starts_from_it_and_counts_its_time(script, shard_folder, tmp_path, monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(0, 500).__next__)
    monkeypatch.setattr(pretraining, "time", clock)
    smoke = "--preset", "smoke", "--train_data", shard_folder
    for tokens in (0, 10**9):
        flags = "--num_steps", 0, "--bigram_init_tokens", tokens
        assert run_main(script, *smoke, *flags, "--output_dir", tmp_path / str(tokens)) == 0
    plain, started = (exported_weights(tmp_path / str(tokens)) for tokens in (0, 10**9))
    changed = [name for name in plain if not torch.equal(plain[name], started[name])]
    assert changed and all("embed" in name for name in changed)
    seconds = [result_of(tmp_path / str(tokens))["train_seconds"] for tokens in (0, 10**9)]
    assert seconds == pytest.approx([0, 500], abs=100)


def test_it_is_refused_with_trained_weights_and_named_where_it_does_nothing(finished_run, capsys):
    flags = "--bigram_init_tokens", "100"
    assert "--bigram_init_tokens" in refusal(
        capsys, train_mlm, "--base_model", finished_run, *flags
    )
    train_mup.configure(["--preset", "smoke", *flags])
    assert "--bigram_init_tokens has no effect" in capsys.readouterr().err
