"""The earlier runs whose reading of the data a run must follow: its own start, and its base's."""

from pathlib import Path
from typing import Any

from lmsprint.old_runs import kept_run


def identity_of(run: Path) -> dict[str, Any]:
    """The settings and digests of the run in this folder, or none if it holds no run."""
    return kept_run(run / "run.json", {}).get("identity", {})


def resumed_identity(flags: Any) -> dict[str, Any]:
    """As `identity_of`, for the run that these flags resume."""
    folder = getattr(flags, "output_path", None)
    if not (folder and (folder / "checkpoints").exists()):
        return {}
    return kept_run(folder / "run.json", vars(flags)).get("identity", {})


def base_folder(flags: Any) -> Path | None:
    """Where the run of --base_model would be, which is given as that folder or the export in it."""
    if not (name := vars(flags).get("base_model")):
        return None
    path = Path(name).expanduser()
    return path if (path / "run.json").exists() else path.parent
