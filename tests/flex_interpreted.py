"""Runs Inductor's GPU templates for flex attention, forward and backward, in Triton's interpreter.

Unlike eager flex attention they read the block lists. This patches torch, so it is a process.
"""

import inspect
from dataclasses import replace

import torch
import torch._inductor.config
import torch._inductor.kernel.flex.flex_attention as lowering
import torch.nn.attention.flex_attention as flex
import torch.utils._triton
from helpers import allowed_pairs, bounds, dense_attention, kbert_config, layout_of, with_grads
from triton.runtime.interpreter import interpreter_builder

import ops
from lmsprint.training.kernel_checks import CASES

# A third of the interpreter's time goes to assertions that it then leaves out.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.force_disable_caches = True
torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
flex._validate_device = lambda *_: None
default_options = flex._apply_kernel_options
tiles = {f"BLOCK_{name}": ops.FLEX_BLOCK for name in ["M", "N", "M1", "N1", "M2", "N2"]}
flex._apply_kernel_options = lambda *args: (
    default_options(*args) | tiles | {"OUTPUT_LOGSUMEXP": True}
)
gpu_lowering = inspect.getsource(lowering.flex_attention).partition("def ")[2]
scope = vars(lowering).copy()
exec("def " + gpu_lowering.replace('query.get_device().type == "cpu"', "False"), scope)
lowering.lower_cpu = scope["flex_attention"]

# Warm-up's own check, on cross-attention with grouped heads; self-attention follows.
paired = kbert_config(model_dim=32, num_attention_heads=2, kv_heads=1, encoder_layers=1)
usual, large = (case.error() for case in CASES["flex"](paired, torch.empty(0)))
assert usual < 1e-5 and large < 1e-3, (usual, large)

torch.compiler.reset()
attend = torch.compile(ops.attend, fullgraph=True, dynamic=False)
qkv = torch.randn(3, 385, 2, 16, generator=torch.Generator().manual_seed(0))
for lengths, window in [([385], 65), ([127, 128, 129, 1], 4), ([5, 380], 33)]:
    layout = layout_of(*bounds(lengths), window, flex=True)
    allowed = allowed_pairs(lengths, window)
    torch.testing.assert_close(
        with_grads(lambda *x, layout=layout: attend(*x, layout), *qkv),
        with_grads(lambda *x, allowed=allowed: dense_attention(*x, allowed), *qkv),
        atol=1e-4,
        rtol=1e-4,
    )
    torch.compiler.set_stance("fail_on_recompile")

# Scores near 900. The interpreter cannot multiply bf16, so this takes the other 16-bit type.
torch.compiler.set_stance("default")
qkv[:2, ..., 0] = 60
with torch.no_grad():
    error = attend(*qkv.half(), layout) - dense_attention(*qkv.half(), allowed)
assert error.abs().max() < 0.02, error.abs().max()
print("flex agrees")
