"""Measure, race and compare. Each command prints tables, and with --json FILE the same figures.

    python bench.py compare     is a change a real gain?
    python bench.py sweep       which value of a flag is best?
    python bench.py ledger      what have compare and sweep found so far?
    python bench.py speed       throughput and memory beside transformers
    python bench.py race        time to as good a model as tuned baselines reach
    python bench.py score       is this encoder any good?
    python bench.py gpu         check and time the GPU code
    python bench.py roofline    count what a step would cost on an H100, with no GPU

Add --help to a command for its flags.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmsprint.bench import compare, gpu, ledger, race, roofline, score, speed, sweep
from lmsprint.devices import device_name, start_world
from lmsprint.errors import InputError, clean_exit
from lmsprint.files import write_json
from lmsprint.flags import HELP, Command, build

Row = dict[str, Any]
COMMANDS: dict[str, tuple[Any, type]] = {
    "speed": (speed, speed.Speed),
    "race": (race, race.Race),
    "score": (score, score.Score),
    "compare": (compare, compare.Compare),
    "sweep": (sweep, sweep.Sweep),
    "ledger": (ledger, ledger.Ledger),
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


def print_table(rows: list[Row]) -> None:
    columns = [
        name for name in dict.fromkeys(name for row in rows for name in row) if name != "details"
    ]
    lines = [columns, *([cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(columns))]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    print(flush=True)


def last_row(rows: list[Row]) -> Row:
    return rows[-1]


def report(
    rows: Iterable[Row], heading: Row, path: str | None, figures: Callable[[list[Row]], Row]
) -> list[Row]:
    """Consecutive rows that begin with the same column form a table. An empty row ends one.
    `figures` picks what the JSON has at its top level."""
    done: list[Row] = []
    for first_column, group in itertools.groupby(rows, lambda row: next(iter(row), None)):
        start = len(done)
        for row in group if first_column else []:
            done.append(row)
            if path:
                write_json(Path(path), figures(done) | heading | {"rows": done})
        if first_column:
            print_table(done[start:])
    return done


def own_and_other(name: str, words: Sequence[str]) -> tuple[list[str], list[Any]]:
    """The command's own flags, and as a list of arguments any that it hands to a recipe."""
    if name in ("roofline", "score"):
        end = words.index("--") if "--" in words else len(words)
        return [*words[:end]], [words[end + 1 :]]
    if name != "sweep":
        return [*words], []
    given = Command("", {}, positional="command").glance(words)
    names = [flag for flag in given if flag in {*vars(sweep.Sweep()), *vars(Output())}]
    return [word for flag in names for word in (f"--{flag}", *given.pop(flag))], [given]


def main(words: Sequence[str]) -> int:
    if not words or words[0] not in COMMANDS:
        if HELP & set(words):
            print(__doc__)
            return 0
        raise InputError(f"usage: python bench.py {'|'.join(COMMANDS)} [flags]; see --help")
    name, (module, flags_class) = words[0], COMMANDS[words[0]]
    own, arguments = own_and_other(name, words[1:])
    positional = {"compare": "sides", "score": "model"}.get(name)
    command = Command(module.__doc__, {name: flags_class, "output": Output}, positional=positional)
    command.exit_if_help(words if name == "sweep" else own)
    given = command.parse(own)
    flags: Any = build(flags_class, given)
    path = build(Output, given).json
    if path and not Path(path).parent.is_dir():
        raise InputError(f"the folder of --json {path} does not exist")
    heading = {"format_version": 1, "command": name, "flags": vars(flags)}
    heading["torch"] = torch.__version__
    if name == "roofline":
        heading["recipe_flags"] = arguments[0]
    if name not in ("speed", "race", "score", "gpu"):  # these only start other processes
        report(getattr(module, name)(flags, *arguments), heading, path, last_row)
        return 0
    with start_world() as world:
        if world.size > 1 and name != "gpu":
            raise InputError(f"bench.py {name} measures one device; run it without torchrun")
        heading["hardware"] = f"{world.size} x {device_name(world.device)}"
        rows = getattr(module, name)(flags, world, *arguments)
        if world.rank == 0:
            rows = report(rows, heading, path, score.figures if name == "score" else lambda _: {})
            print(f"on {heading['hardware']}, torch {torch.__version__}")
        passed = [row.get("passed", True) for row in rows]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    with clean_exit():
        sys.exit(main(sys.argv[1:]))
