"""`train_mup.py --preset speedrun` against a description of modded-nanogpt's record 12."""

import json
import math

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    exported_weights,
    launch,
    losses,
    predicted,
    random_model,
    refusal,
    result_of,
    run_main,
    write_shard,
)
from released import in_transformers

import finetune
import train_mup
from lmsprint.hf import exports
from lmsprint.shards import TokenStream, open_shard
from lmsprint.tasks.next_token import validation_rows
from lmsprint.tasks.validation import evaluate, validation_batches
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.pretraining import new_model
from optim import Optimizer, muon_momentum, rate_factor

SMALL = "--preset speedrun --num_layers 2 --model_dim 32 --batch_size 1024 --compile false"
DEPTH, HEAD, WINDOW, ROW = 4, 16, 12, 40


def configured(words=""):
    return train_mup.configure(["--preset", "speedrun", *words.split()])


def described_loss(w, ids, labels, opener):
    """Of one row. `w` has the weights under our names."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def turned(x):  # as complex numbers, with the head's halves for their two parts
        speeds = 10_000 ** -(torch.arange(HEAD // 2).double() / (HEAD // 2))
        z = torch.complex(*norm(x).chunk(2, -1)) * (-1j * place[:, None] * speeds).exp()
        return torch.cat([z.real, z.imag], -1)

    place, document = torch.arange(len(ids)), (ids == opener).cumsum(0)
    behind = place[:, None] - place
    sees = (behind >= 0) & (behind < WINDOW) & (document[:, None] == document)
    x = start = norm(w["embedding.weight"][ids])
    outputs = []
    for i in range(DEPTH):
        own = {k.removeprefix(f"blocks.{i}.").removesuffix(".weight"): v for k, v in w.items()}
        if i >= DEPTH // 2:
            x = x + w["skip_weights"][i - DEPTH // 2] * outputs[DEPTH - 1 - i]
        x = own["input_mix"] @ torch.stack([x, start], 1)
        q, k, v = (
            (norm(x) @ own[f"attention.{name}"].T).unflatten(1, (-1, HEAD)).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        if i == 0:
            first = v
        scores = (turned(q) @ turned(k).mT / HEAD**0.5).masked_fill(~sees, -math.inf)
        heads = scores.softmax(-1) @ v.lerp(first, own["attention.value_mix"])
        x = x + heads.transpose(0, 1).flatten(1) @ own["attention.output"].T
        x = x + (norm(x) @ own["mlp.up"].T).relu() ** 2 @ own["mlp.down"].T
        outputs.append(x)
    return F.cross_entropy(30 * (norm(x) @ w["head.weight"].T / 30).tanh(), labels)


def described_update(name, grad, state, step):
    if name.startswith("blocks") and grad.ndim == 2:
        momentum = 0.85 + 0.1 * step / 500
        state[name] = momentum * state.get(name, 0) + grad
        u, s, vh = torch.linalg.svd(grad + momentum * state[name], full_matrices=False)
        s = s / s.norm()
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        return 0.04 * max(1, grad.shape[0] / grad.shape[1]) ** 0.5 * (u * s) @ vh
    mean, square = state.get(name, (0, 0))
    mean, square = state[name] = 0.9 * mean + 0.1 * grad, 0.95 * square + 0.05 * grad**2
    rate = {"embedding.weight": 0.6, "head.weight": 0.008}.get(name, 0.04)
    return (
        rate * mean / (1 - 0.9 ** (step + 1)) / ((square / (1 - 0.95 ** (step + 1))).sqrt() + 1e-8)
    )


def as_described(model):
    """Our rotation turns the other way, which only changes the sign of each head's second half."""
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    for name in (name for name in weights if name.endswith(("query.weight", "key.weight"))):
        weights[name].view(-1, 2, HEAD // 2, weights[name].shape[1])[:, 1] *= -1
    return weights


def test_loss_score_and_steps_equal_the_description_in_float64(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(300 + i): i for i in range(300)}, []))
    inner.add_special_tokens(["<|endoftext|>"])  # GPT-2's only mark, which is a target too
    tokenizer, rng = Tokenizer(inner, "like GPT-2's"), np.random.default_rng(0)
    text = np.where(rng.random(500) < 0.04, tokenizer.bos_id, rng.integers(4, 300, 500))
    stream = TokenStream([open_shard(write_shard(tmp_path / "a.bin", text))], tokenizer.size)
    flags, config = configured(
        f"--num_layers {DEPTH} --model_dim 32 --size_per_head {HEAD} --global_window {WINDOW} "
        f"--row_length {ROW} --batch_size {2 * ROW} --shuffle false "
        "--lr_hidden 0.04 --lr_embed 0.6 --lr_head 0.008 --lr_scalar 0.04 "
        "--adam_beta1 0.9 --adam_beta2 0.95"
    )
    objective = train_mup.Objective(flags, Corpus(tokenizer, stream, stream, "", {}))
    model = random_model(torch.float64, **vars(config) | {"vocab_size": tokenizer.padded_size})
    optimizer, state = Optimizer(model, flags, flags.num_steps, CPU), {}
    valid = validation_rows(stream, objective.tokenizer, 2 * ROW, ROW)
    score = evaluate(model, validation_batches(valid, ROW, CPU), CPU)

    # After the first step, the two forms of momentum differ a little while it warms up.
    for (step, batches), tolerance in zip(
        objective.steps(0, objective.shape(1), CPU), [1e-4, 1e-2, 1e-2], strict=False
    ):
        before = {name: value.requires_grad_() for name, value in as_described(model).items()}
        rows = torch.from_numpy(text[2 * ROW * step :]).unfold(0, ROW + 1, ROW)[:2]
        loss = sum(described_loss(before, r[:-1], r[1:], tokenizer.bos_id) for r in rows) / 2
        total, weight = train_mup.train_step(objective, optimizer, step, batches)
        assert weight == 2 * ROW and total / weight == pytest.approx(loss.item(), rel=1e-6)
        assert step or score == pytest.approx(loss.item(), rel=1e-10)
        loss.backward()
        for name, after in as_described(model).items():
            expected = described_update(name, before[name].grad, state, step)
            error = (before[name] - after - expected).norm()
            assert error <= tolerance * expected.norm() + 1e-9, (step, name)


