"""Sources and targets for an encoder-decoder: examples, ROUGE-L and exact match."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from data import to_device
from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Files, Scores, Task, count_leaks, with_validation
from lmsprint.tasks.cache import Keep
from lmsprint.tasks.cores import on_all_cores
from lmsprint.tasks.denoisers import Control
from lmsprint.tasks.examples import Example, ExampleReader
from lmsprint.tasks.flops import flops_per_pair
from lmsprint.tasks.generation import Sampling, as_text, generate
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.words import rouge_words
from lmsprint.text.labelled import FIELD_FLAGS, TaskFlags, count
from lmsprint.text.spool import Spool
from lmsprint.text.tables import Table, open_table
from lmsprint.tokenizer import Tokenizer
from model import Transformer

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
    "instruction",
]
PROMPT_FIELDS = "instruction", "prompt", "question"  # with one of the next, a source is both
CONTEXT_FIELDS = "context", "input"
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
        return float(flops_per_pair(model, float(source), whole - source, options) / whole)


def rouge_l(said: str, truth: str) -> float:
    """The F-measure of their longest common subsequence of words, in lower case and unstemmed."""
    ours, theirs = rouge_words(said), rouge_words(truth)
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        above, longest = longest, [0]
        for i, other in enumerate(theirs):
            longest.append(above[i] + 1 if word == other else max(above[i + 1], longest[i]))
    return 2 * longest[-1] / (len(ours) + len(theirs)) if ours and theirs else 0.0


def joined_source(texts: Iterable[str]) -> str:
    """An instruction and its input, as `--task instruction` joins them."""
    return "\n\n".join(text for text in texts if text.strip())


def framed_source(text: str, control: Control, max_length: int) -> tuple[np.ndarray, bool]:
    """With whether it was cut."""
    ids = control.tokenizer.encode(text)
    room = max_length - control.tokenizer.num_special_tokens(1) - bool(control.prefixes)
    return control.source(ids[:room], "S"), len(ids) > room


class Seq2Seq(Task):
    metrics: ClassVar[tuple[str, ...]] = ("rouge_l", "exact")

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.flags, self.control, self.counts = flags, Control(tokenizer), {}
        self.fields: list[str] = []  # of the source, and last of the target
        notes = self._load(flags, tokenizer, self._fill).notes
        self.fields = notes["fields"]
        self.rows = {name: [Row(*row) for row in rows] for name, rows in notes["rows"].items()}
        self.head = TaskHead(
            "seq2seq",
            flags.max_length,
            fields=tuple(self.fields[:-1]),
            max_answer_length=flags.max_answer_length,
        )

    def _fill(self, train_files: list[Path], valid_files: Files, keep: Keep) -> dict[str, Any]:
        unused: set[str] = set()
        train = Spool(self._read(train_files, unused))
        sets = {name: Spool(self._read(files, unused)) for name, files in valid_files.items()}
        train, sets = with_validation(train, sets, lambda row: row.source.encode())
        keep("train", self._examples(train, "training"))
        count_leaks(self.counts, train, sets, lambda row: row.source)
        for name, rows in sets.items():
            keep(f"valid {name}", self._examples(rows, name))
        listed = {name: list(rows) for name, rows in sets.items()}
        return {"counts": self.counts, "fields": self.fields, "rows": listed}

    def _columns(self, table: Table) -> list[str]:
        """Those of the source, and then the target's."""
        flags = self.flags
        target = table.choose(flags.label_field, "--label_field")
        first = table.choose(flags.text_field, "--text_field")
        second = table.choose(flags.pair_field, "--pair_field")

        def free(names: Sequence[str]) -> str | None:
            found = (table.find(name) for name in names)
            return next((c for c in found if c and c not in (target, first, second)), None)

        if not first and (first := free(PROMPT_FIELDS) if second or free(CONTEXT_FIELDS) else None):
            second = second or free(CONTEXT_FIELDS)
        if not (first := first or free(SOURCE_FIELDS)):
            raise table.lacks("obvious source", "--text_field (and --label_field for the target)")
        if not (target := target or free(TARGET_FIELDS)) or target == first:
            raise table.lacks("obvious target", "--label_field")
        return [first, second, target] if second else [first, target]

    def _read(self, paths: Iterable[Path], unused: set[str]) -> Iterator[Row]:
        for path in paths:
            expected = [self.flags.label_field or "", *SOURCE_FIELDS, *TARGET_FIELDS]
            table, blank = open_table(path, self.flags, expected), Spool[str]()
            columns = self._columns(table)
            self.fields, sources = self.fields or columns, " and ".join(map(repr, columns[:-1]))
            say(f"{path}: {len(table.rows):,} rows, from {sources} to {columns[-1]!r}")
            table.name_unused(columns, FIELD_FLAGS, unused)
            for record in table.records(columns):
                *parts, target = (record.text(column).strip() for column in columns)
                if any(parts) and target:
                    yield Row(joined_source(parts), target, record.where)
                else:
                    blank.append(record.where)
            if len(blank) == len(table.rows):
                raise InputError(
                    f"{path} has no row with both a source and a target; check --text_field and "
                    "--label_field"
                )
            count(
                self.counts, "unlabelled", blank, "row(s) with no source or no target are left out"
            )

    def _example(self, row: Row) -> tuple[Example, bool]:
        """With whether it was cut. A cut target has no end token, so as to teach no early stop."""
        source, cut = framed_source(row.source, self.control, self.flags.max_length)
        target = np.append(self.control.tokenizer.encode(row.target), self.control.end)
        tokens = np.append(source, target[: self.flags.max_answer_length]).astype(np.int32)
        return Example(tokens, place=len(source)), cut or len(target) > self.flags.max_answer_length

    def _examples(self, rows: Sequence[Row], name: str) -> Iterator[Example]:
        cut: Spool[str] = Spool()
        for row, (example, was_cut) in zip(rows, on_all_cores(self._example, rows), strict=True):
            yield example
            if was_cut:
                cut.append(row.where)
        what = f"row(s) of {name} are cut to --max_length or --max_target_length"
        count(self.counts, "truncated", cut, what)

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
            logits = model.logits(model(batch))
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
