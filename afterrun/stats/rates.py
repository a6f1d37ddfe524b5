"""Pass rates: estimating one, comparing two runs, and the tests behind the regression gate.

Trials of one task are correlated, so an estimate for a suite takes the task as its unit.

The gate allows for a sound agent failing now and then. Each task has a test of its own, which
catches one that broke, and one pooled test catches all of them slipping a little. Both are exact
binomial tests against the expected pass rates.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, comb, exp, lgamma, log, sqrt
from statistics import fmean, harmonic_mean, variance
from typing import Literal

Z_95 = 1.959963984540054

Count = tuple[int, int]
"""How many trials passed, and how many were decided."""

SMALLEST_DIFFERENCE = 0.05
_Z_POWER = 0.842  # gives an 80% chance of seeing a real difference

FIRST_TRIALS = MORE_TRIALS = 3
MOST_TRIALS = 15
TASK_LEVEL, POOLED_LEVEL = 0.015, 0.02
"""The highest chance of a false alarm in one test: for all tasks together, and for the pool."""
BROKEN_SHARE = 0.32
"""A broken task passes at this share of its expected rate: 30% for 95%."""
MISS_LEVEL = 0.03
"""A task gets more trials while a broken one would do as well more often than this."""

Standing = Literal["holds", "failed", "undecided"]


@dataclass(frozen=True)
class Estimate:
    """An estimated value with its 95% interval."""

    value: float
    low: float
    high: float


def wilson(passed: float, graded: float) -> Estimate | None:
    """Return a pass rate with Wilson's score interval, or None if nothing was graded."""
    if not graded:
        return None
    rate, square = passed / graded, Z_95**2
    centre = (passed + square / 2) / (graded + square)
    spread = Z_95 * sqrt(passed * (1 - rate) + square / 4) / (graded + square)
    return Estimate(rate, centre - spread if passed else 0.0, centre + spread if rate < 1 else 1.0)


def pass_at_k(decided: int, passed: int, k: int) -> float | None:
    """Estimate, without bias, the chance that at least one of k trials passes.

    Return None if fewer than k trials were decided.
    """
    if decided < k:
        return None
    return 1 - comb(decided - passed, k) / comb(decided, k)


def pass_hat_k(decided: int, passed: int, k: int) -> float | None:
    """Estimate, without bias, the chance that all of k trials pass.

    Return None if fewer than k trials were decided.
    """
    if decided < k:
        return None
    return comb(passed, k) / comb(decided, k)


def mean_of_tasks(shares: Sequence[float], trials: int) -> Estimate | None:
    """Return the mean of the tasks' pass rates, with an interval that allows for their spread.

    It is Wilson's interval for an effective number of independent trials, which is at least the
    number of tasks and at most that of the trials (Korn and Graubard's method).
    """
    if not shares:
        return None
    mean, tasks = fmean(shares), len(shares)
    size = float(tasks)
    if tasks > 1 and 0 < mean < 1:
        # Count one more task that always passes or always fails, since a small sample may have
        # missed such a task.
        spread = (variance(shares) * (tasks - 1) + mean * (1 - mean)) / tasks
        effective = min(trials, tasks * mean * (1 - mean) / spread)
        size = max(size, effective * (Z_95 / t_95(tasks - 1)) ** 2)
    found = wilson(mean * size, size)
    return found and Estimate(mean, min(found.low, mean), max(found.high, mean))


def t_95(degrees: int) -> float:
    """Return the two-sided 95% critical value of Student's t distribution.

    Above four degrees of freedom, the Cornish-Fisher expansion is close enough.
    """
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    return Z_95 + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3 + 1.59 / degrees**4


@dataclass(frozen=True)
class PairedComparison:
    """The change in pass rate between two runs of the same tasks."""

    difference: Estimate
    more_trials: int | None
    """How many more trials each run needs to show a difference of this size. None if it shows."""
    more_tasks: int | None
    """How many more tasks are needed, if these disagree so much that more trials would not do."""


