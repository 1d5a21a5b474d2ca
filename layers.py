"""The one configuration, attention, MLP and block from which every architecture is built.

Exports carry this file, so it imports nothing but torch and `ops`. A batch is one flat run of
T tokens. Weights stay in fp32 and are cast to the activations' dtype where they are used.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ops import Layout, attend, grouped_product

Role = Literal["embedding", "hidden", "head", "scalar"]


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are KBERT's architecture."""

    vocab_size: int = 50432  # set from the tokenizer
    num_layers: int = 20  # blocks of attention and MLP
    model_dim: int = 768  # width of the residual stream
    num_attention_heads: int = 6  # must divide model_dim into heads of a multiple of 4
    head_size: int | None = None  # of each head, in place of that quotient
    kv_heads: int | None = None  # fewer heads of keys and values, each shared by a group of queries
    scale_scores: bool = True  # divide attention's scores by the root of the head's size
    intermediate_dim: int = 2048  # width of the MLP
    mlp: Literal["relu2", "gelu", "geglu"] = "relu2"  # squared ReLU, GELU, or gated GELU
    num_experts: int = 1  # MLPs in a block, among which a router chooses
    topk_experts: int = 1  # that each token visits
    causal: bool = False  # tokens see only those before them
    encoder_layers: int = 0  # of an encoder, to which the --num_layers causal ones attend
    encoder_pattern: str | None = None  # its own --layer_pattern
    layer_pattern: str = "G"  # repeated over the layers: L is local, G is global
    local_window: int = 65  # a local layer sees tokens fewer than this many places away
    global_window: int = 8192  # the same for a global layer
    rope: Literal["half", "whole"] = "half"  # how much of each head rotates
    rope_base: float = 1024.0  # the slowest rotation turns one radian in about this many tokens
    local_rope_base: float | None = None  # another base for the local layers
    norm: Literal["rms", "layer"] = "rms"  # a layer norm also subtracts the mean
    norm_gain: bool = False  # norms end in a learned gain
    norm_eps: float = 1e-6  # added to their variance
    embedding_norm: bool = True  # the embedding is normalised
    first_norm: bool = True  # the first attention has a norm, though the embedding may have one
    qk_norm: bool = True  # each head's queries and keys are normalised
    input_mix: bool = True  # each block starts from a learned mix of its input and the embedding
    value_residual: bool = True  # the last quarter of the layers mix in the first quarter's values
    unet: bool = True  # the second half of the layers add the first half's outputs, mirrored
    neighbours: int = 0  # mix this many embeddings on each side into every token's input
    logit_softcap: float = 15.0  # logits stay within plus and minus this; 0 turns it off
    scale_logits: bool = False  # divide them by the root of model_dim
    init: Literal["uniform", "t5"] = "uniform"  # uniform starts each block's outputs at zero
    tie_head: bool = True  # the head shares the embedding's weights
    head_projection: bool = False  # a linear map and a norm before the head
    head_gelu: bool = False  # and a GELU between those two
    head_bias: bool = False  # a bias on the logits, which starts at the tokens' log-frequencies

    def __post_init__(self) -> None:
        sizes = "num_layers", "model_dim", "num_attention_heads", "intermediate_dim", "rope_base"
        more = "norm_eps", "head_size", "kv_heads", "num_experts", "topk_experts"
        for name in (*sizes, "local_window", "global_window", "local_rope_base", *more):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise ValueError(f"--{name} must be positive, not {getattr(self, name)}")
        if (self.head_size or 0) % 4:
            raise ValueError(f"--head_size must be a multiple of 4, not {self.head_size}")
        if self.num_attention_heads % (self.kv_heads or 1):
            raise ValueError(
                f"--kv_heads {self.kv_heads} does not divide --num_attention_heads "
                f"{self.num_attention_heads}"
            )
        if self.topk_experts > self.num_experts:
            raise ValueError(
                f"--topk_experts {self.topk_experts} is more than --num_experts {self.num_experts}"
            )
        if not self.head_size and self.model_dim % (4 * self.num_attention_heads):
            raise ValueError(
                f"--num_attention_heads {self.num_attention_heads} does not divide --model_dim "
                f"{self.model_dim} into heads whose size is a multiple of 4"
            )
        for name in ("layer_pattern", "encoder_pattern"):
            if (pattern := getattr(self, name)) is not None and (
                not pattern or pattern.strip("LG")
            ):
                raise ValueError(f"--{name} takes the letters L and G, not {pattern!r}")

    @property
    def head_dim(self) -> int:
        return self.head_size or self.model_dim // self.num_attention_heads

    @property
    def encoder(self) -> "ModelConfig":
        pattern = self.encoder_pattern or self.layer_pattern
        return replace(
            self,
            num_layers=self.encoder_layers,
            layer_pattern=pattern,
            causal=False,
            encoder_layers=0,
        )

    @property
    def layer_kinds(self) -> str:
        return (self.layer_pattern * self.num_layers)[: self.num_layers]

    def window(self, kind: str, narrowed: dict[str, int] | None = None) -> int:
        widest = self.local_window if kind == "L" else self.global_window
        return min(widest, (narrowed or {}).get(kind, widest))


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


