"""Speeding up a model that will only predict, and so never changes its weights."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lmsprint.devices import keep_freed_memory
from model import Linear, Transformer

LARGEST_COPY = 2**27  # bytes of a tied head that may be held twice, packed and as the embedding


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Converting and packing free a copy of each weight. On the heap those would leave holes that
    add up to half the model's size, so meanwhile each large tensor gets pages of its own."""
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**18)
    yield
    keep_freed_memory()


class Packed(nn.Parameter):
    """A matrix in the blocked order that oneDNN multiplies by. On a CPU, `F.linear` otherwise
    reorders a bf16 matrix at each call, and leaves fp32 to MKL, at half the speed on AMD's.
    Any other use, such as an edit to model.py may make, gets an unpacked copy."""

    blocks: Any

    @classmethod
    def of(cls, matrix: Tensor, reorder: bool) -> "Packed":
        packed = cls(matrix.new_empty(1).expand(matrix.shape), requires_grad=False)
        packed.blocks = torch.ops.mkldnn._reorder_linear_weight(matrix, 64) if reorder else matrix
        return packed

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self if args == (self.blocks.dtype,) else super().to(*args, **kwargs)

    def numel(self) -> int:
        return self.blocks.numel()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and isinstance(args[1], cls) and not kwargs:
            operands = args[0], args[1].blocks, args[2] if args[2:] else None
            return torch.ops.mkldnn._linear_pointwise.default(*operands, "none", [], "")
        args, kwargs = tree_map_only(cls, lambda x: x.blocks.to_dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


def freeze(model: Transformer) -> Transformer:
    """It computes the same but for rounding, and can no longer be trained, moved or saved."""
    table = model.embedding.weight
    packs = table.is_cpu and torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()
    if packs and model.config.causal and model.head is None:
        model.head = Linear(1, 1)
        model.head.weight = table
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            layer.stackable = False  # stacking would copy the weights for each token written
            read_directly = "mlp.experts" in name or (name == "head" and not model.config.causal)
            if packs and not read_directly:
                reorder = layer.weight is not table or table.nbytes <= LARGEST_COPY
                layer._parameters["weight"] = Packed.of(layer.weight.detach(), reorder)
    return model
