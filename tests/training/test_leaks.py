"""The check for leaks: on edits that leak, and on every model that is shipped."""

from dataclasses import replace

import pytest
import torch
from helpers import CPU, exported_weights, random_model, refusal, result_of, run_main
from torch import nn
from torch.testing import assert_close

import model
import ops
import train_mlm
import train_mup
import train_ul2
from lmsprint.training import pretraining
from lmsprint.training.leaks import check_for_leaks, first_leak

PAIR = dict(causal=True, encoder_layers=2)


def gate_in(monkeypatch, cls, mix, start=0.0, opened=torch.tanh):
    """Adds `mix` of the layer's output to it, behind a gate that starts shut."""
    build, forward = cls.__init__, cls.forward

    def with_gate(self, *arguments):
        build(self, *arguments)
        self.gate_of_mix = nn.Parameter(torch.tensor(start))

    def mixing(self, x, context):
        out = forward(self, x, context)
        return out + opened(self.gate_of_mix) * mix(out, context)

    monkeypatch.setattr(cls, "__init__", with_gate)
    monkeypatch.setattr(cls, "forward", mixing)


def shifted(shift, inside_documents):
    def mix(x, context):
        origin = torch.arange(len(x)) + shift
        inside = (origin >= context.doc_start) & (origin < context.doc_stop)
        return x.roll(-shift, 0) * (inside[:, None] if inside_documents else 1)

    return mix


def fresh(**settings):
    return model.Transformer(random_model(**settings).config)


@pytest.mark.parametrize("cls", [model.Attention, model.MLP, model.Block])
@pytest.mark.parametrize(
    ("causal", "shift", "inside_documents", "seen"),
    [
        (False, 1, False, "another document"),
        (False, -1, False, "another document"),
        (False, 1, True, None),
        (True, -1, False, "another document"),
        (True, 1, True, "a later token"),
        (True, 1, False, "a later token and another document"),
        (True, -1, True, None),
    ],
)
def test_a_shift_behind_a_shut_gate(cls, causal, shift, inside_documents, seen, monkeypatch):
    gate_in(monkeypatch, cls, shifted(shift, inside_documents))
    name = "blocks.0" if cls is model.Block else f"blocks.0.{cls.__name__.lower()}"
    assert first_leak(fresh(causal=causal), 64) == (seen and f"{name} sees {seen}")


@pytest.mark.parametrize(("start", "opened"), [(-20.0, torch.sigmoid), (0.0, torch.relu)])
@pytest.mark.parametrize("settings", [{}, {"post_norm": True}, {"num_experts": 4}])
def test_a_faint_leak_in_the_last_of_many_layers(start, opened, settings, monkeypatch):
    def mean(x, context):
        return x.mean(0) * (context.keep is not None)

    gate_in(
        monkeypatch,
        model.PostNormBlock if "post_norm" in settings else model.Block,
        mean,
        start,
        opened,
    )
    assert first_leak(fresh(num_layers=24, **settings), 64) == "blocks.23 sees another document"


@pytest.mark.parametrize("shift", [1, -1])
def test_a_lookup_of_the_neighbours_id_leaks_in_the_embedding(shift, monkeypatch):
    def bigrams(self, ids):
        return self.weight[ids] + self.weight[ids.roll(shift)].detach()

    monkeypatch.setattr(model.Embedding, "forward", bigrams)
    assert first_leak(fresh(), 64).startswith("the embedding (the input of blocks.0) sees another")
    assert "(the input of encoder.blocks.0)" in first_leak(fresh(**PAIR), 64)


@pytest.mark.parametrize("row_length", [16, 128, 1024])
def test_a_wrong_mask_leaks_in_attention(row_length, monkeypatch):
    usual = ops._visible_keys
    with monkeypatch.context() as patch:
        patch.setattr(ops, "_visible_keys", lambda a, b, w, _, *more: usual(a, b, w, False, *more))
        for settings in ({"causal": True}, PAIR):
            leak = first_leak(fresh(**settings), row_length)
            assert leak == "blocks.0.attention sees a later token"
    monkeypatch.setattr(ops, "_visible_keys", lambda start, *more: usual(0 * start, *more))
    assert first_leak(fresh(), row_length) == "blocks.0.attention sees another document"


