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
    train_data: tuple[str, ...] = ()  # files or Megatron prefixes; to blend: WEIGHT PATH ...
    valid_data: tuple[str, ...] = ()  # like --train_data; by default some of that is held out
    test_data: tuple[str, ...] = ()  # like --train_data, and scored once at the end
    split: str | None = None  # training, validation and test shares; 969,30,1 for Megatron's files
    text_field: str | None = None  # the field of the text or the prompt; by default a guess
    label_field: str | None = None  # instruction: the field of the reply; by default a guess
    scalar_loss_mask: float = 0.0  # instruction: the loss weight of tokens outside the replies
    tokenizer_type: TokenizerType | None = None  # SentencePieceTokenizer adds five special tokens
    vocab_extra_ids: int = 0  # add this many tokens <extra_id_N>
    vocab_extra_ids_list: str | None = None  # add these tokens, separated by commas
    no_new_tokens: bool = False  # do not add --tokenizer_type's five tokens, or ChatML's two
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
    """`largest_id` is the largest in any data that came tokenized."""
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
        """Rows are numbered through the whole run, across epochs."""

    def tokens(self, rows: range) -> int:
        """How many tokens of these rows are not padding."""


def stacked(parts: Sequence[Rows]) -> Rows:
    columns = zip(*parts, strict=True)
    return Rows._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in columns)


class Blended:
    """Rows drawn from several sources by weight. An epoch has as many as the sources together."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]):
        self.sources = sources
        self.rows_per_epoch = sum(source.rows_per_epoch for source in sources)
        self._reading, self._counting = Blend(weights), Blend(weights)  # each has its own thread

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
    copied_from: Mapping[int, int] = {}  # a token whose embedding starts as another's: that other

    @abstractmethod
    def held_out(self, name: Literal["valid", "test"], most_tokens: int) -> tuple[Rows, int] | None:
        """The rows to score, and how many examples they hold."""

    @abstractmethod
    def example(self) -> tuple[np.ndarray, np.ndarray]:
        """One example's token ids, and which of them have a full loss weight."""

    @property
    def delimiters(self) -> list[int]:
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
