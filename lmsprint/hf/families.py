"""Architectures that transformers has a class for. A `Family` says which of our settings are fixed,
how config.json spells the others, and how the weights are named.

The speedrun's model is of no family, so the rest of `hf` imports this only for a model that is."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lmsprint.errors import InputError
from lmsprint.hf.configs import KBERT, stored_task
from lmsprint.tasks.heads import TaskHead
from model import ModelConfig

UNLIMITED = 2**30  # a window that no document fills
QKV = [f"blocks.{{}}.attention.{name}" for name in ("query", "key", "value")]


@dataclass(frozen=True)
class Family:
    architecture: str  # transformers' class; for an encoder, the name without its head
    fixed: dict[str, Any]  # settings of `ModelConfig` that every model of the family has
    same: dict[str, tuple[str, Any]]  # a field of config.json: our setting, and the field's default
    only: dict[str, Any]  # fields of config.json for which we implement just one value
    activation: tuple[str, dict[str, str]]  # the field, and our MLP for each value, default first
    body: str  # the prefix of every weight's name, except in the head
    # transformers' module: our modules, which it stacks by rows. {} is a layer's number.
    modules: dict[str, list[str]]
    head: dict[str, list[str]] = field(default_factory=lambda: {"lm_head": ["head"]})
    transposed: bool = False  # the blocks' matrices are (inputs, outputs)
    by_groups: bool = False  # the QKV matrix interleaves each group's queries, key and value
    gain_offset: float = 0.0  # a norm's gain is its weight plus this
    task_heads: dict[str, str] = field(default_factory=dict)  # by task, if not `classifier`


# fmt: off
PLAIN: dict[str, Any] = dict(
    norm_gain=True, qk_norm=False, input_mix=False, value_residual=False, unet=False, neighbours=0,
    logit_softcap=0.0, scale_scores=True, num_experts=1, encoder_layers=0, post_norm=False,
    qkv_bias=False, qk_gain=False, bert_heads=False, first_values=False,
)
ENCODER = PLAIN | dict(
    causal=False, norm="layer", embedding_norm=True, head_projection=True, head_gelu=True,
    head_size=None, kv_heads=None, parallel_norms=0, scale_logits=False, use_mup=False,
    output_mult=1.0, embedding_scale=1.0,
)
DECODER = PLAIN | dict(
    causal=True, first_norm=True, embedding_norm=False, head_projection=False, head_bias=False,
    global_window=UNLIMITED,
)
ROTARY = DECODER | dict(rope="whole", learned_positions=0, local_rope_base=None)
GELUS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
NEVER = dict(  # related architectures' fields, each with the value that turns it off
    quantization_config=None, partial_rotary_factor=1.0, rope_interleaved=False,
    attn_logit_softcapping=None, final_logit_softcapping=None, num_local_experts=None,
    add_cross_attention=False, use_bidirectional_attention=False, is_causal=True,
)
# fmt: on


def _llama_fields(*defaults: Any) -> dict[str, tuple[str, Any]]:
    names = {
        "vocab_size": "vocab_size",
        "num_hidden_layers": "num_layers",
        "hidden_size": "model_dim",
        "num_attention_heads": "num_attention_heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
        "intermediate_size": "intermediate_dim",
        "max_position_embeddings": "context_length",
        "rms_norm_eps": "norm_eps",
        "tie_word_embeddings": "tie_head",
    }
    return dict(zip(names, zip(names.values(), defaults, strict=True), strict=True))


LLAMA = Family(
    "LlamaForCausalLM",
    ROTARY | dict(norm="rms", norm_bias=False, bias=False, parallel_norms=0, layer_pattern="G"),
    _llama_fields(32000, 32, 4096, 32, None, None, 11008, 2048, 1e-6, False),
    NEVER | dict(attention_bias=False, mlp_bias=False, sliding_window=None, layer_types=None),
    ("hidden_act", {"silu": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}),
    "model.",
    {
        "embed_tokens": ["embedding"],
        "layers.{}.input_layernorm": ["blocks.{}.attention_norm"],
        **{f"layers.{{}}.self_attn.{x}_proj": [ours] for x, ours in zip("qkv", QKV, strict=True)},
        "layers.{}.self_attn.o_proj": ["blocks.{}.attention.output"],
        "layers.{}.post_attention_layernorm": ["blocks.{}.mlp_norm"],
        **{f"layers.{{}}.mlp.{x}_proj": [f"blocks.{{}}.mlp.{x}"] for x in ("gate", "up", "down")},
        "norm": ["final_norm"],
    },
)
QWEN2 = replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    fixed=LLAMA.fixed | dict(qkv_bias=True),
    same=_llama_fields(151936, 32, 4096, 32, 32, None, 22016, 32768, 1e-6, False),
    only=NEVER | dict(use_sliding_window=False, attention_bias=False),
)
BERT = Family(
    "Bert",
    ENCODER
    | dict(rope="none", post_norm=True, bert_heads=True, first_norm=True, bias=True, norm_bias=True)
    | dict(tie_head=True, head_bias=True, layer_pattern="G", global_window=UNLIMITED),
    {
        "vocab_size": ("vocab_size", 30522),
        "num_hidden_layers": ("num_layers", 12),
        "hidden_size": ("model_dim", 768),
        "num_attention_heads": ("num_attention_heads", 12),
        "intermediate_size": ("intermediate_dim", 3072),
        "max_position_embeddings": ("learned_positions", 512),
        "type_vocab_size": ("segments", 2),
        "layer_norm_eps": ("norm_eps", 1e-12),
    },
    dict(position_embedding_type="absolute", tie_word_embeddings=True, quantization_config=None)
    | dict(is_decoder=False, add_cross_attention=False),
    ("hidden_act", {"gelu": "gelu"}),
    "bert.",
    {
        "embeddings.word_embeddings": ["embedding"],
        "embeddings.position_embeddings": ["positions"],
        "embeddings.token_type_embeddings": ["segments"],
        "embeddings.LayerNorm": ["embedding_norm"],
        **{f"encoder.layer.{{}}.attention.self.{ours.split('.')[-1]}": [ours] for ours in QKV},
        "encoder.layer.{}.attention.output.dense": ["blocks.{}.attention.output"],
        "encoder.layer.{}.attention.output.LayerNorm": ["blocks.{}.attention_norm"],
        "encoder.layer.{}.intermediate.dense": ["blocks.{}.mlp.up"],
        "encoder.layer.{}.output.dense": ["blocks.{}.mlp.down"],
        "encoder.layer.{}.output.LayerNorm": ["blocks.{}.mlp_norm"],
    },
    {
        "cls.predictions.transform.dense": ["head_projection"],
        "cls.predictions.transform.LayerNorm": ["head_norm"],
        "cls.predictions": ["head"],
        "bert.pooler.dense": ["head_pooler"],
    },
    task_heads={"qa": "qa_outputs"},
)
ROBERTA = replace(
    BERT,
    architecture="Roberta",
    body="roberta.",
    head={
        "lm_head.dense": ["head_projection"],
        "lm_head.layer_norm": ["head_norm"],
        "lm_head": ["head"],
        "classifier.dense": ["head_pooler"],
    },
    task_heads=BERT.task_heads | {"pooled": "classifier.out_proj"},
)
FAMILIES = {  # by model_type
    "modernbert": Family(
        "ModernBert",
        ENCODER
        | dict(rope="whole", first_norm=False, mlp="geglu", bias=False, norm_bias=False)
        | dict(learned_positions=0, rope_factor=1.0),
        {
            "vocab_size": ("vocab_size", 50368),
            "num_hidden_layers": ("num_layers", 22),
            "hidden_size": ("model_dim", 768),
            "num_attention_heads": ("num_attention_heads", 12),
            "intermediate_size": ("intermediate_dim", 1152),
            "max_position_embeddings": ("global_window", 8192),
            "norm_eps": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("tie_head", True),
            "decoder_bias": ("head_bias", True),
        },
        dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False)
        | dict.fromkeys(["rope_scaling", "quantization_config", "head_dim"])
        | {"classifier_activation": "gelu"},
        ("hidden_activation", {"gelu": "geglu"}),
        "model.",
        {
            "embeddings.tok_embeddings": ["embedding"],
            "embeddings.norm": ["embedding_norm"],
            "layers.{}.attn_norm": ["blocks.{}.attention_norm"],
            "layers.{}.attn.Wqkv": QKV,
            "layers.{}.attn.Wo": ["blocks.{}.attention.output"],
            "layers.{}.mlp_norm": ["blocks.{}.mlp_norm"],
            "layers.{}.mlp.Wi": ["blocks.{}.mlp.gate", "blocks.{}.mlp.up"],
            "layers.{}.mlp.Wo": ["blocks.{}.mlp.down"],
            "final_norm": ["final_norm"],
        },
        {"head.dense": ["head_projection"], "head.norm": ["head_norm"], "decoder": ["head"]},
    ),
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, architecture="XLMRoberta"),
    "gpt2": Family(
        "GPT2LMHeadModel",
        DECODER
        | dict(rope="none", norm="layer", norm_bias=True, bias=True)
        | dict(parallel_norms=0, layer_pattern="G", kv_heads=None, head_size=None),
        {
            "vocab_size": ("vocab_size", 50257),
            "n_layer": ("num_layers", 12),
            "n_embd": ("model_dim", 768),
            "n_head": ("num_attention_heads", 12),
            "n_inner": ("intermediate_dim", None),
            "n_positions": ("learned_positions", 1024),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("tie_head", True),
        },
        NEVER | dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
        ("activation_function", {"gelu_new": "gelu_tanh"} | GELUS),
        "transformer.",
        {
            "wte": ["embedding"],
            "wpe": ["positions"],
            "h.{}.ln_1": ["blocks.{}.attention_norm"],
            "h.{}.attn.c_attn": QKV,
            "h.{}.attn.c_proj": ["blocks.{}.attention.output"],
            "h.{}.ln_2": ["blocks.{}.mlp_norm"],
            "h.{}.mlp.c_fc": ["blocks.{}.mlp.up"],
            "h.{}.mlp.c_proj": ["blocks.{}.mlp.down"],
            "ln_f": ["final_norm"],
        },
        transposed=True,
    ),
    "llama": LLAMA,
    "mistral": replace(
        LLAMA,
        architecture="MistralForCausalLM",
        fixed={name: value for name, value in LLAMA.fixed.items() if name != "layer_pattern"},
        same=_llama_fields(32000, 32, 4096, 32, 8, None, 14336, 131072, 1e-6, False),
        only=NEVER | dict(layer_types=None),
    ),
    "gemma": replace(
        LLAMA,
        architecture="GemmaForCausalLM",
        same=_llama_fields(256000, 28, 3072, 16, 16, 256, 24576, 8192, 1e-6, True),
        only=LLAMA.only | {"hidden_activation": "gelu_pytorch_tanh"},
        activation=("hidden_act", dict.fromkeys(["gelu_pytorch_tanh", "gelu"], "geglu_tanh")),
        gain_offset=1.0,
    ),
    "qwen2": QWEN2,
    "qwen3": replace(
        QWEN2,
        architecture="Qwen3ForCausalLM",
        fixed=LLAMA.fixed | dict(qk_gain=True),
        same=QWEN2.same | {"head_dim": ("head_size", 128)},
        modules=LLAMA.modules
        | {"layers.{}.self_attn.q_norm": ["blocks.{}.attention.query_norm"]}
        | {"layers.{}.self_attn.k_norm": ["blocks.{}.attention.key_norm"]},
    ),
    "falcon": Family(
        "FalconForCausalLM",
        ROTARY | dict(norm="layer", norm_bias=True, layer_pattern="G", head_size=None),
        {
            "vocab_size": ("vocab_size", 65024),
            "num_hidden_layers": ("num_layers", 32),
            "hidden_size": ("model_dim", 4544),
            "num_attention_heads": ("num_attention_heads", 71),
            "ffn_hidden_size": ("intermediate_dim", None),
            "max_position_embeddings": ("context_length", 2048),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("tie_head", True),
            "bias": ("bias", False),
        },
        NEVER | dict(alibi=False, n_embed=None),
        ("activation", GELUS),
        "transformer.",
        {
            "word_embeddings": ["embedding"],
            "h.{}.input_layernorm": ["blocks.{}.attention_norm"],
            "h.{}.self_attention.query_key_value": QKV,
            "h.{}.self_attention.dense": ["blocks.{}.attention.output"],
            "h.{}.post_attention_layernorm": ["blocks.{}.mlp_norm"],
            "h.{}.mlp.dense_h_to_4h": ["blocks.{}.mlp.up"],
            "h.{}.mlp.dense_4h_to_h": ["blocks.{}.mlp.down"],
            "ln_f": ["final_norm"],
        },
        by_groups=True,
    ),
}


def family_of(config: ModelConfig) -> str | None:
    """The model_type under which transformers computes the same, if there is one."""
    for name in [config.family or "", *FAMILIES]:
        family = FAMILIES.get(name)
        if (
            family
            and all(getattr(config, setting) == value for setting, value in family.fixed.items())
            and config.mlp in family.activation[1].values()
            and (name == "modernbert" or len(set(config.layer_kinds)) == 1)
            and (name != "gpt2" or config.learned_positions)
            and (name != "falcon" or config.parallel_norms or config.kv_heads in (None, 1))
        ):
            return name
    return None


def _rope_from_theirs(stored: Mapping[str, Any], where: str) -> dict[str, Any]:
    """transformers 4 has rope_theta and rope_scaling, and 5 has rope_parameters."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"{where}: rope_type = {kind} is not implemented")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError(f"{where}: partial_rotary_factor is not implemented")
    values = {"rope_base": rope.get("rope_theta") or stored.get("rope_theta") or 10_000.0}
    if kind != "default":
        values["rope_factor"] = rope["factor"]
    if kind == "llama3":
        length = rope["original_max_position_embeddings"]
        values["rope_kept"] = length / rope["high_freq_factor"], length / rope["low_freq_factor"]
    return values


