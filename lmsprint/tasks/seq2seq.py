"""Sources and targets for an encoder-decoder: examples, ROUGE-L and exact match."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from data import to_device
from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Scores, Task, find_data, hold_out
from lmsprint.tasks.denoisers import Control
from lmsprint.tasks.examples import Example, ExampleReader
from lmsprint.tasks.generation import Sampling, as_text, generate
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.text.labelled import TaskFlags, count
from lmsprint.text.tables import read_table
from lmsprint.tokenizer import Tokenizer
from model import TaskHead, Transformer

SOURCE_FIELDS = [
    "source",
    "src",
    "input",
    "prompt",
    "article",
    "document",
    "dialogue",
    "text",
    "question",
]
TARGET_FIELDS = [
    "target",
    "tgt",
    "output",
    "completion",
    "summary",
    "highlights",
    "response",
    "answer",
]
SCORED_AT_ONCE = 16


class Row(NamedTuple):
    source: str
    target: str
    where: str


def as_pairs(rows: Sequence[Sequence[Example]]) -> Pairs:
    """An example's tokens are its source and then, from its `place`, its target."""
    examples, none = [example for row in rows for example in row], np.zeros(0, np.int64)
    return Pairs(
        np.concatenate([none, *(e.tokens[: e.place] for e in examples)]),
        np.array([e.place for e in examples], np.int64),
        np.concatenate([none, *(e.tokens[e.place :] for e in examples)]),
        np.array([len(e.tokens) - e.place for e in examples], np.int64),
        np.arange(len(rows)).repeat(list(map(len, rows))),
    )


class PairReader(ExampleReader):
    """A row holds whole examples, whose two sides together fit its length."""

    def __init__(self, examples: Sequence[Example], row_length: int, seed: int, start: int):
        super().__init__(examples, row_length, seed)
        self.start = start

    def read(self, rows: range) -> Any:
        return as_pairs([self.chosen(row) for row in rows])

    def shape(self, rows: int) -> Any:
        sample = self.read(range(max(256, 8 * rows) if self.examples else 0))
        return PairShape.fitting(sample, rows, self.row_length, self.start)

    def flops_per_token(self, model: Transformer, options: Any) -> float:
        source, whole = np.mean([e.place for e in self.examples]), self.lengths.mean()
        return float(model.flops_per_pair(float(source), whole - source, options) / whole)


def rouge_l(said: str, truth: str) -> float:
    """The F-measure of their longest common subsequence of words, in lower case and unstemmed."""
    ours, theirs = (re.findall(r"[^\W_]+", text.lower()) for text in (said, truth))
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        above, longest = longest, [0]
        for i, other in enumerate(theirs):
            longest.append(above[i] + 1 if word == other else max(above[i + 1], longest[i]))
    return 2 * longest[-1] / (len(ours) + len(theirs)) if ours and theirs else 0.0


def framed_source(text: str, control: Control, max_length: int) -> tuple[np.ndarray, bool]:
    """With whether it was cut."""
    ids = control.tokenizer.encode(text)
    room = max_length - control.tokenizer.marks(1) - bool(control.prefixes)
    return control.source(ids[:room], "S"), len(ids) > room


