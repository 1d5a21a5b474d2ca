"""UL2's objective: each row of text draws a denoiser, which splits it into sources and targets."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import AddedToken

from data import DENOISER, noise
from lmsprint.errors import InputError
from lmsprint.tasks.pairs import Pairs
from lmsprint.tokenizer import Tokenizer

MIXTURES = {
    "rot5": ("R:3:0.15@1", "S:0.5@2", "X:32:0.5+64:0.2@1"),
    "ul2": ("R:3:0.15", "R:8:0.15", "S:0.25", "X:3:0.5", "X:8:0.5", "X:64:0.15", "X:64:0.5"),
}
PREFIXES = {"R": "[NLU]", "S": "[S2S]", "X": "[NLG]"}
START, SENTINEL = "[START]", "[MASK-{}]"
GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Denoiser:
    """R and X hide the union of some masks of spans. S hides the end, and needs no sentinel."""

    name: str
    kind: str
    masks: tuple[tuple[float, float], ...]  # the mean span and the rate of each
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
    """As in ROT5, sentinels count down from the start token. One swallows the space before it."""
    names = [SENTINEL.format(i) for i in reversed(range(sentinels))]
    tokens = [AddedToken(name, lstrip=True, normalized=False, special=True) for name in names]
    return tokenizer.with_special_tokens([*tokens, START, *(PREFIXES.values() if prefixes else [])])


class Control:
    """The ids that an encoder-decoder's tokenizer has for steering it."""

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
        """An example of each document's part of each row. `text` is (rows, row_length)."""
        tokenizer, control = self.control.tokenizer, self.control
        inside = (text != tokenizer.bos_id) & (text != tokenizer.eos_id)
        opens = (inside & ~np.roll(inside, 1, axis=1))[inside]  # a row starts with a mark
        tokens, example = text[inside], opens.cumsum() - 1
        starts = np.flatnonzero(opens)
        lengths, row = np.diff(starts, append=len(tokens)), inside.nonzero()[0][starts]
        closes, which = np.roll(opens, -1), chosen[row]

        most = max(len(denoiser.masks) for denoiser in self.denoisers)
        bits = noise(seed, rows, math.ceil(most / 2) * text.shape[1]).view(np.uint32)
        bits = bits.reshape(*text.shape, 2 * math.ceil(most / 2))[inside]
        hidden, marked = np.zeros(len(tokens), bool), np.zeros(len(tokens), bool)
        for index, denoiser in enumerate(self.denoisers):
            own = (which == index)[example]
            marked[own] = denoiser.kind != "S"
            for i, mask in enumerate(denoiser.masks):
                hidden[own] |= span_mask(lengths[which == index], *mask, bits[own, i])

        # A sentinel stands for each span in the source, and before it in the target.
        marked &= hidden & (opens | ~np.roll(hidden, 1))
        number = marked.cumsum()
        number -= (number - marked)[starts][example]
        sentinel = np.append(0, control.sentinels)[number]
        prefix = np.array([control.prefixes.get(d.kind, 0) for d in self.denoisers])[which][example]
        source = [
            (tokenizer.bos_id, opens),
            (prefix, opens & bool(control.prefixes)),
            (np.where(hidden, sentinel, tokens), ~hidden | marked),
            (tokenizer.eos_id or 0, closes & (tokenizer.eos_id is not None)),
        ]
        target = [(sentinel, marked), (tokens, hidden), (control.end, closes)]
        return Pairs(*_woven(source, starts), *_woven(target, starts), row)


def _woven(
    strands: Sequence[tuple[np.ndarray | int, np.ndarray]], starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each place gives in turn the ids that are wanted there. Also the count for each example."""
    wanted = np.stack([where for _, where in strands], axis=1)
    ids = np.stack([np.broadcast_to(values, len(wanted)) for values, _ in strands], axis=1)
    ends = np.append(0, wanted.cumsum()[len(strands) - 1 :: len(strands)])
    return ids[wanted], np.diff(ends[np.append(starts, len(wanted))])
