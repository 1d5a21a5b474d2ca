"""A decoder's architecture from `--model_name` and sizes, and the flags that follow from others."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from lmsprint.decoders.parallel import GridFlags
from lmsprint.decoders.steps import choose_row_length
from lmsprint.errors import InputError, say
from lmsprint.flags import Positive, build, refuse_together
from lmsprint.hf import loading
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES, family_of
from lmsprint.old_runs import earlier_settings
from lmsprint.originals import megatron
from lmsprint.tasks.next_token import BorderFlags
from model import ModelConfig

ModelName = Literal[
    "gpt", "llama", "llama2", "llama3", "codellama", "mistral", "gemma", "falcon", "qwen2", "qwen3"
]
MODEL_NAMES: dict[str, dict[str, Any]] = {  # beside the settings that the family always has
    "gpt": dict(family="gpt2", mlp="gelu_tanh"),
    "llama": dict(family="llama", norm_eps=1e-6),
    "llama2": dict(family="llama"),
    "codellama": dict(family="llama", rope_base=1e6),
    "llama3": dict(family="llama", rope_base=5e5),
    "mistral": dict(family="mistral", layer_pattern="L", local_window=4096),
    "gemma": dict(family="gemma", norm_eps=1e-6, mlp="geglu_tanh"),
    "falcon": dict(family="falcon", mlp="gelu", bias=False, parallel_norms=1, kv_heads=1),
    **{name: dict(family=name, norm_eps=1e-6, rope_base=1e6) for name in ("qwen2", "qwen3")},
}
LLAMA3_KEPT = 2048.0, 8192.0  # the wavelengths between which Llama 3.1's RoPE scaling sets in
# The settings in which the flags may differ from a base model's, to extend its context.
MAY_CHANGE = "rope_base rope_factor rope_kept context_length local_window layer_pattern"
SMOKE_SIZES = dict(num_layers=2, model_dim=32, num_attention_heads=4)
ONLY_FOR = {
    "gpt": [*vars(BorderFlags()), "split_on", "token_dtype"],
    "instruction": ["scalar_loss_mask", "label_field", "pair_field"],
}


@dataclass(frozen=True)
class SizeFlags:
    """A new model's. With --base_model they must match it, except for the context and RoPE."""

    model_name: ModelName | None = None  # the family; by default gpt
    num_layers: Positive[int | None] = None  # blocks; a new model needs this
    model_dim: Positive[int | None] = None  # the model's width; a new model needs this
    num_attention_heads: Positive[int | None] = None  # query heads; a new model needs this
    kv_heads: Positive[int | None] = None  # heads of keys and values (grouped-query attention)
    head_size: Positive[int | None] = None  # channels a head; by default width over heads
    intermediate_dim: Positive[int | None] = None  # the MLP's width; by default 4 x --model_dim
    context_length: Positive[int | None] = None  # for config.json; by default --row_length
    local_window: Positive[int | None] = None  # sliding window, with the token itself
    norm_eps: Positive[float | None] = None  # the norms' epsilon
    rope_base: Positive[float | None] = None  # RoPE's theta; by default the family's
    rope_factor: Positive[float | None] = None  # RoPE scaling: linear, or Llama 3's under llama3
    initializer_range: Positive[float | None] = None  # standard deviation of new weights
    bias: bool = False  # the blocks' linear layers have biases
    position_embedding_type: Literal["absolute", "rotary"] | None = None  # by default the family's
    glu_activation: Literal["swiglu", "geglu"] | None = None  # by default the family's
    use_rms_norm: bool = False  # RMSNorm in place of LayerNorm
    parallel_attn: bool = False  # attention and MLP both read the block's input
    parallel_layernorm: bool = False  # parallel attention and MLP each have their own norm
    no_tie_embed_logits: bool = False  # the output head does not share the embedding's weights
    use_checkpoint_args: bool = False  # where sizes differ from the base model's, take the model's


def _asked(sizes: SizeFlags, llama3: bool) -> dict[str, Any]:
    """The fields of `ModelConfig` that the flags ask for."""
    names = vars(ModelConfig())
    asked = {name: value for name, value in vars(sizes).items() if name in names and value}
    switches: list[tuple[Any, dict[str, Any]]] = [
        (sizes.use_rms_norm, dict(norm="rms", norm_bias=False)),
        (sizes.glu_activation, dict(mlp=sizes.glu_activation)),
        (sizes.parallel_layernorm, dict(parallel_norms=2)),
        (sizes.no_tie_embed_logits, dict(tie_head=False)),
        (sizes.local_window, dict(layer_pattern="L")),
        (sizes.position_embedding_type == "rotary", dict(rope="whole")),
        (sizes.position_embedding_type == "absolute", dict(rope="none")),
        (llama3 and (sizes.rope_factor or 1) != 1, dict(rope_kept=LLAMA3_KEPT)),
    ]
    return asked | {k: v for on, settings in switches if on for k, v in settings.items()}


