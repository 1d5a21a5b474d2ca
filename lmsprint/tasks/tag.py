"""A tag for each word: windows, entities, and their F1 as CoNLL and seqeval count it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import regex

from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Files, Scores, Task, count_leaks, with_validation
from lmsprint.tasks.cache import Keep
from lmsprint.tasks.cores import on_all_cores
from lmsprint.tasks.examples import Example, infer, log_softmax
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.words import WORD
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
    words: np.ndarray  # (words, 2): the characters of each
    firsts: np.ndarray  # each word's first token, which speaks for it; -1 if it has none
    owners: np.ndarray  # each token's word


def tokenized(tokenizer: Tokenizer, text: str | Sequence[str]) -> Text:
    """Given words are joined by spaces, and so get the tokens that they have in running text."""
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
        words, firsts, has_token = (
            np.c_[words[opens, 0], words[closes, 1]],
            firsts[opens],
            opens[opens],
        )
    owners = np.searchsorted(words[:, 1], spans[:, 1]).clip(max=len(words) - 1)
    return Text(ids, words, np.where(has_token, firsts, -1), owners)


def stretches(length: int, head: TaskHead, tokenizer: Tokenizer) -> list[slice]:
    """Of a text's tokens, one for each window."""
    room, overlap = head.max_length - tokenizer.num_special_tokens(1), head.doc_stride
    if overlap >= room:
        raise InputError(
            f"--doc_stride {overlap} is the overlap of windows of {room} tokens; lower it"
        )
    starts = range(0, max(1, length - overlap), room - overlap)
    return [slice(start, min(length, start + room)) for start in starts]


def word_log_odds(
    logits: Iterator[np.ndarray], parts: Sequence[slice], firsts: np.ndarray, head: TaskHead
) -> np.ndarray:
    """(words, labels), from the next windows' logits. Two windows share their overlap evenly."""
    whole = np.zeros((parts[-1].stop + 1, len(head.labels)))
    for part, own in zip(parts, logits, strict=False):
        skip = head.doc_stride // 2 if part.start else 0
        whole[part.start + skip : part.stop] = own[1 + skip : 1 + part.stop - part.start]
    return log_softmax(whole[firsts].T).T


def best_tags(log_odds: np.ndarray, firsts: np.ndarray, labels: Sequence[str]) -> list[str]:
    both = zip(log_odds.argmax(axis=1).tolist(), firsts.tolist(), strict=True)
    return [labels[best] if first >= 0 else "O" for best, first in both]


