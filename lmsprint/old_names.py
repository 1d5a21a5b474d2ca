"""Release 0.1 kept every module at the root. Its imports still work, through this table."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "architecture": "model",
    "bench_classify": "lmsprint.bench.classify",
    "bench_compare": "lmsprint.bench.compare",
    "bench_gpu": "lmsprint.bench.gpu",
    "bench_input": "lmsprint.bench.input_path",
    "bench_instruction": "lmsprint.bench.instruction",
    "bench_race": "lmsprint.bench.race",
    "bench_speed": "lmsprint.bench.speed",
    "chat": "lmsprint.text.chat",
    "checkpoint": "lmsprint.training.checkpoint",
    "contestants": "lmsprint.bench.contestants",
    "contestants_gpt": "lmsprint.bench.contestants_gpt",
    "contestants_ul2": "lmsprint.bench.contestants_ul2",
    "conversations": "lmsprint.text.conversations",
    "corpus": "lmsprint.text.corpus",
    "decoder_start": "lmsprint.decoders.start",
    "decoder_steps": "lmsprint.decoders.steps",
    "decoder_tasks": "lmsprint.decoders.base",
    "decoder_tokenizer": "lmsprint.decoder_tokenizer",
    "denoisers": "lmsprint.tasks.denoisers",
    "docstrings": "lmsprint.text.offline_prose",
    "errors": "lmsprint.errors",
    "examples": "lmsprint.tasks.examples",
    "exports": "lmsprint.hf.exports",
    "families": "lmsprint.hf.families",
    "finetune_start": "lmsprint.training.finetune_start",
    "flags": "lmsprint.flags",
    "folder": "lmsprint.training.folder",
    "generation": "lmsprint.tasks.generation",
    "hf": "lmsprint.hf.loading",
    "hub": "lmsprint.hub",
    "labelled": "lmsprint.text.labelled",
    "layers": "model",
    "lora": "lmsprint.decoders.lora",
    "megatron": "lmsprint.text.megatron",
    "megatron_flags": "lmsprint.decoders.megatron_flags",
    "memory": "lmsprint.decoders.memory",
    "model_card": "lmsprint.hf.model_card",
    "modeling_lmsprint": "lmsprint.hf.modeling_lmsprint",
    "modernbert": "lmsprint.hf.modernbert",
    "mu_scaling_flags": "lmsprint.training.mu_scaling_flags",
    "mup_check": "lmsprint.mup.check",
    "mup_fit": "lmsprint.mup.fit",
    "mup_sweep": "lmsprint.mup.sweep",
    "mup_tools": "lmsprint.mup.commands",
    "next_token": "lmsprint.tasks.next_token",
    "pairs": "lmsprint.tasks.pairs",
    "parallel": "lmsprint.decoders.parallel",
    "pretraining": "lmsprint.training.pretraining",
    "questions": "lmsprint.text.questions",
    "readers": "lmsprint.text.readers",
    "reports": "lmsprint.mup.reports",
    "run": "lmsprint.training.run",
    "runtime": "lmsprint.devices",
    "saved_datasets": "lmsprint.text.saved_datasets",
    "sharded_adamw": "lmsprint.decoders.sharded_adamw",
    "sharded_run": "lmsprint.decoders.sharded_run",
    "shards": "data",
    "stage": "lmsprint.decoders.stage",
    "student": "lmsprint.t_distribution",
    "tables": "lmsprint.text.tables",
    "task_classify": "lmsprint.tasks.classify",
    "task_gpt": "lmsprint.decoders.gpt",
    "task_instruction": "lmsprint.decoders.instruction",
    "task_qa": "lmsprint.tasks.qa",
    "task_seq2seq": "lmsprint.tasks.seq2seq",
    "tasks": "lmsprint.tasks.base",
    "tokenizer": "lmsprint.tokenizer",
    "tokenizing": "lmsprint.text.to_shards",
    "trackers": "lmsprint.training.trackers",
    "trainer_flags": "lmsprint.training.trainer_flags",
    "validation": "lmsprint.tasks.validation",
    "validation_decoder": "lmsprint.decoders.validation",
    "validation_ul2": "lmsprint.tasks.validation_ul2",
    "warmup": "lmsprint.training.warmup",
    "weights": "lmsprint.hf.weights",
}
# Where the names went that left a module.
MOVED = {
    "checkpoint": "lmsprint.files",
    "weights": "lmsprint.hub",
    "tasks": "lmsprint.text.labelled",
    "predict": "lmsprint.tasks.masks",
    "optim": "lmsprint.training.optimizer_flags",
}


def moved_from(old: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(import_module(MOVED[old]), name)

    return find


class Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = sys.modules[module.__name__] = import_module(MODULES[module.__name__])
        if module.__name__ in MOVED:
            vars(new)["__getattr__"] = moved_from(module.__name__)
