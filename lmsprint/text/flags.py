"""How raw files are read. Every recipe has these flags, though most runs load no reader."""

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lmsprint.errors import InputError

SPLIT_CHOICES = "file", "blank", "line"
DefaultData = Literal["docstrings", "fineweb-edu", "kbert", "fineweb"]


@dataclass(frozen=True)
class ReadFlags:
    text_field: str | None = None  # of the text, as `text`, `meta.text` or `title,text`; or a guess
    split_on: str = "file"  # what ends a document: file, blank, line, or a mark like <|endoftext|>
    encoding: str | None = None  # of text and JSON files; by default it is recognised

    def __post_init__(self) -> None:
        if self.split_on.lower() in SPLIT_CHOICES:
            object.__setattr__(self, "split_on", self.split_on.lower())
        elif re.fullmatch(r"[A-Z]?[a-z]*|.*\\n.*", self.split_on):
            raise InputError(
                f"--split_on takes one of {', '.join(SPLIT_CHOICES)}, or a mark such as "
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
    valid_data: tuple[str, ...] = ()  # the same; by default the last documents are held out
    default_data: DefaultData = "docstrings"  # if none is given
    tokenizer: str | None = None  # a tiktoken name, a Hub id, a tokenizer.json or its folder
    train_bpe: int | None = None  # instead, train a byte-level BPE of this size on the raw files
    token_dtype: Literal["uint16", "uint32"] | None = None  # of .bin files that have no header
    valid_tokens: int = 10_485_760  # validate on at most the first this many tokens
    cache_dir: str | None = None  # of tokenized files; else $LMSPRINT_CACHE or ~/.cache/lmsprint
    separator: str | None = None  # between cells: one character, or `tab`; by default recognised
    quoted: bool | None = None  # a TSV has CSV's quotes, as GLUE's do not; by default recognised

    @property
    def cache(self) -> Path:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lmsprint")
        return Path(self.cache_dir or os.environ.get("LMSPRINT_CACHE") or home).expanduser()
