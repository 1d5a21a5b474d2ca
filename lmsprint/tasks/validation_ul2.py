"""An encoder-decoder's validation: the same rows and noise in every run, under each denoiser."""

import numpy as np
import torch

from data import RowReader, share, to_device
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.tasks.denoisers import Mixture
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.validation import SEED, evaluate
from lmsprint.text.corpus import Corpus
from model import Batch, Extras, Transformer


def validation_pairs(
    corpus: Corpus, mixture: Mixture, row_length: int, most_rows: int
) -> list[Pairs]:
    """For each denoiser."""
    reader = RowReader(corpus.valid, mixture.control.tokenizer, row_length, SEED)
    rows = range(min(most_rows, reader.rows_per_epoch))
    text, kinds = reader.read(rows), range(len(mixture.denoisers))
    pairs = [mixture.corrupt(text, np.full(len(rows), kind), SEED, rows) for kind in kinds]
    if not len(pairs[0].rows):
        raise InputError(
            f"{corpus.valid.shards[0].path} has no text to validate on; give --valid_data"
        )
    return pairs


class Validation:
    def __init__(
        self,
        corpus: Corpus,
        mixture: Mixture,
        row_length: int,
        most_rows: int,
        shape: PairShape,
        world: World,
    ):
        self.names, self.shape, self.world = [d.name for d in mixture.denoisers], shape, world
        self.pairs = validation_pairs(corpus, mixture, row_length, most_rows)
        self.weights = mixture.shares * [len(pairs.target) for pairs in self.pairs]
        self.batches = [self._own_batches(pairs) for pairs in self.pairs]

    def _own_batches(self, pairs: Pairs) -> list[Batch]:
        own = share(range(pairs.rows[-1] + 1), self.world)
        return self.shape.batches(pairs.take(own.start, own.stop))

    def warm_up(self, model: Transformer) -> None:
        evaluate(model, self.shape.examples(), self.world)

    def score(self, model: Transformer, final: bool) -> dict[str, float]:
        """Cross-entropy alone. `val_loss` weighs the denoisers by their targets in training."""
        losses = [evaluate(model, batches, self.world) for batches in self.batches]
        scores = {"val_loss": float(np.average(losses, weights=self.weights))}
        scores |= {f"val_loss/{name}": loss for name, loss in zip(self.names, losses, strict=True)}
        if final:  # how much the decoder gains from reading the encoder
            swapped = (self._own_batches(pairs.with_next_sources()) for pairs in self.pairs)
            losses = [evaluate(model, batches, self.world) for batches in swapped]
            scores["val_loss_swapped"] = float(np.average(losses, weights=self.weights))
        if model.config.num_experts > 1:
            load = self.expert_load(model)
            say(f"experts' shares by layer, the encoder's first: {load.round(2).tolist()}")
            scores |= {"expert_load_min": float(load.min()), "expert_load_max": float(load.max())}
        return scores

    @torch.no_grad()
    def expert_load(self, model: Transformer) -> np.ndarray:
        """(layers, experts): the share of a layer's visits by real tokens that each expert gets."""
        config = model.config
        visits = np.zeros((config.encoder_layers + config.num_layers, config.num_experts))
        for batch in (to_device(b, self.world.device) for some in self.batches for b in some):
            own = batch.encoder_input
            assert own is not None
            router_logits: list[torch.Tensor] = []
            model(batch, extras=Extras(router_logits=router_logits))
            rows = [own.source_row] * config.encoder_layers + [own.row] * config.num_layers
            for layer, (logits, row) in enumerate(zip(router_logits, rows, strict=True)):
                chosen = logits[row < self.shape.rows].topk(config.topk_experts).indices
                visits[layer] += np.bincount(chosen.flatten().cpu(), minlength=config.num_experts)
        visits = np.sum(self.world.gather(visits), axis=0)
        return visits / visits.sum(axis=1, keepdims=True)
