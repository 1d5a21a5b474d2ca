"""From the two sides' figures to a verdict. A gain is positive where B is the better side."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

ALPHA = 0.01  # the chance that equal sides get a winner
FIRST_LOOK = 3  # pairs of runs before the first verdict
SEEDS = 16  # enough to find a gain of two deviations nine times in ten, with no help from pairing


class Gain(NamedTuple):
    mean: float
    low: float  # its 99% interval
    high: float

    def verdict(self, smallest_gain: float, last_look: bool) -> str:
        if self.low > 0:
            return "better"
        if self.high < 0:
            return "worse"
        # While seeds remain, they may still tell a real loss from none.
        if self.high <= smallest_gain and (last_look or self.low >= -smallest_gain):
            return "no gain"
        return "undecided"


def paired_gain(gains: Sequence[float], budget: int) -> Gain:
    """Student's interval from each seed's gain. The caller looks after each seed up to `budget`,
    so the looks share ALPHA equally (Bonferroni), and it holds wherever the caller stops."""
    from scipy import stats

    looks, mean = max(1, budget - FIRST_LOOK + 1), statistics.fmean(gains)
    margin = float(stats.t.isf(ALPHA / looks / 2, len(gains) - 1) * stats.sem(gains))
    return Gain(mean, mean - margin, mean + margin)


def unpaired_gain(a: Sequence[float], b: Sequence[float]) -> Gain:
    """Welch's interval for B's mean minus A's, for one look at runs that are finished."""
    from scipy import stats

    mean, margin = statistics.fmean(b) - statistics.fmean(a), 0.0
    variances = [statistics.variance(side) / len(side) for side in (a, b)]
    if total := sum(variances):
        freedom = total**2 / (variances[0] ** 2 / (len(a) - 1) + variances[1] ** 2 / (len(b) - 1))
        margin = float(stats.t.isf(ALPHA / 2, freedom)) * math.sqrt(total)
    return Gain(mean, mean - margin, mean + margin)
