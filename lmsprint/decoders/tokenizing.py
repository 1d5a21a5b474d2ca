"""Conversations to the examples that the cache keeps, with a count of all that is not learned."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from lmsprint.decoders.base import DecoderDataFlags
from lmsprint.errors import InputError
from lmsprint.tasks.cache import on_all_cores
from lmsprint.text.chat import CONTEXT, Chat, Message, Note
from lmsprint.text.conversations import read_conversations
from lmsprint.text.labelled import count
from lmsprint.text.templates import TemplateRefusal

Scored = tuple[np.ndarray, np.ndarray]  # ids, and which of them belong to a reply
# Those marks; the ids' bytes and their dtype; whether this is its conversation's first example.
Kept = tuple[np.ndarray, np.ndarray, int, int]


class Tokenizing:
    def __init__(self, chat: Chat, flags: DecoderDataFlags, row_length: int):
        self.chat, self.flags, self.row_length = chat, flags, row_length
        self.places: dict[Note, list[str]] = {}
        self.named: set[str] = set()
        self.kept = 0

    def _note(self, note: Note, where: str) -> None:
        places = self.places.setdefault(note, [])
        places.append(where if len(places) < 3 else "")  # only the first are shown

    def _cut(self, where: str, examples: Sequence[Scored], notes: Sequence[Note]) -> list[Kept]:
        most, row = self.row_length + 1, f"--row_length {self.row_length}"
        left = [(ids[:most], replies[:most]) for ids, replies in examples if replies[1:most].any()]
        if not left:
            why = f"within {row}" if examples else "that is to be scored"
            notes = [note for note in notes if note == CONTEXT]
            notes = [*notes, ("dropped", f"conversations have no reply {why}, and are dropped")]
        elif any(len(ids) > most for ids, _ in examples):
            notes = [*notes, ("truncated", f"conversations are cut at {row}")]
        for note in notes:
            self._note(note, where)
        self.kept += len(left)
        return [
            (replies, np.asarray(ids).view(np.uint8), ord(ids.dtype.char), int(i == 0))
            for i, (ids, replies) in enumerate(left)
        ]

    def _encoded(
        self, found: tuple[str, list[Message]]
    ) -> tuple[str, tuple[list[Scored], list[Note]] | str]:
        """Its examples and notes, or why the template refuses it."""
        where, messages = found
        try:
            return where, self.chat.examples(messages)
        except TemplateRefusal as refusal:
            return where, str(refusal)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None

    def given(self, prefix: str, examples: Iterable[Scored]) -> Iterator[Kept]:
        """Of data that came tokenized."""
        for i, example in enumerate(examples):
            yield from self._cut(f"{prefix}, sequence {i}", [example], [])

    def read(self, files: Sequence[Path]) -> Iterator[Kept]:
        for path in files:
            found = read_conversations(path, self.flags, self.flags.label_field, named=self.named)
            lead, first = 0, None  # of refusals over the others; the first's place and reason
            for where, result in on_all_cores(self._encoded, found):
                lead += 1 if isinstance(result, str) else -1
                if isinstance(result, str):
                    first = first or (where, result)
                    self._note(("dropped", f"conversations are dropped, as {first[1]}"), where)
                else:
                    yield from self._cut(where, *result)
            if first and lead > 0:
                raise InputError(": ".join(first))

    def report(self, source: str) -> dict[str, int]:
        """Says the counts, and returns them."""
        counts = {"dropped": 0, "truncated": 0}
        for (name, what), places in self.places.items():
            count(counts, name, places, what)
        if not self.kept:
            raise InputError(
                f"{source} holds no reply to score within --row_length {self.row_length}; see the "
                "warnings above, or raise that"
            )
        return counts
