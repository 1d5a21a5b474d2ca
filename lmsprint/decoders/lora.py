"""LoRA: the released weights stay as they are, and each block's matrix gains one of low rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmsprint.decoders.stage import VOCAB_ROWS, Stage
from lmsprint.errors import InputError
from lmsprint.hf.added import added_names
from model import Linear


@dataclass(frozen=True)
class LoraFlags:
    lora_rank: int = 0  # train only a change of this rank to each matrix; 0 trains everything
    lora_alpha: float | None = None  # the change is scaled by this over the rank; by default by 2

    def __post_init__(self) -> None:
        if self.lora_alpha is not None and not (self.lora_alpha and self.lora_rank):
            raise InputError("--lora_alpha must be greater than 0, and needs --lora_rank")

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
        narrow = F.linear(x, self.lora_in.to(x.dtype))
        return super().forward(x).addmm(narrow, self.lora_out.to(x.dtype).T, alpha=self.scale)


def add_lora(stage: Stage, flags: LoraFlags, tuned_ids: Sequence[int], frozen: torch.dtype) -> None:
    """The rows of `tuned_ids` and added parameters train in full, as they have nothing to adapt."""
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
