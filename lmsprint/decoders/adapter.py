"""What LoRA has learned, as an adapter that PEFT puts on the base model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmsprint.decoders.lora import LoraLinear
from lmsprint.decoders.stage import VOCAB_ROWS, Stage
from lmsprint.files import save_tensors, write_json
from lmsprint.hf.weights import Naming
from lmsprint.hub import required_file

PREFIX = "base_model.model."  # PEFT's, before the base's own names


def gather_adapter(
    stage: Stage, naming: Naming, fetch: Callable[[str, torch.Size], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors and settings. All ranks call this. Where a family stacks queries, keys and values
    in one matrix, their three changes are one of three times the rank."""
    tensors, ranks, alphas, tuned = {}, {}, {}, []
    for theirs, ours in naming.table.items():
        module = theirs.removesuffix(".weight")
        owners = [name.removesuffix(".weight") for name in ours if name.endswith(".weight")]
        if ours[0] in VOCAB_ROWS and stage.tuned_ids:
            rows = fetch(ours[0], naming.shapes[ours[0]])[list(stage.tuned_ids)]
            tensors[f"{PREFIX}{module}.token_adapter.trainable_tokens_delta"] = rows
            tuned.append(module)
        elif owners and isinstance(lora := stage.get_submodule(owners[0]), LoraLinear):
            ins, outs = (
                [
                    fetch(name, stage.get_parameter(name).shape)
                    for name in (f"{x}.{side}" for x in owners)
                ]
                for side in ("lora_in", "lora_out")
            )
            blocks = torch.block_diag(*outs).split([len(out) for out in outs])
            tensors[f"{PREFIX}{module}.lora_A.weight"] = torch.cat(ins)
            tensors[f"{PREFIX}{module}.lora_B.weight"] = naming.stacked(list(blocks))
            last = module.rpartition(".")[2]
            ranks[last] = sum(map(len, ins))
            alphas[last] = ranks[last] * lora.scale
    rank = min(ranks.values())
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": list(ranks),
        "r": rank,
        "lora_alpha": min(alphas.values()),
        "rank_pattern": {name: ranks[name] for name in ranks if ranks[name] != rank},
        "alpha_pattern": {name: alphas[name] for name in ranks if ranks[name] != rank},
        "fan_in_fan_out": naming.family.transposed,
        "trainable_token_indices": {name: list(stage.tuned_ids) for name in tuned} or None,
    }
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, settings


def write_adapter(
    folder: Path, base_model: str, tensors: dict[str, Tensor], settings: dict[str, Any]
) -> None:
    if Path(base_model).expanduser().exists():  # which may be a run's folder
        base_model = str(required_file(base_model, "config.json").parent.resolve())
    folder.mkdir(exist_ok=True)
    save_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    write_json(folder / "adapter_config.json", settings | {"base_model_name_or_path": base_model})
