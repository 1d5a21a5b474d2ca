"""Student's t distribution, for comparing runs and for the interval of a prediction."""

import math

import numpy as np


def t_tail(t: float, freedom: float) -> float:
    """P(|T| > t) for Student's T. In the angle atan(T / sqrt(freedom)), its density is simple."""

    def area(start: float) -> float:
        angles = np.linspace(start, math.pi / 2, 20_001)
        return float(np.trapezoid(np.cos(angles) ** (freedom - 1), angles))

    return area(math.atan(abs(t) / math.sqrt(freedom))) / area(0)


def t_quantile(tail: float, freedom: float) -> float:
    """The t whose two tails hold that much."""
    low, high = 0.0, 1e3
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if t_tail(middle, freedom) > tail else (low, middle)
    return high
