"""Runs one document through an export in transformers. It imports nothing of ours, since it also
runs as a script, in a process that cannot see the checkout."""

import json
import sys
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor


def transformers_logits(theirs: Any, tokens: Tensor, **inputs: Tensor) -> Tensor:
    """As `document_logits`, for a model that transformers has built."""
    out = theirs(tokens[None], **{name: value[None] for name, value in inputs.items()})
    return out.logits[0] if "logits" in out else torch.cat(out[:2]).T


@torch.no_grad()
def export_logits(folder: str, head: str, tokens: Tensor) -> Tensor:
    import transformers

    transformers.logging.disable_progress_bar()
    auto = getattr(transformers, f"AutoModel{head}")
    loaded = auto.from_pretrained(folder, trust_remote_code=True).float()
    targets = {"decoder_input_ids": tokens} if head == "ForSeq2SeqLM" else {}
    return transformers_logits(loaded, tokens, **targets)


if __name__ == "__main__":
    sys.modules["lmsprint"] = None  # type: ignore[assignment]  # so that importing it fails
    folder, head, tokens = json.load(sys.stdin)
    save_file({"logits": export_logits(folder, head, torch.tensor(tokens)).contiguous()}, "logits")
