"""Megatron-LLM's flags as ours, and a decoder's architecture from `--model_name` and sizes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.flags import build, refuse_together, require_positive
from lmsprint.hf import loading
from lmsprint.hf.configs import config_from
from lmsprint.hf.families import FAMILIES, family_of
from lmsprint.training.run import from_bf16
from model import ModelConfig

ModelName = Literal[
    "gpt", "llama", "llama2", "llama3", "codellama", "mistral", "gemma", "falcon", "qwen2", "qwen3"
]
Granularity = Literal["full", "selective"]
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
LLAMA3_KEPT = 2048.0, 8192.0  # Llama 3.1's wavelengths
MAY_CHANGE = {
    "rope_base",
    "rope_factor",
    "rope_kept",
    "context_length",
    "local_window",
    "layer_pattern",
}
BESIDE_THE_BASE = "finetuned"  # the output's folder, where --save is --load

ALIASES = {
    "data_type": "task",
    "load": "base_model",
    "save": "output_dir",
    "data_path": "train_data",
    "train_data_path": "train_data",
    "valid_data_path": "valid_data",
    "test_data_path": "test_data",
    "vocab_file": "tokenizer",
    "train_iters": "num_steps",
    "max_steps": "num_steps",
    "seq_length": "row_length",
    "max_length": "row_length",
    "eval_interval": "valid_loss_every",
    "save_interval": "save_every",
    "lr": "learning_rate",
    "cooldown": "lr_decay_style",
    "lr_scheduler_type": "lr_decay_style",
    "lr_warmup_iters": "warmup_steps",
    "lr_warmup_fraction": "warmup_fraction",
    "adam_eps": "adam_epsilon",
    "clip_grad": "max_grad_norm",
    "hidden_size": "model_dim",
    "num_attention_heads_kv": "kv_heads",
    "kv_channels": "head_size",
    "ffn_hidden_size": "intermediate_dim",
    "layernorm_epsilon": "norm_eps",
    "rope_theta": "rope_base",
    "rope_scaling_factor": "rope_factor",
    "init_method_std": "initializer_range",
    "use_bias": "bias",
    "sliding_window_size": "local_window",
    "max_position_embeddings": "context_length",
    "dropout": "hidden_dropout",
    "exit_interval": "exit_steps",
    "exit_duration_in_mins": "exit_minutes",
    "recompute_activations": "gradient_checkpointing",
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "row_length",
}
REFUSED = {
    "fp16": "it needs loss scaling; use --bf16",
    "default_data": "give --train_data",
    "vocab_size": "the tokenizer sets it",
    **dict.fromkeys(
        ["cooldown_fraction", "cooldown_steps"],
        "the rate falls from its warm-up on; see --lr_decay_style and --lr_decay_iters",
    ),
    **dict.fromkeys(
        ["lr_hidden", "lr_embed", "lr_head", "lr_scalar"], "decoders take one --learning_rate"
    ),
}
NO_EFFECT = {
    "every step is logged, with its loss, rate, tokens and time": """
        log_num_zeros_in_grad log_batch_size_to_tensorboard log_memory_to_tensorboard
        log_world_size_to_tensorboard tensorboard_log_interval tensorboard_queue_size
        timing_log_level timing_log_option barrier_with_L1_time""",
    "the compiler chooses what to fuse": """
        no_masked_softmax_fusion no_persist_layer_norm no_gradient_accumulation_fusion onnx_safe
        transformer_impl""",
    "--bf16 alone sets the precision, and nothing is scaled": """
        loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis
        fp32_residual_connection attention_softmax_in_fp32 no_query_key_layer_scaling
        accumulate_allreduce_grads_in_fp32 fp16_lm_cross_entropy no_fp8_wgrad fp8_margin
        fp8_interval fp8_amax_history_len fp8_amax_compute_algo""",
    "torch's own engines lay out the work, and its memory": """
        DDP_impl no_contiguous_buffers_in_local_ddp no_async_tensor_model_parallel_allreduce
        no_scatter_gather_tensors_in_pipeline use_ring_exchange_p2p standalone_embedding_stage
        num_layers_per_virtual_pipeline_stage distribute_saved_activations local_rank
        empty_unused_memory_level""",
    "weights and the order of the data follow from --load and --seed": """
        no_initialization use_cpu_initialization data_parallel_random_init dataloader_type""",
    "a signal always saves a whole checkpoint, and a run resumes exactly": """
        exit_signal_handler adlr_autoresume adlr_autoresume_interval no_save_optim no_save_rng
        override_opt_param_scheduler use_checkpoint_opt_param_scheduler""",
    "--num_attention_heads_kv sets the heads of keys and values": "use_multiquery_attn",
    "--vocab_file names the tokenizer": "tokenizer_model",
    "the optimizer is AdamW": "sgd_momentum",
    "a decoder's training does not read it in Megatron-LLM either": """
        decoder_num_layers decoder_seq_length pipeline_model_parallel_split_rank mask_prob
        short_seq_prob sample_rate inference_batch_times_seqlen_threshold max_tokens_to_oom
        retriever_seq_length retriever_report_topk_accuracies retriever_score_scaling ict_head_size
        ict_load bert_load biencoder_projection_dim biencoder_shared_query_context_model
        titles_data_path query_in_block_prob use_one_sent_docs evidence_data_path block_data_path
        embedding_path indexer_batch_size indexer_log_interval num_classes img_h img_w num_channels
        patch_dim classes_fraction data_per_class_fraction no_data_sharding head_lr_mult
        iter_per_epoch dino_local_img_size dino_local_crops_number dino_head_hidden_size
        dino_bottleneck_size dino_freeze_last_layer dino_norm_last_layer dino_teacher_temp
        dino_warmup_teacher_temp dino_warmup_teacher_temp_epochs""",
}
UNSUPPORTED = {
    "no family has its norms there": "use_post_ln apply_residual_connection_post_layernorm",
    "new weights are normal; see --init_method_std": "init_method_xavier_uniform",
    "--weight_decay stays constant": """
        weight_decay_incr_style=constant start_weight_decay end_weight_decay""",
    "no step is left out; another --seed gives other batches": "skip_iters",
    "the narrowest precision is --bf16": "fp8_e4m3 fp8_hybrid",
    "the command is logged; run `wandb login`, or set WANDB_API_KEY": "wandb_api_key",
}
IN_SAMPLES = {
    "train_samples": "num_steps",
    "lr_warmup_samples": "warmup_steps",
    "lr_decay_samples": "lr_decay_iters",
}


@dataclass(frozen=True)
class SizeFlags:
    """Of a new model. Beside --base_model they are checked, but for the context and RoPE's."""

    model_name: ModelName | None = None  # the family; by default gpt
    num_layers: int | None = None  # a new model needs this and the next two
    model_dim: int | None = None  # width of the residual stream
    num_attention_heads: int | None = None  # of queries
    kv_heads: int | None = None  # of keys and values
    head_size: int | None = None  # by default the width over the heads
    intermediate_dim: int | None = None  # of the MLP; by default four widths
    context_length: int | None = None  # that the export states; by default the row's length
    local_window: int | None = None  # a token sees this many keys, its own included
    norm_eps: float | None = None  # added to the norms' variance
    rope_base: float | None = None  # by default the family's
    rope_factor: float | None = None  # slows the rotations; under llama3, the slow ones only
    initializer_range: float | None = None  # the deviation of a new model's weights
    bias: bool = False  # the blocks' linear maps have biases
    position_embedding_type: Literal["absolute", "rotary"] | None = None  # by default the family's
    glu_activation: Literal["swiglu", "geglu"] | None = None  # by default the family's
    use_rms_norm: bool = False  # in place of a layer norm
    parallel_attn: bool = False  # attention and MLP both read the block's input
    parallel_layernorm: bool = False  # each through its own norm
    no_tie_embed_logits: bool = False  # the head has its own weights
    use_checkpoint_args: bool = False  # where sizes differ from the base model's, take the model's