def _rope_to_theirs(config: ModelConfig) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 and other runtimes read too."""
    scaling: dict[str, Any] = {"rope_type": "linear", "factor": float(config.rope_factor)}
    if config.rope_kept:
        length = round(config.rope_kept[1])
        scaling |= {
            "rope_type": "llama3",
            "original_max_position_embeddings": length,
            "high_freq_factor": length / config.rope_kept[0],
            "low_freq_factor": length / config.rope_kept[1],
        }
    scaled = config.rope_factor != 1
    return {"rope_theta": float(config.rope_base), "rope_scaling": scaling if scaled else None}


def _decoder_from_theirs(stored: Mapping[str, Any], where: str, width: int) -> dict[str, Any]:
    name = stored["model_type"]
    values = {"init": "gpt2"} | ({} if name == "gpt2" else _rope_from_theirs(stored, where))
    if name == "mistral" and (window := stored.get("sliding_window", 4096)):
        values |= {"layer_pattern": "L", "local_window": window}
    if name == "gemma":
        values["embedding_scale"] = width**0.5
    if name == "falcon":
        grouped = stored.get("new_decoder_architecture")
        parallel = stored.get("parallel_attn", True)
        norms = stored.get("num_ln_in_parallel_attn") or (2 if grouped else 1)
        if (grouped and not parallel) or (norms == 2 and not grouped):
            raise InputError(
                f"{where}: parallel_attn = {parallel} with {norms} norm(s) is not implemented "
                "under this new_decoder_architecture"
            )
        lone = 1 if stored.get("multi_query", True) else None
        values["kv_heads"] = stored.get("num_kv_heads") if grouped else lone
        values["parallel_norms"] = norms if parallel else 0
    return values


def _decoder_to_theirs(config: ModelConfig, name: str) -> dict[str, Any]:
    stored = {} if name == "gpt2" else _rope_to_theirs(config)
    groups = config.kv_heads or config.num_attention_heads
    if "head_dim" in FAMILIES[name].same:
        stored |= {"head_dim": config.head_dim, "num_key_value_heads": groups}
    if name == "mistral":
        stored["sliding_window"] = config.local_window if "L" in config.layer_kinds else None
    if name == "falcon":
        grouped = config.parallel_norms == 2 or 1 < groups < config.num_attention_heads
        stored |= {
            "new_decoder_architecture": grouped,
            "multi_query": groups == 1,
            "num_kv_heads": groups,
            "parallel_attn": config.parallel_norms > 0,
            "num_ln_in_parallel_attn": config.parallel_norms if grouped else None,
        }
    return stored


LAYER_TYPES = {"G": "full_attention", "L": "sliding_attention"}
OLD_ROPE_NAMES = {"G": ("global_rope_theta", 160_000.0), "L": ("local_rope_theta", 10_000.0)}


def _modernbert_from_theirs(stored: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Its windows and RoPE, from the fields of transformers 4 or of 5."""
    bases = {}
    for kind, (old_name, default) in OLD_ROPE_NAMES.items():
        rope = (stored.get("rope_parameters") or {}).get(LAYER_TYPES[kind]) or {}
        if rope.get("rope_type", "default") != "default":
            raise InputError(f"{where}: rope_type = {rope['rope_type']} is not implemented")
        bases[kind] = rope.get("rope_theta") or stored.get(old_name, default)
    kinds = {name: kind for kind, name in LAYER_TYPES.items()}
    pattern = "".join(kinds[name] for name in stored.get("layer_types") or [])
    return dict(
        layer_pattern=pattern or "G".ljust(stored.get("global_attn_every_n_layers", 3), "L"),
        local_window=stored.get("local_attention", 128) // 2 + 1,
        rope_base=bases["G"],
        local_rope_base=bases["L"],
    )


