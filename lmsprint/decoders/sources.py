"""A decoder's data: its flags and tokenizer, its blended sources with their three splits, and the
metrics of held-out rows. `Gpt` reads plain text, and instruction.py conversations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from data import Rows
from lmsprint.decoder_tokenizer import DecoderTokenizer, load_decoder_tokenizer
from lmsprint.errors import InputError, say
from lmsprint.flags import Fraction
from lmsprint.hf import exports, loading
from lmsprint.shards import TokenStream
from lmsprint.tasks.next_token import BorderFlags, TextReader, first_rows, perplexity
from lmsprint.text.chat import CHATML_MARKS, Chat, Scored
from lmsprint.text.corpus import default_tokenizer, hold_out_documents, token_stream
from lmsprint.text.flags import DataFlags
from lmsprint.text.megatron import (
    Blend,
    open_indexed,
    prefix_of,
    split_ranges,
    split_weights,
    weighted_sources,
)
from lmsprint.text.paths import RAW_SUFFIXES, Split, held_out_beside, without_validation
from lmsprint.text.release_0_1 import follows_old_release
from lmsprint.text.sources import find_corpus_files, find_validation
from lmsprint.text.tables import TableFlags
from model import ModelConfig

TokenizerType = Literal["gpt2bpetokenizer", "sentencepiecetokenizer", "falcontokenizer"]
SENTENCEPIECE_TOKENS = "<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>"
MEGATRON_SPLIT = "969,30,1"
DIGEST_NAMES = {"train": "training data", "valid": "validation data", "test": "test data"}
READ_AT_ONCE = 2**22  # tokens
SHOWN = 3  # examples whose replies a run shows


@dataclass(frozen=True)
class DecoderDataFlags(BorderFlags, DataFlags, TableFlags):
    train_data: tuple[str, ...] = ()  # files or Megatron prefixes; to blend: WEIGHT PATH ...
    valid_data: tuple[str, ...] = ()  # like --train_data; by default some of that is held out
    test_data: tuple[str, ...] = ()  # scored once at the end; by default a split beside the data
    split: str | None = None  # training, validation and test shares; 969,30,1 for Megatron's files
    text_field: str | None = None  # the field of the text or the prompt; by default a usual name
    label_field: str | None = None  # instruction: the field of the reply; by default a usual name
    scalar_loss_mask: Fraction[float] = 0.0  # instruction: the loss weight outside the replies
    tokenizer_type: TokenizerType | None = None  # SentencePieceTokenizer adds five special tokens
    vocab_extra_ids: int = 0  # add this many tokens <extra_id_N>
    vocab_extra_ids_list: str | None = None  # add these tokens, separated by commas
    no_new_tokens: bool = False  # do not add --tokenizer_type's five tokens, or ChatML's two
    merge_file: str | None = None  # the merges.txt of a --tokenizer that is a vocab.json

    def __post_init__(self) -> None:
        DataFlags.__post_init__(self)
        TableFlags.__post_init__(self)
        if not self.valid_tokens:
            raise InputError("--valid_tokens must be above 0; --eval_iters 0 turns validation off")
        if self.split and split_weights(self.split) and (self.valid_data or self.test_data):
            raise InputError("--split and separate validation or test data conflict; give only one")

    @property
    def new_tokens(self) -> list[str]:
        """In Megatron-LLM's order, which gives them the ids that its preprocessing did."""
        own = SENTENCEPIECE_TOKENS if self.tokenizer_type == "sentencepiecetokenizer" else ()
        numbered = [f"<extra_id_{i}>" for i in range(self.vocab_extra_ids)]
        listed = [token.strip() for token in (self.vocab_extra_ids_list or "").split(",")]
        return [*own, *numbered, *filter(None, listed)]


def initial_tokenizer(
    flags: DecoderDataFlags, base_model: str | None, config: ModelConfig, raw_text: bool
) -> DecoderTokenizer:
    """The tokenizer before the task adds any token."""
    name = flags.tokenizer
    if name and name.endswith(".model"):  # SentencePiece's own format, which is not read
        beside = Path(name).expanduser().with_name("tokenizer.json")
        if base_model or beside.is_file():
            say(f"in place of {name}, reading the tokenizer.json of {base_model or beside.parent}")
            name = None if base_model else str(beside)
    given = load_decoder_tokenizer(name, flags.merge_file) if name else None
    if base_model:
        own = loading.load_own_tokenizer(base_model, config)
        own.require_same(given or own)
        assert isinstance(own, DecoderTokenizer)
        return own
    if given is None:
        paths = [path for _, some in weighted_sources(flags.train_data) for path in some]
        if not raw_text or any(map(prefix_of, paths)):
            raise InputError("a new model needs a --tokenizer (or --vocab_file) for this data")
        files = find_corpus_files(paths, "train", flags)
        given = DecoderTokenizer.for_new_model(default_tokenizer(files, flags))
    exports.require_portable(given, config)
    return given


