"""The repository's shape: few files at the root, and imports that go one way."""

import ast
import subprocess
import sys
import tomllib
from importlib.util import resolve_name
from pathlib import Path

import pytest
from helpers import ROOT

ORDER = [  # a module imports only from its own line and those above
    "lmsprint",
    "ops",
    "model",
    "optim data",
    "lmsprint.text",
    "lmsprint.tasks",
    "lmsprint.hf",
    "lmsprint.training",
    "lmsprint.originals",
    "lmsprint.decoders",
    "lmsprint.mup",
    "train_mlm train_ul2 train_mup finetune finetune_decoder prepare predict",
    "lmsprint.bench",
    "bench",
]
RANKS = {part: rank for rank, line in enumerate(ORDER) for part in line.split()}
SOURCES = [path.relative_to(ROOT) for path in (*ROOT.glob("*.py"), *ROOT.glob("lmsprint/**/*.py"))]


def rank_of(name):
    """None for another project's module."""
    words = name.split(".")
    return RANKS.get(".".join(words[:2]), RANKS.get(words[0]))


def imports(source, package):
    """Wherever they stand: in a function too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (word.value for word in node.args if isinstance(word, ast.Constant))


def wrong_imports(path, source):
    """Those that go upward."""
    own = rank_of(".".join(path.with_suffix("").parts))
    found = imports(source, ".".join(path.parent.parts))
    return [name for name in found if (rank_of(name) or 0) > own]


def test_the_root_has_twelve_files_and_every_folder_has_its_rank_and_ships():
    scripts = {path.stem for path in SOURCES if len(path.parts) == 1}
    folders = {".".join(path.parent.parts) for path in SOURCES} - {""}
    assert len(scripts) <= 12 and scripts | folders == RANKS.keys()
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(shipped) == folders | {"lmsprint.scripts"}


def test_imports_go_one_way():
    found = {str(path): wrong_imports(path, (ROOT / path).read_text()) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("lmsprint/flags.py", "import ops"),
        ("data.py", "from lmsprint import text"),
        ("model.py", "def f():\n    from optim import Muon"),
        ("lmsprint/hf/weights.py", "from ..training.run import Run"),
        ("lmsprint/mup/sweep.py", "importlib.import_module('train_mup')"),
        ("train_mlm.py", "import lmsprint.bench.speed"),
    ],
)
def test_each_way_to_write_a_wrong_import_is_seen(path, source):
    assert len(wrong_imports(Path(path), source)) == 1


def test_the_speedrun_loads_at_most_8000_lines():
    code = "import sys, train_mlm; print(*sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    lines = {
        str(path): len((ROOT / path).read_text().splitlines())
        for path in SOURCES
        if ".".join(path.with_suffix("").parts).removesuffix(".__init__") in names
    }
    assert {"train_mlm.py", "model.py", "lmsprint/training/__init__.py"} <= lines.keys()
    assert sum(lines.values()) <= 8000, sorted(lines.items(), key=lambda item: -item[1])
