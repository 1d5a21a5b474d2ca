import pytest
import torch
from helpers import run_main
from released import in_transformers, save_decoder

import finetune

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


def test_a_new_run_in_the_folder_leaves_no_old_adapter(llama, shard_folder, tmp_path):
    flags = "--task", "gpt", "--base_model", llama, "--preset", "smoke", "--num_steps", 1
    flags += "--train_data", shard_folder, "--output_dir", tmp_path, "--overwrite_output_dir"
    for more, files in [(["--lora_rank", 2], 2), ([], 0)]:
        run_main(finetune, *flags, *more)
        assert len(list(tmp_path.glob("adapter/*"))) == files
