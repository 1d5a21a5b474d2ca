"""The flags of transformers' Trainer, in which ROT5's and Mu-scaling's commands are written."""

import importlib.util
import os
from dataclasses import dataclass
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.flags import Original, Positive, Spelled, Values, build, refuse_together

Strategy = Literal["no", "steps", "epoch"]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup"]
ALIASES = {
    "max_steps": "num_steps",
    "num_train_epochs": "epochs",
    "warmup_ratio": "warmup_fraction",
    "eval_steps": "valid_loss_every",
    "eval_strategy": "evaluation_strategy",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "lr": "learning_rate",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "run_name": "wandb_name",
    "torch_compile": "compile",
}
IGNORED = {
    "every step is logged, to metrics.jsonl": """
        logging_first_step logging_nan_inf_filter log_level log_level_replica log_on_each_node
        disable_tqdm debug skip_memory_metrics include_num_input_tokens_seen
        include_tokens_per_second project trackio_space_id trackio_bucket_id
        trackio_static_space_id logging_strategy""",
    "validation scores the loss, and writes no text": """
        predict_with_generate generation_max_length generation_num_beams generation_config
        prediction_loss_only do_predict include_for_metrics include_inputs_for_metrics
        batch_eval_metrics use_legacy_prediction_loop label_names past_index use_cache""",
    "validation runs as training does, every --eval_steps and at the end": """
        eval_on_start eval_delay eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object per_gpu_eval_batch_size bf16_full_eval fp16_full_eval
        per_device_eval_batch_size do_eval""",
    "rows are packed and read by one thread, in an order that follows from --seed": """
        data_seed dataloader_drop_last dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        group_by_length sortish_sampler train_sampling_strategy length_column_name
        remove_unused_columns dispatch_batches split_batches dataloader_num_workers""",
    "checkpoints are complete, and the same command resumes the run in --output_dir exactly": """
        save_only_model save_safetensors save_on_each_node enable_jit_checkpoint ignore_data_skip
        restore_callback_states_from_checkpoint full_determinism resume_from_checkpoint
        is_training_ckpt_self""",
    "torchrun starts the ranks, and the optimizer's state is always sharded over them (ZeRO)": """
        ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph sharded_ddp fsdp fsdp_config fsdp_min_num_params
        fsdp_transformer_layer_cls_to_wrap accelerator_config parallelism_config mp_parameters
        xpu_backend average_tokens_across_devices ray_scope deepspeed ddp_timeout local_rank""",
    "--precision, --compile and --kernels choose how to compute": """
        tf32 fp16_opt_level fp16_backend half_precision_backend torch_compile_backend
        torch_compile_mode torchdynamo jit_mode_eval use_ipex use_liger_kernel liger_kernel_config
        use_mps_device tpu_num_cores tpu_metrics_debug use_fast_tokenizer""",
    "--gradient_checkpointing and --grad_accum_per_device save memory": """
        gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        auto_find_batch_size torch_empty_cache_steps""",
    "only --hf_model_name uploads, once and at the end": """
        hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision
        push_to_hub_model_id push_to_hub_organization""",
    "--tensorboard_dir and --wandb_logger choose where metrics go": "report_to",
    "--num_steps 0 validates without training": "do_train",
    "the optimizers are Muon and, under --learning_rate, AdamW": """
        optim=adamw_(hf|torch|torch_fused|apex_fused) optim_args=none optim_target_modules=none
        adafactor=false""",
    "--lr_scheduler_type and the warm-up are the whole schedule": "lr_scheduler_kwargs={}",
    "pretraining adds no noise to labels or embeddings": """
        label_smoothing_factor=0 neftune_noise_alpha=0""",
    "fp16 needs loss scaling; use --bf16": "fp16=false",
    "this recipe exports its last weights": "load_best_model_at_end=false",
    "the best weights are those of the lowest validation loss": """
        metric_for_best_model=(eval_)?loss greater_is_better=false""",
    "--hf_model_name uploads the export": "push_to_hub=false",
    "the command is logged; run `hf auth login`, or set HF_TOKEN": """
        hub_token=none push_to_hub_token=none""",
    "to hide the GPUs, set CUDA_VISIBLE_DEVICES to nothing": "no_cuda=false use_cpu=false",
}
DEFAULTS = dict(adam_beta1=0.9, adam_beta2=0.999, max_grad_norm=1.0, warmup_fraction=0.0)


