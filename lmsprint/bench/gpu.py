"""Check and time everything that only a GPU can run, with no network, within --minutes.

    python bench.py gpu --json gpu.json
    torchrun --nproc_per_node=8 -- bench.py gpu --json gpu.json     # also checks NCCL

Stages run in order of worth. One that fails is reported, and the rest go on; those for which
time runs out are listed, and are no failure. `--preset smoke` rehearses it on a CPU.
"""

import json
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor

import ops
import train_mlm
from data import SHARD_PATTERN, ShardWriter, TokenStream, open_shard
from lmsprint.bench import finetuning, peers
from lmsprint.bench.measure import REPEATS, interleaved, peak_bytes, seconds
from lmsprint.bench.ours import Ours, OursGpt, OursUl2, as_words
from lmsprint.bench.roofline import Roofline, roofline
from lmsprint.bench.speed import side_by_side
from lmsprint.devices import World, has_fast_bf16, peak_flops, process_seconds
from lmsprint.errors import InputError, say
from lmsprint.tasks.examples import Example
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.trials import TOLERANCE, relative_error
from model import TaskHead
from optim import orthogonalise

Results = Iterator[dict[str, Any]]
STAGES = (
    "fused_kernels", "step", "profile", "roofline", "attention", "peer", "loss_kernel",
    "muon_kernel", "gpt", "classifier", "ul2", "instruction",
)  # fmt: skip


@dataclass(frozen=True)
class Gpu:
    preset: Literal["gpu", "smoke"] = "gpu"  # the model whose step is measured
    minutes: float = 9.0  # stop here, with the results so far


