"""Estimates from repeated trials of one task."""

from math import comb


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