class Seq2Seq(Task):
    metrics: ClassVar[tuple[str, ...]] = ("rouge_l", "exact")

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.flags, self.control, self.counts = flags, Control(tokenizer), {}
        self.fields: list[str] = []
        train_files, valid_files = find_data(flags)
        train = self._read(train_files)
        self.rows = {name: self._read(files) for name, files in valid_files.items()}
        if not self.rows:
            train, self.rows["held_out"] = hold_out(train, lambda row: row.source.encode())
        self.head = TaskHead(
            "seq2seq",
            flags.max_length,
            fields=(self.fields[0],),
            max_answer_length=flags.max_answer_length,
        )
        self.train, self.valid = self._examples(train, "training"), {}
        known = {row.source for row in train}
        for name, rows in self.rows.items():
            leaked = [row.where for row in rows if row.source in known]
            count(
                self.counts, "also_in_training", leaked, f"row(s) of {name} also stand in training"
            )
            self.valid[name] = self._examples(rows, name)

    def _read(self, paths: Iterable[Path]) -> list[Row]:
        flags, rows = self.flags, []
        for path in paths:
            table = read_table(
                path, flags, [flags.label_field or "", *SOURCE_FIELDS, *TARGET_FIELDS]
            )
            columns = []
            for flag, usual in [("text_field", SOURCE_FIELDS), ("label_field", TARGET_FIELDS)]:
                given = getattr(flags, flag)
                column = table.require(given, f"--{flag}") if given else table.find(*usual)
                if column is None or column in columns:
                    raise table.lacks(f"obvious {usual[0]}", f"--{flag}")
                columns.append(column)
            self.fields = self.fields or columns
            say(f"{path}: {len(table.rows):,} rows, from {columns[0]!r} to {columns[1]!r}")
            texts = enumerate(zip(*map(table.texts, columns), strict=True))
            found = [
                Row(source.strip(), target.strip(), table.where(i)) for i, (source, target) in texts
            ]
            blank = [row.where for row in found if not (row.source and row.target)]
            if len(blank) == len(found):
                raise InputError(
                    f"{path} has no row with both a source and a target; check --label_field"
                )
            count(
                self.counts, "unlabelled", blank, "row(s) with no source or no target are left out"
            )
            rows += [row for row in found if row.source and row.target]
        return rows

    def _examples(self, rows: Sequence[Row], name: str) -> list[Example]:
        """A target that is cut has no end token, so that the model learns no early stop."""
        examples, cut = [], []
        for row in rows:
            source, was_cut = framed_source(row.source, self.control, self.head.max_length)
            target = np.append(self.control.tokenizer.encode(row.target), self.control.end)
            tokens = np.append(source, target[: self.head.max_answer_length])
            examples.append(Example(tokens.astype(np.int32), place=len(source)))
            cut += [row.where] if was_cut or len(target) > self.head.max_answer_length else []
        count(
            self.counts,
            "truncated",
            cut,
            f"row(s) of {name} are cut to --max_length or --max_target_length",
        )
        return examples

    def reader(self, row_length: int, seed: int) -> ExampleReader:
        return PairReader(self.train, row_length, seed, self.control.start)

    @torch.no_grad()
    def outputs(self, model: Transformer, examples: Sequence[Example]) -> Iterator[Any]:
        """For each, its greedy text and the sum of its targets' losses."""
        for at in range(0, len(examples), SCORED_AT_ONCE):
            some = examples[at : at + SCORED_AT_ONCE]
            pairs = as_pairs([some])
            (batch,) = PairShape(
                1, len(pairs.source), len(pairs.target), self.control.start
            ).batches(pairs)
            batch = to_device(batch, model.embedding.weight.device)
            logits = model.logits(model.encode(batch, model.geometry(batch, flex=False)))
            losses = torch.nn.functional.cross_entropy(logits, batch.target_value, reduction="none")
            written = generate(model, self.control, [e.tokens[: e.place] for e in some], Sampling())
            for ids, own in zip(
                written, losses.cpu().split(pairs.target_lengths.tolist()), strict=True
            ):
                yield as_text(ids, self.control.tokenizer).strip(), own.sum().item()

    def score(self, outputs: Mapping[str, list[Any]]) -> dict[str, Scores]:
        scores = {}
        for name, rows in self.rows.items():
            texts = [(said, row.target) for (said, _), row in zip(outputs[name], rows, strict=True)]
            targets = sum(len(example.tokens) - example.place for example in self.valid[name])
            scores[name] = {
                "val_loss": sum(loss for _, loss in outputs[name]) / targets,
                "rouge_l": float(np.mean([rouge_l(*pair) for pair in texts])),
                "exact": float(np.mean([said.split() == truth.split() for said, truth in texts])),
                "examples": len(rows),
            }
        return scores

    def describe(self, scores: Scores) -> str:
        return f"ROUGE-L is {scores['rouge_l']:.4f}, of greedy text against whole targets"


def rewrite(
    model: Transformer, control: Control, texts: Sequence[str], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    """What a tuned model writes for each source."""
    assert model.task is not None
    sources = [framed_source(text, control, model.task.max_length) for text in texts]
    written = generate(model, control, [ids for ids, _ in sources], sampling)
    for (_, cut), ids in zip(sources, written, strict=True):
        yield {
            "text": as_text(ids, control.tokenizer).strip(),
            **({"truncated": True} if cut else {}),
        }
