"""What transformers' classes compute, for one short document. An edited model.py is held against
this, which needs no transformers. It reads our settings and our names for the weights."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lmsprint.tasks.heads import TaskHead
from model import ModelConfig


def _rotated(x: Tensor, c: ModelConfig, kind: str) -> Tensor:
    base = (kind == "L" and c.local_rope_base) or c.rope_base
    speeds, slowed = base ** -(torch.arange(0, c.head_dim, 2).to(x) / c.head_dim), torch.ones(())
    if c.rope_kept:
        fast, slow = (2 * math.pi / wavelength for wavelength in c.rope_kept)
        slowed = ((fast - speeds) / (fast - slow)).clamp(0, 1)
    angles = torch.arange(x.shape[1])[:, None] * speeds.lerp(speeds / c.rope_factor, slowed.to(x))
    turned = torch.complex(*x.chunk(2, dim=2)) * (1j * angles).exp()
    return x if c.rope == "none" else torch.cat([turned.real, turned.imag], dim=2)


def family_logits(
    c: ModelConfig, task: TaskHead | None, weights: Mapping[str, Tensor], tokens: Tensor
) -> Tensor:
    def linear(name: str, x: Tensor, outputs: int = c.model_dim) -> Tensor:
        matrix = weights[f"{name}.weight"].view(outputs, x.shape[1])  # another size is an error
        biased = c.bias or (c.qkv_bias and name.endswith(("query", "key", "value")))
        return F.linear(x, matrix, weights[f"{name}.bias"] if biased else None)

    def norm(name: str, x: Tensor) -> Tensor:
        normalise = F.layer_norm if c.norm == "layer" else F.rms_norm
        x = normalise(x, x.shape[-1:], weights[f"{name}.weight"], eps=c.norm_eps)
        return x + weights[f"{name}.bias"] if c.norm_bias else x

    def attention(name: str, x: Tensor, kind: str) -> Tensor:
        counts = c.num_attention_heads, *[c.kv_heads or c.num_attention_heads] * 2
        q, k, v = (
            linear(f"{name}.{part}", x, n * c.head_dim).unflatten(1, (n, -1)).transpose(0, 1)
            for part, n in zip(("query", "key", "value"), counts, strict=True)
        )
        if c.qk_gain:
            q, k = norm(f"{name}.query_norm", q), norm(f"{name}.key_norm", k)
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        seen = (distance.abs() < c.window(kind)) & ((distance >= 0) | (not c.causal))
        q, k = _rotated(q, c, kind), _rotated(k, c, kind)
        heads = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return linear(f"{name}.output", heads.transpose(0, 1).flatten(1))

    def mlp(name: str, x: Tensor) -> Tensor:
        up, gated = linear(f"{name}.up", x, c.intermediate_dim), "glu" in c.mlp
        x = linear(f"{name}.gate", x, c.intermediate_dim) if gated else up
        form = "tanh" if "tanh" in c.mlp else "none"
        x = F.silu(x) if c.mlp == "swiglu" else F.gelu(x, approximate=form)
        return linear(f"{name}.down", x * up if gated else x)

    x = weights["embedding.weight"][tokens] * c.input_scale
    if c.learned_positions:
        x = x + weights["positions.weight"][c.position_offset :][: len(x)]
    if c.segments:
        second = torch.arange(len(x)) > tokens.tolist().index(c.separator_id)
        x = x + weights["segments.weight"][second * int(c.segments > 1)]
    x = norm("embedding_norm", x) if c.embedding_norm else x
    for i, kind in enumerate(c.layer_kinds):
        if c.post_norm:
            x = norm(f"blocks.{i}.attention_norm", x + attention(f"blocks.{i}.attention", x, kind))
            x = norm(f"blocks.{i}.mlp_norm", x + mlp(f"blocks.{i}.mlp", x))
            continue
        normal = norm(f"blocks.{i}.attention_norm", x) if i or c.first_norm else x
        attended = x + attention(f"blocks.{i}.attention", normal, kind)
        if c.parallel_norms != 1:
            normal = norm(f"blocks.{i}.mlp_norm", x if c.parallel_norms else attended)
        x = attended + mlp(f"blocks.{i}.mlp", normal)
    x = x if c.post_norm else norm("final_norm", x)
    if task and task.pooled:
        x = x[:1] if task.pooling == "cls" or c.bert_heads else x.mean(dim=0, keepdim=True)
    if task and c.bert_heads:
        x = linear("head_pooler", x).tanh() if task.pooled else x
    elif c.head_projection:
        x = norm("head_norm", F.gelu(linear("head_projection", x)))
    head = weights["embedding.weight" if c.tie_head and not task else "head.weight"]
    return F.linear(x * c.logit_scale, head, weights["head_bias"] if c.head_bias or task else None)
