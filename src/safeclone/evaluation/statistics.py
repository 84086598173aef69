"""Exact (Clopper-Pearson) confidence bounds on a violation rate."""

import math

import scipy

from safeclone.errors import InputError


def upper_bound(violating: int, episodes: int, confidence: float = 0.95) -> float:
    """The one-sided bound: a higher true rate would rarely give so few violating episodes."""
    _check(violating, episodes, confidence)
    if violating == episodes:
        return 1.0
    return float(scipy.special.betaincinv(violating + 1, episodes - violating, confidence))


def interval(violating: int, episodes: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided interval, with half of the remaining probability on each side."""
    _check(violating, episodes, confidence)
    one_sided = (1 + confidence) / 2
    high = upper_bound(violating, episodes, one_sided)
    return 1 - upper_bound(episodes - violating, episodes, one_sided), high


def _check(violating: int, episodes: int, confidence: float) -> None:
    if not (0 <= violating <= episodes and 0 < confidence < 1):
        raise InputError(
            "A bound needs 0 <= violating <= episodes and 0 < confidence < 1, not "
            f"{violating} of {episodes} at {confidence}."
        )


def percent_at_most(bound: float) -> str:
    """An upper bound as a percentage of two digits, rounded up so that it still holds."""
    if bound <= 0:
        return "0%"
    unit = 10.0 ** (math.floor(math.log10(100 * bound)) - 1)
    rounded = math.ceil(round(100 * bound / unit, 9)) * unit
    return f"{rounded:.10f}".rstrip("0").rstrip(".") + "%"
