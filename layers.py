"""The one attention, MLP and block from which every architecture is built.

Exports carry this file, so it imports nothing but torch, `architecture` and `ops`. A batch is one
flat run of T tokens. Weights are cast to the activations' dtype where they are used.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from architecture import ModelConfig
from ops import Layout, attend, grouped_product

Role = Literal["embedding", "hidden", "head", "scalar"]


class Geometry(NamedTuple):
    """What the layers of one kind share about a batch. It is made outside the compiled graph."""

    layout: Layout
    cos: Tensor  # (T, 1, head_dim / 2)
    sin: Tensor
    source_rotation: tuple[Tensor, Tensor] | None = None  # of cross-attention's keys


Geometries = dict[str, Geometry]  # by the letters of layer_pattern, and CROSS
CROSS = "X"


@dataclass
class Cache:
    """Each attention's keys and values while generating. Documents own runs of `size` slots."""

    size: int
    slots: Tensor  # (T,) where the tokens of this pass belong
    stored: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, owner: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if owner not in self.stored:
            self.stored[owner] = (
                k.new_zeros(self.size, *k.shape[1:]),
                v.new_zeros(self.size, *v.shape[1:]),
            )
        keys, values = self.stored[owner]
        return keys.index_copy_(0, self.slots, k), values.index_copy_(0, self.slots, v)


class Dropout(NamedTuple):
    embedding: float = 0.0
    residual: float = 0.0  # of what attention and MLP add to the stream
    inner: float = 0.0  # inside the MLPs, and after the final norm
    attention: float = 0.0  # of its weights
    by_depth: bool = False  # the residual rate rises from 0 in the first layer


class Context(NamedTuple):
    """What the blocks of a stack share in one pass."""

    geometry: Geometries
    embedded: Tensor  # the first block's input
    memory: Tensor | None = None  # an encoder's output
    dropout: Dropout = Dropout()
    kernels: bool = False
    cache: Cache | None = None


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(widened(x), x.shape[-1:], eps=1e-6).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).to(x.dtype)


def drop(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


class Linear(nn.Linear):
    """A matrix with a role, from which its initial values and its optimizer follow."""

    stackable = True  # with others that read the same input, into one product

    def __init__(
        self,
        inputs: int,
        outputs: int,
        role: Role = "hidden",
        zero: bool = False,
        bias: bool = False,
    ):
        self.role, self.zero = role, zero
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        bound = 0.0 if self.zero else 0.5 * (3 / self.in_features) ** 0.5  # std 0.5 / sqrt(inputs)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.weight.to(x.dtype), bias)


class Norm(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.centred, self.eps = config.norm == "layer", config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.model_dim)) if config.norm_gain else None
        self.bias = nn.Parameter(torch.zeros(config.model_dim)) if config.norm_bias else None

    def forward(self, x: Tensor) -> Tensor:
        wide, normalise = widened(x), F.layer_norm if self.centred else F.rms_norm
        gain = None if self.weight is None else self.weight.to(wide.dtype)
        normal = normalise(wide, x.shape[-1:], gain, eps=self.eps)
        return (normal if self.bias is None else normal + self.bias).to(x.dtype)


def project(x: Tensor, *maps: Linear) -> Sequence[Tensor]:
    """Several maps as one product. They stay separate parameters, for Muon to treat one by one."""
    if len(maps) == 1 or not maps[0].stackable:
        return [linear(x) for linear in maps]
    matrix = torch.cat([linear.weight.to(x.dtype) for linear in maps])
    bias = None if maps[0].bias is None else torch.cat([m.bias for m in maps]).to(x.dtype)
    return F.linear(x, matrix, bias).split([linear.out_features for linear in maps], dim=1)


