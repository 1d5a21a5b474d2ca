"""Each GPU kernel against plain PyTorch in float64, at small sizes. Cards, drivers and compilers
differ, so warm-up checks those that a run takes, and `bench.py gpu` checks them all."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention

import ops
from lmsprint.devices import World
from model import ModelConfig

TOLERANCE = {torch.float32: 1e-2, torch.bfloat16: 6e-2}  # a wrong kernel is off by about 1


class Case(NamedTuple):
    name: str
    kernel: Callable[..., Tensor]
    reference: Callable[..., Tensor]  # it is given the inputs in float64
    inputs: list[Tensor]
    gradients: bool = True  # whether those are compared too

    def error(self) -> float:
        wide = [x.double() for x in self.inputs]
        return relative_error(self._run(self.kernel, self.inputs), self._run(self.reference, wide))

    def _run(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        if not self.gradients:
            return [out]
        upstream = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 2.5
        return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def relative_error(found: list[Tensor], wanted: list[Tensor]) -> float:
    pairs = ((a.double(), b.double()) for a, b in zip(found, wanted, strict=True))
    errors = [(a - b).norm() / b.norm() for a, b in pairs]
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def randn(*shape: int, like: Tensor, seed: int = 0) -> Tensor:
    """With the device and dtype of `like`. It leaves torch's global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(like)


