"""Folders that one process fills, for the other ranks and for later runs to read."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from lmsprint.errors import say, unlogged

CACHE_VERSION = 1  # increase this when the same files would give other tokens
MESSAGES_FILE = "said.txt"
PROGRESS = "tokenizing "  # a message that starts so is not repeated on a cache hit


def versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Each file's path, size and times, for a cache key. Any write moves a file's change time, even
    one that restores its modification time."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def cached_folder(cache: Path, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` writes once for each `key`, and that appears whole or not at all. On a
    cache hit, the warnings that `fill` gave are printed again."""
    folder = cache / f"{kind}-{hashlib.sha256(f'{CACHE_VERSION} {key}'.encode()).hexdigest()[:20]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _write(folder, fill)
        elif (folder / MESSAGES_FILE).exists():  # release 0.1 kept none
            for message in (folder / MESSAGES_FILE).read_text("utf-8").splitlines():
                say(message)
    return folder


def _write(folder: Path, fill: Callable[[Path], object]) -> None:
    partial, earlier = folder.with_suffix(".partial"), list(unlogged)
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
    partial.mkdir()
    unlogged.clear()
    try:
        fill(partial)
        messages = "\n".join(message for message in unlogged if not message.startswith(PROGRESS))
        (partial / MESSAGES_FILE).write_text(messages, "utf-8", "backslashreplace")
        partial.rename(folder)
    finally:
        unlogged.extendleft(reversed(earlier))
        shutil.rmtree(partial, ignore_errors=True)
