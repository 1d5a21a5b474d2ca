"""Extractive question answering: windows, answers, and SQuAD's exact match and F1."""

import itertools
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lmsprint.errors import InputError
from lmsprint.tasks.base import Scores, Task, find_data, hold_out
from lmsprint.tasks.examples import Example, infer, log_softmax
from lmsprint.text.labelled import TaskFlags, count
from lmsprint.text.questions import Question, locate, read_questions
from lmsprint.tokenizer import Tokenizer
from model import TaskHead, Transformer

PUNCTUATION = str.maketrans("", "", string.punctuation)


class Window(NamedTuple):
    """The question, and a stretch of its context that starts at `tokens[first]`."""

    tokens: np.ndarray
    first: int
    offset: int  # of the stretch, in tokens of the context
    spans: np.ndarray  # (context tokens, 2): the characters of each


class Answer(NamedTuple):
    start: int  # in characters
    end: int
    score: float  # the probability of these two ends in their window
    margin: float  # by how much the logits prefer no answer


class Cutter:
    """A question may take a quarter of a window. Every token of its context lies in one."""

    def __init__(self, tokenizer: Tokenizer, head: TaskHead):
        self.tokenizer, self.head, self.question_length = tokenizer, head, head.max_length // 4
        self._context = lru_cache(64)(tokenizer.encode_with_spans)
        room = head.max_length - self.question_length - tokenizer.marks(2)
        if head.doc_stride >= room:
            raise InputError(
                f"--doc_stride {head.doc_stride} is the overlap of windows, which may hold only "
                f"{room} tokens of context at --max_length {head.max_length}; lower it"
            )

    def windows(self, question: Question) -> list[Window]:
        asked = self.tokenizer.encode(question.text)[: self.question_length]
        ids, spans = self._context(question.context)
        room = self.head.max_length - len(asked) - self.tokenizer.marks(2)
        overlap = self.head.doc_stride
        return [
            Window(
                self.tokenizer.frame(asked, ids[at : at + room]).astype(np.int32),
                len(asked) + 2,
                at,
                spans[at : at + room],
            )
            for at in range(0, max(1, len(ids) - overlap), room - overlap)
        ]

    def crop(self, question: Question, span: tuple[int, int] | None, room: int) -> Window:
        """Of the stretches of `room` tokens that hold the answer, the one most like the question.
        Questions with no answer follow the same rule, so that the choice gives nothing away."""
        asked = self.tokenizer.encode(question.text)[: self.question_length]
        ids, spans = self._context(question.context)
        room = min(room, len(ids), self.head.max_length - len(asked) - self.tokenizer.marks(2))
        _, kind, counts = np.unique(ids, return_inverse=True, return_counts=True)
        sums = np.append(0, np.cumsum(np.isin(ids, asked) / counts[kind]))  # rare tokens count more
        starts = np.arange(len(ids) - room + 1)
        likeness = sums[starts + room] - sums[starts]
        if span:
            inside = np.flatnonzero((spans[:, 1] > span[0]) & (spans[:, 0] < span[1]))
            likeness += len(ids) * ((starts <= inside[0]) & (starts + room > inside[-1]))
        at = int(likeness.argmax())
        tokens = self.tokenizer.frame(asked, ids[at : at + room]).astype(np.int32)
        return Window(tokens, len(asked) + 2, at, spans[at : at + room])


def labelled(windows: Sequence[Window], span: tuple[int, int] | None) -> list[Example]:
    """A window that lacks any part of the answer points at its own first token."""
    start, end = span or (0, 0)
    inside = [np.flatnonzero((w.spans[:, 1] > start) & (w.spans[:, 0] < end)) for w in windows]
    length = len({w.offset + i for w, at in zip(windows, inside, strict=True) for i in at.tolist()})
    return [
        Example(w.tokens, length - 1, w.first + int(at[0]))
        if len(at) == length > 0
        else Example(w.tokens)
        for w, at in zip(windows, inside, strict=True)
    ]


