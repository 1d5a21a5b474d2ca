import json

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import CPU, SHARED, needs_shared, random_model, write_jsonl

from lmsprint.tasks.validation import evaluate, validation_batches, validation_rows
from lmsprint.text.corpus import load_corpus
from lmsprint.text.flags import DataFlags
from model import unpadded_batch


@pytest.fixture
def corpus(tmp_path, shard_folder):
    """Validation documents of 25, 3 and 10 tokens."""
    valid = write_jsonl(tmp_path / "valid.jsonl", ["1" * 25, "2" * 3, "3" * 10])
    return load_corpus(DataFlags(train_data=(str(shard_folder),), valid_data=(str(valid),)), None)


def pieces(rows, tokenizer):
    cut = np.split(rows.labels.ravel(), np.flatnonzero(rows.is_start)[1:])
    return [tokenizer.decode(piece) for piece in cut if piece[0] == tokenizer.bos_id]


@pytest.mark.parametrize(
    ("max_tokens", "length", "keep_tails", "texts"),
    [
        (999, 12, False, ["1" * 10, "1" * 10, "3" * 10]),
        (999, 12, True, ["1" * 10, "1" * 10, "1" * 5, "222", "3" * 10]),
        (30, 12, True, ["1" * 10, "1" * 10, "1" * 5, "22"]),
        (999, 128, False, ["1" * 25, "222", "3" * 10]),
    ],
)
def test_pieces_stay_within_a_document(corpus, max_tokens, length, keep_tails, texts):
    rows = validation_rows(corpus, max_tokens, length, keep_tails)
    assert pieces(rows, corpus.tokenizer) == [f"[CLS]{text}[SEP]" for text in texts]


def test_the_score_is_the_mean_over_masks_however_it_is_batched(corpus):
    rows, model = validation_rows(corpus, 999, 12, True), random_model(vocab_size=512)
    assert rows.weights.sum() == 6  # 15% of 38, rounded up
    assert np.array_equal(rows.tokens != rows.labels, rows.weights > 0)
    tokens = torch.from_numpy(rows.tokens.ravel()).long()
    batch = unpadded_batch(
        tokens, torch.from_numpy(np.diff(np.flatnonzero(rows.is_start), append=len(tokens)))
    )
    masked = tokens == corpus.tokenizer.mask
    logits = model.logits(model(batch))[masked]
    expected = F.cross_entropy(logits, torch.from_numpy(rows.labels.ravel()).long()[masked]).item()
    for size in (12, 36, 999):
        assert evaluate(model, validation_batches(rows, size, CPU), CPU) == pytest.approx(
            expected, rel=1e-5
        )


@needs_shared
@pytest.mark.slow
def test_no_context_scores_the_unigram_entropy_of_the_cpu_track():
    text = SHARED / "text"
    corpus = load_corpus(
        DataFlags(
            train_data=(f"{text}/train-*",),
            valid_data=(f"{text}/valid.jsonl",),
            tokenizer=str(text),
        ),
        None,
    )
    rows = validation_rows(corpus, 10**7, 128, False)
    counts = np.bincount(corpus.train.read(0, len(corpus.train)), minlength=8192)
    assert -np.log(counts[rows.labels[rows.weights > 0]] / counts.sum()).mean() == pytest.approx(
        7.237, abs=0.04
    )
    encode = tokenizers.Tokenizer.from_file(f"{text}/tokenizer.json").encode
    lines = (text / "valid.jsonl").read_text().splitlines()
    whole = sum((len(encode(json.loads(line)["text"])) - 2) // 126 for line in lines)
    assert (rows.tokens.shape, rows.weights.sum()) == ((whole, 128), np.ceil(0.15 * 126 * whole))
