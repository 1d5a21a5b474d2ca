import threading

import numpy as np
import pytest
import torch
from helpers import random_rows, write_shard

from data import (
    BatchShape,
    RowReader,
    StepFlags,
    capacities,
    noise,
    plan_steps,
    prefetch,
    share,
    shuffled,
)
from lmsprint.devices import World
from lmsprint.shards import TokenStream, open_shard
from lmsprint.tasks.validation import pack
from lmsprint.training.sampled_softmax import VocabSampler
from ops import linear_cross_entropy, sampled_cross_entropy


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000, 4097])
def test_shuffling_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, 0, 0)) == list(range(count))


def test_shuffling_depends_on_seed_and_epoch_and_needs_no_table():
    indices = np.arange(5000)
    orders = [
        indices,
        *(shuffled(indices, 10**12, seed, epoch) for seed, epoch in [(0, 0), (0, 1), (1, 0)]),
    ]
    assert np.abs(np.corrcoef([*orders, np.roll(orders[1], 1)]) - np.eye(5)).max() < 0.06


def test_an_epoch_reads_every_token_once_in_framed_rows(tmp_path, tokenizer):
    tokens = np.arange(10, 310)
    stream = TokenStream(
        [
            open_shard(write_shard(tmp_path / f"{i}.bin", p))
            for i, p in enumerate(np.split(tokens, [55]))
        ],
        400,
    )
    rows = RowReader(stream, tokenizer, 12, seed=0).read(range(60))
    assert (rows[:, 0] == tokenizer.bos_id).all() and (rows[:, -1] == tokenizer.eos_id).all()
    for epoch in (rows[:30], rows[30:]):
        assert np.array_equal(np.sort(epoch[:, 1:-1], axis=None), tokens)
    assert not np.array_equal(rows[:30], rows[30:])
    assert np.array_equal(RowReader(stream, tokenizer, 12, seed=0).read(range(27, 33)), rows[27:33])


@pytest.mark.parametrize("size", [1, 3, 8])
def test_ranks_share_rows_and_noise_without_gap_or_overlap(size):
    shares = [share(range(10, 15), World(torch.device("cpu"), rank, size)) for rank in range(size)]
    assert [row for rows in shares for row in rows] == [10, 11, 12, 13, 14]
    assert np.array_equal(
        np.concatenate([noise(0, rows, 7) for rows in shares]), noise(0, range(15), 7)[10:]
    )


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (dict(num_steps=3), [4, 4, 4]),
        (dict(num_steps=0), []),
        (dict(epochs=1), [4, 4, 2]),
        (dict(epochs=2, max_epochs=0.5), [4, 1]),
        (dict(num_steps=100, max_epochs=1), [4, 4, 2]),
        (dict(num_steps=2, max_epochs=1), [4, 4]),
        (dict(num_steps=4, batch_size_start=16), [2, 2, 4, 4]),
        (dict(epochs=1.1, batch_size_start=16), [2, 2, 4, 3]),
    ],
)
def test_planning_steps(flags, sizes):
    plan = plan_steps(StepFlags(row_length=8, batch_size=32, **flags), rows_per_epoch=10)
    assert [len(rows) for rows in plan] == sizes
    assert [row for rows in plan for row in rows] == list(range(sum(sizes)))


def test_batches_have_static_shapes_and_keep_every_target():
    rows = random_rows([3, 40, 48, 48, 1])
    batches = BatchShape(2, 48, (8, 24, 48)).batches(rows)
    assert [(len(b.tokens), len(b.target_index)) for b in batches] == [(96, 48), (96, 96), (96, 16)]
    scored = [b.target_value[b.target_weight > 0] for b in batches]
    assert torch.cat(scored).tolist() == rows.labels[rows.weights > 0].tolist()
    opens = rows.is_start | (np.arange(48) == 0)
    assert (torch.cat([b.positions for b in batches])[:240] == 0).tolist() == opens.ravel().tolist()
    assert batches[2].doc_start[48:].unique() == 48 and batches[2].doc_stop[:48].max() == 48


def test_a_schedule_needs_three_capacities_at_most():
    assert capacities(range(150, 391, 10)) == (230, 310, 390)
    assert capacities([39, 39]) == (39,)


def test_whole_examples_are_packed_with_a_separate_tail():
    places, opens = pack([2, 3, 4, 2], 5)
    assert places.tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 8, 10, 11]
    assert opens.astype(int).tolist() == [[1, 0, 1, 0, 0], [1, 0, 0, 0, 1], [1, 0, 1, 0, 0]]


def test_prefetching_keeps_order_and_hands_errors_over():
    def items():
        yield from ([i, threading.get_ident()] for i in range(5))
        raise ValueError("bad shard")

    seen = []
    with pytest.raises(ValueError, match="bad shard"):
        seen.extend(prefetch(items()))
    assert [i for i, _ in seen] == list(range(5)) and seen[0][1] != threading.get_ident()


def test_a_sampled_softmax_estimates_the_sum_without_bias(shard_folder, tokenizer):
    stream = TokenStream([open_shard(shard_folder / "shard_000000.bin")], tokenizer.size)
    reader, torch_rng = RowReader(stream, tokenizer, 64, seed=0), torch.Generator().manual_seed(0)
    hidden = torch.randn(1, 8, generator=torch_rng) / 4
    head = torch.randn(512, 8, generator=torch_rng)
    operands = (
        hidden,
        head,
        torch.from_numpy(reader.token_counts).log().float(),
        torch.tensor([9]),
        torch.ones(1),
        0.0,
    )
    sampler = VocabSampler(reader.token_counts, tokenizer.mask, 64, seed=0)
    samples = [sampler.draw(step) for step in range(500)]
    assert all(
        len(set(sample.ids.tolist())) == 64 and sample.log_q.max() == 0 for sample in samples
    )
    assert all(tokenizer.mask in sample.ids for sample in samples)
    sums = torch.stack([sampled_cross_entropy(*operands, *sample).exp() for sample in samples])
    assert sums.std() > 0 and sums.mean().item() == pytest.approx(
        linear_cross_entropy(*operands).exp().item(), rel=1e-3
    )


def test_a_ramp_grows_the_batch_as_megatron_does():
    """From 2 rows to 8 in steps of 3, over 12 rows: the size rises after each 6."""
    sizes = dict(row_length=4, batch_size=32, batch_size_start=8, batch_size_increment=12)
    plan = plan_steps(StepFlags(num_steps=7, batch_ramp_tokens=48, **sizes), 100)
    assert [len(rows) for rows in plan] == [2, 2, 2, 5, 5, 8, 8]
    plan = plan_steps(StepFlags(epochs=1, batch_ramp_tokens=48, **sizes), 27)
    assert [len(rows) for rows in plan] == [2, 2, 2, 5, 5, 8, 3]


@pytest.mark.parametrize(("num_steps", "rows"), [(0, 0), (2, 30), (9, 36), (99, 60)])
def test_a_run_is_lengthened_to_its_least_epochs(num_steps, rows):
    flags = StepFlags(num_steps, min_epochs=1, max_epochs=2, row_length=8, batch_size=32)
    assert sum(map(len, plan_steps(flags, rows_per_epoch=30))) == rows
