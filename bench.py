"""Measure, race and compare. Each command prints tables, and with --json FILE the same figures.

    python bench.py speed       throughput and memory beside transformers
    python bench.py race        time to as good a model as tuned baselines reach
    python bench.py score       is this encoder any good?
    python bench.py compare     is a change a real gain?
    python bench.py gpu         check and time the GPU code
    python bench.py roofline    count what a step would cost on an H100, with no GPU

Add --help to a command for its flags.
"""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmsprint.bench import compare, gpu, race, roofline, score, speed
from lmsprint.devices import device_name, start_world
from lmsprint.errors import InputError, clean_exit
from lmsprint.files import write_json
from lmsprint.flags import HELP, Command, build

COMMANDS: dict[str, tuple[Any, type]] = {
    "speed": (speed, speed.Speed),
    "race": (race, race.Race),
    "score": (score, score.Score),
    "compare": (compare, compare.Compare),
    "gpu": (gpu, gpu.Gpu),
    "roofline": (roofline, roofline.Roofline),
}


@dataclass(frozen=True)
class Output:
    json: str | None = None  # also write the figures to this file, as they come


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{cell(value['median'])} ({cell(value['min'])} to {cell(value['max'])})"
    if isinstance(value, list):
        return " to ".join(map(cell, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name != "details"
    ]
    lines = [columns, *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(flush=True)


def report(
    rows: Iterable[dict[str, Any]], heading: dict[str, Any], path: str | None
) -> list[dict[str, Any]]:
    """Consecutive rows that begin with the same column form a table. An empty row ends one."""
    done: list[dict[str, Any]] = []
    for first_column, group in itertools.groupby(rows, lambda row: next(iter(row), None)):
        start = len(done)
        for row in group if first_column else []:
            done.append(row)
            if path:
                write_json(Path(path), heading | {"rows": done})
        if first_column:
            print_table(done[start:])
    return done


def main(words: Sequence[str]) -> int:
    if not words or words[0] not in COMMANDS:
        if HELP & set(words):
            print(__doc__)
            return 0
        raise InputError(f"usage: python bench.py {'|'.join(COMMANDS)} [flags]; see --help")
    name, (module, flags_class) = words[0], COMMANDS[words[0]]
    own = words.index("--") if name in ("roofline", "score") and "--" in words else len(words)
    words, recipe_words = words[:own], words[own + 1 :]
    command = Command(
        module.__doc__,
        {name: flags_class, "output": Output},
        positional={"compare": "sides", "score": "model"}.get(name),
    )
    command.exit_if_help(words)
    given = command.parse(words[1:])
    flags: Any = build(flags_class, given)
    path = build(Output, given).json
    if path and not Path(path).parent.is_dir():
        raise InputError(f"the folder of --json {path} does not exist")
    heading = {
        "format_version": 1,
        "command": name,
        "flags": dataclasses.asdict(flags),
        "torch": torch.__version__,
    }
    if name == "compare":
        report(module.compare(flags), heading, path)
        return 0
    if name == "roofline":
        *tables, figures = module.roofline(flags, recipe_words)
        report([*tables, figures], heading | figures | {"recipe_flags": recipe_words}, path)
        print(f"estimates for one of {flags.ranks} H100s, from torch {torch.__version__}")
        return 0
    with start_world() as world:
        if world.size > 1 and name != "gpu":
            raise InputError(f"bench.py {name} measures one device; run it without torchrun")
        heading["hardware"] = f"{world.size} x {device_name(world.device)}"
        rows = getattr(module, name)(flags, world, *([recipe_words] if recipe_words else []))
        if world.rank == 0:
            rows = report(rows, heading, path)
            if path and name == "score":
                write_json(Path(path), module.figures(rows) | heading | {"rows": rows})
            print(f"on {heading['hardware']}, torch {torch.__version__}")
        passed = [row.get("passed", True) for row in rows]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
