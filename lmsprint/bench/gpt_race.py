"""For `race --recipe gpt`: the speedrun's GPT at the `cpu` preset's size, its rival and scorer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import train_mup
from data import Rows
from lmsprint.bench.ours import OursGpt
from lmsprint.bench.peers import Gpt2
from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.devices import World
from lmsprint.tasks.next_token import validation_rows
from lmsprint.text.corpus import Corpus

SIZES = "num_layers", "model_dim", "size_per_head", "row_length", "batch_size", "sampled_logits"
SMALL_SPEEDRUN: dict[str, Any] = {"preset": "speedrun"}
SMALL_SPEEDRUN |= {name: train_mup.PRESETS["cpu"][name] for name in SIZES}
SCORED_ROWS = 16


@dataclass(frozen=True)
class Gpt2Settings:
    """Its size is no setting, since the race is at equal size."""

    learning_rate: float = 3e-3
    batch_size: int = 2048
    num_steps: int = 1000
    seed: int = 0
    precision: str = "fp32"
    attention: str = "sdpa"
    compile: bool = False


class Gpt2Peer(Gpt2):
    def __init__(self, settings: Mapping[str, Any], corpus: Corpus, world: World):
        self.settings = s = Gpt2Settings(**settings)
        shared = {name: settings[name] for name in ("batch_size", "seed", "precision")}
        steps = s.num_steps + 1  # its warm-up takes one, off the clock
        twin = OursGpt(
            {"preset": "cpu", "compile": False, "num_steps": steps} | shared, corpus, world
        )
        super().__init__(twin, s.attention, s.compile, s.learning_rate)
        self.num_steps = s.num_steps

    def next_logits(self, rows: Rows) -> Tensor:
        with torch.compiler.set_stance("force_eager"):
            ids = torch.from_numpy(rows.tokens).to(self.device)
            return self.run(ids, ids).logits.flatten(0, 1)


class GptScorer:
    """The one scorer of both sides, on the `cpu` preset's validation. It takes the loss itself."""

    def __init__(self, corpus: Corpus, max_tokens: int):
        tokenizer = DecoderTokenizer.for_new_model(corpus.tokenizer)
        self.rows = validation_rows(
            corpus.valid, tokenizer, max_tokens, SMALL_SPEEDRUN["row_length"]
        )

    @torch.no_grad()
    def __call__(self, contestant: Any) -> float:
        total = 0.0
        for first in range(0, len(self.rows.tokens), SCORED_ROWS):
            part = self.rows.take(first, first + SCORED_ROWS)
            labels, weights = (torch.from_numpy(x).flatten() for x in (part.labels, part.weights))
            logits = contestant.next_logits(part).float().cpu()
            total += float(F.cross_entropy(logits, labels, reduction="none") @ weights)
        return total / float(self.rows.weights.sum())