class Context(NamedTuple):
    """What the blocks of a stack share in one pass."""

    geometry: Geometries
    embedded: Tensor  # the first block's input
    memory: Tensor | None = None  # an encoder's output
    dropout: float = 0.0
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


class Linear(nn.Module):
    """A matrix with a role, from which its initial values and its optimizer follow."""

    def __init__(self, inputs: int, outputs: int, role: Role = "hidden", zero: bool = False):
        super().__init__()
        self.role = role
        bound = 0.0 if zero else 0.5 * (3 / inputs) ** 0.5  # uniform, with std 0.5 / sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(outputs, inputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype))


class Norm(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        self.centred, self.eps = config.norm == "layer", config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.model_dim)) if config.norm_gain else None

    def forward(self, x: Tensor) -> Tensor:
        wide, normalise = widened(x), F.layer_norm if self.centred else F.rms_norm
        gain = None if self.weight is None else self.weight.to(wide.dtype)
        return normalise(wide, x.shape[-1:], gain, eps=self.eps).to(x.dtype)


def project(x: Tensor, *maps: Linear) -> Tensor:
    """Several maps as one product. They stay separate parameters, for Muon to treat one by one."""
    return F.linear(x, torch.cat([linear.weight.to(x.dtype) for linear in maps]))


class Attention(nn.Module):
    """Its methods return the heads' outputs (T, H * D), before the output map."""

    def __init__(self, config: ModelConfig, cross: bool = False):
        super().__init__()
        self.config, width, size = config, config.model_dim, config.head_dim
        self.heads = [
            config.num_attention_heads,
            *[config.kv_heads or config.num_attention_heads] * 2,
        ]
        self.query, self.key, self.value = (Linear(width, heads * size) for heads in self.heads)
        self.output = Linear(self.heads[0] * size, width, zero=True)
        mixes = config.value_residual and not cross
        self.value_mix = nn.Parameter(torch.tensor([0.5, 0.5])) if mixes else None

    def placed(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(rms_norm(x) if self.config.qk_norm else x, cos, sin)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, geometry: Geometry) -> Tensor:
        q = self.placed(q, geometry.cos, geometry.sin)
        if not self.config.scale_scores:
            q = q * self.config.head_dim**0.5
        return attend(q, k, v, geometry.layout).flatten(1)

    def forward(
        self, x: Tensor, geometry: Geometry, early_values: Tensor | None, cache: Cache | None
    ) -> tuple[Tensor, Tensor]:
        """Also returns the values (T, H, D)."""
        qkv = project(x, self.query, self.key, self.value)
        q, k, v = qkv.unflatten(1, (-1, self.config.head_dim)).split(self.heads, dim=1)
        k = self.placed(k, geometry.cos, geometry.sin)
        if self.value_mix is not None:
            earlier = v if early_values is None else early_values
            v = self.value_mix[0] * v + self.value_mix[1] * earlier
        keys, values = (k, v) if cache is None else cache.extend(self, k, v)
        return self.attend(q, keys, values, geometry), v

    def across(self, x: Tensor, context: Context) -> Tensor:
        """To the encoder's output."""
        geometry, size = context.geometry[CROSS], self.config.head_dim
        stored = {} if context.cache is None else context.cache.stored
        if context.memory is None:
            k, v = stored[self]
        else:
            assert geometry.source_rotation is not None
            k, v = (
                project(context.memory, self.key, self.value).unflatten(1, (2, -1, size)).unbind(1)
            )
            k = self.placed(k, *geometry.source_rotation)
            if context.cache is not None:
                stored[self] = k, v
        return self.attend(self.query(x).unflatten(1, (-1, size)), k, v, geometry)


