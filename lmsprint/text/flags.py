"""The flags that name a corpus and say how to read it. Every recipe has them, so they stand apart
from the readers, which a run on shards never loads."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lmsprint.errors import InputError

HELD_OUT_SHARE = 0.02  # of a corpus that has no validation files
HELD_OUT_FILE = "held_out.txt"  # beside cached shards: the token at which that share starts
SPLIT_CHOICES = "file", "blank", "line"
DefaultData = Literal["docstrings", "fineweb-edu", "kbert", "fineweb"]


@dataclass(frozen=True)
class ReadFlags:
    # the fields that hold the text, as `text`, `meta.text` or `title,text`; by default guessed
    text_field: str | None = None
    split_on: str = "file"  # what ends a document: file, blank, line, or text like <|endoftext|>
    encoding: str | None = None  # of text files that are not UTF-8 and have no byte-order mark

    def __post_init__(self) -> None:
        if self.split_on.lower() in SPLIT_CHOICES:
            object.__setattr__(self, "split_on", self.split_on.lower())
        elif re.fullmatch(r"[A-Z]?[a-z]*|.*\\n.*", self.split_on):  # a misspelt choice, or a `\n`
            raise InputError(
                f"--split_on takes one of {', '.join(SPLIT_CHOICES)}, or a delimiter such as "
                f"'<|endoftext|>'; not {self.split_on!r}"
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding} is unknown; try utf-8 or cp1252"
            ) from None


@dataclass(frozen=True)
class DataFlags(ReadFlags):
    train_data: tuple[str, ...] = ()  # shards or raw files: paths, folders, globs, hf://datasets/
    valid_data: tuple[str, ...] = ()  # validation files; by default the last documents are held out
    default_data: DefaultData = "docstrings"  # the corpus to train on without --train_data
    tokenizer: str | None = None  # a tiktoken name, a Hub id, a tokenizer.json or its folder
    train_bpe: int | None = None  # train a byte-level BPE tokenizer of this size on the raw files
    token_dtype: Literal["uint16", "uint32"] | None = None  # id type in a .bin with no header
    valid_tokens: int = 10_485_760  # validate on at most this many tokens, from the start
    # folder for tokenized files; by default $LMSPRINT_CACHE, or lmsprint in the user's cache
    cache_dir: str | None = None
    separator: str | None = None  # a table's delimiter: one character or `tab`; by default detected
    quoted: bool | None = None  # whether a TSV quotes cells as CSV does; by default detected

    @property
    def cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmsprint")
        return Path(self.cache_dir or os.environ.get("LMSPRINT_CACHE") or home).expanduser()
