"""Fine-tuning an encoder-decoder to write a target text for each source text."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from data import to_device
from lmsprint.errors import InputError, say
from lmsprint.tasks.base import Encoded, Notes, Scores, Task
from lmsprint.tasks.cache import Keep
from lmsprint.tasks.denoisers import Control
from lmsprint.tasks.examples import Example, ExampleReader, ids_to_truncate
from lmsprint.tasks.flops import flops_per_pair
from lmsprint.tasks.generation import Sampling, as_text, generate
from lmsprint.tasks.heads import TaskHead
from lmsprint.tasks.metrics import rouge_l
from lmsprint.tasks.pairs import Pairs, PairShape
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
PROMPT_FIELDS = "instruction", "prompt", "question"  # with a context column, both are the source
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
    """A row holds whole examples, whose sources and targets together fit its length."""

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


def joined_source(texts: Iterable[str]) -> str:
    """An instruction and its input, as `--task instruction` joins them."""
    return "\n\n".join(text for text in texts if text.strip())


def framed_source(text: str, control: Control, max_length: int) -> tuple[np.ndarray, bool]:
    """The encoder's input, and whether it was truncated."""
    ids = ids_to_truncate(control.tokenizer, text, max_length)
    room = max_length - control.tokenizer.num_special_tokens(1) - bool(control.prefixes)
    return control.source(ids[:room], "S"), len(ids) > room


class Seq2Seq(Task[Row]):
    kind, metrics, answer_field = "seq2seq", ("rouge_l", "exact"), "target"
    flaws: ClassVar = {
        "truncated": "row(s) of {name} are cut to --max_length or --max_target_length"
    }

    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        self.control = Control(tokenizer)
        self.fields: list[str] = []  # the source's columns, in the first file that is read
        super().__init__(flags, tokenizer, trained)
        fields, length = tuple(self.notes["fields"]), flags.max_answer_length
        self.head = TaskHead("seq2seq", flags.max_length, fields=fields, max_answer_length=length)

    def _columns(self, table: Table) -> list[str]:
        """The source's one or two columns, and then the target's."""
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

    def read(self, paths: list[Path]) -> Iterator[Row]:
        for path in paths:
            expected = [self.flags.label_field or "", *SOURCE_FIELDS, *TARGET_FIELDS]
            table, blank = open_table(path, self.flags, expected), Spool[str]()
            columns = self._columns(table)
            self.fields = self.fields or columns[:-1]
            sources = " and ".join(map(repr, columns[:-1]))
            say(f"{path}: {len(table.rows):,} rows, from {sources} to {columns[-1]!r}")
            table.name_unused(columns, FIELD_FLAGS, self.unused_columns)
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
            what = "row(s) with no source or no target are left out"
            count(self.counts, "unlabelled", blank, what)

    def inputs(self, row: Row) -> tuple[str]:
        return (row.source,)

    def prepare(
        self, everything: Spool[Row], train: Spool[Row], sets: dict[str, Spool[Row]], keep: Keep
    ) -> Notes:
        truths = {name: [row.target for row in rows] for name, rows in sets.items()}
        return {"fields": self.fields, "truths": truths}

    def encode(self, row: Row, training: bool) -> Encoded:
        """A truncated target has no EOS, which would teach the model to stop early."""
        source, truncated = framed_source(row.source, self.control, self.flags.max_length)
        ids = ids_to_truncate(self.tokenizer, row.target, self.flags.max_answer_length)
        target = np.append(ids, self.control.end)
        truncated |= len(target) > self.flags.max_answer_length
        tokens = np.append(source, target[: self.flags.max_answer_length]).astype(np.int32)
        return [Example(tokens, place=len(source))], {"truncated": truncated}

    def reader(self, row_length: int, seed: int) -> ExampleReader:
        return PairReader(self.train, row_length, seed, self.control.start)

    @torch.no_grad()
    def outputs(self, model: Transformer, examples: Sequence[Example]) -> Iterator[Any]:
        """For each example: the greedily decoded text, and the summed loss of its true target."""
        for at in range(0, len(examples), SCORED_AT_ONCE):
            some = examples[at : at + SCORED_AT_ONCE]
            pairs = as_pairs([some])
            shape = PairShape(1, len(pairs.source), len(pairs.target), self.control.start)
            batch = to_device(shape.batches(pairs)[0], model.embedding.weight.device)
            logits = model.logits(model(batch))
            losses = torch.nn.functional.cross_entropy(logits, batch.target_value, reduction="none")
            by_example = losses.cpu().split(pairs.target_lengths.tolist())
            written = generate(model, self.control, [e.tokens[: e.place] for e in some], Sampling())
            for ids, own in zip(written, by_example, strict=True):
                yield as_text(ids, self.tokenizer).strip(), own.sum().item()

    def trivial_outputs(self, examples: Sequence[Example]) -> Iterator[tuple[str, float]]:
        """A copy of the source, and the loss of the targets' token frequencies in training."""
        counts = np.full(self.tokenizer.padded_size, 0.5)
        for tokens, _, place, _ in self.train or examples:
            np.add.at(counts, tokens[place:], 1)
        losses = -np.log(counts / counts.sum())
        for tokens, _, place, _ in examples:
            source = tokens[:place][self.tokenizer.is_ordinary[tokens[:place]]]
            yield self.tokenizer.decode(source), float(losses[tokens[place:]].sum())

    def judge(self, name: str, outputs: Iterable[tuple[str, float]]) -> Iterator[tuple[float, ...]]:
        truths = self.notes["truths"][name]
        for (text, loss), truth, example in zip(outputs, truths, self.sets[name], strict=True):
            is_exact, length = text.split() == truth.split(), len(example.tokens) - example.place
            yield rouge_l(text, truth), is_exact, loss, length

    def summarise(self, results: list[tuple[float, ...]], first: Scores) -> Scores:
        rouge, exact, loss, length = np.mean(results, axis=0).tolist()
        return {"val_loss": loss / length, "rouge_l": rouge, "exact": exact}


def rewrite(
    model: Transformer, control: Control, texts: Sequence[str], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    """What a fine-tuned model writes for each source."""
    sources = [framed_source(text, control, model.task.max_length) for text in texts]
    written = generate(model, control, [ids for ids, _ in sources], sampling)
    for (_, truncated), ids in zip(sources, written, strict=True):
        note = {"truncated": True} if truncated else {}
        yield {"text": as_text(ids, control.tokenizer).strip()} | note
