import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import allowed_pairs, bounds, dense_attention, launch, with_grads
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import ops

needs_triton = pytest.mark.skipif(not ops.HAS_TRITON, reason="Triton is not installed")
PATHS = {"banded": {"max_window": 100}, "chunked": {"max_window": 10**6}, "flex": {"flex": True}}


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 5, 16, 129, 300, None])
@pytest.mark.parametrize("lengths", [[1], [5, 130, 9], [2, 300], [127], [129], [1, 1, 700, 3, 320]])
def test_sdpa_equals_dense_attention(lengths, window, causal):
    qkv = torch.randn(3, sum(lengths), 2, 8, generator=torch.Generator().manual_seed(0)).double()
    layout = ops.make_layout(*bounds(lengths), window, causal=causal)
    allowed = allowed_pairs(lengths, window, causal)
    assert_close(
        with_grads(lambda *x: ops.attend(*x, layout), *qkv),
        with_grads(lambda *x: dense_attention(*x, allowed), *qkv),
    )


@pytest.mark.parametrize("path", ["banded", "chunked"])
def test_sdpa_in_bf16_is_finite_and_close(path):
    qkv = torch.randn(3, 302, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    layout = ops.make_layout(*bounds([2, 300]), 16, **PATHS[path])
    want = with_grads(lambda *x: dense_attention(*x, allowed_pairs([2, 300], 16)), *qkv)
    assert_close(with_grads(lambda *x: ops.attend(*x, layout), *qkv), want, atol=0.05, rtol=0.02)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_window_of_4_shows_the_same_keys_on_every_path(path, causal):
    both = "1111........ 11111....... 111111...... 1111111..... .1111111.... ..1111111..."
    both += " ...1111111.. ....1111111. .....1111111 ......111111 .......11111 ........1111"
    want = torch.tensor([[cell == "1" for cell in row] for row in both.split()])
    layout = ops.make_layout(*bounds([12]), 4, causal=causal, **PATHS[path])
    zeros, one_hot = torch.zeros(12, 1, 16), torch.eye(12, 16)[:, None]
    seen = ops.attend(zeros, zeros, one_hot, layout)[:, 0, :12] > 0
    assert torch.equal(seen, want.tril() if causal else want)


@pytest.mark.parametrize("path", PATHS)
def test_a_layout_for_another_length_is_refused(path):
    q = torch.zeros(128, 1, 16)
    with pytest.raises(ValueError, match="made for 127 tokens"):
        ops.attend(q, q, q, ops.make_layout(*bounds([127]), 4, **PATHS[path]))


@pytest.mark.parametrize("path", PATHS)
def test_no_mask_grows_with_the_square_of_the_length(path):
    length = 8192
    with LargestTensor() as largest:
        layout = ops.make_layout(*bounds([length]), 64, **PATHS[path])
        x = torch.zeros(1, length, 4)
        assert (
            sum(w.numel() for *_, w in ops._chunks(x, x, layout.first, layout.stop))
            < length**2 / 10
        )
    assert largest.size < length**2 / 10


def visits(counts, indices, length):
    grid = torch.zeros(indices.shape[2:], dtype=torch.int8)
    for row, count in enumerate(counts[0, 0].tolist()):
        for column in indices[0, 0, row, :count].tolist():
            grid[row, column] += 1
    return grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:length, :length]


@pytest.mark.parametrize("length", [127, 128, 129, 640, 1025])
def test_block_lists_visit_every_allowed_pair_once(length):
    rng, index = random.Random(length), torch.arange(length)
    cuts = [[], [c for c in (128, 512) if c < length], range(1, length)]
    cuts += [sorted(rng.sample(range(1, length), count)) for count in (1, 2, 9)]
    for cut, window, causal in itertools.product(
        cuts, [1, 128, 129, 256, 257, None], [False, True]
    ):
        lengths = [b - a for a, b in itertools.pairwise([0, *cut, length])]
        mask = ops.make_layout(*bounds(lengths), window, causal=causal, flex=True).block_mask
        passes = mask.mask_mod(0, 0, index[:, None], index)  # full blocks skip this test
        forward = visits(mask.kv_num_blocks, mask.kv_indices, length) * passes
        forward += visits(mask.full_kv_num_blocks, mask.full_kv_indices, length)
        backward = visits(mask.q_num_blocks, mask.q_indices, length).T * passes
        backward += visits(mask.full_q_num_blocks, mask.full_q_indices, length).T
        allowed = allowed_pairs(lengths, window, causal).to(torch.int8)
        assert torch.equal(forward, allowed) and torch.equal(backward, allowed), (
            cut,
            window,
            causal,
        )


