"""Makes and checks a `ModelConfig`, and maps task heads to transformers' names for them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lmsprint.errors import InputError
from lmsprint.flags import build
from lmsprint.tasks.heads import TaskHead
from model import ModelConfig, Transformer

VERSION_KEY, FORMAT_VERSION = "lmsprint_format_version", 1  # in config.json
ONE_FILE, INDEX, SHARDS = "model.safetensors", "model.safetensors.index.json", "model-*.safetensors"
# KBERT's model, where it differs from ModelConfig's defaults. The other recipes and the families
# start from it, and so does a stored config.json that is older than one of these fields.
KBERT: dict[str, Any] = dict(
    num_layers=20, layer_pattern="G", global_window=8192, neighbours=0, copy_tokens=False,
    head_bias=False, logit_softcap=15.0, input_mix=True, unet=True, value_residual=True,
)  # fmt: skip
LIMITS = {  # far above any real model, so that a damaged config.json is refused at once
    **dict.fromkeys(["num_layers", "encoder_layers", "num_experts"], 1024),
    **dict.fromkeys(["model_dim", "intermediate_dim", "vocab_size", "learned_positions"], 2**22),
    **dict.fromkeys(["segments", "position_offset"], 2**22),
}
NOT_FLAGS = {
    "vocab_size": "the tokenizer sets it. --train_bpe N trains a tokenizer of N entries",
    **dict.fromkeys(
        ["family", "context_length", "bert_heads", "segments", "separator_id", "position_offset"],
        "it comes from a released model",
    ),
}
HEAD_CLASSES: dict[str | None, str] = {
    None: "ForMaskedLM",
    **dict.fromkeys(["classify", "regress", "multilabel"], "ForSequenceClassification"),
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "seq2seq": "ForSeq2SeqLM",
}
PROBLEM_TYPES = {"regress": "regression", "multilabel": "multi_label_classification"}


def head_class(model: Transformer) -> str:
    if model.config.is_decoder:
        return "ForCausalLM"
    return HEAD_CLASSES["seq2seq" if model.encoder else model.task.kind if model.task else None]


def task_fields(task: TaskHead | None) -> dict[str, Any]:
    """What config.json says of a fine-tuned head."""
    config: dict[str, Any] = {}
    if task:
        config["lmsprint_task"] = asdict(task)
    if task and task.kind in PROBLEM_TYPES:
        config["problem_type"] = PROBLEM_TYPES[task.kind]
    if task and task.labels and task.kind != "qa":
        config["id2label"] = dict(enumerate(task.labels))
        config["label2id"] = {label: i for i, label in enumerate(task.labels)}
        config["classifier_pooling"] = task.pooling
    return config


def stored_task(stored: Mapping[str, Any]) -> tuple[Any, tuple[str, ...]]:
    """The kind of head and its labels, as transformers reads them."""
    (architecture, *_) = stored.get("architectures") or [""]
    names = stored.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    kind = next((kind for kind, end in HEAD_CLASSES.items() if architecture.endswith(end)), None)
    if kind == "classify":
        stated = (own for own, name in PROBLEM_TYPES.items() if name == stored.get("problem_type"))
        kind = next(stated, "regress" if len(names) == 1 else kind)
    return kind, tuple(str(names[str(i)]) for i in range(len(names)))


def config_from(values: Mapping[str, Any]) -> ModelConfig:
    """Ignores flags that are not the model's. Whatever is not given is as in KBERT."""
    try:
        return checked(build(ModelConfig, KBERT | dict(values)))
    except ValueError as error:
        raise InputError(str(error)) from None


def checked(config: ModelConfig) -> ModelConfig:
    """Raises a ValueError unless a model can be built from these settings."""
    sizes = "num_layers", "model_dim", "num_attention_heads", "intermediate_dim", "rope_base"
    more = "norm_eps", "head_size", "kv_heads", "num_experts", "topk_experts"
    scales = "rope_factor", "output_mult", "hp_tune_base_width", "initializer_range"
    for name in (*sizes, "local_window", "global_window", "local_rope_base", *more, *scales):
        if getattr(config, name) is not None and getattr(config, name) <= 0:
            raise ValueError(f"--{name} must be positive, not {getattr(config, name)}")
    for name, most in LIMITS.items():
        if getattr(config, name) > most:
            raise ValueError(f"--{name} is {getattr(config, name):,}, past the limit of {most:,}")
    if config.rope_kept and (
        len(config.rope_kept) != 2 or config.rope_kept[0] >= config.rope_kept[1]
    ):
        raise ValueError("--rope_kept takes two wavelengths, the shorter first")
    if config.parallel_norms > 2 or (config.parallel_norms and config.encoder_layers):
        raise ValueError("--parallel_norms is 0, 1 or 2, and 0 in an encoder-decoder")
    if config.post_norm and (config.parallel_norms or config.encoder_layers):
        raise ValueError("--post_norm is not for a parallel block, nor for an encoder-decoder")
    if config.copy_tokens and config.is_decoder:
        raise ValueError("--copy_tokens is for a masked LM or an encoder-decoder")
    if config.first_values and (config.value_residual or config.copy_tokens):
        raise ValueError("--first_values needs --value_residual false and --copy_tokens false")
    zero_inputs = config.readout_zero_init and config.tie_head and not config.learned_positions
    if zero_inputs and config.init == "gpt2":
        raise ValueError(
            "--readout_zero_init needs learned positions or an untied head, or nothing learns"
        )
    if config.bias and config.num_experts > 1:
        raise ValueError("--bias and --num_experts conflict: experts have no biases")
    if (config.head_size or 0) % 4:
        raise ValueError(f"--head_size must be a multiple of 4, not {config.head_size}")
    if config.num_attention_heads % (config.kv_heads or 1):
        raise ValueError(
            f"--kv_heads {config.kv_heads} does not divide --num_attention_heads "
            f"{config.num_attention_heads}"
        )
    if config.topk_experts > config.num_experts:
        raise ValueError(
            f"--topk_experts {config.topk_experts} is more than --num_experts {config.num_experts}"
        )
    if not config.head_size and config.model_dim % (4 * config.num_attention_heads):
        raise ValueError(
            f"--num_attention_heads {config.num_attention_heads} does not divide --model_dim "
            f"{config.model_dim} into heads whose size is a multiple of 4"
        )
    for name in ("layer_pattern", "encoder_pattern"):
        if (pattern := getattr(config, name)) is not None and (not pattern or pattern.strip("LG")):
            raise ValueError(f"--{name} takes the letters L and G, not {pattern!r}")
    return config
