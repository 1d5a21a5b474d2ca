"""Tokenizing examples once, on all cores, into a cache that every rank and every resume reads."""

import hashlib
import itertools
import json
import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import getfile
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tokenizers
import torch
from torch.utils.data import DataLoader, Dataset

from data import Rows
from lmsprint.devices import usable_cores
from lmsprint.errors import InputError, say
from lmsprint.text.cache import cached_folder, versions
from lmsprint.text.flags import DataFlags
from lmsprint.tokenizer import Tokenizer

Item = TypeVar("Item")
Result = TypeVar("Result")
Keep = Callable[[str, Iterable[tuple[Any, ...]]], None]  # writes a set of examples under a name
AT_ONCE = 256  # examples that are read together
JOB = 256  # items that a worker process takes at a time
FEW_JOBS = 16  # fewer jobs take less time than starting worker processes does
MAX_WORKERS = 32  # one process reads and writes for all the workers


class Arrays:
    """Ragged arrays, end to end in a file. The file is read and not memory-mapped, as every page
    that a rank had touched would count as that rank's memory."""

    def __init__(self, path: Path, dtype: str, ends: np.ndarray):
        self.dtype, self.ends, self.handle = np.dtype(dtype), ends, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.handle)

    def __getitem__(self, indices: np.ndarray) -> list[np.ndarray]:
        starts, stops = ((self.ends[indices + i] * self.dtype.itemsize).tolist() for i in (0, 1))
        return [
            np.frombuffer(bytearray(os.pread(self.handle, stop - start, start)), self.dtype)
            for start, stop in zip(starts, stops, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Stored(Sequence[Item]):
    """A list of examples whose arrays stay on disk until they are asked for."""

    kind: Callable[..., Item]
    fields: list[Arrays | np.ndarray]
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, at: Any) -> Any:
        numbers = np.atleast_1d(self.numbers[at])
        values = (f[numbers] if isinstance(f, Arrays) else f[numbers].tolist() for f in self.fields)
        found = [self.kind(*example) for example in zip(*values, strict=True)]
        return found if isinstance(at, slice) else found[0]

    def __iter__(self) -> Iterator[Item]:
        blocks = (self[at : at + AT_ONCE] for at in range(0, len(self), AT_ONCE))
        return itertools.chain.from_iterable(blocks)

    def take(self, chosen: np.ndarray | slice) -> "Stored[Item]":
        """A subset, by indices or by a mask. Nothing is read."""
        return Stored(self.kind, self.fields, self.numbers[chosen])

    @property
    def lengths(self) -> np.ndarray:
        """The length of each example's first array."""
        arrays = [field for field in self.fields if isinstance(field, Arrays)]
        return np.diff(arrays[0].ends)[self.numbers] if arrays else np.zeros(0, np.int64)


def _write(stem: Path, examples: Iterable[tuple[Any, ...]]) -> list[str | None]:
    """A .npy file for each field. A field of arrays has their end offsets there, and their content
    in a .bin file. Returns each field's dtype, or None if it is a scalar."""
    examples = iter(examples)
    if (first := next(examples, None)) is None:
        return []
    dtypes = [value.dtype.str if isinstance(value, np.ndarray) else None for value in first]
    numbers = [array("d" if isinstance(value, float) else "q", [0]) for value in first]
    with ExitStack() as stack:
        files: list[Any] = [
            dtype and stack.enter_context(open(f"{stem}-{i}.bin", "wb"))
            for i, dtype in enumerate(dtypes)
        ]
        for example in itertools.chain([first], examples):
            for value, dtype, file, own in zip(example, dtypes, files, numbers, strict=True):
                if dtype:
                    file.write(value.astype(dtype, copy=False).tobytes())
                own.append(own[-1] + len(value) if dtype else value)
    for i, own in enumerate(numbers):
        np.save(f"{stem}-{i}.npy", np.asarray(own))
    return dtypes


@dataclass(frozen=True)
class Cached:
    notes: dict[str, Any]  # what `fill` returned, after a round trip through JSON
    sets: dict[str, Stored[Any]]

    def examples(self, name: str, kind: Callable[..., Item]) -> Stored[Item]:
        return Stored(kind, self.sets[name].fields, self.sets[name].numbers)


def _open(stem: Path, dtypes: Sequence[str | None]) -> Stored[Any]:
    numbers = [np.asarray(np.load(f"{stem}-{i}.npy", mmap_mode="r")) for i in range(len(dtypes))]
    fields: list[Arrays | np.ndarray] = [
        Arrays(Path(f"{stem}-{i}.bin"), dtype, own) if dtype else own[1:]
        for i, (dtype, own) in enumerate(zip(dtypes, numbers, strict=True))
    ]
    return Stored(tuple, fields, np.arange(len(numbers[0]) - 1 if numbers else 0))


def _key(files: Sequence[Path], tokenizer: Tokenizer, settings: object) -> str:
    inside = [file for path in files for file in (path, *sorted(path.glob("*")))]
    source = [Path(getfile(Rows)), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    code = hashlib.sha256(b"".join(map(Path.read_bytes, source))).hexdigest()
    vocabulary = tokenizer.inner.to_str(), tokenizer.special, getattr(tokenizer, "template", None)
    return repr([inside, versions(inside), settings, code, tokenizers.__version__, vocabulary])


def cached(
    cache_dir: str | None,
    files: Sequence[Path],
    tokenizer: Tokenizer,
    settings: object,
    fill: Callable[[Keep], dict[str, Any]],
) -> Cached:
    """`fill` runs only if these files have not yet been read with this tokenizer, this code and
    the same repr of `settings`. It calls `keep` with each set of examples, which are tuples of flat
    arrays and of numbers, and returns notes to be kept as JSON."""
    filled = False

    def write(folder: Path) -> None:
        nonlocal filled
        filled, sets = True, dict[str, Any]()

        def keep(name: str, examples: Iterable[tuple[Any, ...]]) -> None:
            assert name not in sets
            sets[name] = _write(folder / str(len(sets)), examples)

        (folder / "index.json").write_text(json.dumps({"notes": fill(keep), "sets": sets}))

    cache = DataFlags(cache_dir=cache_dir).cache
    folder = cached_folder(cache, "examples", _key(files, tokenizer, settings), write)
    index = json.loads((folder / "index.json").read_text())
    listed = enumerate(index["sets"].items())
    sets = {name: _open(folder / str(i), dtypes) for i, (name, dtypes) in listed}
    say(f"{'tokenized into' if filled else 'already tokenized in'} {folder}")
    return Cached(index["notes"], sets)


class _Work(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]):
        self.function = function

    def __getitem__(self, job: list[Any]) -> list[Any] | InputError:
        try:
            return [self.function(item) for item in job]
        except InputError as error:  # raised, it would gain a traceback
            return error


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A `map` over forked processes, as threads would mostly wait for the GIL. It keeps the order,
    and few items in memory. Items and results must pickle, and side effects are lost."""
    items = iter(items)
    jobs = iter(lambda: list(itertools.islice(items, JOB)), [])
    first = list(itertools.islice(jobs, FEW_JOBS))
    workers = min(usable_cores(), MAX_WORKERS) if len(first) == FEW_JOBS else 1
    # The first job runs before the fork, so that the workers inherit what a first call sets up.
    yield from map(function, first[0] if first else [])
    rest, work = itertools.chain(first[1:], jobs), _Work(function)
    done: Iterable[Any] = map(work.__getitem__, rest)
    if workers > 1:
        done = DataLoader(
            work,
            batch_size=None,
            sampler=rest,
            num_workers=workers,
            collate_fn=lambda results: results,
            worker_init_fn=lambda _: os.environ.update(TOKENIZERS_PARALLELISM="false"),
            multiprocessing_context="fork",
            generator=torch.Generator(),  # leaves the run's random numbers alone
        )
    for results in done:
        if isinstance(results, InputError):
            raise results
        yield from results
