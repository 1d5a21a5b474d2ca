"""Compiles each kernel for real GPUs, with none present, and prints what each build needs."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

import ops

SHARED_MEMORY = {80: 166_912, 89: 101_376, 90: 232_448}
LOSS_TYPES = dict(logits="*bf16", bias="*fp32", labels="*i64", weights="*fp32", losses="*fp32")
GRAM_TYPES = dict(x="*bf16", out="*bf16", alpha="fp32", beta="fp32")
HEADS_TYPES = dict(
    x="*bf16", matrix="*bf16", cos="*fp32", sin="*fp32", out="*bf16", scales="*fp32", rows="i32"
)
RELU2_TYPES = dict(x="*bf16", matrix="*bf16", inner="*bf16", out="*bf16", rows="i32")
HEADS = dict(COLUMNS=1536, WIDTH=768, PROGRAMS=132, EPS=1e-6)
RELU2 = dict(COLUMNS=2048, WIDTH=768, PROGRAMS=132)
LAUNCHES = [
    *((ops.rotated_heads_kernel, HEADS_TYPES, HEADS | {"SIZE": n}) for n in ops.FUSED_HEAD_SIZES),
    (ops.relu2_kernel, RELU2_TYPES, RELU2),
    (ops.relu2_kernel, RELU2_TYPES | {"inner": "constexpr"}, RELU2),
    (ops.softmax_loss_kernel, LOSS_TYPES, dict(VOCAB=50432, CAP=15.0, **ops.SOFTMAX_LAUNCH)),
    (ops.softmax_loss_kernel, LOSS_TYPES, dict(VOCAB=8192, CAP=0.0, **ops.SOFTMAX_LAUNCH)),
    (ops.xxt_kernel, GRAM_TYPES, dict(ROWS=768, COLUMNS=2048, ADD=False, **ops.XXT_LAUNCH)),
    (ops.xxt_kernel, GRAM_TYPES, dict(ROWS=768, COLUMNS=768, ADD=True, **ops.XXT_LAUNCH)),
]


def build(kernel, types, settings, arch):
    if "PROGRAMS" in settings:
        settings = settings | ops.matmul_settings(SHARED_MEMORY[arch])
    constants = {name: value for name, value in settings.items() if name.isupper()}
    constants |= {name: None for name, kind in types.items() if kind == "constexpr"}
    options = {name: value for name, value in settings.items() if name.islower()}
    # A launch tells the compiler which pointers are aligned, and torch's all are.
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if "*" in kind
    }
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    ptx = compiled.asm["ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        describe = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "kernel.cubin"]
        report = subprocess.check_output(describe, cwd=folder, text=True)
    return {
        "kernel": kernel.__name__,
        "arch": arch,
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", report)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", report)[1]),
        "wgmma": "wgmma" in ptx,
        "async_loads": "cp.async" in ptx,
    }


print(json.dumps([build(*launch, arch) for launch in LAUNCHES for arch in SHARED_MEMORY]))
