"""Extractive question answering: windows, answers, and SQuAD's exact match and F1."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lmsprint.errors import InputError
from lmsprint.tasks.base import Files, Scores, Task, count_leaks, with_validation
from lmsprint.tasks.cache import Keep
from lmsprint.tasks.cores import on_all_cores
from lmsprint.tasks.examples import Example, infer, log_softmax
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.words import answer_words
from lmsprint.text.labelled import TaskFlags, count
from lmsprint.text.questions import Question, locate, questions_in
from lmsprint.text.spool import Spool
from lmsprint.tokenizer import Tokenizer
from model import Transformer

FLAWS = {
    "moved_answers": "answer(s) of {} are not at their answer_start, and are taken from the "
    "nearest place",
    "lost_answers": "answer(s) of {} are not in their context, or fit no window",
    "long_answers": "answer(s) of {} have more tokens than --max_answer_length, so the "
    "model can never give them whole",
    "truncated": "question(s) of {} are cut to a quarter of --max_length",
}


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
        room = head.max_length - self.question_length - tokenizer.num_special_tokens(2)
        if head.doc_stride >= room:
            raise InputError(
                f"--doc_stride {head.doc_stride} is the overlap of windows, which may hold only "
                f"{room} tokens of context at --max_length {head.max_length}; lower it"
            )

    def windows(self, question: Question) -> list[Window]:
        asked = self.tokenizer.encode(question.text)[: self.question_length]
        ids, spans = self._context(question.context)
        room = self.head.max_length - len(asked) - self.tokenizer.num_special_tokens(2)
        overlap = self.head.doc_stride
        return [
            Window(
                self.tokenizer.frame(asked, ids[at : at + room]).astype(np.int32),
                1 + len(asked) + self.tokenizer.between,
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
        room = min(
            room, len(ids), self.head.max_length - len(asked) - self.tokenizer.num_special_tokens(2)
        )
        _, kind, counts = np.unique(ids, return_inverse=True, return_counts=True)
        sums = np.append(0, np.cumsum(np.isin(ids, asked) / counts[kind]))  # rare tokens count more
        starts = np.arange(len(ids) - room + 1)
        likeness = sums[starts + room] - sums[starts]
        if span:
            inside = np.flatnonzero((spans[:, 1] > span[0]) & (spans[:, 0] < span[1]))
            likeness += len(ids) * ((starts <= inside[0]) & (starts + room > inside[-1]))
        at = int(likeness.argmax())
        tokens = self.tokenizer.frame(asked, ids[at : at + room]).astype(np.int32)
        return Window(tokens, 1 + len(asked) + self.tokenizer.between, at, spans[at : at + room])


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


def squad_scores(said: str, truths: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1 against the closest true answer, or against none."""
    words, exact, f1 = answer_words(said), 0.0, 0.0
    for truth in [found for found in map(answer_words, truths) if found] or [[]]:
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
        self.flags, self.counts = flags, {}
        head = TaskHead(
            "qa",
            flags.max_length,
            doc_stride=flags.doc_stride,
            max_answer_length=flags.max_answer_length,
        )
        self.cutter = Cutter(tokenizer, head)
        found = self._load(flags, tokenizer, self._fill)
        # Only a model that trains on questions with no answer learns to give none.
        threshold = trained.no_answer_threshold if trained and trained.kind == "qa" else None
        self.tunes_threshold = flags.no_answer_threshold is None and found.notes["unanswerable"]
        if flags.no_answer_threshold is not None or self.tunes_threshold:
            threshold = flags.no_answer_threshold or 0.0
        self.head = replace(head, no_answer_threshold=threshold)

        self.questions: dict[str, list[Question]] = {}
        self.windows: dict[str, list[list[Window]]] = {}
        for name, questions in found.notes["questions"].items():
            self.questions[name] = [
                Question(id_, text, context, list(map(tuple, answers)), where)
                for id_, text, context, answers, where in questions
            ]
            self.windows[name] = []
            for window in found.examples(f"windows {name}", Window):
                if window.offset == 0:
                    self.windows[name].append([])
                self.windows[name][-1].append(window._replace(spans=window.spans.reshape(-1, 2)))

    def _fill(self, train_files: list[Path], valid_files: Files, keep: Keep) -> dict[str, Any]:
        unused: set[str] = set()
        train = Spool(self._read(train_files, unused))
        sets = {name: Spool(self._read(files, unused)) for name, files in valid_files.items()}
        train, sets = with_validation(train, sets, lambda question: question.context.encode())
        keep("train", self._examples(train, "training", training=True))
        count_leaks(self.counts, train, sets, lambda question: (question.text, question.context))
        for name, questions in sets.items():
            keep(f"valid {name}", self._examples(questions, name, training=False))
            windows = itertools.chain.from_iterable(on_all_cores(self.cutter.windows, questions))
            keep(f"windows {name}", (w._replace(spans=w.spans.ravel()) for w in windows))
        return {
            "counts": self.counts,
            "unanswerable": not all(question.answers for question in train),
            "questions": {name: list(questions) for name, questions in sets.items()},
        }

    def _read(self, paths: Iterable[Path], unused: set[str]) -> Iterator[Question]:
        for path in paths:
            unlabelled, empty, kept = Spool[str](), Spool[str](), 0
            for _, question in questions_in(path, self.flags, self.flags.label_field, unused):
                if question.answers is None:
                    unlabelled.append(question.where)
                elif not (question.answers or question.context.strip()):  # such as a row of totals
                    empty.append(question.where)
                else:
                    kept += 1
                    yield question
            if not kept:
                raise InputError(
                    f"{path} has no answers; name their column with --label_field. predict.py "
                    "takes unlabelled files"
                )
            what = "question(s) that list no answers are left out"
            count(self.counts, "unlabelled", unlabelled, what)
            count(self.counts, "empty", empty, "row(s) with no context are left out")

    def _labelled(self, training: bool, question: Question) -> tuple[list[Example], list[str]]:
        """Its examples and its flaws. An answer that no window holds is not trained on. In
        validation it still counts."""
        answers, cutter = question.answers or [], self.cutter
        places = ((locate(question.context, *one), *one) for one in answers)
        span, text, stated = next((place for place in places if place[0]), (None, "", None))
        made = labelled(cutter.windows(question), span)
        if training and self.flags.crop_length:
            crop = cutter.crop(question, span, self.flags.crop_length)
            whole = not span or (crop.spans[0, 0] <= span[0] and span[1] <= crop.spans[-1, 1])
            made = labelled([crop], span) if whole else made
        flaws = {
            "moved_answers": stated is not None and not question.context.startswith(text, stated),
            "lost_answers": answers and not any(example.place for example in made),
            "long_answers": any(example.value >= self.flags.max_answer_length for example in made),
            "truncated": len(cutter.tokenizer.encode(question.text)) > cutter.question_length,
        }
        if flaws["lost_answers"]:
            made = [] if training else [example._replace(weight=0.0) for example in made]
        return made, [flaw for flaw in flaws if flaws[flaw]]

    def _examples(
        self, questions: Sequence[Question], name: str, training: bool
    ) -> Iterator[Example]:
        places, answered = {flaw: Spool[str]() for flaw in FLAWS}, 0
        results = on_all_cores(partial(self._labelled, training), questions)
        for question, (made, flaws) in zip(questions, results, strict=True):
            yield from made
            answered += bool(question.answers)
            for flaw in flaws:
                places[flaw].append(question.where)
        if (lost := places["lost_answers"]) and len(lost) == answered:
            raise InputError(
                f"no answer of {name} stands in its context and fits a window (see {lost[0]}); "
                "check --pair_field and --label_field, or raise --max_length"
            )
        for flaw, what in FLAWS.items():
            count(self.counts, flaw, places[flaw], what.format(name))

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
