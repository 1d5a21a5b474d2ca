"""Attention with its masks, and the Triton kernels, each beside its plain PyTorch reference.

    1. Attention: `attend`, the masks and RoPE tables that it takes, and flex attention
    2. QK norm and RoPE, fused into their matmul
    3. ReLU², fused into the MLP's matmuls
    4. Cross-entropy: fused and chunked, or with a sampled softmax
    5. Muon's X Xᵀ
    6. The experts' grouped matmul
    7. Attention without flex, for a CPU and for inference

On a GPU, a run first checks and times each kernel against its reference. It takes the reference if
the kernel differs or is slower, or if you edited the reference: see lmsprint/training/edits.py.
Exports carry this file, so it imports nothing but torch and, where installed, Triton.
Shapes: T tokens, H heads, D channels a head, N targets, V vocabulary entries.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ImportError:
    HAS_TRITON = False

# An export's copy of this file may be loaded beside the original: each needs its own operators.
NAMESPACE = "lmsprint_" + re.sub(r"\W", "_", __name__)
LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def kernel_operator(launch: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Makes an operator that torch.compile calls as it is. `allocate` gives its empty outputs.
    Unlike `torch.library.custom_op`, it adds no Python to each call, and has no gradient."""
    name = launch.__name__.strip("_")
    LIBRARY.define(name + torch.library.infer_schema(launch, mutates_args=()))
    LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", allocate, lib=LIBRARY)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def uncompiled(function: Any) -> Any:
    return function


class Backend(NamedTuple):
    """How a model computes. Two backends give the same result but for rounding."""

    dtype: torch.dtype = torch.float32  # of activations
    # Flex attention needs a GPU and compilation. Both other kinds are in part 7.
    attention: Literal["blocked", "rows", "flex"] = "blocked"
    flash: str = ""  # the kinds of layer, of L and G, that take flash attention in place of flex
    kernels: tuple[str, ...] = ()  # those in use, of: heads, mlp, loss, muon, experts
    recompute: bool = False  # gradient checkpointing
    compile: Callable[[Any], Any] = uncompiled  # gives a function's compiled form

    def eager(self) -> "Backend":
        """For shapes that the run has not compiled. Uncompiled, flex would build all scores."""
        attention: Any = "blocked" if self.attention == "flex" else self.attention
        kernels = tuple(name for name in self.kernels if name not in ("heads", "mlp"))
        return self._replace(attention=attention, flash="", kernels=kernels, compile=uncompiled)


# ------------------------------ 1. Attention

FLEX_BLOCK = 64  # a local layer's block of queries then meets 192 keys, where 128 would meet 384
# The fastest on an H100, for heads of 128 in bf16. They fit every GPU's shared memory.
FLEX_TILES = dict(fwd_BLOCK_M=64, fwd_BLOCK_N=32, num_warps=4, num_stages=3)
FLEX_TILES |= dict(bwd_BLOCK_M1=32, bwd_BLOCK_N1=64, bwd_BLOCK_M2=64, bwd_BLOCK_N2=32)
MASKED = -1e30  # finite, so that a query that only fills a block and sees no key gives no NaN


class Borders(NamedTuple):
    """Where a batch's documents lie, for attention that takes them whole or row by row."""

    offsets: Tensor  # (documents + 1,) flash attention's cu_seqlens
    row_length: int  # no document crosses a multiple of this
    longest: int  # tokens in the longest document


class FlashLayout(NamedTuple):
    """The documents and the window, as flash attention takes them."""

    offsets: Tensor  # (documents + 1,)
    longest: Tensor  # its shape is (max_seqlen,), since a plain number would be compiled in
    window: tuple[int, int]  # the places that a token sees before and after it; -1 is all


class Layout(NamedTuple):
    """Attention's mask: query i sees the keys first[i] <= j < stop[i]. Neither bound ever decreases
    along i. The other fields say the same in the form that one implementation needs."""

    first: Tensor  # (T,)
    stop: Tensor  # (T,)
    block_mask: BlockMask | None = None  # for flex attention
    band_mask: Tensor | None = None  # for banded SDPA: (blocks, 1, queries, keys)
    flash: FlashLayout | None = None
    row_length: int = 0  # for attention row by row: no document crosses a multiple of this
    row_mask: Tensor | None = None  # (rows, 1, queries, keys) in place of first and stop


class MaskAndRope(NamedTuple):
    layout: Layout  # which keys each query sees
    cos: Tensor  # (T, 1, D / 2)
    sin: Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, dropout: float = 0.0, qk_normed: bool = False
) -> Tensor:
    """Softmax attention over packed documents. Takes and returns (T, H, D). Keys and values may
    have fewer heads, each of which serves a run of the queries' heads.

    Scores are computed in fp32: some released models' reach 900, where bf16 values lie 4 apart.
    `qk_normed` promises that each query and key has an RMS of 1. No score then passes sqrt(D),
    so a CPU may keep them in bf16, which is faster.
    """
    if q.shape[0] != layout.first.shape[0]:
        raise ValueError(f"the layout was made for {len(layout.first)} tokens, not {len(q)}")
    if layout.block_mask is None and layout.flash is None:
        return _attend_plain(q, k, v, layout, dropout, qk_normed)
    assert not dropout, "only blocked SDPA has dropout"
    return (_attend_flex if layout.flash is None else _attend_flash)(q, k, v, layout)


