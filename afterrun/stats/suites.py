"""Estimates over tasks. Trials of one task are alike, so the task is the unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, comb, sqrt
from statistics import fmean, harmonic_mean, variance

from afterrun.stats.rates import Z_95, Estimate, wilson

Count = tuple[int, int]
"""How many trials passed, and how many were decided."""

SMALLEST_DIFFERENCE = 0.05
_Z_POWER = 0.842  # four chances in five of seeing a real difference


def mean_of_tasks(shares: Sequence[float], trials: int) -> Estimate | None:
    """Wilson's interval for as many independent trials as would scatter like these tasks.

    That is never fewer than the tasks, nor more than the trials (Korn and Graubard's method).
    """
    if not shares:
        return None
    mean, tasks = fmean(shares), len(shares)
    size = float(tasks)
    if tasks > 1 and 0 < mean < 1:
        # With one more task that always passes or always fails, since a few may miss the odd one.
        scatter = (variance(shares) * (tasks - 1) + mean * (1 - mean)) / tasks
        worth = min(trials, tasks * mean * (1 - mean) / scatter)
        size = max(size, worth * (Z_95 / t_95(tasks - 1)) ** 2)
    found = wilson(mean * size, size)
    return found and Estimate(mean, min(found.low, mean), max(found.high, mean))


@dataclass(frozen=True)
class Paired:
    difference: Estimate
    more_trials: int | None
    """In each run, to see a difference of this size. None if it shows already."""
    more_tasks: int | None
    """Where the tasks disagree so much that more trials of them would not do."""


def paired(before: Sequence[Count], after: Sequence[Count]) -> Paired:
    """A t interval over the tasks' differences, never narrower than the trials' noise alone."""
    shifts = [b[0] / b[1] - a[0] / a[1] for a, b in zip(before, after, strict=True)]
    tasks, mean = len(shifts), fmean(shifts)
    noise = fmean(map(_noise, before, after))
    scatter, t = (variance(shifts), t_95(tasks - 1)) if tasks > 1 else (0, Z_95)
    margin = max(t * sqrt(scatter / tasks), Z_95 * sqrt(noise / tasks))
    difference = Estimate(mean, max(-1, mean - margin), min(1, mean + margin))
    if margin < abs(mean):
        return Paired(difference, None, None)
    sought = max(abs(mean), SMALLEST_DIFFERENCE)
    trials = sum(harmonic_mean([a[1], b[1]]) for a, b in zip(before, after, strict=True))
    # Trials shrink the noise, but not how much the tasks themselves disagree.
    point, disagreement = (t, scatter - noise) if scatter > noise else (Z_95, 0)
    if (room := tasks * (sought / (point + _Z_POWER)) ** 2 - disagreement) > 0:
        return Paired(difference, ceil(trials * max(0.5, noise / room - 1)), None)
    more = max(2, ceil(scatter * ((Z_95 + _Z_POWER) / sought) ** 2) + 2 - tasks)
    return Paired(difference, ceil(more * trials / tasks), more)


def is_sure(before: Count, after: Count) -> bool:
    """Fisher's exact test in the direction seen, at 5%: three of three against none of three."""
    (high, high_size), (low, low_size) = sorted((before, after), key=lambda c: -c[0] / c[1])
    passes = high + low
    ways = sum(comb(high_size, n) * comb(low_size, passes - n) for n in range(high, passes + 1))
    return 20 * ways <= comb(high_size + low_size, passes)


def _noise(before: Count, after: Count) -> float:
    """The variance of a task's difference if nothing changed. A few passes do not make it none."""
    rate = (before[0] + after[0] + 0.5) / (before[1] + after[1] + 1)
    return rate * (1 - rate) * (1 / before[1] + 1 / after[1])


def t_95(freedom: int) -> float:
    """Student's two-sided 95% point, by the Cornish-Fisher expansion where that is close."""
    if freedom <= 4:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    return Z_95 + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3 + 1.59 / freedom**4
