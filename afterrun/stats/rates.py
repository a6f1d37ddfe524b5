"""Estimates of how often something passes."""

from dataclasses import dataclass
from math import comb, sqrt

Z_95 = 1.959963984540054


def pass_at_k(decided: int, passed: int, k: int) -> float | None:
    """The unbiased chance that at least one of k trials passes; None with fewer than k."""
    if decided < k:
        return None
    return 1 - comb(decided - passed, k) / comb(decided, k)


def pass_hat_k(decided: int, passed: int, k: int) -> float | None:
    """The unbiased chance that all of k trials pass; None with fewer than k."""
    if decided < k:
        return None
    return comb(passed, k) / comb(decided, k)


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    value: float
    low: float
    high: float


def wilson(passed: float, graded: float) -> Estimate | None:
    if not graded:
        return None
    rate, square = passed / graded, Z_95**2
    centre = (passed + square / 2) / (graded + square)
    spread = Z_95 * sqrt(passed * (1 - rate) + square / 4) / (graded + square)
    return Estimate(rate, centre - spread if passed else 0.0, centre + spread if rate < 1 else 1.0)
