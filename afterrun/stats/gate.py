"""Whether regression tasks have held, given that a sound agent fails now and then.

Each task has a test of its own, which catches one that broke. One pooled test catches all of them
slipping a little. Both are exact binomial tests against the expected pass rates.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, lgamma, log
from typing import Literal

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


def standing(tally: Tally, among: int) -> Standing:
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
    return at_least(tally.passed, {tally.expected * BROKEN_SHARE: decided}) > MISS_LEVEL


def has_slipped(tallies: Sequence[Tally]) -> bool:
    """Of the planned trials only: those that were added for doubt are no fair sample."""
    trials: Counter[float] = Counter()
    for tally in tallies:
        trials[1 - tally.expected] += tally.passed + tally.failed
    return at_least(sum(tally.failed for tally in tallies), trials) < POOLED_LEVEL


def _is_too_unlikely(tally: Tally, among: int) -> bool:
    chance = at_least(tally.failed, {1 - tally.expected: tally.passed + tally.failed})
    return chance < TASK_LEVEL / among


def at_least(count: int, tries: dict[float, int]) -> float:
    """The chance of so many hits or more, from so many tries at each chance."""
    fewer = [1.0]
    for chance, size in tries.items():
        own = [_exactly(hits, size, chance) for hits in range(min(size + 1, count))]
        fewer = [
            sum(fewer[at] * own[hits - at] for at in range(len(fewer)) if 0 <= hits - at < len(own))
            for hits in range(count)
        ]
    return max(0, 1 - sum(fewer[:count]))


def _exactly(hits: int, size: int, chance: float) -> float:
    if not 0 < chance < 1:
        return float(hits == size * chance)
    ways = lgamma(size + 1) - lgamma(hits + 1) - lgamma(size - hits + 1)
    return exp(ways + hits * log(chance) + (size - hits) * log(1 - chance))
