"""What the fine-tuning tasks share: their flags, their files, and what a recipe asks of them."""

import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from errors import InputError, say
from examples import Example, ExampleReader, infer
from flags import Signed, require_positive
from model import TaskHead, Transformer
from readers import without_validation
from tables import TableFlags, find_splits, find_tables
from tokenizer import Tokenizer

Item = TypeVar("Item")
Scores = dict[str, Any]  # of one validation set; `val_loss` and the metrics are floats
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 2000
SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|[_-]0\d{3,}$")


@dataclass(frozen=True)
class TaskFlags(TableFlags):
    train_data: tuple[str, ...] = ()  # labelled files, folders, globs or hf://datasets/ addresses
    valid_data: tuple[str, ...] = ()  # one or more sets, each PATH or NAME=PATH; else rows held out
    max_length: int = 512  # tokens in an example or a window, its marks included
    label_field: str | None = None  # of the label, answers or target; by default a guess
    label_names: tuple[str, ...] = ()  # classify: the classes in order; they also name 0, 1, 2...
    ignore_labels: tuple[str, ...] = ()  # classify: further spellings of "no label"
    num_labels: int | None = None  # classify: refuse data with another number of classes
    class_weights: tuple[str, ...] = ()  # classify: one a class, NAME=WEIGHT, or `balanced`
    pooling: Literal["cls", "mean"] | None = None  # classify: by default the head's own, or mean
    doc_stride: int = 128  # qa: tokens that a window shares with the one before it
    crop_length: int | None = None  # qa: train on one stretch of this many tokens of each context
    max_answer_length: int = 30  # in tokens, of an answer or of a seq2seq target
    no_answer_threshold: Signed | None = None  # qa: by default, the first validation set's best

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_answer_length", "crop_length")
        if self.max_length < 8:
            raise InputError("--max_length must be at least 8, to hold two texts and their marks")


class Task(ABC):
    head: TaskHead
    train: list[Example]
    valid: dict[str, list[Example]]
    counts: dict[str, int]  # of rows that were left out or cut
    metrics: ClassVar[tuple[str, ...]]  # the first chooses the best checkpoint by default

    @abstractmethod
    def __init__(self, flags: TaskFlags, tokenizer: Tokenizer, trained: TaskHead | None):
        """Reads the data. `trained` is the base model's head, if it has been tuned before."""

    def reader(self, row_length: int, seed: int) -> ExampleReader:
        return ExampleReader(self.train, row_length, seed)

    def outputs(self, model: Transformer, examples: Sequence[Example]) -> Iterator[Any]:
        return infer(model, [example.tokens for example in examples])

    @abstractmethod
    def score(self, outputs: Mapping[str, list[Any]], /) -> dict[str, Scores]:
        """Of each validation set, given the outputs for its examples."""

    @abstractmethod
    def describe(self, scores: Scores) -> str:
        """What the metrics alone do not show."""


def find_data(flags: TaskFlags) -> tuple[list[Path], dict[str, list[Path]]]:
    """The training files, and each validation set's. Numbered shards of one name are one set."""
    train = [path for pattern in flags.train_data for path in find_tables(pattern)]
    found: list[tuple[str | None, Path]] = []
    for pattern in flags.valid_data:
        named = None if Path(pattern).exists() else re.fullmatch(r"([\w.-]+)=(.+)", pattern)
        name, pattern = named.groups() if named else (None, pattern)
        found += [(name, path) for path in find_tables(pattern, "valid")]
    for pattern in [] if flags.valid_data else flags.train_data:
        found += [(None, path) for path in find_splits(pattern).get("valid", [])]
    groups: dict[tuple[Path, str], list[Path]] = {}
    for name, path in dict.fromkeys(found):
        stem = SHARD_NUMBER.sub("", Path(path.name.removesuffix(".gz")).stem)
        groups.setdefault((Path(), name) if name else (path.parent, stem), []).append(path)
    uses = Counter(name for _, name in groups)
    sets = {
        name if uses[name] == 1 else str(at / name): paths for (at, name), paths in groups.items()
    }

    train = list({path.resolve(): path for path in train}.values())
    valid = [path for paths in sets.values() for path in paths]
    return without_validation(train, valid) if train else [], sets


def hold_out(items: list[Item], key: Callable[[Item], bytes]) -> tuple[list[Item], list[Item]]:
    """The same for every seed and order of rows. Items with equal keys stay on one side."""
    keys = [zlib.crc32(key(item)) for item in items]
    if len(set(keys)) < 2:
        raise InputError("the training data is too small to hold some of it out; give --valid_data")
    ordered, wanted = sorted(keys), max(1, min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(items))))
    last = min(ordered[wanted - 1], sorted(set(keys))[-2])
    held = [item for item, k in zip(items, keys, strict=True) if k <= last]
    say(f"with no --valid_data, {len(held):,} of {len(items):,} rows are held out to validate on")
    return [item for item, k in zip(items, keys, strict=True) if k > last], held


def count(counts: dict[str, int], name: str, places: Sequence[str], what: str) -> None:
    """Count rows of some kind under `name`, and say where the first few are."""
    counts[name] = counts.get(name, 0) + len(places)
    if places:
        more = "; ..." if len(places) > 3 else ""
        say(f"warning: {len(places):,} {what} ({'; '.join(places[:3])}{more})")


def digest(examples: Sequence[Example], more: object = "") -> str:
    crc = zlib.crc32(repr(more).encode())
    for tokens, *target in examples:
        crc = zlib.crc32(tokens.tobytes(), zlib.crc32(repr(target).encode(), crc))
    return f"{len(examples)}:{crc:08x}"