def test_the_preset_has_the_published_sizes_schedules_and_initial_values(tokenizer):
    flags, config = configured()
    assert (flags.num_steps, flags.batch_size, flags.row_length) == (1875, 2**19, 2**16)
    assert (flags.valid_tokens, flags.shuffle, flags.sampled_logits) == (10_485_760, False, 0)
    assert (config.num_layers, config.num_attention_heads, config.head_dim) == (12, 6, 128)
    assert (config.intermediate_dim, config.global_window) == (3072, 1024)
    rates = [flags.lr_of(role) for role in ("embedding", "head", "hidden", "scalar")]
    assert rates == [0.6, 0.008, 0.04, 0.04] and (flags.adam_beta1, flags.adam_beta2) == (0.9, 0.95)
    for step in range(1875):
        assert rate_factor(flags, step, 1875) == pytest.approx(min(1, (1875 - step) / 562))
        assert muon_momentum(flags, step, 1875) == pytest.approx(min(0.95, 0.85 + step / 5000))

    model = new_model(configured("--num_layers 2 --model_dim 256")[1], tokenizer, None, 0)
    for name, value in model.state_dict().items():
        if name.endswith(("output.weight", "down.weight", "head.weight")):
            assert not value.any(), name
        elif value.ndim == 2:
            peer = torch.nn.Embedding(512, 256) if "embed" in name else torch.nn.Linear(256, 512)
            assert value.std() == pytest.approx(peer.weight.std().item(), rel=0.02), name
        else:
            assert (
                value.tolist() == {"put_mix": [1, 0], "lue_mix": [0.5], "weights": [1]}[name[-7:]]
            )


def test_size_flags_bring_heads_rows_rates_and_order_along():
    flags, config = configured("--model_dim 192 --batch_size 2048")
    assert (config.num_attention_heads, flags.row_length) == (3, 256)
    assert flags.shuffle and flags.target_loss is None and flags.lr_hidden < 0.02
    flags, _ = configured("--batch_size 2048 --lr_hidden 0.5 --row_length 64 --shuffle false")
    assert (flags.lr_hidden, flags.row_length, flags.shuffle) == (0.5, 64, False)
    assert configured("--train_data mine/")[0].shuffle


def test_only_the_gpt_has_the_preset_and_the_two_value_mixes_conflict(capsys):
    assert "speedrun" in refusal(capsys, finetune, "--preset", "speedrun")
    words = "--preset", "speedrun", "--value_residual"
    assert "--value_residual false" in refusal(capsys, train_mup, *words)


