"""The fine-tuning tasks' metrics, as GLUE, scikit-learn, SQuAD and ROUGE define them."""

import math
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

# ROUGE-L and an answer's F1 count words, or characters in these scripts, which have no spaces.
# A combining mark, such as a vowel sign, stays with its letter.
SCRIPTS = (
    "Han",
    "Hiragana",
    "Katakana",
    "Bopomofo",
    "Yi",
    "Thai",
    "Lao",
    "Khmer",
    "Myanmar",
    "Tibetan",
)
UNSPACED = "[" + "".join(rf"\p{{sc={script}}}" for script in SCRIPTS) + "ー]"
OTHER = rf"(?:(?!{UNSPACED})[\p{{L}}\p{{N}}])"
CHARACTER = rf"(?=[\p{{L}}\p{{N}}]){UNSPACED}\p{{M}}*"
WORD = rf"{CHARACTER}|{OTHER}(?:{OTHER}|[\p{{M}}\u200c\u200d])*"
OTHER_PUNCTUATION = r"(?![\0-\u036f\u2000-\u206f])\p{P}"  # not English: such as 。 and ।
ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def rouge_words(text: str) -> list[str]:
    return regex.findall(WORD, unicodedata.normalize("NFC", text.lower()))


def answer_words(text: str) -> list[str]:
    """In English, exactly SQuAD's normalisation: no case, no articles and no ASCII punctuation."""
    text = unicodedata.normalize("NFC", text.lower()).translate(ASCII_PUNCTUATION)
    text = regex.sub(r"\p{P}" if regex.search(UNSPACED, text) else OTHER_PUNCTUATION, "", text)
    text = regex.sub(r"(?<![\p{L}\p{N}\p{M}])(a|an|the)(?![\p{L}\p{N}\p{M}])", " ", text)
    return regex.sub(CHARACTER, r" \g<0> ", text).split()


def squad_scores(predicted: str, truths: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1 against the closest true answer. With none, the truth is empty."""
    words, exact, f1 = answer_words(predicted), 0.0, 0.0
    for truth in [found for found in map(answer_words, truths) if found] or [[]]:
        shared = (Counter(words) & Counter(truth)).total()
        exact = max(exact, float(words == truth))
        f1 = max(f1, 2 * shared / (len(words) + len(truth)) if words or truth else 1.0)
    return exact, f1


def rouge_l(predicted: str, truth: str) -> float:
    """The F-measure of the longest common subsequence of words, in lower case and unstemmed."""
    words, true_words = rouge_words(predicted), rouge_words(truth)
    longest = [0] * (len(true_words) + 1)
    for word in words:
        above, longest = longest, [0]
        for i, other in enumerate(true_words):
            longest.append(above[i] + 1 if word == other else max(above[i + 1], longest[i]))
    return 2 * longest[-1] / (len(words) + len(true_words)) if words and true_words else 0.0


def class_metrics(counts: np.ndarray) -> dict[str, float]:
    """`counts` (3, classes): how often each class is true, is predicted, and is both."""
    true, predicted, correct = counts.astype(np.float64)
    total, seen = true.sum(), true + predicted > 0
    norm = math.sqrt((total**2 - true @ true) * (total**2 - predicted @ predicted))
    return {
        "accuracy": float(correct.sum() / total),
        "f1": float(np.mean(2 * correct[seen] / (true + predicted)[seen])),
        "matthews": float((correct.sum() * total - true @ predicted) / norm) if norm else 0.0,
    }


def multilabel_metrics(truth: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    """Both are boolean (texts, labels). Macro F1 leaves out labels that occur in neither."""
    correct, both = (truth & predicted).sum(axis=0), truth.sum(axis=0) + predicted.sum(axis=0)
    each = 2 * correct / both.clip(min=1)
    return {
        "f1": float(each.sum() / max(1, np.count_nonzero(both))),
        "micro_f1": float(2 * correct.sum() / max(1, both.sum())),
        "exact": float((truth == predicted).all(axis=1).mean()),
        "f1_by_label": each.tolist(),
    }


def pearson(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def ranks(values: np.ndarray) -> np.ndarray:
    """For Spearman's correlation. Ties share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Along the first axis."""
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=0)
