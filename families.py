"""Architectures that transformers has a class for: their config.json and their weights' names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from errors import InputError, say
from layers import ModelConfig
from model import TaskHead, Transformer
from tokenizer import Tokenizer

# fmt: off
MODERNBERT: dict[str, Any] = dict(
    mlp="geglu", rope="whole", norm="layer", norm_gain=True, first_norm=False, qk_norm=False,
    input_mix=False, value_residual=False, unet=False, neighbours=0, logit_softcap=0.0,
    head_projection=True, head_gelu=True, embedding_norm=True, scale_scores=True,
    scale_logits=False, head_size=None, kv_heads=None, num_experts=1, causal=False,
)
# fmt: on
SAME_MEANING = {  # theirs: ours, and their default
    "vocab_size": ("vocab_size", 50368),
    "num_hidden_layers": ("num_layers", 22),
    "hidden_size": ("model_dim", 768),
    "num_attention_heads": ("num_attention_heads", 12),
    "intermediate_size": ("intermediate_dim", 1152),
    "max_position_embeddings": ("global_window", 8192),
    "norm_eps": ("norm_eps", 1e-5),
    "tie_word_embeddings": ("tie_head", True),
    "decoder_bias": ("head_bias", True),
}
ONLY_VALUE = {
    **dict.fromkeys(["hidden_activation", "classifier_activation"], "gelu"),
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False),
    **dict.fromkeys(["rope_scaling", "quantization_config", "head_dim"], None),
}
DROPOUTS = ["attention_dropout", "embedding_dropout", "mlp_dropout"]
LAYER_TYPES = {"G": "full_attention", "L": "sliding_attention"}
OLD_ROPE_NAMES = {"G": ("global_rope_theta", 160_000.0), "L": ("local_rope_theta", 10_000.0)}
# Their name: ours. Several of ours are stacked by rows in theirs. {} is a layer's number.
WEIGHTS = {
    "model.embeddings.tok_embeddings.weight": ["embedding.weight"],
    "model.embeddings.norm.weight": ["embedding_norm.weight"],
    "model.layers.{}.attn_norm.weight": ["blocks.{}.attention_norm.weight"],
    "model.layers.{}.attn.Wqkv.weight": [
        f"blocks.{{}}.attention.{name}.weight" for name in ("query", "key", "value")
    ],
    "model.layers.{}.attn.Wo.weight": ["blocks.{}.attention.output.weight"],
    "model.layers.{}.mlp_norm.weight": ["blocks.{}.mlp_norm.weight"],
    "model.layers.{}.mlp.Wi.weight": ["blocks.{}.mlp.gate.weight", "blocks.{}.mlp.up.weight"],
    "model.layers.{}.mlp.Wo.weight": ["blocks.{}.mlp.down.weight"],
    "model.final_norm.weight": ["final_norm.weight"],
    "head.dense.weight": ["head_projection.weight"],
    "head.norm.weight": ["head_norm.weight"],
}


def is_modernbert(config: ModelConfig) -> bool:
    return all(getattr(config, name) == value for name, value in MODERNBERT.items())


def config_from_theirs(stored: Mapping[str, Any], where: str) -> ModelConfig:
    """Reads the fields of transformers 4 and of 5."""
    for name, value in ONLY_VALUE.items():
        if stored.get(name, value) != value:
            raise InputError(f"{where}: {name} = {stored[name]} is not implemented")
    values = {ours: stored.get(name, default) for name, (ours, default) in SAME_MEANING.items()}
    bases = {}
    for kind, (old_name, default) in OLD_ROPE_NAMES.items():
        rope = (stored.get("rope_parameters") or {}).get(LAYER_TYPES[kind]) or {}
        if rope.get("rope_type", "default") != "default":
            raise InputError(f"{where}: rope_type = {rope['rope_type']} is not implemented")
        bases[kind] = rope.get("rope_theta") or stored.get(old_name, default)
    kinds = {name: kind for kind, name in LAYER_TYPES.items()}
    pattern = "".join(kinds[name] for name in stored.get("layer_types") or [])
    return ModelConfig(
        **MODERNBERT,
        **values,
        layer_pattern=pattern or "G".ljust(stored.get("global_attn_every_n_layers", 3), "L"),
        local_window=stored.get("local_attention", 128) // 2 + 1,
        rope_base=bases["G"],
        local_rope_base=bases["L"],
    )


def warn_of_dropout(stored: Mapping[str, Any], where: str) -> None:
    if named := [name for name in DROPOUTS if stored.get(name)]:
        say(f"warning: {where} asks for {', '.join(named)}; training here applies none")


def config_to_theirs(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    bases = {"G": config.rope_base, "L": config.local_rope_base or config.rope_base}
    ids = {role: tokenizer.inner.token_to_id(token) for role, token in tokenizer.special.items()}
    return {
        "model_type": "modernbert",
        **{name: getattr(config, ours) for name, (ours, _) in SAME_MEANING.items()},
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
    (architecture, *_) = stored.get("architectures") or [""]
    names = stored.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    labels = tuple(str(names[str(i)]) for i in range(len(names)))
    single = stored.get("problem_type") in (None, "single_label_classification") and len(labels) > 1
    if architecture.endswith("ForSequenceClassification") and single:
        pooling = stored.get("classifier_pooling", "cls")
        return TaskHead("classify", config.global_window, labels, pooling)
    if architecture.endswith("ForQuestionAnswering"):
        return TaskHead("qa", 384, no_answer_threshold=0.0)
    return None


def _names(model: Transformer) -> dict[str, list[str]]:
    head, own = "classifier" if model.task else "decoder", model.state_dict()
    table = WEIGHTS | {f"{head}.weight": ["head.weight"], f"{head}.bias": ["head_bias"]}
    return {
        theirs.format(layer): [name.format(layer) for name in ours]
        for layer in range(model.config.num_layers)
        for theirs, ours in table.items()
        if ours[0].format(layer) in own
    }


def weights_to_theirs(model: Transformer) -> dict[str, Tensor]:
    own = model.state_dict()
    return {
        theirs: torch.cat([own[name].cpu() for name in ours])
        for theirs, ours in _names(model).items()
    }


def weights_from_theirs(weights: Mapping[str, Tensor], model: Transformer) -> dict[str, Tensor]:
    """Those that the file has. A bare encoder's names lack the leading `model.`."""
    found: dict[str, Tensor] = {}
    for theirs, ours in _names(model).items():
        stacked = weights.get(theirs, weights.get(theirs.removeprefix("model.")))
        if stacked is not None:
            found |= zip(ours, stacked.chunk(len(ours)), strict=True)
    return found
