"""Where a pass rate changed by more than chance and its usual wander explain."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import erfc, log, sqrt
from statistics import fmean, median

Count = tuple[float, float]
"""How many passed, and of how many."""

LEVEL = 0.01
_CHI_SQUARE_AT_LEVEL = 6.635
_USUAL_CORRELATION, _AMPLE_CORRELATION = 0.01, 0.025
_TRIMMED_MEAN = 0.65  # of chi-square, without its highest twelfth


def change_points(counts: Sequence[Count]) -> list[int]:
    """The first index of each new level: the partition with the best penalised likelihood."""
    counts = _with_bursts_discounted(counts)
    passed, graded = ([0, *accumulate(count[side] for count in counts)] for side in (0, 1))
    penalty = _dispersion(counts) * (_CHI_SQUARE_AT_LEVEL + 2 * log(max(1, len(counts) - 1)))
    best, starts = [0.0], [0]
    for end in range(1, len(counts) + 1):
        cost, start = min(
            (best[at] + _deviance((passed[end] - passed[at], graded[end] - graded[at])), at)
            for at in range(end)
        )
        best.append(cost + penalty)
        starts.append(start)
    points = [len(counts)]
    while start := starts[points[0]]:
        points.insert(0, start)
    return points[:-1]


def differ(one: Count, other: Count, comparisons: int = 1) -> bool:
    """A likelihood-ratio test, at a level that is shared among the comparisons."""
    return erfc(sqrt(_gain(one, other) / 2)) < LEVEL / comparisons


def total(counts: Sequence[Count]) -> Count:
    return sum(count[0] for count in counts), sum(count[1] for count in counts)


def _with_bursts_discounted(counts: Sequence[Count]) -> list[Count]:
    """Wander that chance hides in periods of the usual size would stand out in a large one."""
    usual = 1 + _USUAL_CORRELATION * median([graded for _, graded in counts] or [0])
    weights = [min(1, usual / (1 + _USUAL_CORRELATION * graded)) for _, graded in counts]
    return [(p * weight, n * weight) for (p, n), weight in zip(counts, weights, strict=True)]


def _dispersion(counts: Sequence[Count]) -> float:
    """From the steps between neighbours, since a real change is only one of those."""
    steps = sorted(_gain(*pair) for pair in pairwise(counts))
    usual = steps[: -1 - len(steps) // 12]
    if not usual:
        return 1
    seen = fmean(usual) / _TRIMMED_MEAN
    # What is beyond chance is measured poorly by a few steps, and so is allowed for amply.
    ample = 1 + max(0, seen - 1) * (1 + 12 / len(usual))
    return max(seen, min(ample, 1 + _AMPLE_CORRELATION * total(counts)[1] / len(counts)))


def _gain(one: Count, other: Count) -> float:
    return max(0, _deviance(total([one, other])) - _deviance(one) - _deviance(other))


def _deviance(count: Count) -> float:
    passed, graded = count
    return -2 * sum(part * log(part / graded) for part in (passed, graded - passed) if part > 0)
