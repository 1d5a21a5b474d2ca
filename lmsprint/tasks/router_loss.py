"""The auxiliary losses of a mixture of experts: load balancing and the router z-loss (ST-MoE, Zoph
et al., 2022)."""

import torch
from torch import Tensor

from model import Batch, ModelConfig


def router_loss(logits: Tensor, topk: int, row: Tensor, row_weight: Tensor) -> Tensor:
    """`logits` (layers, T, experts) are the encoder's or the decoder's. Each row of text has its
    own loss, so that the sum does not depend on how rows are batched."""
    experts = logits.shape[2]
    chosen = torch.zeros_like(logits).scatter(2, logits.topk(topk, dim=2).indices, 1.0)
    z = logits.logsumexp(dim=2, keepdim=True).square()
    each = torch.cat([chosen, logits.softmax(dim=2), z, torch.ones_like(z)], dim=2)
    sums = each.new_zeros(len(each), len(row_weight), each.shape[2]).index_add(1, row, each)
    load, probs, z = (sums[..., :-1] / sums[..., -1:].clamp(min=1)).split(experts, dim=2)
    # Layer by layer: pooled, layers that each collapse onto another expert would look balanced.
    return (experts * ((load * probs).sum(dim=2) + z[..., 0]).mean(dim=0) * row_weight).sum()


def routers_gradient(config: ModelConfig, logits: list[Tensor], batch: Batch) -> Tensor:
    """Zero, so that the logged loss stays cross-entropy, but with the gradient of
    `router_loss` in encoder and decoder. `logits` has each router's, the encoder's first."""
    rows, split, topk = batch.encoder_input, config.encoder_layers, config.topk_experts
    assert rows is not None
    loss = router_loss(torch.stack(logits[:split]), topk, rows.source_row, rows.row_weight)
    loss = loss + router_loss(torch.stack(logits[split:]), topk, rows.row, rows.row_weight)
    return loss - loss.detach()
