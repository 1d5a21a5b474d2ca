import dataclasses
import json
import shlex

import pytest
from helpers import refusal

import train_mup
import train_ul2
from lmsprint.errors import InputError
from lmsprint.mup.sweep import earlier_runs
from lmsprint.originals import rot5
from lmsprint.training.reports import write_report

# Those of transformers 4.25, 4.36 and 4.57 that later releases dropped.
DROPPED = """overwrite_output_dir per_gpu_train_batch_size per_gpu_eval_batch_size warmup_ratio
    logging_dir save_safetensors no_cuda use_mps_device jit_mode_eval fp16_opt_level
    half_precision_backend tpu_num_cores tpu_metrics_debug past_index fsdp_min_num_params
    fsdp_transformer_layer_cls_to_wrap adafactor group_by_length use_legacy_prediction_loop
    include_inputs_for_metrics fp16_backend push_to_hub_model_id push_to_hub_organization
    push_to_hub_token mp_parameters torchdynamo ray_scope include_tokens_per_second
    evaluation_strategy use_ipex dispatch_batches split_batches xpu_backend sharded_ddp"""
# The flags that ROT5's six commands for TinyStories share, and then each one's own.
SHARED = """--output_dir=out --final_output_dir best --evaluation_strategy steps
    --per_device_train_batch_size 150 --per_device_eval_batch_size 150 --learning_rate 0.0005
    --gradient_accumulation_steps 1 --num_train_epochs 1 --weight_decay 0.01 --warmup_ratio 0.01
    --lr_scheduler_type linear --logging_dir board --logging_steps 100 --generation_max_length 512
    --save_steps 100 --save_strategy steps --save_total_limit 10 --load_best_model_at_end True
    --bf16 True --gradient_checkpointing True --deepspeed zero.json --dataset_path stories
    --eval_name validation --tokenizer_name mistralai/Mistral-7B-Instruct-v0.2 --local_rank=0"""
OWN = [
    "--per_device_train_batch_size 128",
    "",
    "--kv_heads 4",
    "--kv_heads 4 --num_experts 8",
    "--kv_heads 4 --num_experts 4 --aux_loss True",
    "--kv_heads 4 --d_model 512 --d_ff 512 --num_heads 16 --d_kv 32 --num_layers 8 "
    "--gradient_accumulation_steps 20",
]


@pytest.mark.parametrize("own", OWN)
def test_rot5s_own_commands_are_accepted(own, monkeypatch, capsys):
    monkeypatch.setattr(rot5, "named_split", lambda folder, name, _: f"{folder}/{name}")
    flags, _ = train_ul2.configure(shlex.split(f"--preset base {SHARED} {own}"))
    assert (flags.tensorboard_dir, flags.valid_loss_every) == ("board", 100)
    assert "--generation_max_length has no effect" in capsys.readouterr().err


def test_a_logging_dir_costs_no_run_without_tensorboard(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert train_ul2.configure(["--logging_dir", "board"])[0].tensorboard_dir is None
    assert "pip install tensorboard" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", [train_ul2, train_mup])
def test_every_flag_of_trainers_is_honoured_reported_or_refused(recipe, capsys):
    from transformers import Seq2SeqTrainingArguments

    names = [flag.name for flag in dataclasses.fields(Seq2SeqTrainingArguments) if flag.init]
    assert len(names) > 100
    for name in [*names, *DROPPED.split()]:
        try:
            given = recipe.COMMAND.parse([f"--{name}", "1"])
        except InputError as error:
            assert "is not supported: " in str(error) or "takes one of" in str(error)
        else:
            assert given or f"--{name} has no effect here: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "steps", "fraction"),
    [
        ("--warmup_steps 0 --warmup_ratio 0.3", None, 0.3),
        ("--warmup_steps 7 --warmup_ratio 0.0", 7, 0.0),
        ("--warmup_steps 0 --lr_scheduler_type constant --max_steps -1", None, 0.0),
        ("--warmup_steps 0", 0, 0.0),
    ],
)
def test_a_warm_up_of_zero_gives_way(words, steps, fraction):
    flags, _ = train_ul2.configure(words.split())
    assert (flags.warmup_steps, flags.warmup_fraction) == (steps, fraction)


def test_a_sweep_that_recorded_an_ignored_flag_resumes(tmp_path):
    write_report(path := tmp_path / "sweep.json", {"identity": {"--do_train": True}, "runs": [{}]})
    assert earlier_runs(path, {}, overwrite=False) == [{}]
    with pytest.raises(InputError, match=r"differs in --seed\."):
        earlier_runs(path, {"--seed": 1}, overwrite=False)


def test_a_flag_that_would_change_the_result_passes_only_where_it_is_off(capsys, tmp_path):
    off = dict(optim="adamw_torch", adafactor=False, label_smoothing_factor=0.0, hub_token=None)
    path = tmp_path / "a.json"
    path.write_text(json.dumps(off | {"fsdp_config": {"xla": False}, "run_name": "mine"}))
    flags, _ = train_ul2.configure([str(path), "--no_dataloader_pin_memory"])
    assert flags.wandb_name == "mine"
    assert "--optim, --adafactor have no effect" in capsys.readouterr().err
    for words in ("--optim adafactor", "--adafactor", "--label_smoothing_factor 0.1"):
        assert "is not supported: " in refusal(capsys, train_ul2, *words.split())
    assert "last weights" in refusal(capsys, train_mup, "--load_best_model_at_end")
    assert "sesame" not in refusal(capsys, train_ul2, "--hub_token", "sesame")
