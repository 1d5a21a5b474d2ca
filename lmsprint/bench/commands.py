"""A training command that the user quoted, and the runs that it leaves."""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmsprint.__main__ import SCRIPTS, scripts_folder
from lmsprint.errors import InputError
from lmsprint.files import read_json
from lmsprint.flags import Command

Run = dict[str, Any]  # result.json, with the flags, data and code that gave it
ALIASES = dict(  # the originals' names for the flags that we read or set
    max_steps="num_steps", train_iters="num_steps", num_train_epochs="epochs", save="output_dir",
    eval_steps="valid_loss_every", eval_interval="valid_loss_every", exit_interval="exit_steps",
)  # fmt: skip
SCORER = "lmsprint/tasks/validation.py"
# Release 0.2 kept no digest of what it scored. These decided it.
VALIDATION_0_2 = """--valid_tokens --valid_length --valid_tails --denoisers --mode_prefixes
    --sentinel_tokens --eval_sample --eval_iters --scalar_loss_mask --eod_mask_loss
    --reset_attention_mask --reset_position_ids"""


@dataclass(frozen=True)
class Quoted:
    text: str
    launcher: list[str]  # the words up to the recipe's script, such as torchrun and its flags
    words: list[str]  # the recipe's

    @property
    def code(self) -> Path:
        """The folder of the code that runs."""
        script = Path(self.launcher[-1])
        return script.resolve().parent if script.suffix else scripts_folder()

    def code_digest(self) -> str:
        modules = sorted([*self.code.glob("*.py"), *self.code.glob("lmsprint/**/*.py")])
        return digest([path.read_bytes().hex() for path in modules])

    @property
    def flags(self) -> dict[str, str]:
        """Those that it gives, also in a config file, by our names."""
        given = Command("", {}).glance(self.words)
        return {ALIASES.get(name, name): " ".join(value) for name, value in given.items()}

    def number(self, flag: str) -> float | None:
        """None if it gives none. What is no number, the recipe will refuse."""
        try:
            return float(self.flags[flag])
        except (KeyError, ValueError):
            return None

    def with_flags(self, **values: Any) -> list[str]:
        """In place of the command's own values. None only unsets a flag. A typed flag is taken
        out, as an earlier revision may not know it; a config file's is overridden by its name."""
        words, keep = [], True
        for word in self.words:
            if word.startswith("--"):
                name = word[2:].partition("=")[0].rpartition(".")[2].replace("-", "_")
                keep = ALIASES.get(name, name) not in values
            words += [word] * keep
        given = {ALIASES.get(name, name): name for name in Command("", {}).glance(words)}
        wanted = {name: x for name, x in values.items() if x is not None or name in given}
        more = ([f"--{given.get(name, name)}", str(x)] for name, x in wanted.items())
        return [*self.launcher, *words, *(word for pair in more for word in pair)]


def read_command(text: str) -> Quoted:
    try:
        words = [os.path.expanduser(word) for word in shlex.split(text)]
    except ValueError as error:
        raise InputError(f"cannot read the command {text!r}: {error}") from None
    if words and words[0].endswith(".py"):
        words.insert(0, sys.executable)
    # `python` and `torchrun` are this environment's, whether or not it is activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not words or not (program := shutil.which(words[0], path=path)):
        raise InputError(f"{text!r} is neither a command nor a folder of finished runs")
    at = next((i for i, word in enumerate(words) if word.endswith(".py") or word in SCRIPTS), 0)
    if words[at].endswith(".py") and not os.path.isfile(words[at]):
        raise InputError(f"{words[at]} does not exist, so {text!r} cannot run")
    command = Quoted(text, [program, *words[1 : at + 1]], words[at + 1 :])
    for name in command.flags.keys() & {"output_dir", "final_output_dir", "hf_model_name"}:
        raise InputError(f"each run gets a folder of its own; take --{name} out of {text!r}")
    return command


def digest(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


def read_run(folder: Path) -> Run:
    try:
        manifest = read_json(folder / "run.json")
        run = manifest["identity"] | read_json(folder / "result.json")
        if "the published corpus" in run:  # a shorter run downloads fewer of its shards
            run["the training data"] = run["the published corpus"]
        numbers = {name: float(run[name]) for name in ("val_loss", "train_seconds")}
        return run | numbers | {"source": manifest.get("source", {}), "folder": str(folder)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a finished run with a validation ({error!r})") from None


def figure_in(figures: dict[str, Any], name: str) -> float:
    if not isinstance(figures.get(name), int | float):
        known = [key for key, x in figures.items() if isinstance(x, float) and key[0] != "-"]
        raise InputError(f"the runs have no figure {name}; they have {', '.join(known)}")
    return figures[name]


def lower_is_better(figure: str) -> bool:
    return bool(re.search("loss|seconds|perplexity|error|mse", figure))


def differing(runs: Sequence[Run], names: Sequence[str]) -> list[str]:
    return [name for name in names if len({str(run.get(name)) for run in runs}) > 1]


def edited(runs: Sequence[Run]) -> list[str]:
    """The source files that differ, of those that all the runs loaded."""
    sources = [run["source"] for run in runs]
    return differing(sources, [name for name in sources[0] if all(name in x for x in sources)])


def require_same_validation(runs: Sequence[Run]) -> None:
    names = ["the validation data", "the tokenizer", *VALIDATION_0_2.split()]
    if not all("--valid_length" in run for run in runs):  # only the masked LM has its own length
        names.append("--row_length")
    if all("validation_digest" in run for run in runs):
        if SCORER in edited(runs):
            raise InputError(f"the runs differ in {SCORER}, which scores them; give both the same")
        if not differing(runs, ["validation_digest"]):
            return
    elif not differing(runs, names):
        return
    causes = ", ".join(differing(runs, names)) or "the code that makes the validation examples"
    raise InputError(
        f"the runs' validations score different things, so their figures do not compare. They "
        f"differ in {causes}; make that the same"
    )
