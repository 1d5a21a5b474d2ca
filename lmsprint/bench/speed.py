"""Throughput and memory beside transformers at its best, on a small and a large input.

--parts chooses among:
    step, ul2, gpt           pretraining, beside ModernBERT, T5 and GPT-2
    classify, instruction    fine-tuning, on --labelled_data and --instruction_data
    classes, tags            predict.py, with --classifier and --tagger
    generation               predict.py, with --base_decoder
    scaling, corpus          growth with ten times the micro-batch, and ten times the corpus
    loader, prepare          tokens/s of the data loader and of prepare.py
    labelled                 the time and memory to start fine-tuning on a large table
"""

import csv
import itertools
import json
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

import numpy as np
import tokenizers

import train_mlm
import train_mup
import train_ul2
from data import RowReader
from lmsprint.bench import peers, predicting
from lmsprint.bench.measure import REPEATS, Results, interleaved, median_and_range, side_by_side
from lmsprint.bench.ours import DecoderTuning, EncoderTuning, as_words, pretraining
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.settings import SizeFlags, architecture
from lmsprint.devices import World, has_fast_bf16, tune_cpu
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from lmsprint.hf import exports
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES, family_of
from lmsprint.hf.loading import load_config, load_model
from lmsprint.hub import required_file
from lmsprint.shards import SHARD_PATTERN, TokenStream, open_shard
from lmsprint.tasks.base import digest
from lmsprint.tasks.classify import Classify
from lmsprint.tasks.heads import TaskHead, with_head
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
SMALL_BATCH = 1 / 4  # the share of those examples or conversations in a small step
LONGEST_DENSE = 2048  # tokens in a row of T5 or GPT-2, all of whose layers attend over all of it
TEXTS_A_PROMPT = 16  # generation takes this many times fewer inputs than --texts
TUNING = {"learning_rate": 1e-5, "num_steps": 1000}
Part = Literal[
    "step", "scaling", "loader", "prepare", "corpus", "classify", "ul2", "gpt", "instruction",
    "labelled", "classes", "tags", "generation",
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
    base_decoder: str | None = None  # for `instruction` and `generation`; by default a random Llama
    classifier: str | None = None  # the model for `classes`; by default a random ModernBERT
    tagger: str | None = None  # the model for `tags`; by default a random ModernBERT
    texts: Positive[int] = 512  # sentences in predict.py's large input; generation takes 1 in 16
    rounds: Positive[int] = 3  # times that each side is timed, in alternation
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of both sides
    compile: bool = True  # compile our model, and the baseline if that makes it faster

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.lengths) != len(self.batch_sizes):
            raise InputError("give as many --batch_sizes as --lengths")

    def recipe(self, **more: Any) -> dict[str, Any]:
        """A `base` preset at this size."""
        shared = "num_layers", "model_dim", "precision", "compile"
        return {"preset": "base"} | {name: getattr(self, name) for name in shared} | more

    def dense_recipes(self, **more: Any) -> list[dict[str, Any]]:
        """For each length, with the last batch size. These recipes' AdamW needs no larger one."""
        lengths = dict.fromkeys(min(length, LONGEST_DENSE) for length in self.lengths)
        sizes = (dict(row_length=x, batch_size=max(x, self.batch_sizes[-1])) for x in lengths)
        return [self.recipe(**own, **more) for own in sizes]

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


def random_encoder(flags: Speed, corpus: Corpus, folder: Path, head: TaskHead | None = None) -> str:
    sizes = flags.modernbert_sizes | {"vocab_size": corpus.tokenizer.padded_size}
    model = with_head(Transformer(config_from(FAMILIES["modernbert"].fixed | sizes)), head)
    exports.write(folder, model, corpus.tokenizer, peers.UNTRAINED, {})
    return str(folder)


