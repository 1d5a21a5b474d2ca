import random
import re
import string

import pytest

from lmsprint.tasks.metrics import answer_words, rouge_l, rouge_words, squad_scores


@pytest.mark.parametrize(
    ("said", "truth", "expected"),
    [
        ("किला", "केला", 0),  # only a vowel sign differs
        ("वह घर गया।", "वह घर गई", 2 / 3),
        ("كَتَبَ", "كُتُب", 0),
        ("cafe\u0301 noir", "Café noir", 1),
        ("他住在北京。", "他住在南京", 4 / 5),
        ("コーヒーを2杯", "コーヒー", 2 * 4 / 11),
        ("iPhone手机15", "iphone 15", 2 * 2 / 6),
        ("กินข้าว", "กินขาว", 4 / 5),  # a tone mark stays with its letter
        ("서울에 간다", "서울에 산다", 1 / 2),  # Korean has spaces
    ],
)
def test_both_metrics_hold_in_any_script(said, truth, expected):
    assert rouge_l(said, truth) == pytest.approx(expected)
    assert squad_scores(said, [truth]) == pytest.approx((float(expected == 1), expected))


def test_english_keeps_squads_and_rouges_words():
    rng, bits = random.Random(0), ["a", "An", "the", "é", "7", " ", " ", *"_-.'’“«–…£°\n"]
    for _ in range(2000):
        text = "".join(rng.choices(bits, k=8))
        bare = "".join(c for c in text.lower() if c not in string.punctuation)
        assert answer_words(text) == re.sub(r"\b(a|an|the)\b", " ", bare).split()
        assert rouge_words(text) == re.findall(r"[^\W_]+", text.lower())
