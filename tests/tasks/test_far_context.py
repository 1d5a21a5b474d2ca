import math
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CPU, random_model

from lmsprint.bench.gpu import synthetic_corpus
from lmsprint.tasks.masked_lm import far_context, probes

TOKENS = 40_000


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return synthetic_corpus(tmp_path_factory.mktemp("zipf"), 900)


def test_a_probe_hides_a_rare_token_that_recurs_only_far_away(corpus):
    texts, places, labels = probes(corpus, TOKENS)
    counts = Counter(corpus.valid.read(0, TOKENS).tolist())
    common = {token for token, _ in counts.most_common(250)}  # whichever pieces are counted
    assert len(labels) > 10 and not common & set(labels.tolist())
    for (own, twin), place, label in zip(texts, places, labels, strict=True):
        assert own[place] == twin[place] == corpus.tokenizer.mask
        assert min(abs(np.flatnonzero(own == label) - place)) >= 16
        near = abs(np.arange(128) - place) <= 8
        assert (own == twin)[near].all() and (own == twin)[~near].mean() < 0.2


def test_a_model_that_favours_what_it_sees_gains_what_the_formula_says(corpus):
    def copier(ids, real, wanted):
        return 3 * torch.zeros(len(ids), size).scatter(1, ids, 1.0)

    def loss(text, label):
        seen = len(set(text.tolist()))
        return math.log(seen * math.e**3 + size - seen) - 3 * (label in text)

    size, (texts, _, labels) = corpus.tokenizer.padded_size, probes(corpus, TOKENS)
    gains = [loss(twin, x) - loss(own, x) for (own, twin), x in zip(texts, labels, strict=True)]
    assert np.mean(gains) > 2
    assert far_context(copier, corpus, TOKENS, CPU) == pytest.approx(
        {"far_context": np.mean(gains)}, rel=1e-5
    )


@pytest.mark.parametrize(("pattern", "reads"), [("L", False), ("LG", True)])
def test_local_layers_that_reach_8_places_gain_nothing(corpus, pattern, reads):
    sizes = dict(vocab_size=corpus.tokenizer.padded_size, num_layers=2, local_window=5)
    gain = far_context(random_model(layer_pattern=pattern, **sizes), corpus, TOKENS, CPU)
    assert (abs(gain["far_context"]) > 1e-5) == reads


def test_text_with_nothing_to_ask_says_so(corpus, capsys):
    assert far_context(random_model(), corpus, 100, CPU) == {}
    assert "no far-context gain" in capsys.readouterr().err
