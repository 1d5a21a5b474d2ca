"""Resumable state: one safetensors file a checkpoint, keyed by parameter name and never by rank."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from lmsprint.errors import InputError, refuse_newer, say
from lmsprint.files import save_tensors

FORMAT_VERSION = 1
PATTERN = "step_*.safetensors"
SHARDED_PATTERN = "step_*.sharded"  # folders


def checksum(tensors: Mapping[str, Tensor], progress: str = "") -> str:
    crc = zlib.crc32(progress.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def checkpoints(folder: Path, pattern: str = PATTERN) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path.name))


def save(folder: Path, tensors: dict[str, Tensor], progress: Mapping[str, Any], keep: int) -> Path:
    folder.mkdir(exist_ok=True)
    path, text = folder / f"step_{progress['step']:06}.safetensors", json.dumps(progress)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "progress": text,
        "crc32": checksum(tensors, text),
    }
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # of a killed run
        leftover.unlink()
    save_tensors(path, tensors, metadata)
    saved = checkpoints(folder)
    for old in saved[: saved.index(path) + 1][:-keep]:  # a damaged later one must not count as kept
        old.unlink()
    return path


def load_newest(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """The tensors and progress of the newest checkpoint that is whole."""
    paths = checkpoints(folder)
    for path in reversed(paths):
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                refuse_newer(path, int(metadata["format_version"]), FORMAT_VERSION)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if metadata["crc32"] == checksum(tensors, metadata["progress"]):
                return tensors, json.loads(metadata["progress"])
        except (SafetensorError, KeyError, ValueError):
            pass
        say(f"warning: {path} is damaged; trying the checkpoint before it")
    if paths:
        raise InputError(f"every checkpoint in {folder} is damaged; delete them to start again")
    return None
