"""This covers pairs.py too."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU, random_model, write_jsonl

from lmsprint.errors import InputError
from lmsprint.tasks.denoisers import (
    Control,
    Mixture,
    Validation,
    parse_denoisers,
    span_mask,
    with_control_tokens,
)
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.text.corpus import load_corpus
from lmsprint.text.flags import DataFlags
from lmsprint.tokenizer import load_tokenizer
from model import unpadded_batch, with_source


def mixture(tokenizer, words, length, sentinels=200, prefixes=False):
    control = Control(with_control_tokens(tokenizer, sentinels, prefixes))
    return Mixture(parse_denoisers(words), control, length)


def rows_of_text(tokenizer, rows, length, mark_rate):
    rng = np.random.default_rng(length)
    text = rng.choice(tokenizer.ordinary_ids, (rows, length))
    text[rng.random(text.shape) < mark_rate] = tokenizer.bos_id
    text[:, 0], text[:, -1] = tokenizer.bos_id, tokenizer.eos_id
    return text


def corrupted(mix, text, seed=0, first=0):
    rows = range(first, first + len(text))
    return mix.corrupt(text, mix.choose(seed, rows), seed, rows)


def examples(pairs):
    sides = [(pairs.source, pairs.source_lengths), (pairs.target, pairs.target_lengths)]
    return zip(
        *([x.tolist() for x in np.split(ids, n.cumsum())[:-1]] for ids, n in sides), strict=True
    )


@pytest.mark.parametrize("words", [["rot5"], ["ul2"], ["R:1:0.5", "X:2:0.1+3:0.7+9:0.3", "S:0.99"]])
@pytest.mark.parametrize(("length", "mark_rate"), [(8, 0.5), (40, 0.3), (128, 0.03), (300, 0)])
def test_source_and_target_rebuild_the_text(tokenizer, words, length, mark_rate):
    mix = mixture(tokenizer, words, length, prefixes=words == ["ul2"])
    text, control = rows_of_text(tokenizer, 60, length, mark_rate), mix.control
    pairs, sentinels = corrupted(mix, text), control.sentinels.tolist()
    runs = np.split(text.ravel(), np.flatnonzero(~tokenizer.is_ordinary[text.ravel()]))
    documents = [run[1:].tolist() for run in runs if len(run) > 1]
    kinds = [mix.denoisers[i].kind for i in mix.choose(0, range(60))[pairs.rows]]
    for document, kind, (source, target) in zip(documents, kinds, examples(pairs), strict=True):
        assert (source.pop(0), source.pop(), target.pop()) == (
            tokenizer.bos_id,
            tokenizer.eos_id,
            control.end,
        )
        if control.prefixes:
            assert source.pop(0) == control.prefixes[kind]
        used = [t for t in source if t in sentinels]
        assert used == sentinels[: len(used)] == [t for t in target if t in sentinels]
        assert target and bool(used) == (kind != "S")
        spans, at = {None: []}, None
        for token in target:
            at = token if token in used else at
            spans.setdefault(at, []).extend([] if token in used else [token])
        assert [t for token in source for t in spans.get(token, [token])] + spans[None] == document
        assert all(spans[sentinel] for sentinel in used)
    assert np.diff(pairs.totals()).max() <= 2 * length


@pytest.mark.parametrize(("span", "rate"), [(3, 0.15), (8, 0.5), (64, 0.2), (1, 0.5)])
def test_rates_and_spans_match_the_settings(span, rate):
    bits = np.random.default_rng(0).integers(2**32, size=50 * 640, dtype=np.uint32)
    mask = span_mask(np.full(50, 640), span, rate, bits).reshape(50, 640)
    assert (
        (mask.sum(axis=1) == round(640 * rate)).all() and mask[:, -1].all() and not mask[:, 0].any()
    )
    assert ((mask[:, 1:] & ~mask[:, :-1]).sum(axis=1) == round(640 * rate / span)).all()


def test_every_way_to_place_the_spans_is_as_likely():
    bits = np.random.default_rng(0).integers(2**32, size=9000 * 8, dtype=np.uint32)
    seen = Counter(map(bytes, span_mask(np.full(9000, 8), 2, 0.5, bits).reshape(-1, 8)))
    assert len(seen) == 3 * 3 and all(900 < count < 1100 for count in seen.values())


def test_rot5s_mixture_has_its_shares_and_its_union(tokenizer):
    mix = mixture(tokenizer, ["rot5"], 514)
    pairs, chosen = corrupted(mix, rows_of_text(tokenizer, 400, 514, 0)), mix.choose(0, range(400))
    assert np.bincount(chosen) == pytest.approx([100, 200, 100], abs=2)
    hidden = (
        np.array([mix.control.tokenizer.is_ordinary[t].sum() for _, t in examples(pairs)]) / 512
    )
    assert [hidden[chosen == i].mean() for i in range(3)] == pytest.approx(
        [0.15, 0.5, 0.59], abs=0.015
    )


def test_a_rows_noise_depends_on_seed_and_row_alone(tokenizer):
    mix, text = mixture(tokenizer, ["ul2"], 64), rows_of_text(tokenizer, 9, 64, 0.05)
    whole = corrupted(mix, text)
    assert list(examples(whole.take(4, 9))) == list(examples(corrupted(mix, text[4:], first=4)))
    assert list(examples(whole)) != list(examples(corrupted(mix, text, seed=1)))
    assert PairShape(2, 64, 64, 0).batches(corrupted(mix, text[:0])) == []


def test_rows_that_do_not_fit_start_another_batch(tokenizer):
    pairs = corrupted(mixture(tokenizer, ["rot5"], 64), rows_of_text(tokenizer, 20, 64, 0.05))
    batches = PairShape(8, 128, 128, 7).batches(pairs)
    assert len(batches) > 3
    assert [
        t for b in batches for t in b.target_value[b.target_weight > 0].tolist()
    ] == pairs.target.tolist()
    sources = (
        b.encoder_input.source.tokens[b.encoder_input.source_row < 8].tolist() for b in batches
    )
    assert [t for source in sources for t in source] == pairs.source.tolist()
    roomy = PairShape.fitting(pairs, 8, 64, 7)
    assert len(roomy.batches(pairs)) == 3


def test_a_micro_batch_has_room_past_the_largest_in_its_sample():
    def pairs(length):
        lengths, tokens = np.full(64, length), np.zeros(64 * length, np.int64)
        return Pairs(tokens, lengths, tokens, lengths, np.arange(64))

    assert len(PairShape.fitting(pairs(300), 64, 1, 0).batches(pairs(303))) == 1


def test_control_tokens_follow_the_vocabulary_and_stay_out_of_text(tokenizer, tmp_path):
    with_control_tokens(tokenizer, 100, True).save(tmp_path)
    grown = load_tokenizer(str(tmp_path))
    control = Control(grown)
    assert control.sentinels.tolist() == list(range(control.start - 1, tokenizer.size - 1, -1))
    text = "a [MASK-0] [START][NLU]"
    assert grown.is_ordinary[grown.encode(text)].all() and grown.decode(grown.encode(text)) == text
    assert grown.fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("X:3:0.5", "170 sentinels"),
        ("R:1:0.55", "impossible"),
        ("S:1", "impossible"),
        ("R:3", "takes rot5"),
    ],
)
def test_impossible_denoisers_are_refused(tokenizer, word, expected):
    with pytest.raises(InputError, match=expected):
        mixture(tokenizer, [word], 1024, sentinels=100)


def continuing(tmp_path, shard_folder, tokenizer, texts):
    """A validation on these documents, with rows of 10 tokens of text, and a model for it."""
    valid = write_jsonl(tmp_path / "valid.jsonl", texts)
    flags = DataFlags(train_data=(str(shard_folder),), valid_data=(str(valid),))
    mix = mixture(tokenizer, ["R:3:0.15"], 12, sentinels=4, prefixes=True)
    shape = PairShape(4, 64, 64, mix.control.start)
    validation = Validation(load_corpus(flags, None), mix, 12, 99, shape, CPU)
    return validation, random_model(causal=True, encoder_layers=1, vocab_size=512)


def test_continuations_halve_the_rows_that_lie_in_one_document(tmp_path, shard_folder, tokenizer):
    texts = ["12345678" * 3, "123"]  # after the first BOS, only the second row is unbroken
    validation, _ = continuing(tmp_path, shard_folder, tokenizer, texts)
    ((source, target),) = examples(validation.continuations)
    prefix = Control(with_control_tokens(tokenizer, 4, True)).prefixes["S"]
    assert source == [tokenizer.bos_id, prefix, *tokenizer.encode("23456"), tokenizer.eos_id]
    assert tokenizer.decode(np.array(target)) == "78123"


def test_continuations_are_scored_from_their_own_source_and_the_next(
    tmp_path, shard_folder, tokenizer
):
    validation, model = continuing(tmp_path, shard_folder, tokenizer, ["1234567" * 10])
    sources, targets = zip(*examples(validation.continuations), strict=True)
    start, scores = validation.shape.start, validation.score(model, final=True)

    def loss(source, target):
        read = unpadded_batch(torch.tensor([start, *target[:-1]]), torch.tensor([5]))
        given = unpadded_batch(torch.tensor(source), torch.tensor([len(source)]))
        logits = model.logits(model(with_source(read, given, read.tokens * 0)))
        return F.cross_entropy(logits, torch.tensor(target)).item()

    own = np.mean(list(map(loss, sources, targets)))
    swapped = np.mean(list(map(loss, sources[1:] + sources[:1], targets)))
    assert own != pytest.approx(swapped, rel=1e-4)
    assert scores["continuation_loss"] == pytest.approx(own, rel=1e-5)
    assert scores["continuation_loss_swapped"] == pytest.approx(swapped, rel=1e-5)


def test_short_documents_give_no_continuation_loss(tmp_path, shard_folder, tokenizer):
    validation, model = continuing(tmp_path, shard_folder, tokenizer, ["123"] * 20)
    assert list(validation.score(model, final=True)) == [
        "val_loss",
        "val_loss/R",
        "val_loss_swapped",
    ]
