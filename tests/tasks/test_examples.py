from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import random_model
from torch.testing import assert_close

from data import BatchShape
from lmsprint.hf import exports
from lmsprint.tasks.examples import Example, ExampleReader, infer
from lmsprint.tasks.heads import TaskHead, task_loss, with_head
from model import StepOptions


def made_up(count, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, longest, count)
    return [Example(rng.integers(64, size=n), i % 2, 0, 1.0 + i) for i, n in enumerate(lengths)]


def test_each_epoch_holds_every_example_once_in_new_company():
    reader = ExampleReader(made_up(600, 80), 256, seed=1)
    rows = reader.rows_per_epoch
    epochs = [
        [frozenset(e.weight for e in reader.chosen(r + rows * n)) for r in range(rows)]
        for n in (0, 1)
    ]
    for epoch in epochs:
        assert Counter(w for row in epoch for w in row) == Counter(range(1, 601))
    assert not set(epochs[0]) & set(epochs[1])
    assert reader.lengths.sum() > 0.96 * 256 * rows
    assert (
        frozenset(e.weight for e in ExampleReader(reader.examples, 256, 1).chosen(rows + 3))
        == epochs[1][3]
    )


@pytest.mark.parametrize(
    ("kind", "pooling"), [("classify", "cls"), ("classify", "mean"), ("qa", "mean")]
)
def test_packed_training_and_inference_equal_one_by_one(kind, pooling):
    model = random_model(torch.float64, layer_pattern="LG", local_window=4, neighbours=1)
    with_head(model, TaskHead(kind, 256, ("a", "b", "c"), pooling))
    model.double()
    examples = [e._replace(place=i % 2 * (kind == "qa")) for i, e in enumerate(made_up(9, 140))]
    alone = [exports.document_logits(model, torch.from_numpy(e.tokens)) for e in examples]
    expected = 0
    for e, logits in zip(examples, alone, strict=True):
        if kind == "qa":
            expected += e.weight * F.cross_entropy(
                logits.T, torch.tensor([e.place, e.place + e.value])
            )
        else:
            expected += e.weight * F.cross_entropy(
                logits, torch.tensor([e.value]), label_smoothing=0.1
            )

    reader = ExampleReader(examples, 160, seed=0)
    batches = BatchShape(4, 160, (reader.most_per_row,)).batches(
        reader.read(range(reader.rows_per_epoch))
    )
    packed = sum(task_loss(model, batch, StepOptions(), label_smoothing=0.1) for batch in batches)
    assert_close(packed, expected)
    assert_close(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, expected))
    )
    for ours, logits in zip(infer(model, [e.tokens for e in examples]), alone, strict=True):
        assert_close(torch.from_numpy(ours), logits.squeeze(0))
