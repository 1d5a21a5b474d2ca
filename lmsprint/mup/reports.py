"""The JSON files and plots that muP's commands and the benchmarks write."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmsprint.errors import InputError, refuse_newer
from lmsprint.files import read_json, write_json
from lmsprint.training.folder import fresh_folder

FORMAT_VERSION = 1


def require_installed(*packages: str) -> None:
    """For optional dependencies, which are imported only where they are used."""
    if missing := " ".join(name for name in packages if importlib.util.find_spec(name) is None):
        raise InputError(f"this command needs more packages; run `pip install {missing}`")


def report_folder(path: Path | None) -> Path:
    """Call this before the work, so that a failure to write its report loses none of it."""
    require_installed("matplotlib")
    if path and path.exists() and not path.is_dir():
        raise InputError(f"--output_dir {path} is a file; name a folder")
    folder = path or fresh_folder()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_report(path: Path) -> dict[str, Any]:
    report = read_json(path)
    refuse_newer(path, report["format_version"], FORMAT_VERSION)
    return report


def write_report(path: Path, content: Mapping[str, Any]) -> None:
    write_json(path, {**content, "format_version": FORMAT_VERSION})


@contextmanager
def plot(path: Path, panels: int = 1, **scales: str) -> Iterator[list[Any]]:
    """Yields the panels, which share their vertical axis."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 3.5 * panels, 4), dpi=110, layout="constrained")
    row = list(figure.subplots(1, panels, sharey=True, squeeze=False, subplot_kw=scales)[0])
    yield row
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0] and not figure.legends:
            axes.legend(frameon=False, fontsize="small")
    figure.savefig(path)