@dataclass(frozen=True)
class MegatronFlags:
    bf16: bool = False  # --precision bf16
    eval_only: bool = False  # --num_steps 0
    recompute_granularity: Granularity | None = None  # full is --gradient_checkpointing
    optimizer: Literal["adam", "adamw"] = "adam"  # AdamW either way
    model_type: Literal["encoder_or_decoder"] = "encoder_or_decoder"  # only this one
    data_impl: Literal["infer", "mmap"] = "infer"  # only this kind of index is read
    train_samples: int | None = None  # --train_iters, in rows or conversations
    lr_warmup_samples: int | None = None  # --lr_warmup_iters, likewise
    lr_decay_samples: int | None = None  # --lr_decay_iters, likewise


@dataclass(frozen=True)
class IdleFlags:
    """Each comment says why the flag has no effect here."""

    finetune: bool = False  # --load always starts a new run, and --save resumes its own
    no_load_optim: bool = False  # --load never reads an optimizer's state
    no_load_rng: bool = False  # randomness follows from --seed and the step
    log_params_norm: bool = False  # it is not logged
    metrics: tuple[str, ...] = ()  # all are reported
    log_interval: int | None = None  # every step is logged
    log_timers_to_tensorboard: bool = False  # train_seconds is logged
    log_learning_rate_to_tensorboard: bool = True  # it always is
    log_loss_scale_to_tensorboard: bool = True  # the loss is not scaled
    log_validation_ppl_to_tensorboard: bool = False  # it always is
    use_flash_attn: bool = False  # attention never stores its scores
    sequence_parallel: bool = False  # tensor-parallel ranks each keep the whole residual stream
    variable_seq_lengths: bool = False  # examples are packed
    use_distributed_optimizer: bool = False  # its state is always sharded
    make_vocab_size_divisible_by: int | None = None  # it is padded in training only
    no_bias_gelu_fusion: bool = False  # the compiler chooses what to fuse
    no_bias_dropout_fusion: bool = False  # the compiler chooses what to fuse
    recompute_method: str | None = None  # each block is recomputed alone
    recompute_num_layers: int | None = None  # each block is recomputed alone
    mmap_warmup: bool = False  # rows are read as they are needed
    num_workers: int | None = None  # one thread loads fast enough
    distributed_backend: str | None = None  # NCCL on GPUs, and gloo on CPUs
    wandb_resume: bool = False  # a resumed run always goes on in the same curves


