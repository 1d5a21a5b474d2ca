"""AdamW on a rank's shards of a decoder, with Megatron-LLM's learning rate schedules."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lmsprint.decoders.parallel import Engine
from lmsprint.decoders.stage import local
from lmsprint.flags import BelowOne, Fraction, Positive
from optim import OptimFlags, adamw_update, lr_and_decay, roles_of

DecayStyle = Literal["cosine", "linear", "constant", "inverse-square-root"]
SLOTS = "", "/mean", "/mean_square"  # after a parameter's name: itself, and its two moments


@dataclass(frozen=True)
class AdamFlags:
    learning_rate: Positive[float] = 2e-5  # the peak learning rate; by default by the model's size
    min_lr: float = 0.0  # the learning rate at which the decay ends
    lr_decay_style: DecayStyle = "linear"  # cosine, linear, constant or inverse-square-root
    lr_decay_iters: Positive[int | None] = None  # the step that ends the decay; by default the last
    warmup_fraction: Fraction[float] = 0.0  # learning rate warm-up, as a share of --lr_decay_iters
    warmup_steps: int | None = None  # learning rate warm-up in steps, in place of the share
    adam_beta1: BelowOne[float] = 0.9  # AdamW's decay of the mean gradient
    adam_beta2: BelowOne[float] = 0.999  # AdamW's decay of the mean squared gradient
    adam_epsilon: Positive[float] = 1e-8  # AdamW's epsilon
    weight_decay: float = 0.01  # AdamW's weight decay, on all matrices and the embedding
    max_grad_norm: float = 1.0  # clip the gradient to this norm; 0 turns clipping off

    def lr_at(self, step: int, num_steps: int) -> float:
        """`step` counts from 0. Warm-up is a step ahead of Megatron-LLM's, which starts at 0."""
        end = self.lr_decay_iters or num_steps
        given = self.warmup_steps
        warmup = round(self.warmup_fraction * end) if given is None else given
        if step < warmup or self.lr_decay_style == "constant":
            return self.learning_rate * min(1, (step + 1) / max(1, warmup))
        if step >= end:
            return self.min_lr
        if self.lr_decay_style == "inverse-square-root":
            return max(self.min_lr, self.learning_rate * (max(1, warmup) / max(1, step)) ** 0.5)
        left = (end - step) / (end - warmup)
        factor = left if self.lr_decay_style == "linear" else math.sin(left * math.pi / 2) ** 2
        return self.min_lr + factor * (self.learning_rate - self.min_lr)


class ShardedAdamW:
    def __init__(self, engine: Engine, flags: AdamFlags, num_steps: int):
        self.engine, self.flags, self.num_steps = engine, flags, num_steps
        self.params = {k: p for k, p in engine.stage.named_parameters() if p.requires_grad}
        self.moments = {
            name + slot: torch.zeros_like(param)
            for name, param in self.params.items()
            for slot in SLOTS[1:]
            if num_steps
        }
        # So that the gradient's norm counts each element once, however many ranks hold it.
        shares = [1 / engine.copies_of(name) for name in self.params]
        self._shares = torch.tensor(shares, device=engine.world.device)
        # Grouped by muP's factor on the learning rate, and by decay, which all matrices have.
        self._groups: dict[tuple[float, bool], list[str]] = {}
        roles, at_one = roles_of(engine.stage), OptimFlags(learning_rate=1.0)
        for name, param in self.params.items():
            factor, _ = lr_and_decay(at_one, roles[name], engine.stage.config)
            self._groups.setdefault((factor, param.ndim == 2), []).append(name)

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds. Under LoRA, the frozen weights are no part of it."""
        return {name: param.detach() for name, param in self.params.items()} | self.moments

    @torch.no_grad()
    def step(self, step: int, total_weight: Tensor) -> None:
        """Update from gradients of summed losses. `total_weight` is summed over all ranks."""
        flags, engine, state = self.flags, self.engine, self.params | self.moments
        grads = {name: local(param.grad) for name, param in self.params.items()}  # type: ignore[arg-type]
        divisor = torch.where(total_weight > 0, total_weight, 1.0).float() / engine.grid.data
        if flags.max_grad_norm:
            norms = torch.stack(torch._foreach_norm(list(grads.values())))
            square = engine.world.sum(norms.square() @ self._shares)
            divisor = torch.maximum(divisor, square.sqrt() / flags.max_grad_norm)
        for (factor, decays), names in self._groups.items():
            names = [name for name in names if grads[name].numel()]  # a shard may be empty
            weights, *moments = ([local(state[name + slot]) for name in names] for slot in SLOTS)
            lr, decay = factor * flags.lr_at(step, self.num_steps), flags.weight_decay / factor
            tensors = weights, [grads[name] for name in names], *moments
            adamw_update(tensors, step, lr, decay * decays, divisor, flags)
        engine.stage.zero_grad()
