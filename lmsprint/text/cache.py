"""Folders that one process fills, for the other ranks and for later runs to read."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lmsprint.errors import say, unlogged

CACHE_VERSION = 1  # increase this when the same files would give other tokens
MANIFEST = "manifest.json"  # an entry's files, and the warnings that were given as it was filled
PROGRESS = "tokenizing "  # a message that starts so is not repeated on a cache hit


def versions(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Each file's path, size and times, for a cache key. Any write moves a file's change time, even
    one that restores its modification time."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def cached_folder(cache: Path, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A folder that `fill` writes once for each `key`, and again if it is damaged. It appears whole
    or not at all. On a cache hit, the warnings that `fill` gave are printed again."""
    folder = cache / f"{kind}-{hashlib.sha256(f'{CACHE_VERSION} {key}'.encode()).hexdigest()[:20]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if (messages := _messages_if_whole(folder)) is None:
            if folder.exists():
                say(f"{folder} is damaged or an older release's, so it is made again")
                shutil.rmtree(folder)
            _write(folder, fill)
        for message in messages or []:
            say(message)
    return folder


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> list[int]:
    return [(stat := path.stat()).st_size, stat.st_ctime_ns]


def _messages_if_whole(folder: Path) -> list[str] | None:
    """A file is read through only if it has been touched since it was written."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if all(
            stamp == _stamp(folder / name) or checksum == _checksum(folder / name)
            for name, stamp, checksum in manifest["files"]
        ):
            return manifest["messages"]
    return None


def _write(folder: Path, fill: Callable[[Path], object]) -> None:
    partial, earlier = folder.with_suffix(".partial"), list(unlogged)
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
    partial.mkdir()
    unlogged.clear()
    try:
        fill(partial)
        files = [(path.name, _stamp(path), _checksum(path)) for path in partial.iterdir()]
        messages = [message for message in unlogged if not message.startswith(PROGRESS)]
        (partial / MANIFEST).write_text(json.dumps({"files": files, "messages": messages}))
        partial.rename(folder)
    finally:
        unlogged.extendleft(reversed(earlier))
        shutil.rmtree(partial, ignore_errors=True)
