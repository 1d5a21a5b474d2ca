"""The source files that an export of our own architecture carries."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from lmsprint.errors import InputError, without_secrets
from lmsprint.hub import model_file
from model import Transformer

MODEL_CODE = ["model.py", "ops.py"]
CARRIED = [*MODEL_CODE, "lmsprint/tasks/heads.py", "lmsprint/hf/modeling_lmsprint.py"]
OWN_IMPORT = (
    r"^(?P<indent> *)(?P<statement>import (?P<module>(?:ops|model)(?: as \w+)?)(?= *(?:#|$))"
    r"|from (?:lmsprint\.tasks\.)?(?P<file>ops|model|heads) import (?P<names>\([^)]*\)|.*))"
)
# The exports of these releases have no probe. Each has the SHA-256 of its files, end to end.
RELEASES = {
    "0_2": "ec39d433ae13288b5bb126ee329baad05e0480e82c96c44140ec16fb37aa70a0",
    "0_1": "06da2b7158c062b0ea4cbd5a4b2363026d1ea96100cf877dcc64f7dcb174fe8e",
}


def read_source(name: str) -> str:
    """A file of `CARRIED`. The model's own are the user's copies, wherever those lie."""
    root = (
        Path(inspect.getfile(Transformer)).parent
        if name in MODEL_CODE
        else Path(__file__).parents[2]
    )
    return (root / name).read_text(encoding="utf-8")


def as_exported(code: str) -> str:
    """transformers needs the files of an export to import each other relatively. The original
    import stays as a fallback, so that a file still works when it is copied into a checkout."""

    def both_ways(found: re.Match[str]) -> str:
        relative = f"from .{found['file'] or ''} import {found['names'] or found['module']}"
        lines = "try:", f"    {relative}", "except ImportError:", f"    {found['statement']}"
        return "\n".join(found["indent"] + line for line in lines)

    return without_secrets(re.sub(rf"(?m)(?<!except ImportError:\n){OWN_IMPORT}", both_ways, code))


def _is_local(module: str) -> bool:
    """Whether no package provides it. A torch that was built from source may lie anywhere."""
    if module in (*sys.stdlib_module_names, "torch", "triton", "transformers"):
        return False
    spec = importlib.util.find_spec(module)
    places = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
    return module == "lmsprint" or bool(spec and "-packages" not in " ".join(places))


def require_self_contained() -> None:
    """Refuses any import, in a function too, that would fail where only the export is."""
    for name in CARRIED:
        others = re.sub(f"(?m){OWN_IMPORT}", r"\g<indent>pass", read_source(name))
        for node in ast.walk(ast.parse(others)):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules = [node.module]
            if any(_is_local(module.partition(".")[0]) for module in modules):
                raise InputError(
                    f"{name} has `{ast.unparse(node)}`, so its export would load nowhere else. "
                    "Move that code into ops.py and write `from ops import NAME`, or give "
                    "--export false"
                )


def _carried(name: str, file: str) -> bytes:
    return path.read_bytes() if (path := model_file(name, file)) else b""


def differing_files(name: str) -> list[str]:
    """Those of an export's model code that are not this copy's."""
    ours = {file: as_exported(read_source(file)).encode() for file in MODEL_CODE}
    return [file for file in MODEL_CODE if _carried(name, file) not in (b"", ours[file])]


def released_model_py(name: str) -> ModuleType | None:
    """An export's model.py, imported, if its code is byte for byte that of one of our releases."""
    for release, digest in RELEASES.items():
        files = MODEL_CODE + ["layers.py", "architecture.py"] * (release == "0_1")
        texts = [_carried(name, file) for file in files]
        if hashlib.sha256(b"\0".join(texts)).hexdigest() != digest:
            continue
        with TemporaryDirectory() as folder:  # so that only the bytes that were hashed can run
            for file, text in zip(files, texts, strict=True):
                Path(folder, file).write_bytes(text)
            package = ModuleType(f"lmsprint_{release}")
            package.__path__, sys.modules[package.__name__] = [folder], package
            return importlib.import_module(f"{package.__name__}.model")
    return None


def how_to_run_its_code(name: str) -> str:
    advice = " transformers runs the code that the export carries, with trust_remote_code=True."
    paths = [model_file(name, file) for file in (*MODEL_CODE, "heads.py")]
    if not all(paths):
        return advice if paths[0] else ""
    model, ops, heads = (shlex.quote(str(path)) for path in paths)
    return (
        f"{advice} To run that code here, if you trust it, run `python -m lmsprint init DIR && cp "
        f"{model} {ops} DIR && cp {heads} DIR/lmsprint/tasks`, and then the scripts in DIR."
    )
