"""The run that a command is about to resume. What it began with must stay as it was."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmsprint.files import read_json


def kept_run(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run.json, or nothing if there is none or these flags replace that run."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # opening the folder reports damage
        run = dict(read_json(path))
        if not (flags.get("overwrite_output_dir") and (run["finished"] or not run["overwrite"])):
            return run
    return {}


def resumes_0_1(flags: Mapping[str, Any]) -> bool:
    """Whether the run or the sweep in --output_dir is 0.1's, which had corpus.py at its root."""
    if not (name := flags.get("output_dir")) or not (folder := Path(name).expanduser()).is_dir():
        return False
    sweeps = [home for home in (folder, folder.parent) if (home / "sweep.json").exists()]
    runs = [folder / "run.json", *(run for home in sweeps for run in home.glob("*/run.json"))]
    return any("corpus.py" in kept_run(path, flags).get("source", ()) for path in runs)
