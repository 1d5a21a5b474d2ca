"""Regression, and several labels a text: the tasks whose target is a row of floats."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from data import BatchShape, Rows
from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Files, Scores, count_leaks
from lmsprint.tasks.cache import Keep
from lmsprint.tasks.classify import MAX_SHOWN_CLASSES, Classify, choose_labels, text_logits
from lmsprint.tasks.examples import ExampleReader
from lmsprint.tasks.heads import TaskHead
from lmsprint.text.labelled import (
    Keyed,
    LabelledReader,
    LabelSetReader,
    NumberReader,
    TaskFlags,
    count,
    label_key,
)
from lmsprint.text.spool import Spool
from lmsprint.tokenizer import Tokenizer
from model import Batch, Transformer

THRESHOLDS = np.arange(1, 100) / 100
FAR_OFF = 10  # standard deviations of the targets; a head that starts further away is replaced


@dataclass(frozen=True)
class VectorShape(BatchShape):
    vectors: Callable[[Sequence[int]], np.ndarray]

    def _batch(self, rows: Rows) -> Batch:
        batch = super()._batch(rows)
        values = self.vectors(batch.target_value.tolist())
        return batch._replace(target_value=torch.from_numpy(values).float())


class VectorTask(Classify):
    """An example's value numbers its target among the different `targets`."""

    reader_class: ClassVar[type[LabelledReader]]

    def vectors(self, values: Sequence[int]) -> np.ndarray:
        """(values, the head's outputs), as the loss takes them."""
        raise NotImplementedError

    def _labels(
        self, rows: Sequence[Keyed], stated: Sequence[str], trained: Sequence[str]
    ) -> tuple[str, ...]:
        return tuple(trained) or ("value",)

    def _fill(
        self, trained: Sequence[str], train_files: list[Path], valid_files: Files, keep: Keep
    ) -> dict[str, Any]:
        if shards := [path for path in train_files if path.suffix == ".bin"]:
            raise InputError(f"{shards[0]}: labelled shards hold classes; give the table itself")
        reader = self.reader_class(self.flags, self.tokenizer)
        everything, train, sets = self._read(reader, train_files, valid_files)
        labels = self._labels(everything, reader.class_names, trained)
        count_leaks(self.counts, train, sets, lambda row: row.key)
        spelled = {
            label_key(row.label): row.label for rows in (train, *sets.values()) for row in rows
        }
        numbers, weights = {key: i for i, key in enumerate(spelled)}, [1.0] * len(spelled)
        keep("train", self._examples(train, "training", numbers, weights))
        for name, rows in sets.items():
            keep(f"valid {name}", self._examples(rows, name, numbers, weights))
        sizes = Counter(label_key(row.label) for row in train or next(iter(sets.values())))
        notes = {"counts": self.counts, "labels": labels, "names": labels, "fields": reader.fields}
        return notes | {"targets": [(json.loads(spelled[key]), sizes[key]) for key in spelled]}

    def reader(self, row_length: int, seed: int) -> ExampleReader:
        return VectorReader(self, row_length, seed)


class VectorReader(ExampleReader):
    def __init__(self, task: VectorTask, row_length: int, seed: int):
        super().__init__(task.train, row_length, seed)
        self.vectors = task.vectors

    def shape(self, rows: int) -> BatchShape:
        return VectorShape(rows, self.row_length, (self.most_per_row,), self.vectors)


