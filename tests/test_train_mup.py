import copy
import json
import math

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    exported_weights,
    launch,
    losses,
    predicted,
    refusal,
    result_of,
    run_main,
)
from released import in_transformers

import train_mlm
import train_mup
import train_ul2
from lmsprint.hf import exports
from lmsprint.tasks.initial_values import initialised
from lmsprint.training import checkpoint
from model import ModelConfig, Transformer
from optim import OptimFlags, Optimizer, lr_and_decay, rate_factor


@pytest.fixture(scope="module")
def gpt(shard_folder):
    return ["--preset", "smoke", "--train_data", shard_folder]


def live_model(folder, *flags):
    """From the checkpoint, with muP's multipliers in the forward pass."""
    tensors, _ = checkpoint.load_newest(folder / "checkpoints")
    config = train_mup.configure(list(map(str, flags)))[1]
    model = Transformer(
        ModelConfig(**vars(config) | {"vocab_size": len(tensors["embedding.weight"])})
    )
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return model


@pytest.mark.parametrize("more", [[], ["--tie_head", "false"], ["--use_mup", "false"]], ids=str)
@pytest.mark.slow
def test_the_export_is_a_plain_gpt2_with_the_multipliers_folded_in(gpt, tmp_path, more, capsys):
    flags = *gpt, *more, "--model_dim", 64, "--output_mult", 3, "--num_steps", 40
    run_main(train_mup, *flags, "--output_dir", tmp_path)
    assert result_of(tmp_path)["val_loss"] < 2.5 and not list(tmp_path.glob("model/*.py"))
    theirs, ids = in_transformers(tmp_path / "model"), torch.arange(4, 68)
    assert type(theirs).__name__ == "GPT2LMHeadModel"
    live = exports.document_logits(live_model(tmp_path, *flags), ids)
    torch.testing.assert_close(theirs(ids[None]).logits[0], live, atol=1e-4, rtol=0)

    import transformers

    asked = "--model", tmp_path, "--text", "The red", "--max_new_tokens", 10
    (ours,) = predicted(capsys, *asked)
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "model"))
    (expected,) = pipeline("The red", max_new_tokens=10, do_sample=False)
    assert "The red" + ours["text"] == expected["generated_text"]
    assert predicted(capsys, *asked, "--temperature", 5, "--top_k", 1) == [ours]
    assert predicted(capsys, *asked, "--temperature", 5, "--top_p", 1e-6) == [ours]
    assert predicted(capsys, *asked, "--temperature", 5) != [ours]


@pytest.mark.slow
def test_an_edited_architecture_exports_with_its_code_and_can_be_tuned(gpt, tmp_path):
    import finetune

    run_main(
        train_mup, *gpt, "--rope", "half", "--qk_norm", "--unet", "--output_dir", tmp_path / "a"
    )
    assert type(in_transformers(tmp_path / "a/model")).__name__ == "LmsprintForCausalLM"
    for script, task in [(train_mup, []), (finetune, ["--task", "gpt"])]:
        folder = tmp_path / script.__name__
        run_main(script, *gpt, *task, "--base_model", tmp_path / "a", "--output_dir", folder)
        assert result_of(folder)["val_loss"] < result_of(tmp_path / "a")["val_loss"]


@pytest.mark.slow
def test_resuming_is_exact_with_dropout_and_exit_steps_leaves_a_result(gpt, tmp_path):
    flags = (
        *gpt, "--unified_dropout", 0.2, "--learning_rate", 0.01, "--log_warmup",
        "--warmup_steps", 4,
    )  # fmt: skip
    run_main(train_mup, *flags, "--output_dir", tmp_path / "a")
    run_main(train_mup, *flags, "--output_dir", tmp_path / "b", "--exit_steps", 4)
    assert result_of(tmp_path / "b")["steps"] == 4 and (tmp_path / "b/model/README.md").exists()
    run_main(train_mup, *flags, "--output_dir", tmp_path / "b")
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    torch.testing.assert_close(
        exported_weights(tmp_path / "a"), exported_weights(tmp_path / "b"), atol=0, rtol=0
    )
    run_main(train_mup, *flags, "--unified_dropout", 0, "--output_dir", tmp_path / "c")
    assert losses(tmp_path / "a")[2:] != losses(tmp_path / "c")[2:]


@pytest.mark.slow
def test_mup_survives_sharding(gpt, tmp_path):
    flags = (
        *gpt, "--learning_rate", 0.01, "--weight_decay", 0.1, "--model_dim", 64, "--num_steps", 5,
    )  # fmt: skip
    run_main(train_mup, *flags, "--output_dir", tmp_path / "one")
    launch("train_mup.py", *flags, "--output_dir", tmp_path / "two", ranks=2)
    assert dict(losses(tmp_path / "two")) == pytest.approx(dict(losses(tmp_path / "one")), abs=1e-5)