def with_new_tokens(
    tokenizer: DecoderTokenizer, flags: DecoderDataFlags, largest_id: int = 0
) -> DecoderTokenizer:
    """`largest_id` is the largest in any data that came tokenized."""
    added = flags.new_tokens
    if flags.no_new_tokens and added:
        # Megatron-LLM's Falcon tokenizer then adds none. Its SentencePiece skips only its five.
        falcon = flags.tokenizer_type == "falcontokenizer"
        kept = [] if falcon else replace(flags, tokenizer_type=None).new_tokens
        if largest_id >= tokenizer.changed(kept).size:
            say(f"despite --no_new_tokens, adding all tokens: the data holds the id {largest_id:,}")
        elif skipped := added[: len(added) - len(kept)]:
            say(f"--no_new_tokens: not adding {' '.join(skipped[:8])}")
            added = kept
    return tokenizer.changed(added) if added else tokenizer


def is_idx(path: Path) -> bool:
    return path.suffix == ".idx"


def stacked(parts: Sequence[Rows]) -> Rows:
    columns = zip(*parts, strict=True)
    return Rows._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in columns)


class Blended:
    """Rows drawn from several readers by weight. An epoch has as many as the readers together.
    Rows are numbered through the whole run, across epochs."""

    def __init__(self, readers: Sequence[Any], weights: Sequence[float]):
        self.readers = readers
        self.rows_per_epoch = sum(reader.rows_per_epoch for reader in readers)
        self._reading, self._counting = Blend(weights), Blend(weights)  # each has its own thread

    def _own_rows(self, blend: Blend, rows: range) -> list[tuple[Any, range]]:
        drawn = blend.draw(rows)
        numbers = ([n for at, n in drawn if at == i] for i in range(len(self.readers)))
        ranges = (range(own[0], own[-1] + 1) if own else range(0) for own in numbers)
        return list(zip(self.readers, ranges, strict=True))

    def rows(self, rows: range) -> Rows:
        return stacked([reader.rows(own) for reader, own in self._own_rows(self._reading, rows)])

    def tokens(self, rows: range) -> int:
        """How many tokens of these rows are not padding."""
        return sum(reader.tokens(own) for reader, own in self._own_rows(self._counting, rows))


class HeldOut(NamedTuple):
    rows: Rows
    examples: int  # conversations, or rows of text


