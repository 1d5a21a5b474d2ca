"""What a decoder's two tasks share: their flags, their added tokens, and blends of sources."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from data import Rows
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError, say
from lmsprint.flags import require_fraction, require_positive
from lmsprint.tasks.next_token import BorderFlags
from lmsprint.text.chat import CHATML_MARKS
from lmsprint.text.flags import DataFlags
from lmsprint.text.megatron import Blend, split_weights
from lmsprint.text.tables import TableFlags

TokenizerType = Literal["gpt2bpetokenizer", "sentencepiecetokenizer", "falcontokenizer"]
SENTENCEPIECE_TOKENS = "<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>"
MEGATRON_SPLIT = "969,30,1"
DIGEST_NAMES = {"train": "training data", "valid": "validation data", "test": "test data"}


@dataclass(frozen=True)
class DecoderDataFlags(BorderFlags, DataFlags, TableFlags):
    train_data: tuple[
        str, ...
    ] = ()  # files or Megatron prefixes; a blend is WEIGHT PATH WEIGHT PATH
    valid_data: tuple[str, ...] = ()  # the same; by default some of the training data is held out
    test_data: tuple[str, ...] = ()  # the same, scored once at the end
    split: str | None = None  # instead, weights of the three; 969,30,1 for Megatron's files
    text_field: str | None = None  # of the text, or of a prompt; by default a guess
    label_field: str | None = None  # instruction: the field of the reply; by default a guess
    scalar_loss_mask: float = 0.0  # instruction: the weight in training of all that is no reply
    tokenizer_type: TokenizerType | None = None  # SentencePieceTokenizer adds Megatron-LLM's five
    vocab_extra_ids: int = 0  # then add this many tokens <extra_id_N>
    vocab_extra_ids_list: str | None = None  # and then these, between commas
    no_new_tokens: bool = False  # leave out those five, and ChatML's marks unless they are listed
    merge_file: str | None = None  # the merges.txt of a --tokenizer that is a vocab.json

    def __post_init__(self) -> None:
        DataFlags.__post_init__(self)
        TableFlags.__post_init__(self)
        require_positive(self, "valid_tokens")
        require_fraction(self, "scalar_loss_mask")
        if self.split:
            split_weights(self.split)
        if self.split and (self.valid_data or self.test_data):
            raise InputError("--split and separate validation or test data conflict; give only one")

    @property
    def new_tokens(self) -> list[str]:
        """In Megatron-LLM's order, which gives them the ids that its preprocessing did."""
        own = SENTENCEPIECE_TOKENS if self.tokenizer_type == "sentencepiecetokenizer" else ()
        numbered = [f"<extra_id_{i}>" for i in range(self.vocab_extra_ids)]
        listed = [token.strip() for token in (self.vocab_extra_ids_list or "").split(",")]
        return [*own, *numbered, *filter(None, listed)]


def with_new_tokens(
    tokenizer: DecoderTokenizer, flags: DecoderDataFlags, largest_id: int = 0
) -> DecoderTokenizer:
    """`largest_id` is that of data which came tokenized."""
    added = flags.new_tokens
    if flags.no_new_tokens and added:
        # Megatron-LLM's Falcon tokenizer then adds none. Its SentencePiece skips only its five.
        falcon = flags.tokenizer_type == "falcontokenizer"
        kept = [] if falcon else replace(flags, tokenizer_type=None).new_tokens
        if largest_id >= tokenizer.changed(kept).size:
            say(
                f"warning: the data holds the id {largest_id:,}, so all tokens are added despite "
                "--no_new_tokens"
            )
        elif skipped := added[: len(added) - len(kept)]:
            say(f"--no_new_tokens: not adding {' '.join(skipped[:8])}")
            added = kept
    return tokenizer.changed(added) if added else tokenizer


class Source(Protocol):
    rows_per_epoch: int

    def rows(self, rows: range) -> Rows:
        """They are numbered through the whole run."""

    def tokens(self, rows: range) -> int:
        """How many of their tokens are text, and do not just fill a row."""


def stacked(parts: Sequence[Rows]) -> Rows:
    columns = zip(*parts, strict=True)
    return Rows._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in columns)


class Blended:
    """An epoch has as many rows as the sources together."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]):
        self.sources = sources
        self.rows_per_epoch = sum(source.rows_per_epoch for source in sources)
        self._reading, self._counting = Blend(weights), Blend(weights)  # for two threads

    def _own_rows(self, blend: Blend, rows: range) -> list[tuple[Source, range]]:
        drawn = blend.draw(rows)
        numbers = ([n for at, n in drawn if at == i] for i in range(len(self.sources)))
        return [
            (source, range(own[0], own[-1] + 1) if own else range(0))
            for source, own in zip(self.sources, numbers, strict=True)
        ]

    def rows(self, rows: range) -> Rows:
        return stacked([source.rows(own) for source, own in self._own_rows(self._reading, rows)])

    def tokens(self, rows: range) -> int:
        return sum(source.tokens(own) for source, own in self._own_rows(self._counting, rows))


class DecoderTask(ABC):
    tokenizer: DecoderTokenizer
    train: Blended
    digests: dict[str, Any]
    counts: dict[str, int]  # of examples that were left out or cut
    example_length: float  # the mean, in tokens
    heirs: Mapping[int, int] = {}  # tokens that take over another's meaning

    @abstractmethod
    def held_out(self, name: Literal["valid", "test"], most_tokens: int) -> tuple[Rows, int] | None:
        """The rows to score, and how many examples they hold."""

    @abstractmethod
    def example(self) -> tuple[np.ndarray, np.ndarray]:
        """Ids, and which of them are scored in full."""

    @property
    def marks(self) -> list[int]:
        """The tokens that `instruct_accuracy` leaves out, each with the two that follow."""
        ids = map(self.tokenizer.inner.token_to_id, CHATML_MARKS)
        return [i for i in ids if i is not None]

    def show_example(self) -> str:
        ids, scored = self.example()
        text, shown = "", ""
        for end in [*np.flatnonzero(np.diff(scored)) + 1, len(ids)]:
            whole = self.tokenizer.decode(ids[:end])  # a part alone may lose its first space
            part, text = whole[len(text) :], whole
            shown += f"⟦{part}⟧" if scored[end - 1] else part
        return shown
