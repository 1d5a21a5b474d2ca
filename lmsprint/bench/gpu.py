"""Check and time everything that only a GPU can run, with no network, within --minutes.

    python bench.py gpu --json gpu.json
    torchrun --nproc_per_node=8 -- bench.py gpu --json gpu.json     # also checks NCCL

The checks come first. One that fails is reported, and the rest go on. Comparisons with other
libraries follow, each only if there is time for it. The status is 1 if anything is wrong, or is
still running when the time is up. `--preset smoke` rehearses it on a CPU.
"""

import faulthandler
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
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
from lmsprint.bench import finetuning, peers
from lmsprint.bench.measure import REPEATS, interleaved, peak_bytes, seconds
from lmsprint.bench.ours import Ours, OursGpt, OursUl2, Recipe, as_words
from lmsprint.bench.roofline import Roofline, roofline
from lmsprint.bench.speed import side_by_side
from lmsprint.devices import World, has_fast_bf16, peak_flops, process_seconds
from lmsprint.errors import InputError, say
from lmsprint.files import read_json
from lmsprint.shards import SHARD_PATTERN, ShardWriter, TokenStream, open_shard
from lmsprint.tasks.examples import Example
from lmsprint.tasks.heads import TaskHead
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.trials import TOLERANCE, flash_versions, relative_error, use_flash
from optim import orthogonalise

Results = Iterator[dict[str, Any]]
CHECKS = "fused_kernels", "loss_kernel", "muon_kernel", "experts", "attention", "step", "real_run"
# Each of these starts only if it has this many seconds, which are estimates for a cold compiler.
COMPARISONS = {
    "profile": 15, "roofline": 15, "peer": 180,
    "gpt": 120, "classifier": 120, "ul2": 180, "instruction": 120,
}  # fmt: skip
STDERR = 2  # its file descriptor


@dataclass(frozen=True)
class Gpu:
    preset: Literal["gpu", "smoke"] = "gpu"  # the model whose step is measured
    minutes: float = 9.0  # end here at the latest, with the results so far