def test_block_lists_leave_out_what_is_hidden_and_mark_what_is_full():
    mask = ops.make_layout(*bounds([256, 768]), 257, flex=True).block_mask
    assert mask.full_kv_num_blocks.flatten().tolist() == [2, 2, 2, 3, 3, 3, 3, 2]
    assert mask.kv_num_blocks.flatten().tolist() == [0, 0, 1, 1, 2, 2, 1, 1]


@needs_triton
@pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="patches torch 2.13's internals"
)
def test_flex_gpu_templates_equal_sdpa_and_a_growing_window_does_not_recompile():
    assert "flex agrees" in launch("tests/flex_interpreted.py").stdout


def loss_inputs(rows, vocab, dtype=torch.float32):
    torch.manual_seed(0)
    weights = torch.rand(rows) * (torch.arange(rows) > 0)
    return (
        [3 * torch.randn(rows, 16).to(dtype), torch.randn(vocab, 16), torch.randn(vocab)],
        torch.randint(vocab, (rows,)),
        weights,
    )


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=needs_triton)])
@pytest.mark.parametrize("cap", [0.0, 15.0])
@pytest.mark.parametrize(("rows", "vocab"), [(8, 15), (3, 9001), (260, 20)])
def test_fused_loss_equals_cross_entropy_in_float64(rows, vocab, cap, kernels, monkeypatch):
    monkeypatch.setattr(ops, "LOGITS_AT_ONCE_CPU", 1)  # chunks of 256 rows
    inputs, labels, weights = loss_inputs(rows, vocab)

    def plain(hidden, head, bias):
        logits = F.linear(hidden.double(), head.double(), bias.double())
        logits = cap * torch.tanh(logits / cap) if cap else logits
        return F.cross_entropy(logits, labels, reduction="none") @ weights.double()

    def fused(*inputs):
        return ops.linear_cross_entropy(*inputs, labels, weights, cap, kernels)

    assert_close(with_grads(fused, *inputs), with_grads(plain, *inputs), atol=1e-4, rtol=1e-4)
    before = [x.clone() for x in inputs]
    with torch.no_grad():
        assert_close(fused(*inputs).double(), plain(*inputs), atol=1e-4, rtol=1e-5)
    assert_close(inputs, before, atol=0, rtol=0)


@needs_triton
def test_loss_kernel_equals_its_twin_in_bf16_and_as_a_compiled_operator():
    inputs, labels, weights = loss_inputs(8, 100, torch.bfloat16)

    def loss(kernels):
        return lambda *x: ops.linear_cross_entropy(*x, labels, weights, 15.0, kernels)

    compiled = torch.compile(loss(True), fullgraph=True, backend="aot_eager")
    assert_close(
        with_grads(compiled, *inputs), with_grads(loss(False), *inputs), atol=0.02, rtol=0.02
    )


def test_the_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(ops, "LOGITS_AT_ONCE_CPU", 256 * 500)
    inputs, labels, weights = loss_inputs(2000, 500)
    with LargestTensor() as largest:
        with_grads(lambda *x: ops.linear_cross_entropy(*x, labels, weights), *inputs)
    assert largest.size == 256 * 500


@pytest.mark.parametrize("gram", ["gram_plain", pytest.param("gram_triton", marks=needs_triton)])
@pytest.mark.parametrize("shape", [(1, 5, 7), (2, 128, 64), (2, 300, 130)])
def test_symmetric_products_equal_float64(shape, gram):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / shape[2] ** 0.5
    square = x.double() @ x.double().mT
    assert_close(getattr(ops, gram)(x), square.float())
    want = 2.0 * square @ square - 4.5 * square
    assert_close(getattr(ops, gram)(square.float(), 2.0, -4.5), want.float(), atol=1e-4, rtol=1e-5)


@needs_triton
def test_kernels_compile_for_three_gpu_generations_and_fit_them():
    builds = json.loads(launch("tests/build_kernels.py", env={"TRITON_INTERPRET": "0"}).stdout)
    shared_limit = {80: 166_912, 89: 101_376, 90: 232_448}
    assert {(b["kernel"], b["arch"]) for b in builds} == set(
        itertools.product(["gram_kernel", "softmax_loss_kernel"], shared_limit)
    )
    for build in builds:
        assert build["spilled"] == 0 and build["shared"] <= shared_limit[build["arch"]], build
        if build["kernel"] == "gram_kernel":
            assert build["wgmma"] == (build["arch"] == 90) and build["async_loads"], build


@pytest.mark.parametrize("cap", [0.0, 15.0])
def test_a_sample_of_everything_gives_the_exact_loss(cap):
    inputs, labels, weights = loss_inputs(8, 15)
    everything = torch.arange(15), torch.zeros(15)
    assert_close(
        with_grads(
            lambda *x: ops.sampled_cross_entropy(*x, labels, weights, cap, *everything), *inputs
        ),
        with_grads(lambda *x: ops.linear_cross_entropy(*x, labels, weights, cap), *inputs),
        atol=1e-4,
        rtol=1e-4,
    )
