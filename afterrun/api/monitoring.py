"""Reports on production: the status, trends of pass rates, and the overview of traffic."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import groupby, pairwise

from afterrun.api.backups import REPLACED_PREFIX
from afterrun.errors import AfterrunError, suggest
from afterrun.model.findings import RisingFinding
from afterrun.model.values import pluralize
from afterrun.pipeline.backlog import BEHIND_SECONDS
from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.project.settings import Project
from afterrun.project.yaml_files import short_path
from afterrun.stats.rates import wilson
from afterrun.stats.trends import change_points, rates_differ, total
from afterrun.store import summaries
from afterrun.store.database import Database
from afterrun.store.releases import Release, find_releases
from afterrun.store.runs import UnseenHarness
from afterrun.store.summaries import (
    COLUMNS,
    PERIODS,
    Count,
    Refusal,
    ServiceOverview,
    Shift,
    Tally,
    TrafficExtent,
    TrendQuery,
    Volume,
    shifts_between,
)

OVERDUE_SECONDS = 120
"""How long a lake's traces may take from a collector to `afterrun grade` before that is a fault."""
PERIOD_OF_DAYS = {1: "hour", 7: "day", 30: "day", 90: "day", 365: "week"}
"""The lengths of time that the overview page offers, and the period of a point in each."""

_MAX_GROUPS = 50
_MAX_PERIODS = 1000
# How many points on each side of a change are searched for what else changed.
_NEIGHBOURS = 2
_DISTINCT_REASONS = 50
_RESULTS = ("labels", "trials")


@dataclass
class Status:
    """What `afterrun status` prints. It answers the question "why do I see nothing?"."""

    server: str | None
    """The server's URL, if one is running."""
    graders: list[str]
    problems: list[str]
    waiting_traces: int
    services: list[ServiceOverview]
    refusals: list[Refusal]
    undecided_grades: list[Count]
    judges: JudgeStatus
    unseen_harnesses: list[UnseenHarness]
    lake: str | None = None
    retention: str | None = None
    rising_findings: list[RisingFinding] = field(default_factory=list)
    seconds_behind: float = 0
    """How long the oldest trace that is ready to be graded has waited."""


def store_problems(project: Project, database: Database, waiting_since: float | None) -> list[str]:
    """Return warnings about a lake that nothing grades, and about copies that `forget` misses."""
    if not database.lake_url:
        return [
            f"{short_path(folder)} holds the store that `restore` replaced, and `forget` does not "
            "reach it. Delete it once you have checked."
            for folder in sorted(project.data_dir.glob(f"{REPLACED_PREFIX}*"))
        ]
    problems = []
    if waiting_since and time.time() - waiting_since > OVERDUE_SECONDS:
        problems.append(
            f"Traces have waited for over {OVERDUE_SECONDS // 60} minutes. Check that one "
            "`afterrun grade --watch` is running, and keeps up."
        )
    if (file := project.database_path).exists():
        problems.append(
            f"{short_path(file)} is not in use, and `forget` does not reach it. Copy it to the "
            "lake with `afterrun migrate`, if you have not yet, and then delete it."
        )
    return problems


def describe_lag(traces: int, seconds: float) -> str | None:
    """Say how far grading is behind, unless it keeps up."""
    if seconds < BEHIND_SECONDS:
        return None
    behind = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
    return f"Grading is {behind} behind, with {pluralize(traces, 'trace')} stored and waiting."


def describe_retention(days: float | None, keeps: Container[str]) -> str | None:
    if days is None:
        return None
    fates = [f"{what} are {'kept' if what in keeps else 'deleted too'}" for what in _RESULTS]
    return f"traces are deleted after {days:g} days; {', '.join(fates)}"


class RefusalLog:
    """Counts the server's refusals by reason.

    It counts in memory and writes only when asked, so that a flood of bad requests stays cheap.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def note(self, reason: str, count: int) -> None:
        with self._lock:
            if reason in self._counts or len(self._counts) < _DISTINCT_REASONS:
                self._counts[reason] += count

    def write(self, redact: Callable[[str], str]) -> None:
        """Add the counts to the store, with their reasons redacted, and start again from zero."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if counts:
            redacted = {redact(reason): count for reason, count in counts.items()}
            summaries.record_refusals(self._database, redacted, time.time())


@dataclass
class Point:
    """The grades of one grader version in one period or group, with a 95% Wilson interval."""

    key: str | None
    """The start of the period, or the value that the group shares."""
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
    """A significant difference in pass rate, and what else changed along with it."""

    at: str | None
    """The key of the first point after the change, or of the group that differs."""
    version: str
    against: str | None
    """The key of the last point before the change, or of the group that it is compared with."""
    before: float
    after: float
    also_changed: list[Shift]