def synthetic_corpus(folder: Path, vocab: int) -> Corpus:
    """Zipf's frequencies, in documents whose lengths are log-normal around 600 tokens."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(vocab)}, "w0")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer, rng = Tokenizer(inner, "synthetic"), np.random.default_rng(0)
    tokens = (vocab ** rng.random(80 * vocab)).astype(np.int64) % vocab
    starts = rng.lognormal(6.4, 1, len(tokens) // 100).cumsum().astype(np.int64)
    tokens[starts[starts < len(tokens)]] = tokenizer.bos_id
    writer = ShardWriter(folder, tokenizer)
    writer.write(tokens)
    writer.close()
    tokenizer.save(folder)
    stream = TokenStream([open_shard(path) for path in folder.glob(SHARD_PATTERN)], tokenizer.size)
    return Corpus(tokenizer, stream, stream, "synthetic tokens", {})


def with_grads(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 2.5
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def training_losses(run: Path) -> np.ndarray:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return np.array([line["train_loss"] for line in lines if "train_loss" in line])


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
        self.flash_versions = flash_versions(world) if bf16 else []
        # The step is held halfway through its schedules, where one capacity for targets serves.
        objective = train_mlm.Objective(recipe, self.config, self.corpus)
        mask, replace = train_mlm.rates(recipe, 0.5)
        self.midway: dict[str, Any] = {
            **dict.fromkeys(["mask_prob", "mask_prob_end"], mask),
            **dict.fromkeys(["keep_replace_prob", "keep_replace_prob_end"], replace),
            "sampled_logits": objective.softmax.size(len(objective.plan) // 2) or 0,
            "sampled_logits_end": 0,
            "full_softmax_fraction": 0,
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
        passed = error <= max(TOLERANCE[x.dtype] for x in ours)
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

        def sampled(hidden: Tensor, head: Tensor, bias: Tensor) -> Tensor:
            """With every token in its sample, it is the whole softmax."""
            ids = torch.arange(vocab, device=self.world.device)
            operands = hidden, head, bias, labels, weights, 15.0
            return ops.sampled_cross_entropy(*operands, ids, torch.zeros_like(bias))

        fused, twin = partial(loss, kernels=True), self.compile(partial(loss, kernels=False))
        yield self.check("loss kernel", fused, exact, *inputs)
        yield self.check("sampled softmax", self.compile(sampled), exact, *inputs)
        yield self.timed("loss", *(partial(with_grads, each, *inputs) for each in (fused, twin)))

    def muon_kernel(self) -> Results:
        config = self.config
        x = self.randn(config.num_layers, config.model_dim, config.intermediate_dim).to(self.dtype)
        fused = partial(orthogonalise, x, ops.xxt_triton)
        twin = partial(self.compile(orthogonalise), x)
        yield self.checked("Muon's kernel", [fused()], [orthogonalise(x.double())])
        yield self.timed("orthogonalisation", fused, twin)

    def experts(self) -> Results:
        """torch's grouped product, which takes only bf16. One expert has no token."""
        if self.on_gpu and self.dtype != torch.bfloat16:
            return
        width, sizes = self.config.model_dim, [3, 0, 200, 97]
        x, matrices = self.randn(sum(sizes), width), self.randn(len(sizes), 2 * width, width)
        ends = torch.tensor(sizes, device=self.world.device).cumsum(0).int()

        def exact(x: Tensor, matrices: Tensor) -> Tensor:
            return torch.cat([a @ b.T for a, b in zip(x.split(sizes), matrices, strict=True)])

        grouped = partial(ops.grouped_matmul, ends=ends, kernels=True)
        yield self.check("the experts' product", grouped, exact, x.bfloat16(), matrices.bfloat16())

    def attention(self) -> Results:
        """Each path, on documents of 5, 95, 9 and more tokens. The last block is ragged."""
        attend, device = self.compile(ops.attend), self.world.device
        heads = self.config.num_attention_heads, self.config.head_dim

        def exact(*qkv: Tensor, allowed: Tensor) -> Tensor:
            q, k, v = (x.transpose(0, 1) for x in qkv)
            return F.scaled_dot_product_attention(q, k, v, allowed).transpose(0, 1)

        for length, window, causal in [(1025, 4, False), (1025, 400, True), (255, 400, False)]:
            index = torch.arange(length, device=device, dtype=torch.int32)
            offsets = index.new_tensor([0, 5, 100, 109, length])
            document, distance = torch.bucketize(index, offsets, right=True), index[:, None] - index
            allowed = (document[:, None] == document) & (distance.abs() < window)
            allowed = allowed & (distance >= 0) if causal else allowed
            bounds, qkv = (offsets[document - 1], offsets[document]), self.randn(3, length, *heads)
            mask = *bounds, window, window, causal
            paths = {"blocked SDPA": (ops.attend, ops.blocked_layout(*mask), 2)}
            if self.on_gpu:
                paths["flex attention"] = attend, ops.flex_layout(*mask, self.compile), 2
            for version in self.flash_versions:
                borders = ops.Borders(offsets, length, length - 109)
                flash = ops.flash_layout(bounds[0], borders, window, causal)
                paths[f"flash attention {version}"] = attend, flash, version
            for path, (function, own, version) in paths.items():
                use_flash(version)
                name = f"{path}, length {length}, window {window}{', causal' * causal}"
                sides = partial(function, layout=own), partial(exact, allowed=allowed)
                yield self.check(name, *sides, *qkv.to(self.dtype))
                # A constant in queries and keys, as Qwen2's biases leave, gives scores near 900.
                large = qkv.clone()
                large[:2, ..., 0] = (900 * heads[1] ** 0.5) ** 0.5
                ours = with_grads(sides[0], *large.to(self.dtype))[:1]
                wanted = sides[1](*large.to(self.dtype).double())
                yield self.checked(f"{name}, large scores", ours, [wanted])
            use_flash(2)

    def warm_up_of(self, ours: Recipe, name: str) -> dict[str, Any]:
        """A run goes on after a fault, on a slower path. Here that is a failure."""
        faults = [f"{race.name}: {race.fault}" for race in ours.races if race.fault]
        if self.on_gpu and ours.model.backend.attention != "flex":
            faults.append(f"it took the path {ours.path}")
        return {
            "check": f"{name}'s warm-up",
            "passed": not faults,
            "error": "; ".join(faults) or None,
        }

    def real_run(self) -> Results:
        """train_mlm.py through its schedules: once straight, and once with a stop halfway."""
        steps, world = 24, self.world
        Path("runs").mkdir(exist_ok=True)  # ranks on other nodes see it, unlike a temporary folder
        made = tempfile.mkdtemp(prefix="bench-", dir="runs") if world.rank == 0 else ""
        home = Path(world.gather(made)[0])

        def train(name: str, **settings: Any) -> None:
            settings |= {"preset": self.flags.preset, "num_steps": steps, "valid_loss_every": 0}
            settings |= {"train_data": self.folder, "valid_data": self.folder}
            words = as_words(settings | {"output_dir": home / name})
            with redirect_stdout(sys.stderr):
                train_mlm.pretrain(*train_mlm.configure(words), world)

        try:
            train("straight", export=False)
            train("resumed", exit_steps=steps // 2)
            train("resumed")  # a run checks its own export
            world.synchronize()
            straight, resumed = (training_losses(home / name) for name in ("straight", "resumed"))
            result = read_json(home / "resumed" / "result.json")
            exported = (home / "resumed" / "model" / "config.json").exists()
            world.synchronize()
        finally:
            if world.rank == 0:
                shutil.rmtree(home)
        # A GPU's sums have no fixed order, so the runs drift apart, but far less than they learn.
        apart, learned = np.abs(straight - resumed).max(), np.ptp(straight)
        passed = exported and result.get("resumed_from") == steps // 2 and apart < 0.1 * learned
        yield {
            "check": "a run trains, saves, resumes and exports",
            "largest gap in loss to a straight run": float(apart),
            "passed": bool(passed),
        }

    def step(self) -> Results:
        settings = {"preset": self.flags.preset, "num_steps": 1000} | self.midway
        self.ours = ours = Ours(settings, self.corpus, self.world)
        for race in ours.races:
            yield {
                "warm-up's choice": race.name,
                "ms with it": 1e3 * race.seconds,
                "ms without": 1e3 * race.twin_seconds,
                "wins": race.won,
            }
        yield self.warm_up_of(ours, "the masked LM")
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
        """Two layers a side, for a short compilation. It has experts and grouped heads."""
        settings = {
            "preset": self.flags.preset,
            "num_layers": 2,
            "kv_heads": 2,
            "num_experts": 4,
            "aux_loss": True,
            "num_steps": 1000,
        }
        ours = OursUl2(settings, self.corpus, self.world)
        yield self.warm_up_of(ours, "UL2")
        peer = peers.t5_of_same_size(ours)
        yield from side_by_side(ours, peer, self.world, 3, 1, "ul2, top-1 of 4 experts")

    def gpt(self) -> Results:
        ours = OursGpt({"preset": self.flags.preset, "num_layers": 2}, self.corpus, self.world)
        yield self.warm_up_of(ours, "the GPT")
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
    """A compilation or a hung kernel cannot be interrupted, so at the time limit the process ends
    where it is, with status 1."""

    def __init__(self, seconds: float):
        self.stage, self.end = "the start", time.monotonic() + seconds
        self.timer = threading.Timer(seconds, self._end)
        self.timer.daemon = True
        self.timer.start()
        # That thread cannot run while a hung call holds Python's lock. This one needs no lock.
        faulthandler.dump_traceback_later(max(0, seconds) + 4, exit=True, file=STDERR)

    def _end(self) -> None:
        faulthandler.dump_traceback(STDERR)
        say(
            f"error: time ran out in the stage {self.stage}, at the place shown above. It hangs, "
            "or needs more --minutes. The results so far are written"
        )
        sys.stdout.flush()
        os._exit(1)

    def cancel(self) -> None:
        self.timer.cancel()
        faulthandler.cancel_dump_traceback_later()


def gpu(flags: Gpu, world: World) -> Results:
    rehearsal = flags.preset == "smoke" and os.environ.get("TRITON_INTERPRET") == "1"
    if world.device.type != "cuda" and not rehearsal:
        raise InputError(
            "found no GPU. To rehearse: TRITON_INTERPRET=1 python bench.py gpu --preset smoke"
        )
    deadline = Deadline(60 * flags.minutes - process_seconds() - 5)
    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.callback(deadline.cancel)
        stages = Stages(flags, world, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for name in (*CHECKS, *COMPARISONS):
            deadline.stage, left = name, deadline.end - time.monotonic()
            if name in COMPARISONS and not world.all(left > COMPARISONS[name]):
                yield {"skipped for lack of --minutes": name}
                continue
            try:
                yield from getattr(stages, name)()
            except Exception as error:
                say(traceback.format_exc())
                yield {"check": name, "passed": False, "error": repr(error)[:300]}
            yield {}
