"""The run that a command is about to resume. What it began with must stay as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError
from lmsprint.files import read_json

RELEASE = "0.3"  # run.json records it; releases 0.1 and 0.2 recorded none
HOW_TO_EXPORT = "To export its newest checkpoint without training, add --export_checkpoint"
READ_OTHERWISE = (
    "An earlier release began this run. If the data is as it was, that release read it otherwise "
    "(see CHANGELOG.md): finish the run with that release, or start again elsewhere. "
    f"{HOW_TO_EXPORT}, with data that this release accepts"
)

# A run.json that lacks one of these flags is older than the flag, and its run had this value.
BEFORE_THE_FLAG = {
    "ramp_fraction": 1.0,
    "copy_tokens": False,
    "sampled_logits_end": 0,
    "full_softmax_fraction": 0.0,
    "max_batch_size": None,
    "min_epochs": None,
    "previous_token": False,
    "local_cross": True,
    "bigram_init_tokens": 0,
}


def kept_run(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run.json, or nothing if there is none or these flags replace that run."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # opening the folder reports damage
        run = dict(read_json(path))
        if not (flags.get("overwrite_output_dir") and (run["finished"] or not run["overwrite"])):
            return run
    return {}


def earlier_settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """If an earlier release began the run in --output_dir, the settings that it began with. They
    outrank the preset, which may have changed since. Otherwise there are none, so that a preset
    that the user has edited is refused as another run."""
    folder = flags.get("output_dir")
    run = kept_run(Path(folder).expanduser() / "run.json", flags) if folder else {}
    if run.get("release") == RELEASE or not isinstance(run.get("identity"), dict):
        return {}
    return BEFORE_THE_FLAG | {
        name.removeprefix("--"): tuple(value) if isinstance(value, list) else value
        for name, value in run["identity"].items()
        if name.startswith("--")
    }


def resumes_0_1(flags: Mapping[str, Any]) -> bool:
    """Whether the run or the sweep in --output_dir is 0.1's, which had corpus.py at its root."""
    if not (name := flags.get("output_dir")) or not (folder := Path(name).expanduser()).is_dir():
        return False
    sweeps = [home for home in (folder, folder.parent) if (home / "sweep.json").exists()]
    runs = [folder / "run.json", *(run for home in sweeps for run in home.glob("*/run.json"))]
    return any("corpus.py" in kept_run(path, flags).get("source", ()) for path in runs)


@contextmanager
def reading_for(flags: Mapping[str, Any]) -> Iterator[bool]:
    """Gives `resumes_0_1`. To a run of an earlier release, a refusal's usual advice may be no
    help, so more is added."""
    try:
        yield resumes_0_1(flags)
    except InputError as error:
        is_older = resumes_0_1(flags) or earlier_settings(flags)
        raise (InputError(f"{error}. {READ_OTHERWISE}") if is_older else error) from None
