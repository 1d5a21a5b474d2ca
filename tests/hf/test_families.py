import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import losses, refusal, run_main
from torch.testing import assert_close

import predict
import train_mlm
from lmsprint.errors import InputError
from lmsprint.hf import exports, loading
from lmsprint.hf.weights import Naming

IDS = torch.randint(4, 300, (40,), generator=torch.Generator().manual_seed(0))


def edited(folder, to, **fields):
    shutil.copytree(folder, to)
    config = json.loads((to / "config.json").read_text()) | fields
    (to / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    return to


@pytest.mark.parametrize(
    "fields",
    [
        {},
        dict(
            layer_types=None, rope_parameters=None, global_attn_every_n_layers=2,
            global_rope_theta=50.0, local_rope_theta=7.0, local_attention=5, norm_eps=0.1,
        ),
    ],
    ids=["as saved", "transformers 4's fields"],
)  # fmt: skip
def test_logits_and_gradients_equal_transformers_both_ways(modernbert, tmp_path, fields):
    folder = edited(modernbert, tmp_path / "in", **fields)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    expected = theirs(IDS[None], labels=IDS[None])
    expected.loss.backward()
    model, tokenizer = loading.load_model(str(folder))
    logits = exports.document_logits(model, IDS)
    assert_close(logits, expected.logits[0], atol=1e-4, rtol=0)

    exports.write(tmp_path / "out", model, tokenizer, {"parameters": 1, "tokens": 1}, {})
    assert not list((tmp_path / "out").glob("*.py"))
    again = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert_close(again(IDS[None]).logits, expected.logits)

    F.cross_entropy(logits, IDS).backward()
    for param in model.parameters():
        param.data = param.grad
    grads = {name: param.grad for name, param in theirs.named_parameters()}
    assert_close(
        dict(Naming(model).to_theirs(model.get_parameter, torch.float32)), grads, atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_modernbert_base_gives_transformers_logits(from_hub, monkeypatch):
    name = "answerdotai/ModernBERT-base"
    tokenizer = from_hub(name)
    text = " ".join(f"In {1900 + 7 * i}, the town had {i} mills by the river." for i in range(14))
    ids = torch.from_numpy(tokenizer.frame(tokenizer.encode(text)))
    assert ids.tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    ids[20] = tokenizer.mask
    model = loading.load_model(name)[0].requires_grad_(False)
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(name).requires_grad_(False)
    expected = theirs(ids[None]).logits[0]
    # Logits reach 60. transformers' own two attention paths differ by 4e-4 in the worst of them.
    error = (exports.document_logits(model, ids) - expected).abs()
    assert len(ids) > 129 and error.max() < 1.5e-3 and error.mean() < 2e-5

    # With its way of rounding, in the angles and in attention, nothing else differs.
    def rotation(positions, base, **_):
        angles = positions[:, None, None] * (1 / base ** (torch.arange(0, 64, 2) / 64))
        return angles.cos(), -angles.sin()

    def fused_attention(q, k, v, layout, *_):
        key = torch.arange(len(k))
        seen = (key >= layout.first[:, None]) & (key < layout.stop[:, None])
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, None if seen.all() else seen)[0].transpose(
            0, 1
        )

    monkeypatch.setattr("ops.rope_tables", rotation)
    monkeypatch.setattr("model.attend", fused_attention)
    assert_close(exports.document_logits(model, ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn"),
        ({"num_hidden_layers": 5}, "num_hidden_layers"),
        ({"vocab_size": 100}, "only 100"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(modernbert, tmp_path, fields, named):
    with pytest.raises(InputError, match=named):
        loading.load_model(str(edited(modernbert, tmp_path / "in", **fields)))


def test_models_tuned_elsewhere_load_with_their_heads(modernbert, tmp_path, tokenizer, capsys):
    for auto in ("AutoModel", "AutoModelForSequenceClassification"):
        theirs = getattr(transformers, auto).from_pretrained(
            modernbert, id2label={0: "no", 1: "yes"}
        )
        theirs.save_pretrained(tmp_path / auto)
        tokenizer.save(tmp_path / auto)
    model, _ = loading.load_model(str(tmp_path / auto))
    assert (model.task.labels, model.task.pooling) == (("no", "yes"), "cls")
    assert_close(exports.document_logits(model, IDS), theirs(IDS[None]).logits)
    bare, _ = loading.load_model(str(tmp_path / "AutoModel"), needs_head=False)
    assert_close(
        bare.state_dict(), loading.load_model(str(tmp_path / "AutoModel"), False)[0].state_dict()
    )
    assert_close(bare.blocks.state_dict(), model.blocks.state_dict())
    assert "no head" in refusal(
        capsys, predict, "--model", tmp_path / "AutoModel", "--text", "[MASK]"
    )
    assert "is fine-tuned" in refusal(capsys, train_mlm, "--base_model", tmp_path / auto)


def test_pretraining_goes_on_from_a_modernbert(modernbert, shard_folder, tmp_path, capsys):
    flags = "--base_model", modernbert, "--train_data", shard_folder, "--output_dir", tmp_path
    run_main(
        train_mlm, *flags, "--preset", "smoke", "--valid_loss_every", 10, "--sampled_logits", 200
    )
    assert "with --optimizer adamw" in capsys.readouterr().err
    (_, before), (_, after) = losses(tmp_path, "val_loss")
    old, new = (
        transformers.AutoModelForMaskedLM.from_pretrained(f)
        for f in (modernbert, tmp_path / "model")
    )
    assert after < before and new.config.vocab_size == old.config.vocab_size
    assert_close(new.state_dict(), old.state_dict(), atol=0.02, rtol=0)