def best_answer(
    context: str, windows: Sequence[Window], logits: Iterable[np.ndarray], max_tokens: int
) -> Answer:
    """The best span of any window, against the window that is least sure of no answer."""
    best, none, answer = -np.inf, np.inf, (0, 0, 0.0)
    for window, both in zip(windows, logits, strict=True):
        none = min(none, float(both[0].sum()))
        visible = np.array([bool(context[a:b].strip()) for a, b in window.spans.tolist()], bool)
        if not visible.any():
            continue
        starts, ends = np.where(visible, both[window.first :][: len(visible)].T, -np.inf)
        reach = min(max_tokens, len(visible))
        ahead = np.lib.stride_tricks.sliding_window_view(
            np.append(ends, [-np.inf] * (reach - 1)), reach
        )
        sums = starts[:, None] + ahead  # (first token, further tokens)
        first, further = divmod(int(sums.argmax()), reach)
        if sums[first, further] > best:
            best, log_odds = float(sums[first, further]), log_softmax(both)[window.first :]
            start, end = int(window.spans[first, 0]), int(window.spans[first + further, 1])
            text = context[start:end]
            start += len(text) - len(text.lstrip())
            answer = (
                start,
                start + len(text.strip()),
                float(np.exp(log_odds[first, 0] + log_odds[first + further, 1])),
            )
    return Answer(*answer, none - best)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split()


