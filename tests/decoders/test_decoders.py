"""Every family against transformers: on import, in training and after export."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import predicted, refusal, run_main
from released import DECODERS, in_transformers, save_decoder

import finetune
from data import BatchShape, Rows
from lmsprint.decoders.stage import Stage
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading, weights
from lmsprint.hf.weights import Naming
from lmsprint.tasks.frozen import freeze
from lmsprint.tasks.generation import Sampling, continue_ids


def gradients_of(model, ids):
    """Through the stage that finetune.py trains, under transformers' names."""
    stage, count = Stage(model.config).to_empty(device="cpu"), len(ids) - 1
    for name, param in stage.named_parameters():
        value = model.get_parameter(name).detach()
        param.data.zero_()[: len(value)] = value
    text = ids.numpy()[None]
    rows = Rows(text[:, :-1], text[:, 1:] < 0, text[:, 1:], np.full((1, count), 1 / count))
    stage.batches = BatchShape(1, count, (count,)).batches(rows)
    stage(None, 0).sum().backward()
    naming = Naming(model)
    naming._offset = lambda name: 0.0
    grads = {k: p.grad[: naming.shapes[k][0]] for k, p in stage.named_parameters()}
    return dict(naming.to_theirs(grads.get, torch.float32))


def compare(folder, ids):
    model, theirs = loading.load_model(str(folder))[0], in_transformers(folder)
    with torch.no_grad():
        expected = theirs(ids[None]).logits[0]
        torch.testing.assert_close(
            exports.document_logits(model, ids), expected, atol=1e-4, rtol=2e-6
        )
    # In fp32, transformers' own gradients of GPT-2 are off by 7e-4.
    torch.nn.functional.cross_entropy(theirs.double()(ids[None]).logits[0, :-1], ids[1:]).backward()
    grads = gradients_of(model, ids)
    assert grads.keys() == dict(theirs.named_parameters()).keys()
    for name, param in theirs.named_parameters():
        assert (grads[name] - param.grad).abs().max() < 1e-4 * max(1, param.grad.abs().max()), name
    return model, theirs, expected


@pytest.mark.parametrize("name", DECODERS)
def test_logits_gradients_and_cached_generation_are_transformers(
    name, tokenizer, tmp_path, shard_folder
):
    base = save_decoder(tmp_path / "base", name, tokenizer)
    assert len(list(base.glob("*.safetensors"))) > 1
    ids = torch.randint(4, tokenizer.size, (150,), generator=torch.Generator().manual_seed(0))
    model, theirs, logits = compare(base, ids)

    prompts = [ids[:length].numpy() for length in (1, 9, 140)]
    written = continue_ids(freeze(model), prompts, 8, [], Sampling(), model.config.vocab_size)
    for prompt, ours in zip(prompts, written, strict=True):
        whole = torch.from_numpy(np.append(prompt, ours))
        assert (
            theirs(whole[None]).logits[0, len(prompt) - 1 : -1].argmax(dim=1).tolist()
            == ours.tolist()
        )

    flags = "--task", "gpt", "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 0
    run_main(finetune, *flags, "--base_model", base, "--output_dir", tmp_path / "run")
    assert "auto_map" not in (tmp_path / "run/model/config.json").read_text()
    torch.testing.assert_close(compare(tmp_path / "run/model", ids)[2], logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    ["gpt", "llama", "llama2", "llama3", "codellama", "mistral", "gemma", "falcon", "qwen3"],
)
def test_a_new_model_of_each_name_trains_and_exports_natively(name, shard_folder, tmp_path):
    more = {"llama3": ["--rope_scaling_factor", 8], "mistral": ["--sliding_window_size", 5]}
    flags = "--preset", "smoke", "--data_path", shard_folder, "--train_iters", 3, "--lr", 0.02
    run_main(finetune, "--model_name", name, *flags, *more.get(name, []), "--save", tmp_path)
    _, theirs, _ = compare(tmp_path / "model", torch.arange(4, 100))
    family = {"gpt": "gpt2"}.get(name, "llama" if "llama" in name else name)
    assert theirs.config.model_type == family
    if name == "llama3":
        assert theirs.config.rope_parameters == dict(
            rope_type="llama3", rope_theta=5e5, factor=8, low_freq_factor=1, high_freq_factor=4,
            original_max_position_embeddings=8192,
        )  # fmt: skip


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.slow
def test_released_models_continue_a_text_as_in_transformers(name, from_hub, capsys):
    import transformers

    from_hub(name)
    text = "The river flows into the"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    _, theirs, _ = compare(name, ids[0])
    whole = theirs.generate(ids, max_new_tokens=12, do_sample=False)[0]
    (ours,) = predicted(capsys, "--model", name, "--text", text, "--max_new_tokens", 12)
    assert text + ours["text"] == transformers.AutoTokenizer.from_pretrained(name).decode(whole)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "rope_type = yarn"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({"model_type": "gemma2"}, "gemma2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(llama, tmp_path, change, named):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((llama / "config.json").read_text()) | change)
    )
    with pytest.raises(InputError, match=named):
        loading.load_config(str(tmp_path))


def test_an_index_cannot_name_files_elsewhere_and_a_missing_shard_is_named(
    llama, tmp_path, capsys, chat_file
):
    folder = shutil.copytree(llama, tmp_path / "model")
    flags = (
        "--task", "instruction", "--preset", "smoke", "--train_data", chat_file, "--load", folder,
    )  # fmt: skip
    last = sorted(folder.glob("*.safetensors"))[-1]
    last.rename(tmp_path / last.name)
    assert last.name in refusal(capsys, finetune, *flags)
    index = folder / weights.INDEX
    index.write_text(index.read_text().replace(last.name, f"../{last.name}"))
    assert "in its own folder" in refusal(capsys, finetune, *flags)


def test_a_large_export_comes_in_several_files(llama, tmp_path, shard_folder, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 50_000)
    flags = "--task", "gpt", "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 0
    run_main(finetune, *flags, "--base_model", llama, "--output_dir", tmp_path)
    assert len(list(tmp_path.glob("model/model-*-of-*.safetensors"))) > 2
    torch.testing.assert_close(
        in_transformers(tmp_path / "model").state_dict(), in_transformers(llama).state_dict()
    )
