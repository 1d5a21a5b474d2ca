"""Which tokens a sampled softmax takes at each step. `ops.sampled_cross_entropy` is its loss."""

import itertools
import math

import numpy as np
import torch

from data import VOCAB_SAMPLE
from lmsprint.tokenizer import Tokenizer
from lmsprint.training.edits import may_sample_softmax
from lmsprint.training.pretraining import PretrainFlags
from ops import VocabSample


class VocabSampler:
    """Draws the `size` tokens of a sampled softmax, anew for each step. `counts` (V,) say how
    often each token is a target. The token `always` is in every sample."""

    def __init__(self, counts: np.ndarray, always: int, size: int, seed: int):
        self.size, self.seed, weights = size, seed, counts**0.75  # word2vec's exponent
        # A tied head starts out predicting its input, [MASK], which only a negative corrects.
        weights[always] = weights.sum()
        # Each token's probability q is its weight, scaled so that min(1, q) sums to `size`.
        # scales[i] does that if the i heaviest tokens reach 1, and the largest is the true one.
        lighter = np.sort(weights).cumsum()[::-1][:size]
        scales = (size - np.arange(size)) / lighter
        q = np.minimum(1, weights * scales.max())
        self.ends, self.log_q = q.cumsum()[:-1], np.log(q).astype(np.float32)

    def draw(self, step: int) -> VocabSample:
        """Systematic sampling: the probabilities lie end to end on a line of length `size`, and
        points at a spacing of 1 pick from it, so no token is picked twice."""
        offset = np.random.PCG64([self.seed, VOCAB_SAMPLE, step]).random_raw() / 2**64
        ids = np.searchsorted(self.ends, offset + np.arange(self.size), "right")
        return VocabSample(torch.from_numpy(ids), torch.from_numpy(self.log_q[ids]))


class SoftmaxSchedule:
    """Which tokens each step's softmax sums over: a sample that may grow, and at the end all of
    them, as in modded-nanogpt's record 92. `counts` and `always` are `VocabSampler`'s."""

    def __init__(
        self,
        flags: PretrainFlags,
        tokenizer: Tokenizer,
        counts: np.ndarray,
        always: int,
        num_steps: int,
    ):
        first, last = flags.sampled_logits, flags.sampled_logits_end
        self.sizes = [first]
        if 0 < first < last:
            middle = 256 * round(math.sqrt(first * last) / 256)  # whole tiles of a matmul
            self.sizes = [first, min(max(first, middle), last), last]
        self.num_steps = max(1, num_steps)
        self.sampled_steps = self.num_steps - math.ceil(flags.full_softmax_fraction * num_steps)
        sampled = [size for size in self.sizes if 0 < size < len(tokenizer.ordinary_ids)]
        if sampled and not may_sample_softmax():
            sampled = []
        self.samplers = {size: VocabSampler(counts, always, size, flags.seed) for size in sampled}

    def size(self, step: int) -> int | None:
        """Of this step's sample. None is the whole vocabulary."""
        if step >= self.sampled_steps:
            return None
        size = self.sizes[step * len(self.sizes) // self.sampled_steps]
        return size if size in self.samplers else None

    def draw(self, step: int) -> VocabSample | None:
        size = self.size(step)
        return self.samplers[size].draw(step) if size else None

    def first_steps(self) -> list[int]:
        """The step at which each size of softmax begins. Warm-up compiles the loss for each."""
        return [next(steps) for _, steps in itertools.groupby(range(self.num_steps), self.size)]
