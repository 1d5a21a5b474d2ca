"""A list kept in a temporary file, so that a million rows take little memory."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
BLOCK = 1024  # items that are written and read together


class Spool(Sequence[Item]):
    """An append-only list, pickled in blocks. A list shorter than a block stays in memory."""

    def __init__(self, items: Iterable[Item] = ()):
        self._ends, self._last = [0], list[Item]()
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        self._last.append(item)
        if len(self._last) == BLOCK:
            if len(self._ends) == 1:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(self._last)))
            self._file.flush()
            self._last = []

    def _block(self, number: int) -> list[Item]:
        if number == len(self._ends) - 1:
            return self._last
        start, stop = self._ends[number : number + 2]
        return pickle.loads(os.pread(self._file.fileno(), stop - start, start))

    def __len__(self) -> int:
        return BLOCK * (len(self._ends) - 1) + len(self._last)

    def __getitem__(self, at: Any) -> Any:
        """Slow: each item costs the reading of a whole block."""
        if isinstance(index := range(len(self))[at], range):
            return [self[i] for i in index]
        return self._block(index // BLOCK)[index % BLOCK]

    def __iter__(self) -> Iterator[Item]:
        for number in range(len(self._ends)):
            yield from self._block(number)