@dataclass
class Trend:
    """One grader's pass rate in one service, by period or by group."""

    service: str | None
    grader: str
    layer: str | None
    by: str
    points: list[Point]
    changes: list[Change] = field(default_factory=list)
    groups_left_out: int = 0


def compute_trends(database: Database, chosen: TrendQuery) -> list[Trend]:
    """Return a trend for each service and grader. Raises if the query names something unknown."""
    if chosen.days * {"hour": 24, "day": 1, "week": 1 / 7}.get(chosen.by, 0) > _MAX_PERIODS:
        raise AfterrunError(f"that is over {_MAX_PERIODS:,} periods. Lower --days, or widen --by.")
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
        left_out = max(0, len(tallies) - _MAX_GROUPS)
        by_age = sorted(tallies, key=lambda tally: tally.first_graded_ns)
        versions = list(dict.fromkeys(tally.version for tally in by_age))
        tallies = sorted(tallies, key=lambda tally: -tally.graded)[:_MAX_GROUPS]
        # Runs with no value go last. They are often the largest group, but are no experiment's
        # control.
        tallies.sort(key=lambda tally: (versions.index(tally.version), tally.key is None))
    decided = [tally for tally in tallies if tally.graded]
    changes = []
    for before, after in (_adjacent_levels if chosen.by in PERIODS else _outliers)(decided):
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


def _adjacent_levels(tallies: list[Tally]) -> list[tuple[list[Tally], list[Tally]]]:
    """Split the periods at their change points, and pair each stretch with the next."""
    edges = [0, *change_points([_total([tally]) for tally in tallies]), len(tallies)]
    return list(pairwise(tallies[start:end] for start, end in pairwise(edges)))


def _outliers(tallies: list[Tally]) -> list[tuple[list[Tally], list[Tally]]]:
    """Pair each group that differs significantly with the first group of its grader version."""
    versions = [list(same) for _, same in groupby(tallies, lambda tally: tally.version)]
    return [
        ([largest], [other])
        for largest, *others in versions
        for other in others
        if rates_differ(_total([largest]), _total([other]), len(others))
    ]


def _total(tallies: list[Tally]) -> tuple[float, float]:
    return total([(tally.passed, tally.graded) for tally in tallies])


def _point(t: Tally) -> Point:
    rate = wilson(t.passed, t.graded)
    figures = (rate.value, rate.low, rate.high) if rate else (None, None, None)
    return Point(t.key, t.version, t.graded, t.passed, t.unknown, t.errors, *figures)


@dataclass
class Traffic:
    """The figures of the overview page."""

    extent: TrafficExtent
    days: int
    """How many days are shown, counted back from the latest transcript."""
    period: str
    since: datetime | None
    volumes: list[Volume]
    untimed: int
    """How many transcripts have no time, as in chat logs. They count whatever `days` is."""
    trends: list[Trend]
    totals: list[Trend]
    """Trends whose points add up to the totals. They include the grades that have no time."""
    releases: list[tuple[Release, list[Shift]]]


def compute_traffic(database: Database, service: str | None, days: int | None) -> Traffic:
    """Return the traffic of one service, or of all.

    By default it covers 30 days, or one day by the hour if the project is younger than that.
    """
    extent = summaries.extent(database, service)
    age = extent.latest - extent.first if extent.first and extent.latest else timedelta()
    days = days or (1 if age < timedelta(1) else 30)
    if days not in PERIOD_OF_DAYS:
        raise AfterrunError(f"days is one of {', '.join(map(str, PERIOD_OF_DAYS))}. Choose one.")
    period, since = PERIOD_OF_DAYS[days], extent.latest and extent.latest - timedelta(days)
    releases = find_releases(database, service, since)
    volumes = summaries.volumes(database, service, since, period)
    untimed = sum(volume.transcripts for volume in volumes if not volume.start)
    trends = _trends_if_graded(database, TrendQuery(period, days, service)) if since else []
    return Traffic(
        *(extent, days, period, since, volumes, untimed, trends),
        # Grouping by model keeps the untimed grades, as any grouping but time or service would.
        _trends_if_graded(database, TrendQuery("model", days, service)) if untimed else trends,
        [(release, _release_shifts(release)) for release in releases],
    )


def _trends_if_graded(database: Database, chosen: TrendQuery) -> list[Trend]:
    try:
        return compute_trends(database, chosen)
    except AfterrunError:  # nothing of this service is graded yet
        return []


def _release_shifts(release: Release) -> list[Shift]:
    old, new = release.before, release.after
    return [Shift(p, old.get(p), new.get(p)) for p in old | new if old.get(p) != new.get(p)]
