"""Extractive question answering: sliding windows over the context, and the best span of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmsprint.errors import InputError
from lmsprint.tasks.base import Encoded, Notes, Scores, Task
from lmsprint.tasks.cache import Keep, on_all_cores
from lmsprint.tasks.examples import Example, check_windowed, ids_to_truncate, infer
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.metrics import log_softmax, squad_scores
from lmsprint.text.labelled import TaskFlags, count
from lmsprint.text.questions import Question, locate, questions_in
from lmsprint.text.spool import Spool
from lmsprint.tokenizer import Tokenizer
from model import Transformer

FLAWS = {
    "moved_answers": "answer(s) of {name} are not at their answer_start, and are taken from "
    "the nearest place",
    "lost_answers": "answer(s) of {name} are not in their context, or fit no window",
    "long_answers": "answer(s) of {name} have more tokens than --max_answer_length, so the "
    "model can never give them whole",
    "truncated": "question(s) of {name} are cut to a quarter of --max_length",
}


class Window(NamedTuple):
    """The question, and a part of its context that starts at `tokens[first]`."""

    tokens: np.ndarray
    first: int
    offset: int  # of that part, in tokens of the context
    spans: np.ndarray  # (context tokens, 2): where each starts and ends, in characters


class Answer(NamedTuple):
    start: int  # in characters
    end: int
    score: float  # the probability of this start and this end, within their window
    margin: float  # by how much the logits prefer no answer


class Cutter:
    """Cuts a context into overlapping windows. The question may take a quarter of each."""

    def __init__(self, tokenizer: Tokenizer, head: TaskHead):
        self.tokenizer, self.head, self.question_length = tokenizer, head, head.max_length // 4
        self._context = lru_cache(64)(tokenizer.encode_with_spans)
        room = head.max_length - self.question_length - tokenizer.num_special_tokens(2)
        if head.doc_stride >= room:
            raise InputError(
                f"--doc_stride {head.doc_stride} is the overlap of windows, which may hold only "
                f"{room} tokens of context at --max_length {head.max_length}; lower it"
            )

    def asked(self, question: Question) -> np.ndarray:
        return ids_to_truncate(self.tokenizer, question.text, self.question_length)

    def _tokenized(self, question: Question) -> tuple[np.ndarray, np.ndarray, int]:
        """The ids of the question and of its context, and how many of the latter fit a window."""
        check_windowed(question.context, question.where)
        asked = self.tokenizer.truncate(self.asked(question), self.question_length)
        room = self.head.max_length - len(asked) - self.tokenizer.num_special_tokens(2)
        return asked, self._context(question.context)[0], room

    def _window(self, asked: np.ndarray, context: str, at: int, room: int) -> Window:
        ids, spans = self._context(context)
        tokens = self.tokenizer.frame(asked, ids[at : at + room]).astype(np.int32)
        return Window(tokens, 1 + len(asked) + self.tokenizer.between, at, spans[at : at + room])

    def windows(self, question: Question) -> list[Window]:
        (asked, ids, room), overlap = self._tokenized(question), self.head.doc_stride
        starts = range(0, max(1, len(ids) - overlap), room - overlap)
        return [self._window(asked, question.context, at, room) for at in starts]

    def crop(self, question: Question, span: tuple[int, int] | None, length: int) -> Window:
        """Of the windows of `length` tokens that hold the answer, the one most like the question.
        Questions with no answer follow the same rule, so that the choice gives nothing away."""
        asked, ids, room = self._tokenized(question)
        room, spans = min(length, len(ids), room), self._context(question.context)[1]
        _, kind, counts = np.unique(ids, return_inverse=True, return_counts=True)
        sums = np.append(0, np.cumsum(np.isin(ids, asked) / counts[kind]))  # rare tokens count more
        starts = np.arange(len(ids) - room + 1)
        similarity = sums[starts + room] - sums[starts]
        if span:
            inside = np.flatnonzero((spans[:, 1] > span[0]) & (spans[:, 0] < span[1]))
            similarity += len(ids) * ((starts <= inside[0]) & (starts + room > inside[-1]))
        return self._window(asked, question.context, int(similarity.argmax()), room)


def labelled(windows: Sequence[Window], span: tuple[int, int] | None) -> list[Example]:
    """An example for each window. If it lacks any of the answer, its target is its first token."""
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
    """The best span of any window. As in BERT, no answer scores its minimum over the windows.
    Takes the next of `logits` for each window."""
    best, no_answer, answer = -np.inf, np.inf, (0, 0, 0.0)
    for window, both in zip(windows, islice(logits, len(windows)), strict=True):
        no_answer = min(no_answer, float(both[0].sum()))
        visible = np.array([bool(context[a:b].strip()) for a, b in window.spans.tolist()], bool)
        if not visible.any():
            continue
        starts, ends = np.where(visible, both[window.first :][: len(visible)].T, -np.inf)
        reach = min(max_tokens, len(visible))
        ends = np.append(ends, [-np.inf] * (reach - 1))
        sums = starts[:, None] + sliding_window_view(ends, reach)  # (first token, further tokens)
        first, further = divmod(int(sums.argmax()), reach)
        if sums[first, further] > best:
            best, log_probs = float(sums[first, further]), log_softmax(both)[window.first :]
            start, end = int(window.spans[first, 0]), int(window.spans[first + further, 1])
            text = context[start:end]
            start += len(text) - len(text.lstrip())
            score = float(np.exp(log_probs[first, 0] + log_probs[first + further, 1]))
            answer = start, start + len(text.strip()), score
    return Answer(*answer, no_answer - best)


def best_threshold(margins: np.ndarray, gains: np.ndarray) -> float:
    """The margin up to which answering pays most. `gains` is each answer's F1 less that of none."""
    finite = np.isfinite(margins)
    levels, level = np.unique(margins[finite], return_inverse=True)
    if not len(levels):
        return 0.0
    answered = int(np.append(0, np.bincount(level, gains[finite]).cumsum()).argmax())
    return float(np.array([levels[0] - 2, *levels, levels[-1] + 2])[answered : answered + 2].mean())