def test_a_json_file_of_mu_scalings_flags(tokenizer, tmp_path):
    import pyarrow

    (data := tmp_path / "data/lm").mkdir(parents=True)
    (tmp_path / "data/tokenizer").mkdir()
    tokenizer.save(tmp_path / "data/tokenizer")
    ids = np.random.default_rng(0).integers(4, 300, (80, 32)).tolist()
    table = pyarrow.table({"input_ids": ids, "attention_mask": [[1] * 32] * 80, "labels": ids})
    with pyarrow.ipc.new_stream(str(data / "dataset.arrow"), table.schema) as stream:
        stream.write_table(table)
    (data / "state.json").write_text(json.dumps({"_data_files": [{"filename": "dataset.arrow"}]}))
    (data / "dataset_info.json").write_text("{}")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gpt2", "n_layer": 3, "n_positions": 32})
    )
    flags = dict(
        preset="smoke", config_name=str(tmp_path / "config.json"), final_train_dir=str(data.parent),
        use_mup=True, hp_tune_base_width=16, hp_tune_actual_width=48, size_per_head=8,
        output_mult=5, initializer_range=0.05, unified_dropout=0, log_warmup=True, exit_steps=2,
        readout_zero_init=True, query_zero_init=True, max_lm_train_samples=40, do_train=True,
        per_device_train_batch_size=4, num_train_epochs=1, learning_rate=1e-3, warmup_ratio=0.01,
        max_steps=-1, report_to=[], deepspeed=None, use_fast_tokenizer=True,
        output_dir=str(tmp_path / "run"),
    )  # fmt: skip
    (tmp_path / "flags.json").write_text(json.dumps(flags))
    assert run_main(train_mup, tmp_path / "flags.json") == 0
    config, result = in_transformers(tmp_path / "run/model").config, result_of(tmp_path / "run")
    assert (config.n_layer, config.n_embd, config.n_head, config.n_positions) == (3, 48, 6, 32)
    assert (result["tokens"], result["epochs"]) == (2 * 4 * 32, 0.2)


def model_at(width, *flags):
    words = "--preset", "smoke", "--model_dim", width, "--hp_tune_base_width", 64, *flags
    config = train_mup.configure(list(map(str, words)))[1]
    return initialised(ModelConfig(**vars(config) | {"vocab_size": 256}))


def test_initial_values_are_those_of_mu_scalings_table():
    model = model_at(256, "--initializer_range", 0.05, "--readout_zero_init", "false")
    deviations = {
        "embedding": 0.05, "positions": 0.05, "blocks.1.attention.query": 0,
        "blocks.1.attention.key": 0.05 / 2, "blocks.1.mlp.up": 0.05 / 2,
        "blocks.1.attention.output": 0.05 / 4, "blocks.1.mlp.down": 0.05 / 4,
    }  # fmt: skip
    found = {name: model.get_submodule(name).weight.std().item() for name in deviations}
    assert found == pytest.approx(deviations, rel=1e-4)
    assert not model_at(256).embedding.weight.any()
    assert model_at(256, "--use_mup", "false").blocks[
        0
    ].mlp.up.weight.std().item() == pytest.approx(0.1)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_decay_is_the_same_at_every_width_and_step(optimizer):
    flags, shrunk = OptimFlags(optimizer, lr_hidden=0.1, weight_decay=0.1, warmup_steps=3), []
    for width in (64, 256):
        model = model_at(width)
        before = model.blocks[0].mlp.up.weight.norm().item()
        steps = Optimizer(model, flags, 10, CPU)
        for step in range(5):
            steps.step(step, torch.ones(()))
        shrunk.append(model.blocks[0].mlp.up.weight.norm().item() / before)
    expected = math.prod(1 - 0.01 * rate_factor(flags, step, 10) for step in range(5))
    assert shrunk == pytest.approx([expected] * 2, rel=1e-5)


def test_rates_keep_their_ratio_under_a_schedule_and_in_a_copy():
    flags = OptimFlags(learning_rate=0.01, warmup_steps=3, log_warmup=True, cooldown_fraction=None)
    model = copy.deepcopy(model_at(256))
    optimizer, watched = Optimizer(model, flags, 6, CPU), [model.embedding, model.blocks[0].mlp.up]
    for step, factor in enumerate([0, math.log(2, 3), 1, 1, 2 / 3, 1 / 3]):
        before = [linear.weight.clone() for linear in watched]
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step(step, torch.ones(()))
        moved = [
            (old - linear.weight).mean().item() for old, linear in zip(before, watched, strict=True)
        ]
        assert moved == pytest.approx([0.01 * factor, 0.01 * factor / 4], abs=1e-6)
    assert lr_and_decay(OptimFlags(lr_hidden=0.02), "hidden", model.config)[0] == 0.02  # Muon's


@pytest.mark.parametrize("script", [train_mlm, train_ul2])
@pytest.mark.slow
def test_the_other_recipes_switch_mup_on(script, gpt, tmp_path):
    flags = *gpt, "--num_steps", 3, "--learning_rate", 0.01
    for name, more in [("off", []), ("base", [32]), ("wide", [8])]:
        mup = ["--use_mup", "--hp_tune_base_width", *more] if more else []
        run_main(script, *flags, *mup, "--output_dir", tmp_path / name)  # which checks the export
    usual, wide = (
        script.configure([*map(str, flags), *more])[1]
        for more in ([], ["--use_mup", "--model_dim", "128"])
    )
    assert (wide.head_dim, wide.intermediate_dim) == (usual.head_dim, 4 * usual.intermediate_dim)
    assert losses(tmp_path / "off") == losses(tmp_path / "base") != losses(tmp_path / "wide")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_dim 40", "no multiple of --size_per_head"),
        ("--num_attention_heads 4", "--size_per_head sets it"),
        ("--rope whole --readout_zero_init", "nothing learns"),
        ("--model_load_pretrained", "--base_model"),
        ("--unified_dropout 0.1 --attn_pdrop 0", "conflict"),
        ("--learned_positions 16", "passes the 16 learned positions"),
    ],
)
def test_bad_settings_get_one_message(gpt, flags, message, capsys, tmp_path):
    assert message in refusal(capsys, train_mup, *gpt, *flags.split(), "--output_dir", tmp_path)
    assert (
        run_main(train_mup, *gpt, "--num_steps", 0, "--export", "false", "--output_dir", tmp_path)
        == 0
    )