def pearson(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of theirs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[which]


class Regress(VectorTask):
    """It trains on standard scores. The export's head has the data's scale folded in."""

    kind, reader_class = "regress", NumberReader
    metrics: ClassVar[tuple[str, ...]] = ("pearson", "spearman", "mse")

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        super().__init__(flags, tokenizer, trained)
        self.numbers, sizes = np.array(self.targets, np.float64).T
        if self.train and np.count_nonzero(sizes) < 2:
            raise InputError("all training rows have the same number; check --label_field")
        self.mean = float(np.average(self.numbers, weights=sizes))
        self.spread = float(np.average((self.numbers - self.mean) ** 2, weights=sizes)) ** 0.5 or 1
        say(f"the numbers have a mean of {self.mean:.4g} and a deviation of {self.spread:.4g}")

    def vectors(self, values: Sequence[int]) -> np.ndarray:
        return (self.numbers[list(values), None] - self.mean) / self.spread

    def start(self, model: Transformer, new_head: bool) -> None:
        weight, bias = (model.get_parameter(name).data for name in ("head.weight", "head_bias"))
        if not new_head:
            weight.div_(self.spread)
            bias.sub_(self.mean).div_(self.spread)
        if self.train and max(weight.norm().item(), bias.abs().item()) > FAR_OFF:
            say("but that head predicts on another scale, so it starts again from zero")
            weight.zero_()
            bias.zero_()

    def finish(self, model: Transformer) -> None:
        model.get_parameter("head.weight").data.mul_(self.spread)
        model.get_parameter("head_bias").data.mul_(self.spread).add_(self.mean)

    def score(self, logits: Mapping[str, list[np.ndarray]]) -> dict[str, Scores]:
        scores = {}
        for name, examples in self.valid.items():
            truth = self.vectors([example.value for example in examples])[:, 0]
            said = np.concatenate(logits[name]).astype(np.float64)
            loss = float(np.mean((said - truth) ** 2))
            scores[name] = {
                "val_loss": loss,
                "pearson": pearson(said, truth),
                "spearman": pearson(ranks(said), ranks(truth)),
                "mse": loss * self.spread**2,
                "mse_of_the_mean": float(np.mean(truth**2)) * self.spread**2,
                "examples": len(examples),
            }
        return scores

    def describe(self, scores: Scores) -> str:
        return f"always saying the mean has a squared error of {scores['mse_of_the_mean']:.4g}"


def set_metrics(truth: np.ndarray, said: np.ndarray) -> Scores:
    """Of (texts, labels). Macro F1 is over the labels that occur as either."""
    right, both = (truth & said).sum(axis=0), truth.sum(axis=0) + said.sum(axis=0)
    each = 2 * right / both.clip(min=1)
    return {
        "f1": float(each.sum() / max(1, np.count_nonzero(both))),
        "micro_f1": float(2 * right.sum() / max(1, both.sum())),
        "exact": float((truth == said).all(axis=1).mean()),
        "f1_by_label": each.tolist(),
    }


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


class Multilabel(VectorTask):
    kind, reader_class = "multilabel", LabelSetReader
    metrics: ClassVar[tuple[str, ...]] = ("f1", "micro_f1", "exact")

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        super().__init__(flags, tokenizer, trained)
        # Labels that training never saw are numbered past the head's, and so are always missed.
        names = {label_key(label): label for label in self.head.labels}
        names |= {
            label_key(x): x for own, _ in self.targets for x in own if label_key(x) not in names
        }
        if strays := list(names.values())[len(self.head.labels) :]:
            say(
                f"warning: only validation has the label(s) {', '.join(strays[:MAX_SHOWN_CLASSES])}"
            )
        self.names, numbers = list(names.values()), {key: i for i, key in enumerate(names)}
        self.sets = [[numbers[label_key(x)] for x in own] for own, _ in self.targets]
        self.tunes_threshold = flags.threshold is None and bool(self.train)
        kept = trained.threshold if trained and trained.kind == self.kind else 0.5
        self.head = replace(self.head, threshold=flags.threshold or kept)

    def _labels(
        self, rows: Sequence[Keyed], stated: Sequence[str], trained: Sequence[str]
    ) -> tuple[str, ...]:
        bare = [row.where for row in rows if row.label == "[]"]
        count(self.counts, "no_labels", bare, "row(s) have none of the labels, and teach that")
        each = Spool(Keyed((), x, row.where) for row in rows for x in json.loads(row.label))
        labels, sizes = (
            choose_labels(self.flags, each, stated, trained),
            Counter(label_key(row.label) for row in each),
        )
        shown = (f"{x} ({sizes[label_key(x)]:,})" for x in labels[:MAX_SHOWN_CLASSES])
        say(f"labels: {', '.join(shown)}{', ...' * (len(labels) > MAX_SHOWN_CLASSES)}")
        return labels

    def _marks(self, values: Sequence[int]) -> np.ndarray:
        marks = np.zeros((len(values), len(self.names)), bool)
        for row, value in zip(marks, values, strict=True):
            row[self.sets[value]] = True
        return marks

    def vectors(self, values: Sequence[int]) -> np.ndarray:
        return self._marks(values)[:, : len(self.head.labels)]

    def start(self, model: Transformer, new_head: bool) -> None:
        """A new head starts at each label's odds, which a short run would spend its steps on."""
        counts, rows = np.full(len(self.names), 0.5), 1 + sum(size for _, size in self.targets)
        for own, (_, size) in zip(self.sets, self.targets, strict=True):
            counts[own] += size
        if new_head:
            odds = torch.from_numpy(counts / rows)[: len(self.head.labels)].logit()
            model.get_parameter("head_bias").data.copy_(odds)

    def score(self, logits: Mapping[str, list[np.ndarray]]) -> dict[str, Scores]:
        scores: dict[str, Scores] = {}
        threshold = self.head.threshold
        for name, examples in self.valid.items():
            truth, z = self._marks([example.value for example in examples]), np.stack(logits[name])
            odds = np.pad(sigmoid(z), ((0, 0), (0, truth.shape[1] - z.shape[1])))
            if self.tunes_threshold and not scores:  # of equals, the nearest to a half
                ranked = (
                    (set_metrics(truth, odds >= t)["f1"], -abs(t - 0.5), t) for t in THRESHOLDS
                )
                threshold = float(max(ranked)[2])
            scores[name] = {
                "val_loss": float(np.mean(np.logaddexp(0, z) - z * truth[:, : z.shape[1]])),
                **set_metrics(truth, odds >= threshold),
                "labels": self.names,
                "threshold": threshold,
                "f1_at_half": set_metrics(truth, odds >= 0.5)["f1"],
                "examples": len(examples),
            }
        return scores

    def describe(self, scores: Scores) -> str:
        chosen = ", chosen on the first set" if self.tunes_threshold else ""
        return (
            f"the threshold is {scores['threshold']:.2f}{chosen}; at 0.5, macro F1 is "
            f"{scores['f1_at_half']:.4f}"
        )


def predict_vectors(
    model: Transformer, tokenizer: Tokenizer, texts: Sequence[Sequence[str]]
) -> Iterator[dict[str, Any]]:
    """For each text or pair, its number; or its labels, with every label's probability."""
    task = model.task
    assert task is not None
    for logits, notes in text_logits(model, tokenizer, texts):
        if task.kind == "regress":
            yield {"score": float(logits[0])} | notes
        else:
            odds = dict(zip(task.labels, sigmoid(logits).tolist(), strict=True))
            yield {"labels": [x for x in odds if odds[x] >= task.threshold], "scores": odds} | notes
