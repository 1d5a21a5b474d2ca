"""Counts each kernel that a pretended H100 would launch, with its bytes and FLOPs.

A kernel is taken to move each element that it touches once, and to leave nothing in the cache.
"""

import functools
import math
import re
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np
import sympy
import torch
import triton
from torch import Tensor
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.virtualized import V
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import ops

FLOPS, BANDWIDTH = 798e12, 3e12  # a second, as measured on an H100 SXM in bf16
# Operators that do not read their first operand.
OVERWRITES = re.compile(r"\.(copy_|_foreach_copy_|zero_|fill_|new_\w+|\w+_like)\.")
INDEX_FUNCTIONS = {
    "FloorDiv": lambda x, by: x // by,
    "ModularIndexing": lambda x, by, modulus: x // by % modulus,
    "Identity": lambda x: x,
}


class Launch(NamedTuple):
    name: str
    kind: Literal["matmuls", "attention", "memory-bound"]
    bytes: int
    flops: float = 0.0
    build: Callable[[], Any] | None = None  # compiles it, if it is Triton's

    @property
    def seconds(self) -> float:
        return max(self.flops / FLOPS, self.bytes / BANDWIDTH)


class Buffer(NamedTuple):
    """As one of Inductor's kernels reads or writes it."""

    elements: int
    itemsize: int
    accesses: frozenset[MemoryDep] = frozenset()  # none stand for all of it


def on_gpu(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda]


def bytes_in(values: Any) -> int:
    """A dimension that is only broadcast takes no room."""
    return sum(
        x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in on_gpu(values)
    )


@functools.cache
def touched_bytes(buffer: Buffer) -> int:
    whole, itemsize, accesses = buffer
    counts = [int(math.prod(a.size) if a.is_indirect() else a.get_numel()) for a in accesses]
    if len(counts) < 2 or max(counts) >= whole or any(a.is_indirect() for a in accesses):
        return itemsize * min(whole, sum(counts) if counts else whole)
    touched = np.zeros(whole, bool)  # slices of one buffer may overlap
    for access in accesses:
        index = sympy.lambdify(access.var_names, access.index, [INDEX_FUNCTIONS], lambda x: str(x))
        touched.put(index(*np.ogrid[tuple(slice(int(n)) for n in access.size)]), True, "clip")
    return itemsize * int(touched.sum())


def buffers_of(schedule: list[Any], kernel: Any) -> list[Buffer]:
    """While Inductor writes the kernel."""
    if operands := getattr(kernel, "named_input_nodes", None):  # flex attention's template
        nodes = [*operands.values(), kernel.output_node]
        return [Buffer(int(math.prod(x.get_size())), x.get_dtype().itemsize) for x in nodes]
    parts = [node.read_writes for node in schedule if hasattr(node, "read_writes")]
    reads, writes = ([a for p in parts for a in getattr(p, side)] for side in ("reads", "writes"))
    buffers = []
    for accesses, in_registers in (
        (reads, {a.name for a in writes}),
        (writes, kernel.removed_buffers),
    ):
        accesses = [a for a in accesses if isinstance(a, MemoryDep) and a.name not in in_registers]
        for name in {a.name for a in accesses}:
            real = V.graph.scheduler.mutation_real_name.get(name, name)
            own = frozenset(a for a in accesses if a.name == name)
            buffers.append(
                Buffer(int(V.graph.get_numel(real)), V.graph.get_dtype(real).itemsize, own)
            )
    return buffers


def build_generated(kernel: Any) -> Any:
    """The first of the settings among which a card would choose by timing."""
    meta = kernel._create_compile_meta(kernel.configs[0])
    facts = meta["signature"], meta["constants"], meta["configs"][0]
    options = kernel._create_compile_options(kernel.configs[0], meta)
    return triton.compile(triton.compiler.ASTSource(kernel.fn, *facts), options=options)


