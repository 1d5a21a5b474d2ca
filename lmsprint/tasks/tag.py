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
from lmsprint.old_runs import earlier_settings
from lmsprint.tasks.base import Encoded, Notes, Scores, Task
from lmsprint.tasks.cache import Keep, on_all_cores
from lmsprint.tasks.examples import Example, check_windowed, infer
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.metrics import UNSPACED, WORD, log_softmax
from lmsprint.text.labelled import TaskFlags, count
from lmsprint.text.labels import label_key, tidy_label
from lmsprint.text.spool import Spool
from lmsprint.text.tables import CONLL_SUFFIXES, TABLE_SUFFIXES
from lmsprint.text.tagged import Sentence, scheme_of, sentences_in, spelled_out
from lmsprint.tokenizer import Tokenizer
from model import Transformer

Entity = tuple[str, int, int]  # its type, its first word, and the one past its last
# A character of a script that has no spaces, or that script's punctuation.
NO_SPACE = regex.compile(rf"{UNSPACED}|[\u3001-\u303f\uff01-\uff65]")


def entities(tags: Iterable[str]) -> list[Entity]:
    """From tags such as B-PER, in IOB1, IOB2, IOBES or BILOU."""
    found: list[Entity] = []
    open_type = None
    for i, tag in enumerate(tags):
        place, name = tag[0], tag[2:]
        if place in "IMEL" and name == open_type:
            found[-1] = name, found[-1][1], i + 1
        elif name:
            found.append((name, i, i + 1))
        open_type = name if place in "BIM" else None
    return found


def as_iob2(found: Iterable[Entity], length: int) -> list[str]:
    tags = ["O"] * length
    for name, start, stop in found:
        tags[start:stop] = [f"B-{name}", *[f"I-{name}"] * (stop - start - 1)][: stop - start]
    return tags


def all_spelled_out(labels: Sequence[str]) -> list[str]:
    """A head's labels as `entities` takes them. A model that was tuned elsewhere has any scheme."""
    scheme = scheme_of(Counter(labels))
    return [spelled_out(label, scheme, "the model's labels") for label in labels]


class Text(NamedTuple):
    """Words that have no token, such as a zero-width space, are left out."""

    whole: str
    ids: np.ndarray
    words: np.ndarray  # (words, 2): where each starts and ends, in characters
    firsts: np.ndarray  # each word's first token, whose tag is the word's; words may share one
    owners: np.ndarray  # each token's word
    has_token: np.ndarray  # for each word that was given


class Truth(NamedTuple):
    tags: np.ndarray  # each word's, as an id
    firsts: np.ndarray  # as in `Text`
    num_tokens: int


def running_text(words: Sequence[str], joins_unspaced: bool) -> tuple[str, np.ndarray]:
    """The words as a text is written, so that a model reads the same tokens in training as in use,
    and where in it each starts and ends."""
    gaps = [""] + [" "] * (len(words) - 1)
    for i in range(1, len(words)) if joins_unspaced and not "".join(words).isascii() else []:
        gaps[i] = "" if NO_SPACE.search(words[i - 1][-1:] + words[i][:1]) else " "
    pieces = [gap + word for gap, word in zip(gaps, words, strict=False)]
    ends = np.cumsum(list(map(len, pieces)), dtype=np.int64)
    return "".join(pieces), np.stack(
        [ends - np.array(list(map(len, words)), np.int64), ends], axis=1
    )


def tokenized(
    tokenizer: Tokenizer, text: str | Sequence[str], head: TaskHead, where: str = "the input"
) -> Text:
    check_windowed(text if isinstance(text, str) else " ".join(text), where)
    if isinstance(text, str):
        spans = [match.span() for match in regex.finditer(rf"{WORD}|(?!\s)\X", text)]
        words = np.array(spans, np.int64).reshape(-1, 2)
    else:
        text, words = running_text(text, head.joins_unspaced)
    ids, tokens = tokenizer.encode_with_spans(text)
    firsts = np.searchsorted(tokens[:, 1], words[:, 0], "right")
    has_token = np.append(tokens[:, 0], len(text))[firsts] < words[:, 1]
    words, firsts = words[has_token], firsts[has_token]
    owners = np.searchsorted(words[:, 1], tokens[:, 1]).clip(max=len(words) - 1)
    return Text(text, ids, words, firsts, owners, has_token)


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
    """Words that share their first token, as the two characters of 's may, are in one entity."""
    shares = (np.diff(firsts, prepend=-1) == 0).tolist()
    tags = [labels[best] for best in log_probs.argmax(axis=1).tolist()]
    found = entities(tag for tag, shared in zip(tags, shares, strict=True) if not shared)
    starts = [*(i for i, shared in enumerate(shares) if not shared), len(tags)]
    return as_iob2(((name, starts[a], starts[b]) for name, a, b in found), len(tags))