class DecoderTask(ABC):
    """Has each split's sources in `sets`, as pairs of a weight and a part. A subclass says what a
    part is. Megatron's data sets stand among the files as their `.idx`."""

    suffixes: Sequence[str]
    unit: str  # what a part's length counts
    train: Blended
    example_length: float  # the mean, in tokens
    chat: Chat | None = None
    copied_from: Mapping[int, int] = {}  # a token whose embedding starts as another's: that other

    def __init__(self, flags: DecoderDataFlags, tokenizer: DecoderTokenizer, row_length: int):
        self.flags, self.tokenizer, self.row_length = flags, tokenizer, row_length
        self.counts: dict[str, int] = {}  # of examples that were left out, cut or repeated
        self.sets: dict[Split, list[tuple[float, Any]]] = {"train": [], "valid": [], "test": []}
        held: list[Path] = []
        given: dict[Split, Sequence[str]] = {"valid": flags.valid_data, "test": flags.test_data}
        for split, words in given.items():
            for weight, names in weighted_sources(words):
                held += (files := self.files(names, split))
                self.sets[split].append((weight, self.read(files)))
        for weight, names in weighted_sources(flags.train_data):
            for split, part in zip(self.sets, self._parts(names, held), strict=False):
                self.sets[split].append((weight, part))
        sizes = [len(part) for _, part in self.sets["train"]]
        if any(sizes) and not all(sizes):
            raise InputError("a source of the blend has no training data left; change --split")
        self.digests: dict[str, Any] = {
            DIGEST_NAMES[split]: [(weight, self.digest(part)) for weight, part in sources]
            for split, sources in self.sets.items()
        }
        if not self.sets["test"]:  # after the digests, as it cannot change the weights
            for weight, names in weighted_sources(flags.train_data):
                self._add_test_beside(weight, names, held)
        for split, sources in self.sets.items():
            if shares := [f"{len(part):,} {self.unit} at {weight:.1%}" for weight, part in sources]:
                say(f"{DIGEST_NAMES[split]}: {', '.join(shares).removesuffix(' at 100.0%')}")

    def _parts(self, names: Sequence[str], held: list[Path]) -> Sequence[Any]:
        """A source for training, and whatever is held out of it for validation and test."""
        flags, files = self.flags, without_validation(self.files(names, "train"), held)
        part = self.read(files)
        if flags.valid_data:
            return [part]
        if flags.split or (is_idx(files[0]) and not flags.test_data):
            return self.divide(files, part, flags.split or MEGATRON_SPLIT)
        if beside := self.beside(names, "valid"):
            return [part, self.read(beside)]
        return self.hold_out(part)

    def _add_test_beside(self, weight: float, names: Sequence[str], held: list[Path]) -> None:
        used = {path.resolve() for path in [*held, *self.files(names, "train")]}
        if files := [path for path in self.beside(names, "test") if path.resolve() not in used]:
            try:
                self.sets["test"].append((weight, self.read(files)))
            except InputError as error:  # many test splits are published without their answers
                say(f"the test split will not be scored: {error}")

    def beside(self, names: Sequence[str], split: Split) -> list[Path]:
        plain = [name for name in names if not (prefix_of(name) or prefix_of(f"{name}-text"))]
        if split == "valid" and follows_old_release(self.flags):  # it looked only inside folders
            plain = [name for name in plain if not Path(name).expanduser().is_file()]
        return [path for name in plain for path in held_out_beside(name, self.suffixes, split)]

    @abstractmethod
    def files(self, names: Sequence[str], split: Split) -> list[Path]: ...

    @abstractmethod
    def read(self, files: list[Path]) -> Any:
        """The files as one part."""

    @abstractmethod
    def divide(self, files: list[Path], part: Any, shares: str) -> Sequence[Any]:
        """The parts for training, validation and test, by --split."""

    @abstractmethod
    def hold_out(self, part: Any) -> Sequence[Any]:
        """The parts for training and validation, where no flag or file gives them."""

    @abstractmethod
    def digest(self, part: Any) -> str: ...

    @abstractmethod
    def held_out(self, split: Split, most_tokens: int, unseen: bool = False) -> HeldOut | None:
        """The start of each source, for its share of the tokens. With `unseen`, only the examples
        that are not in the training data; None if that is all of them, or none."""

    @abstractmethod
    def examples(self, split: Split) -> list[Scored]:
        """The first few, to show to the user."""

    def metrics(self, held: HeldOut, losses: np.ndarray, hits: np.ndarray) -> dict[str, float]:
        """Megatron-LLM's, from each target's loss and whether the target was the top prediction.
        The `instruct` metrics leave out each of a chat's delimiters and the two tokens after it."""
        rows, marks = held.rows, map(self.tokenizer.inner.token_to_id, CHATML_MARKS)
        delimiters = [i for i in [*marks, *self.tokenizer.stops] if i is not None]
        is_delimiter = np.isin(rows.tokens, delimiters)
        near = np.isin(rows.labels, delimiters) | is_delimiter
        near[:, 1:] |= is_delimiter[:, :-1] & ~rows.is_start[:, 1:]
        plain, loss = ~near[rows.weights > 0], float(losses.mean(dtype=np.float64))
        return {
            "val_loss": loss,
            "perplexity": perplexity(loss),
            "accuracy": float(hits.mean(dtype=np.float64)),
            "instruct_accuracy": int(hits[plain].sum()) / max(1, int(plain.sum())),
            "count_loss_mask": len(losses) / held.examples,
            "count_instruct_mask": int(plain.sum()) / held.examples,
        }

    def trivial(self, held: HeldOut) -> dict[str, float]:
        """The metrics of a unigram model of the first training targets, smoothed as Witten and
        Bell do: all tokens share as much mass as there are distinct targets."""
        rows = self.train.rows(range(min(self.train.rows_per_epoch, 2**20 // self.row_length + 1)))
        counts = np.bincount(rows.labels[rows.weights == 1], minlength=self.tokenizer.size)
        smoothed = counts + max(1, len(counts.nonzero()[0])) / len(counts)
        labels = held.rows.labels[held.rows.weights > 0]
        losses = np.log(smoothed.sum() / smoothed[labels])
        return self.metrics(held, losses, labels == counts.argmax())

    def show_example(self) -> str:
        ids, scored = next(example for split in self.sets for example in self.examples(split))
        text, shown = "", ""
        for end in [*np.flatnonzero(np.diff(scored)) + 1, len(ids)]:
            whole = self.tokenizer.decode(ids[:end])  # a part alone may lose its first space
            part, text = whole[len(text) :], whole
            shown += f"⟦{part}⟧" if scored[end - 1] else part
        return shown


class _Text(TextReader):
    def __init__(self, task: "Gpt", stream: TokenStream, seed: int):
        super().__init__(stream, task.tokenizer, task.row_length, seed)
        self.objective = task.objective

    def rows(self, rows: range) -> Rows:
        return self.objective(self.read(rows))

    def tokens(self, rows: range) -> int:
        return len(rows) * self.row_length


class Gpt(DecoderTask):
    """`--task gpt`: plain text, from Megatron's files, shards or raw files. A part is a stream."""

    suffixes, unit = RAW_SUFFIXES, "tokens"

    def __init__(
        self, flags: DecoderDataFlags, tokenizer: DecoderTokenizer, row_length: int, seed: int
    ):
        super().__init__(flags, with_new_tokens(tokenizer, flags), row_length)
        self.example_length, end = row_length, self._end_of_document()
        self.objective = partial(flags.rows, end=end)
        trained = [(weight, stream) for weight, stream in self.sets["train"] if len(stream)]
        readers = [_Text(self, stream, seed) for _, stream in trained]
        self.train = Blended(readers, [weight for weight, _ in trained])
        streams = [stream for sources in self.sets.values() for _, stream in sources]
        asked = [name for name in vars(BorderFlags()) if getattr(flags, name)]
        if asked and not any(end in stream.read(0, READ_AT_ONCE) for stream in streams):
            say(f"warning: --{asked[0]} does nothing, as the data's start has no token {end}")

    def _end_of_document(self) -> int:
        """The token that ends a document. Megatron's files may use another than the model's EOS."""
        flags, tokenizer = self.flags, self.tokenizer
        names = *flags.train_data, *flags.valid_data, *flags.test_data
        for indexed in map(open_indexed, filter(None, map(prefix_of, names))):
            last = int(indexed.shard.map()[indexed.start(1) - 1])
            return last if last in tokenizer.control_tokens() else tokenizer.generation_eos
        return tokenizer.bos_id if tokenizer.eos_id is None else tokenizer.eos_id

    def files(self, names: Sequence[str], split: Split) -> list[Path]:
        indexed = [
            Path(f"{prefix}.idx") for prefix in dict.fromkeys(map(prefix_of, names)) if prefix
        ]
        others = [name for name in names if not prefix_of(name)]
        return indexed + find_corpus_files(others, split, self.flags)

    def beside(self, names: Sequence[str], split: Split) -> list[Path]:
        if split == "valid":
            return find_validation([name for name in names if not prefix_of(name)], self.flags)
        return super().beside(names, split)

    def read(self, files: list[Path]) -> TokenStream:
        shards = [open_indexed(path.with_suffix("")).shard for path in files if is_idx(path)]
        if others := [path for path in files if not is_idx(path)]:
            shards += token_stream(others, self.tokenizer, self.flags).shards
        return TokenStream(shards, self.tokenizer.size)

    def divide(self, files: list[Path], part: TokenStream, shares: str) -> list[TokenStream]:
        if is_idx(files[0]) and files[1:]:
            raise InputError("to split several of Megatron's data sets, put a weight before each")
        if is_idx(files[0]):
            indexed = open_indexed(files[0].with_suffix(""))
            ranges = split_ranges(shares, len(indexed))
            return [indexed.stream(own, part.vocab_size) for own in ranges]
        starts = (
            at + np.flatnonzero(part.read(at, READ_AT_ONCE) == self.tokenizer.bos_id)
            for at in range(1, len(part), READ_AT_ONCE)
        )
        borders = np.concatenate([[0], *starts, [len(part)]]).tolist()
        return [
            TokenStream(part.shards, part.vocab_size, borders[own.start], borders[own.stop])
            for own in split_ranges(shares, len(borders) - 1)
        ]

    def hold_out(self, part: TokenStream) -> Sequence[TokenStream]:
        return hold_out_documents(part, self.tokenizer.bos_id, self.flags.valid_tokens)[:2]

    def digest(self, part: TokenStream) -> str:
        return part.scan()

    def held_out(self, split: Split, most_tokens: int, unseen: bool = False) -> HeldOut | None:
        parts = [
            first_rows(stream, max(1, round(weight * most_tokens)), self.row_length, self.objective)
            for weight, stream in self.sets[split]
            if len(stream) > 1 and not unseen
        ]
        rows = stacked(parts) if parts else None
        return HeldOut(rows, len(rows.tokens)) if rows and rows.weights.any() else None

    def examples(self, split: Split) -> list[Scored]:
        if (held := self.held_out(split, SHOWN * self.row_length)) is None:
            return []
        rows = zip(held.rows.tokens[:, 0], held.rows.labels, held.rows.weights > 0, strict=True)
        return [(np.append(first, ids), np.append(False, scored)) for first, ids, scored in rows]