def spilled_bytes(built: Any) -> int:
    """Of each thread."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.findall(r"STACK:(\d+)", subprocess.check_output(command, text=True))[0])


def body_of(op: Any) -> Callable[..., Any] | None:
    """The code of an operator that is made of others."""
    if custom := OPDEFS.get(getattr(op, "_name", "")):
        return custom._init_fn
    if op.namespace == ops.NAMESPACE:
        return functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    return op.decompose if op.namespace == "aten" and op._can_decompose() else None


class LaunchCounter(FakeTensorMode):
    """Inside it tensors have no values, and launches are only counted. `costs` gives the FLOPs of
    a hand-written kernel, and any bytes beyond its operands', from its arguments by name."""

    def __init__(self, costs: dict[str, Callable[..., tuple[float, int]]]):
        super().__init__(allow_non_fake_inputs=True)
        self.costs = costs
        self.launches: list[Launch] | None = None  # unless it is recording
        self.tiles: dict[int, int] = {}  # that a mask visits, by the storage of its first list
        self.live: dict[int, int] = {}
        self.peak_bytes, self._nested = 0, False
        self._follow_inductor()
        self._follow_triton()

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        self.launches, self.peak_bytes = [], sum(self.live.values())
        yield self.launches
        self.launches = None

    def dispatch(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.launches is not None and not self._nested and (body := body_of(op)):
            with self:  # such an operator's cost is that of its body
                return body(*args, **kwargs or {})
        nested, self._nested = self._nested, True
        try:
            out = super().dispatch(op, types, args, kwargs)
        finally:
            self._nested = nested
        if not nested and not op.is_view and "_unsafe_view" not in str(op):
            self._enter(op, args, kwargs or {}, out)
        return out

    def _enter(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        for storage in (x.untyped_storage() for x in on_gpu(out)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        changed = [
            x for x, about in zip(args, op._schema.arguments, strict=False) if about.is_write
        ]
        if self.launches is None or "empty" in str(op) or not (written := bytes_in(changed or out)):
            return
        read = bytes_in(args[1:] if OVERWRITES.search(str(op)) else args)
        name = op.overloadpacket.__name__.rstrip("_")  # in place, a matmul costs the same
        formula = flop_registry.get(getattr(torch.ops.aten, name, None))
        flops = formula(*args, out_val=out) if formula else 0
        if name == "_grouped_mm":  # each row, or each step of the sum, is in one group
            flops = 2 * args[0].shape[-2] * math.prod(args[1].shape[-2:])
        kind: Any = "matmuls" if flops else "memory-bound"
        self.launches.append(Launch(name, kind, read + written, flops))

    def _follow_inductor(self) -> None:
        define, written = TritonScheduling.define_kernel, {}

        def define_kernel(scheduling: Any, source: str, schedule: Any, kernel: Any) -> str:
            name, multiplications = define(scheduling, source, schedule, kernel), 0
            if operands := getattr(kernel, "named_input_nodes", None):
                _, heads, _, size = map(int, operands["Q"].get_size())
                # For each visited pair of a query and a key. Only backward has the operand DQ.
                multiplications = (7 if "DQ" in operands else 2) * heads * size
            written[name] = buffers_of(schedule, kernel), multiplications
            return name

        def precompile(kernel: Any, **_: Any) -> None:  # names repeat from graph to graph
            kernel.facts = written[kernel.inductor_meta["kernel_name"]]
            kernel.build = functools.partial(build_generated, kernel)

        def run(kernel: Any, *args: Any, **_: Any) -> None:
            if self.launches is None:
                return
            buffers, multiplications = kernel.facts
            tiles = max(self.tiles.get(id(x.untyped_storage()), 0) for x in on_gpu(args))
            assert tiles or not multiplications, "the tiles of a mask were not counted"
            name = kernel.inductor_meta["kernel_name"].partition("fused_")[2].rpartition("_")[0]
            if multiplications:
                name = "flex attention" + ", backward" * ("backward" in name)
            kind: Any = "attention" if multiplications else "memory-bound"
            moved = sum(map(touched_bytes, buffers))
            flops = 2 * multiplications * tiles * ops.FLEX_BLOCK**2
            self.launches.append(Launch(name.strip("_"), kind, moved, flops, kernel.build))

        TritonScheduling.define_kernel = define_kernel  # type: ignore[assignment, method-assign]
        CachingAutotuner.precompile, CachingAutotuner.run = precompile, run  # type: ignore[assignment, method-assign]

    def _follow_triton(self) -> None:
        launch = triton.JITFunction.run

        @functools.cache
        def builder(kernel: Any, args: Any, named: Any) -> Callable[[], Any]:
            unallocated = map(triton.MockTensor.wrap_dtype, args)
            return lambda: launch(kernel, *unallocated, grid=(1,), warmup=True, **dict(named))

        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **named: Any) -> None:
            if self.launches is None:
                return
            cost = self.costs.get(kernel.__name__, lambda **_: (0, 0))
            flops, more = cost(**dict(zip(kernel.arg_names, args, strict=False)), **named)
            kinds = tuple(x.dtype if isinstance(x, Tensor) else x for x in args)
            kind: Any = "matmuls" if flops else "memory-bound"
            build = builder(kernel, kinds, tuple(named.items()))
            self.launches.append(Launch(kernel.__name__, kind, bytes_in(args) + more, flops, build))

        triton.JITFunction.run = run
