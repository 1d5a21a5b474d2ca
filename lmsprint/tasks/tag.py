"""Token classification: a tag for each word, and entity-level F1 as in CoNLL and seqeval."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Encoded, Notes, Scores, Task
from lmsprint.tasks.cache import Keep, on_all_cores
from lmsprint.tasks.examples import Example, infer
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.metrics import WORD, log_softmax
from lmsprint.text.labelled import TaskFlags, count, label_key, tidy_label
from lmsprint.text.spool import Spool
from lmsprint.text.tables import CONLL_SUFFIXES, TABLE_SUFFIXES
from lmsprint.text.tagged import Sentence, sentences_in
from lmsprint.tokenizer import Tokenizer
from model import Transformer

Entity = tuple[str, int, int]  # its type, its first word, and the one past its last


def entities(tags: Iterable[str]) -> list[Entity]:
    """From IOB1, IOB2, IOBES or BILOU. A tag with no prefix, such as NOUN, stands for one word."""
    found: list[Entity] = []
    open_type = None
    for i, tag in enumerate(tags):
        parts = re.fullmatch(r"(?i)([BIMELSU])-(.+)", tag)
        prefix, name = (parts[1].upper(), parts[2]) if parts else ("S", tag)
        if prefix in "IMEL" and name == open_type:
            found[-1] = name, found[-1][1], i + 1
        elif tag not in ("O", "o"):
            found.append((name, i, i + 1))
        open_type = name if prefix in "BIM" else None
    return found


def as_iob2(found: Iterable[Entity], length: int) -> list[str]:
    tags = ["O"] * length
    for name, start, stop in found:
        tags[start:stop] = [f"B-{name}", *[f"I-{name}"] * (stop - start - 1)]
    return tags


class Text(NamedTuple):
    ids: np.ndarray
    words: np.ndarray  # (words, 2): where each starts and ends, in characters
    firsts: np.ndarray  # each word's first token, whose tag is the word's; -1 if it has none
    owners: np.ndarray  # each token's word


class Truth(NamedTuple):
    tags: np.ndarray  # each word's, as an id
    firsts: np.ndarray  # as in `Text`
    num_tokens: int


def tokenized(tokenizer: Tokenizer, text: str | Sequence[str]) -> Text:
    """Listed words are joined by spaces, so that they are tokenized as in running text."""
    if is_raw := isinstance(text, str):
        words = np.array([m.span() for m in regex.finditer(rf"{WORD}|(?!\s)\X", text)], np.int64)
    else:
        lengths = np.array([len(word) for word in text], np.int64)
        ends = (lengths + 1).cumsum() - 1
        words, text = np.stack([ends - lengths, ends], axis=1), " ".join(text)
    (ids, spans), words = tokenizer.encode_with_spans(text), words.reshape(-1, 2)
    firsts = np.searchsorted(spans[:, 1], words[:, 0], "right")
    has_token = np.append(spans[:, 0], len(text))[firsts] < words[:, 1]
    if is_raw:  # what shares a token, as the two characters of 's may, is one word
        words, firsts = words[has_token], firsts[has_token]
        opens, closes = np.diff(firsts, prepend=-1) > 0, np.diff(firsts, append=len(ids)) > 0
        words = np.c_[words[opens, 0], words[closes, 1]]
        firsts, has_token = firsts[opens], opens[opens]
    owners = np.searchsorted(words[:, 1], spans[:, 1]).clip(max=len(words) - 1)
    return Text(ids, words, np.where(has_token, firsts, -1), owners)


def sliding_windows(length: int, head: TaskHead, tokenizer: Tokenizer) -> list[slice]:
    """The overlapping windows that cover a text of `length` tokens."""
    room, overlap = head.max_length - tokenizer.num_special_tokens(1), head.doc_stride
    if overlap >= room:
        raise InputError(
            f"--doc_stride {overlap} is the overlap of windows of {room} tokens; lower it"
        )
    starts = range(0, max(1, length - overlap), room - overlap)
    return [slice(start, min(length, start + room)) for start in starts]


def word_log_probs(
    logits: Iterator[np.ndarray], windows: Sequence[slice], firsts: np.ndarray, head: TaskHead
) -> np.ndarray:
    """(words, labels), for the windows that `logits` yields next. An overlap is split in half."""
    whole = np.zeros((windows[-1].stop + 1, len(head.labels)))
    for window, own in zip(windows, logits, strict=False):
        skip = head.doc_stride // 2 if window.start else 0
        whole[window.start + skip : window.stop] = own[1 + skip : 1 + window.stop - window.start]
    return log_softmax(whole[firsts].T).T


def best_tags(log_probs: np.ndarray, firsts: np.ndarray, labels: Sequence[str]) -> list[str]:
    both = zip(log_probs.argmax(axis=1).tolist(), firsts.tolist(), strict=True)
    return [labels[best] if first >= 0 else "O" for best, first in both]


class Tag(Task[Sentence]):
    kind, metrics = "tag", ("f1", "precision", "recall", "accuracy")
    suffixes = (*CONLL_SUFFIXES, *TABLE_SUFFIXES)

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.head = TaskHead("tag", flags.max_length, fields=("text",), doc_stride=flags.doc_stride)
        super().__init__(flags, tokenizer, trained)
        self.head = replace(self.head, labels=tuple(self.notes["labels"]))
        self.names: list[str] = self.notes["names"]
        self.truths = {name: self.cache.examples(f"tags {name}", Truth) for name in self.valid}

    @cached_property
    def types(self) -> dict[str, str]:
        """The first spelling of each type of entity, by its key. `read` adds to them."""
        return {label_key(name): name for name, *_ in entities(self.trained_labels)}

    def read(self, paths: list[Path]) -> Iterator[Sentence]:
        """With the tags in IOB2."""
        names, types = {str(i): x for i, x in enumerate(self.flags.label_names)}, self.types
        for path in paths:
            empty, longest, sentences = Spool[str](), 0, 0
            for sentence in sentences_in(path, self.flags, self.flags.label_field):
                tags = [names.get(tag, tag) for tag in map(tidy_label, sentence.tags)]
                if odd := [tag for tag in tags if re.fullmatch(r"-?\d*|None", tag)]:
                    raise InputError(
                        f"{sentence.where}: the tag {odd[0]!r} has no name. If tags are numbers, "
                        "list their names from 0 on, as in --label_names O B-PER I-PER"
                    )
                found = [(types.setdefault(label_key(x), x), a, b) for x, a, b in entities(tags)]
                longest, sentences = max(longest, len(tags)), sentences + bool(tags)
                if tags:
                    yield sentence._replace(tags=as_iob2(found, len(tags)))
                else:
                    empty.append(sentence.where)
            count(self.counts, "empty", empty, "row(s) with no words are left out")
            if longest < 2:
                raise InputError(
                    f"{path} has no sentence of two words. Give a row the lists `tokens` and "
                    "`ner_tags`; or in CoNLL, a word a line and a blank line after each sentence"
                )
            if sentences == 1 and longest > self.flags.max_length:
                say(f"warning: {path} is one sentence, as no blank line divides it")

    def inputs(self, row: Sentence) -> tuple[str]:
        return (" ".join(row.words),)

    def prepare(
        self,
        everything: Spool[Sentence],
        train: Spool[Sentence],
        sets: dict[str, Spool[Sentence]],
        keep: Keep,
    ) -> Notes:
        sizes = Counter(name for row in everything for name, *_ in entities(row.tags))
        labels = ["O", *(f"{prefix}-{name}" for name in sorted(sizes) for prefix in "BI")]
        labels = list(self.trained_labels) if set(self.trained_labels) >= set(labels) else labels
        if len(labels) < 2:
            raise InputError(
                "the training data has no tag but O; check --train_data and --label_field"
            )
        say(f"entities: {', '.join(f'{name} ({size:,})' for name, size in sizes.most_common(20))}")

        # Types that training never saw get ids past the head's, and so are always missed.
        all_tags = (f"{prefix}-{name}" for name in self.types.values() for prefix in "BI")
        self.ids = {tag: i for i, tag in enumerate(dict.fromkeys([*labels, *all_tags]))}
        for name, rows in sets.items():
            unseen = [row.where for row in rows if not set(row.tags) <= set(labels)]
            what = f"row(s) of {name} have a tag that training lacks"
            count(self.counts, "unseen_labels", unseen, what)
            keep(f"tags {name}", on_all_cores(self._truth, rows))
        return {"labels": labels, "names": list(self.ids)}

    def _tag_ids(self, tags: Iterable[str]) -> np.ndarray:
        return np.array([self.ids[tag] for tag in tags], np.int32)

    def _truth(self, row: Sentence) -> Truth:
        text = tokenized(self.tokenizer, row.words)
        return Truth(self._tag_ids(row.tags), text.firsts, len(text.ids))

    def encode(self, row: Sentence, training: bool) -> Encoded:
        """An example for each window. A word's later tokens are tagged as inside its entity."""
        text, tags = tokenized(self.tokenizer, row.words), self._tag_ids(row.tags)
        inside = self._tag_ids(re.sub("^B-", "I-", tag) for tag in row.tags)
        later = np.arange(len(text.ids)) > text.firsts[text.owners]
        values = np.where(later, inside[text.owners], tags[text.owners])
        examples = [
            Example(self.tokenizer.frame(text.ids[window]).astype(np.int32), values[window], 1)
            for window in sliding_windows(len(text.ids), self.head, self.tokenizer)
        ]
        return examples, {}

    def score_set(self, name: str, outputs: list[np.ndarray], first: Scores) -> Scores:
        true, predicted, correct = Counter[str](), Counter[str](), Counter[str]()
        logits, losses, hits = iter(outputs), [], []
        for ids, firsts, length in self.truths[name]:
            windows = sliding_windows(length, self.head, self.tokenizer)
            log_probs = word_log_probs(logits, windows, firsts, self.head)
            tags = [self.names[i] for i in ids]
            guessed = best_tags(log_probs, firsts, self.head.labels)
            wanted, found = set(entities(tags)), set(entities(guessed))
            for counter, own in [(true, wanted), (predicted, found), (correct, wanted & found)]:
                counter.update(kind for kind, *_ in own)
            scored = (ids < log_probs.shape[1]) & (firsts >= 0)
            losses += (-log_probs[scored, ids[scored]]).tolist()
            hits += [a == b for a, b in zip(tags, guessed, strict=True)]
        return {
            "val_loss": sum(losses) / max(1, len(losses)),
            "f1": 2 * correct.total() / max(1, true.total() + predicted.total()),
            "precision": correct.total() / max(1, predicted.total()),
            "recall": correct.total() / max(1, true.total()),
            "accuracy": sum(hits) / len(hits),
            "f1_by_type": {
                x: 2 * correct[x] / (true[x] + predicted[x]) for x in sorted(true | predicted)
            },
        }

    def describe(self, scores: Scores) -> str:
        return "F1 of " + ", ".join(f"{name} {f1:.3f}" for name, f1 in scores["f1_by_type"].items())


def find_entities(
    model: Transformer, tokenizer: Tokenizer, inputs: Sequence[str | Sequence[str]]
) -> Iterator[dict[str, Any]]:
    """For each text, or list of words, its entities. Offsets count the characters of `input`."""
    head = model.task
    texts = [tokenized(tokenizer, given) for given in inputs]
    windows_of = [sliding_windows(len(text.ids), head, tokenizer) for text in texts]
    pieces = (text.ids[at] for text, own in zip(texts, windows_of, strict=True) for at in own)
    logits = infer(model, list(map(tokenizer.frame, pieces)))
    for given, text, windows in zip(inputs, texts, windows_of, strict=True):
        whole, found = given if isinstance(given, str) else " ".join(given), []
        log_probs = word_log_probs(logits, windows, text.firsts, head)
        for name, first, stop in entities(best_tags(log_probs, text.firsts, head.labels)):
            start, end = int(text.words[first, 0]), int(text.words[stop - 1, 1])
            score = float(np.exp(log_probs[first:stop].max(axis=1)).mean())
            found.append(dict(label=name, text=whole[start:end], start=start, end=end, score=score))
        yield {"input": whole, "entities": found}