class Tag(Task):
    metrics: ClassVar[tuple[str, ...]] = ("f1", "precision", "recall", "accuracy")
    suffixes = (*CONLL_SUFFIXES, *TABLE_SUFFIXES)

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.flags, self.tokenizer, self.counts = flags, tokenizer, {}
        self.head = TaskHead("tag", flags.max_length, fields=("text",), doc_stride=flags.doc_stride)
        known = trained.labels if trained and trained.kind == "tag" else ()
        found = self._load(flags, tokenizer, partial(self._fill, known), known)
        self.head = replace(self.head, labels=tuple(found.notes["labels"]))
        self.names: list[str] = found.notes["names"]
        self.truths = {name: found.examples(f"tags {name}", lambda *x: x) for name in self.valid}

    def _read(self, paths: Iterable[Path], types: dict[str, str]) -> Iterator[Sentence]:
        """In IOB2. `types` keeps the first spelling of each."""
        names = {str(i): name for i, name in enumerate(self.flags.label_names)}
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
                say(f"warning: {path} is one sentence, as no blank line parts it")

    def _fill(
        self, trained: Sequence[str], train_files: list[Path], valid_files: Files, keep: Keep
    ) -> dict[str, Any]:
        types = {label_key(name): name for name, *_ in entities(trained)}
        everything = Spool(self._read(train_files, types))
        sets = {name: Spool(self._read(files, types)) for name, files in valid_files.items()}
        train, sets = with_validation(everything, sets, lambda row: " ".join(row.words).encode())
        count_leaks(self.counts, train, sets, lambda row: tuple(row.words))
        sizes = Counter(name for row in everything for name, *_ in entities(row.tags))
        labels = ["O", *(f"{prefix}-{name}" for name in sorted(sizes) for prefix in "BI")]
        labels = list(trained) if set(trained) >= set(labels) else labels
        if len(labels) < 2:
            raise InputError(
                "the training data has no tag but O; check --train_data and --label_field"
            )
        say(f"entities: {', '.join(f'{name} ({size:,})' for name, size in sizes.most_common(20))}")

        # Types that training never saw are numbered past the head's, and so are always missed.
        names = list(dict.fromkeys([*labels, *(f"{p}-{x}" for x in types.values() for p in "BI")]))
        encode = partial(self._encoded, {name: i for i, name in enumerate(names)})
        keep("train", (each for own, _ in on_all_cores(encode, train) for each in own))
        for name, rows in sets.items():
            unseen = [row.where for row in rows if not set(row.tags) <= set(labels)]
            count(
                self.counts,
                "unseen_labels",
                unseen,
                f"row(s) of {name} have a tag that training lacks",
            )
            encoded = Spool(on_all_cores(encode, rows))
            keep(f"valid {name}", (each for own, _ in encoded for each in own))
            keep(f"tags {name}", (truth for _, truth in encoded))
        return {"counts": self.counts, "labels": labels, "names": names}

    def _encoded(self, numbers: Mapping[str, int], row: Sentence) -> tuple[list[Example], Any]:
        """Its windows, and what scoring needs. A word's later tokens are inside its entity."""
        text = tokenized(self.tokenizer, row.words)
        tags = np.array([numbers[tag] for tag in row.tags], np.int32)
        inside = np.array([numbers[re.sub("^B-", "I-", tag)] for tag in row.tags], np.int32)
        later = np.arange(len(text.ids)) > text.firsts[text.owners]
        values = np.where(later, inside[text.owners], tags[text.owners])
        windows = [
            Example(self.tokenizer.frame(text.ids[part]).astype(np.int32), values[part], 1)
            for part in stretches(len(text.ids), self.head, self.tokenizer)
        ]
        return windows, (tags, text.firsts, len(text.ids))

    def score(self, logits: Mapping[str, list[np.ndarray]]) -> dict[str, Scores]:
        return {name: self._scores(self.truths[name], iter(logits[name])) for name in self.valid}

    def _scores(self, truths: Sequence[Any], logits: Iterator[np.ndarray]) -> Scores:
        true, said, right = Counter[str](), Counter[str](), Counter[str]()
        losses, hits = [], []
        for numbers, firsts, length in truths:
            parts = stretches(length, self.head, self.tokenizer)
            log_odds = word_log_odds(logits, parts, firsts, self.head)
            tags, guessed = (
                [self.names[i] for i in numbers],
                best_tags(log_odds, firsts, self.head.labels),
            )
            wanted, found = set(entities(tags)), set(entities(guessed))
            for counter, own in [(true, wanted), (said, found), (right, wanted & found)]:
                counter.update(name for name, *_ in own)
            scored = (numbers < log_odds.shape[1]) & (firsts >= 0)
            losses += (-log_odds[scored, numbers[scored]]).tolist()
            hits += [a == b for a, b in zip(tags, guessed, strict=True)]
        return {
            "val_loss": sum(losses) / max(1, len(losses)),
            "f1": 2 * right.total() / max(1, true.total() + said.total()),
            "precision": right.total() / max(1, said.total()),
            "recall": right.total() / max(1, true.total()),
            "accuracy": sum(hits) / len(hits),
            "f1_by_type": {x: 2 * right[x] / (true[x] + said[x]) for x in sorted(true | said)},
            "examples": len(truths),
        }

    def describe(self, scores: Scores) -> str:
        return "F1 of " + ", ".join(f"{name} {f1:.3f}" for name, f1 in scores["f1_by_type"].items())


def find_entities(
    model: Transformer, tokenizer: Tokenizer, inputs: Sequence[str | Sequence[str]]
) -> Iterator[dict[str, Any]]:
    """For each text, or list of words, its entities. Offsets count the characters of `input`."""
    head = model.task
    assert head is not None
    texts = [tokenized(tokenizer, given) for given in inputs]
    cuts = [stretches(len(text.ids), head, tokenizer) for text in texts]
    both = zip(texts, cuts, strict=True)
    logits = infer(model, [tokenizer.frame(text.ids[at]) for text, parts in both for at in parts])
    for given, text, parts in zip(inputs, texts, cuts, strict=True):
        whole, found = given if isinstance(given, str) else " ".join(given), []
        log_odds = word_log_odds(logits, parts, text.firsts, head)
        for name, first, stop in entities(best_tags(log_odds, text.firsts, head.labels)):
            start, end = int(text.words[first, 0]), int(text.words[stop - 1, 1])
            score = float(np.exp(log_odds[first:stop].max(axis=1)).mean())
            found.append(dict(label=name, text=whole[start:end], start=start, end=end, score=score))
        yield {"input": whole, "entities": found}