def _new_config(sizes: SizeFlags, row_length: int) -> ModelConfig:
    if not (sizes.num_layers and sizes.model_dim and sizes.num_attention_heads):
        raise InputError(
            "give a --base_model, or for a new model --model_name, --num_layers, --hidden_size and "
            "--num_attention_heads"
        )
    row = MODEL_NAMES[sizes.model_name or "gpt"]
    values = FAMILIES[row["family"]].fixed | dict(
        init="gpt2",
        mlp="swiglu",
        norm_eps=1e-5,
        rope_base=1e4,
        context_length=row_length,
        intermediate_dim=4 * sizes.model_dim,
        tie_head=row["family"] not in ("llama", "mistral"),
        embedding_scale=sizes.model_dim**0.5 if row["family"] == "gemma" else 1.0,
        parallel_norms=int(sizes.parallel_attn),
    )
    values |= row | _asked(sizes, sizes.model_name == "llama3")
    if row["family"] == "gemma" and values["mlp"] == "geglu":
        values["mlp"] = "geglu_tanh"
    values["learned_positions"] = values["context_length"] if values["rope"] == "none" else 0
    return config_from(values)


def architecture(sizes: SizeFlags, base_model: str | None, row_length: int) -> ModelConfig:
    if base_model is None:
        return _new_config(sizes, row_length)
    config = loading.load_config(base_model)
    if not config.is_decoder:
        raise InputError(f"this task needs a decoder, which {base_model} is not")
    if config.head_projection or config.head_bias or config.logit_softcap:
        raise InputError(
            f"{base_model} has a head of its own design; go on with train_mup.py --base_model"
        )
    family = family_of(config)
    if sizes.model_name and MODEL_NAMES[sizes.model_name]["family"] != family:
        raise InputError(
            f"{base_model} is a {family or 'custom model'}, not a {sizes.model_name}; drop "
            "--model_name"
        )
    has = vars(config) | {
        "kv_heads": config.kv_heads or config.num_attention_heads,
        "head_size": config.head_dim,
        "mlp": config.mlp.removesuffix("_tanh"),
        "context_length": config.learned_positions or config.context_length,
    }
    asked = _asked(sizes, sizes.model_name == "llama3" and not config.rope_kept)
    asked |= {"parallel_norms": 1} if sizes.parallel_attn and not config.parallel_norms else {}
    differ = {name: value for name, value in asked.items() if value != has[name]}
    differ.pop("initializer_range", None)
    free = not sizes.use_checkpoint_args and not config.learned_positions
    changes = {name: value for name, value in differ.items() if free and name in MAY_CHANGE.split()}
    for name, value in differ.items():
        fact = f"{name} is {has[name]} in {base_model}"
        if name in changes:
            say(f"{fact}, and becomes {value}")
        elif sizes.use_checkpoint_args:
            say(f"warning: {fact}, and stays so despite the flags")
        else:
            raise InputError(f"{fact}, not {value}; drop the flag, or add --use_checkpoint_args")
    return replace(config, **changes)


def settle(preset: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], ModelConfig]:
    """The flags' values, and the architecture."""
    refuse_together(given, "num_steps", "epochs")
    refuse_together(given, "minutes", "num_steps", "epochs", "min_epochs", "train_samples")
    refuse_together(given, "warmup_steps", "warmup_fraction")
    refuse_together(given, "global_batch_size", "batch_size")
    refuse_together(given, "micro_batch_size", "grad_accum_per_device")
    refuse_together(given, "eval_iters", "valid_tokens")
    refuse_together(given, "train_bpe", "tokenizer", "base_model")
    if given.get("task") == "instruction":  # conversations are always kept apart
        given |= dict.fromkeys(["reset_attention_mask", "reset_position_ids"], False)
    for task, names in ONLY_FOR.items():
        if given.get("task", "gpt") != task and (name := next(filter(given.get, names), None)):
            raise InputError(f"--{name} is for --task {task}")
    given |= megatron.translate(given, preset)
    values, base = dict(preset), given.get("base_model")
    if {"num_steps", "epochs", "minutes"} & set(given):
        values |= dict.fromkeys(["epochs", "min_epochs", "max_epochs"])
    values |= earlier_settings(given)
    held = given.get("valid_data") or given.get("test_data")
    if not given.get("train_data") and (given.get("num_steps") != 0 or not held):
        raise InputError("give --train_data, or --valid_data with --num_steps 0 to evaluate only")
    for name, needed in [("lora_alpha", "lora_rank"), ("lora_rank", "base_model")]:
        if given.get(name) and not given.get(needed):
            raise InputError(f"--{name} needs --{needed}")

    smoke = given["preset"] == "smoke" and not base
    sizes = {name: values.get(name, size) for name, size in SMOKE_SIZES.items() if smoke}
    config = architecture(build(SizeFlags, sizes | given), base, (values | given)["row_length"])
    row = choose_row_length(given.get("row_length"), values["row_length"], config)
    values["batch_size"] = row * max(1, values["batch_size"] // max(1, row))
    if given.get("micro_batch_size") and "batch_size" not in given:
        copies = build(GridFlags, given).grid(int(os.environ.get("WORLD_SIZE", 1))).data
        values["global_batch_size"] = given["micro_batch_size"] * copies  # as in Megatron-LLM
    return values | given | {"row_length": row}, config


def require_splittable(flags: Any, config: ModelConfig, ranks: int) -> None:
    grid = flags.grid(ranks)
    if fault := grid.fault(config):
        raise InputError(fault)
    if flags.lora_rank and grid.data != ranks:
        raise InputError("--lora_rank works alone or under FSDP2, with no tensor or pipeline ranks")
