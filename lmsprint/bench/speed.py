"""Throughput and memory, beside transformers' models of the same shape and precision.

--parts chooses among:
    step, ul2, gpt           pretraining, beside ModernBERT, T5 and GPT-2
    classify, instruction    fine-tuning, on --labelled_data and --instruction_data
    scaling, corpus          growth with ten times the micro-batch, and ten times the corpus
    loader, prepare          tokens/s of the data loader and of prepare.py
    labelled                 the time and memory to start fine-tuning on a large table
"""

import csv
import itertools
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import train_mlm
import train_mup
import train_ul2
from data import RowReader
from lmsprint.bench import peers
from lmsprint.bench.measure import REPEATS, Results, interleaved, median_and_range, side_by_side
from lmsprint.bench.ours import DecoderTuning, EncoderTuning, as_words, pretraining
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.devices import World, tune_cpu
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from lmsprint.hf import exports
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES, family_of
from lmsprint.hf.loading import load_config
from lmsprint.shards import SHARD_PATTERN, TokenStream, open_shard
from lmsprint.tasks.base import digest
from lmsprint.tasks.classify import Classify
from lmsprint.text.corpus import Corpus, load_corpus
from lmsprint.text.documents import read_documents
from lmsprint.text.flags import DataFlags
from lmsprint.text.labelled import TaskFlags
from lmsprint.text.paths import find_files, suffix
from lmsprint.text.raw_text import write_shards
from lmsprint.tokenizer import load_tokenizer
from model import Transformer

EXAMPLES = {"cpu": 32, "cuda": 128}  # in a baseline's step; ours holds about as many
CONVERSATIONS = {"cpu": 8, "cuda": 32}  # in a baseline's step; ours holds about as many
CONVERSATION_LENGTH = {"cpu": 512, "cuda": 2048}  # both sides truncate to this
TUNING = {"learning_rate": 1e-5, "num_steps": 1000}
Part = Literal[
    "step", "scaling", "loader", "prepare", "corpus", "classify", "ul2", "gpt", "instruction",
    "labelled",
]  # fmt: skip