def _attend_flex(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
    tiles: Any = FLEX_TILES if q.shape[2] <= 128 and q.itemsize == 2 else None
    grouped = q.shape[1] > k.shape[1]
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out: Any = flex_attention(
        q, k, v, block_mask=layout.block_mask, enable_gqa=grouped, kernel_options=tiles
    )
    return out.squeeze(0).transpose(0, 1)


def _attend_flash(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Any:
    from torch.nn.attention.varlen import varlen_attn  # an export may meet a torch without it

    assert layout.flash is not None
    offsets, longest = layout.flash.offsets, layout.flash.longest.shape[0]
    return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=layout.flash.window)


def make_masks(
    config: Any, batch: Any, backend: Backend, windows: Any = None, slots: Tensor | None = None
) -> dict[str, MaskAndRope]:
    """For each kind of layer in a `ModelConfig`. `windows` may narrow some kinds' windows. With a
    cache of keys, `slots` are the tokens' places in it."""
    masks, documents, borders = {}, (batch.doc_start, batch.doc_stop), batch.borders
    flex, causal = backend.attention == "flex", config.causal
    compile = backend.compile  # else masks and tables would take about a hundred launches
    bases = {"G": config.rope_base, "L": config.local_rope_base or config.rope_base}
    rope = partial(compile(rope_tables), config=config, dtype=backend.dtype)
    tables = {base: rope(batch.positions, base) for base in set(bases.values())}
    for kind in sorted(set(config.layer_kinds)):
        window, widest = config.window(kind, windows), config.window(kind)
        if kind in backend.flash and borders:
            first, stop = compile(_visible_keys)(*documents, window, causal)
            layout = flash_layout(first, stop, borders, window, causal)
        elif flex:
            layout = flex_layout(*documents, window, causal, compile)
        elif backend.attention == "rows" and borders and borders.row_length <= SHORT_ROW:
            layout = Layout(
                *_visible_keys(*documents, window, causal), row_length=borders.row_length
            )
        else:
            layout = blocked_layout(*documents, window, widest, causal, slots)
        masks[kind] = MaskAndRope(layout, *tables[bases[kind]])
    if batch.encoder_input:
        source, first, stop, *_ = batch.encoder_input
        layout = cross_layout(first, stop, len(source.tokens), flex, compile)
        masks["cross"] = MaskAndRope(layout, *tables[bases["G"]])
        masks["cross keys"] = MaskAndRope(layout, *rope(source.positions, bases["G"]))
    return masks


def rope_tables(positions: Tensor, base: float, config: Any, dtype: Any) -> tuple[Tensor, Tensor]:
    """Cosines and sines (T, 1, D / 2). Angles are float64: fp32 is off by 1e-3 at 8,192 tokens."""
    pairs = 0 if config.rope == "none" else config.head_dim // 2
    index = torch.arange(pairs, dtype=torch.float64, device=positions.device)
    if config.rope == "half":  # modded-nanogpt's, in which half of the pairs stand still
        frequencies = base ** (-index / max(1, pairs // 2 - 1)) * (index < pairs // 2)
    else:  # the usual kind, which also turns the other way
        frequencies = -(base ** (-index / pairs))
    scaled: Tensor | float = 1.0  # the share of the scaling that each frequency gets
    if config.rope_kept:  # Llama 3's: none below the first wavelength, and all above the second
        high, low = (2 * math.pi / wavelength for wavelength in config.rope_kept)
        scaled = ((high - frequencies.abs()) / (high - low)).clamp(0, 1)
    angles = positions[:, None, None] * (frequencies * (1 - scaled + scaled / config.rope_factor))
    dtype = torch.promote_types(dtype, torch.float32)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def flex_layout(
    doc_start: Tensor,
    doc_stop: Tensor,
    window: int,
    causal: bool = False,
    compile: Callable[[Any], Any] = uncompiled,
) -> Layout:
    """Each token sees those of its own document that lie fewer than `window` places away. Shapes
    do not depend on the window, so one that grows causes no recompilation."""
    length, now = doc_start.shape[0], doc_start.new_full((), window)  # an int would be compiled in
    first, stop, lists = compile(_flex_tensors)(doc_start, doc_stop, now, causal)
    return Layout(first, stop, _block_mask(length, length, *lists))


def _visible_keys(
    doc_start: Tensor, doc_stop: Tensor, window: Any, causal: bool, slots: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """A `Layout`'s first and stop."""
    index = torch.arange(doc_start.shape[0], device=doc_start.device, dtype=doc_start.dtype)
    index = index if slots is None else slots.to(index.dtype)
    stop = index + 1 if causal else torch.minimum(doc_stop, index + window)
    return torch.maximum(doc_start, index - window + 1), stop


def cross_layout(
    first: Tensor, stop: Tensor, keys: int, flex: bool, compile: Callable[[Any], Any] = uncompiled
) -> Layout:
    """For queries that see runs of another sequence, which has `keys` tokens."""
    if not flex:
        return Layout(first, stop)
    lists = compile(_block_lists)(first, stop, keys)
    return Layout(first, stop, _block_mask(len(first), keys, *lists))


def flash_layout(
    first: Tensor, stop: Tensor, borders: Borders, window: int, causal: bool
) -> Layout:
    """For torch's flash attention, on CUDA, which reads only `borders` and the window."""
    reach = window - 1 if window < borders.row_length else -1  # -1 takes a kernel with no mask
    # Its grid is sized by max_seqlen for every document, so that is the true longest. The size is
    # at least 2, since torch.compile would specialise on a size of 1.
    longest = torch.empty(max(2, borders.longest))
    for varying in (borders.offsets, longest):
        torch._dynamo.mark_dynamic(varying, 0)
    flash = FlashLayout(borders.offsets, longest, (reach, 0 if causal else reach))
    return Layout(first, stop, flash=flash)


def _in_blocks(bound: Tensor, block: int) -> Tensor:
    """(T,) to (blocks, block). The queries that fill a ragged last block copy the last real one."""
    length = bound.shape[0]
    nearest = torch.arange(length + -length % block, device=bound.device).clamp(max=length - 1)
    return bound[nearest].view(-1, block)


def _flex_tensors(
    doc_start: Tensor, doc_stop: Tensor, window: Tensor, causal: bool
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """All of `flex_layout`'s work on tensors, so that it compiles as one function."""
    first, stop = _visible_keys(doc_start, doc_stop, window, causal)
    return first, stop, _block_lists(first, stop, len(first))


def _block_lists(first: Tensor, stop: Tensor, keys: int) -> list[Tensor]:
    """The tensors of a `_block_mask`, in O(T + blocks^2) and with no host synchronisation."""
    first, stop = _in_blocks(first, FLEX_BLOCK), _in_blocks(stop, FLEX_BLOCK)
    key_start = torch.arange(0, keys, FLEX_BLOCK, device=first.device)
    key_stop = key_start + FLEX_BLOCK
    touched = (key_stop > first[:, :1]) & (key_start < stop[:, -1:])  # (q blocks, key blocks)
    full = (key_start >= first[:, -1:]) & (key_stop <= stop[:, :1])  # these need no mask
    forward, backward = _list_blocks(touched, full), _list_blocks(touched.T, full.T)
    return [first.flatten(), stop.flatten(), *forward, *backward]


def _list_blocks(touched: Tensor, full: Tensor) -> list[Tensor]:
    """For each row, the count and the columns of its partly masked blocks, and of its full ones.
    The bounds never decrease, so the touched blocks are one run, with the full ones inside it."""
    columns = touched.shape[1]
    column = torch.arange(columns, device=touched.device)
    touched_from, full_from = (  # past the last column, in a row that has none
        torch.where(chosen, column, 2 * columns).amin(1, keepdim=True) for chosen in (touched, full)
    )
    num_full = full.sum(1)
    partial = touched_from + column
    partial = partial + (partial >= full_from) * num_full[:, None]  # steps over the full ones
    lists = touched.sum(1) - num_full, partial % columns, num_full, (full_from + column) % columns
    return [x.int().contiguous()[None, None] for x in lists]


def _block_mask(queries: int, keys: int, first: Tensor, stop: Tensor, *lists: Any) -> BlockMask:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key < stop[query])

    _shrink_default_tiles()
    arguments: Any = (queries, keys), *lists, (FLEX_BLOCK, FLEX_BLOCK), visible
    return BlockMask(*arguments)


@cache
def _shrink_default_tiles() -> None:
    """Before torch 2.16, flex attention does not compile if its default tiles exceed a block."""
    if torch.__version__ >= "2.16":  # type: ignore[operator]
        return
    from torch._inductor.choices import InductorChoices

    def shrunk(defaults: Any, *arguments: Any) -> list[Any]:
        return [
            replace(
                tiles, **{k: min(v, FLEX_BLOCK) for k, v in vars(tiles).items() if "block" in k}
            )
            for tiles in defaults(*arguments)
        ]

    for name in ("get_flex_attention_fwd_configs", "get_flex_attention_bwd_configs"):
        defaults = getattr(InductorChoices, name)
        setattr(InductorChoices, name, lambda *x, defaults=defaults: shrunk(defaults, *x))


# ------------------------------ 2. QK norm and RoPE

RMS_EPS = 1e-6
FUSED_HEAD_SIZES = 32, 64, 128  # half a tile holds whole heads
ROW_ALIGNMENT = 8  # tensor descriptors need rows of a multiple of 16 bytes


def upcast(x: Tensor) -> Tensor:
    """In fp32 at least."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(upcast(x), x.shape[-1:], eps=RMS_EPS).to(x.dtype)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """On x (T, H, D): rotates each channel of a head's first half with one of its second half."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], dim=-1).to(x.dtype)


class FusedHeads(torch.autograd.Function):
    """x @ qkv.T as queries, keys and values (T, H, D), with `apply_rope(rms_norm(·))` of the first
    two done before they leave the matmul's registers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Any:
        size = 2 * cos.shape[-1]
        shared = (len(qkv) - heads * size) // 2
        to_qk, to_v = qkv.split([heads * size + shared, shared])
        qk, scales = _rotated_heads(x, to_qk, cos, sin)
        ctx.save_for_backward(x, qkv, cos, sin, qk, scales)
        return qk[:, :heads], qk[:, heads:], (x @ to_v.T).unflatten(1, (-1, size))

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> Any:  # type: ignore[override]
        x, qkv, cos, sin, qk, scales = ctx.saved_tensors
        heads = dq.shape[1]

        def norm_and_rope_backward(grad: Tensor, own: slice) -> Tensor:
            # A rotation keeps dot products, so the norm's input need not be kept.
            grad, out = upcast(grad), upcast(qk[:, own])
            d_normed = grad - out * (grad * out).mean(dim=-1, keepdim=True)
            # The inverse of `apply_rope`. With a flip in place of a cat, it fuses into one pass.
            halves = (d_normed * scales[:, own]).unflatten(-1, (2, -1))
            signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
            rotated = halves * cos[..., None, :] + halves.flip(-2) * (sin[..., None, :] * signs)
            return rotated.flatten(-2).to(x.dtype)

        parts = (
            norm_and_rope_backward(dq, slice(heads)),
            norm_and_rope_backward(dk, slice(heads, None)),
            dv,
        )
        grad = torch.cat(parts, dim=1).flatten(1)
        return grad @ qkv, grad.T @ x, None, None, None


def _new_heads(x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = x.shape[0], 2 * cos.shape[-1]
    heads = matrix.shape[0] // size
    return x.new_empty(rows, heads, size), cos.new_empty(rows, heads, 1)


def _launch_rotated_heads(
    x: Tensor, matrix: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Queries and keys after QK norm and RoPE, and the norm's factor for each head."""
    out, scales = _new_heads(x, matrix, cos, sin)
    others = cos.contiguous(), sin.contiguous(), out, scales
    _launch_matmul(rotated_heads_kernel, x, matrix, *others, SIZE=out.shape[2], EPS=RMS_EPS)
    return out, scales


_rotated_heads = kernel_operator(_launch_rotated_heads, _new_heads)


def matmul_settings(shared_memory: int) -> dict[str, Any]:
    """Tiles of 128 x 256 were the fastest on an H100. They need over 200 KiB of shared memory."""
    rows, depth = (128, 64) if shared_memory > 200 * 1024 else (64, 32)
    return dict(TILE_M=rows, TILE_N=256, BLOCK_K=depth, num_warps=8, num_stages=3)


def _launch_matmul(kernel: Any, x: Tensor, matrix: Tensor, *others: Any, **constants: Any) -> None:
    """For a persistent kernel over x @ matrix.T: one program on each of the GPU's multiprocessors
    takes tile after tile, and loads the next one's operands while it finishes the last."""
    programs, shared_memory = 2, 2**18  # for Triton's interpreter, on a CPU
    if x.is_cuda:
        gpu: Any = torch.cuda.get_device_properties(x.device)  # torch 2.11's stubs lack a field
        programs, shared_memory = gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    # Tensor descriptors need scratch memory. Triton forgets this in autograd's thread.
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=x.device))
    constants |= dict(COLUMNS=matrix.shape[0], WIDTH=matrix.shape[1], PROGRAMS=programs)
    constants |= matmul_settings(shared_memory)
    kernel[(programs,)](x.contiguous(), matrix.contiguous(), *others, x.shape[0], **constants)


if HAS_TRITON:

    @triton.jit
    def in_tiles(
        pointer: tl.tensor,
        rows: tl.tensor,
        columns: tl.tensor,
        TILE_M: tl.constexpr,
        TILE_N: tl.constexpr,
    ) -> tl.tensor:
        """A tensor descriptor, which reads zeros past the matrix's edges and writes nothing there.
        On an H100, the tensor memory accelerator (TMA) moves its tiles."""
        return tl.make_tensor_descriptor(pointer, [rows, columns], [columns, 1], [TILE_M, TILE_N])

    @triton.jit
    def matmul_halves(
        x: tl.tensor, matrix: tl.tensor, top: tl.tensor, left: tl.tensor, WIDTH: tl.constexpr
    ) -> tl.tensor:
        """The left and right halves of a tile of x @ matrix.T, in fp32. Finishing one half at a
        time leaves more shared memory for the next tile's operands."""
        TILE_M: tl.constexpr = x.block_shape[0]
        TILE_N: tl.constexpr = matrix.block_shape[0]
        tile = tl.zeros((TILE_M, TILE_N), tl.float32)
        for k in range(0, WIDTH, x.block_shape[1]):
            tile = tl.dot(x.load([top, k]), matrix.load([left, k]).T, tile)
        return tl.split(tile.reshape(TILE_M, 2, TILE_N // 2).permute(0, 2, 1))

    @triton.jit
    def rotated_heads_kernel(
        x: tl.tensor,
        matrix: tl.tensor,
        cos: tl.tensor,
        sin: tl.tensor,
        out: tl.tensor,
        scales: tl.tensor,
        rows: tl.tensor,
        SIZE: tl.constexpr,
        EPS: tl.constexpr,
        COLUMNS: tl.constexpr,
        WIDTH: tl.constexpr,
        PROGRAMS: tl.constexpr,
        TILE_M: tl.constexpr,
        TILE_N: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> None:
        HEADS: tl.constexpr = COLUMNS // SIZE
        AT_ONCE: tl.constexpr = TILE_N // 2 // SIZE  # heads in half a tile
        x = in_tiles(x, rows, WIDTH, TILE_M, BLOCK_K)
        matrix = in_tiles(matrix, COLUMNS, WIDTH, TILE_N, BLOCK_K)
        out = tl.make_tensor_descriptor(
            out, [rows, HEADS, SIZE], [COLUMNS, SIZE, 1], [TILE_M, AT_ONCE, SIZE // 2]
        )
        across, finished = tl.cdiv(COLUMNS, TILE_N), tl.program_id(0)
        tiles = tl.cdiv(rows, TILE_M) * across
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            top, left = tile // across * TILE_M, tile % across * TILE_N
            halves = matmul_halves(x, matrix, top, left, WIDTH)
            # `finished` equals `tile`. With a counter of its own, the rest overlaps the next loads.
            top, left = finished // across * TILE_M, finished % across * TILE_N
            finished += PROGRAMS
            row = top + tl.arange(0, TILE_M)[:, None, None]
            pairs = row * (SIZE // 2) + tl.arange(0, SIZE // 2)[None, None, :]
            c, s = tl.load(cos + pairs, row < rows), tl.load(sin + pairs, row < rows)
            for i in tl.static_range(2):
                heads = halves[i].reshape(TILE_M, AT_ONCE, 2, SIZE // 2)
                a, b = tl.split(heads.permute(0, 1, 3, 2))  # each (TILE_M, AT_ONCE, SIZE / 2)
                scale = tl.rsqrt(tl.sum(a * a + b * b, 2, keep_dims=True) / SIZE + EPS)
                first = left // SIZE + i * AT_ONCE
                head = first + tl.arange(0, AT_ONCE)[None, :, None]
                tl.store(scales + row * HEADS + head, scale, (row < rows) & (head < HEADS))
                out.store([top, first, 0], ((a * c + b * s) * scale).to(out.dtype))
                out.store([top, first, SIZE // 2], ((b * c - a * s) * scale).to(out.dtype))


# ------------------------------ 3. ReLU²


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


class FusedMlp(torch.autograd.Function):
    """relu2(x @ up.T) @ down.T, with no pass over the wide activations outside the matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        inner = _relu2_matmul(x, up, None)
        ctx.save_for_backward(x, up, down, inner)
        return inner @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        x, up, down, inner = ctx.saved_tensors
        d_inner = _relu2_matmul(grad, down.T.contiguous(), inner)
        return d_inner @ up, d_inner.T @ x, grad.T @ inner


def _new_matmul(x: Tensor, matrix: Tensor, inner: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], matrix.shape[0])


def _launch_relu2_matmul(x: Tensor, matrix: Tensor, inner: Tensor | None) -> Tensor:
    """relu2(x @ matrix.T). In backward, x @ matrix.T times the slope where relu2 gave `inner`."""
    out = _new_matmul(x, matrix, inner)
    _launch_matmul(relu2_kernel, x, matrix, inner, out)
    return out


_relu2_matmul = kernel_operator(_launch_relu2_matmul, _new_matmul)

if HAS_TRITON:

    @triton.jit
    def relu2_kernel(
        x: tl.tensor,
        matrix: tl.tensor,
        inner: tl.tensor,
        out: tl.tensor,
        rows: tl.tensor,
        COLUMNS: tl.constexpr,
        WIDTH: tl.constexpr,
        PROGRAMS: tl.constexpr,
        TILE_M: tl.constexpr,
        TILE_N: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> None:
        x = in_tiles(x, rows, WIDTH, TILE_M, BLOCK_K)
        matrix = in_tiles(matrix, COLUMNS, WIDTH, TILE_N, BLOCK_K)
        out = in_tiles(out, rows, COLUMNS, TILE_M, TILE_N // 2)
        if inner is not None:
            inner = in_tiles(inner, rows, COLUMNS, TILE_M, TILE_N // 2)
        across, finished = tl.cdiv(COLUMNS, TILE_N), tl.program_id(0)
        tiles = tl.cdiv(rows, TILE_M) * across
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            top, left = tile // across * TILE_M, tile % across * TILE_N
            halves = matmul_halves(x, matrix, top, left, WIDTH)
            # `finished` equals `tile`. With a counter of its own, the rest overlaps the next loads.
            top, left = finished // across * TILE_M, finished % across * TILE_N
            finished += PROGRAMS
            for i in tl.static_range(2):
                half, corner = halves[i], [top, left + i * TILE_N // 2]
                if inner is None:
                    half = tl.where(half < 0, 0.0, half * half)  # unlike a maximum, it keeps a NaN
                else:
                    half *= 2 * tl.sqrt(inner.load(corner).to(tl.float32))
                out.store(corner, half.to(out.dtype))


# ------------------------------ 4. Cross-entropy

LOGITS_AT_ONCE = 2**28  # 512 MiB in bf16
LOGITS_AT_ONCE_CPU = 2**23
SOFTMAX_LAUNCH = dict(BLOCK=4096, num_warps=8, enable_fp_fusion=True)

SoftmaxLoss = Callable[[Tensor, Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]


def softcap(logits: Tensor, cap: float) -> Tensor:
    """Squash into (-cap, cap). A cap of 0 leaves the logits as they are."""
    return cap * torch.tanh(logits / cap) if cap else logits


def softmax_loss_plain(
    logits: Tensor, bias: Tensor, labels: Tensor, weights: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """The weighted loss of each row (N,), and its gradient with respect to the logits (N, V)."""
    capped = softcap(logits.to(bias.dtype) + bias, cap)
    top = capped.amax(dim=1, keepdim=True)
    exps = (capped - top).exp()
    total = exps.sum(dim=1, keepdim=True)
    losses = (top + total.log() - capped.gather(1, labels[:, None]))[:, 0] * weights
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    grad = exps * (weights[:, None] / total) - is_label * weights[:, None]
    if cap:
        grad = grad * (1 - (capped / cap).square())
    return losses, grad.to(logits.dtype)


def softmax_loss_triton(
    logits: Tensor, bias: Tensor, labels: Tensor, weights: Tensor, cap: float
) -> tuple[Tensor, Tensor]:
    """As `softmax_loss_plain`, but the gradient overwrites the logits, with no fp32 copy."""
    rows, vocab = logits.shape
    losses = torch.empty(rows, device=logits.device, dtype=torch.float32)
    softmax_loss_kernel[(rows,)](
        logits, bias, labels, weights, losses, VOCAB=vocab, CAP=cap, **SOFTMAX_LAUNCH
    )
    return losses, logits


if HAS_TRITON:

    @triton.jit
    def load_logits(
        row: tl.tensor, bias: tl.tensor, column: tl.tensor, VOCAB: tl.constexpr, CAP: tl.constexpr
    ) -> tl.tensor:
        inside = column < VOCAB
        z = tl.load(row + column, inside, 0.0).to(tl.float32) + tl.load(bias + column, inside, 0.0)
        if CAP > 0:
            z = 2 * CAP * tl.sigmoid(z * (2 / CAP)) - CAP  # CAP * tanh(z / CAP)
        return z

    @triton.jit
    def softmax_loss_kernel(
        logits: tl.tensor,
        bias: tl.tensor,
        labels: tl.tensor,
        weights: tl.tensor,
        losses: tl.tensor,
        VOCAB: tl.constexpr,
        CAP: tl.constexpr,
        BLOCK: tl.constexpr,
    ) -> None:
        """One program a row: a pass for the running log-sum-exp, then one for the gradient."""
        index = tl.program_id(0).to(tl.int64)  # rows times vocabulary can pass 2^31
        row = logits + index * VOCAB
        label = tl.load(labels + index)
        weight = tl.load(weights + index)
        chosen = load_logits(row, bias, label, VOCAB, CAP)
        top, total = chosen, 0.0
        for start in range(0, VOCAB, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = tl.where(column < VOCAB, load_logits(row, bias, column, VOCAB, CAP), -float("inf"))
            new_top = tl.maximum(top, tl.max(z, 0))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top), 0)
            top = new_top
        log_sum = top + tl.log(total)
        tl.store(losses + index, weight * (log_sum - chosen))
        tl.debug_barrier()  # every thread has read the label's logit before one overwrites it
        for start in range(0, VOCAB, BLOCK):
            column = start + tl.arange(0, BLOCK)
            z = load_logits(row, bias, column, VOCAB, CAP)
            grad = weight * (tl.exp(z - log_sum) - tl.where(column == label, 1.0, 0.0))
            if CAP > 0:
                grad *= 1 - z * z * (1 / (CAP * CAP))
            tl.store(row + column, grad, column < VOCAB)


def logit_chunks(hidden: Tensor, head: Tensor) -> Iterator[slice]:
    at_once = LOGITS_AT_ONCE_CPU if hidden.device.type == "cpu" else LOGITS_AT_ONCE
    size = max(256, at_once // len(head) // 256 * 256)
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _loss_and_grads(
    softmax_loss: SoftmaxLoss, inputs: list[Tensor], cap: float, wanted: list[bool]
) -> list[Tensor]:
    """The loss is a plain sum, so each chunk of logits gives its gradients at once and is freed.
    Those that are not `wanted` are empty."""
    hidden, head, bias, labels, weights = inputs
    matrix, loss = head.to(hidden.dtype), bias.new_zeros(())
    d_hidden, d_head, d_bias = (
        x.new_zeros(x.shape if want else 0) for x, want in zip(inputs, wanted, strict=False)
    )
    for rows in logit_chunks(hidden, head):
        losses, grad = softmax_loss(hidden[rows] @ matrix.T, bias, labels[rows], weights[rows], cap)
        loss += losses.sum()
        if wanted[0]:
            d_hidden[rows] = grad @ matrix
        if wanted[1] and d_head.dtype == grad.dtype:
            d_head.addmm_(grad.T, hidden[rows])
        elif wanted[1]:
            d_head += grad.T @ hidden[rows]
        if wanted[2]:
            d_bias += grad.sum(dim=0, dtype=bias.dtype)
    return [loss, d_hidden, d_head, d_bias]


def _launch_loss_and_grads(inputs: list[Tensor], cap: float, wanted: list[bool]) -> list[Tensor]:
    return _loss_and_grads(softmax_loss_triton, [x.contiguous() for x in inputs], cap, wanted)


def _new_loss_and_grads(inputs: list[Tensor], cap: float, wanted: list[bool]) -> list[Tensor]:
    grads = (x.new_empty(x.shape if want else 0) for x, want in zip(inputs, wanted, strict=False))
    return [inputs[2].new_empty(()), *grads]


_loss_and_grads_triton = kernel_operator(_launch_loss_and_grads, _new_loss_and_grads)


def linear_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor,
    cap: float = 0.0,
    kernels: bool = False,
    softmax_loss: SoftmaxLoss | None = None,
) -> Tensor:
    """Sum of weights * cross_entropy(softcap(hidden @ head.T + bias), labels), a chunk at a time.

    hidden (N, width) sets the precision of the matmuls, and bias (V,) that of the softmax.
    """
    if bias is None:
        bias = upcast(head.new_zeros(len(head)))
    inputs = [hidden, head, bias, labels, weights]
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in inputs[:3]]
    arguments = [x.detach() for x in inputs], float(cap), wanted
    if kernels:
        loss, *grads = _loss_and_grads_triton(*arguments)
    else:
        loss, *grads = _loss_and_grads(softmax_loss or softmax_loss_plain, *arguments)
    return _WithGradients.apply(loss, hidden, head, bias, *grads)


class _WithGradients(torch.autograd.Function):
    """A loss, its three inputs, and their gradients, which are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *inputs_and_grads: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs_and_grads[3:])
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> Any:  # type: ignore[override]
        grads = [grad * factor if grad.numel() else None for grad in ctx.saved_tensors]
        return None, *grads, None, None, None


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """In fp32 while training: a common id's gradient is a long sum, which bf16 could not hold."""
    return F.embedding(ids, upcast(table) if torch.is_grad_enabled() else table)


class VocabSample(NamedTuple):
    """The S tokens that stand in for the vocabulary in a training step's sampled softmax."""

    ids: Tensor  # (S,)
    log_q: Tensor  # (S,) the log of each token's probability of being drawn

    def to(self, device: torch.device) -> "VocabSample":
        # A copy to a GPU from memory that is not pinned may make the host wait for the GPU.
        pinned = (x.pin_memory() if device.type == "cuda" else x for x in self)
        return VocabSample(*(x.to(device, non_blocking=True) for x in pinned))


def sampled_cross_entropy(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weights: Tensor,
    cap: float,
    ids: Tensor,
    log_q: Tensor,
) -> Tensor:
    """Sampled softmax (Jean et al., 2015): estimates `linear_cross_entropy` from each label and a
    shared sample. A token that was drawn with probability q stands for 1/q tokens in the sum."""
    sizes, wanted = [len(ids), len(labels)], torch.cat([ids, labels])
    sample_rows, label_rows = embedding(wanted, head).to(hidden.dtype).split(sizes)
    others = upcast(hidden @ sample_rows.T)
    own = (hidden * label_rows).sum(1, dtype=others.dtype)
    if bias is not None:
        sample_bias, label_bias = F.embedding(wanted, bias[:, None])[:, 0].split(sizes)
        others, own = others + sample_bias, own + label_bias
    others, own = softcap(others, cap) - log_q, softcap(own, cap)
    log_sum = others.masked_fill(ids == labels[:, None], MASKED).logsumexp(dim=1)
    return (F.softplus(log_sum - own) * weights).sum()


# ------------------------------ 5. Muon's X Xᵀ

# Tiles of 128 x 64 in three stages fit the 99 KiB of shared memory of sm_86 and sm_89.
XXT_LAUNCH = dict(TILE=128, BLOCK_K=64, num_warps=8, num_stages=3, enable_fp_fusion=True)


def xxt_plain(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """alpha * x @ x.T + beta * x, for x of (matrices, rows, columns). With beta, x is symmetric."""
    return torch.baddbmm(x if beta else x.new_empty(()), x, x.mT, alpha=alpha, beta=beta)


def xxt_triton(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """As `xxt_plain`, in half the work: the result is symmetric, so one triangle is mirrored."""
    matrices, rows, columns = x.shape
    out, tiles = x.new_empty(matrices, rows, rows), -(-rows // XXT_LAUNCH["TILE"])
    xxt_kernel[(tiles, tiles, matrices)](
        x.contiguous(),
        out,
        alpha,
        beta,
        ROWS=rows,
        COLUMNS=columns,
        ADD=bool(beta),
        **XXT_LAUNCH,
    )
    return out


if HAS_TRITON:

    @triton.jit
    def matmul_tile(
        left: tl.tensor,
        right: tl.tensor,
        left_rows: tl.tensor,
        right_rows: tl.tensor,
        WIDTH: tl.constexpr,
        TILE: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> tl.tensor:
        """left[:TILE] @ right[:TILE].T in fp32, where fewer rows than that may remain of either."""
        i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, WIDTH, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            a = tl.load(left + i * WIDTH + k[None, :], (i < left_rows) & (k[None, :] < WIDTH), 0.0)
            b = tl.load(
                right + j * WIDTH + k[:, None], (j < right_rows) & (k[:, None] < WIDTH), 0.0
            )
            total = tl.dot(a, b, total)
        return total

    @triton.jit
    def xxt_kernel(
        x: tl.tensor,
        out: tl.tensor,
        alpha: tl.tensor,
        beta: tl.tensor,
        ROWS: tl.constexpr,
        COLUMNS: tl.constexpr,
        ADD: tl.constexpr,
        TILE: tl.constexpr,
        BLOCK_K: tl.constexpr,
    ) -> None:
        tile_i, tile_j, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
        if tile_j > tile_i:
            return
        x += matrix * ROWS * COLUMNS
        out += matrix * ROWS * ROWS
        i = tile_i * TILE + tl.arange(0, TILE)[:, None]
        j = tile_j * TILE + tl.arange(0, TILE)[None, :]
        top, left = tile_i * TILE, tile_j * TILE
        total = alpha * matmul_tile(
            x + top * COLUMNS, x + left * COLUMNS, ROWS - top, ROWS - left, COLUMNS, TILE, BLOCK_K
        )
        inside = (i < ROWS) & (j < ROWS)
        if ADD:
            total += beta * tl.load(x + i * COLUMNS + j, inside, 0.0).to(tl.float32)
        result = total.to(out.dtype.element_ty)
        tl.store(out + i * ROWS + j, result, inside)
        if tile_j < tile_i:
            tl.store(out + j * ROWS + i, result, inside)


# ------------------------------ 6. The experts' grouped matmul


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, kernels: bool = False) -> Tensor:
    """Rows of x from ends[i - 1] to ends[i], times matrices[i].T. Shapes never depend on `ends`."""
    aligned = matrices.shape[1] % 8 == matrices.shape[2] % 8 == 0  # as torch's kernel requires
    if kernels and x.dtype == torch.bfloat16 and aligned:
        return F.grouped_mm(x, matrices.mT, offs=ends)
    return _grouped_plain(x, matrices, ends)


def _groups(x: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return x.tensor_split(ends[:-1].tolist())


@torch.library.custom_op(f"{NAMESPACE}::grouped_plain", mutates_args=())
def _grouped_plain(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return torch.cat(
        [rows @ matrix.T for rows, matrix in zip(_groups(x, ends), matrices, strict=True)]
    )


@torch.library.custom_op(f"{NAMESPACE}::grouped_outer", mutates_args=())
def _grouped_outer(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    return torch.stack(
        [g.T @ rows for g, rows in zip(_groups(grad, ends), _groups(x, ends), strict=True)]
    )


def _grouped_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
    x, matrices, ends = ctx.saved_tensors
    return _grouped_plain(grad, matrices.mT, ends), _grouped_outer(grad, x, ends), None


_grouped_plain.register_fake(lambda x, matrices, _: x.new_empty(len(x), matrices.shape[1]))
_grouped_outer.register_fake(
    lambda grad, x, ends: x.new_empty(len(ends), grad.shape[1], x.shape[1])
)
_grouped_plain.register_autograd(
    _grouped_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)

# ------------------------------ 7. Attention without flex

BAND_BLOCK = 16
MAX_BANDED_WINDOW = 129  # past this, a band wastes too much work on keys of other documents
SHORT_ROW = 128  # up to this, all of a row's scores cost a CPU less than even a narrow band
QUERY_CHUNK = 512
SLIDING_CHUNK = 128  # where keys end with their query, a long chunk is half masked


def blocked_layout(
    doc_start: Tensor,
    doc_stop: Tensor,
    window: int,
    max_window: int,
    causal: bool = False,
    slots: Tensor | None = None,
) -> Layout:
    """As `flex_layout`, for attention in a band if `max_window` is narrow, and else in chunks."""
    first, stop = _visible_keys(doc_start, doc_stop, window, causal, slots)
    if slots is None and max_window <= MAX_BANDED_WINDOW:
        return Layout(first, stop, band_mask=_band_mask(first, stop, reach=max_window - 1))
    return Layout(first, stop)


def _row_mask(layout: Layout, length: int) -> Tensor:
    """It is never read on the host, so torch.export can follow it."""
    key = torch.arange(layout.first.shape[0], device=layout.first.device).view(-1, 1, 1, length)
    first, stop = (bound.view(-1, 1, length, 1) for bound in layout[:2])
    return (key >= first) & (key < stop)


def _attend_plain(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, dropout: float, qk_normed: bool
) -> Tensor:
    """Blocked SDPA, which runs on every device: row by row, in a band, or in chunks."""
    mask = _row_mask(layout, layout.row_length) if layout.row_length else layout.row_mask
    if mask is not None:
        return _attend_rows(q, k, v, mask, dropout, qk_normed)
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (k, v))
    if layout.band_mask is not None:
        return _attend_banded(q, k, v, layout.band_mask, dropout, qk_normed)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    seed = torch.randint(2**31, (1,)) if dropout else layout.first[:0]
    # An operator's first call imports the compiler, which would add seconds to a prediction.
    predicts = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    in_chunks = _attend_chunks._init_fn if predicts else _attend_chunks
    return in_chunks(q, k, v, layout.first, layout.stop, seed, dropout).transpose(0, 1)


def _scores(q: Tensor, k: Tensor, qk_normed: bool = False) -> Tensor:
    """(..., queries, keys)."""
    if not qk_normed:
        q, k = upcast(q), upcast(k)
    with torch.autocast(q.device.type, enabled=False):  # a caller's would round them again
        return (q * q.shape[-1] ** -0.5) @ k.mT


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, qk_normed: bool
) -> Tensor:
    """SDPA with an additive mask."""
    weights = (_scores(q, k, qk_normed) + mask).softmax(dim=-1).to(v.dtype)
    return (F.dropout(weights, dropout) if dropout else weights) @ v


def _attend_rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, qk_normed: bool
) -> Tensor:
    lengths = mask.shape[2], mask.shape[3], mask.shape[3]  # a cache holds more keys than queries
    q, k, v = (
        x.unflatten(0, (mask.shape[0], length)).transpose(1, 2)
        for x, length in zip((q, k, v), lengths, strict=True)
    )
    grouped, dtype = q.shape[1] > k.shape[1], v.dtype
    # On a CPU, torch's fused SDPA is slow in bf16: it is either written out, or given fp32,
    # which is the faster for inference with scores in fp32.
    if q.is_cpu and q.itemsize == 2 and (qk_normed or q.requires_grad) and not grouped:
        out = _attend_unfused(q, k, v, ~mask * MASKED, dropout, qk_normed)
    else:
        q, k, v = (upcast(x) if x.is_cpu else x for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=grouped)
    return out.to(dtype).transpose(1, 2).flatten(0, 1)


def _additive_mask(key: Tensor, first: Tensor, stop: Tensor) -> Tensor:
    return ((key < first) | (key >= stop)).float() * MASKED


def _band_mask(first: Tensor, stop: Tensor, reach: int) -> Tensor:
    reach += -reach % (BAND_BLOCK // 2)  # so that a row of scores fills whole vector registers
    block = max(BAND_BLOCK, reach)
    first, stop = _in_blocks(first, block), _in_blocks(stop, block)
    block_start = torch.arange(len(first), device=first.device)[:, None, None] * block
    key = block_start + torch.arange(-reach, block + reach, device=first.device)
    return _additive_mask(key, first[..., None], stop[..., None])[:, None]


def _attend_banded(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float, qk_normed: bool
) -> Tensor:
    """Narrow windows: a block of queries meets its own keys and `reach` on each side."""
    length, (blocks, _, block, keys) = len(q), mask.shape
    reach = (keys - block) // 2

    def in_blocks(x: Tensor, before: int, count: int) -> Tensor:  # (count, H, block, D)
        x = F.pad(x, (0, 0, 0, 0, before, count * block - before - length))
        return x.unflatten(0, (count, block)).transpose(1, 2)

    def with_neighbours(x: Tensor) -> Tensor:  # (blocks, H, keys, D)
        runs = -(-keys // block)
        x = in_blocks(x, reach, blocks + runs - 1)
        return torch.cat([x[i : i + blocks] for i in range(runs)], dim=2)[:, :, :keys]

    q, k, v = in_blocks(q, 0, blocks), with_neighbours(k), with_neighbours(v)
    return _attend_unfused(q, k, v, mask, dropout, qk_normed).transpose(1, 2).flatten(0, 1)[:length]


def _chunks(
    q: Tensor, k: Tensor, first: Tensor, stop: Tensor
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Runs of queries, the keys that they span, and their attention weights (H, queries, keys)."""
    firsts, stops = first.tolist(), stop.tolist()
    begin = 0
    while begin < len(firsts):
        size = SLIDING_CHUNK if q.is_cpu and stops[begin] == begin + 1 else QUERY_CHUNK
        end = min(begin + size, len(firsts))
        # Ending where a document ends usually saves the mask; short documents share a chunk.
        earliest = begin + QUERY_CHUNK // 8
        end = next((i for i in range(earliest, end) if firsts[i] >= stops[i - 1]), end)
        rows, keys = slice(begin, end), slice(firsts[begin], stops[end - 1])
        scores = _scores(q[:, rows], k[:, keys])
        if firsts[end - 1] > keys.start or stops[begin] < keys.stop:
            key = torch.arange(keys.start, keys.stop, device=first.device, dtype=first.dtype)
            scores += _additive_mask(key, first[rows, None], stop[rows, None])
        yield rows, keys, scores.softmax(dim=-1).to(q.dtype)
        begin = end


def _dropper(seed: Tensor, rate: float, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Draws dropout's factors for each chunk in turn, and the same ones again in backward."""
    generator = torch.Generator(device).manual_seed(int(seed)) if rate else None
    return lambda x: torch.empty_like(x).bernoulli_(1 - rate, generator=generator).div_(1 - rate)


@torch.library.custom_op(f"{NAMESPACE}::attend_chunks", mutates_args=())
def _attend_chunks(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, seed: Tensor, dropout: float
) -> Tensor:
    """Wide windows, on (H, T, D). The loop depends on the documents, so it is one operator, which
    compiles with no graph break. It keeps no weights: the backward pass makes them again."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, factors = torch.empty_like(q), _dropper(seed, dropout, q.device)
    for rows, keys, weights in _chunks(q, k, first, stop):
        out[:, rows] = (weights * factors(weights) if dropout else weights) @ v[:, keys]
    return out


@torch.library.custom_op(f"{NAMESPACE}::attend_chunks_backward", mutates_args=())
def _attend_chunks_backward(grad: Tensor, saved: list[Tensor], dropout: float) -> list[Tensor]:
    grad, q, k, v, first, stop, seed = (x.contiguous() for x in (grad, *saved))
    wide, factors = torch.promote_types(q.dtype, torch.float32), _dropper(seed, dropout, q.device)
    dq = torch.empty_like(q)
    dk, dv = torch.zeros_like(k, dtype=wide), torch.zeros_like(v, dtype=wide)
    for rows, keys, weights in _chunks(q, k, first, stop):
        d_weights, used = grad[:, rows] @ v[:, keys].mT, weights
        if dropout:
            kept = factors(weights)
            d_weights, used = d_weights * kept, weights * kept
        d_scores = torch._softmax_backward_data(d_weights, weights, -1, q.dtype)
        dq[:, rows] = d_scores @ k[:, keys]
        dk[:, keys] += d_scores.mT @ q[:, rows]
        dv[:, keys] += used.mT @ grad[:, rows]
    scale = q.shape[-1] ** -0.5
    return [dq.mul_(scale), dk.mul_(scale).to(q.dtype), dv.to(q.dtype)]


def _keep_chunk_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.dropout = inputs[-1]


def _chunk_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_chunks_backward(grad, list(ctx.saved_tensors), ctx.dropout), *[None] * 4


_attend_chunks.register_fake(lambda q, *_: q.new_empty(q.shape))
_attend_chunks_backward.register_fake(lambda _, xs, rate: [x.new_empty(x.shape) for x in xs[:3]])
_attend_chunks.register_autograd(_chunk_gradients, setup_context=_keep_chunk_inputs)
