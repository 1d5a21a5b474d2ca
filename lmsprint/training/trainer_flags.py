"""The flags of transformers' Trainer, in which the originals' commands are written, as ours."""

import importlib.util
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lmsprint.errors import InputError, say
from lmsprint.flags import Command, build, refuse_together, report_idle, require_positive
from lmsprint.training.run import from_bf16

Strategy = Literal["no", "steps", "epoch"]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup"]
TRAINER_ALIASES = {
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
NO_EFFECT = {
    "every step is logged, to metrics.jsonl": """
        logging_first_step logging_nan_inf_filter log_level log_level_replica log_on_each_node
        disable_tqdm debug skip_memory_metrics include_num_input_tokens_seen
        include_tokens_per_second project trackio_space_id trackio_bucket_id
        trackio_static_space_id""",
    "validation scores the loss, and writes no text": """
        predict_with_generate generation_max_length generation_num_beams generation_config
        prediction_loss_only do_predict include_for_metrics include_inputs_for_metrics
        batch_eval_metrics use_legacy_prediction_loop label_names past_index use_cache""",
    "validation runs as training does, every --eval_steps and at the end": """
        eval_on_start eval_delay eval_accumulation_steps eval_do_concat_batches
        eval_use_gather_object per_gpu_eval_batch_size bf16_full_eval fp16_full_eval""",
    "rows are packed and read by one thread, in an order that follows from --seed": """
        data_seed dataloader_drop_last dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        group_by_length sortish_sampler train_sampling_strategy length_column_name
        remove_unused_columns dispatch_batches split_batches""",
    "checkpoints are whole, and a run resumes exactly": """
        save_only_model save_safetensors save_on_each_node enable_jit_checkpoint ignore_data_skip
        restore_callback_states_from_checkpoint full_determinism""",
    "ranks share the loss's weight and the optimizer's state in their own way": """
        ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph sharded_ddp fsdp fsdp_config fsdp_min_num_params
        fsdp_transformer_layer_cls_to_wrap accelerator_config parallelism_config mp_parameters
        xpu_backend average_tokens_across_devices ray_scope""",
    "--precision, --compile and --kernels choose how to compute": """
        tf32 fp16_opt_level fp16_backend half_precision_backend torch_compile_backend
        torch_compile_mode torchdynamo jit_mode_eval use_ipex use_liger_kernel liger_kernel_config
        use_mps_device tpu_num_cores tpu_metrics_debug""",
    "--gradient_checkpointing and --grad_accum_per_device save memory": """
        gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        auto_find_batch_size torch_empty_cache_steps""",
    "only --hf_model_name uploads, once and at the end": """
        hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision
        push_to_hub_model_id push_to_hub_organization""",
}
UNSUPPORTED = {
    "the optimizers are Muon and, under --learning_rate, AdamW": """
        optim=adamw_(hf|torch|torch_fused|apex_fused) optim_args optim_target_modules adafactor""",
    "--lr_scheduler_type and the warm-up are the whole schedule": "lr_scheduler_kwargs={}",
    "pretraining adds no noise to labels or embeddings": """
        label_smoothing_factor neftune_noise_alpha""",
    "this recipe exports its last weights": "load_best_model_at_end",
    "the best weights are those of the lowest validation loss": """
        metric_for_best_model=(eval_)?loss greater_is_better""",
    "--hf_model_name uploads the export": "push_to_hub",
    "the command is logged; run `hf auth login`, or set HF_TOKEN": "hub_token push_to_hub_token",
    "to hide the GPUs, set CUDA_VISIBLE_DEVICES to nothing": "no_cuda use_cpu",
}
TRAINER_DEFAULTS = dict(adam_beta1=0.9, adam_beta2=0.999, max_grad_norm=1.0, warmup_fraction=0.0)
TRAINER_BLANKS = [("max_steps", ["-1"]), ("report_to", []), ("local_rank", ["-1"])]


@dataclass(frozen=True)
class TrainerFlags:
    per_device_train_batch_size: int | None = None  # rows; times the next and the ranks is a step
    gradient_accumulation_steps: int = 1  # such micro-batches in a step
    lr_scheduler_type: Schedule | None = None  # after warm-up; linear under --learning_rate
    evaluation_strategy: Strategy | None = None  # `no` validates at the end only
    save_strategy: Strategy | None = None  # `no` saves by the clock and at the end only
    bf16: bool = False  # --precision bf16
    fp16: bool = False  # refused, for --bf16
    logging_dir: str | None = None  # --tensorboard_dir, if TensorBoard is installed

    def __post_init__(self) -> None:
        require_positive(self, "per_device_train_batch_size", "gradient_accumulation_steps")


@dataclass(frozen=True)
class IdleTrainerFlags:
    """Each comment says why the flag has no effect here."""

    per_device_eval_batch_size: int | None = None  # validation has the micro-batches of training
    logging_steps: float | None = None  # every step is logged; it is only --eval_steps' default
    logging_strategy: Strategy | None = None  # every step is logged
    resume_from_checkpoint: str | None = None  # the same command resumes the run in --output_dir
    is_training_ckpt_self: bool = False  # the same command resumes the run in --output_dir
    dataloader_num_workers: int | None = None  # one thread loads fast enough
    report_to: tuple[str, ...] | None = None  # see --tensorboard_dir and --wandb_logger
    do_train: bool = True  # --num_steps 0 only validates
    do_eval: bool = True  # a run always validates
    deepspeed: str | None = None  # the optimizer's state is always sharded over the ranks
    ddp_timeout: int | None = None  # ranks wait for each other as long as torch's default
    local_rank: int | None = None  # torchrun gives each process its rank
    use_fast_tokenizer: bool = True  # the tokenizer always is


TRAINER_GROUPS = {"trainer": TrainerFlags, "idle": IdleTrainerFlags}


def without_trainers_blanks(command: Command, words: Sequence[str]) -> dict[str, Any]:
    """Parse, leaving out the values by which Trainer means that a flag is not set."""
    command = replace(command, blanks=TRAINER_BLANKS, idle=NO_EFFECT, unsupported=UNSUPPORTED)
    given = command.parse(words)
    report_idle(IdleTrainerFlags, given)
    constant = given.get("lr_scheduler_type") == "constant"
    for name, other in itertools.permutations(["warmup_steps", "warmup_fraction"]):
        if given.get(name) == 0 and (constant or other in given):
            del given[name]
    return given


def from_trainer(given: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags for those of Trainer's that were given. `values` are ours so far."""
    flags, ours = build(TrainerFlags, given), from_bf16(given)
    if flags.fp16:
        raise InputError("--fp16 is not supported, as it needs loss scaling; use --bf16")
    in_rows = "per_device_train_batch_size", "gradient_accumulation_steps"
    if given.keys() & in_rows:
        for name in ("batch_size", "grad_accum_per_device"):
            refuse_together(given, name, *in_rows)
        rows = (flags.per_device_train_batch_size or 8) * flags.gradient_accumulation_steps
        ours["batch_size"] = rows * int(os.environ.get("WORLD_SIZE", 1)) * values["row_length"]
        if "gradient_accumulation_steps" in given:
            ours["grad_accum_per_device"] = flags.gradient_accumulation_steps
    for name, every, usual in [
        ("evaluation_strategy", "valid_loss_every", int(given.get("logging_steps") or 0) or 500),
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


def _schedule(flags: TrainerFlags, given: Mapping[str, Any]) -> dict[str, Any]:
    """Under --learning_rate, what is not given is as in Trainer."""
    ours: dict[str, Any] = {}
    cooldowns = ["cooldown", "cooldown_fraction", "cooldown_steps"]
    refuse_together(given, "lr_scheduler_type", *cooldowns)
    kind = flags.lr_scheduler_type
    if given.get("learning_rate"):
        ours = {name: value for name, value in TRAINER_DEFAULTS.items() if name not in given}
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
