"""Megatron-LLM's flags, for finetune_decoder.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.flags import LIMITS, Original, Values, build, refuse_together
from lmsprint.originals.trainer import from_bf16
from lmsprint.training.optimizer_flags import LRS

Granularity = Literal["full", "selective"]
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
        "the decay starts where warm-up ends; see --lr_decay_style and --lr_decay_iters",
    ),
    **dict.fromkeys(LRS, "decoders take one --learning_rate"),
}
IGNORED = {
    "every step is logged, with only its loss, learning rate, tokens and time": """
        log_num_zeros_in_grad log_batch_size_to_tensorboard log_memory_to_tensorboard
        log_world_size_to_tensorboard tensorboard_log_interval tensorboard_queue_size
        timing_log_level timing_log_option barrier_with_L1_time log_params_norm log_interval
        log_timers_to_tensorboard log_learning_rate_to_tensorboard log_loss_scale_to_tensorboard""",
    "validation reports all its metrics": "metrics log_validation_ppl_to_tensorboard",
    "the compiler chooses what to fuse": """
        no_masked_softmax_fusion no_persist_layer_norm no_gradient_accumulation_fusion onnx_safe
        transformer_impl no_bias_gelu_fusion no_bias_dropout_fusion use_flash_attn""",
    "--bf16 alone sets the precision, and nothing is scaled": """
        loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis
        fp32_residual_connection attention_softmax_in_fp32 no_query_key_layer_scaling
        accumulate_allreduce_grads_in_fp32 fp16_lm_cross_entropy no_fp8_wgrad fp8_margin
        fp8_interval fp8_amax_history_len fp8_amax_compute_algo""",
    "torch's FSDP2, tensor and pipeline parallelism lay out the work, and shard the optimizer": """
        DDP_impl no_contiguous_buffers_in_local_ddp no_async_tensor_model_parallel_allreduce
        no_scatter_gather_tensors_in_pipeline use_ring_exchange_p2p standalone_embedding_stage
        num_layers_per_virtual_pipeline_stage distribute_saved_activations local_rank
        empty_unused_memory_level use_distributed_optimizer distributed_backend""",
    "tensor-parallel ranks each keep the whole residual stream": "sequence_parallel",
    "each block is recomputed alone": "recompute_method recompute_num_layers",
    "one thread reads and packs the rows": "variable_seq_lengths mmap_warmup num_workers",
    "the vocabulary is padded only in training": "make_vocab_size_divisible_by",
    "--load always starts a new run, and --save resumes its own": """
        finetune no_load_optim no_load_rng""",
    "weights and the order of the data follow from --load and --seed": """
        no_initialization use_cpu_initialization data_parallel_random_init dataloader_type""",
    "a signal always saves a whole checkpoint, and a run resumes exactly": """
        exit_signal_handler adlr_autoresume adlr_autoresume_interval no_save_optim no_save_rng
        override_opt_param_scheduler use_checkpoint_opt_param_scheduler wandb_resume""",
    "--num_attention_heads_kv sets the heads of keys and values": "use_multiquery_attn",
    "--vocab_file names the tokenizer": "tokenizer_model",
    "the optimizer is AdamW": "sgd_momentum optimizer=adamw?",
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
    "this recipe trains only decoders": "model_type=encoder_or_decoder",
    "only mmap indices are read": "data_impl=infer|mmap",
    "no family has its norms there": """
        use_post_ln=false apply_residual_connection_post_layernorm=false""",
    "new weights are normal; see --init_method_std": "init_method_xavier_uniform=false",
    "--weight_decay stays constant": """
        weight_decay_incr_style=constant start_weight_decay=none end_weight_decay=none""",
    "no step is left out; another --seed gives other batches": "skip_iters=none",
    "the narrowest precision is --bf16": "fp8_e4m3=false fp8_hybrid=false",
    "the command is logged; run `wandb login`, or set WANDB_API_KEY": "wandb_api_key=none",
}
IN_SAMPLES = {
    "train_samples": "num_steps",
    "lr_warmup_samples": "warmup_steps",
    "lr_decay_samples": "lr_decay_iters",
}


@dataclass(frozen=True)
class MegatronFlags:
    bf16: bool = False  # --precision bf16
    eval_only: bool = False  # --num_steps 0
    recompute_granularity: Granularity | None = None  # full is --gradient_checkpointing
    train_samples: int | None = None  # --train_iters, in rows or conversations
    lr_warmup_samples: int | None = None  # --lr_warmup_iters, in rows or conversations
    lr_decay_samples: int | None = None  # --lr_decay_iters, in rows or conversations


def _steps_for(samples: int, given: Values) -> int:
    """The whole steps that this many samples make, under any --rampup_batch_size."""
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
        if seen > samples or steps > LIMITS["num_steps"]:
            return steps
        steps += 1
    return steps + (samples - seen) // full


def translate(given: Values, values: Values) -> dict[str, Any]:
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
            if ours[other] > (most := LIMITS["num_steps"]):
                raise InputError(f"--{name} {given[name]} is past the limit of {most:,} steps")
            say(f"--{name} {given[name]} makes --{other} {ours[other]}")
    if flags.eval_only:
        ours |= {"num_steps": 0, "epochs": None}
    return ours | _folders(given, flags.eval_only)


def _folders(given: Values, eval_only: bool) -> dict[str, Any]:
    """Megatron-LLM's users resume by giving one folder as --load and --save. We keep them apart."""
    ours: dict[str, Any] = {}
    base, output = (
        Path(given[name]).expanduser() if given.get(name) else None
        for name in ("base_model", "output_dir")
    )
    same = base and output and base.resolve() == output.resolve()
    if output and same and (output / "config.json").exists():
        ours["output_dir"] = str(output := output / "finetuned")
    elif same and not eval_only and given.get("num_layers"):
        say(f"{base} holds no released model, so this is a run from random weights")
        ours["base_model"] = None
    if output and eval_only and (output / "run.json").exists():  # the run, and not its start
        ours |= {"base_model": str(output), "output_dir": str(output / "evaluated")}
        say(f"evaluating the export of {output}")
    elif output and eval_only and same:
        ours["output_dir"] = str(output.with_name("evaluated"))
    if "output_dir" in ours:
        say(f"this run goes into {ours['output_dir']}")
    return ours


ORIGINAL = Original("Megatron-LLM", ALIASES, REFUSED, IGNORED, MegatronFlags, translate)