def heads(config: ModelConfig, like: Tensor) -> Iterator[Case]:
    rows, width = 133, config.model_dim
    size = config.head_dim if config.head_dim in ops.FUSED_HEAD_SIZES else 32
    angles = randn(rows, 1, size // 2, like=like.float())

    def kernel(x: Tensor, qkv: Tensor) -> Tensor:
        return torch.cat(ops.FusedHeads.apply(x, qkv, angles.cos(), angles.sin(), 2), dim=1)

    def reference(x: Tensor, qkv: Tensor) -> Tensor:
        qk, v = (x @ qkv.T).view(rows, -1, size).split([4, 2], dim=1)
        return torch.cat([ops.apply_rope(ops.rms_norm(qk), angles.cos(), angles.sin()), v], dim=1)

    inputs = [randn(rows, width, like=like), randn(6 * size, width, like=like) / width**0.5]
    yield Case("the heads kernel", kernel, reference, inputs)


def mlp(config: ModelConfig, like: Tensor) -> Iterator[Case]:
    def reference(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return (x @ up.T).relu().square() @ down.T

    width, inner = config.model_dim, config.intermediate_dim
    up, down = randn(inner, width, like=like), randn(width, inner, like=like)
    inputs = [randn(133, width, like=like), up / width**0.5, down / inner**0.5]
    yield Case("the mlp kernel", ops.FusedMlp.apply, reference, inputs)


def loss(config: ModelConfig, like: Tensor, sampled: bool = False) -> Iterator[Case]:
    """A sampled softmax with every token in its sample is the whole softmax."""
    rows, width, vocab, cap = 48, 64, config.vocab_size, config.logit_softcap
    labels = torch.arange(rows, device=like.device) * (vocab - 1) // (rows - 1)
    weights = torch.linspace(0, 1, rows, device=like.device)

    def kernel(hidden: Tensor, head: Tensor, bias: Tensor) -> Tensor:
        operands = hidden, head, bias, labels, weights, cap
        if not sampled:
            return ops.linear_cross_entropy(*operands, kernels=True)
        ids = torch.arange(vocab, device=like.device)
        compiled = torch.compile(ops.sampled_cross_entropy, disable=like.is_cpu, dynamic=False)
        return compiled(*operands, ids, torch.zeros_like(bias))

    def reference(hidden: Tensor, head: Tensor, bias: Tensor) -> Tensor:
        logits = ops.softcap(F.linear(hidden, head, bias), cap)
        return F.cross_entropy(logits, labels, reduction="none") @ weights.double()

    head, bias = randn(vocab, width, like=like.float()), randn(vocab, like=like.float())
    inputs = [randn(rows, width, like=like), head * 3 / width**0.5, bias]
    yield Case("the sampled softmax" if sampled else "the loss kernel", kernel, reference, inputs)


def muon(config: ModelConfig, like: Tensor) -> Iterator[Case]:
    def kernel(x: Tensor) -> Tensor:
        """Both forms that a Newton-Schulz iteration takes."""
        return ops.xxt_triton(ops.xxt_triton(x.detach()), alpha=2.0, beta=-4.0)

    def reference(x: Tensor) -> Tensor:
        square = x @ x.mT
        return 2 * square @ square - 4 * square

    for columns in sorted({config.model_dim, config.intermediate_dim}):
        stack = randn(2, config.model_dim, columns, like=like) / columns**0.5
        yield Case(
            f"the muon kernel, {columns} columns", kernel, reference, [stack], gradients=False
        )


def experts(config: ModelConfig, like: Tensor) -> Iterator[Case]:
    sizes, width = [3, 0, 67, 30], config.model_dim  # one expert has no token
    ends = torch.tensor(sizes, device=like.device).cumsum(0).int()

    def reference(x: Tensor, matrices: Tensor) -> Tensor:
        return torch.cat([rows @ w.T for rows, w in zip(x.split(sizes), matrices, strict=True)])

    inputs = [randn(100, width, like=like), randn(4, config.intermediate_dim, width, like=like)]
    kernel = partial(ops.grouped_matmul, ends=ends, kernels=True)
    yield Case("the experts' grouped matmul", kernel, reference, inputs)


def attention_cases(path: str, config: ModelConfig, like: Tensor) -> Iterator[Case]:
    """Of blocked, flex or flash attention. The documents leave full, partial and ragged blocks."""
    length, causal = 1025, config.causal and not config.encoder_layers
    index = torch.arange(length, device=like.device, dtype=torch.int32)
    offsets = index.new_tensor([0, 5, 135, 144, length])
    document, distance = torch.bucketize(index, offsets, right=True), index[:, None] - index
    documents, queries = (offsets[document - 1], offsets[document]), length
    compiler = partial(torch.compile, fullgraph=True, dynamic=False)
    attend = compiler(ops.attend) if path == "flex" else ops.attend

    def reference(*qkv: Tensor, allowed: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1) for x in qkv)
        k, v = (x.repeat_interleave(len(q) // len(k), dim=0) for x in (k, v))
        scores = (q @ k.mT / config.head_dim**0.5).masked_fill(~allowed, -torch.inf)
        return (scores.softmax(dim=-1) @ v).transpose(0, 1)

    for window in [400, 65] if "L" in config.layer_kinds else [400]:
        if path == "flash":
            borders = ops.Borders(offsets, length, longest=length - 144)
            layout = ops.flash_layout(*documents, borders, window, causal)
        elif path == "flex":
            layout = ops.flex_layout(*documents, window, causal, compiler)
        else:
            layout = ops.blocked_layout(*documents, window, window, causal)
        if config.encoder_layers:  # cross-attention's mask is not square
            queries = 700
            bounds = layout.first[:queries], layout.stop[:queries]
            layout = ops.cross_layout(*bounds, length, path == "flex", compiler)
        allowed = (document[:, None] == document) & (distance.abs() < window)
        allowed = (allowed & (distance >= 0) if causal else allowed)[:queries]
        sides = partial(attend, layout=layout), partial(reference, allowed=allowed)

        shape = length, config.kv_heads or config.num_attention_heads, config.head_dim
        q = randn(queries, config.num_attention_heads, config.head_dim, like=like)
        k, v = randn(*shape, like=like, seed=1), randn(*shape, like=like, seed=2)
        name = f"{path} attention, window {window}{', causal' * causal}"
        yield Case(name, *sides, [q, k, v])
        # A constant in queries and keys, as Qwen2's biases leave, gives scores near 900.
        constant, first = (900 * config.head_dim**0.5) ** 0.5, index[:1].long()
        large = [q.index_fill(2, first, constant), k.index_fill(2, first, constant), v]
        yield Case(f"{name}, large scores", *sides, large, gradients=False)


CASES: dict[str, Callable[[ModelConfig, Tensor], Iterator[Case]]] = {
    "heads": heads,
    "mlp": mlp,
    "loss": loss,
    "sampled": partial(loss, sampled=True),
    "muon": muon,
    "experts": experts,
    **{path: partial(attention_cases, path) for path in ("blocked", "flex", "flash")},
}


def flash_versions(world: World) -> list[int]:
    """torch has flash attention 2. It can call version 3, which is a package of its own."""
    installed = importlib.util.find_spec("flash_attn_interface") is not None
    return [2, 3] if world.all(installed) else [2]


def flash_version() -> int:
    return 3 if attention.current_flash_attention_impl() == "FA3" else 2


def use_flash(version: int) -> None:
    """For the whole process. Compiled code follows, with no new compilation."""
    if version > flash_version():
        attention.activate_flash_attention_impl("FA3")
    elif version < flash_version():
        attention.restore_flash_attention_impl()
