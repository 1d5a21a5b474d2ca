"""The one configuration from which every architecture is built. Exports carry this file."""

from dataclasses import dataclass, replace
from typing import Literal

Mlp = Literal["relu2", "gelu", "gelu_tanh", "geglu", "geglu_tanh", "swiglu"]
LIMITS = {  # far above any real model, so that a damaged config.json is refused at once
    **dict.fromkeys(["num_layers", "encoder_layers", "num_experts"], 1024),
    **dict.fromkeys(["model_dim", "intermediate_dim", "vocab_size", "learned_positions"], 2**22),
}
NOT_FLAGS = {
    "vocab_size": "the tokenizer sets it. --train_bpe N trains a tokenizer of N entries",
    **dict.fromkeys(["family", "context_length"], "it comes from a released model"),
}


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are KBERT's architecture."""

    family: str | None = None  # transformers' model_type, where it came from one
    context_length: int = 2048  # that such a model's config.json states; it limits nothing
    vocab_size: int = 50432  # set from the tokenizer
    num_layers: int = 20  # blocks of attention and MLP
    model_dim: int = 768  # width of the residual stream
    num_attention_heads: int = 6  # must divide model_dim into heads of a multiple of 4
    head_size: int | None = None  # of each head, in place of that quotient
    kv_heads: int | None = None  # fewer heads of keys and values, each shared by a group of queries
    scale_scores: bool = True  # divide attention's scores by the root of the head's size
    intermediate_dim: int = 2048  # width of the MLP
    mlp: Mlp = "relu2"  # squared ReLU, GELU, or a gated one; tanh approximates GELU
    bias: bool = False  # the blocks' linear maps have biases
    parallel_norms: int = 0  # attention and MLP both read the block's input, through 1 or 2 norms
    num_experts: int = 1  # MLPs in a block, among which a router chooses
    topk_experts: int = 1  # that each token visits
    causal: bool = False  # tokens see only those before them
    encoder_layers: int = 0  # of an encoder; a --num_layers given alone sets both stacks
    encoder_pattern: str | None = None  # its own --layer_pattern
    layer_pattern: str = "G"  # repeated over the layers: L is local, G is global
    local_window: int = 65  # a local layer sees tokens fewer than this many places away
    global_window: int = 8192  # the same for a global layer
    learned_positions: int = 0  # add a learned vector for each of this many positions
    rope: Literal["half", "whole", "none"] = "half"  # how much of each head rotates
    rope_base: float = 1024.0  # the slowest rotation turns one radian in about this many tokens
    local_rope_base: float | None = None  # another base for the local layers
    rope_factor: float = 1.0  # slow the rotations down by this factor
    rope_kept: tuple[float, ...] = ()  # but not wavelengths under the first; all over the second
    norm: Literal["rms", "layer"] = "rms"  # a layer norm also subtracts the mean
    norm_gain: bool = False  # norms end in a learned gain
    norm_bias: bool = False  # and a learned bias
    norm_eps: float = 1e-6  # added to their variance
    embedding_norm: bool = True  # the embedding is normalised
    embedding_scale: float = 1.0  # multiplies it on its way in
    first_norm: bool = True  # the first attention has a norm, though the embedding may have one
    qk_norm: bool = True  # each head's queries and keys are normalised
    input_mix: bool = True  # each block starts from a learned mix of its input and the embedding
    value_residual: bool = True  # the last quarter of the layers mix in the first quarter's values
    unet: bool = True  # the second half of the layers add the first half's outputs, mirrored
    neighbours: int = 0  # mix this many embeddings on each side into every token's input
    logit_softcap: float = 15.0  # logits stay within plus and minus this; 0 turns it off
    scale_logits: bool = False  # divide them by the root of model_dim
    output_mult: float = 1.0  # multiplies the embedding on its way in, and the logits
    use_mup: bool = False  # scale multipliers, initial values and rates with the width
    hp_tune_base_width: int = 256  # at which muP changes nothing
    init: Literal["uniform", "t5", "gpt2"] = "uniform"  # uniform starts each block's outputs at 0
    initializer_range: float = 0.02  # gpt2: the standard deviation, at the base width
    readout_zero_init: bool = False  # gpt2: the head starts at zero, and so does a tied embedding
    query_zero_init: bool = False  # gpt2: so do the queries
    tie_head: bool = True  # the head shares the embedding's weights
    head_projection: bool = False  # a linear map and a norm before the head
    head_gelu: bool = False  # and a GELU between those two
    head_bias: bool = False  # a bias on the logits, which starts at the tokens' log-frequencies

    def __post_init__(self) -> None:
        sizes = "num_layers", "model_dim", "num_attention_heads", "intermediate_dim", "rope_base"
        more = "norm_eps", "head_size", "kv_heads", "num_experts", "topk_experts"
        scales = "rope_factor", "output_mult", "hp_tune_base_width", "initializer_range"
        for name in (*sizes, "local_window", "global_window", "local_rope_base", *more, *scales):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise ValueError(f"--{name} must be positive, not {getattr(self, name)}")
        for name, most in LIMITS.items():
            if getattr(self, name) > most:
                raise ValueError(f"--{name} is {getattr(self, name):,}, past the limit of {most:,}")
        object.__setattr__(self, "rope_kept", tuple(self.rope_kept))  # JSON gives a list
        if self.rope_kept and (len(self.rope_kept) != 2 or self.rope_kept[0] >= self.rope_kept[1]):
            raise ValueError("--rope_kept takes two wavelengths, the shorter first")
        if self.parallel_norms > 2 or (self.parallel_norms and self.encoder_layers):
            raise ValueError("--parallel_norms is 0, 1 or 2, and 0 in an encoder-decoder")
        zero_inputs = self.readout_zero_init and self.tie_head and not self.learned_positions
        if zero_inputs and self.init == "gpt2":
            raise ValueError(
                "--readout_zero_init needs learned positions or an untied head, or nothing learns"
            )
        if self.bias and self.num_experts > 1:
            raise ValueError("--bias and --num_experts conflict: experts have no biases")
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
    def is_decoder(self) -> bool:
        return self.causal and not self.encoder_layers

    @property
    def width_ratio(self) -> float:
        """muP's m. Everything that muP changes follows from this and a parameter's role."""
        return self.model_dim / self.hp_tune_base_width if self.use_mup else 1.0

    @property
    def input_scale(self) -> float:
        return self.embedding_scale * self.output_mult

    @property
    def logit_scale(self) -> float:
        base_width = self.model_dim / self.width_ratio
        return self.output_mult / self.width_ratio * (base_width**-0.5 if self.scale_logits else 1)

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