def synthetic_corpus(folder: Path, vocab: int) -> Corpus:
    """Zipf's frequencies, in documents whose lengths are log-normal around 600 tokens."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab)}, "w0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer, rng = Tokenizer(inner, "synthetic"), np.random.default_rng(0)
    tokens = (vocab ** rng.random(80 * vocab)).astype(np.int64) % vocab
    starts = rng.lognormal(6.4, 1, len(tokens) // 100).cumsum().astype(np.int64)
    tokens[starts[starts < len(tokens)]] = tokenizer.opener
    writer = ShardWriter(folder, tokenizer)
    writer.write(tokens)
    writer.close()
    stream = TokenStream([open_shard(path) for path in folder.glob(SHARD_PATTERN)], tokenizer.size)
    return Corpus(tokenizer, stream, stream, "synthetic tokens", {})


def with_grads(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 2.5
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


class Stages:
    def __init__(self, flags: Gpu, world: World, folder: Path):
        self.flags, self.world, self.on_gpu = flags, world, world.device.type == "cuda"
        recipe, self.config = train_mlm.configure(["--preset", flags.preset])
        self.corpus = synthetic_corpus(folder, 50_257 if flags.preset == "gpu" else 250)
        bf16 = self.on_gpu and has_fast_bf16(world.device)
        self.dtype, self.precision = (torch.bfloat16, "bf16") if bf16 else (torch.float32, "fp32")
        self.repeats = REPEATS[world.device.type]
        self.compile = partial(
            torch.compile, dynamic=False, backend="inductor" if self.on_gpu else "eager"
        )
        self.ours: Ours | None = None
        self.folder = folder
        # The step is held halfway through its schedules, where one capacity for targets serves.
        mask, replace = train_mlm.rates(recipe, 0.5)
        self.midway: dict[str, Any] = {
            **dict.fromkeys(["mask_prob", "mask_prob_end"], mask),
            **dict.fromkeys(["keep_replace_prob", "keep_replace_prob_end"], replace),
            "window_start": None,
            "global_window": train_mlm.global_window(recipe, self.config, 0.5),
        }
        self.measured: dict[str, Any] = {}
        self.counting = None
        if self.on_gpu and world.rank == 0:
            count = Roofline(ranks=world.size, assemble=False), as_words(self.midway)
            self.counting = ThreadPoolExecutor(1).submit(roofline, *count)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.world.device)

    def checked(self, name: str, ours: list[Tensor], exact: list[Tensor]) -> dict[str, Any]:
        error = relative_error(ours, exact)
        passed = error <= TOLERANCE[self.dtype]
        return {"check": name, "error against float64": error, "passed": passed}

    def check(self, name: str, kernel: Any, plain: Any, *inputs: Tensor) -> dict[str, Any]:
        """A kernel's output and gradients, against those of plain torch in float64."""
        exact = with_grads(plain, *(x.double() for x in inputs))
        return self.checked(name, with_grads(kernel, *inputs), exact)

    def timed(
        self, name: str, ours: Callable[[], object], twin: Callable[[], object]
    ) -> dict[str, Any]:
        times = interleaved({0: ours, 1: twin}, self.world, 3, self.repeats)  # the first compiles
        own, other = min(times[0]), min(times[1])
        return {
            "kernel": name,
            "ms": 1e3 * own,
            "compiled twin, ms": 1e3 * other,
            "times as fast": other / own,
        }

    def loss_kernel(self) -> Results:
        rows = 8192 if self.on_gpu else 16
        vocab = self.corpus.tokenizer.padded_size
        width = self.config.model_dim
        inputs = (
            self.randn(rows, width).to(self.dtype),
            self.randn(vocab, width) * 3 / width**0.5,
            self.randn(vocab),
        )
        labels = torch.randint(vocab, (rows,), device=self.world.device)
        weights = self.randn(rows).relu()

        def exact(*operands: Tensor) -> Tensor:
            logits = 15 * torch.tanh(F.linear(*operands) / 15)
            return F.cross_entropy(logits, labels, reduction="none") @ weights.double()

        def loss(hidden: Tensor, head: Tensor, bias: Tensor, kernels: bool) -> Tensor:
            return ops.linear_cross_entropy(hidden, head, bias, labels, weights, 15.0, kernels)

        fused, twin = partial(loss, kernels=True), self.compile(partial(loss, kernels=False))
        yield self.check("loss kernel", fused, exact, *inputs)
        yield self.timed("loss", *(partial(with_grads, each, *inputs) for each in (fused, twin)))

    def muon_kernel(self) -> Results:
        config = self.config
        x = self.randn(config.num_layers, config.model_dim, config.intermediate_dim).to(self.dtype)
        fused = partial(orthogonalise, x, ops.gram_triton)
        twin = partial(self.compile(orthogonalise), x)
        yield self.checked("Muon's kernel", [fused()], [orthogonalise(x.double())])
        yield self.timed("orthogonalisation", fused, twin)

    def attention(self) -> Results:
        attend, kind = self.compile(ops.attend), "flex attention" if self.on_gpu else "blocked SDPA"
        heads = self.config.num_attention_heads, self.config.head_dim

        def exact(*qkv: Tensor, allowed: Tensor) -> Tensor:
            q, k, v = (x.transpose(0, 1) for x in qkv)
            return F.scaled_dot_product_attention(q, k, v, allowed).transpose(0, 1)

        for length in (1025, 255):  # ragged last blocks; under 128, flex takes another kernel
            index = torch.arange(length, device=self.world.device, dtype=torch.int32)
            bounds = index.new_tensor([0, 5, 100, 109, length])
            document = torch.bucketize(index, bounds, right=True)
            first, stop, distance = bounds[document - 1], bounds[document], index[:, None] - index
            qkv = self.randn(3, length, *heads).to(self.dtype)
            for window in (4, 400):
                layout = ops.make_layout(first, stop, window, flex=self.on_gpu)
                allowed = (document[:, None] == document) & (distance.abs() < window)
                sides = partial(attend, layout=layout), partial(exact, allowed=allowed)
                yield self.check(f"{kind}, length {length}, window {window}", *sides, *qkv)

    def step(self) -> Results:
        settings = {"preset": self.flags.preset, "num_steps": 1000} | self.midway
        self.ours = ours = Ours(settings, self.corpus, self.world)
        for race in ours.races:
            yield {
                "warm-up's choice": race.name,
                "ms with it": 1e3 * race.seconds,
                "ms without": 1e3 * race.twin_seconds,
                "taken": race.won,
                "fault": race.fault,
            }
        memory = peak_bytes(ours, self.world)
        speed = ours.flags.batch_size / seconds(ours.step, self.world, self.repeats)
        peak = peak_flops(self.world.device)
        self.measured = {
            "ranks": self.world.size,
            "tokens/s": speed,
            "GFLOP a token": ours.flops_per_token() / 1e9,
            "MFU": peak and speed * ours.flops_per_token() / (peak * self.world.size),
            "peak MiB": memory / 2**20,
            "path": ours.path,
        }
        yield self.measured
        sums = [bucket.weights.double().sum().item() for bucket in ours.optimizer.buckets]
        same = all(other == sums for other in self.world.gather(sums))  # false for a NaN
        yield {
            "check": "weights are finite, and equal on all ranks",
            "passed": same and bool(np.isfinite(sums).all()),
        }

    def roofline(self) -> Results:
        """It has been counted on the first rank's CPU, beside the stages before it."""
        if self.counting is None:
            return
        if error := self.counting.exception():  # no fault of the card's
            say(f"warning: no roofline ({error})")
            return
        figures, measured = self.counting.result()[-1], self.measured
        assert self.ours is not None, "the step did not run"
        tokens, speed = self.ours.flags.batch_size, measured["tokens/s"]
        for figure, own, estimate in [
            ("ms a step", 1e3 * tokens / speed, figures["roofline_ms"]),
            ("tokens/s", speed, 1e3 * tokens / figures["roofline_ms"]),
            ("MFU", measured["MFU"], figures["roofline_mfu"]),
            ("peak MiB", measured["peak MiB"], figures["peak_gb"] * 1e9 / 2**20),
        ]:
            yield {"figure": figure, "measured": own, "an H100's roofline, estimated": estimate}

    def fused_kernels(self) -> Results:
        width, size = self.config.model_dim, 128 if self.on_gpu else 32
        rows, heads = 4097 if self.on_gpu else 5, max(1, width // size)
        x, angles = self.randn(rows, width).to(self.dtype), self.randn(rows, 1, size // 2)
        qkv, up, down = (
            (self.randn(*shape) / shape[1] ** 0.5).to(self.dtype)
            for shape in [(3 * heads * size, width), (4 * width, width), (width, 4 * width)]
        )

        def fused_heads(x: Tensor, qkv: Tensor) -> Tensor:
            return torch.cat(ops.FusedHeads.apply(x, qkv, angles.cos(), angles.sin(), heads, 0), 1)

        def plain_heads(x: Tensor, qkv: Tensor) -> Tensor:
            qk, v = (x @ qkv.T).view(rows, -1, size).split([2 * heads, heads], 1)
            return torch.cat([ops.apply_rope(ops.rms_norm(qk), angles.cos(), angles.sin()), v], 1)

        def plain_mlp(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
            return ops.relu2(x @ up.T) @ down.T

        yield self.check("the heads kernel", fused_heads, plain_heads, x, qkv)
        yield self.check("the mlp kernel", ops.FusedMlp.apply, plain_mlp, x, up, down)

    def profile(self) -> Results:
        assert self.ours is not None, "the step did not run"
        with torch.profiler.profile() as profile:
            seconds(self.ours.step, self.world)
        kind = "CUDA" if self.on_gpu else "CPU"
        times = {
            event.key: event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
            for event in profile.key_averages()
            if event.device_type.name == kind and not event.is_user_annotation
        }
        for name in sorted(times, key=times.__getitem__, reverse=True)[:12]:
            yield {
                "profile": name[:70],
                "ms": times[name] / 1e3,
                "share": times[name] / sum(times.values()),
            }

    def classifier(self) -> Results:
        """ModernBERT-base's width, with few layers to compile. Lengths are about MNLI's."""
        tokenizer, rng = self.corpus.tokenizer, np.random.default_rng(0)
        examples = [
            Example(tokenizer.frame(rng.choice(tokenizer.ordinary_ids, length)), length % 3)
            for length in rng.lognormal(3.5, 0.45, 4000).astype(int).tolist()
        ]
        model = finetuning.random_modernbert(tokenizer, 3, self.config.model_dim)
        head = TaskHead("classify", 512, ("0", "1", "2"))
        task = model, tokenizer, head, examples
        yield from finetuning.classify_speed(*task, self.precision, 3, self.world)

    def ul2(self) -> Results:
        """Two layers a side, for a short compilation. Warm-up checks what experts and grouped
        heads add, and the path says whether those checks passed."""
        settings = {
            "preset": self.flags.preset,
            "num_layers": 2,
            "kv_heads": 2,
            "num_experts": 4,
            "aux_loss": True,
            "num_steps": 1000,
        }
        ours = OursUl2(settings, self.corpus, self.world)
        peer = peers.t5_of_same_size(ours)
        yield from side_by_side(ours, peer, self.world, 3, 1, "ul2, top-1 of 4 experts")

    def gpt(self) -> Results:
        ours = OursGpt({"preset": self.flags.preset, "num_layers": 2}, self.corpus, self.world)
        peer = peers.fastest_gpt2(ours, False)
        yield from side_by_side(ours, peer, self.world, 3, 1, "gpt, 2 layers")

    def instruction(self) -> Results:
        """A small Llama on one device. Lengths are about Dolly's."""
        rng, path = np.random.default_rng(0), self.folder / "chats.jsonl"
        lengths = rng.lognormal(4 if self.on_gpu else 2, 1, (2000 if self.on_gpu else 100, 2))
        records = [{"input": "w1 " * a, "output": "w2 " * (b + 1)} for a, b in lengths.astype(int)]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        folder, width = self.folder / "llama", self.config.model_dim
        base = finetuning.random_llama(folder, self.corpus.tokenizer, 4, width)
        yield from finetuning.instruction_speed(base, [str(path)], self.precision, 3, self.world)

    def peer(self) -> Results:
        """Uncompiled first, so that there is a figure if its compilation runs out of time."""
        assert self.ours is not None, "the step did not run"
        settings = peers.peer_of_same_shape(self.ours)
        for compiled in (False, True) if self.on_gpu else (False,):
            peer = None
            try:
                peer = self.enter_peer(settings, compiled)
            except torch.OutOfMemoryError:
                say("the peer ran out of memory; halving its micro-batch")
                settings["grad_accum_per_device"] *= 2
            peer = peer or self.enter_peer(settings, compiled)
            settings = vars(peer.settings).copy()
            yield from side_by_side(self.ours, peer, self.world, 3, 1)
            yield {}  # ends the table

    def enter_peer(self, settings: dict[str, Any], compiled: bool) -> peers.Peer:
        if compiled:
            return peers.Peer(settings | {"compile": True}, self.corpus, self.world)
        precisions = [settings["precision"]]
        return peers.fastest_peer(settings, precisions, False, self.corpus, self.world, 2)


class Deadline:
    """A compilation cannot be interrupted, so at the time limit the process ends where it is."""

    def __init__(self, seconds: float, stages: Sequence[str]):
        self.left, self.failed = list(stages), False
        self.timer = threading.Timer(seconds, self._end)
        self.timer.daemon = True
        self.timer.start()

    def _end(self) -> None:
        say(f"out of time; the results so far are written. Skipped: {', '.join(self.left)}")
        sys.stdout.flush()
        os._exit(int(self.failed))


def gpu(flags: Gpu, world: World) -> Results:
    rehearsal = flags.preset == "smoke" and os.environ.get("TRITON_INTERPRET") == "1"
    if world.device.type != "cuda" and not rehearsal:
        raise InputError(
            "found no GPU. To rehearse: TRITON_INTERPRET=1 python bench.py gpu --preset smoke"
        )
    deadline = Deadline(60 * flags.minutes - process_seconds() - 5, STAGES)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        stages = Stages(flags, world, Path(folder))
        for name in STAGES:
            try:
                for row in getattr(stages, name)():
                    deadline.failed |= not row.get("passed", True)
                    yield row
            except Exception as error:
                say(traceback.format_exc())
                deadline.failed = True
                yield {"check": name, "passed": False, "error": repr(error)[:300]}
            deadline.left.remove(name)
            yield {}
    deadline.timer.cancel()