def _steps_for(samples: int, given: Mapping[str, Any]) -> int:
    """How many whole steps they make, while --rampup_batch_size grows the batch and after."""
    if not (full := given.get("global_batch_size")):
        raise InputError("--rampup_batch_size and counts of samples need a --global_batch_size")
    ramp = given.get("rampup_batch_size") or (full, 1, 0)
    if len(ramp) != 3 or not (0 < ramp[0] <= full and ramp[1]) or (full - ramp[0]) % ramp[1]:
        raise InputError(
            "--rampup_batch_size takes a first size, an increment that leads from it to "
            "--global_batch_size, and the samples over which it does"
        )
    (start, increment, span), steps, seen = ramp, 0, 0
    while seen < span:
        seen += start + increment * (seen * (full - start) // increment // span)
        if seen > samples:
            return steps
        steps += 1
    return steps + (samples - seen) // full


def from_megatron(given: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags for those of Megatron-LLM's that are no mere other name."""
    flags, ours = build(MegatronFlags, given), from_bf16(given)
    if flags.recompute_granularity == "full":
        ours["gradient_checkpointing"] = True
    elif flags.recompute_granularity:
        say("--recompute_granularity selective is always so: attention never stores its scores")
    if given.get("rampup_batch_size"):
        _steps_for(0, given)  # only to check it
    refuse_together(given, "train_samples", "epochs")
    for name, other in IN_SAMPLES.items():
        if given.get(name):
            refuse_together(given, name, other)
            ours[other] = _steps_for(given[name], given)
            say(f"--{name} {given[name]} makes --{other} {ours[other]}")
    if flags.eval_only:
        ours |= {"num_steps": 0, "epochs": None}
    base, output = (
        Path(given[name]).expanduser() if given.get(name) else None
        for name in ("base_model", "output_dir")
    )
    same = base and output and base.resolve() == output.resolve()  # as Megatron-LLM's users resume
    if output and same and (output / "config.json").exists():
        ours["output_dir"] = str(output := output / BESIDE_THE_BASE)
    elif same and not flags.eval_only and given.get("num_layers"):
        say(f"{base} holds no released model, so this is a run from random weights")
        ours["base_model"] = None
    if output and flags.eval_only and (output / "run.json").exists():  # the run, and not its start
        ours |= {"base_model": str(output), "output_dir": str(output / "evaluated")}
        say(f"evaluating the export of {output}")
    elif output and flags.eval_only and same:
        ours["output_dir"] = str(output.with_name("evaluated"))
    if "output_dir" in ours:
        say(f"this run goes into {ours['output_dir']}")
    return ours


def _asked(sizes: SizeFlags, llama3: bool) -> dict[str, Any]:
    """Our settings for the flags that were given."""
    names = {field.name for field in dataclasses.fields(ModelConfig)}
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
    require_positive(
        sizes, *(name for name, value in vars(sizes).items() if not isinstance(value, bool))
    )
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
    changes = {name: value for name, value in differ.items() if free and name in MAY_CHANGE}
    for name, value in differ.items():
        fact = f"{name} is {has[name]} in {base_model}"
        if name in changes:
            say(f"{fact}, and becomes {value}")
        elif sizes.use_checkpoint_args:
            say(f"warning: {fact}, and stays so despite the flags")
        else:
            raise InputError(f"{fact}, not {value}; drop the flag, or add --use_checkpoint_args")
    return replace(config, **changes)
