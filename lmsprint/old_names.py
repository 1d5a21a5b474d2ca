"""Release 0.1 kept every module at the root. Its imports still work, through these tables.

An installed copy of this file runs whenever Python starts, so it imports next to nothing."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from os.path import dirname, isfile, join, samefile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A folder, a prefix that its modules had at the root, and their names.
FOLDERS = [
    ("lmsprint", "", "decoder_tokenizer errors flags hub tokenizer"),
    ("lmsprint.bench", "bench_", "compare gpu race speed"),
    ("lmsprint.decoders", "", "lora megatron_flags memory parallel sharded_adamw sharded_run"),
    ("lmsprint.decoders", "", "stage"),
    ("lmsprint.decoders", "decoder_", "start steps"),
    ("lmsprint.decoders", "task_", "gpt instruction"),
    ("lmsprint.hf", "", "exports families model_card modeling_lmsprint weights"),
    ("lmsprint.mup", "", "reports"),
    ("lmsprint.mup", "mup_", "check fit sweep"),
    ("lmsprint.tasks", "", "denoisers examples generation next_token pairs"),
    ("lmsprint.tasks", "", "validation validation_ul2"),
    ("lmsprint.tasks", "task_", "classify qa seq2seq"),
    ("lmsprint.text", "", "chat conversations corpus labelled megatron questions readers"),
    ("lmsprint.text", "", "saved_datasets tables"),
    ("lmsprint.training", "", "checkpoint finetune_start folder pretraining run trackers warmup"),
    ("lmsprint.training", "", "mu_scaling_flags trainer_flags"),
]
RENAMED = {
    "architecture": "model",
    "bench_classify": "lmsprint.bench.finetuning",
    "bench_input": "lmsprint.bench.input_path",
    "bench_instruction": "lmsprint.bench.finetuning",
    **dict.fromkeys(["contestants", "contestants_gpt", "contestants_ul2"], "lmsprint.bench.peers"),
    "decoder_tasks": "lmsprint.decoders.base",
    "docstrings": "lmsprint.text.offline_prose",
    "hf": "lmsprint.hf.loading",
    "layers": "model",
    "modernbert": "lmsprint.hf.families",
    "mup_tools": "lmsprint.mup.commands",
    "runtime": "lmsprint.devices",
    "shards": "data",
    "student": "lmsprint.t_distribution",
    "tasks": "lmsprint.tasks.base",
    "tokenizing": "lmsprint.text.to_shards",
    "validation_decoder": "lmsprint.decoders.validation",
}
MODULES = RENAMED | {
    prefix + name: f"{folder}.{name}" for folder, prefix, names in FOLDERS for name in names.split()
}
# A module as 0.1 called it, public names that have left it, and where they are now.
MOVED = [
    ("checkpoint", "atomically lock locked read_json save_tensors write_json", "lmsprint.files"),
    ("checkpoint", "MAX_JSON_BYTES", "lmsprint.files"),
    ("checkpoint", "RunError", "lmsprint.errors"),
    ("contestants", "median_and_range peak_bytes seconds", "lmsprint.bench.measure"),
    ("contestants", "SCORED_ROWS Ul2Scorer score", "lmsprint.bench.race"),
    ("conversations", "ROLES", "lmsprint.text.messages"),
    ("corpus", "DEFAULT_BPE_SIZE default_tokenizer token_stream", "lmsprint.text.raw_text"),
    ("corpus", "CACHE_VERSION", "lmsprint.text.cache"),
    ("corpus", "find_corpus_files", "lmsprint.text.sources"),
    ("modeling_lmsprint", "Block", "model"),
    ("optim", "FOR_TUNING check_optimizer_flags gentle_rate", "lmsprint.training.optimizer_flags"),
    ("optim", "for_trained_weights widened_under_mup", "lmsprint.training.optimizer_flags"),
    ("predict", "best_tokens fill_masks show_filled_masks", "lmsprint.tasks.masks"),
    ("predict", "unpadded_batch", "model"),
    ("readers", "NOT_DATA RAW_SUFFIXES find_files without_validation", "lmsprint.text.paths"),
    ("readers", "import_pyarrow", "lmsprint.text.arrow"),
    ("readers", "TEXT_FIELDS without_surrogates", "lmsprint.text.fields"),
    ("tables", "SPLIT_WORDS split_of", "lmsprint.text.paths"),
    ("tasks", "Signed require_positive", "lmsprint.flags"),
    ("tasks", "TableFlags", "lmsprint.text.tables"),
    ("tasks", "TaskFlags count", "lmsprint.text.labelled"),
    ("warmup", "relative_error", "lmsprint.training.trials"),
    ("weights", "model_file required_file", "lmsprint.hub"),
]


def moved_from(old: str) -> Any:
    """The `__getattr__` that finds what has left a module. A root file must set it itself."""
    here = MODULES.get(old, old)
    rows = [row for row in MOVED if MODULES.get(row[0], row[0]) == here]
    homes = {name: home for _, names, home in rows for name in names.split()}

    def find(name: str) -> Any:
        if name == "__all__":  # for `import *`
            return [name for name in vars(import_module(here)) | homes if name[0] != "_"]
        if name not in homes:
            raise AttributeError(f"module {here!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return find


def load(old: str, tree: str) -> Any:
    new = MODULES[old]
    if isfile(file := join(tree, f"{new}.py")):  # a user's model.py or data.py must not answer
        first: Any = PathFinder.find_spec(new)
        new = new if samefile(first.origin, file) else f"lmsprint.scripts.{new}"
    module = import_module(new)
    vars(module).setdefault("__getattr__", moved_from(old))
    return module


def is_tree(folder: str) -> bool:
    """A checkout, a folder of `lmsprint init`, or a wheel's scripts."""
    return all(isfile(join(folder, name)) for name in ("model.py", "ops.py")) and any(
        isfile(join(folder, package, "old_names.py")) for package in ("lmsprint", "..")
    )


class Finder:
    """Answers as if each old name were still a file in every tree, and nowhere else."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.rpartition(".")
        if name == "lmsprint.scripts" and is_tree(root := dirname(path[0])):  # as in a wheel
            scripts = ModuleSpec(name, None)
            scripts.submodule_search_locations = [root]
            return scripts
        if package == "lmsprint.scripts" and path[0] not in sys.path:
            sys.path.append(path[0])  # the package imports the root files by their bare names
        if old not in MODULES or package not in ("", "lmsprint.scripts"):
            return None
        for folder in (entry for entry in path or sys.path if isinstance(entry, str)):
            found = PathFinder.find_spec(name, [folder])
            if found and found.loader:  # a folder without __init__.py has none, and loses
                break
            if is_tree(folder):
                return ModuleSpec(name, self, loader_state=(old, folder))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        # The tree's own tables count, not those of an installed copy of this file.
        own = import_module("lmsprint.old_names")
        sys.modules[module.__name__] = own.load(*module.__spec__.loader_state)


def install() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Finder())
