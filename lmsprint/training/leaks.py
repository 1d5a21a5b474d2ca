"""The check that no output depends on another document or, in a causal model, on a later token.

A layer that mixes positions easily does, and the loss then falls for no good reason. The check
changes some tokens of a small batch, and looks at the outputs that must not notice.
"""

from collections import Counter
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data import BatchShape, Rows, to_device
from lmsprint.devices import World
from lmsprint.errors import InputError, say
from model import Batch, Transformer, with_source
from ops import Backend

LONGEST_ROW = 192  # above ops.SHORT_ROW, so that the probe takes the attention that the run will
TOLERANCE = 2e-5  # of a layer's largest output. Only experts round differently, by about 1e-6


def disturbed(module: nn.Module) -> Any:
    """A copy with random weights and open gates, since zeros would hide what a new layer does."""
    replaced = {}
    for seed, param in enumerate(module.parameters()):
        uniform = torch.rand(param.shape, generator=torch.Generator().manual_seed(seed))
        noise = (uniform.to(param) - 0.5) * 12**0.5  # with a deviation of 1
        values = noise / param.shape[1] ** 0.5 if param.ndim == 2 else 0.5 + noise / 8
        replaced[id(param)] = nn.Parameter(values)
    return deepcopy(module, replaced)


def check_for_leaks(model: Transformer, row_length: int, allowed: bool, world: World) -> str | None:
    """Refuses a model that leaks or, if that is `allowed`, returns what leaks. All ranks call."""
    leak = world.gather(world.rank == 0 and first_leak(model, row_length))[0]
    if leak and not allowed:
        raise InputError(
            f"the model leaks: {leak}. A layer that mixes positions must stay between "
            "context.doc_start and context.doc_stop, and in a causal model must only look back. "
            "--allow_leaks trains all the same, and marks the result"
        )
    if leak:
        say(f"warning: the model leaks: {leak}")
    return leak or None


@torch.no_grad()
def first_leak(model: Transformer, row_length: int) -> str | None:
    model = disturbed(model)
    model.backend = Backend(attention="rows")
    shape = 2, min(row_length, model.config.learned_positions or row_length, LONGEST_ROW)
    rng = np.random.default_rng(0)
    tokens, others = rng.integers(model.config.vocab_size, size=(2, *shape))
    is_start = np.zeros(shape, bool)
    is_start[:, [0, shape[1] // 3, shape[1] * 3 // 4]] = True
    document = is_start.cumsum().reshape(shape) - 1
    cuts = [rng.choice(np.flatnonzero(document == i)[-20:]) for i in range(document.max() + 1)]
    is_late = np.arange(tokens.size).reshape(shape) >= np.array(cuts)[document]

    def batch_with(changed: np.ndarray) -> Batch:
        ids = np.where(changed, others, tokens)
        rows = Rows(ids, is_start, np.roll(ids, -1), np.ones(shape))
        return BatchShape(*shape, (shape[1],)).batches(rows)[0]

    def look(changed: np.ndarray, in_source: np.ndarray, watched: np.ndarray) -> Any:
        batch = batch_with(changed)
        if model.encoder:
            batch = with_source(batch, batch_with(in_source), torch.from_numpy(document.ravel()))
        return probe.run(batch, watched)

    probe, nowhere = _Probe(model), np.zeros(shape, bool)
    look(nowhere, nowhere, ~nowhere)
    found = []
    for half in (document % 2 == 0, document % 2 == 1):
        found.append((look(half, half, ~half), "another document"))
        if model.config.causal:
            found.append((look(half & is_late, nowhere, half & ~is_late), "a later token"))
    first = min((layer for layer, _ in found if layer), key=probe.order.index, default=None)
    seen = sorted({what for layer, what in found if layer == first})
    return first and f"{first} sees {' and '.join(seen)}"


class _Probe:
    """Records the layers' outputs in a first pass, and compares those of later passes to them."""

    def __init__(self, model: Transformer):
        self.model, self.order = model, list[str]()
        self.usual: dict[tuple[str, int], Tensor] = {}  # by name and call: a block may be looped
        for name, block in model.named_modules():
            if name.rpartition(".")[0].endswith("blocks"):
                before = f"the input of {name}"
                before = f"the embedding ({before})" if name.endswith(".0") else before
                block.register_forward_pre_hook(partial(self._on_input, before))
                for part, layer in block.named_children():
                    layer.register_forward_hook(partial(self._on_part, name, part))
                block.register_forward_hook(lambda _, __, x, name=name: self._between(name, x))

    def run(self, batch: Batch, watched: np.ndarray) -> str | None:
        """The first layer whose output at the `watched` tokens is not as in the first pass."""
        model, device = self.model, self.model.embedding.weight.device
        self.watched, self.calls = torch.from_numpy(watched.ravel()).to(device), Counter[str]()
        self.leak: str | None = None
        self.suspect: str | None = None  # the first part of the present block that differs
        keep = None if model.encoder else torch.arange(watched.size, device=device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):  # for any dropout
            hidden = model(to_device(batch, device), keep=keep)
            self._between("the output head", model.logits(hidden))
        return self.leak

    def _differs(self, name: str, x: Any) -> bool:
        self.calls[name] += 1
        self.order.append(name)
        if not (isinstance(x, Tensor) and x.shape[:1] == self.watched.shape):
            return False
        usual = self.usual.setdefault((name, self.calls[name]), x.clone())
        return bool(((x - usual)[self.watched].abs() > TOLERANCE * usual.abs().max()).any())

    def _on_input(self, name: str, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._between(name, inputs[0]), *inputs[1:]

    def _on_part(self, block: str, part: str, _: nn.Module, inputs: Any, x: Any) -> None:
        """Only to name a leak that the block shows, since a part may take its tokens reordered."""
        ends = {f"{block}, before its {part},": inputs and inputs[0], f"{block}.{part}": x}
        for name, tensor in ends.items():
            if self._differs(name, tensor):
                self.suspect = self.suspect or name

    def _between(self, name: str, x: Any) -> Any:
        """Tests each block apart. Watched tokens are put back as they were, or rounding might build
        up and send one to another expert. Changed ones are changed anew, as changes fade."""
        if self._differs(name, x):
            self.leak = self.leak or self.suspect or name
        self.suspect = None
        if (usual := self.usual.get((name, self.calls[name]))) is None:
            return x
        changed = (x != usual).any(dim=1) & ~self.watched
        return torch.where(changed[:, None], usual.flip(1), usual)
