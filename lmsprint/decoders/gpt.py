"""`--task gpt`: plain text, from Megatron's files, shards or raw files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from data import Rows
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.decoders.base import (
    DIGEST_NAMES,
    MEGATRON_SPLIT,
    Blended,
    DecoderDataFlags,
    DecoderTask,
    stacked,
    with_new_tokens,
)
from lmsprint.errors import InputError, say
from lmsprint.shards import TokenStream
from lmsprint.tasks.next_token import BorderFlags, TextReader, first_rows
from lmsprint.text.corpus import hold_out_documents, token_stream
from lmsprint.text.megatron import open_indexed, prefix_of, split_ranges, weighted_sources
from lmsprint.text.paths import Split, without_validation
from lmsprint.text.sources import find_corpus_files, find_validation

SEARCHED_AT_ONCE = 2**22  # tokens


class Text:
    def __init__(self, reader: TextReader, flags: DecoderDataFlags, end: int):
        self.reader, self.flags, self.end = reader, flags, end
        self.rows_per_epoch = reader.rows_per_epoch

    def rows(self, rows: range) -> Rows:
        return self.flags.rows(self.reader.read(rows), self.end)

    def tokens(self, rows: range) -> int:
        return len(rows) * self.reader.row_length


def split_documents(stream: TokenStream, bos_id: int, split: str) -> list[TokenStream]:
    found = (
        at + np.flatnonzero(stream.read(at, SEARCHED_AT_ONCE) == bos_id)
        for at in range(1, len(stream), SEARCHED_AT_ONCE)
    )
    borders = np.concatenate([[0], *found, [len(stream)]]).tolist()
    return [
        TokenStream(stream.shards, stream.vocab_size, borders[part.start], borders[part.stop])
        for part in split_ranges(split, len(borders) - 1)
    ]


def end_of_document(tokenizer: DecoderTokenizer, names: Sequence[str]) -> int:
    """The token that ends a document. Megatron's files may use another than the model's EOS."""
    for prefix in filter(None, map(prefix_of, names)):
        indexed = open_indexed(prefix)
        last = int(indexed.shard.map()[indexed.start(1) - 1])
        return last if last in tokenizer.control_tokens() else tokenizer.generation_eos
    return tokenizer.bos_id if tokenizer.eos_id is None else tokenizer.eos_id


class Gpt(DecoderTask):
    def __init__(
        self, flags: DecoderDataFlags, tokenizer: DecoderTokenizer, row_length: int, seed: int
    ):
        self.flags, self.row_length, self.example_length = flags, row_length, row_length
        self.tokenizer = tokenizer = with_new_tokens(tokenizer, flags)
        self.counts = {}
        self.end = end_of_document(
            tokenizer, [*flags.train_data, *flags.valid_data, *flags.test_data]
        )

        self._held_files: list[Path] = []
        held_data: dict[Split, Sequence[str]] = {"valid": flags.valid_data, "test": flags.test_data}
        self.sets: dict[str, list[tuple[float, TokenStream]]] = {"train": []}
        for split, words in held_data.items():
            self.sets[split] = [(w, self._stream(p, split)) for w, p in weighted_sources(words)]
        for weight, paths in weighted_sources(flags.train_data):
            parts = self._parts(paths)
            sizes = " and ".join(f"{len(part):,}" for part in parts[1:])
            held = f", beside {sizes} held out" if sizes else ""
            say(
                f"training on {' '.join(paths)} ({len(parts[0]):,} tokens{held}), at a share of "
                f"{weight:.3g}"
            )
            for name, part in zip(self.sets, parts, strict=False):
                self.sets[name].append((weight, part))
        self.digests = {
            DIGEST_NAMES[name]: [(weight, stream.scan()) for weight, stream in sources]
            for name, sources in self.sets.items()
        }
        readers = [
            TextReader(stream, tokenizer, row_length, seed) for _, stream in self.sets["train"]
        ]
        self.train = Blended(
            [Text(reader, flags, self.end) for reader in readers if len(reader.stream) > 1],
            [weight for weight, stream in self.sets["train"] if len(stream) > 1],
        )
        streams = [stream for sources in self.sets.values() for _, stream in sources]
        asked = [name for name in vars(BorderFlags()) if getattr(flags, name)]
        if asked and not any(self.end in stream.read(0, SEARCHED_AT_ONCE) for stream in streams):
            say(
                f"warning: --{asked[0]} does nothing, as no token {self.end} ends a document "
                "early in the data"
            )
        if 0 < len(self.train.sources) < len(readers):
            raise InputError("a source of the blend has no training text left; change --split")

    def _stream(self, paths: Sequence[str], split: Split) -> TokenStream:
        prefixes = [prefix for path in paths if (prefix := prefix_of(path))]
        shards = [open_indexed(prefix).shard for prefix in dict.fromkeys(prefixes)]
        if files := find_corpus_files([p for p in paths if not prefix_of(p)], split, self.flags):
            if split == "train":
                files = without_validation(files, self._held_files)
            else:
                self._held_files += files
            shards += token_stream(files, self.tokenizer, self.flags).shards
        return TokenStream(shards, self.tokenizer.size)

    def _parts(self, paths: Sequence[str]) -> Sequence[TokenStream]:
        """For training, and whatever is held out of that for validation and test."""
        flags, prefix = self.flags, prefix_of(paths[0])
        if prefix and len(paths) == 1 and not (flags.valid_data or flags.test_data):
            indexed = open_indexed(prefix)
            ranges = split_ranges(flags.split or MEGATRON_SPLIT, len(indexed))
            return [indexed.stream(part, self.tokenizer.size) for part in ranges]
        stream = self._stream(paths, "train")
        if flags.valid_data:
            return [stream]
        if prefix and len(paths) > 1:
            raise InputError(
                "to split several of Megatron's data sets, give each a weight before it"
            )
        if flags.split:
            return split_documents(stream, self.tokenizer.bos_id, flags.split)
        if beside := find_validation([path for path in paths if not prefix_of(path)], flags):
            return [stream, token_stream(beside, self.tokenizer, flags)]
        return hold_out_documents(stream, self.tokenizer.bos_id, flags.valid_tokens)[:2]

    def held_out(self, name: Literal["valid", "test"], most_tokens: int) -> tuple[Rows, int] | None:
        """The start of each source, for its share of the tokens."""
        parts = [
            first_rows(
                stream,
                max(1, round(weight * most_tokens)),
                self.row_length,
                lambda text: self.flags.rows(text, self.end),
            )
            for weight, stream in self.sets[name]
            if len(stream) > 1
        ]
        rows = stacked(parts) if parts else None
        return (rows, len(rows.tokens)) if rows and rows.weights.any() else None

    def example(self) -> tuple[np.ndarray, np.ndarray]:
        held = self.held_out("valid", self.row_length) or self.held_out("test", self.row_length)
        rows = held[0] if held and not self.train.sources else self.train.rows(range(1))
        return np.append(rows.tokens[0, 0], rows.labels[0]), np.append(False, rows.weights[0] > 0)
