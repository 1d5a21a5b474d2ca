"""The next-token objective on plain text: its rows, for training and for validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from data import RowReader, Rows
from lmsprint.errors import InputError
from lmsprint.shards import TokenStream
from lmsprint.tokenizer import Tokenizer


class TextReader(RowReader):
    """Reads `row_length` + 1 tokens a row: the inputs, and the targets shifted by one."""

    def __init__(self, stream: TokenStream, tokenizer: Tokenizer, row_length: int, seed: int):
        super().__init__(stream, tokenizer, row_length, seed)
        self.text_length, self.rows_per_epoch = row_length, max(1, (len(stream) - 1) // row_length)

    def read(self, rows: range) -> np.ndarray:
        return self.stream.read_rows(self.starts(rows), self.row_length + 1)

    def document_lengths(self) -> list[int]:
        """64 quantiles of the length of a token's document, in the first rows."""
        is_start = (
            self.read(range(max(16, 2**18 // self.row_length)))[:, :-1] == self.tokenizer.bos_id
        )
        is_start[:, 0] = True
        lengths = np.diff(np.flatnonzero(is_start), append=is_start.size)
        return np.sort(lengths.repeat(lengths))[
            is_start.size // 128 :: is_start.size // 64
        ].tolist()


class OrderedReader(TextReader):
    def starts(self, rows: range) -> np.ndarray:
        return np.arange(rows.start, rows.stop) % self.rows_per_epoch * self.row_length


def documents_apart(text: np.ndarray, tokenizer: Tokenizer) -> Rows:
    """A document starts at its BOS, and its last target is its EOS (or else the next BOS)."""
    tokens, labels = text[:, :-1], text[:, 1:]
    weights = (labels != tokenizer.bos_id) | (tokenizer.eos_id is None)
    return Rows(tokens, tokens == tokenizer.bos_id, labels, weights.astype(np.float32))


@dataclass(frozen=True)
class BorderFlags:
    """As in Megatron-LLM, a row counts as one document unless these flags say otherwise."""

    reset_attention_mask: bool = False  # gpt: no attention past an end-of-document token
    reset_position_ids: bool = False  # gpt: positions restart after an end-of-document token
    eod_mask_loss: bool = False  # gpt: no loss on the token after an end-of-document token

    def rows(self, text: np.ndarray, end: int) -> Rows:
        tokens, columns = text[:, :-1], np.arange(text.shape[1] - 1)
        is_start = np.roll(tokens == end, 1, axis=1)
        restarts = np.maximum.accumulate(columns * (is_start & self.reset_position_ids), axis=1)
        weights = ~((tokens == end) & self.eod_mask_loss)
        is_start &= self.reset_attention_mask
        return Rows(tokens, is_start, text[:, 1:], weights.astype(np.float32), columns - restarts)


def first_rows(
    stream: TokenStream, most: int, row_length: int, objective: Callable[[np.ndarray], Rows]
) -> Rows:
    """The start of a stream, in order, for validation. The last row's padding has no weight."""
    text = stream.read(0, most + 1)
    count = max(1, -(-(len(text) - 1) // row_length))
    places = row_length * np.arange(count)[:, None] + np.arange(row_length + 1)
    rows = objective(np.append(text, 0)[places.clip(max=len(text))])
    return rows._replace(weights=rows.weights * (places[:, 1:] < len(text)))


def validation_rows(stream: TokenStream, tokenizer: Tokenizer, most: int, row_length: int) -> Rows:
    rows = first_rows(stream, most, row_length, lambda text: documents_apart(text, tokenizer))
    if not rows.weights.any():
        raise InputError(f"{stream.shards[0].path} has no text to validate on; give --valid_data")
    return rows


def perplexity(loss: float) -> float:
    return math.exp(min(700.0, loss))  # more would overflow
