"""Finds edits to the plain PyTorch code that a faster path replaces.

A kernel computes what that code computed when the kernel was written. Comparing their outputs
would miss a small edit, such as a z-loss, so the code itself is compared, by a digest of its syntax
tree. Comments, docstrings, type annotations and formatting do not count.
"""

import ast
import hashlib
import inspect
import textwrap
from pathlib import Path
from typing import Any

from torch import nn

import model as layers
import ops
from lmsprint.errors import say
from model import Block, Transformer

# Of each function as the kernels know it. Whoever changes a kernel to match an edit updates these.
DIGESTS = {
    "project": "803abfd0",
    "rms_norm": "5d50ee09",
    "apply_rope": "a2bdb2b2",
    "Attention.make_heads": "e333654e",
    "Attention.split_heads": "4fd6aa0b",
    "Attention.norm_and_rope": "d8867388",
    "Linear.forward": "f2eb0702",
    "relu2": "7754c601",
    "drop": "968d1122",
    "MLP.forward": "87805033",
    "MLP.activate": "d305f05a",
    "softmax_loss_plain": "83bca81c",
    "softcap": "ec84d8ee",
    "xxt_plain": "792118a5",
    "_grouped_plain": "4d7206ac",
    "_grouped_outer": "9218219c",
    "_grouped_backward": "bada5b2f",
    "_groups": "cded9454",
    "_attend_plain": "03d2656a",
    "_scores": "21fc7f74",
    "_attend_unfused": "9c3ae512",
    "_additive_mask": "93d8ef4c",
    "_attend_rows": "d45a8da7",
    "_row_mask": "4011af3a",
    "_attend_banded": "30d73a5c",
    "_band_mask": "c61a8e4d",
    "_attend_chunks": "ebc68346",
    "_attend_chunks_backward": "b2947932",
    "_chunks": "6b6d5d32",
    "blocked_layout": "977c222e",
    "make_masks": "725c0905",
    "flex_layout": "8f3a73aa",
    "_visible_keys": "a7d4f0bd",
    "_attend_flex": "8b33acb5",
    "_flex_tensors": "3efe2e9c",
    "_block_lists": "c14077c7",
    "_block_mask": "f3927f9a",
    "_loss_and_grads": "ab24b361",
    "linear_cross_entropy": "dac0ba87",
    "sampled_cross_entropy": "5ba1ae14",
}
NOT_CODE = {"annotation", "returns", "type_comment"}  # fields of a syntax tree's nodes


def replaced_by(path: str, model: Transformer) -> list[Any]:
    """The functions that do not run when the model takes this faster path."""
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, Block)]
    found: list[Any] = []
    if path == "heads":
        found += [layers.project, layers.rms_norm, layers.apply_rope]
        for layer in (block.attention for block in blocks):
            found += [layer.make_heads, layer.split_heads, layer.norm_and_rope]
            found += _run_by_calling(layer.query, layer.key, layer.value)
    elif path == "mlp":
        found += [layers.relu2, layers.drop]
        for layer in (block.mlp for block in blocks if getattr(block.mlp, "fusable", False)):
            found += [layer.forward, layer.activate]
            found += _run_by_calling(layer.up, layer.down)
    elif path == "loss":
        found += [ops.softmax_loss_plain, ops.softcap]
    elif path == "muon":
        found += [ops.xxt_plain]
    elif path == "experts":
        found += [ops._grouped_plain, ops._grouped_outer, ops._grouped_backward, ops._groups]
    elif path == "flex":
        found += [ops._attend_plain, ops._scores, ops._attend_unfused, ops._additive_mask]
        found += [ops._attend_rows, ops._row_mask, ops._attend_banded, ops._band_mask]
        found += [ops._attend_chunks, ops._attend_chunks_backward, ops._chunks, ops.blocked_layout]
    else:
        assert path == "flash"
        found += [ops.make_masks, ops.flex_layout, ops._visible_keys, ops._attend_flex]
        found += [ops._flex_tensors, ops._block_lists, ops._block_mask]
    return found


def _run_by_calling(*modules: nn.Module) -> list[Any]:
    """Their `forward` methods and their hooks."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    hooks = [hook for each in modules for kind in kinds for hook in getattr(each, kind).values()]
    return [*(each.forward for each in modules), *hooks]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _outline(node: Any) -> Any:
    """A syntax tree as nested lists, the same under every version of Python."""
    if isinstance(node, list):
        return [_outline(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return node
    fields = sorted(x for x in ast.iter_fields(node) if x[0] not in NOT_CODE)
    given = [(name, _outline(value)) for name, value in fields if value not in (None, [])]
    return [type(node).__name__, *given]


def identify(function: Any) -> tuple[str, str, str]:
    """Its name, its file and its digest. A function whose source cannot be read has no digest."""
    function = getattr(function, "_init_fn", function)  # the body of a custom operator
    name = getattr(function, "__qualname__", repr(function))
    try:
        code = function.__code__
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (AttributeError, OSError, SyntaxError):
        return name, "your code", ""
    digest = hashlib.sha256(repr(_outline(tree)).encode()).hexdigest()[:8]
    return name, Path(code.co_filename).name, digest


def edited(functions: list[Any]) -> list[tuple[str, str, str]]:
    distinct = {getattr(function, "__func__", function): None for function in functions}
    return [found for found in map(identify, distinct) if DIGESTS.get(found[0]) != found[2]]


def may_replace(functions: list[Any], stand_in: str) -> bool:
    """Whether they are all unedited. If not, it says which edit turns the `stand_in` off."""
    changes = edited(functions)
    for name, file, digest in changes:
        say(
            f"warning: {stand_in} is off, since it would skip your edit to {name} in {file}. If "
            f'you make it compute the same, put "{name}": "{digest}" in the DIGESTS of '
            "lmsprint/training/edits.py"
        )
    return not changes


def may_sample_softmax() -> bool:
    """An edit to the whole softmax's loss would not reach a sampled one, unless that has it too."""
    whole = [ops.softmax_loss_plain, ops._loss_and_grads, ops.linear_cross_entropy]
    return bool(edited([ops.sampled_cross_entropy])) or may_replace(whole, "the sampled softmax")