@dataclass(frozen=True)
class Speed(DataFlags):
    parts: tuple[Part, ...] = get_args(Part)  # what to measure
    lengths: tuple[int, ...] = (512, 8192)  # row lengths at which to measure pretraining
    model_dim: int = 512  # width of both models, which have heads of 64
    num_layers: int = 3  # layers in both models; an encoder repeats one global and two local
    batch_sizes: tuple[int, ...] = (32768, 8192)  # tokens a step, at each of --lengths
    labelled_data: tuple[str, ...] = ()  # labelled files for the part `classify`
    base_model: str | None = None  # the encoder for `classify`; by default a random ModernBERT
    instruction_data: tuple[str, ...] = ()  # conversations for the part `instruction`
    base_decoder: str | None = None  # the decoder for `instruction`; by default a random Llama
    rounds: Positive[int] = 3  # times that each side is timed, in alternation
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # precision of both models
    compile: bool = True  # compile our model, and the baseline if that makes it faster

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.lengths) != len(self.batch_sizes):
            raise InputError("give as many --batch_sizes as --lengths")

    def recipe(self, **more: Any) -> dict[str, Any]:
        """A `base` preset at this size, by default with the first length and the last batch."""
        shared = "num_layers", "model_dim", "precision", "compile"
        length = self.lengths[0]
        sizes = {"row_length": length, "batch_size": max(length, self.batch_sizes[-1])}
        return {"preset": "base"} | {name: getattr(self, name) for name in shared} | sizes | more

    @property
    def heads(self) -> int:
        return max(1, self.model_dim // 64)

    @property
    def modernbert_sizes(self) -> dict[str, Any]:
        sizes = dict(num_layers=self.num_layers, model_dim=self.model_dim, layer_pattern="GLL")
        return sizes | dict(
            num_attention_heads=self.heads, intermediate_dim=self.model_dim * 3 // 2
        )

    def modernbert(self, length: int, batch_size: int) -> dict[str, Any]:
        """ModernBERT's shape and its full softmax, in our flags."""
        return self.recipe(
            **self.modernbert_sizes, mlp="geglu", head_projection=True, head_bias=True,
            logit_softcap=0, window_start=None, global_window=length,
            row_length=length, batch_size=batch_size, num_steps=1000,
            mask_prob=0.3, mask_prob_end=0.3, keep_replace_prob=0, keep_replace_prob_end=0,
        )  # fmt: skip


class Skipped(Exception):
    """A part of a benchmark lacks its input. The message says which."""


# ------------------------------ Training steps


def step(flags: Speed, corpus: Corpus, world: World) -> Results:
    for sizes in zip(flags.lengths, flags.batch_sizes, strict=True):
        ours = pretraining(train_mlm, flags.modernbert(*sizes), corpus, world)
        peer = peers.of_our_size(ours, flags.compile, REPEATS[world.device.type])
        yield from side_by_side("mlm", ours, peer, flags.rounds)


def ul2(flags: Speed, corpus: Corpus, world: World) -> Results:
    """ROT5's architecture and AdamW beside T5."""
    heads = dict(num_attention_heads=flags.heads, head_size=flags.model_dim // flags.heads)
    settings = flags.recipe(**heads, intermediate_dim=4 * flags.model_dim, dropout=0)
    ours = pretraining(train_ul2, settings, corpus, world)
    return side_by_side("ul2", ours, peers.of_our_size(ours, flags.compile), flags.rounds)


def gpt(flags: Speed, corpus: Corpus, world: World) -> Results:
    """GPT-2 under muP, with AdamW and the full softmax."""
    settings = flags.recipe(size_per_head=min(64, flags.model_dim), unified_dropout=0)
    ours = pretraining(train_mup, settings, corpus, world)
    return side_by_side("gpt", ours, peers.of_our_size(ours, flags.compile), flags.rounds)


def scaling(flags: Speed, corpus: Corpus, world: World) -> Results:
    """Forward and backward only: the optimizer's fixed cost would flatter the ratio. Uncompiled,
    as each size would cost a compilation."""
    length, passes = flags.lengths[0], []
    for tokens in (2 * length, 20 * length):
        settings = flags.modernbert(length, tokens) | {"grad_accum_per_device": 1, "compile": False}
        ours = pretraining(train_mlm, settings, corpus, world)
        _, (batch,) = next(ours.steps)
        loss = partial(train_mlm.training_loss, ours.model, batch, ours.objective.options(0))
        passes.append(lambda loss=loss: loss().backward())
    small, large = interleaved(passes, world, flags.rounds)
    ratios = median_and_range(large / small)
    yield {"micro-batch": f"{2 * length} and {20 * length}", "times the time": ratios}


def classify(flags: Speed, corpus: Corpus, world: World) -> Results:
    if not flags.labelled_data:
        raise Skipped("it needs --labelled_data")
    if flags.base_model and not family_of(load_config(flags.base_model)):
        raise InputError("--base_model must be a ModernBERT, BERT or RoBERTa, as transformers has")
    count = EXAMPLES[world.device.type]
    with tempfile.TemporaryDirectory() as folder:
        if not flags.base_model:
            sizes = flags.modernbert_sizes | {"vocab_size": corpus.tokenizer.padded_size}
            model = Transformer(config_from(FAMILIES["modernbert"].fixed | sizes))
            exports.write(Path(folder), model, corpus.tokenizer, peers.UNTRAINED, {})
        settings = TUNING | {"base_model": flags.base_model or folder, "precision": flags.precision}
        words = *as_words(settings), "--train_data", *flags.labelled_data
        ours = EncoderTuning(words, World(world.device), count).start()
    return side_by_side(
        "classify", ours, peers.Padded(ours, count), flags.rounds, max(2, count // 12)
    )


def instruction(flags: Speed, corpus: Corpus, world: World) -> Results:
    if not flags.instruction_data:
        raise Skipped("it needs --instruction_data")
    count, length = CONVERSATIONS[world.device.type], CONVERSATION_LENGTH[world.device.type]
    with tempfile.TemporaryDirectory() as folder:
        if not flags.base_decoder:
            width, tokenizer = flags.model_dim, DecoderTokenizer.for_new_model(corpus.tokenizer)
            sizes = SizeFlags("llama2", flags.num_layers, width, flags.heads)
            config = architecture(replace(sizes, intermediate_dim=3 * width), None, 2048)
            model = Transformer(replace(config, vocab_size=corpus.tokenizer.size))
            exports.write(Path(folder), model, tokenizer, peers.UNTRAINED, {})
        settings = TUNING | dict(task="instruction", row_length=length, global_batch_size=count)
        settings |= {"base_model": flags.base_decoder or folder, "precision": flags.precision}
        words = *as_words(settings), "--train_data", *flags.instruction_data
        ours = DecoderTuning(words, World(world.device)).start()
    own, theirs = side_by_side("instruction", ours, peers.Padded(ours, count), flags.rounds)
    estimate = replace(ours.tuner.footprint, rows=ours.tuner.shape.rows).total
    yield from (own | {"estimated MiB": estimate / 2**20}, theirs)


# ------------------------------ Preparing and loading data

PREPARE_BYTES = 2**25  # the most input to read, by the files' sizes on disk
LABELLED_ROWS = 100_000, 1_000_000


def raw_files(flags: Speed) -> list[Path]:
    try:
        files = [path for path in find_files(flags.train_data) if suffix(path) != ".bin"]
    except InputError as error:  # such as a dataset on the Hub
        raise Skipped(error) from None
    sizes = itertools.accumulate(path.stat().st_size for path in files)
    files = [path for path, size in zip(files, sizes, strict=True) if size <= PREPARE_BYTES]
    if not files:
        raise Skipped("it needs raw files of at most 32 MiB as --train_data")
    return files


def loader(flags: Speed, corpus: Corpus, world: World) -> Results:
    """Shuffling, reading, masking and packing the gpu preset's steps, in one thread."""
    preset, config = train_mlm.configure(["--preset", "gpu"])
    objective = train_mlm.Objective(preset, config, corpus)
    plan, shape = itertools.cycle(objective.plan), objective.shape(32)

    def one_step() -> None:
        shape.batches(objective.rows(next(plan), 0.0))

    (times,) = interleaved([one_step], world, flags.rounds, repeats=10)
    yield {"part": "loader", "tokens/s": median_and_range(preset.batch_size / times)}


def prepare(flags: Speed, corpus: Corpus, world: World) -> Results:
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

    our_times, their_times = interleaved([ours, batched], world, flags.rounds)
    yield {
        "part": "prepare.py",
        "tokens/s": median_and_range(counts["tokens"] / our_times),
        "times batched tokenizers": median_and_range(their_times / our_times),
    }


def _write(files: list[Path], flags: Speed, folder: Path, tokenizer: Path) -> None:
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


def tenfold_corpus(flags: Speed, corpus: Corpus, world: World) -> Results:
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


def labelled(flags: Speed, corpus: Corpus, world: World) -> Results:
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
                took, added = _cost_alone(action, setup=tune_cpu)  # which changes how malloc grows
                yield {"labelled rows": rows, "start": start, "seconds": took, "MiB added": added}


PARTS = dict(
    step=step, scaling=scaling, loader=loader, prepare=prepare, corpus=tenfold_corpus,
    classify=classify, ul2=ul2, gpt=gpt, instruction=instruction, labelled=labelled,
)  # fmt: skip


def speed(flags: Speed, world: World) -> Results:
    corpus = load_corpus(flags, 10**8)
    say(corpus.description)
    for part in flags.parts:
        try:
            yield from PARTS[part](flags, corpus, world)
        except Skipped as reason:
            yield {"part": "prepare.py" if part == "prepare" else part, "skipped": str(reason)}
