"""Encoder-decoders and experts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import kbert_config, loss_of, random_model, with_backend
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lmsprint.tasks.denoisers import Control, with_control_tokens
from lmsprint.tasks.flops import flops_per_pair
from lmsprint.tasks.generation import Sampling, generate
from lmsprint.tasks.initial_values import initialised
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.router_loss import router_loss
from lmsprint.training.kernel_checks import CASES
from model import Context, StepOptions, Transformer
from ops import Backend, make_masks
from train_ul2 import ROT5

PAIRED = dict(causal=True, encoder_layers=2)
VARIED = dict(
    PAIRED,
    kv_heads=1,
    num_experts=3,
    topk_experts=2,
    layer_pattern="LG",
    local_window=4,
    neighbours=1,
)
COPYING = dict(
    PAIRED,
    copy_tokens=True,
    previous_token=True,
    local_cross=False,
    layer_pattern="LG",
    local_window=4,
    neighbours=1,
    unet=False,
    value_residual=False,
)
EVERY_KIND = [PAIRED, VARIED, COPYING, COPYING | VARIED]


def batch_of(examples, spare=0, rows=None):
    sides = [[np.asarray(e[i]) for e in examples] for i in (0, 1)]
    arrays = [x for side in sides for x in (np.concatenate(side), np.array(list(map(len, side))))]
    pairs = Pairs(*arrays, np.arange(len(examples)))
    shape = PairShape(
        rows or len(examples), len(pairs.source) + spare, len(pairs.target) + spare, 1
    )
    (batch,) = shape.batches(pairs)
    return batch


def made_up(*lengths):
    rng = np.random.default_rng(0)
    return [tuple(rng.integers(64, size=n) for n in pair) for pair in lengths]


def logits(model, batch):
    return model.logits(model(batch))


def test_rot5_without_rotation_equals_transformers_t5_without_position_bias(monkeypatch):
    sizes = dict(
        num_layers=2, model_dim=32, num_attention_heads=3, head_size=8, intermediate_dim=48
    )
    model = random_model(**ROT5 | PAIRED | sizes)
    monkeypatch.setattr(
        "ops.rope_tables",
        lambda at, *_, **__: (torch.ones(len(at), 1, 4), torch.zeros(len(at), 1, 4)),
    )
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=3,
        feed_forward_proj="gelu", decoder_start_token_id=1,
    )  # fmt: skip
    t5 = transformers.T5ForConditionalGeneration(config).eval()
    t5.shared.weight.data.copy_(model.embedding.weight)
    for ours, theirs in [(model.encoder, t5.encoder), (model, t5.decoder)]:
        theirs.final_layer_norm.weight = ours.final_norm.weight
        theirs.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.zero_()
        for own, block in zip(ours.blocks, theirs.block, strict=True):
            parts = [(own.attention_norm, own.attention), (own.cross_norm, own.cross)]
            for (norm, attention), layer in zip(parts, block.layer[:-1], strict=False):
                layer.layer_norm.weight, other = norm.weight, next(layer.children())
                for name in ("query", "key", "value", "output"):
                    getattr(other, name[0]).weight = getattr(attention, name).weight
            last = block.layer[-1]
            last.layer_norm.weight = own.mlp_norm.weight
            last.DenseReluDense.wi.weight = own.mlp.up.weight
            last.DenseReluDense.wo.weight = own.mlp.down.weight
    ((source, target),) = made_up((20, 9))
    expected = t5(torch.tensor(source)[None], labels=torch.tensor(target)[None])
    assert_close(logits(model, batch_of([(source, target)])), expected.logits[0], atol=1e-4, rtol=0)


def test_rot5_starts_from_its_stated_values():
    sizes = dict(vocab_size=512, num_layers=1, num_experts=8, intermediate_dim=256)
    model = initialised(kbert_config(**ROT5 | sizes, causal=True, encoder_layers=1))
    block = model.blocks[0]
    linears = (
        model.embedding,
        block.mlp.router,
        block.cross.query,
        block.cross.output,
        block.mlp.experts[0].down,
    )
    expected = [1, 1, (768 * 64) ** -0.5, 768**-0.5, 256**-0.5]
    assert [x.weight.std().item() for x in linears] == pytest.approx(expected, rel=0.03)


def test_cross_attention_with_grouped_heads_equals_its_formula():
    model = random_model(
        torch.float64, **PAIRED, num_attention_heads=4, kv_heads=2, rope="whole", qk_norm=False
    )
    batch, cross = batch_of(made_up((7, 5))), model.blocks[0].cross
    x, memory = torch.randn(5, 32).double(), torch.randn(7, 32).double()

    def heads(linear, inputs, turn):
        z = linear(inputs).unflatten(1, (-1, 8)).transpose(0, 1)
        angles = torch.arange(len(inputs))[:, None] * 1024 ** (-torch.arange(4).double() / 4)
        z = torch.complex(*z.chunk(2, -1)) * torch.exp(1j * turn * angles)
        return torch.cat([z.real, z.imag], -1)

    qkv = heads(cross.query, x, 1), heads(cross.key, memory, 1), heads(cross.value, memory, 0)
    expected = F.scaled_dot_product_attention(*qkv, enable_gqa=True).transpose(0, 1).flatten(1)
    masks = make_masks(model.config, batch, model.backend)
    context = Context(
        model.backend, masks, batch.tokens, batch.doc_start, batch.doc_stop, x, memory=memory
    )
    assert_close(cross(x, context), cross.output(expected))


@pytest.mark.parametrize("heads", [{}, {"head_size": 24}])
def test_fresh_cross_attention_adds_the_source_tokens_that_it_sees(heads):
    sizes = dict(vocab_size=64, num_layers=1, model_dim=32, num_attention_heads=2)
    settings = COPYING | dict(layer_pattern="L", previous_token=False)
    model = Transformer(kbert_config(**sizes | heads | settings))
    for linear in (model.blocks[0].cross.query, model.blocks[0].cross.value):
        linear.weight.data.zero_()  # it looks everywhere alike, and has no values of its own
    batch = batch_of(examples := made_up((7, 5), (4, 5)))
    own = F.rms_norm(model.embedding.weight, [32], eps=1e-6)
    seen = torch.cat([own[source].mean(dim=0).expand(5, 32) for source, _ in examples])
    assert_close(model(batch), F.rms_norm(own[batch.tokens] + seen / 4, [32], eps=1e-6))


def test_the_previous_token_is_mixed_in_by_a_causal_convolution():
    model = random_model(torch.float64, **COPYING, input_mix=False)
    block, seen = model.blocks[0], []
    block.attention_norm.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(batch := batch_of(made_up((3, 6), (3, 1), (3, 4))))
    kernel = block.previous_mix.weight.unflatten(1, (2, 32)).mT  # (outputs, inputs, 2)
    for tokens, mixed in zip(batch.tokens.split([6, 1, 4]), seen[0].split([6, 1, 4]), strict=True):
        x = F.rms_norm(model.embedding.weight[tokens], [32], eps=1e-6)
        convolved = F.conv1d(F.pad(x.T, (1, 0)), kernel).T
        assert_close(mixed, F.rms_norm(x + convolved, [32], eps=1e-6))


@pytest.mark.parametrize(
    ("pattern", "local_cross", "expected"),
    [("LGLL", True, [0, 1, 2, 3]), ("LGLL", False, [1, 3]), ("L", False, [3])],
)
def test_which_layers_have_cross_attention(pattern, local_cross, expected):
    model = random_model(**PAIRED, layer_pattern=pattern, local_cross=local_cross)
    assert [i for i, block in enumerate(model.blocks) if block.cross] == expected


@pytest.mark.parametrize(("local_cross", "crossing"), [(True, 4), (False, 2)])
def test_counted_flops_of_a_pair_equal_torchs_count(local_cross, crossing):
    model = random_model(**COPYING | dict(local_cross=local_cross, local_window=200))
    with FlopCounterMode(display=False) as counter:
        loss_of(model, batch_of(made_up((20, 8)))).backward()
    # The counter knows neither attention's operator nor the head's gradient, added in place.
    scores = 2 * 20 * 20 + 4 * sum(range(8 + 1)) + crossing * 8 * 20
    unseen = 3 * 2 * 2 * scores * 32 + 2 * 8 * 32 * 64
    expected = counter.get_total_flops() + unseen
    assert flops_per_pair(model, 20, 8, StepOptions()) == pytest.approx(expected)


@pytest.mark.parametrize("settings", EVERY_KIND)
@pytest.mark.parametrize("recompute", [False, True])
def test_packed_pairs_equal_one_by_one_and_filling_counts_for_nothing(settings, recompute):
    model = random_model(torch.float64, **settings)
    examples = made_up((5, 130), (130, 1), (9, 9))
    alone = sum(loss_of(model, batch_of([example]), aux_weight=0.1) for example in examples)
    with_backend(model, recompute=recompute)
    packed = loss_of(model, batch_of(examples, spare=24, rows=5), aux_weight=0.1)
    assert_close(packed, alone)
    assert_close(packed, loss_of(model, batch_of(examples)))  # the value is cross-entropy alone
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, alone)))


@pytest.mark.parametrize(("topk", "mlp"), [(1, "gelu"), (2, "geglu"), (4, "relu2")])
def test_experts_equal_a_plain_loop(topk, mlp):
    experts = random_model(torch.float64, num_experts=4, topk_experts=topk, mlp=mlp).blocks[0].mlp
    x = torch.rand(50, 32, dtype=torch.float64, requires_grad=True)
    experts.router.weight.data[1] = -1  # chosen last
    context, odds = Context(Backend(), {}, x, x, x, x), experts.router(x).softmax(dim=1)
    gates = odds * (odds >= odds.topk(topk).values[:, -1:])
    gates = gates / gates.sum(dim=1, keepdim=True) if topk > 1 else gates
    expected = sum(gates[:, [i]] * expert(x, context) for i, expert in enumerate(experts.experts))
    outputs = experts(x, context), expected
    ours, theirs = (
        torch.autograd.grad(out.square().sum(), [x, *experts.parameters()]) for out in outputs
    )
    assert_close(*outputs)
    assert_close(ours, theirs)
    assert ours[1].abs().sum() > 1e-3  # the router's


def test_torchs_grouped_matmul_equals_its_twin():
    config = kbert_config(model_dim=32, num_attention_heads=2, intermediate_dim=48)
    assert (
        max(case.error() for case in CASES["experts"](config, torch.empty(0, dtype=torch.bfloat16)))
        < 0.01
    )


def test_router_losses_equal_a_worked_example():
    def loss(odds):
        """Eight real tokens with top-2 routing, then 24 that fill the batch."""
        logits = torch.cat([odds.log() + 2, torch.randn(24, 4)])
        logits = torch.stack([logits.roll(layer, 1) for layer in range(4)])  # each prefers others
        return router_loss(logits, 2, (torch.arange(32) >= 8).long(), torch.tensor([1.0, 0])).item()

    odds, z = torch.tensor([0.4, 0.3, 0.2, 0.1]), 4 * 2**2
    assert loss(odds.expand(8, 4)) == pytest.approx(4 * (0.4 + 0.3) + z)
    assert loss(torch.stack([odds.roll(i) for i in range(8)])) == pytest.approx(
        4 * 4 * 0.5 * 0.25 + z
    )


@pytest.mark.parametrize("settings", EVERY_KIND)
def test_cached_generation_equals_uncached(tokenizer, settings, monkeypatch):
    control = Control(with_control_tokens(tokenizer, 3, False))
    model = random_model(torch.float64, **settings, vocab_size=512, tie_head=False)
    sources = [source for source, _ in made_up((5, 1), (140, 1), (9, 1))]
    control.start, control.end = 1, -1
    seen, pick = [], Sampling.pick
    monkeypatch.setattr(Sampling, "pick", lambda *args: seen.append(args[1]) or pick(*args))
    written = list(generate(model, control, sources, Sampling(12, temperature=1)))
    rows = torch.stack(seen, dim=1)[[2, 0, 1]]  # a batch holds its longest source first
    for source, ids, cached in zip(sources, written, rows, strict=True):
        assert_close(cached, logits(model, batch_of([(source, ids)]))[:, : control.tokenizer.size])
    written = list(generate(model, control, sources, Sampling(12)))
    control.end = int(written[0][4])  # the others go on without the one that ends
    for ids, longer in zip(generate(model, control, sources, Sampling(12)), written, strict=True):
        assert ids.tolist() == longer[: [*longer, control.end].index(control.end)].tolist()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, [0.2, 0.5, 0.3]), ({"top_k": 2}, [0, 0.625, 0.375]), ({"top_p": 0.45}, [0, 1, 0])],
)
def test_sampling_follows_its_settings(flags, expected):
    logits = 2 * torch.tensor([0.2, 0.5, 0.3]).log().expand(4000, 3)
    picked = Sampling(temperature=2, **flags).pick(
        logits, [torch.Generator().manual_seed(0)] * 4000
    )
    assert (picked.bincount(minlength=3) / 4000).tolist() == pytest.approx(expected, abs=0.025)
