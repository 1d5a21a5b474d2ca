"""What one rank's step would cost on an H100, counted from its CUDA code, with no GPU.

    python bench.py roofline
    python bench.py roofline --recipe ul2 -- --num_experts 4

Flags after `--` are the recipe's, whose preset is `gpu`. Every time is an estimate: each kernel is
taken to run at 798 TFLOP/s or 3.0 TB/s, and each of ours to beat its reference. It needs g++.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import ops
from lmsprint.bench.h100 import build_stand_in
from lmsprint.errors import InputError, RunError, say
from lmsprint.files import read_json
from lmsprint.flags import Positive
from lmsprint.text.flags import DataFlags

KNOWN_TORCH = "2.11", "2.13", "2.14"
WORKER = """
import sys
from lmsprint.bench.h100 import pretend
pretend(sys.argv[1])
from lmsprint.bench.step_count import main
main(*sys.argv[2:])
"""
HOST_WORKER = "import sys; from lmsprint.bench.host import main; main(*sys.argv[1:])"


@dataclass(frozen=True)
class Roofline:
    recipe: Literal["mlm", "ul2", "mup", "gpt", "finetune"] = "mlm"  # mup and gpt are the same
    ranks: Positive[int] = 8  # that share the step
    assemble: bool = True  # build each Triton kernel, to find spills; it takes a minute or two
    kernels_shown: int = 12  # of the costliest
    host: bool = False  # also time the Python of the masked LM's step, with kernels that do nothing


def roofline(flags: Roofline, words: Sequence[str]) -> list[dict[str, Any]]:
    """The last row has the totals. The count patches torch, so it has a process of its own."""
    if not (shutil.which("g++") and importlib.util.find_spec("triton")):
        raise InputError("the roofline needs g++ and Triton, which runs on Linux; install both")
    if flags.host and (flags.recipe != "mlm" or words):
        raise InputError("--host times the masked LM's gpu preset only; drop the recipe's flags")
    known = ".".join(torch.__version__.split(".")[:2]) in KNOWN_TORCH
    unknown = (
        f"the roofline patches torch's private names, and knows torch {', '.join(KNOWN_TORCH)}, "
        f"not {torch.__version__}"
    )
    if not known:
        say(f"warning: {unknown}; it may fail or miscount")
    with tempfile.TemporaryDirectory() as folder:
        paths = {
            "LD_LIBRARY_PATH": [Path(torch.__file__).with_name("lib")],
            "PYTHONPATH": [Path(ops.__file__).parent, Path(__file__).parents[2]],
        }
        env = os.environ | {
            name: os.pathsep.join([*map(str, first), *filter(None, [os.environ.get(name)])])
            for name, first in paths.items()
        }
        env |= dict(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="0", TORCHINDUCTOR_CACHE_DIR=folder)
        stand_in, job = build_stand_in(DataFlags().cache), json.dumps(vars(flags))
        command = [sys.executable, "-P", "-c", WORKER, str(stand_in), folder, job, *words]
        status = subprocess.run(command, env=env, check=False).returncode
        if status == 0 and flags.host:
            command = [sys.executable, "-P", "-c", HOST_WORKER, folder, str(flags.ranks)]
            status = subprocess.run(command, env=env, check=False).returncode
        if status == 0 and (rows := Path(folder, "rows.json")).exists():
            *tables, figures = read_json(rows)
            say(f"estimates for one of {flags.ranks} H100s, from torch {torch.__version__}")
            return [*tables, figures | (read_json(Path(folder, "host.json")) if flags.host else {})]
    if status in (0, 2):  # it has given its help, or said what is wrong with the recipe's flags
        sys.exit(status)
    cure = "" if known else f": {unknown}. Run it in an environment with one of those"
    raise RunError(f"the step could not be counted{cure}")
