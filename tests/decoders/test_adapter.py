import json
import shutil

import pytest
import torch
from helpers import predicted, run_main
from released import in_transformers, save_decoder

import finetune
from lmsprint.text.chat import chatml

IDS = torch.arange(4, 40)[None]


@pytest.mark.parametrize(
    ("name", "task"),
    [("qwen2", "instruction"), ("gemma", "instruction"), ("gpt", "gpt"), ("falcon-40b", "gpt")],
)
def test_peft_makes_the_export_of_the_base_and_the_adapter(
    name, task, tokenizer, chat_file, shard_folder, tmp_path
):
    """Conversations add two tokens, to an untied head and to a tied one. GPT-2 and Falcon stack
    three matrices in one."""
    import peft

    base = save_decoder(tmp_path / "base", name, tokenizer)
    run_main(
        finetune, "--task", task, "--base_model", base, "--preset", "smoke", "--num_steps", 2,
        "--train_data", chat_file if task == "instruction" else shard_folder, "--lr", 0.03,
        "--lora_rank", 2, "--lora_alpha", 3, "--output_dir", tmp_path / "run",
    )  # fmt: skip
    merged, model = in_transformers(tmp_path / "run/model"), in_transformers(base)
    ids = torch.cat([IDS, torch.tensor([[merged.config.vocab_size - 1, 5]])], dim=1)
    model.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    assert (model(ids).logits - merged(ids).logits).abs().mean() > 0.05
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "run/adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)
    assert adapted.peft_config["default"].base_model_name_or_path == str(base)


@pytest.fixture
def lora(llama, chat_file, tmp_path):
    return (
        finetune, "--task", "instruction", "--base_model", llama, "--preset", "smoke",
        "--train_data", chat_file, "--lora_rank", 8, "--output_dir", tmp_path / "run",
    )  # fmt: skip


@pytest.mark.slow
def test_an_adapter_loads_alone_and_its_replies_stop(lora, llama, tmp_path, monkeypatch, capsys):
    import peft
    import transformers

    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "base")
    run_main(*lora, "--base_model", "base", "--num_steps", 60, "--lr", 0.01)
    settings = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == "base"
    model = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/adapter")
    asked = [{"role": "user", "content": "hides deep"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    (ours,) = predicted(capsys, "--model", "run", "--text", "hides deep")
    assert ours["stopped"] and tokenizer.decode(reply) == ours["text"] + tokenizer.eos_token


def test_an_adapter_has_the_stop_token_of_its_bases_template(lora, llama, tmp_path):
    import transformers

    base = shutil.copytree(llama, tmp_path / "base")
    (base / "chat_template.jinja").write_text(chatml(end="'[MASK]'"))
    (base / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.5}))
    run_main(*lora, "--base_model", base, "--num_steps", 1)
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "run/adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/adapter")
    assert tokenizer.convert_tokens_to_ids("[MASK]") in settings.eos_token_id
    assert settings.repetition_penalty == 1.5 and "[MASK]" in tokenizer.chat_template


def test_an_adapter_of_a_run_names_its_export(lora, tmp_path):
    run_main(*lora, "--num_steps", 1, "--output_dir", tmp_path / "first")
    run_main(*lora, "--num_steps", 1, "--base_model", tmp_path / "first")
    settings = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path / "first/model")


@pytest.mark.parametrize("change", ["--rope_scaling_factor 4", "--rope_theta 50"])
def test_there_is_no_adapter_where_the_base_would_compute_otherwise(lora, change, tmp_path, capsys):
    run_main(*lora, "--num_steps", 1, *change.split())
    assert "no adapter for PEFT, as one cannot change its base's rope_" in capsys.readouterr().err
    assert (tmp_path / "run/model/config.json").exists() and not (tmp_path / "run/adapter").exists()


def test_an_adapter_of_an_early_step_goes_with_its_export(lora, tmp_path):
    run_main(*lora, "--num_steps", 4, "--exit_steps", 3)
    assert (tmp_path / "run/adapter/adapter_config.json").exists()
    run_main(*lora, "--num_steps", 4, "--export", "false")
    assert not (tmp_path / "run/adapter").exists()


def test_a_new_run_in_the_folder_leaves_no_old_adapter(llama, shard_folder, tmp_path):
    flags = "--task", "gpt", "--base_model", llama, "--preset", "smoke", "--num_steps", 1
    flags += "--train_data", shard_folder, "--output_dir", tmp_path, "--overwrite_output_dir"
    for more, files in [(["--lora_rank", 2], 5), ([], 0)]:
        run_main(finetune, *flags, *more)
        assert len(list(tmp_path.glob("adapter/*"))) == files