def squad_scores(said: str, truths: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1 against the closest true answer, or against none."""
    words, exact, f1 = _words(said), 0.0, 0.0
    for truth in [found for found in map(_words, truths) if found] or [[]]:
        shared = (Counter(words) & Counter(truth)).total()
        exact = max(exact, float(words == truth))
        f1 = max(f1, 2 * shared / (len(words) + len(truth)) if words or truth else 1.0)
    return exact, f1


def best_threshold(margins: np.ndarray, gains: np.ndarray) -> float:
    """Questions up to this margin are answered, which gains each its `gains` over silence."""
    finite = np.isfinite(margins)
    levels, level = np.unique(margins[finite], return_inverse=True)
    if not len(levels):
        return 0.0
    answered = int(np.append(0, np.bincount(level, gains[finite]).cumsum()).argmax())
    return float(np.array([levels[0] - 2, *levels, levels[-1] + 2])[answered : answered + 2].mean())


class QuestionAnswering(Task):
    metrics: ClassVar[tuple[str, ...]] = ("f1", "exact")

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.flags, self.counts = flags, dict[str, int]()
        head = TaskHead(
            "qa",
            flags.max_length,
            doc_stride=flags.doc_stride,
            max_answer_length=flags.max_answer_length,
        )
        self.cutter = Cutter(tokenizer, head)
        train_files, valid_files = find_data(flags)
        train = self._read(train_files)
        self.questions = {name: self._read(files) for name, files in valid_files.items()}
        if not self.questions:
            train, self.questions["held_out"] = hold_out(train, lambda q: q.context.encode())
        # Only a model that trains on questions with no answer learns to give none.
        threshold = trained.no_answer_threshold if trained and trained.kind == "qa" else None
        self.tunes_threshold = flags.no_answer_threshold is None and not all(
            q.answers for q in train
        )
        if flags.no_answer_threshold is not None or self.tunes_threshold:
            threshold = flags.no_answer_threshold or 0.0
        self.head = replace(head, no_answer_threshold=threshold)

        self.train = self._examples(
            train, "training", [self.cutter.windows(q) for q in train], drop=True
        )
        self.windows = {
            name: [self.cutter.windows(q) for q in qs] for name, qs in self.questions.items()
        }
        self.valid, known = {}, {(q.text, q.context) for q in train}
        for name, questions in self.questions.items():
            leaked = [q.where for q in questions if (q.text, q.context) in known]
            count(
                self.counts,
                "also_in_training",
                leaked,
                f"question(s) of {name} also stand in training",
            )
            self.valid[name] = self._examples(questions, name, self.windows[name], drop=False)

    def _read(self, paths: Iterable[Path]) -> list[Question]:
        questions = []
        for path in paths:
            found = read_questions(path, self.flags, self.flags.label_field)
            unlabelled = [q.where for q in found if q.answers is None]
            if len(unlabelled) == len(found):
                raise InputError(
                    f"{path} has no answers; name their column with --label_field. predict.py "
                    "takes unlabelled files"
                )
            count(
                self.counts,
                "unlabelled",
                unlabelled,
                "question(s) that list no answers are left out",
            )
            questions += [q for q in found if q.answers is not None]
        return questions

    def _examples(
        self, questions: Sequence[Question], name: str, windows: Sequence[list[Window]], drop: bool
    ) -> list[Example]:
        """An answer that no window holds is not trained on. In validation it still counts."""
        examples: list[Example] = []
        moved, lost, cut = [], [], []
        for question, own in zip(questions, windows, strict=True):
            answers = question.answers or []
            places = ((locate(question.context, *one), *one) for one in answers)
            span, text, stated = next((place for place in places if place[0]), (None, "", None))
            made = labelled(own, span)
            if drop and self.flags.crop_length:
                crop = self.cutter.crop(question, span, self.flags.crop_length)
                (cropped,) = labelled([crop], span)
                whole = not span or (crop.spans[0, 0] <= span[0] and span[1] <= crop.spans[-1, 1])
                made = [cropped] if whole else made
            if stated is not None and not question.context.startswith(text, stated):
                moved.append(question.where)
            if len(self.cutter.tokenizer.encode(question.text)) > self.cutter.question_length:
                cut.append(question.where)
            if answers and not any(example.place for example in made):
                lost.append(question.where)
                made = [] if drop else [example._replace(weight=0.0) for example in made]
            examples += made
        if lost and len(lost) == sum(bool(question.answers) for question in questions):
            raise InputError(
                f"no answer of {name} stands in its context (see {lost[0]}); check --pair_field "
                "and --label_field"
            )
        count(
            self.counts,
            "moved_answers",
            moved,
            f"answer(s) of {name} are not at their answer_start, and are taken from the nearest "
            "place",
        )
        count(
            self.counts,
            "lost_answers",
            lost,
            f"answer(s) of {name} are not in their context, or fit no window",
        )
        count(
            self.counts,
            "truncated",
            cut,
            f"question(s) of {name} are cut to a quarter of --max_length",
        )
        return examples

    def score(self, logits: Mapping[str, list[np.ndarray]]) -> dict[str, Scores]:
        scores: dict[str, Scores] = {}
        threshold = self.head.no_answer_threshold
        for name, questions in self.questions.items():
            stream, margins, speaking, silent = iter(logits[name]), [], [], []
            for question, windows in zip(questions, self.windows[name], strict=True):
                own = itertools.islice(stream, len(windows))
                answer = best_answer(question.context, windows, own, self.head.max_answer_length)
                truths = [text for text, _ in question.answers or []]
                margins.append(answer.margin)
                speaking.append(squad_scores(question.context[answer.start : answer.end], truths))
                silent.append(squad_scores("", truths))
            margin, speak, silence = np.array(margins), np.array(speaking), np.array(silent)
            if self.tunes_threshold and not scores:
                threshold = best_threshold(margin, speak[:, 1] - silence[:, 1])
            limit = np.inf if threshold is None else threshold
            exact, f1 = np.where(margin[:, None] <= limit, speak, silence).mean(axis=0).tolist()
            scores[name] = {
                "val_loss": span_loss(self.valid[name], logits[name]),
                "f1": f1,
                "exact": exact,
                "examples": len(questions),
            }
            if threshold is not None:
                at_zero = np.where(margin[:, None] <= 0, speak, silence).mean(axis=0).tolist()
                scores[name] |= {
                    "no_answer_threshold": threshold,
                    "exact_at_zero": at_zero[0],
                    "f1_at_zero": at_zero[1],
                    "never_answering": float(silence[:, 1].mean()),
                }
        return scores

    def describe(self, scores: Scores) -> str:
        if "no_answer_threshold" not in scores:
            return "every question gets an answer"
        chosen = ", chosen on the first set" if self.tunes_threshold else ""
        return (
            f"the no-answer threshold is {scores['no_answer_threshold']:.2f}{chosen}; at 0, F1 is "
            f"{scores['f1_at_zero']:.4f}; never answering scores {scores['never_answering']:.4f}"
        )


def span_loss(examples: Sequence[Example], logits: Sequence[np.ndarray]) -> float:
    total = sum(
        example.weight
        * log_softmax(both)[[example.place, example.place + example.value], [0, 1]].mean()
        for example, both in zip(examples, logits, strict=True)
    )
    return -float(total) / max(1.0, sum(example.weight for example in examples))


def answer(
    model: Transformer, tokenizer: Tokenizer, questions: Sequence[Question]
) -> Iterator[dict[str, Any]]:
    """For each question its answer, which is empty if the model finds none."""
    assert model.task is not None
    cutter, threshold = Cutter(tokenizer, model.task), model.task.no_answer_threshold
    windows = [cutter.windows(question) for question in questions]
    logits = infer(model, [window.tokens for own in windows for window in own])
    for question, own in zip(questions, windows, strict=True):
        found = best_answer(
            question.context, own, itertools.islice(logits, len(own)), model.task.max_answer_length
        )
        text = question.context[found.start : found.end]
        silent = threshold is not None and found.margin > threshold
        span = {"answer": text, "start": found.start, "end": found.end, "score": found.score}
        yield {
            "id": question.id,
            "question": question.text,
            **(
                {"answer": "", "start": None, "end": None, "score": None}
                if silent or not text
                else span
            ),
            "no_answer_margin": found.margin if text else None,
        }
