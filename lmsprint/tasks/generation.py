"""Generating text, for several prompts or sources at a time, with a KV cache."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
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
from model import Batch, Extras, Transformer, with_source
from ops import upcast

AT_ONCE = 16  # prompts in a batch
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

    def picker(self, model: Transformer, tokenizer: Tokenizer) -> Callable[[Tensor], Tensor]:
        """A function from logits to tokens. It never picks from the vocabulary's padding."""
        generator = torch.Generator(model.embedding.weight.device).manual_seed(self.seed)
        return lambda logits: self.pick(logits[:, : tokenizer.size], generator)

    def pick(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        logits = upcast(logits)
        if self.temperature < 1e-6:
            return logits.argmax(dim=1)
        best, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]), dim=1)
        probs = ((best - best[:, :1]) / self.temperature).softmax(dim=1)
        probs = probs * (probs.cumsum(dim=1) - probs < self.top_p)
        return ids.gather(1, probs.multinomial(1, generator=generator))[:, 0]


@dataclass
class Cache:
    """The KV cache: each attention layer's keys and values, in `size` slots that prompts share."""

    size: int
    slots: Tensor  # (T,) where the tokens of this pass belong
    stored: dict[torch.nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(self, layer: torch.nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.stored:
            shape = self.size, *k.shape[1:]
            self.stored[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = self.stored[layer]
        return keys.index_copy_(0, self.slots, k), values.index_copy_(0, self.slots, v)


@torch.no_grad()
def continue_ids(
    model: Transformer,
    prompts: Sequence[np.ndarray],
    max_new: int,
    stops: Sequence[int],
    pick: Callable[[Tensor], Tensor],
    sources: Sequence[np.ndarray] = (),
) -> list[np.ndarray]:
    """What follows each prompt, up to and including a stop token. Each prompt has its own slots in
    the cache. The first pass is the prefill; later ones read one token of each unfinished text."""
    device, limit = model.embedding.weight.device, model.config.learned_positions or math.inf
    if (longest := max(map(len, prompts))) > limit:
        raise InputError(f"a prompt has {longest:,} tokens, and the model only {limit:,} positions")
    batch, room = packed(prompts, device), longest + max_new
    source = packed(sources, device) if sources else None
    owner, none = (batch.positions == 0).cumsum(0) - 1, batch.target_index
    tokens, positions, last = batch.tokens, batch.positions, batch.doc_stop.unique().long() - 1
    cache, written = Cache(len(prompts) * room, none), [list[int]() for _ in prompts]
    while len(tokens):
        starts = (owner * room).int()
        batch = Batch(tokens, positions, starts, starts + room, none, none, none)
        cache.slots = starts + positions
        batch = batch if source is None else with_source(batch, source, owner)
        hidden = model(batch, keep=last, extras=Extras(cache=cache))
        tokens, owner, positions = pick(model.logits(hidden)), owner[last], positions[last] + 1
        unfinished = []
        for i, (number, token) in enumerate(zip(owner.tolist(), tokens.tolist(), strict=True)):
            written[number].append(token)
            count = len(written[number])
            if token not in stops and count < max_new and len(prompts[number]) + count <= limit:
                unfinished.append(i)
        tokens, owner, positions = tokens[unfinished], owner[unfinished], positions[unfinished]
        last = torch.arange(len(unfinished), device=device)
    return [np.array(ids) for ids in written]


def _in_groups(items: Sequence[np.ndarray]) -> Iterator[Sequence[np.ndarray]]:
    return (items[at : at + AT_ONCE] for at in range(0, len(items), AT_ONCE))


def generate(
    model: Transformer, control: Control, sources: Sequence[np.ndarray], sampling: Sampling
) -> Iterator[np.ndarray]:
    """For each source of an encoder-decoder, the ids generated before EOS."""
    max_new = sampling.max_new_tokens or (model.task.max_answer_length if model.task else 64)
    pick = sampling.picker(model, control.tokenizer)
    for some in _in_groups(sources):
        starts = [np.array([control.start])] * len(some)
        for ids in continue_ids(model, starts, max_new, [control.end], pick, some):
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
    pick = sampling.picker(model, tokenizer)
    stops = [*tokenizer.stops, *([chat.stop] if chat else [])]
    for some in _in_groups(prompts):
        for ids in continue_ids(model, some, max_new, stops, pick):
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
