"""What muP's commands and the benchmarks write: JSON files, plots, and the ledger of verdicts."""

import importlib.util
import json
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, refuse_newer, without_secrets
from lmsprint.files import read_json, write_json
from lmsprint.training.folder import fresh_folder

FORMAT_VERSION = 1
LEDGER = Path("runs/ledger.jsonl")


def require_installed(*packages: str) -> None:
    """For optional dependencies, which are imported only where they are used."""
    if missing := " ".join(name for name in packages if importlib.util.find_spec(name) is None):
        raise InputError(f"this command needs more packages; run `pip install {missing}`")


def report_folder(name: Path | str | None) -> Path:
    """Call this before the work, so that a failure to write its report loses none of it."""
    require_installed("matplotlib")
    folder = Path(name).expanduser() if name else fresh_folder()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--output_dir {folder} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_report(path: Path) -> dict[str, Any]:
    report = read_json(path)
    refuse_newer(path, report["format_version"], FORMAT_VERSION)
    return report


def write_report(path: Path, content: Mapping[str, Any]) -> None:
    write_json(path, {**content, "format_version": FORMAT_VERSION})


def logged(folder: Path, metric: str) -> list[tuple[float, float]]:
    """From a run's metrics.jsonl: the seconds of training, and the metric's value then."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["train_seconds"], line[metric]) for line in lines if metric in line]


@contextmanager
def plot(path: Path, panels: int = 1, sharey: bool = True, **scales: str) -> Iterator[list[Any]]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 3.5 * panels, 4), dpi=110, layout="constrained")
    row = list(figure.subplots(1, panels, sharey=sharey, squeeze=False, subplot_kw=scales)[0])
    yield row
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0] and not figure.legends:
            axes.legend(frameon=False, fontsize="small")
    figure.savefig(path)


def git(folder: Path, *words: str) -> str:
    """Its output, which is empty outside a repository."""
    if not shutil.which("git"):
        return ""
    done = subprocess.run(["git", "-C", folder, *words], capture_output=True, check=False)
    return done.stdout.decode(errors="replace")


def changes(code: Path, revision: str = "HEAD") -> str:
    """The diff from a revision to the files in the folder `code`, with any new modules. Unlike
    `git diff`, `diff-index` never writes to the index."""
    modules = ":(glob)*.py", "lmsprint/*.py"
    new = git(code, "ls-files", "-z", "--others", "--exclude-standard", *modules).split("\0")[:-1]
    added = (git(code, "diff", "--no-index", "--no-color", "/dev/null", name) for name in new)
    return git(code, "diff-index", "--patch", revision, "--") + "".join(added)


def add_to_ledger(code: Path, revision: str, diff: str, **entry: Any) -> None:
    """`entry` has the commands, figures, verdict and folder of a comparison or a sweep."""
    line = {
        "date": time.strftime("%Y-%m-%d %H:%M"),
        "revision": git(code, "rev-parse", "--short", "--verify", revision).strip() or None,
        "diff": diff,
        **entry,
        "format_version": FORMAT_VERSION,
    }
    LEDGER.parent.mkdir(exist_ok=True)
    with LEDGER.open("a", encoding="utf-8") as file:
        file.write(without_secrets(json.dumps(line)) + "\n")
