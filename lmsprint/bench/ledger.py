"""Every comparison and sweep that was made in this folder, from runs/ledger.jsonl.

With --json, each entry has its diff and all its figures.
"""

import json
import re
from dataclasses import dataclass

from lmsprint.bench.measure import Results
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive
from lmsprint.training.reports import LEDGER

FIGURES = "B's gain", "99% interval", "best figure"


@dataclass(frozen=True)
class Ledger:
    last: Positive[int | None] = None  # show only this many of the newest entries


def summarised(diff: str) -> str | None:
    files = re.findall(r"(?m)^diff --git .* b/(.*)$", diff)
    added, removed = (len(re.findall(rf"(?m)^{x}(?!{x}{x} )", diff)) for x in (r"\+", "-"))
    names = " ".join(files) if len(files) <= 3 else f"{len(files)} files"
    return f"{names} +{added} -{removed}" if files else None


def ledger(flags: Ledger) -> Results:
    if not LEDGER.exists():
        raise InputError(f"there is no {LEDGER} here yet; `compare` and `sweep` write it")
    lines = list(enumerate(LEDGER.read_bytes().splitlines(), 1))
    for number, line in lines[-(flags.last or 0) :]:
        try:
            entry = json.loads(line)
            row = {name: entry[name] for name in ("date", "revision")}
            row |= {"diff": summarised(entry["diff"]), "verdict": entry["verdict"]}
            row |= {name: entry["figures"].get(name) for name in FIGURES}
            yield row | {"commands": " | ".join(entry["commands"]), "details": entry}
        except (ValueError, KeyError, TypeError):
            say(f"warning: line {number} of {LEDGER} is damaged, and is not shown")
