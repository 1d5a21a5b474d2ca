"""A faster path stands in only for the code that it was written for."""

import inspect
import textwrap

import pytest
import torch
from helpers import losses, random_model, run_main
from torch import nn

import model as model_module
import ops
import train_mlm
from lmsprint.training import edits

PATHS = "heads", "mlp", "loss", "muon", "experts", "flex", "flash"


def turned_off(model):
    return {path for path in PATHS if not edits.may_replace(edits.replaced_by(path, model), path)}


@pytest.fixture
def rewrite(tmp_path, monkeypatch):
    """Edits a function's source, as if in its file."""

    def apply(owner, name, old, new):
        function = getattr(owner, name)
        source = textwrap.dedent(inspect.getsource(function))
        assert old in source
        path = tmp_path / f"edited_{name}.py"
        path.write_text(source.replace(old, new))
        made = {}
        exec(compile(path.read_text(), path, "exec"), function.__globals__, made)
        made[name].__qualname__ = function.__qualname__
        for holder in (owner, ops, model_module):
            if getattr(holder, name, None) is function:
                monkeypatch.setattr(holder, name, made[name])

    return apply


def test_the_digests_are_those_of_todays_code(capsys):
    """After an edit to a plain twin, make its kernel match, and then follow the message."""
    model = random_model(model_dim=64)
    assert not turned_off(model) and edits.may_sample_softmax(), capsys.readouterr().err
    losses = [ops._loss_and_grads, ops.linear_cross_entropy, ops.sampled_cross_entropy]
    guarded = [*losses, *(each for path in PATHS for each in edits.replaced_by(path, model))]
    assert {name: digest for name, _, digest in map(edits.identify, guarded)} == edits.DIGESTS


Z_LOSS = (
    ops,
    "softmax_loss_plain",
    "    return",
    "    losses += 1e-4 * total[:, 0].log()\n    return",
)


@pytest.mark.parametrize(
    ("edit", "off"),
    [
        (Z_LOSS, {"loss"}),
        ((ops, "relu2", ".square()", ".square().clamp(max=1e6)"), {"mlp"}),
        ((ops, "rms_norm", "eps=RMS_EPS", "eps=1e-5"), {"heads"}),
        ((ops, "apply_rope", "a * cos +", "1.001 * a * cos +"), {"heads"}),
        ((ops, "xxt_plain", "alpha=alpha", "alpha=1.001 * alpha"), {"muon"}),
        ((ops, "_scores", "@ k.mT", "@ k.mT.clamp(max=50)"), {"flex"}),
        ((ops, "_attend_flex", "enable_gqa=", "scale=0.12, enable_gqa="), {"flash"}),
        ((ops, "_groups", "ends[:-1]", "ends[:-1].clamp(min=1)"), {"experts"}),
        ((model_module.MLP, "forward", "self.down(", "1.001 * self.down("), {"mlp"}),
        ((model_module.Attention, "make_heads", "mask), v", "mask), 1.001 * v"), {"heads"}),
        ((model_module.Linear, "forward", "F.linear(x", "F.linear(x.round()"), {"heads", "mlp"}),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_the_slightest_edit_turns_its_kernel_off_by_name(edit, off, rewrite, capsys):
    rewrite(*edit)
    assert turned_off(random_model(model_dim=64)) == off
    assert f"{edit[1]} in edited_{edit[1]}.py" in capsys.readouterr().err


def test_the_messages_advice_turns_the_kernel_on_again(rewrite, monkeypatch, capsys):
    rewrite(ops, "relu2", "F.relu(x)", "x.relu()")
    assert turned_off(random_model()) == {"mlp"}
    name, digest = capsys.readouterr().err.split('"')[1::2]
    monkeypatch.setitem(edits.DIGESTS, name, digest)
    assert not turned_off(random_model())


def test_comments_layout_and_edits_to_shared_code_leave_the_kernels_on(rewrite):
    body = '"""Squared."""\n    # as in Primer\n    return (\n        F.relu(x).square()\n    )'
    rewrite(ops, "relu2", "return F.relu(x).square()", body)
    rewrite(ops, "softcap", "cap: float", "cap: int")
    rewrite(model_module.Attention, "forward", "v + added_values", "v + 2 * added_values")
    rewrite(ops, "attend", "    if q.shape[0]", "    q = 2 * q\n    if q.shape[0]")
    assert not turned_off(random_model(model_dim=64))


def test_a_hook_a_builtin_or_another_class_in_any_layer_is_an_edit(monkeypatch):
    model = random_model(model_dim=64)
    model.blocks[-1].mlp.up.register_forward_hook(lambda *_: None)
    assert turned_off(model) == {"mlp"}
    model.blocks[1].attention.key = nn.Linear(64, 64, bias=False)
    assert turned_off(model) == {"mlp", "heads"}
    monkeypatch.setattr(ops, "xxt_plain", torch.tanh)
    assert turned_off(model) == {"mlp", "heads", "muon"}


def test_a_layer_with_a_part_that_its_kernel_lacks_is_not_fused():
    block = random_model(model_dim=64).blocks[0]
    assert block.attention.fusable and block.mlp.fusable
    block.attention.value.bias = block.mlp.down.bias = nn.Parameter(torch.zeros(64))
    assert not block.attention.fusable and not block.mlp.fusable


def test_an_edit_to_the_whole_softmax_is_not_lost_in_a_sampled_one(
    rewrite, smoke, tmp_path, capsys
):
    rewrite(*Z_LOSS)
    run_main(train_mlm, *smoke, "--sampled_logits", 64, "--output_dir", tmp_path / "sampled")
    assert "the sampled softmax is off" in capsys.readouterr().err
    run_main(train_mlm, *smoke, "--output_dir", tmp_path / "whole")
    assert losses(tmp_path / "sampled") == losses(tmp_path / "whole")
    rewrite(ops, "sampled_cross_entropy", "(log_sum - own)", "(log_sum - own + 1e-4)")
    assert edits.may_sample_softmax()