def test_cross_attention_and_the_head_are_watched(monkeypatch):
    monkeypatch.setattr(ops, "cross_layout", lambda first, stop, *_: ops.Layout(0 * first, stop))
    assert first_leak(fresh(**PAIR), 64) == "blocks.0.cross sees another document"
    usual = model.Transformer.logits
    monkeypatch.setattr(model.Transformer, "logits", lambda self, x: usual(self, x - x.mean(0)))
    assert first_leak(fresh(), 64) == "the output head sees another document"


def test_a_convolution_is_not_blamed_on_the_layer_after_it(monkeypatch):
    leaky = fresh(causal=True)
    leaky.blocks[1].conv = nn.Conv1d(32, 32, 3, padding=1)

    def convolved(block, x, _):
        return x + block.conv(x.T[None])[0].T if hasattr(block, "conv") else x

    monkeypatch.setattr(model.Block, "mix_input", convolved)
    assert first_leak(leaky, 64).startswith("blocks.1, before its attention_norm, sees a later")


def test_a_block_that_runs_twice_is_not_accused():
    looped = fresh(causal=True)
    looped.blocks[1] = looped.blocks[0]
    assert first_leak(looped, 64) is None


def test_dropout_is_no_leak_and_the_check_changes_nothing(monkeypatch):
    monkeypatch.setattr(model, "relu2", lambda x: nn.functional.dropout(x, 0.5))
    checked = fresh()
    before, state = {k: v.clone() for k, v in checked.state_dict().items()}, torch.get_rng_state()
    assert check_for_leaks(checked, 64, False, CPU) is None
    assert_close(checked.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("script", "preset"),
    [(script, name) for script in (train_mlm, train_ul2, train_mup) for name in script.PRESETS],
)
def test_no_preset_is_accused(script, preset):
    flags, config = script.configure(["--preset", preset])
    narrow = dict(model_dim=32, num_attention_heads=2, intermediate_dim=64, vocab_size=99)
    assert first_leak(model.Transformer(replace(config, **narrow)), flags.row_length) is None


@pytest.mark.parametrize("row_length", [3, 8, 200])
@pytest.mark.parametrize(
    "settings",
    [
        dict(PAIR, num_experts=8, topk_experts=1, num_layers=12, neighbours=2),
        dict(PAIR, num_experts=4, topk_experts=2, mlp="swiglu", model_dim=256),
        dict(PAIR, copy_tokens=True, previous_token=True, local_cross=False, layer_pattern="LG"),
        dict(neighbours=3, copy_tokens=True, kv_heads=1, layer_pattern="LG", local_window=5),
        dict(post_norm=True, segments=2, learned_positions=200, norm="layer", bias=True),
        dict(causal=True, parallel_norms=1, first_values=True, value_residual=False),
    ],
)
def test_no_family_is_accused(settings, row_length):
    assert first_leak(fresh(**settings), row_length) is None


@pytest.mark.parametrize("script", [train_mlm, train_ul2, train_mup])
def test_a_run_stops_unless_it_is_allowed_to_leak(
    script, shard_folder, tmp_path, monkeypatch, capsys
):
    words = script, "--preset", "smoke", "--train_data", shard_folder, "--num_steps", 1
    words = *words, "--export", "false", "--output_dir"
    run_main(*words, tmp_path / "sound", "--allow_leaks")
    assert "leak" not in result_of(tmp_path / "sound")
    gate_in(monkeypatch, model.MLP, lambda x, _: x.roll(-1, 0))
    said = refusal(capsys, *words, tmp_path / "run")
    assert "blocks.0.mlp sees" in said and "--allow_leaks" in said
    run_main(*words, tmp_path / "run", "--allow_leaks")
    assert result_of(tmp_path / "run")["leak"] in said


def test_the_check_leaves_a_run_as_it_was(smoke, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(pretraining, "check_for_leaks", lambda *_: None)
    run_main(train_mlm, *smoke, "--output_dir", tmp_path)
    assert_close(exported_weights(tmp_path), exported_weights(finished_run), atol=0, rtol=0)