class MLP(nn.Module):
    def __init__(self, config: ModelConfig):
        super().__init__()
        width, inner, self.kind = config.model_dim, config.intermediate_dim, config.mlp
        self.up = Linear(width, inner)
        self.gate = Linear(width, inner) if config.mlp == "geglu" else None
        self.down = Linear(inner, width, zero=True)

    def input_matrix(self, dtype: torch.dtype) -> Tensor:
        up = self.up.weight.to(dtype)
        return up if self.gate is None else torch.cat([up, self.gate.weight.to(dtype)])

    def activate(self, x: Tensor) -> Tensor:
        if self.kind == "geglu":
            up, gate = x.chunk(2, dim=-1)
            return up * F.gelu(gate)
        return F.gelu(x) if self.kind == "gelu" else F.relu(x).square()

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        inner = self.activate(F.linear(x, self.input_matrix(x.dtype)))
        return self.down(drop(inner, context.dropout)), None


class Experts(nn.Module):
    """Each token visits its best few MLPs, however many others choose the same."""

    def __init__(self, config: ModelConfig):
        super().__init__()
        self.topk = config.topk_experts
        # Not Muon's: an orthogonal update would move every expert's logit equally far.
        self.router = Linear(config.model_dim, config.num_experts, role="scalar")
        self.experts: Any = nn.ModuleList(MLP(config) for _ in range(config.num_experts))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor | None]:
        """Also returns the router's logits (T, experts)."""
        logits = self.router(widened(x))
        gates, chosen = logits.softmax(dim=1).topk(self.topk, dim=1)
        if self.topk > 1:  # a lone gate would become 1, and leave the router with no gradient
            gates = gates / gates.sum(dim=1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)  # visits, by expert
        numbers = torch.arange(len(self.experts), device=x.device)
        ends = (chosen.flatten() <= numbers[:, None]).sum(dim=1, dtype=torch.int32)
        ups = torch.stack([expert.input_matrix(x.dtype) for expert in self.experts])
        downs = torch.stack([expert.down.weight.to(x.dtype) for expert in self.experts])

        inner = grouped_product(x.index_select(0, order // self.topk), ups, ends, context.kernels)
        inner = drop(self.experts[0].activate(inner), context.dropout)
        outputs = grouped_product(inner, downs, ends, context.kernels)
        outputs = outputs.index_select(0, order.argsort()).unflatten(0, (-1, self.topk))
        return (outputs * gates[..., None]).sum(dim=1).to(x.dtype), logits


class Block(nn.Module):
    def __init__(self, config: ModelConfig, index: int):
        super().__init__()
        self.kind = config.layer_kinds[index]
        self.input_mix = nn.Parameter(torch.tensor([1.0, 0.0])) if config.input_mix else None
        self.attention_norm = Norm(config) if index or config.first_norm else nn.Identity()
        self.attention = Attention(config)
        self.cross_norm = Norm(config) if config.encoder_layers else None
        self.cross = Attention(config, cross=True) if config.encoder_layers else None
        self.mlp_norm = Norm(config)
        self.mlp = Experts(config) if config.num_experts > 1 else MLP(config)

    def forward(
        self, x: Tensor, context: Context, early_values: Tensor | None, keep: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the stream, the attention's values, and a router's logits."""
        if self.input_mix is not None:
            x = self.input_mix[0] * x + self.input_mix[1] * context.embedded
        geometry = context.geometry[self.kind]
        heads, values = self.attention(
            self.attention_norm(x), geometry, early_values, context.cache
        )
        attention = self.attention
        if self.cross is not None and self.cross_norm is not None:
            x = x + drop(attention.output(heads), context.dropout)
            heads, attention = self.cross.across(self.cross_norm(x), context), self.cross
        if keep is not None:  # past the last attention, only the positions that are scored matter
            x, heads = x.index_select(0, keep), heads.index_select(0, keep)
        x = x + drop(attention.output(heads), context.dropout)
        change, routing = self.mlp(self.mlp_norm(x), context)
        return x + drop(change, context.dropout), values, routing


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
