import itertools
import json
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import allowed_pairs, bounds, dense_attention, launch, layout_of, with_grads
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
    layout = layout_of(*bounds(lengths), window, causal=causal)
    allowed = allowed_pairs(lengths, window, causal)
    assert_close(
        with_grads(lambda *x: ops.attend(*x, layout), *qkv),
        with_grads(lambda *x: dense_attention(*x, allowed), *qkv),
    )


@pytest.mark.parametrize("path", ["banded", "chunked"])
def test_sdpa_in_bf16_is_finite_and_close(path):
    qkv = torch.randn(3, 302, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    layout = layout_of(*bounds([2, 300]), 16, **PATHS[path])
    want = with_grads(lambda *x: dense_attention(*x, allowed_pairs([2, 300], 16)), *qkv)
    assert_close(with_grads(lambda *x: ops.attend(*x, layout), *qkv), want, atol=0.05, rtol=0.02)


def bf16_layouts(lengths, causal):
    documents = bounds(lengths)
    return {
        name: layout_of(*documents, 100, causal=causal, **path) for name, path in PATHS.items()
    } | {"rows": layout_of(*documents, 100, causal=causal)._replace(row_length=sum(lengths))}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("constant", "tolerance"), [(900, 0.02), (-900, 0.02), (-40_000, 0.1)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("path", ["banded", "chunked", "rows"])
def test_large_scores_in_bf16_are_not_rounded(path, causal, constant, tolerance, autocast):
    """As Qwen2's biases do, one channel adds a constant to every score. The lowest, which even
    fp32 rounds, must still lie above a masked one. tests/flex_interpreted.py has flex attention."""
    q, k, v = torch.randn(3, 128, 4, 128, generator=torch.Generator().manual_seed(0))
    q[..., 0], k[..., 0] = 100, constant / 100 * 128**0.5
    q, k, v = q.bfloat16(), k[:, :2].bfloat16(), v[:, :2].bfloat16()
    allowed = allowed_pairs([3, 125], 100, causal)
    want = dense_attention(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), allowed)
    with torch.autocast("cpu", enabled=autocast):
        got = ops.attend(q, k, v, bf16_layouts([3, 125], causal)[path])
    assert got.dtype == torch.bfloat16 and (got - want).abs().max() < tolerance


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("path", ["banded", "rows"])
def test_normed_queries_and_keys_bound_the_error_of_scores_in_bf16(path, size):
    """From random heads to ones so alike that all scores are near their limit, sqrt(D)."""
    q, k, v = torch.randn(3, 128, 5, size, generator=torch.Generator().manual_seed(0))
    shared = torch.tensor([0, 0.5, 1, 2, 8])[:, None] * torch.ones(size)
    q, k, v = ops.rms_norm(q + shared).bfloat16(), ops.rms_norm(k + shared).bfloat16(), v.bfloat16()
    got = ops.attend(q, k, v, bf16_layouts([3, 125], False)[path], qk_normed=True)
    error = got - dense_attention(q, k, v, allowed_pairs([3, 125], 100))
    assert error.abs().max() < 0.04 and error.square().mean().sqrt() < 0.003


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("groups", [2, 4])
def test_rows_in_bf16_are_close_to_dense_attention_in_float64(groups, causal):
    q, k, v = torch.randn(3, 96, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    qkv, lengths = (q, k[:, :groups], v[:, :groups]), [2, 46, 48]
    layout = layout_of(*bounds(lengths), 9, causal=causal)._replace(row_length=48)

    def dense(q, k, v):
        k, v = (x[:, torch.arange(4) * groups // 4] for x in (k, v))
        allowed = allowed_pairs(lengths, 9, causal)
        return dense_attention(q.double(), k.double(), v.double(), allowed).bfloat16()

    got = with_grads(lambda *x: ops.attend(*x, layout), *qkv)
    assert_close(got, with_grads(dense, *qkv), atol=0.05, rtol=0.02)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_window_of_4_shows_the_same_keys_on_every_path(path, causal):
    both = "1111........ 11111....... 111111...... 1111111..... .1111111.... ..1111111..."
    both += " ...1111111.. ....1111111. .....1111111 ......111111 .......11111 ........1111"
    want = torch.tensor([[cell == "1" for cell in row] for row in both.split()])
    layout = layout_of(*bounds([12]), 4, causal=causal, **PATHS[path])
    zeros, one_hot = torch.zeros(12, 1, 16), torch.eye(12, 16)[:, None]
    seen = ops.attend(zeros, zeros, one_hot, layout)[:, 0, :12] > 0
    assert torch.equal(seen, want.tril() if causal else want)


@pytest.mark.parametrize("path", PATHS)
def test_a_layout_for_another_length_is_refused(path):
    q = torch.zeros(128, 1, 16)
    with pytest.raises(ValueError, match="made for 127 tokens"):
        ops.attend(q, q, q, layout_of(*bounds([127]), 4, **PATHS[path]))


@pytest.mark.parametrize("path", PATHS)
def test_no_mask_grows_with_the_square_of_the_length(path):
    length = 8192
    with LargestTensor() as largest:
        layout = layout_of(*bounds([length]), 64, **PATHS[path])
        x = torch.zeros(1, length, 4)
        assert (
            sum(w.numel() for *_, w in ops._chunks(x, x, layout.first, layout.stop))
            < length**2 / 10
        )
    assert largest.size < length**2 / 10


def visits(counts, indices):
    grid = torch.zeros(indices.shape[2:], dtype=torch.int8)
    for row, count in enumerate(counts[0, 0].tolist()):
        for column in indices[0, 0, row, :count].tolist():
            grid[row, column] += 1
    return grid.repeat_interleave(ops.FLEX_BLOCK, 0).repeat_interleave(ops.FLEX_BLOCK, 1)


@pytest.mark.parametrize("length", [127, 128, 129, 640, 1025])
def test_block_lists_visit_every_allowed_pair_once(length):
    rng, index = random.Random(length), torch.arange(length)
    cuts = [[], [c for c in (128, 512) if c < length], range(1, length)]
    cuts += [sorted(rng.sample(range(1, length), count)) for count in (1, 2, 9)]
    for cut, window, causal in itertools.product(
        cuts, [1, 65, 66, 128, 129, 256, 257, None], [False, True]
    ):
        lengths = [b - a for a, b in itertools.pairwise([0, *cut, length])]
        layout = layout_of(*bounds(lengths), window, causal=causal, flex=True)
        mask, queries = layout.block_mask, index[:, None]
        passes = mask.mask_mod(0, 0, queries, index)  # full blocks skip this test
        real = slice(length), slice(length)
        forward = visits(mask.kv_num_blocks, mask.kv_indices)[real] * passes
        forward += visits(mask.full_kv_num_blocks, mask.full_kv_indices)[real]
        backward = visits(mask.q_num_blocks, mask.q_indices).T[real] * passes
        backward += visits(mask.full_q_num_blocks, mask.full_q_indices).T[real]
        allowed = allowed_pairs(lengths, window, causal).to(torch.int8)
        assert torch.equal(forward, allowed) and torch.equal(backward, allowed), (
            cut,
            window,
            causal,
        )


def test_block_lists_leave_out_what_is_hidden_and_mark_what_is_full():
    mask = layout_of(*bounds([128, 384]), 129, flex=True).block_mask
    assert mask.full_kv_num_blocks.flatten().tolist() == [2, 2, 2, 3, 3, 3, 3, 2]
    assert mask.kv_num_blocks.flatten().tolist() == [0, 0, 1, 1, 2, 2, 1, 1]


def test_a_local_layer_visits_three_tiles_of_keys_for_each_of_queries():
    mask = layout_of(*bounds([1024]), 65, flex=True).block_mask
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).flatten().tolist() == [2, *[3] * 14, 2]


@needs_triton
@pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="patches torch 2.13's internals"
)
@pytest.mark.slow
def test_flex_gpu_templates_equal_sdpa_and_a_growing_window_does_not_recompile():
    assert "flex agrees" in launch("tests/flex_interpreted.py").stdout


def turned(x, angles):
    """Norm and RoPE, by complex numbers."""
    z = torch.complex(*(x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()).chunk(2, -1))
    z = z * torch.exp(-1j * angles)
    return torch.cat([z.real, z.imag], -1)


def test_rope_equals_complex_numbers():
    x, angles = torch.randn(5, 3, 8).double(), torch.randn(5, 1, 4).double()
    assert_close(ops.apply_rope(ops.rms_norm(x), angles.cos(), angles.sin()), turned(x, angles))


@needs_triton
@pytest.mark.parametrize(
    ("rows", "width", "heads", "groups", "size"),
    [(1, 8, 1, 1, 32), (260, 104, 3, 1, 64), (140, 64, 2, 1, 128), (9, 16, 5, 5, 32)],
)
def test_fused_heads_equal_float64(rows, width, heads, groups, size):
    torch.manual_seed(0)
    x, qkv = torch.randn(rows, width), torch.randn((heads + 2 * groups) * size, width) / width**0.5
    x[-1] *= 1e-3  # where the norm's epsilon counts
    angles = 9 * torch.randn(rows, 1, size // 2).double()

    def fused(x, qkv):
        rotation = angles.cos().float(), angles.sin().float()
        return torch.cat(ops.FusedHeads.apply(x, qkv, *rotation, heads), dim=1)

    def exact(x, qkv):
        q, k, v = (
            (x.double() @ qkv.double().T).view(rows, -1, size).split([heads, groups, groups], 1)
        )
        return torch.cat([turned(q, angles), turned(k, angles), v], dim=1).float()

    for ours, wanted in zip(with_grads(fused, x, qkv), with_grads(exact, x, qkv), strict=True):
        assert (ours - wanted).abs().max() < 1e-5 * wanted.abs().max()


@needs_triton
@pytest.mark.parametrize(("rows", "width", "inner"), [(1, 8, 8), (130, 104, 392), (128, 64, 128)])
def test_the_fused_mlp_equals_float64(rows, width, inner):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) / 4 for shape in [(rows, width), (inner, width), (width, inner)]]

    def exact(x, up, down):
        return ((x.double() @ up.double().T).clamp(min=0) ** 2 @ down.double().T).float()

    assert_close(
        with_grads(ops.FusedMlp.apply, *inputs), with_grads(exact, *inputs), atol=1e-4, rtol=1e-4
    )
    inputs[0][0, 0] = torch.nan
    assert ops.FusedMlp.apply(*inputs)[0].isnan().all()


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
@pytest.mark.parametrize(
    ("rows", "vocab"), [(8, 15), (3, 9001), pytest.param(260, 20, marks=pytest.mark.slow)]
)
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


@pytest.mark.parametrize("gram", ["xxt_plain", pytest.param("xxt_triton", marks=needs_triton)])
@pytest.mark.parametrize("shape", [(1, 5, 7), (2, 128, 64), (2, 300, 130)])
def test_symmetric_products_equal_float64(shape, gram):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / shape[2] ** 0.5
    square = x.double() @ x.double().mT
    assert_close(getattr(ops, gram)(x), square.float())
    want = 2.0 * square @ square - 4.5 * square
    assert_close(getattr(ops, gram)(square.float(), 2.0, -4.5), want.float(), atol=1e-4, rtol=1e-5)


@needs_triton
def test_the_tests_run_on_the_triton_that_a_gpu_would_get():
    """torch's CUDA builds each bring their own Triton. Its CPU builds bring none."""
    theirs = {"2.11": "3.6.", "2.13": "3.7.", "2.14": "3.8.", "2.16": "3.9."}.get(
        torch.__version__[:4]
    )
    if theirs is None:
        pytest.skip("this torch's Triton is not known here")
    assert ops.triton.__version__.startswith(theirs), f"pip install 'triton=={theirs}*'"


@needs_triton
def test_kernels_compile_for_three_gpu_generations_and_fit_them():
    built = launch("tests/build_kernels.py", env={"TRITON_INTERPRET": "0"}, fresh=True)
    builds = json.loads(built.stdout)
    shared_limit = {80: 166_912, 89: 101_376, 90: 232_448}
    assert {(b["kernel"], b["arch"]) for b in builds} == set(
        itertools.product([name for name in vars(ops) if name.endswith("_kernel")], shared_limit)
    )
    for build in builds:
        assert build["spilled"] == 0 and build["shared"] <= shared_limit[build["arch"]], build
        if build["kernel"] != "softmax_loss_kernel":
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