class QuestionAnswering(Task[Question]):
    kind, metrics, flaws = "qa", ("f1", "exact"), FLAWS
    answer_field = "answers"

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        head = TaskHead(
            "qa",
            flags.max_length,
            doc_stride=flags.doc_stride,
            max_answer_length=flags.max_answer_length,
        )
        self.cutter = Cutter(tokenizer, head)
        super().__init__(flags, tokenizer, trained)
        # Only a model that trains on questions with no answer learns to give none.
        threshold = self.trained.no_answer_threshold if self.trained else None
        self.tunes_threshold = flags.no_answer_threshold is None and self.notes["unanswerable"]
        if flags.no_answer_threshold is not None or self.tunes_threshold:
            threshold = flags.no_answer_threshold or 0.0
        self.head = replace(head, no_answer_threshold=threshold)

    def read(self, paths: list[Path]) -> Iterator[Question]:
        flags = self.flags
        for path in paths:
            unlabelled, empty, kept = Spool[str](), Spool[str](), 0
            for _, question in questions_in(path, flags, flags.label_field, self.unused_columns):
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

    def inputs(self, row: Question) -> tuple[str, str]:
        return row.context, row.text

    def prepare(
        self,
        everything: Spool[Question],
        train: Spool[Question],
        sets: dict[str, Spool[Question]],
        keep: Keep,
    ) -> Notes:
        truths = {}  # for each question: its context, its answers, and how many windows it has
        for name, questions in sets.items():
            windows = Spool(on_all_cores(self.cutter.windows, questions))
            keep(f"windows {name}", (w._replace(spans=w.spans.ravel()) for x in windows for w in x))
            truths[name] = [
                (question.context, [text for text, _ in question.answers or []], len(own))
                for question, own in zip(questions, windows, strict=True)
            ]
        return {"unanswerable": not all(question.answers for question in train), "truths": truths}

    def encode(self, question: Question, training: bool) -> Encoded:
        """An answer that no window holds is not trained on. In validation it still counts."""
        answers, cutter = question.answers or [], self.cutter
        places = ((locate(question.context, *one), *one) for one in answers)
        span, text, stated = next((place for place in places if place[0]), (None, "", None))
        examples = labelled(cutter.windows(question), span)
        if training and self.flags.crop_length:
            crop = cutter.crop(question, span, self.flags.crop_length)
            whole = not span or (crop.spans[0, 0] <= span[0] and span[1] <= crop.spans[-1, 1])
            examples = labelled([crop], span) if whole else examples
        flaws = {
            "moved_answers": stated is not None and not question.context.startswith(text, stated),
            "lost_answers": bool(answers) and not any(example.place for example in examples),
            "long_answers": any(
                example.value >= self.flags.max_answer_length for example in examples
            ),
            "truncated": len(cutter.asked(question)) > cutter.question_length,
        }
        if flaws["lost_answers"]:
            examples = [] if training else [example._replace(weight=0.0) for example in examples]
        return examples, flaws

    def report_flaws(self, name: str, rows: Spool[Question], places: dict[str, Spool[str]]) -> None:
        if (lost := places["lost_answers"]) and len(lost) == sum(bool(x.answers) for x in rows):
            raise InputError(
                f"no answer of {name} is in its context and fits a window (see {lost[0]}); "
                "check --pair_field and --label_field, or raise --max_length"
            )
        super().report_flaws(name, rows, places)

    def judge(self, name: str, outputs: Iterable[np.ndarray]) -> Iterator[tuple[Any, ...]]:
        stored = self.cache.examples(f"windows {name}", Window)
        windows = (window._replace(spans=window.spans.reshape(-1, 2)) for window in stored)
        each = zip(windows, outputs, self.sets[name], strict=True)
        for context, truths, num_windows in self.notes["truths"][name]:
            own, logits, examples = zip(*islice(each, num_windows), strict=True)
            best = best_answer(context, own, logits, self.head.max_answer_length)
            scores = (squad_scores(text, truths) for text in (context[best.start : best.end], ""))
            weight = sum(example.weight for example in examples)
            yield best.margin, *scores, sum(map(span_loss, examples, logits)), weight

    def trivial_outputs(self, examples: Sequence[Example]) -> Iterator[np.ndarray]:
        """All spans are equally likely. The answer is then the context's first token, or none."""
        return (np.zeros((len(example.tokens), 2)) for example in examples)

    def summarise(self, results: list[tuple[Any, ...]], first: Scores) -> Scores:
        # `answering` and `abstaining` are (questions, 2): exact match and F1.
        margins, answering, abstaining, losses, weights = map(np.array, zip(*results, strict=True))

        def exact_and_f1(threshold: float) -> list[float]:
            answered = margins[:, None] <= threshold
            return np.where(answered, answering, abstaining).mean(axis=0).tolist()

        threshold = first.get("no_answer_threshold", self.head.no_answer_threshold)
        if self.tunes_threshold and not first:
            threshold = best_threshold(margins, answering[:, 1] - abstaining[:, 1])
        exact, f1 = exact_and_f1(np.inf if threshold is None else threshold)
        scores = {"val_loss": float(losses.sum() / max(1, weights.sum())), "f1": f1, "exact": exact}
        if threshold is not None:
            scores["no_answer_threshold"] = threshold
            scores["exact_at_zero"], scores["f1_at_zero"] = exact_and_f1(0)
            scores["never_answering"] = float(abstaining[:, 1].mean())
        return scores

    def describe(self, scores: Scores) -> str:
        if "no_answer_threshold" not in scores:
            return "every question gets an answer"
        chosen = ", chosen on the first set" if self.tunes_threshold else ""
        return (
            f"the no-answer threshold is {scores['no_answer_threshold']:.2f}{chosen}; at 0, F1 is "
            f"{scores['f1_at_zero']:.4f}; never answering scores {scores['never_answering']:.4f}"
        )


def span_loss(example: Example, logits: np.ndarray) -> float:
    ends = [example.place, example.place + example.value]
    return -example.weight * float(log_softmax(logits)[ends, [0, 1]].mean())


def answer(
    model: Transformer, tokenizer: Tokenizer, questions: Sequence[Question]
) -> Iterator[dict[str, Any]]:
    """For each question its answer, which is empty if the model finds none."""
    cutter, threshold = Cutter(tokenizer, model.task), model.task.no_answer_threshold
    windows = [cutter.windows(question) for question in questions]
    logits = infer(model, [window.tokens for own in windows for window in own])
    for question, own in zip(questions, windows, strict=True):
        best = best_answer(question.context, own, logits, model.task.max_answer_length)
        text = question.context[best.start : best.end]
        span = {"answer": text, "start": best.start, "end": best.end, "score": best.score}
        if not text or (threshold is not None and best.margin > threshold):
            span = {"answer": "", "start": None, "end": None, "score": None}
        margin = best.margin if text else None
        yield {"id": question.id, "question": question.text, **span, "no_answer_margin": margin}