class Tag(Task[Sentence]):
    kind, metrics = "tag", ("f1", "precision", "recall", "accuracy")
    suffixes, answer_field = (*CONLL_SUFFIXES, *TABLE_SUFFIXES), "tags"
    scheme = ""  # of the first file's tags, which the other files must follow
    stated: Sequence[str] = ()  # the tags in the order of their numbers

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        # A model of an earlier release learned a space between any two words.
        is_older = trained and trained.kind == "tag" and not trained.joins_unspaced
        keeps_spaces = earlier_settings(vars(flags)) or (is_older and not flags.train_data)
        self.head = TaskHead(
            "tag",
            flags.max_length,
            fields=("text",),
            doc_stride=flags.doc_stride,
            joins_unspaced=not keeps_spaces,
        )
        super().__init__(flags, tokenizer, trained)
        self.head = replace(self.head, labels=tuple(self.notes["labels"]))
        self.names: list[str] = self.notes["names"]
        self.truths = {name: self.cache.examples(f"tags {name}", Truth) for name in self.sets}

    @cached_property
    def types(self) -> dict[str, str]:
        """The first spelling of each type of entity, by its key. `read` adds to them."""
        known = all_spelled_out(self.trained_labels) if self.trained_labels else []
        return {label_key(name): name for name, *_ in entities(known)}

    def _named(self, sentence: Sentence) -> Sentence:
        """With names in place of the tags' numbers."""
        names = sentence.names or self.flags.label_names
        self.stated, tags = self.flags.label_names or self.stated or names, []
        for tag in map(tidy_label, sentence.tags):
            tags.append(names[int(tag)] if tag.isdecimal() and int(tag) < len(names) else tag)
            if re.fullmatch(r"-?\d*|None", tags[-1]):
                raise InputError(
                    f"{sentence.where}: the tag {tag!r} has no name. If tags are numbers, list "
                    "their names from 0 on, as in --label_names O B-PER I-PER"
                )
        return sentence._replace(tags=tags, names=())

    def read(self, paths: list[Path]) -> Iterator[Sentence]:
        """With the tags in IOB2."""
        for path in paths:
            rows = Spool(map(self._named, sentences_in(path, self.flags, self.flags.label_field)))
            longest = max((len(row.tags) for row in rows), default=0)
            if longest < 2 or (len(rows) == 1 and longest > 4 * self.flags.max_length):
                fault = "no sentence of two words" if longest < 2 else "only one sentence"
                raise InputError(
                    f"{path} has {fault}. Give a row the lists `tokens` and `ner_tags`; or in "
                    "CoNLL, a word a line and a blank line after each sentence"
                )
            self.scheme = self.scheme or scheme_of(Counter(tag for row in rows for tag in row.tags))
            say(f"{path}: reading the tags as {self.scheme}")
            spelled: dict[str, str] = {}
            for row in rows:
                spelled |= {x: self._spelled(x, row.where) for x in row.tags if x not in spelled}
                if row.tags:
                    yield row._replace(
                        tags=as_iob2(entities(map(spelled.__getitem__, row.tags)), len(row.tags))
                    )
            empty = [row.where for row in rows if not row.tags]
            count(self.counts, "empty", empty, "row(s) with no words are left out")

    def _spelled(self, tag: str, where: str) -> str:
        tag = spelled_out(tag, self.scheme, where)
        return tag if tag == "O" else tag[:2] + self.types.setdefault(label_key(tag[2:]), tag[2:])

    def classes(self, row: Sentence) -> list[str]:
        return [tag[2:] for tag in row.tags if tag[0] == "B"]

    def inputs(self, row: Sentence) -> tuple[str]:
        return (" ".join(row.words),)

    def prepare(
        self,
        everything: Spool[Sentence],
        train: Spool[Sentence],
        sets: dict[str, Spool[Sentence]],
        keep: Keep,
    ) -> Notes:
        sizes = Counter(name for row in everything for name in self.classes(row))
        needed = ["O", *(f"{place}-{name}" for name in sorted(sizes) for place in "BI")]
        stated = (
            [] if self.began_earlier else [self._spelled(x, "the tags' names") for x in self.stated]
        )
        stated = [f"B{tag[1:]}" for tag in stated] if self.scheme == "one for each word" else stated
        labels = list(dict.fromkeys([*stated, *needed]))
        if set(self.trained_labels) >= set(needed) and not (stated and self.flags.label_names):
            labels = list(self.trained_labels)
        if len(labels) < 2 or (everything and not sizes):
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

    def _tagged(self, row: Sentence) -> tuple[Text, list[str]]:
        """The row's tokens, and the tags of its words that have one."""
        text = tokenized(self.tokenizer, row.words, self.head, row.where)
        places = np.append(0, text.has_token.cumsum()).tolist()
        found = ((name, places[start], places[stop]) for name, start, stop in entities(row.tags))
        return text, as_iob2(found, len(text.words))

    def _tag_ids(self, tags: Iterable[str]) -> np.ndarray:
        return np.array([self.ids[tag] for tag in tags], np.int32)

    def _truth(self, row: Sentence) -> Truth:
        text, tags = self._tagged(row)
        return Truth(self._tag_ids(tags), text.firsts, len(text.ids))

    def encode(self, row: Sentence, training: bool) -> Encoded:
        """An example for each window. A word's later tokens are tagged as inside its entity."""
        text, tags = self._tagged(row)
        values = np.full(len(text.ids), self.ids["O"], np.int32)
        if tags:
            own, inside = self._tag_ids(tags), self._tag_ids(re.sub("^B-", "I-", x) for x in tags)
            later = np.arange(len(text.ids)) > text.firsts[text.owners]
            values = np.where(later, inside[text.owners], own[text.owners])
            shared, first_word = np.unique(text.firsts, return_index=True)
            values[shared] = own[first_word]
        examples = [
            Example(self.tokenizer.frame(text.ids[window]).astype(np.int32), values[window], 1)
            for window in sliding_windows(len(text.ids), self.head, self.tokenizer)
        ]
        return examples, {}

    def trivial_outputs(self, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """Every word gets the commonest tag."""
        counts = np.full(len(self.names), 0.5)
        for example in self.train or examples:
            np.add.at(counts, example.value, 1)
        logits = np.log(counts[: len(self.head.labels)])
        return (np.tile(logits, (len(example.tokens), 1)) for example in examples)

    def judge(self, name: str, outputs: Iterable[np.ndarray]) -> Iterator[Counter[Any]]:
        """For each sentence: counts of its entities by type and of its words, and their loss."""
        logits, labels = iter(outputs), all_spelled_out(self.head.labels)
        for ids, firsts, length in self.truths[name]:
            windows = sliding_windows(length, self.head, self.tokenizer)
            log_probs = word_log_probs(logits, windows, firsts, self.head)
            tags, guessed = [self.names[i] for i in ids], best_tags(log_probs, firsts, labels)
            wanted, found = set(entities(tags)), set(entities(guessed))
            groups = {"true": wanted, "predicted": found, "correct": wanted & found}
            sums: Any = Counter((group, kind) for group in groups for kind, *_ in groups[group])
            sums.update({group: len(own) for group, own in groups.items()})
            known = ids < len(labels)
            sums.update(loss=-float(log_probs[known, ids[known]].sum()), known=int(known.sum()))
            sums.update(words=len(tags), hits=sum(map(str.__eq__, tags, guessed)))
            yield sums

    def summarise(self, results: list[Counter[Any]], first: Scores) -> Scores:
        sums = Counter[Any]()
        for own in results:
            sums.update(own)
        types = sorted({key[1] for key in sums if isinstance(key, tuple)})
        return {
            "val_loss": sums["loss"] / max(1, sums["known"]),
            "f1": 2 * sums["correct"] / max(1, sums["true"] + sums["predicted"]),
            "precision": sums["correct"] / max(1, sums["predicted"]),
            "recall": sums["correct"] / max(1, sums["true"]),
            "accuracy": sums["hits"] / max(1, sums["words"]),
            "f1_by_type": {
                x: 2 * sums["correct", x] / (sums["true", x] + sums["predicted", x]) for x in types
            },
        }

    def describe(self, scores: Scores) -> str:
        return "F1 of " + ", ".join(f"{name} {f1:.3f}" for name, f1 in scores["f1_by_type"].items())


def find_entities(
    model: Transformer, tokenizer: Tokenizer, inputs: Sequence[str | Sequence[str]]
) -> Iterator[dict[str, Any]]:
    """For each text, or list of words, its entities. Offsets count the characters of `input`."""
    head = model.task
    texts, labels = (
        [tokenized(tokenizer, given, head) for given in inputs],
        all_spelled_out(head.labels),
    )
    windows_of = [sliding_windows(len(text.ids), head, tokenizer) for text in texts]
    pieces = (text.ids[at] for text, own in zip(texts, windows_of, strict=True) for at in own)
    logits = infer(model, list(map(tokenizer.frame, pieces)))
    for text, windows in zip(texts, windows_of, strict=True):
        whole, found = text.whole, []
        log_probs = word_log_probs(logits, windows, text.firsts, head)
        for name, first, stop in entities(best_tags(log_probs, text.firsts, labels)):
            start, end = int(text.words[first, 0]), int(text.words[stop - 1, 1])
            score = float(np.exp(log_probs[first:stop].max(axis=1)).mean())
            found.append(dict(label=name, text=whole[start:end], start=start, end=end, score=score))
        yield {"input": whole, "entities": found}
