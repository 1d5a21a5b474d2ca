"""Generating text, for a batch of prompts or sources at a time, with a KV cache."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmsprint.decoder_tokenizer import DecoderTokenizer
from lmsprint.errors import InputError, say
from lmsprint.flags import Fraction, Positive
from lmsprint.tasks.denoisers import Control
from lmsprint.tasks.examples import packed
from lmsprint.text.chat import Chat, Scored
from lmsprint.tokenizer import Tokenizer
from model import Batch, CrossAttention, Extras, Transformer, with_source
from ops import make_masks

AT_ONCE = 128  # prompts in a batch, at most
SMALL_CACHE = 2**26  # numbers that a batch's cache may hold, or half as many as the weights
GROWTH = 8  # slots that a full cache adds to each row; attention reads the empty ones too
SHOWN_TOKENS = 48  # of each prompt and reply, at the end of a run


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Positive[int | None] = None  # default: 64; in a chat 256; seq2seq's own limit
    temperature: float = 0.0  # of sampling; 0 is greedy decoding
    top_k: Positive[int | None] = None  # sample among the k likeliest; for a mask, show this many
    top_p: Positive[Fraction[float]] = (
        1.0  # sample among the likeliest that sum to this probability
    )
    seed: int = 0  # random seed for sampling

    @cached_property
    def _asked(self) -> Counter[bytes]:
        return Counter()

    def generator(self, prompt: np.ndarray, device: torch.device) -> torch.Generator:
        """A prompt's own random numbers, whatever shares its batch. A repeat gets new ones."""
        digest = hashlib.sha256(prompt.astype(np.int64).tobytes()).digest()
        if self.temperature:
            self._asked[digest] += 1
        seed = hashlib.sha256(b"%d %d %b" % (self.seed, self._asked[digest], digest)).digest()
        return torch.Generator(device).manual_seed(int.from_bytes(seed[:8], "big"))

    def pick(self, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """A token for each row, by the Gumbel-max trick, which rounding seldom sways."""
        if self.temperature < 1e-6:
            return logits.max(dim=1).indices
        scores, size = (logits - logits.amax(dim=1, keepdim=True)) / self.temperature, len(logits.T)
        if self.top_k or self.top_p < 1:
            best, ids = scores.topk(min(self.top_k or size, size), dim=1)
            probs = best.softmax(dim=1)
            best[probs.cumsum(dim=1) - probs >= self.top_p] = -math.inf
            scores.fill_(-math.inf).scatter_(1, ids, best)
        for row, generator in zip(scores, generators, strict=True):
            uniform = torch.rand(size, generator=generator, device=row.device)
            row -= uniform.clamp_(min=1e-10).log_().neg_().log_()
        return scores.max(dim=1).indices


class Cache:
    """The KV cache: each attention layer's keys and values, (slots, H, D). The prefill leaves them
    packed, and `arrange` gives each text a row of slots."""

    def __init__(self, slots: Tensor, origins: Tensor):
        self.slots = slots  # (T,) where the tokens of this pass belong
        self.origins = origins  # for each slot that the prefill fills, the token that does
        self.stored: dict[torch.nn.Module, list[Tensor]] = {}

    def extend(self, layer: torch.nn.Module, k: Tensor, v: Tensor) -> list[Tensor]:
        if layer not in self.stored:
            return self.stored.setdefault(layer, [x.index_select(0, self.origins) for x in (k, v)])
        keys, values = self.stored[layer]
        return [keys.index_copy_(0, self.slots, k), values.index_copy_(0, self.slots, v)]

    def arrange(self, starts: Tensor, lengths: Tensor, cross: bool) -> tuple[Tensor, int]:
        """Keeps these runs of slots, in the self-attention or the cross-attention layers, as rows.
        Returns where the rows start, and their length."""
        room = int(lengths.max()) + (0 if cross else GROWTH)
        places = torch.arange(room, device=starts.device).minimum(lengths[:, None] - 1)
        for layer, pair in self.stored.items():
            if isinstance(layer, CrossAttention) == cross:
                pair = [x.index_select(0, (starts[:, None] + places).flatten()) for x in pair]
                self.stored[layer] = pair
        return room * torch.arange(len(starts), device=starts.device), room


def _passes(
    model: Transformer, prompts: Sequence[np.ndarray], sources: Sequence[np.ndarray]
) -> Generator[Tensor, tuple[Tensor, list[int]], None]:
    """Yields each text's last hidden state. Is sent their next tokens, and the rows that go on."""
    device, room, width = model.embedding.weight.device, 0, 0
    batch, owner = packed(prompts, device), torch.arange(len(prompts), device=device)
    starts, stops = batch.doc_start.unique().long(), batch.doc_stop.unique().long()
    lengths, none = stops - starts, batch.target_index
    # An opening that all prompts share, such as a system message, is read only in the first.
    openings = np.stack([ids[: min(map(len, prompts)) - 1] for ids in prompts])
    shared = int((openings == openings[0]).all(axis=0).cumprod().sum())
    read = (batch.positions >= shared) | (batch.doc_start == 0)
    origins = torch.where(read, read.cumsum(0) - 1, batch.positions)
    cache = Cache(read.nonzero()[:, 0], origins)
    batch = Batch._make([*(x[read] for x in batch[:4]), *batch[4:]])
    if source := packed(sources, device) if sources else None:  # each prompt is then one token
        batch = with_source(batch, source, owner)
        source_starts = source.doc_start.unique().long()
        source_lengths = source.doc_stop.unique() - source_starts
    hidden = model(batch, keep=origins[stops - 1], extras=Extras(cache=cache))
    while True:
        tokens, kept = yield hidden
        if len(kept) < len(tokens) or lengths.max() >= room:
            tokens, owner, lengths = tokens[kept], owner[kept], lengths[kept]
            starts, room = cache.arrange(starts[kept], lengths, cross=False)
            if source:
                own = source_lengths[owner]
                source_starts, width = cache.arrange(source_starts[kept], own, cross=True)
        batch = Batch(tokens, lengths, torch.zeros_like(lengths), lengths + 1, none, none, none)
        batch = with_source(batch, source, owner) if source else batch
        masks = make_masks(model.config, batch, model.backend.eager(), slots=lengths)
        for kind, mask in masks.items():  # so that each text attends within its own row
            first, stop = (bound.view(-1, 1, 1, 1) for bound in mask.layout[:2])
            key = torch.arange(width if "cross" in kind else room, device=device)
            seen = key < stop - first if "cross" in kind else (key >= first) & (key < stop)
            masks[kind] = mask._replace(layout=mask.layout._replace(row_mask=seen))
        cache.slots, lengths = starts + lengths, lengths + 1
        hidden = model(batch, extras=Extras(masks=masks, cache=cache))


def _batches(model: Transformer, sizes: Sequence[int]) -> Iterator[list[int]]:
    """The indices of texts that may reach these sizes. The longest go first, to fail early."""
    c, weights = model.config, sum(p.numel() for p in model.parameters())
    per_slot = 2 * c.num_layers * (c.kv_heads or c.num_attention_heads) * c.head_dim
    slots = max(SMALL_CACHE, weights // 2) // per_slot
    left = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    while left:
        count = min(AT_ONCE, max(1, slots // sizes[left[0]]))
        count = math.ceil(len(left) / math.ceil(len(left) / count))  # leaves no tiny last batch
        yield left[:count]
        left = left[count:]


@torch.inference_mode()
def continue_ids(
    model: Transformer,
    prompts: Sequence[np.ndarray],
    max_new: int,
    stops: Sequence[int],
    sampling: Sampling,
    vocab: int,
    sources: Sequence[np.ndarray] = (),
) -> Iterator[np.ndarray]:
    """What follows each prompt, up to and including a stop token. Ids from `vocab` on are only
    padding, and are never picked."""
    device, limit = model.embedding.weight.device, model.config.learned_positions or math.inf
    if (longest := max(map(len, prompts), default=0)) > limit:
        raise InputError(f"a prompt has {longest:,} tokens, and the model only {limit:,} positions")
    given, written = sources or prompts, [list[int]() for _ in prompts]
    generators = [sampling.generator(ids, device) for ids in given]

    def goes_on(i: int) -> bool:
        most = min(max_new, limit + 1 - len(prompts[i]))
        return written[i][-1] not in stops and len(written[i]) < most

    for rows in _batches(model, [len(ids) + max_new for ids in given]):
        passes = _passes(model, [prompts[i] for i in rows], [sources[i] for i in rows if sources])
        hidden = next(passes)
        while rows:
            tokens = sampling.pick(model.logits(hidden)[:, :vocab], [generators[i] for i in rows])
            for i, token in zip(rows, tokens.tolist(), strict=True):
                written[i].append(token)
            kept = [row for row, i in enumerate(rows) if goes_on(i)]
            if rows := [rows[row] for row in kept]:
                hidden = passes.send((tokens, kept))
    yield from map(np.array, written)


def generate(
    model: Transformer, control: Control, sources: Sequence[np.ndarray], sampling: Sampling
) -> Iterator[np.ndarray]:
    """For each source of an encoder-decoder, the ids generated before EOS."""
    max_new = sampling.max_new_tokens or (model.task.max_answer_length if model.task else 64)
    starts, vocab = [np.array([control.start])] * len(sources), control.tokenizer.size
    for ids in continue_ids(model, starts, max_new, [control.end], sampling, vocab, sources):
        yield ids[ids != control.end]


def write(
    model: Transformer,
    tokenizer: DecoderTokenizer,
    prompts: Sequence[np.ndarray],
    sampling: Sampling,
    chat: Chat | None = None,
) -> Iterator[dict[str, Any]]:
    """A decoder's continuation of each prompt, or its reply, and whether it `stopped` itself."""
    max_new = sampling.max_new_tokens or (256 if chat else 64)
    stops = [*tokenizer.stops, *([chat.stop] if chat else [])]
    for ids in continue_ids(model, prompts, max_new, stops, sampling, tokenizer.size):
        text = as_text(ids, tokenizer, continues=chat is None)
        yield {"text": text.strip() if chat else text, "stopped": int(ids[-1]) in stops}


def show_replies(
    model: Transformer, tokenizer: DecoderTokenizer, examples: Sequence[Scored], chat: Chat | None
) -> None:
    """Prints the model's answer to each example's opening, beside the example's own."""

    def shown(text: str) -> str:  # on one line, and with nothing that a terminal would obey
        return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))

    cuts = [scored.argmax() if chat else min(32, len(ids) // 2) for ids, scored in examples]
    prompts = [ids[:cut].astype(np.int64) for (ids, _), cut in zip(examples, cuts, strict=True)]
    replies = write(model, tokenizer, prompts, Sampling(SHOWN_TOKENS), chat)
    for (ids, scored), cut, reply in zip(examples, cuts, replies, strict=True):
        expected = ids[cut:][np.logical_and.accumulate(scored[cut:])][:SHOWN_TOKENS]
        say(f"prompt:   {shown(as_text(ids[:cut][-SHOWN_TOKENS:], tokenizer))}")
        say(f"reply:    {shown(reply['text'])}{'' if reply['stopped'] else ' ...'}")
        say(f"expected: {shown(as_text(expected, tokenizer))}")


def as_text(ids: np.ndarray, tokenizer: Tokenizer, continues: bool = False) -> str:
    """Some tokenizers drop a text's leading space, so a continuation is decoded after a word."""
    before = tokenizer.encode("a" if continues else "")
    whole = tokenizer.decode([*before, *ids[tokenizer.is_ordinary[ids]]])
    return whole.removeprefix(tokenizer.decode(before))


def complete(
    model: Transformer, control: Control, texts: Sequence[str], sampling: Sampling
) -> Iterator[dict[str, Any]]:
    """Fills each [MASK] of a text with a span, or continues a text that has none."""
    parts = [re.split(r" ?\[MASK\]", text) for text in texts]
    if (masks := max(map(len, parts), default=1) - 1) >= len(control.sentinels) and masks:
        raise InputError(
            f"this model fills {max(0, len(control.sentinels) - 1)} masks a text at most"
        )
    sources = []
    for clean in parts:
        pieces = [control.tokenizer.encode(part) for part in clean]
        if len(clean) > 1:  # in training, a source of spans always ends in a sentinel
            count = len(clean) - (clean[-1] == "")
            pieces = [np.append(pieces[i], control.sentinels[i]) for i in range(count)]
        sources.append(control.source(np.concatenate(pieces), "R" if len(clean) > 1 else "S"))
    written = generate(model, control, sources, sampling)
    for text, clean, ids in zip(texts, parts, written, strict=True):
        if len(clean) == 1:
            yield {"input": text, "text": as_text(ids, control.tokenizer, continues=True)}
            continue
        runs = np.split(ids, np.flatnonzero(np.isin(ids, control.sentinels)))[1:]
        by_sentinel = {run[0]: run for run in reversed(runs)}  # its first run, if it recurs
        wanted = (by_sentinel.get(x, ids[:0]) for x in control.sentinels[: len(clean) - 1])
        spans = [as_text(run, control.tokenizer, continues=True) for run in wanted]
        filled = "".join(part + span for part, span in zip(clean, [*spans, ""], strict=True))
        yield {"input": text, "text": filled, "spans": spans}