def test_the_flops_count_the_pairs_that_attention_sees(tokenizer, tmp_path):
    text = np.resize([tokenizer.bos_id, *[9] * 31] * 4 + [tokenizer.bos_id, *[9] * 127], 2**12 + 1)
    stream = TokenStream([open_shard(write_shard(tmp_path / "a.bin", text))], tokenizer.size)
    flags, config = configured("--num_layers 1 --model_dim 8 --batch_size 2048 --global_window 40")
    objective = train_mup.Objective(flags, Corpus(tokenizer, stream, stream, "", {}))
    pairs = np.minimum(40, 1 + np.concatenate([np.arange(32)] * 4 + [np.arange(128)])).mean()
    model = new_model(config, tokenizer, None, 0)
    products = 12 * 8**2 + 8 * tokenizer.padded_size + 2 * 8 * pairs
    assert objective.flops_per_token(model) == pytest.approx(6 * products)


@pytest.mark.slow
def test_it_downloads_the_tracks_data_and_prints_the_published_losses(
    tmp_path, hub_server, shard_folder
):
    names = ["val_000000", *(f"train_{i:06}" for i in range(1, 4))]
    names = [f"datasets/kjj0/fineweb10B-gpt2/fineweb_{name}.bin" for name in names]
    for i, name in enumerate(names):
        hub_server.files[name] = write_shard(tmp_path / "x", [1, *[9 + i] * 299] * 4).read_bytes()
    vocabulary = (shard_folder / "tokenizer.json").read_bytes()
    hub_server.files["openai-community/gpt2/tokenizer.json"] = vocabulary
    flags = *SMALL.split(), "--num_steps", 2, "--export", "false", "--output_dir", tmp_path / "run"
    done = launch("train_mup.py", *flags, ranks=2, env=hub_server.env)
    assert sorted(x for x in hub_server.downloads if x.endswith(".bin")) == sorted(names[:3])
    assert f"validation loss {math.log(512):.4f}, published 10.8258 " in done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "other settings" in line]
    assert "--model_dim 768" in warning and "--seed" not in warning
    assert dict(losses(tmp_path / "run", "published")) == {0: 10.8258}


@pytest.fixture(scope="module")
def trained(shard_folder, tmp_path_factory):
    flags = *SMALL.split(), "--train_data", shard_folder, "--num_steps", 30, "--global_window", 6
    run_main(train_mup, *flags, "--output_dir", folder := tmp_path_factory.mktemp("speedrun"))
    return folder, flags


@pytest.mark.slow
def test_it_learns_resumes_exactly_and_is_trained_further(trained, shard_folder, tmp_path, capsys):
    folder, flags = trained
    assert result_of(folder)["val_loss"] < 4.5 and not losses(folder, "published")
    for more in (["--exit_steps", 7], []):
        run_main(train_mup, *flags, *more, "--output_dir", tmp_path / "a")
    assert result_of(tmp_path / "a")["resumed_from"] == 7
    ours, straight = exported_weights(tmp_path / "a"), exported_weights(folder)
    torch.testing.assert_close(ours, straight, rtol=0, atol=0)
    words = "--preset", "smoke", "--train_data", shard_folder, "--base_model", folder
    assert "train_mup.py --base_model" in refusal(capsys, finetune, "--task", "gpt", *words)
    run_main(train_mup, *words, "--output_dir", tmp_path / "b")
    assert result_of(tmp_path / "b")["val_loss"] < 4.5


@torch.no_grad()
def test_the_export_generates_with_a_cache_what_it_does_without(trained, capsys):
    import transformers

    export = trained[0] / "model"
    model, fed = in_transformers(export), []
    assert json.loads((export / "generation_config.json").read_text())["use_cache"]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(len(ids[0])))
    ids = torch.randint(4, 300, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])
    asked = dict(attention_mask=mask, min_new_tokens=8, max_new_tokens=8)
    out = model.generate(ids, **asked, output_logits=True, return_dict_in_generate=True)
    assert fed == [18] + [2] * 7
    for row, padding in enumerate([0, 4]):
        whole = exports.document_logits(model.model, out.sequences[row, padding:-1])
        torch.testing.assert_close(torch.stack(out.logits)[:, row], whole[-8:], atol=1e-4, rtol=0)
    beams = [model.generate(ids, **asked, num_beams=3, use_cache=use) for use in (True, False)]
    assert torch.equal(*beams)
    with pytest.raises(TypeError, match="DynamicCache"):
        model(ids, cache=transformers.StaticCache(model.config, 32))

    (ours,) = predicted(capsys, "--model", export, "--text", "The red", "--max_new_tokens", 10)
    pipeline = transformers.pipeline("text-generation", str(export), trust_remote_code=True)
    (theirs,) = pipeline("The red", max_new_tokens=10, do_sample=False)
    assert "The red" + ours["text"] == theirs["generated_text"]
