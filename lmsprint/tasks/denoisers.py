"""UL2's mixture of denoisers (Tay et al., 2022), and its validation. Each row of text draws a
denoiser, which splits it into sources and targets."""

import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import AddedToken

from data import DENOISER, RowReader, noise, share, to_device
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from lmsprint.tasks.pairs import Pairs, PairShape
from lmsprint.tasks.validation import SEED, digest, evaluate
from lmsprint.text.corpus import Corpus
from lmsprint.tokenizer import Tokenizer
from model import Batch, Extras, Transformer

MIXTURES = {
    "rot5": ("R:3:0.15@1", "S:0.5@2", "X:32:0.5+64:0.2@1"),
    "ul2": ("R:3:0.15", "R:8:0.15", "S:0.25", "X:3:0.5", "X:8:0.5", "X:64:0.15", "X:64:0.5"),
}
PREFIXES = {"R": "[NLU]", "S": "[S2S]", "X": "[NLG]"}
START, SENTINEL = "[START]", "[MASK-{}]"
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Denoiser:
    """R and X are span corruption, with the union of their masks. S is the prefix LM: it hides the
    end of a text, and needs no sentinel."""

    name: str
    kind: str
    masks: tuple[tuple[float, float], ...]  # each one's mean span length and corruption rate
    weight: float = 1.0


def parse_denoisers(words: Sequence[str]) -> list[Denoiser]:
    words = MIXTURES.get(words[0].lower(), words) if len(words) == 1 else words
    number, kinds, denoisers = r"(?:\d+\.?\d*|\.\d+)", Counter[str](), []
    for word in words:
        spans = rf"[RX]:{number}:{number}(\+{number}:{number})*"
        if not re.fullmatch(rf"(S:{number}|{spans})(@{number})?", word):
            raise InputError(
                "--denoisers takes rot5, ul2, or a list such as R:3:0.15 S:0.5@2 X:32:0.5+64:0.2, "
                f"where R and X have a mean span and a rate, and @ gives a weight; not {word!r}"
            )
        kind, (settings, _, weight) = word[0], word[2:].partition("@")
        pairs = [mask.rpartition(":") for mask in settings.split("+")]
        masks = tuple((float(span or "inf"), float(rate)) for span, _, rate in pairs)
        for span, rate in masks:
            # Spans need a clean token between them.
            if span < 1 or not 0 < rate < 1 or rate / span > 1 - rate or not float(weight or 1):
                raise InputError(
                    f"--denoisers {word} is impossible: it needs a span of 1 or more, a weight and "
                    "a rate above 0, and a rate of at most span / (span + 1)"
                )
        kinds[kind] += 1
        name = f"{kind}{kinds[kind]}" if sum(w[0] == kind for w in words) > 1 else kind
        denoisers.append(Denoiser(name, kind, masks, float(weight or 1)))
    return denoisers


