"""Folders that one process fills, for the other ranks and for later runs to read."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from lmsprint.errors import say, unlogged

CACHE_VERSION = 1  # raise it when the same files would give other tokens
SAID = "said.txt"
PROGRESS = "tokenizing "  # starts a message that would not be true a second time


def versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Any write moves a file's change time, even one that restores its modification time."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def cached_folder(cache: Path, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` wrote once. It appears whole or not at all. If `fill` does not run,
    what it said of the data is said again."""
    folder = cache / f"{kind}-{hashlib.sha256(f'{CACHE_VERSION} {key}'.encode()).hexdigest()[:20]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            _write(folder, fill)
        elif (folder / SAID).exists():  # release 0.1 kept none
            for message in (folder / SAID).read_text("utf-8").splitlines():
                say(message)
    return folder


def _write(folder: Path, fill: Callable[[Path], object]) -> None:
    partial, earlier = folder.with_suffix(".partial"), list(unlogged)
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
    partial.mkdir()
    unlogged.clear()
    try:
        fill(partial)
        said = "\n".join(message for message in unlogged if not message.startswith(PROGRESS))
        (partial / SAID).write_text(said, "utf-8", "backslashreplace")
        partial.rename(folder)
    finally:
        unlogged.extendleft(reversed(earlier))
        shutil.rmtree(partial, ignore_errors=True)
