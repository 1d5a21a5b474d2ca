"""Folders that one process fills, for the other ranks and for later runs to read."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

CACHE_VERSION = 1  # raise it when the same files would give other tokens


def versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Any write moves a file's change time, even one that restores its modification time."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def cached_folder(cache: Path, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` wrote once. It appears whole or not at all."""
    folder = cache / f"{kind}-{hashlib.sha256(f'{CACHE_VERSION} {key}'.encode()).hexdigest()[:20]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
