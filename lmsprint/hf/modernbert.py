"""What ModernBERT's config.json holds beyond its row of `families`: windows, and task heads."""

from collections.abc import Mapping
from typing import Any

from lmsprint.errors import InputError, say
from lmsprint.hf.families import shared_fields, shared_settings
from lmsprint.tokenizer import Tokenizer
from model import ModelConfig, TaskHead

DROPOUTS = ["attention_dropout", "embedding_dropout", "mlp_dropout"]
LAYER_TYPES = {"G": "full_attention", "L": "sliding_attention"}
OLD_ROPE_NAMES = {"G": ("global_rope_theta", 160_000.0), "L": ("local_rope_theta", 10_000.0)}


def config_from_theirs(stored: Mapping[str, Any], where: str) -> ModelConfig:
    """Reads the fields of transformers 4 and of 5."""
    values, bases = shared_settings(stored, where), {}
    for kind, (old_name, default) in OLD_ROPE_NAMES.items():
        rope = (stored.get("rope_parameters") or {}).get(LAYER_TYPES[kind]) or {}
        if rope.get("rope_type", "default") != "default":
            raise InputError(f"{where}: rope_type = {rope['rope_type']} is not implemented")
        bases[kind] = rope.get("rope_theta") or stored.get(old_name, default)
    kinds = {name: kind for kind, name in LAYER_TYPES.items()}
    pattern = "".join(kinds[name] for name in stored.get("layer_types") or [])
    return ModelConfig(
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
        **shared_fields(config, "modernbert"),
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
