"""Pass rates by period or by group, their significant changes, and what else changed then."""

from dataclasses import dataclass, field
from itertools import groupby, pairwise

from afterrun.errors import AfterrunError, suggest
from afterrun.stats.rates import wilson
from afterrun.stats.trends import change_points, rates_differ, total
from afterrun.store import summaries
from afterrun.store.database import Database
from afterrun.store.summaries import COLUMNS, PERIODS, Shift, Tally, TrendQuery, shifts_between

MOST_GROUPS = 50
MOST_PERIODS = 1000
_NEIGHBOURS = 2


@dataclass
class Point:
    key: str | None
    """The period's start, or the group's value."""
    version: str
    graded: int
    passed: int
    unknown: int
    errors: int
    pass_rate: float | None
    low: float | None
    high: float | None


@dataclass
class Change:
    at: str | None
    """The key of the first point after it, or of the group that differs."""
    version: str
    against: str | None
    before: float
    after: float
    also_changed: list[Shift]


@dataclass
class Trend:
    service: str | None
    grader: str
    layer: str | None
    by: str
    points: list[Point]
    changes: list[Change] = field(default_factory=list)
    groups_left_out: int = 0


def trends_of(database: Database, chosen: TrendQuery) -> list[Trend]:
    if chosen.days * {"hour": 24, "day": 1, "week": 1 / 7}.get(chosen.by, 0) > MOST_PERIODS:
        raise AfterrunError(f"that is over {MOST_PERIODS:,} periods. Lower --days, or widen --by.")
    tallies = summaries.tallies(database, chosen)
    for what, name in (("grader", chosen.grader), ("service", chosen.service)):
        if name and not tallies and name not in (known := summaries.known_names(database, what)):
            raise AfterrunError(f"no live grade is of the {what} {name}. {suggest(name, known)}")
    if tallies and chosen.by not in COLUMNS and all(tally.key is None for tally in tallies):
        known = [*PERIODS, *COLUMNS, *summaries.known_names(database, "attribute")]
        raise AfterrunError(
            f"no transcript has the attribute {chosen.by}. {suggest(chosen.by, known)}"
        )
    series = groupby(tallies, lambda tally: (tally.service, tally.grader))
    return [_trend(database, chosen, list(own)) for _, own in series]


def _trend(database: Database, chosen: TrendQuery, tallies: list[Tally]) -> Trend:
    first, left_out = tallies[0], 0
    if chosen.by not in PERIODS:
        left_out = max(0, len(tallies) - MOST_GROUPS)
        by_age = sorted(tallies, key=lambda tally: tally.first_graded_ns)
        versions = list(dict.fromkeys(tally.version for tally in by_age))
        tallies = sorted(tallies, key=lambda tally: -tally.graded)[:MOST_GROUPS]
        # The runs outside an experiment are often the most, and are not its control.
        tallies.sort(key=lambda tally: (versions.index(tally.version), tally.key is None))
    decided = [tally for tally in tallies if tally.graded]
    changes = []
    for before, after in (_levels if chosen.by in PERIODS else _outliers)(decided):
        near = before[-_NEIGHBOURS:], after[:_NEIGHBOURS]
        shifts = shifts_between(
            *(summaries.harness_counts(database, chosen, side) for side in near)
        )
        rates = [passed / graded for passed, graded in map(_total, (before, after))]
        changes.append(
            Change(after[0].key, after[0].version, before[-1].key, rates[0], rates[1], shifts)
        )
    points = list(map(_point, tallies))
    return Trend(first.service, first.grader, first.layer, chosen.by, points, changes, left_out)


def _levels(tallies: list[Tally]) -> list[tuple[list[Tally], list[Tally]]]:
    edges = [0, *change_points([_total([tally]) for tally in tallies]), len(tallies)]
    return list(pairwise(tallies[start:end] for start, end in pairwise(edges)))


def _outliers(tallies: list[Tally]) -> list[tuple[list[Tally], list[Tally]]]:
    """Each group against the first that was graded by the same version."""
    versions = [list(same) for _, same in groupby(tallies, lambda tally: tally.version)]
    return [
        ([largest], [other])
        for largest, *others in versions
        for other in others
        if rates_differ(_total([largest]), _total([other]), len(others))
    ]


def _total(tallies: list[Tally]) -> tuple[int, int]:
    return total([(tally.passed, tally.graded) for tally in tallies])


def _point(t: Tally) -> Point:
    rate = wilson(t.passed, t.graded)
    figures = (rate.value, rate.low, rate.high) if rate else (None, None, None)
    return Point(t.key, t.version, t.graded, t.passed, t.unknown, t.errors, *figures)
