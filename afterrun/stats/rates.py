"""Estimates of how often something passes.

Estimates over tasks. Trials of one task are alike, so the task is the unit.

Whether regression tasks have held, given that a sound agent fails now and then.

Each task has a test of its own, which catches one that broke. One pooled test catches all of them
slipping a little. Both are exact binomial tests against the expected pass rates.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, comb, exp, lgamma, log, sqrt
from statistics import fmean, harmonic_mean, variance
from typing import Literal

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
class PairedComparison:
    difference: Estimate
    more_trials: int | None
    """In each run, to see a difference of this size. None if it shows already."""
    more_tasks: int | None
    """Where the tasks disagree so much that more trials of them would not do."""


def compare_paired(before: Sequence[Count], after: Sequence[Count]) -> PairedComparison:
    """A t interval over the tasks' differences, never narrower than the trials' noise alone."""
    shifts = [b[0] / b[1] - a[0] / a[1] for a, b in zip(before, after, strict=True)]
    tasks, mean = len(shifts), fmean(shifts)
    noise = fmean(map(_noise, before, after))
    scatter, t = (variance(shifts), t_95(tasks - 1)) if tasks > 1 else (0, Z_95)
    margin = max(t * sqrt(scatter / tasks), Z_95 * sqrt(noise / tasks))
    difference = Estimate(mean, max(-1, mean - margin), min(1, mean + margin))
    if margin < abs(mean):
        return PairedComparison(difference, None, None)
    sought = max(abs(mean), SMALLEST_DIFFERENCE)
    trials = sum(harmonic_mean([a[1], b[1]]) for a, b in zip(before, after, strict=True))
    # Trials shrink the noise, but not how much the tasks themselves disagree.
    point, disagreement = (t, scatter - noise) if scatter > noise else (Z_95, 0)
    if (room := tasks * (sought / (point + _Z_POWER)) ** 2 - disagreement) > 0:
        return PairedComparison(difference, ceil(trials * max(0.5, noise / room - 1)), None)
    more = max(2, ceil(scatter * ((Z_95 + _Z_POWER) / sought) ** 2) + 2 - tasks)
    return PairedComparison(difference, ceil(more * trials / tasks), more)


def is_significant(before: Count, after: Count) -> bool:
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


FIRST_TRIALS = MORE_TRIALS = 3
MOST_TRIALS = 15
TASK_LEVEL, POOLED_LEVEL = 0.015, 0.02
"""The most chance of a false alarm in one look: for all tasks together, and for the pool."""
BROKEN_SHARE = 0.32
"""A broken task passes at this share of its expected rate: 30% for 95%."""
MISS_LEVEL = 0.03

Standing = Literal["holds", "failed", "undecided"]


@dataclass(frozen=True)
class Tally:
    expected: float
    trials: int
    """With those that were not decided, or were planned and never ran."""
    passed: int
    failed: int
    is_cut_short: bool = False


def gate_standing(tally: Tally, among: int) -> Standing:
    """`among` is how many tasks are being tested."""
    if _is_too_unlikely(tally, among):
        return "failed"
    if 2 * (tally.passed + tally.failed) < tally.trials:
        return "undecided"
    if tally.passed:
        return "holds"
    return "undecided" if tally.is_cut_short else "failed"


def is_doubtful(tally: Tally, among: int) -> bool:
    """Whether its trials could well be a sound task's, and a broken one's too."""
    decided = tally.passed + tally.failed
    if tally.trials >= MOST_TRIALS or 2 * decided < tally.trials or _is_too_unlikely(tally, among):
        return False
    return chance_of_at_least(tally.passed, {tally.expected * BROKEN_SHARE: decided}) > MISS_LEVEL


def has_slipped(tallies: Sequence[Tally]) -> bool:
    """Of the planned trials only: those that were added for doubt are no fair sample."""
    trials: Counter[float] = Counter()
    for tally in tallies:
        trials[1 - tally.expected] += tally.passed + tally.failed
    return chance_of_at_least(sum(tally.failed for tally in tallies), trials) < POOLED_LEVEL


def _is_too_unlikely(tally: Tally, among: int) -> bool:
    chance = chance_of_at_least(tally.failed, {1 - tally.expected: tally.passed + tally.failed})
    return chance < TASK_LEVEL / among


def chance_of_at_least(count: int, tries: dict[float, int]) -> float:
    """The chance of so many hits or more, from so many tries at each chance."""
    fewer = [1.0]
    for chance, size in tries.items():
        own = [_chance_of_exactly(hits, size, chance) for hits in range(min(size + 1, count))]
        fewer = [
            sum(fewer[at] * own[hits - at] for at in range(len(fewer)) if 0 <= hits - at < len(own))
            for hits in range(count)
        ]
    return max(0, 1 - sum(fewer[:count]))


def _chance_of_exactly(hits: int, size: int, chance: float) -> float:
    if not 0 < chance < 1:
        return float(hits == size * chance)
    ways = lgamma(size + 1) - lgamma(hits + 1) - lgamma(size - hits + 1)
    return exp(ways + hits * log(chance) + (size - hits) * log(1 - chance))
