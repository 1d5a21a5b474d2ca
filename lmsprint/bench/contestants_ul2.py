"""What bench.py measures for UL2: our recipe, and transformers' T5 with a padding collator."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import train_ul2
from data import share, to_device
from lmsprint.bench.contestants import (
    Recipe,
    as_words,
    fastest_of,
    require_transformers,
    update_peer,
)
from lmsprint.devices import World
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.validation_ul2 import validation_pairs
from lmsprint.text.corpus import Corpus

SCORED_ROWS = 16


class OursUl2(Recipe):
    script = train_ul2

    def target_logits(self, pairs: Pairs) -> Tensor:
        sizes = int(pairs.rows[-1]) + 1, len(pairs.source), len(pairs.target)
        (batch,) = PairShape(*sizes, self.objective.control.start).batches(pairs)
        model, batch = self.model, to_device(batch, self.world.device)
        return model.logits(model.encode(batch, model.geometry(batch, flex=False)))


@dataclass(frozen=True)
class T5Settings:
    """The names are train_ul2.py's."""

    num_layers: int = 2
    model_dim: int = 128
    num_attention_heads: int = 4
    intermediate_dim: int = 256
    learning_rate: float = 3e-3
    sentinel_tokens: int = 100
    row_length: int = 128
    batch_size: int = 2048
    grad_accum_per_device: int = 1
    num_steps: int = 1000
    precision: str = "fp32"
    compile: bool = False  # for any shape, as that changes with every batch


class T5:
    """On the same examples as ours, each side padded to its longest. It has no dropout."""

    def __init__(self, settings: Mapping[str, Any], corpus: Corpus, world: World):
        transformers = require_transformers()
        self.settings = s = T5Settings(**settings)
        self.device, self.num_steps, self.taken = world.device, s.num_steps, 0
        self.objective = cpu_objective(corpus, s.row_length, s.sentinel_tokens)
        config = transformers.T5Config(
            vocab_size=self.objective.tokenizer.padded_size,
            d_model=s.model_dim,
            d_kv=s.model_dim // s.num_attention_heads,
            d_ff=s.intermediate_dim,
            num_layers=s.num_layers,
            num_heads=s.num_attention_heads,
            feed_forward_proj="gelu",
            dropout_rate=0.0,
            use_cache=False,
            decoder_start_token_id=self.objective.control.start,
        )
        torch.manual_seed(0)
        self.model = transformers.T5ForConditionalGeneration(config).to(self.device)
        if s.compile:
            self.model.compile(dynamic=True)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), s.learning_rate, (0.9, 0.98), fused=True
        )
        how = "compiled" if s.compile else "uncompiled"
        self.path = f"{s.precision}, {how}, {self.model.config._attn_implementation} attention"
        rows = -(-s.batch_size // s.row_length // s.grad_accum_per_device)
        self._run(self.objective.pairs(range(rows)))[0].loss.backward()  # warm-up
        self.optimizer.zero_grad()

    def _run(self, pairs: Pairs) -> tuple[Any, Tensor]:
        sides = (pairs.source, pairs.source_lengths), (pairs.target, pairs.target_lengths)
        ids, labels = (
            pad_sequence(list(torch.from_numpy(tokens).split(lengths.tolist())), True, -100).to(
                self.device
            )
            for tokens, lengths in sides
        )
        with torch.autocast(self.device.type, torch.bfloat16, self.settings.precision == "bf16"):
            return self.model(ids.clamp(min=0), (ids >= 0).long(), labels=labels), labels

    def step(self) -> int:
        s = self.settings
        count = s.batch_size // s.row_length
        pairs = self.objective.pairs(range(self.taken * count, (self.taken + 1) * count))
        rows = -(-count // s.grad_accum_per_device)
        for part in (pairs.take(first, first + rows) for first in range(0, count, rows)):
            with torch.compiler.set_stance("eager_on_recompile"):  # no clock counts compiling
                (self._run(part)[0].loss * len(part.target) / len(pairs.target)).backward()
        update_peer(self.optimizer, s.learning_rate, self.taken, self.num_steps)
        self.taken += 1
        return s.batch_size

    def target_logits(self, pairs: Pairs) -> Tensor:
        with torch.compiler.set_stance("force_eager"):
            outputs, labels = self._run(pairs)
        return outputs.logits[labels >= 0]

    def held_bytes(self) -> int:
        return 3 * sum(p.nbytes for p in self.model.parameters())


def cpu_objective(corpus: Corpus, row_length: int, sentinels: int) -> train_ul2.Objective:
    sizes = {"row_length": row_length, "batch_size": row_length, "sentinel_tokens": sentinels}
    return train_ul2.Objective(train_ul2.configure(as_words({"preset": "cpu"} | sizes))[0], corpus)


def t5_of_same_size(ours: OursUl2, may_compile: bool = False) -> T5:
    known = vars(ours.flags) | vars(ours.model.config)
    names = "num_layers", "model_dim", "num_attention_heads", "intermediate_dim", "sentinel_tokens"
    rows = len(share(ours.plan[0], ours.world))
    settings = {name: known[name] for name in (*names, "row_length", "num_steps")} | {
        "batch_size": rows * ours.flags.row_length,
        "grad_accum_per_device": -(-rows // ours.shape.rows),
        "precision": "bf16" if ours.model.compute_dtype == torch.bfloat16 else "fp32",
    }
    peers = [T5(settings | {"compile": c}, ours.corpus, ours.world) for c in {False, may_compile}]
    return fastest_of(peers, ours.world)


class Ul2Scorer:
    """The one scorer of both sides, on the `cpu` preset's validation. It takes the loss itself."""

    def __init__(self, corpus: Corpus, max_tokens: int):
        flags, _ = train_ul2.configure(["--preset", "cpu"])
        self.mixture = train_ul2.Objective(flags, corpus).mixture
        rows = min(flags.eval_sample, -(-max_tokens // flags.row_length))
        self.pairs = validation_pairs(corpus, self.mixture, flags.row_length, rows)

    @torch.no_grad()
    def __call__(self, contestant: Any) -> float:
        sums = np.zeros(len(self.pairs))
        for i, pairs in enumerate(self.pairs):
            for first in np.unique(pairs.rows // SCORED_ROWS) * SCORED_ROWS:
                part = pairs.take(first, first + SCORED_ROWS)
                logits = contestant.target_logits(part).float().cpu()
                sums[i] += F.cross_entropy(
                    logits, torch.from_numpy(part.target), reduction="sum"
                ).item()
        shares = self.mixture.shares
        return float(shares @ sums / (shares @ [len(pairs.target) for pairs in self.pairs]))
