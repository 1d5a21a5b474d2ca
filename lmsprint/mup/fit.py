"""Fit loss = a * N^b + c, and predict the loss of a model with --at parameters.

    python train_mup.py fit INPUT --at N

INPUT is a sweep's folder, or a table with the columns `parameters` and `loss`. N is in its units.
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lmsprint.errors import InputError, say
from lmsprint.flags import Command, Positive, build
from lmsprint.mup.sweep import RATE_FLAGS, REPORT
from lmsprint.text.tables import TableFlags, read_table
from lmsprint.training.reports import (
    plot,
    read_report,
    report_folder,
    require_installed,
    write_report,
)

MIN_SIZES = 4  # three constants, and one point more to say how well they fit
EXPONENTS = 0.005, 3.0  # the range of -b
MAX_UNEXPLAINED = 0.1  # share of the losses' variance that a fit may leave unexplained
LEVEL = 0.95  # of the prediction interval


@dataclass(frozen=True)
class Fit:
    input: tuple[str, ...] = ()  # a sweep's folder, or a table
    at: Positive[float | None] = None  # the number of parameters to predict for
    output_dir: str | None = None  # for fit.json and fit.png; by default a new folder in runs/


def _from_sweep(path: Path) -> list[tuple[float, float]]:
    """muP uses one setting at all widths: of those that most widths finished, take the best."""
    settings: dict[str, list[tuple[float, float]]] = {}
    try:
        for run in read_report(path)["runs"]:
            if run["use_mup"] and not run["diverged"]:
                flags = [f for f in (*RATE_FLAGS, "initializer_range", "output_mult") if f in run]
                setting = " ".join(f"--{flag} {run[flag]:g}" for flag in flags)
                settings.setdefault(setting, []).append((run["parameters"], run["val_loss"]))
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is missing or damaged; give a sweep's folder, or a CSV") from None
    if not settings:
        raise InputError(f"{path} has no run to fit: each diverged, or ran without muP")
    best = min(settings, key=lambda s: (-len(settings[s]), sum(y for _, y in settings[s])))
    if best:
        say(f"fitting the runs with {best}")
    return settings[best]


def _numbers(
    cells: Sequence[str], places: Sequence[str], name: str, may_group: bool
) -> list[float]:
    """A comma is a decimal mark, unless the column shows that it groups thousands."""
    cells = [re.sub(r"[\s_']", "", cell) for cell in cells]
    grouped = may_group and all(
        "," not in cell or re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in cells
    )
    numbers = []
    for cell, place in zip(cells, places, strict=True):
        try:
            numbers.append(float(cell.replace(",", "" if grouped else ".")))
        except ValueError:
            numbers.append(math.nan)
        if not 0 < numbers[-1] < math.inf:
            raise InputError(
                f"{place}: {name} is {cell!r}; write a number above 0, or drop the row"
            )
    return numbers


def read_points(path: Path) -> list[tuple[float, float]]:
    if path.is_dir() or path.name == REPORT:
        return _from_sweep(path / REPORT if path.is_dir() else path)
    if not path.exists():
        raise InputError(f"{path} does not exist; give a sweep's folder, or a CSV")
    table = read_table(path, TableFlags(), ["parameters", "loss"])
    places, columns, may_group = [table.where(row) for row in range(len(table.rows))], [], False
    for name in ("loss", "parameters"):
        if (column := table.find(name)) is None:
            raise InputError(f"{path} has no column {name!r}; its header must be parameters,loss")
        columns.append(_numbers(table.texts(column), places, name, may_group))
        may_group = "," not in "".join(table.texts(column))  # else this file has decimal commas
    return list(zip(*reversed(columns), strict=True))


def fit(sizes: np.ndarray, losses: np.ndarray, at: float) -> dict[str, Any]:
    """Least squares. For a given b the rest is linear, so a search over b alone finds the best.
    The prediction interval is by the delta method, and assumes that the law holds at `at`."""
    from scipy import optimize, stats

    if (count := len(set(sizes.tolist()))) < MIN_SIZES:
        raise InputError(f"a fit needs models of at least {MIN_SIZES} sizes, not {count}")
    unit = float(np.exp(np.log(sizes).mean()))  # keeps the powers near 1
    x = sizes / unit

    def solve(b: float) -> tuple[float, float, float]:
        a, c = np.polyfit(x**b, losses, 1)
        return float(np.square(a * x**b + c - losses).sum()), float(a), float(c)

    least, most = EXPONENTS
    b = float(optimize.fminbound(lambda b: solve(b)[0], -most, -least, xtol=1e-10))
    squares, a, c = solve(b)
    loss, variance = a * (at / unit) ** b + c, squares / (len(x) - 3)

    def jacobian(n: np.ndarray) -> np.ndarray:  # of the loss, with respect to a, b and c
        return np.stack([n**b, a * n**b * np.log(n), np.ones_like(n)], axis=1)

    spread = np.linalg.norm(jacobian(np.array([at / unit])) @ np.linalg.pinv(jacobian(x)))
    half = float(stats.t.ppf((1 + LEVEL) / 2, len(x) - 3)) * math.sqrt(variance * (1 + spread**2))
    faults = {
        "the loss does not fall with size": a <= 0 or np.ptp(losses) == 0,
        "the points scatter too widely": squares > MAX_UNEXPLAINED * losses.var() * len(x),
        "the loss does not level off as a power does": not 1.01 * least < -b < 0.99 * most,
        "its interval is over half as wide as the loss itself": 4 * half > loss,
    }
    for fault in (fault for fault, found in faults.items() if found):
        raise InputError(f"this fit means nothing: {fault}. Train longer, or add larger models")

    law = {"a": a * unit**-b, "b": b, "c": c}
    return law | {"at": at, "loss": loss, "interval": [loss - half, loss + half], "level": LEVEL}


def main(words: Sequence[str]) -> int:
    command = Command(__doc__, {"fit": Fit}, positional="input")
    command.exit_if_help(words)
    flags = build(Fit, command.parse(words))
    if len(flags.input) != 1 or flags.at is None:
        raise InputError("usage: python train_mup.py fit INPUT --at N; see --help")
    require_installed("scipy", "matplotlib")
    points = sorted(read_points(Path(flags.input[0]).expanduser()))
    sizes, losses = np.array(points, float).reshape(-1, 2).T
    law = fit(sizes, losses, flags.at)
    if not sizes[0] / 10 <= flags.at <= 1000 * sizes[-1]:
        say(f"warning: the sizes run from {sizes[0]:g} to {sizes[-1]:g}; is --at in their units?")
    folder = report_folder(flags.output_dir)
    write_report(folder / "fit.json", law | {"points": points})
    with plot(folder / "fit.png", xscale="log") as (axes,):
        n = np.geomspace(min(sizes[0], flags.at), max(sizes[-1], flags.at), 200)
        label = f"{law['a']:.4g} N^{law['b']:.3f} + {law['c']:.3f}"
        axes.plot(n, law["a"] * n ** law["b"] + law["c"], label=label)
        axes.plot(sizes, losses, "o", label="fitted")
        half = law["interval"][1] - law["loss"]
        axes.errorbar(flags.at, law["loss"], half, fmt="s", capsize=4, label="predicted")
        axes.set(xlabel="parameters", ylabel="loss")
    say(f"wrote fit.json and fit.png in {folder}")
    print(json.dumps(law))
    return 0
