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
import time
import traceback
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
import torch

import train_mlm
import train_mup
import train_ul2
from lmsprint.bench import peers, speed
from lmsprint.bench.measure import REPEATS, Results, peak_bytes, seconds, side_by_side
from lmsprint.bench.ours import Pretraining, as_words, pretraining
from lmsprint.bench.roofline import Roofline, roofline
from lmsprint.devices import World, has_fast_bf16, peak_flops, process_seconds
from lmsprint.errors import InputError, say
from lmsprint.files import read_json
from lmsprint.shards import SHARD_PATTERN, ShardWriter, TokenStream, open_shard
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.kernel_checks import CASES, TOLERANCE, flash_versions, use_flash
from lmsprint.training.reports import logged
from model import ModelConfig

CHECKS = "kernels", "experts", "attention", "step", "real_run"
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


class Stages:
    ours: Pretraining  # from the stage `step` on

    def __init__(self, flags: Gpu, world: World, folder: Path):
        self.flags, self.world, self.on_gpu = flags, world, world.device.type == "cuda"
        recipe, self.config = train_mlm.configure(["--preset", flags.preset])
        self.corpus = synthetic_corpus(folder, 50_257 if flags.preset == "gpu" else 250)
        bf16 = self.on_gpu and has_fast_bf16(world.device)
        self.dtype, self.folder = torch.bfloat16 if bf16 else torch.float32, folder
        self.flash_versions = flash_versions(world) if bf16 else []
        # The step is held halfway through its schedules, where one capacity for targets serves.
        objective = train_mlm.Objective(recipe, self.config, self.corpus)
        mask, swap = train_mlm.rates(recipe, 0.5)
        self.midway: dict[str, Any] = {
            **dict.fromkeys(["mask_prob", "mask_prob_end"], mask),
            **dict.fromkeys(["keep_replace_prob", "keep_replace_prob_end"], swap),
            "sampled_logits": objective.softmax.size(len(objective.plan) // 2) or 0,
            "sampled_logits_end": 0,
            "window_start": None,
            "global_window": train_mlm.global_window(recipe, self.config, 0.5),
        }
        self.measured: dict[str, Any] = {}
        self.counting = None
        if self.on_gpu and world.rank == 0:
            count = Roofline(ranks=world.size, assemble=False), as_words(self.midway)
            self.counting = ThreadPoolExecutor(1).submit(roofline, *count)

    def check(self, path: str, config: ModelConfig, dtype: torch.dtype, label: str = "") -> Results:
        for case in CASES[path](config, torch.empty(0, dtype=dtype, device=self.world.device)):
            error = case.error()
            row = {"check": case.name + label, "error against float64": error}
            yield row | {"passed": error <= TOLERANCE[dtype]}

    def kernels(self) -> Results:
        config = replace(self.config, vocab_size=self.corpus.tokenizer.padded_size)
        for path in ("heads", "mlp", "loss", "sampled", "muon"):
            yield from self.check(path, config, self.dtype)
        yield from self.check("loss", replace(config, logit_softcap=30.0), self.dtype, ", softcap")

    def experts(self) -> Results:
        if self.dtype == torch.bfloat16 or not self.on_gpu:  # torch's kernel takes only bf16
            yield from self.check("experts", self.config, torch.bfloat16)

    def attention(self) -> Results:
        for config in (self.config, replace(self.config, causal=True, layer_pattern="G")):
            for path in ["blocked", "flex"] if self.on_gpu else ["blocked"]:
                yield from self.check(path, config, self.dtype)
            for version in self.flash_versions:
                use_flash(version)
                yield from self.check("flash", config, self.dtype, f", version {version}")
            use_flash(2)

    def warm_up_of(self, ours: Pretraining, name: str) -> dict[str, Any]:
        """A run goes on after a fault, on a slower path. Here that is a failure."""
        faults = [f"{timing.name}: {timing.fault}" for timing in ours.timings if timing.fault]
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
            runs = [logged(home / name, "train_loss") for name in ("straight", "resumed")]
            straight, resumed = np.array(runs)[:, :, 1]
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
        self.ours = ours = pretraining(train_mlm, settings, self.corpus, self.world)
        for timing in ours.timings:
            yield {
                "warm-up's choice": timing.name,
                "ms with it": 1e3 * timing.seconds,
                "ms without": 1e3 * timing.reference_seconds,
                "wins": timing.won,
            }
        yield self.warm_up_of(ours, "the masked LM")
        memory = peak_bytes(ours, self.world)
        step_seconds = seconds(ours.step, self.world, REPEATS[self.world.device.type])
        tokens, flops = ours.flags.batch_size, ours.flops_per_token(range(ours.steps_taken))
        peak = peak_flops(self.world.device)
        self.measured = {
            "ranks": self.world.size,
            "ms a step": 1e3 * step_seconds,
            "tokens/s": tokens / step_seconds,
            "GFLOP a token": flops / 1e9,
            "MFU": peak and tokens * flops / (step_seconds * peak * self.world.size),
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
        figures = self.counting.result()[-1]
        for figure, estimate in {
            "ms a step": figures["roofline_ms"],
            "tokens/s": 1e3 * self.ours.flags.batch_size / figures["roofline_ms"],
            "MFU": figures["roofline_mfu"],
            "peak MiB": figures["peak_gb"] * 1e9 / 2**20,
        }.items():
            own = self.measured[figure]
            yield {"figure": figure, "measured": own, "an H100's roofline, estimated": estimate}

    def profile(self) -> Results:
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

    def peer(self) -> Results:
        """Uncompiled first, so that there is a figure if its compilation runs out of time."""
        for may_compile in sorted({False, self.on_gpu}):
            peer = None
            with suppress(torch.OutOfMemoryError):  # then its micro-batches are halved
                peer = peers.of_our_size(self.ours, may_compile, repeats=2)
            peer = peer or peers.of_our_size(self.ours, may_compile, repeats=2, split=2)
            yield from (*side_by_side("mlm", self.ours, peer, 3, 1), {})  # which ends the table

    def other_recipe(self, name: str, script: Any, **settings: Any) -> Results:
        """Two layers a stack, for a short compilation."""
        settings |= {"preset": self.flags.preset, "num_layers": 2, "num_steps": 1000}
        ours = pretraining(script, settings, self.corpus, self.world)
        yield self.warm_up_of(ours, name)
        yield from side_by_side(f"{name}, 2 layers", ours, peers.of_our_size(ours, False), 3, 1)

    def gpt(self) -> Results:
        return self.other_recipe("the GPT", train_mup)

    def ul2(self) -> Results:
        experts = dict(kv_heads=2, num_experts=4, aux_loss=True)
        return self.other_recipe("UL2 with experts", train_ul2, **experts)

    def made_up(self, records: Iterable[dict[str, str]], layers: int) -> speed.Speed:
        """The flags to tune a model of the preset's width on these records, on one device."""
        (path := self.folder / "made.jsonl").write_text("\n".join(map(json.dumps, records)))
        flags = speed.Speed(labelled_data=(str(path),), instruction_data=(str(path),))
        return replace(flags, num_layers=layers, model_dim=self.config.model_dim)

    def classifier(self) -> Results:
        """Lengths are about MNLI's."""
        lengths = np.random.default_rng(0).lognormal(3.5, 0.45, 4000).astype(int).tolist()
        records = ({"text": "w1 " * length, "label": "abc"[length % 3]} for length in lengths)
        return speed.classify(self.made_up(records, 3), self.corpus, self.world)

    def instruction(self) -> Results:
        """Lengths are about Dolly's."""
        mean, count = (4, 2000) if self.on_gpu else (2, 100)
        lengths = np.random.default_rng(0).lognormal(mean, 1, (count, 2)).astype(int)
        records = ({"input": "w1 " * a, "output": "w2 " * (b + 1)} for a, b in lengths)
        return speed.instruction(self.made_up(records, 4), self.corpus, self.world)


def gpu(flags: Gpu, world: World) -> Results:
    rehearsal = flags.preset == "smoke" and os.environ.get("TRITON_INTERPRET") == "1"
    if world.device.type != "cuda" and not rehearsal:
        raise InputError(
            "found no GPU. To rehearse: TRITON_INTERPRET=1 python bench.py gpu --preset smoke"
        )
    # A compilation or a hung kernel cannot be interrupted, and may hold Python's lock. This timer
    # needs no lock: it shows where the process is, and ends it with status 1.
    allowed = max(1, 60 * flags.minutes - process_seconds() - 1)
    faulthandler.dump_traceback_later(allowed, exit=True, file=STDERR)
    end = time.monotonic() + allowed
    say(f'a stage that hangs or needs over --minutes {flags.minutes:g} ends this with "Timeout"')
    torch.manual_seed(0)
    with ExitStack() as stack:
        stack.callback(faulthandler.cancel_dump_traceback_later)
        stages = Stages(flags, world, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for name in (*CHECKS, *COMPARISONS):
            if name in COMPARISONS and not world.all(end - time.monotonic() > COMPARISONS[name]):
                yield {"skipped for lack of --minutes": name}
                continue
            say(f"stage: {name}")
            try:
                yield from getattr(stages, name)()
            except Exception as error:
                say(traceback.format_exc())
                yield {"check": name, "passed": False, "error": repr(error)[:300]}
            yield {}
