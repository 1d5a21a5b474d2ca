import math

import pytest
import torch
import torch.nn.functional as F
from helpers import as_batches, kbert_config, loss_of, random_model, random_rows, with_backend
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import model as model_py
from lmsprint.tasks.flops import flops_per_token
from model import ModelConfig, StepOptions, Transformer, unpadded_batch
from ops import make_masks
from optim import roles_of
from train_mlm import configure

MIXING = dict(
    neighbours=2,
    mlp="geglu",
    head_projection=True,
    head_bias=True,
    layer_pattern="LG",
    local_window=4,
)


def logits(model, *documents):
    batch = unpadded_batch(torch.cat(documents), torch.tensor([len(d) for d in documents]))
    return model.logits(model(batch))


def kbert(w, tokens, layers, heads, window):
    """KBERT's forward pass on one document, from its description."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    size, place = w["embedding.weight"].shape[1] // heads, torch.arange(len(tokens))
    speeds = [1024 ** (-j / (size // 4 - 1)) for j in range(size // 4)] + [0] * (size // 4)
    turn = torch.exp(-1j * place[:, None] * torch.tensor(speeds, dtype=torch.float64))

    def rope(x):
        z = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat([z.real, z.imag], -1)

    x = x0 = norm(w["embedding.weight"][tokens])
    outputs, values = [], []
    for i in range(layers):
        p = {name.removeprefix(f"blocks.{i}."): value for name, value in w.items()}
        if i >= layers // 2:
            x = x + w["skip_weights"][i - layers // 2] * outputs[layers - 1 - i]
        x = p["input_mix"][0] * x + p["input_mix"][1] * x0
        q, k, v = (
            (norm(x) @ p[f"attention.{name}.weight"].T).view(-1, heads, size).transpose(0, 1)
            for name in ("query", "key", "value")
        )
        residual = values[i - 3 * layers // 4] if i >= 3 * layers // 4 else v
        values.append(p["attention.value_mix"][0] * v + p["attention.value_mix"][1] * residual)
        scores = rope(norm(q)) @ rope(norm(k)).mT / math.sqrt(size)
        scores = scores.masked_fill((place[:, None] - place).abs() >= window, -math.inf)
        x = (
            x
            + (scores.softmax(-1) @ values[i]).transpose(0, 1).flatten(1)
            @ p["attention.output.weight"].T
        )
        x = x + (norm(x) @ p["mlp.up.weight"].T).relu().square() @ p["mlp.down.weight"].T
        outputs.append(x)
    return 15 * torch.tanh(norm(x) @ w["embedding.weight"].T / 15)


@pytest.mark.parametrize("heads", [{}, {"kv_heads": 1}, {"head_size": 24}])
def test_a_fresh_global_layer_adds_the_tokens_that_it_sees(heads):
    sizes = dict(vocab_size=9, num_layers=2, model_dim=32, num_attention_heads=2, unet=False)
    model = Transformer(kbert_config(**sizes | heads, layer_pattern="LG", copy_tokens=True))
    for linear in (model.blocks[1].attention.query, model.blocks[1].attention.value):
        linear.weight.data.zero_()  # it looks everywhere alike, and has no values of its own
    own = F.rms_norm(model.embedding.weight, [32], eps=1e-6)
    seen = own.mean(dim=0)
    if "kv_heads" in heads:  # both heads hold the first 16 channels
        seen = 2 * seen * (torch.arange(32) < 16)
    expected = F.rms_norm(own + seen / 4, [32], eps=1e-6) @ model.embedding.weight.T
    assert_close(logits(model, torch.arange(9)), 15 * torch.tanh(expected / 15))


def test_global_layers_mix_in_each_token_as_it_was_before_its_neighbours(monkeypatch):
    model = random_model(torch.float64, **MIXING, copy_tokens=True, value_residual=False)
    seen, values_seen, attend = {}, [], model_py.attend
    monkeypatch.setattr(
        model_py, "attend", lambda q, k, v, *more: values_seen.append(v) or attend(q, k, v, *more)
    )
    for i, block in enumerate(model.blocks):
        block.attention.register_forward_hook(
            lambda _, x, y, i=i: seen.update({i: (x[0], values_seen[i])})
        )
    logits(model, tokens := torch.arange(9))
    own = F.rms_norm(model.embedding.weight[tokens], [32], eps=1e-6)
    for i, block in enumerate(model.blocks):
        (a, b), values = block.attention.value_mix, block.attention.value(seen[i][0])
        assert_close(seen[i][1].flatten(1), a * values + b * (own if i % 2 else values))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_by_rows_changes_nothing(causal):
    model = random_model(torch.float64, layer_pattern="LG", local_window=4, causal=causal)
    (batch,) = as_batches(random_rows([20, 30, 9]), 3)
    expected = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
    with_backend(model, attention="rows")
    assert make_masks(model.config, batch, model.backend)["G"].layout.row_length == 48
    assert_close(torch.autograd.grad(loss_of(model, batch), list(model.parameters())), expected)


@pytest.mark.parametrize("window", [7, 8192])
def test_loss_and_gradients_equal_kberts_description(window):
    model = random_model(torch.float64, num_layers=8, global_window=window)
    rows = random_rows([20])
    (batch,) = as_batches(rows._replace(is_start=rows.is_start & False), 1)
    params = dict(model.named_parameters())
    expected = kbert(params, batch.tokens, 8, 2, window)
    assert_close(logits(model, batch.tokens), expected)
    want = F.cross_entropy(expected[:20], batch.target_value[:20], reduction="sum")
    got = loss_of(model, batch)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(loss, list(params.values())) for loss in (got, want)))


def test_base_has_kberts_parameter_count_and_initial_values():
    with torch.device("meta"):
        assert (
            sum(p.numel() for p in Transformer(configure(["--preset", "base"])[1]).parameters())
            == 148_832_346
        )
    model = Transformer(kbert_config(vocab_size=512, num_layers=1))
    block = model.blocks[0]
    for linear in (model.embedding, block.attention.query, block.mlp.up):
        assert linear.weight.std().item() == pytest.approx(0.5 / 768**0.5, rel=0.01)
    assert not block.attention.output.weight.any() and not block.mlp.down.weight.any()


@pytest.mark.parametrize("settings", [{}, MIXING])
def test_packed_documents_do_not_see_each_other(settings):
    model = random_model(torch.float64, **settings)
    first, second, third, other = (torch.randint(64, (n,)) for n in (5, 130, 9, 5))
    packed = logits(model, first, second, third)
    assert_close(packed, torch.cat([logits(model, d) for d in (first, second, third)]))
    assert_close(logits(model, other, second, third)[5:], packed[5:])


def test_only_global_layers_see_past_the_local_window():
    tokens = torch.arange(40)
    changed = torch.cat([tokens[:-1], tokens[:1]])
    for pattern, reached in [("L", 4 * 3), ("LLLG", 39)]:
        model = random_model(torch.float64, layer_pattern=pattern, local_window=4)
        moved = (logits(model, tokens) != logits(model, changed)).any(dim=1)
        assert moved.sum() - 1 == reached


@pytest.mark.parametrize("settings", [MIXING, {"tie_head": False, "num_layers": 3}])
def test_the_loss_at_targets_equals_cross_entropy_of_all_logits(settings):
    model = random_model(torch.float64, **settings)
    (batch,) = as_batches(random_rows([3, 40]), 2)
    everywhere = model.logits(model(batch))
    each = F.cross_entropy(everywhere[batch.target_index], batch.target_value, reduction="none")
    assert_close(loss_of(model, batch), each @ batch.target_weight.double())


def test_rotary_tables_are_exact_in_bf16():
    model = random_model(torch.bfloat16)
    geometry = make_masks(
        model.config, unpadded_batch(torch.zeros(8192).long(), torch.tensor([8192])), model.backend
    )["G"]
    for position in (8190, 8191):
        angles = [position * 1024 ** (-j / 3) for j in range(4)] + [0] * 4
        assert_close(
            geometry.cos[position, 0],
            torch.tensor([math.cos(a) for a in angles]),
            atol=1e-7,
            rtol=0,
        )
        assert_close(
            geometry.sin[position, 0],
            torch.tensor([math.sin(a) for a in angles]),
            atol=1e-7,
            rtol=0,
        )


def test_roles_cover_every_parameter():
    roles = roles_of(random_model(tie_head=False, num_layers=1, head_bias=True))
    assert {name for name, role in roles.items() if role != "hidden"} == {
        "embedding.weight",
        "head.weight",
        "head_bias",
        "blocks.0.input_mix",
        "blocks.0.attention.value_mix",
    }
    assert (roles["embedding.weight"], roles["head.weight"], roles["head_bias"]) == (
        "embedding",
        "head",
        "scalar",
    )


def test_counted_flops_equal_torchs_count():
    model = random_model(head_projection=True, global_window=200)
    rows = random_rows([16], length=64)
    (batch,) = as_batches(rows._replace(is_start=rows.is_start & False), 1)
    batch = batch._replace(
        **{name: getattr(batch, name)[:16] for name in batch._fields if "target" in name}
    )
    with FlopCounterMode(display=False) as counter:
        loss_of(model, batch).backward()
    # The counter knows neither attention's operator nor the head's gradient, added in place.
    unseen = 4 * 3 * 2 * (2 * 64 * 64 * 32) + 2 * 16 * 32 * 64
    assert (
        64 * flops_per_token(model, 0.25, 64, StepOptions()) == counter.get_total_flops() + unseen
    )


def test_a_layer_that_cannot_be_stacked_is_called_wherever_it_stands():
    attention = random_model().blocks[0].attention
    attention.value.stackable, x = False, torch.ones(3, 32)
    attention.value.forward = torch.zeros_like
    assert not model_py.project(x, attention.query, attention.key, attention.value)[2].any()


def test_projecting_keeps_a_lone_bias_and_a_subclasss_forward():
    class Doubled(model_py.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    plain, biased, x = model_py.Linear(4, 2), model_py.Linear(4, 2, bias=True), torch.ones(3, 4)
    biased.bias.data.fill_(5.0)
    for other in (biased, Doubled(4, 2)):
        assert torch.equal(model_py.project(x, plain, other)[1], other(x))


@pytest.mark.parametrize(("kv_heads", "head_size"), [(None, None), (2, None), (1, None), (2, 24)])
def test_each_head_starts_out_copying_onto_the_embeddings_own_channels(kv_heads, head_size):
    sizes = dict(model_dim=32, num_attention_heads=4, kv_heads=kv_heads, head_size=head_size)
    config = ModelConfig(num_layers=1, layer_pattern="G", vocab_size=64, **sizes)
    layer, embedding = Transformer(config).blocks[0].attention, torch.randn(1, 32)
    embedding /= embedding.square().mean().sqrt()
    size, group = config.head_dim, 4 // (kv_heads or 4)
    values = layer.token_values(embedding, config).repeat_interleave(group, dim=1)
    for head in range(4):
        alone = values * (torch.arange(4) == head)[:, None]
        own = torch.arange(32) // size == head // group
        torch.testing.assert_close(layer.output(alone.flatten(1)), 0.5 * embedding * own)