@dataclass(frozen=True)
class TrainerFlags:
    per_device_train_batch_size: Positive[int | None] = None  # rows in a rank's micro-batch
    gradient_accumulation_steps: Positive[int] = 1  # micro-batches of a rank in each step
    lr_scheduler_type: Schedule | None = None  # decay after warm-up; linear under --learning_rate
    evaluation_strategy: Strategy | None = None  # `no` validates only at the end
    save_strategy: Strategy | None = None  # `no` saves only every --save_minutes and at the end
    logging_steps: float | None = None  # only the default of --eval_steps: every step is logged
    bf16: bool = False  # --precision bf16
    logging_dir: str | None = None  # --tensorboard_dir, if TensorBoard is installed


def from_bf16(given: Values) -> dict[str, Any]:
    """--precision, as Trainer and Megatron-LLM spell it."""
    refuse_together(given, "bf16", "precision")
    return {"precision": "bf16" if given["bf16"] else "fp32"} if "bf16" in given else {}


def unset(spelled: Values) -> Spelled:
    """To Trainer, --max_steps -1 is not set. Nor is a warm-up of 0 beside one of another unit, or
    beside a constant schedule."""
    warmups = [x for x in ("warmup_steps", "warmup_ratio", "warmup_fraction") if x in spelled]
    zeros = [(name, spelled[name]) for name in warmups if spelled[name] in (["0"], ["0.0"])]
    constant = spelled.get("lr_scheduler_type") == ["constant"]
    return [("max_steps", ["-1"]), *(zeros if constant else zeros[: len(warmups) - 1])]


def translate(given: Values, values: Values) -> dict[str, Any]:
    flags, ours = build(TrainerFlags, given), from_bf16(given)
    if "logging_steps" in given:
        say("--logging_steps has no effect on logging; it is only the default of --eval_steps")
    in_rows = "per_device_train_batch_size", "gradient_accumulation_steps"
    if given.keys() & in_rows:
        for name in ("batch_size", "grad_accum_per_device"):
            refuse_together(given, name, *in_rows)
        rows = (flags.per_device_train_batch_size or 8) * flags.gradient_accumulation_steps
        ours["batch_size"] = rows * int(os.environ.get("WORLD_SIZE", 1)) * values["row_length"]
        if "gradient_accumulation_steps" in given:
            ours["grad_accum_per_device"] = flags.gradient_accumulation_steps
    for name, every, usual in [
        ("evaluation_strategy", "valid_loss_every", int(flags.logging_steps or 0) or 500),
        ("save_strategy", "save_every", 500),
    ]:
        if given.get(name) == "epoch":
            raise InputError(f"--{name} epoch is not supported; give --{every} in steps")
        if given.get(name) == "no" and given.get(every):
            raise InputError(f"--{name} no and --{every} conflict; give only one")
        if given.get(name):
            ours[every] = given.get(every, usual) if given[name] == "steps" else 0
    if flags.logging_dir and "tensorboard_dir" not in given:
        if importlib.util.find_spec("tensorboard"):
            ours["tensorboard_dir"] = flags.logging_dir
        else:
            say("--logging_dir has no effect without `pip install tensorboard`")
    return ours | _schedule(flags, given)


def _schedule(flags: TrainerFlags, given: Values) -> dict[str, Any]:
    """Under --learning_rate, what is not given is as in Trainer."""
    ours: dict[str, Any] = {}
    cooldowns = ["cooldown", "cooldown_fraction", "cooldown_steps"]
    refuse_together(given, "lr_scheduler_type", *cooldowns)
    kind = flags.lr_scheduler_type
    if given.get("learning_rate"):
        ours = {name: value for name, value in DEFAULTS.items() if name not in given}
        if given.keys() & {"log_warmup", "warmup_steps"}:
            ours.pop("warmup_fraction", None)
        kind = kind or (None if given.keys() & set(cooldowns) else "linear")
        if ours:
            say(f"as in Trainer, that comes with {' '.join(f'--{k} {v}' for k, v in ours.items())}")
    if kind in ("linear", "cosine"):
        ours |= {"cooldown": kind, "cooldown_fraction": None}
    elif kind:
        ours["cooldown_fraction"] = 0.0
    if kind == "constant":
        refuse_together(given, "lr_scheduler_type", "warmup_steps", "warmup_fraction")
        ours["warmup_fraction"] = 0.0
    return ours


ORIGINAL = Original("Trainer", ALIASES, {}, IGNORED, TrainerFlags, translate, unset)