class Attention(nn.Module):
    """Its methods return the heads' outputs (T, H * D), before the output map."""

    def __init__(self, config: ModelConfig, cross: bool = False):
        super().__init__()
        self.config, width, size = config, config.model_dim, config.head_dim
        heads, groups = config.num_attention_heads, config.kv_heads or config.num_attention_heads
        self.query, self.key, self.value = (
            Linear(width, count * size, bias=config.bias) for count in (heads, groups, groups)
        )
        self.output = Linear(heads * size, width, zero=True, bias=config.bias)
        mixes = config.value_residual and not cross
        self.value_mix = nn.Parameter(torch.tensor([0.5, 0.5])) if mixes else None

    def heads(self, x: Tensor, *maps: Linear) -> list[Tensor]:
        return [y.unflatten(1, (-1, self.config.head_dim)) for y in project(x, *maps)]

    def placed(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = rms_norm(x) if self.config.qk_norm else x
        return x if self.config.rope == "none" else rotate(x, cos, sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, dropout: float) -> Tensor:
        q = self.placed(q, geometry.cos, geometry.sin)
        if not self.config.scale_scores:
            q = q * self.config.head_dim**0.5
        return attend(q, k, v, geometry.layout, dropout).flatten(1)

    def forward(
        self, x: Tensor, geometry: Geometry, early_values: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor]:
        """Also returns the values (T, H, D)."""
        q, k, v = self.heads(x, self.query, self.key, self.value)
        k = self.placed(k, geometry.cos, geometry.sin)
        if self.value_mix is not None:
            earlier = v if early_values is None else early_values
            v = self.value_mix[0] * v + self.value_mix[1] * earlier
        keys, values = (k, v) if context.cache is None else context.cache.extend(self, k, v)
        return self.attend(q, keys, values, geometry, context.dropout.attention), v

    def across(self, x: Tensor, context: Context) -> Tensor:
        """To the encoder's output."""
        geometry = context.geometry[CROSS]
        stored = {} if context.cache is None else context.cache.stored
        if context.memory is None:
            k, v = stored[self]
        else:
            assert geometry.source_rotation is not None
            k, v = self.heads(context.memory, self.key, self.value)
            k = self.placed(k, *geometry.source_rotation)
            if context.cache is not None:
                stored[self] = k, v
        (q,) = self.heads(x, self.query)
        return self.attend(q, k, v, geometry, context.dropout.attention)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        width, inner, self.kind = config.model_dim, config.intermediate_dim, config.mlp
        self.up = Linear(width, inner, bias=config.bias)
        self.gate = Linear(width, inner, bias=config.bias) if "glu" in config.mlp else None
        self.down = Linear(inner, width, zero=True, bias=config.bias)

    def inputs(self) -> list[Linear]:
        return [self.up] if self.gate is None else [self.up, self.gate]

    def activate(self, *projected: Tensor) -> Tensor:
        x = projected[-1]
        if self.kind == "relu2":
            x = F.relu(x).square()
        elif self.kind == "swiglu":
            x = F.silu(x)
        else:
            x = F.gelu(x, approximate="tanh" if "tanh" in self.kind else "none")
        return x if self.gate is None else projected[0] * x

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        inner = self.activate(*project(x, *self.inputs()))
        return self.down(drop(inner, context.dropout.inner)), None


class Experts(nn.Module):
    """Each token visits its best few MLPs, however many others choose the same."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.topk, self.width_ratio = config.topk_experts, config.width_ratio
        # Not Muon's: an orthogonal update would move every expert's logit equally far.
        self.router = Linear(config.model_dim, config.num_experts, role="scalar")
        self.experts: Any = nn.ModuleList(MLP(config) for _ in range(config.num_experts))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """Also returns the router's logits (T, experts)."""
        logits = self.router(widened(x)) / self.width_ratio  # to muP, a router is a head
        gates, chosen = logits.softmax(dim=1).topk(self.topk, dim=1)
        if self.topk > 1:  # a lone gate would become 1, and leave the router with no gradient
            gates = gates / gates.sum(dim=1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)  # visits, by expert
        numbers = torch.arange(len(self.experts), device=x.device)
        ends = (chosen.flatten() <= numbers[:, None]).sum(dim=1, dtype=torch.int32)
        ups = torch.cat([m.weight.to(x.dtype) for expert in self.experts for m in expert.inputs()])
        ups, first = ups.unflatten(0, (len(self.experts), -1)), self.experts[0]
        downs = torch.stack([expert.down.weight.to(x.dtype) for expert in self.experts])

        inner = grouped_product(x.index_select(0, order // self.topk), ups, ends, context.kernels)
        inner = drop(first.activate(*inner.chunk(len(first.inputs()), 1)), context.dropout.inner)
        outputs = grouped_product(inner, downs, ends, context.kernels)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, (-1, self.topk))
        return (outputs * gates[..., None]).sum(dim=1).to(x.dtype), logits


class Block(nn.Module):
    def __init__(self, config: ModelConfig, index: int):
        super().__init__()
        self.kind, self.parallel = config.layer_kinds[index], config.parallel_norms > 0
        self.depth = index / max(1, config.num_layers - 1)
        self.input_mix = nn.Parameter(torch.tensor([1.0, 0.0])) if config.input_mix else None
        self.attention_norm = Norm(config) if index or config.first_norm else nn.Identity()
        self.attention = Attention(config)
        self.cross_norm = Norm(config) if config.encoder_layers else None
        self.cross = Attention(config, cross=True) if config.encoder_layers else None
        self.mlp_norm = Norm(config) if config.parallel_norms != 1 else None
        self.mlp = Experts(config) if config.num_experts > 1 else MLP(config)

    def forward(
        self, x: Tensor, context: Context, early_values: Tensor | None, keep: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the stream, the attention's values, and a router's logits."""
        if self.input_mix is not None:
            x = self.input_mix[0] * x + self.input_mix[1] * context.embedded
        dropout, attention = context.dropout, self.attention
        rate = dropout.residual * self.depth if dropout.by_depth else dropout.residual
        normal = self.attention_norm(x)
        heads, values = attention(normal, context.geometry[self.kind], early_values, context)
        if self.cross is not None and self.cross_norm is not None:
            x = x + drop(attention.output(heads), rate)
            heads, attention = self.cross.across(self.cross_norm(x), context), self.cross
        if keep is not None:  # past the last attention, only the positions that are scored matter
            x, heads = x.index_select(0, keep), heads.index_select(0, keep)
        attended = x + drop(attention.output(heads), rate)
        if self.mlp_norm is not None:
            normal = self.mlp_norm(x if self.parallel else attended)
        elif keep is not None:
            normal = normal.index_select(0, keep)
        change, routing = self.mlp(normal, context)
        return attended + drop(change, rate), values, routing


class NeighbourMix(nn.Module):
    """Adds a linear map of the nearest tokens, so that a masked one starts out knowing them."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.reach = config.neighbours
        self.maps = Linear((2 * self.reach + 1) * config.model_dim, config.model_dim)

    def forward(self, x: Tensor, doc_start: Tensor, doc_stop: Tensor) -> Tensor:
        index = torch.arange(len(x), device=x.device)
        padded = F.pad(x, (0, 0, self.reach, self.reach))
        shifted = []
        for shift in range(-self.reach, self.reach + 1):
            inside = (index + shift >= doc_start) & (index + shift < doc_stop)
            shifted.append(padded[self.reach + shift :][: len(x)] * inside[:, None])
        return x + self.maps(torch.cat(shifted, dim=1))
