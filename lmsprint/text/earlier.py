"""The earlier runs whose reading of the data a run must follow: its own start, and its base's."""

from pathlib import Path
from typing import Any

from lmsprint.errors import say
from lmsprint.old_runs import kept_run
from lmsprint.shards import SHARD_TOKENS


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


def first_shard(flags: Any, repo: str, count: int) -> int:
    """How many of a published corpus's `count` shards the base, and its own bases, have taken."""
    if resumed := resumed_identity(flags):
        return int(resumed.get("the shards", "0").partition("+")[0])
    was = identity_of(base) if (base := base_folder(flags)) else {}
    if was.get("the published corpus") != repo or vars(flags).get("first_row") is not None:
        return 0
    if "the shards" in was:
        first = sum(map(int, was["the shards"].split("+")))
    else:  # earlier releases always began with the first
        needed = -(-was["--num_steps"] * was["--batch_size"] // SHARD_TOKENS)
        first = count if was["--epochs"] else min(needed, count)
    say(f"going on after the {first} shard(s) that {base} drew on; --first_row 0 starts again")
    return first % count