def span_counts(lengths: np.ndarray, span: float, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens of each text are hidden, and in how many spans. A lone token is hidden."""
    hidden = np.minimum(np.rint(rate * lengths), lengths - 1).clip(min=1).astype(np.int64)
    spans = np.minimum(np.rint(hidden / span), lengths - hidden).clip(min=1).astype(np.int64)
    return hidden, spans


def _runs(totals: np.ndarray, runs: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Split each total uniformly into so many runs of 1 or more. Returns all the runs' lengths."""
    group = np.repeat(np.arange(len(totals)), totals)
    rank = np.arange(len(group)) - np.repeat(totals.cumsum() - totals, totals)
    # A group's first place always starts a run, and so do those with its lowest keys.
    keys = group << 33 | np.where(rank > 0, bits[: len(group)].astype(np.int64) + 1, 0)
    starts = np.sort(keys.argsort(kind="stable")[rank < runs[group]])
    return np.diff(starts, append=len(group))


def span_mask(lengths: np.ndarray, span: float, rate: float, bits: np.ndarray) -> np.ndarray:
    """For texts laid end to end: clean and hidden runs take turns, and a hidden one is last."""
    hidden, spans = span_counts(lengths, span, rate)
    mask, long = np.ones(lengths.sum(), bool), lengths > 1
    inside = np.repeat(long, lengths)
    totals = np.stack([lengths - hidden, hidden], axis=1)[long].ravel()
    counts = spans[long].repeat(2)
    runs = _runs(totals, counts, bits[inside])
    is_hidden = np.repeat(np.arange(len(totals)) % 2 == 1, counts)
    in_turns = np.stack([runs[~is_hidden], runs[is_hidden]], axis=1).ravel()
    mask[inside] = np.repeat(np.arange(len(in_turns)) % 2 == 1, in_turns)
    return mask


def with_control_tokens(tokenizer: Tokenizer, sentinels: int, prefixes: bool) -> Tokenizer:
    """As in ROT5, sentinels count down from the start token. Each takes the space before it."""
    names = [SENTINEL.format(i) for i in reversed(range(sentinels))]
    tokens = [AddedToken(name, lstrip=True, normalized=False, special=True) for name in names]
    return tokenizer.with_special_tokens([*tokens, START, *(PREFIXES.values() if prefixes else [])])


class Control:
    """The ids of an encoder-decoder's control tokens: sentinels, start, end and mode prefixes."""

    def __init__(self, tokenizer: Tokenizer):
        added = tokenizer.inner.get_added_tokens_decoder()
        ids = {token.content: i for i, token in added.items() if token.special}
        names = itertools.takewhile(ids.__contains__, map(SENTINEL.format, itertools.count()))
        self.tokenizer, self.sentinels = tokenizer, np.array([ids[n] for n in names], np.int64)
        self.start, self.end = ids[START], tokenizer.separator
        self.prefixes = {kind: ids[name] for kind, name in PREFIXES.items() if name in ids}

    def source(self, ids: np.ndarray, kind: str) -> np.ndarray:
        prefix = [self.prefixes[kind]] if self.prefixes else []
        return self.tokenizer.frame(np.array([*prefix, *ids.tolist()], np.int64))


class Mixture:
    def __init__(self, denoisers: Sequence[Denoiser], control: Control, row_length: int):
        self.denoisers, self.control = denoisers, control
        self.shares = np.array([d.weight for d in denoisers]) / sum(d.weight for d in denoisers)
        lengths = np.arange(1, row_length - control.tokenizer.num_special_tokens(1) + 1)
        for denoiser in denoisers:
            needed = sum(span_counts(lengths, *mask)[1].max() for mask in denoiser.masks)
            if denoiser.kind != "S" and needed > len(control.sentinels):
                raise InputError(
                    f"the denoiser {denoiser.name} may need {needed} sentinels in a row of "
                    f"{row_length} tokens, but there are {len(control.sentinels)}; raise "
                    "--sentinel_tokens, or lower --row_length"
                )

    def choose(self, seed: int, rows: range) -> np.ndarray:
        """Steps of the golden ratio keep any run of rows close to the mixture, and so the sizes of
        batches close to each other."""
        offset = np.random.PCG64([seed, DENOISER]).random_raw() / 2**64
        return np.searchsorted(
            self.shares.cumsum()[:-1], (offset + GOLDEN * np.array(rows)) % 1, "right"
        )

    def corrupt(self, text: np.ndarray, chosen: np.ndarray, seed: int, rows: range) -> Pairs:
        """One example for each document in each row. `text` is (rows, row_length), and `chosen` has
        each row's denoiser."""
        tokenizer, control = self.control.tokenizer, self.control
        inside = (text != tokenizer.bos_id) & (text != tokenizer.eos_id)
        is_start = (inside & ~np.roll(inside, 1, axis=1))[inside]  # a row starts with BOS
        tokens, example = text[inside], is_start.cumsum() - 1
        starts = np.flatnonzero(is_start)
        lengths, row = np.diff(starts, append=len(tokens)), inside.nonzero()[0][starts]
        closes, which = np.roll(is_start, -1), chosen[row]

        most = max(len(denoiser.masks) for denoiser in self.denoisers)
        bits = noise(seed, rows, math.ceil(most / 2) * text.shape[1]).view(np.uint32)
        bits = bits.reshape(*text.shape, 2 * math.ceil(most / 2))[inside]
        hidden, starts_span = np.zeros(len(tokens), bool), np.zeros(len(tokens), bool)
        for index, denoiser in enumerate(self.denoisers):
            own = (which == index)[example]
            starts_span[own] = denoiser.kind != "S"
            for i, mask in enumerate(denoiser.masks):
                hidden[own] |= span_mask(lengths[which == index], *mask, bits[own, i])

        # A sentinel stands for each span in the source, and before it in the target.
        starts_span &= hidden & (is_start | ~np.roll(hidden, 1))
        number = starts_span.cumsum()
        number -= (number - starts_span)[starts][example]
        sentinel = np.append(0, control.sentinels)[number]
        prefix = np.array([control.prefixes.get(d.kind, 0) for d in self.denoisers])[which][example]
        source = [
            (tokenizer.bos_id, is_start),
            (prefix, is_start & bool(control.prefixes)),
            (np.where(hidden, sentinel, tokens), ~hidden | starts_span),
            (tokenizer.eos_id or 0, closes & (tokenizer.eos_id is not None)),
        ]
        target = [(sentinel, starts_span), (tokens, hidden), (control.end, closes)]
        return Pairs(*_interleave(source, starts), *_interleave(target, starts), row)


def _interleave(
    candidates: Sequence[tuple[np.ndarray | int, np.ndarray]], starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate is (ids, where they are wanted). Returns, position by position, the wanted ids
    in the candidates' order; and the length of each example."""
    wanted = np.stack([where for _, where in candidates], axis=1)
    ids = np.stack([np.broadcast_to(values, len(wanted)) for values, _ in candidates], axis=1)
    ends = np.append(0, wanted.cumsum()[len(candidates) - 1 :: len(candidates)])
    return ids[wanted], np.diff(ends[np.append(starts, len(wanted))])


def validation_pairs(
    corpus: Corpus, mixture: Mixture, row_length: int, most_rows: int
) -> list[Pairs]:
    """For each denoiser, the same rows with the same noise in every run."""
    reader = RowReader(corpus.valid, mixture.control.tokenizer, row_length, SEED)
    rows = range(min(most_rows, reader.rows_per_epoch))
    text, kinds = reader.read(rows), range(len(mixture.denoisers))
    pairs = [mixture.corrupt(text, np.full(len(rows), kind), SEED, rows) for kind in kinds]
    if not len(pairs[0].rows):
        raise InputError(
            f"{corpus.valid.shards[0].path} has no text to validate on; give --valid_data"
        )
    return pairs


def continuation_pairs(corpus: Corpus, control: Control, row_length: int, most_rows: int) -> Pairs:
    """The validation rows that lie within one document: the first half of each is the source, and
    the second half the target. The EOS is left out, as its place follows from the length alone."""
    tokenizer = control.tokenizer
    reader = RowReader(corpus.valid, tokenizer, row_length, SEED)
    text = reader.read(range(min(most_rows, reader.rows_per_epoch)))[:, 1 : 1 + reader.text_length]
    text = text[((text != tokenizer.bos_id) & (text != tokenizer.eos_id)).all(axis=1)]
    firsts, targets = np.array_split(text, 2, axis=1)
    sources = np.array([control.source(ids, "S") for ids in firsts], np.int64)
    lengths = [np.full(len(text), side.shape[-1]) for side in (sources, targets)]
    return Pairs(sources.ravel(), lengths[0], targets.ravel(), lengths[1], np.arange(len(text)))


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
        self.continuations = continuation_pairs(corpus, mixture.control, row_length, most_rows)

    def _own_batches(self, pairs: Pairs) -> list[Batch]:
        own = share(range(pairs.rows[-1] + 1), self.world)
        return self.shape.batches(pairs.take(own.start, own.stop))

    def digest(self) -> str:
        """Of each denoiser's examples, and of its weight in the score."""
        parts = [digest(batches, self.world) for batches in self.batches]
        shares = (self.weights / self.weights.sum()).round(9).tolist()
        return hashlib.sha256(repr((parts, shares)).encode()).hexdigest()[:16]

    def warm_up(self, model: Transformer) -> None:
        evaluate(model, self.shape.examples(), self.world)

    def score(self, model: Transformer, final: bool) -> dict[str, float]:
        """Cross-entropy alone. `val_loss` weighs the denoisers by their targets in training."""
        losses = [evaluate(model, batches, self.world) for batches in self.batches]
        scores = {"val_loss": float(np.average(losses, weights=self.weights))}
        scores |= {f"val_loss/{name}": loss for name, loss in zip(self.names, losses, strict=True)}
        if final:  # with mismatched sources, to show what the decoder gains from the encoder
            swapped = (self._own_batches(pairs.with_next_sources()) for pairs in self.pairs)
            losses = [evaluate(model, batches, self.world) for batches in swapped]
            scores["val_loss_swapped"] = float(np.average(losses, weights=self.weights))
            scores |= self.continuation_losses(model)
        if model.config.num_experts > 1:
            load = self.expert_load(model)
            say(f"experts' shares by layer, the encoder's first: {load.round(2).tolist()}")
            scores |= {"expert_load_min": float(load.min()), "expert_load_max": float(load.max())}
        return scores

    def continuation_losses(self, model: Transformer) -> dict[str, float]:
        """From each text's own first half, and from another's. Short documents give neither."""
        own = self.continuations
        if len(own.rows) < 2:
            return {}
        cases = {"continuation_loss": own, "continuation_loss_swapped": own.with_next_sources()}
        return {
            name: evaluate(model, self._own_batches(pairs), self.world)
            for name, pairs in cases.items()
        }

    @torch.no_grad()
    def expert_load(self, model: Transformer) -> np.ndarray:
        """(layers, experts): each expert's share of a layer's tokens, padding aside."""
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
