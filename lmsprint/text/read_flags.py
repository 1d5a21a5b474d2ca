"""How raw files are read. Every recipe has these flags, though most runs load no reader."""

import io
import re
from dataclasses import dataclass

from lmsprint.errors import InputError

SPLIT_CHOICES = "file", "blank", "line"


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
