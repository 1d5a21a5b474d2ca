"""LoRA (Hu et al., 2021): the base model's weights are frozen, and each block's matrix gains a
low-rank update. The updates are exported merged into the weights, and as an adapter for PEFT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmsprint.decoders.stage import VOCAB_ROWS, Stage
from lmsprint.flags import Positive
from lmsprint.hf.added import added_names
from lmsprint.hf.weights import Naming
from model import Linear

PEFT_PREFIX = "base_model.model."  # PEFT puts this before the base model's parameter names


@dataclass(frozen=True)
class LoraFlags:
    lora_rank: int = 0  # LoRA: train only updates of this rank; 0 trains all weights
    lora_alpha: Positive[float | None] = None  # over the rank, LoRA's scale; by default that is 2

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0


class LoraLinear(Linear):
    stackable = False

    def __init__(self, base: Linear, rank: int, scale: float):
        super().__init__(base.in_features, base.out_features)
        self.weight, self.bias, self.scale = base.weight, base.bias, scale
        self.lora_in = nn.Parameter(torch.empty(rank, base.in_features))
        self.lora_out = nn.Parameter(torch.empty(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        low_rank = F.linear(x, self.lora_in.to(x.dtype))
        return super().forward(x).addmm(low_rank, self.lora_out.to(x.dtype).T, alpha=self.scale)


def add_lora(stage: Stage, flags: LoraFlags, tuned_ids: Sequence[int], frozen: torch.dtype) -> None:
    """The embeddings of `tuned_ids`, and parameters that an edit adds, are trained in full."""
    added = added_names(stage)
    for param in (param for name, param in stage.named_parameters() if name not in added):
        param.requires_grad_(False).data = param.data.to(frozen)
    with torch.device("meta"):
        for name, module in list(stage.blocks.named_modules()):
            if isinstance(module, Linear) and not module.weight.requires_grad:
                stage.blocks.set_submodule(
                    name, LoraLinear(module, flags.lora_rank, flags.lora_scale)
                )
        stage.tuned_ids = tuned_ids
        for name in ("embedding", "head") if tuned_ids else ():
            if getattr(stage, name) is not None:
                stage.tuned_rows[name] = torch.empty(len(tuned_ids), stage.config.model_dim)


def merged(stage: Stage, name: str, whole: Callable[[str], Tensor]) -> Tensor:
    """A parameter, with whatever LoRA has learned for it."""
    value, owner = whole(name).float(), name.removesuffix(".weight")
    if name in VOCAB_ROWS and owner in stage.tuned_rows:
        ids = torch.tensor(stage.tuned_ids, device=value.device)
        return value.index_add(0, ids, whole(f"tuned_rows.{owner}"))
    if owner != name and isinstance(module := stage.get_submodule(owner), LoraLinear):
        factors = whole(f"{owner}.lora_out"), whole(f"{owner}.lora_in")
        return value.addmm(*factors, alpha=module.scale)
    return value


def gather_adapter(
    stage: Stage, naming: Naming, fetch: Callable[[str, torch.Size], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The adapter's tensors and settings. All ranks call this. Where a family stacks queries, keys
    and values in one matrix, their three updates become one of three times the rank."""

    def whole(name: str) -> Tensor:
        return fetch(name, stage.get_parameter(name).shape)

    tensors, ranks, alphas, tuned = {}, {}, {}, []
    for theirs, ours in naming.table.items():
        module = theirs.removesuffix(".weight")
        owners = [name.removesuffix(".weight") for name in ours if name.endswith(".weight")]
        if ours[0] in VOCAB_ROWS and stage.tuned_ids:
            rows = fetch(ours[0], naming.shapes[ours[0]])[list(stage.tuned_ids)]
            tensors[f"{PEFT_PREFIX}{module}.token_adapter.trainable_tokens_delta"] = rows
            tuned.append(module)
        elif owners and isinstance(lora := stage.get_submodule(owners[0]), LoraLinear):
            ins = [whole(f"{owner}.lora_in") for owner in owners]
            outs = [whole(f"{owner}.lora_out") for owner in owners]
            blocks = torch.block_diag(*outs).split([len(out) for out in outs])
            tensors[f"{PEFT_PREFIX}{module}.lora_A.weight"] = torch.cat(ins)
            tensors[f"{PEFT_PREFIX}{module}.lora_B.weight"] = naming.stacked(list(blocks))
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
