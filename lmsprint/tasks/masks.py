"""Filling a masked LM's masks."""

import math
import re
from typing import Any

import numpy as np
import torch

from lmsprint.errors import InputError, say
from lmsprint.tokenizer import Tokenizer
from model import Transformer, unpadded_batch


@torch.no_grad()
def best_tokens(
    model: Transformer, tokenizer: Tokenizer, ids: np.ndarray, top_k: int
) -> list[list[tuple[int, float]]]:
    """For each mask in a framed document, the likeliest ordinary tokens and their scores."""
    if 0 < (limit := model.config.learned_positions) < len(ids):
        raise InputError(f"the text has {len(ids):,} tokens, and this model reads {limit}; cut it")
    device = model.embedding.weight.device
    tokens = torch.from_numpy(ids).to(device)
    batch = unpadded_batch(tokens, torch.tensor([len(ids)], device=device))
    hidden = model(batch, keep=(tokens == tokenizer.mask).nonzero()[:, 0])
    ordinary = tokenizer.ordinary_ids
    scores, ranks = (
        model.logits(hidden).softmax(dim=1).cpu()[:, ordinary].topk(min(top_k, len(ordinary)))
    )
    return [
        list(zip(*pair, strict=True))
        for pair in zip(ordinary[ranks.numpy()].tolist(), scores.tolist(), strict=True)
    ]


def fill_masks(model: Transformer, tokenizer: Tokenizer, text: str, top_k: int) -> dict[str, Any]:
    # A mask swallows the space before it, since a word's token includes that space.
    first, *rest = re.split(rf" ?(?:\[MASK\]|{re.escape(tokenizer.special['mask'])})", text)
    pieces = [tokenizer.encode(first)]
    for part in rest:
        pieces += [np.array([tokenizer.mask]), tokenizer.encode(part)]
    ids = np.concatenate(pieces).astype(np.int64)
    masks = best_tokens(model, tokenizer, tokenizer.frame(ids), top_k) if rest else []
    ids[ids == tokenizer.mask] = [candidates[0][0] for candidates in masks]
    return {
        "input": text,
        "text": tokenizer.decode(ids) if rest else text,
        "masks": [
            [{"token": tokenizer.decode([i]), "id": i, "score": score} for i, score in best]
            for best in masks
        ],
    }


def show_filled_masks(model: Transformer, tokenizer: Tokenizer, rows: np.ndarray) -> None:
    """The starts of a few framed rows, each with one word hidden."""
    say("filling masks in validation text:")
    for row in rows[:: math.ceil(len(rows) / 4)]:
        ids = row[1:][: np.append(tokenizer.is_ordinary[row[1:]], False).argmin()][:24].astype(
            np.int64
        )
        words = [
            i
            for i in range(len(ids) // 2, len(ids))
            if tokenizer.decode(ids[i : i + 1]).strip().isalpha()
        ]
        for at in words[:1]:
            truth, ids[at] = tokenizer.decode(ids[at : at + 1]), tokenizer.mask
            (best,) = best_tokens(model, tokenizer, tokenizer.frame(ids), top_k=3)
            guesses = ", ".join(f"{tokenizer.decode([i])!r} {score:.0%}" for i, score in best)
            say(f"  {tokenizer.decode(ids)!r}\n    -> {guesses} (it was {truth!r})")
