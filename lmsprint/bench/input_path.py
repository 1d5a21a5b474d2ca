"""The parts of `bench.py speed` that measure data preparation and loading."""

import csv
import itertools
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import train_mlm
from data import RowReader
from lmsprint.bench.measure import Results, Skipped, interleaved, median_and_range, ratios, seconds
from lmsprint.devices import World, tune_cpu
from lmsprint.errors import InputError
from lmsprint.shards import SHARD_PATTERN, TokenStream, open_shard
from lmsprint.tasks.base import digest
from lmsprint.tasks.classify import Classify
from lmsprint.text.corpus import Corpus
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import DataFlags, ReadFlags
from lmsprint.text.labelled import TaskFlags
from lmsprint.text.paths import find_files, suffix
from lmsprint.text.raw_text import write_shards
from lmsprint.tokenizer import load_tokenizer

PREPARE_BYTES = 2**25  # the most input to read, by the files' sizes on disk
LABELLED_ROWS = 100_000, 1_000_000


def raw_files(flags: DataFlags) -> list[Path]:
    try:
        files = [path for path in find_files(flags.train_data) if suffix(path) != ".bin"]
    except InputError as error:
        raise Skipped(error) from None
    sizes = itertools.accumulate(path.stat().st_size for path in files)
    files = [path for path, size in zip(files, sizes, strict=True) if size <= PREPARE_BYTES]
    if not files:
        raise Skipped("it needs raw files of at most 32 MiB as --train_data")
    return files


def loader(flags: Any, corpus: Corpus, world: World) -> Results:
    """Shuffling, reading, masking and packing the gpu preset's steps, in one thread."""
    preset, config = train_mlm.configure(["--preset", "gpu"])
    objective = train_mlm.Objective(preset, config, corpus)
    plan, shape = itertools.cycle(objective.plan), objective.shape(32)

    def one_step() -> None:
        shape.batches(objective.rows(next(plan), 0.0))

    speeds = [preset.batch_size / seconds(one_step, world, 10) for _ in range(flags.rounds)]
    yield {"part": "loader", "tokens/s": median_and_range(speeds)}


def prepare(flags: Any, corpus: Corpus, world: World) -> Results:
    """Ours goes from files to shards on disk. `tokenizers` only encodes text that is in memory."""
    try:
        files, gpt2 = raw_files(flags), load_tokenizer("gpt2")
    except InputError as error:
        raise Skipped(error) from None
    texts = ["".join(document) for path in files for document in read_documents(path, flags)]
    counts: dict[str, Any] = {}

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            counts.update(write_shards(files, Path(folder), gpt2, flags))

    def batched() -> None:
        for start in range(0, len(texts), 256):
            for encoding in gpt2.inner.encode_batch_fast(texts[start : start + 256]):
                len(encoding.ids)

    our_times, their_times = interleaved({0: ours, 1: batched}, world, flags.rounds).values()
    yield {
        "part": "prepare.py",
        "tokens/s": median_and_range([counts["tokens"] / t for t in our_times]),
        "times batched tokenizers": ratios(their_times, our_times),
    }


def _write(files: list[Path], flags: ReadFlags, folder: Path, tokenizer: Path) -> None:
    folder.mkdir()
    write_shards(files, folder, load_tokenizer(str(tokenizer)), flags)


def _read_an_epoch(folder: Path) -> None:
    tokenizer = load_tokenizer(str(folder))
    shards = [open_shard(path) for path in sorted(folder.glob(SHARD_PATTERN))]
    reader = RowReader(TokenStream(shards, tokenizer.size), tokenizer, 1024, seed=0)
    for start in range(0, reader.rows_per_epoch, 256):
        reader.read(range(start, start + 256))


def _cost(action: Callable[[], None]) -> tuple[float, float]:
    """Seconds, and the MiB by which the process's resident memory grew at its peak."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    action()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, (peak - before) / 2**10


def _cost_alone(action: Callable[[], None], setup: Any = None) -> tuple[float, float]:
    """In a fresh process, where no freed memory can hide a growth."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, setup) as process:
        return process.submit(_cost, action).result()


def tenfold_corpus(flags: DataFlags, corpus: Corpus, world: World) -> Results:
    files = raw_files(flags)
    with tempfile.TemporaryDirectory() as name:
        corpus.tokenizer.save(folder := Path(name))
        stages = {
            "prepare.py": lambda n: partial(_write, files * n, flags, folder / str(n), folder),
            "an epoch's reading": lambda n: partial(_read_an_epoch, folder / str(n)),
        }
        for stage, action in stages.items():
            time_once, once = _cost_alone(action(1))
            time_tenfold, tenfold = _cost_alone(action(10))
            yield {
                "at ten times the corpus": stage,
                "times the time": time_tenfold / time_once,
                "MiB added": tenfold,
                "MiB added at one": once,
            }


def _start_classifying(folder: Path, table: Path) -> None:
    """All that finetune.py does with its data before the first step, and a few steps' reading."""
    flags = TaskFlags(train_data=(str(table),), cache_dir=str(folder))
    task = Classify(flags, load_tokenizer(str(folder)), None)
    digest(task.train)
    task.reader(512, seed=0).read(range(256))


def labelled_rows(flags: DataFlags, corpus: Corpus, world: World) -> Results:
    """A rank's start-up on a CSV file of 30 tokens a row from the corpus: when it fills the cache,
    and when it finds it filled, as other ranks and a resume do."""
    tokenizer, rng = corpus.tokenizer, random.Random(0)
    tokens = corpus.train.read(0, 2**17)
    tokens = tokens[tokenizer.is_ordinary[tokens]]
    halves = [tokenizer.decode(tokens[at : at + 15]) for at in range(0, len(tokens), 15)]
    for rows in LABELLED_ROWS:
        with tempfile.TemporaryDirectory() as name:
            tokenizer.save(folder := Path(name))
            with (table := folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
                made = (["".join(rng.choices(halves, k=2)), i % 10] for i in range(rows))
                csv.writer(file).writerows(itertools.chain([["text", "label"]], made))
            action = partial(_start_classifying, folder, table)
            for start in ("first", "from the cache"):
                took, added = _cost_alone(action, setup=tune_cpu)  # which changes malloc
                yield {"labelled rows": rows, "start": start, "seconds": took, "MiB added": added}