def random_decoder(flags: Speed, corpus: Corpus, folder: Path) -> str:
    width, tokenizer = flags.model_dim, DecoderTokenizer.for_new_model(corpus.tokenizer)
    sizes = SizeFlags("llama2", flags.num_layers, width, flags.heads)
    config = architecture(replace(sizes, intermediate_dim=3 * width), None, 2048)
    model = Transformer(replace(config, vocab_size=corpus.tokenizer.size))
    exports.write(folder, model, tokenizer, peers.UNTRAINED, {})
    return str(folder)


# ------------------------------ Training steps


def step(flags: Speed, corpus: Corpus, world: World) -> Results:
    for sizes in zip(flags.lengths, flags.batch_sizes, strict=True):
        ours = pretraining(train_mlm, flags.modernbert(*sizes), corpus, world)
        peer = peers.of_our_size(ours, flags.compile, REPEATS[world.device.type])
        yield from side_by_side("mlm", ours, peer, flags.rounds)


def ul2(flags: Speed, corpus: Corpus, world: World) -> Results:
    """ROT5's architecture and AdamW beside T5."""
    heads = dict(num_attention_heads=flags.heads, head_size=flags.model_dim // flags.heads)
    for settings in flags.dense_recipes(**heads, intermediate_dim=4 * flags.model_dim, dropout=0):
        ours = pretraining(train_ul2, settings, corpus, world)
        yield from side_by_side("ul2", ours, peers.of_our_size(ours, flags.compile), flags.rounds)


def gpt(flags: Speed, corpus: Corpus, world: World) -> Results:
    """GPT-2 under muP, with AdamW and the full softmax."""
    for settings in flags.dense_recipes(size_per_head=min(64, flags.model_dim), unified_dropout=0):
        ours = pretraining(train_mup, settings, corpus, world)
        yield from side_by_side("gpt", ours, peers.of_our_size(ours, flags.compile), flags.rounds)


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


def classify(flags: Speed, corpus: Corpus, world: World, share: float = 1) -> Results:
    """With this `share` of the usual batch."""
    if not flags.labelled_data:
        raise Skipped("it needs --labelled_data")
    if flags.base_model and not family_of(load_config(flags.base_model)):
        raise InputError("--base_model must be a ModernBERT, BERT or RoBERTa, as transformers has")
    count = round(share * EXAMPLES[world.device.type])
    with tempfile.TemporaryDirectory() as folder:
        base = flags.base_model or random_encoder(flags, corpus, Path(folder))
        settings = TUNING | {"base_model": base, "precision": flags.precision}
        words = *as_words(settings), "--train_data", *flags.labelled_data
        ours = EncoderTuning(words, World(world.device), count).start()
    peer = peers.Padded(ours, count)
    return side_by_side("classify", ours, peer, flags.rounds, max(3, count // 12))


def instruction(flags: Speed, corpus: Corpus, world: World, share: float = 1) -> Results:
    """With this `share` of the usual batch."""
    if not flags.instruction_data:
        raise Skipped("it needs --instruction_data")
    device = world.device.type
    count, length = round(share * CONVERSATIONS[device]), CONVERSATION_LENGTH[device]
    with tempfile.TemporaryDirectory() as folder:
        base = flags.base_decoder or random_decoder(flags, corpus, Path(folder))
        settings = TUNING | dict(task="instruction", row_length=length, global_batch_size=count)
        settings |= {"base_model": base, "precision": flags.precision}
        words = *as_words(settings), "--train_data", *flags.instruction_data
        ours = DecoderTuning(words, World(world.device)).start()
    peer, repeats = peers.Padded(ours, count), max(3, REPEATS[device])
    own, theirs = side_by_side("instruction", ours, peer, flags.rounds, repeats)
    estimate = replace(ours.tuner.footprint, rows=ours.tuner.shape.rows).total
    yield from (own | {"estimated MiB": estimate / 2**20}, theirs)


def at_two_sizes(
    tuning: Callable[..., Results], flags: Speed, corpus: Corpus, world: World
) -> Results:
    for share in (SMALL_BATCH, 1):
        yield from tuning(flags, corpus, world, share)


# ------------------------------ Predicting

HEADS = {
    "classes": TaskHead("classify", 512, ("a", "b", "c"), fields=("text",)),
    "tags": TaskHead("tag", 512, ("O", "B-a", "I-a")),
}


def predictions(task: str, flags: Speed, corpus: Corpus, world: World) -> Results:
    """On one text and on many."""
    model = {"classes": flags.classifier, "tags": flags.tagger}.get(task, flags.base_decoder)
    many = flags.texts if task in HEADS else max(2, flags.texts // TEXTS_A_PROMPT)
    may_round = flags.precision != "fp32" and has_fast_bf16(world.device)
    precisions = flags.precision, ["fp32", "bf16"] if may_round else ["fp32"]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "model")).mkdir()
        if model:  # as a local folder, so that neither side waits for the Hub
            load_model(model)
            model = str(required_file(model, "config.json").parent)
        elif task in HEADS:
            model = random_encoder(flags, corpus, folder, HEADS[task])
        else:
            model = random_decoder(flags, corpus, folder)
        for count in (1, many):
            texts = Path(name, "texts.txt")
            texts.write_text("\n".join(predicting.sentences(corpus, count)), encoding="utf-8")
            yield from predicting.beside_transformers(task, model, texts, *precisions, flags.rounds)


# ------------------------------ Preparing and loading data

PREPARE_BYTES = 2**25  # the most input to read, by the files' sizes on disk
SMALL_TEXT = 2**20  # characters in prepare.py's small input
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


def _encode_in_batches(files: list[Path], flags: Speed, tokenizer: Path) -> None:
    """What a fast tokenizer of transformers does. It writes nothing."""
    theirs = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    texts = ("".join(document) for path in files for document in read_documents(path, flags))
    while batch := list(itertools.islice(texts, 256)):
        for encoding in theirs.encode_batch_fast(batch):
            len(encoding.ids)


def prepare(flags: Speed, corpus: Corpus, world: World) -> Results:
    """Both sides load the tokenizer and read the files, in a fresh process. Only ours writes."""
    files = raw_files(flags)
    with tempfile.TemporaryDirectory() as name:
        corpus.tokenizer.save(folder := Path(name))
        with (small := folder / "small.jsonl").open("w") as file:
            for document in read_documents(files[0], flags):
                print(json.dumps({"text": "".join(document)[:SMALL_TEXT]}), file=file)
                if file.tell() >= SMALL_TEXT:
                    break
        for paths, reading in [([small], Speed()), (files, flags)]:
            costs = []
            for _ in range(flags.rounds):
                shards = Path(tempfile.mkdtemp(dir=folder), "shards")
                ours = _cost_alone(partial(_write, paths, reading, shards, folder))
                theirs = _cost_alone(partial(_encode_in_batches, paths, reading, folder))
                costs.append([*ours, *theirs])
            our_times, our_memory, their_times, their_memory = np.array(costs).T
            tokens = sum(open_shard(path).length for path in shards.glob(SHARD_PATTERN))
            yield {
                "part": "prepare.py",
                "tokens": tokens,
                "tokens/s": median_and_range(tokens / our_times),
                "times batched tokenizers": median_and_range(their_times / our_times),
                "MiB added": our_memory.max(),
                "the peer's MiB": their_memory.max(),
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


PARTS: dict[str, Callable[[Speed, Corpus, World], Results]] = dict(
    step=step, scaling=scaling, loader=loader, prepare=prepare, corpus=tenfold_corpus,
    classify=partial(at_two_sizes, classify), instruction=partial(at_two_sizes, instruction),
    ul2=ul2, gpt=gpt, labelled=labelled, classes=partial(predictions, "classes"),
    tags=partial(predictions, "tags"), generation=partial(predictions, "generation"),
)  # fmt: skip


def speed(flags: Speed, world: World) -> Results:
    corpus = load_corpus(flags, 10**8)
    say(corpus.description)
    for part in flags.parts:
        try:
            yield from PARTS[part](flags, corpus, world)
        except Skipped as reason:
            yield {"part": "prepare.py" if part == "prepare" else part, "skipped": str(reason)}