def _modernbert_to_theirs(config: ModelConfig, ids: Mapping[str, Any]) -> dict[str, Any]:
    bases = {"G": config.rope_base, "L": config.local_rope_base or config.rope_base}
    return {
        "local_attention": 2 * (config.local_window - 1),
        "layer_types": [LAYER_TYPES[kind] for kind in config.layer_kinds],
        "rope_parameters": {
            LAYER_TYPES[kind]: {"rope_type": "default", "rope_theta": base}
            for kind, base in bases.items()
        },
        # The same again for transformers 4, and for runtimes that follow it.
        **{OLD_ROPE_NAMES[kind][0]: base for kind, base in bases.items()},
        "global_attn_every_n_layers": (config.layer_kinds + "G").index("G", 1),
        **{f"{role}_token_id": ids[role] for role in ("pad", "cls", "sep")},
        "bos_token_id": ids["cls"],
        "eos_token_id": ids["sep"],
    }


def task_from_theirs(stored: Mapping[str, Any], config: ModelConfig) -> TaskHead | None:
    """The head of a model that was fine-tuned elsewhere, if it is a kind that we have."""
    (kind, labels), longest = stored_task(stored), config.learned_positions or config.global_window
    stride = min(128, longest // 3)
    if kind == "qa":
        return TaskHead(kind, min(384, longest), doc_stride=stride, no_answer_threshold=0.0)
    if kind in (None, "seq2seq") or (kind == "regress" and labels[1:]):
        return None
    pooling = stored.get("classifier_pooling", "cls")
    return TaskHead(kind, longest, labels, pooling, doc_stride=stride)


def from_theirs(stored: Mapping[str, Any], where: str) -> ModelConfig:
    if (name := stored.get("model_type")) not in FAMILIES:
        own = "; train_ul2.py pretrains one of ours" if stored.get("is_encoder_decoder") else ""
        raise InputError(
            f"{where} describes a {name} model, which transformers' Trainer can tune and lmsprint "
            f"cannot{own}. Give a model that lmsprint exported, or a {', '.join(FAMILIES)}"
        )
    family = FAMILIES[name]
    activation, mlps = family.activation
    allowed = {key: [value, None] for key, value in family.only.items()} | {activation: [*mlps]}
    for key, choices in allowed.items():
        if stored.get(key, choices[0]) not in choices:
            raise InputError(f"{where}: {key} = {stored[key]} is not implemented")
    values = {ours: stored.get(key, default) for key, (ours, default) in family.same.items()}
    values["intermediate_dim"] = values["intermediate_dim"] or 4 * values["model_dim"]
    values["mlp"] = mlps[stored.get(activation, next(iter(mlps)))]
    if family.fixed["causal"]:
        values |= _decoder_from_theirs(stored, where, values["model_dim"])
    elif name == "modernbert":
        values |= _modernbert_from_theirs(stored, where)
    elif name != "bert":  # RoBERTa counts its positions from one past the id of its padding
        values["position_offset"] = stored.get("pad_token_id", 1) + 1
        values["learned_positions"] -= values["position_offset"]
    return ModelConfig(**KBERT | family.fixed | values, family=name)


def to_theirs(config: ModelConfig, name: str, head: str, ids: Mapping[str, Any]) -> dict[str, Any]:
    """`head` is how the name of an encoder's class ends. `ids` has the special tokens by role."""
    family, offset = FAMILIES[name], config.position_offset
    activation, mlps = family.activation
    stored = {
        "model_type": name,
        "architectures": [family.architecture + ("" if config.causal else head)],
        **{theirs: getattr(config, ours) for theirs, (ours, _) in family.same.items()},
        activation: next(theirs for theirs, ours in mlps.items() if ours == config.mlp),
    }
    if config.causal:
        return stored | _decoder_to_theirs(config, name)
    if name == "modernbert":
        return stored | _modernbert_to_theirs(config, ids)
    stored["max_position_embeddings"] += offset
    return stored | {"pad_token_id": offset - 1 if offset else ids["pad"]}