def compare_paired(before: Sequence[Count], after: Sequence[Count]) -> PairedComparison:
    """Compare two runs, given the counts of each task in the same order.

    The interval is a t interval over the tasks' differences, and is never narrower than the noise
    of the trials alone would make it.
    """
    shifts = [b[0] / b[1] - a[0] / a[1] for a, b in zip(before, after, strict=True)]
    tasks, mean = len(shifts), fmean(shifts)
    noise = fmean(map(_noise, before, after))
    spread, t = (variance(shifts), t_95(tasks - 1)) if tasks > 1 else (0, Z_95)
    margin = max(t * sqrt(spread / tasks), Z_95 * sqrt(noise / tasks))
    difference = Estimate(mean, max(-1, mean - margin), min(1, mean + margin))
    if margin < abs(mean):
        return PairedComparison(difference, None, None)
    sought = max(abs(mean), SMALLEST_DIFFERENCE)
    trials = sum(harmonic_mean([a[1], b[1]]) for a, b in zip(before, after, strict=True))
    # Trials shrink the noise, but not how much the tasks themselves disagree.
    critical, disagreement = (t, spread - noise) if spread > noise else (Z_95, 0)
    if (room := tasks * (sought / (critical + _Z_POWER)) ** 2 - disagreement) > 0:
        return PairedComparison(difference, ceil(trials * max(0.5, noise / room - 1)), None)
    more = max(2, ceil(spread * ((Z_95 + _Z_POWER) / sought) ** 2) + 2 - tasks)
    return PairedComparison(difference, ceil(more * trials / tasks), more)


def _noise(before: Count, after: Count) -> float:
    """Return the variance of a task's difference if nothing changed.

    The rate is smoothed, so that a few passes in a row do not make the variance zero.
    """
    rate = (before[0] + after[0] + 0.5) / (before[1] + after[1] + 1)
    return rate * (1 - rate) * (1 / before[1] + 1 / after[1])


def is_significant(before: Count, after: Count) -> bool:
    """Return whether one task's pass rate changed, by Fisher's one-sided exact test at 5%.

    Three passes of three against none of three is just enough.
    """
    (high, high_size), (low, low_size) = sorted((before, after), key=lambda c: -c[0] / c[1])
    passes = high + low
    ways = sum(comb(high_size, n) * comb(low_size, passes - n) for n in range(high, passes + 1))
    return 20 * ways <= comb(high_size + low_size, passes)


@dataclass(frozen=True)
class Tally:
    """One task's trials in a run, as the gate counts them."""

    expected: float
    """The pass rate of a sound agent."""
    trials: int
    """All trials, including those that were not decided, or were planned and never ran."""
    passed: int
    failed: int
    is_cut_short: bool = False


def gate_standing(tally: Tally, among: int) -> Standing:
    """Return whether a task holds, has failed or is undecided, as one of `among` tested tasks."""
    if _is_too_unlikely(tally, among):
        return "failed"
    if 2 * (tally.passed + tally.failed) < tally.trials:
        return "undecided"
    if tally.passed:
        return "holds"
    return "undecided" if tally.is_cut_short else "failed"


def is_doubtful(tally: Tally, among: int) -> bool:
    """Return whether a task needs more trials, as its results fit a sound or a broken task."""
    decided = tally.passed + tally.failed
    if tally.trials >= MOST_TRIALS or 2 * decided < tally.trials or _is_too_unlikely(tally, among):
        return False
    return chance_of_at_least(tally.passed, {tally.expected * BROKEN_SHARE: decided}) > MISS_LEVEL


def has_slipped(tallies: Sequence[Tally]) -> bool:
    """Return whether the tasks together failed more often than chance explains.

    Pass only the planned trials. Those that were added for doubtful tasks are not a fair sample.
    """
    trials: Counter[float] = Counter()
    for tally in tallies:
        trials[1 - tally.expected] += tally.passed + tally.failed
    return chance_of_at_least(sum(tally.failed for tally in tallies), trials) < POOLED_LEVEL


def _is_too_unlikely(tally: Tally, among: int) -> bool:
    chance = chance_of_at_least(tally.failed, {1 - tally.expected: tally.passed + tally.failed})
    return chance < TASK_LEVEL / among


def chance_of_at_least(count: int, tries: dict[float, int]) -> float:
    """Return the chance of at least `count` hits. `tries` maps a hit's chance to its tries."""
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
