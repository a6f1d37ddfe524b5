"""Aggregates live traffic for `status`, trends, alerts and the overview page.

It tells what has arrived or was refused, how much traffic there was, and how grades moved.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from afterrun.model.grading import LABEL
from afterrun.model.values import parse_json
from afterrun.stats.trends import rates_differ
from afterrun.store import totals
from afterrun.store.database import Database
from afterrun.store.hours import HOUR, UNTIMED
from afterrun.store.rows import Row
from afterrun.store.totals import Hourly

_MAX_REFUSALS = 20

LIVE = "source = 'live' AND {hours}"
OF_SERVICE = "($1::VARCHAR IS NULL OR service = $1)"
_HOUR_START = f"make_timestamp(nullif(hour, {UNTIMED}) * {3600 * 10**6})"
# One trace from a clock that is years ahead must not hide the rest.
_IS_DUE = "source = 'live' AND NOT is_outlived AND latest < now() + INTERVAL 1 DAY"

STORED_TRANSCRIPTS = Hourly(
    f"SELECT {HOUR} AS hour, source, service, harness, id IN (FROM internal.outlived) AS"
    " is_outlived, count(*) AS count, min(started_at) AS first, max(started_at) AS latest"
    " FROM internal.transcripts WHERE {hours} GROUP BY ALL"
)
STORED_GRADES = Hourly(
    f"SELECT {HOUR} AS hour, source, service, grader, transcript_id IN (FROM internal.outlived) AS"
    " is_outlived, count(*) AS count, max(started_at) AS latest"
    " FROM internal.grades WHERE {hours} GROUP BY ALL"
)
# A late verdict saves all of a transcript's grades again, so they may be in a later range than it.
_OWNERS = """(
    SELECT *, true AS is_own FROM internal.traffic WHERE {hours} UNION ALL
    SELECT *, false FROM internal.traffic WHERE {earlier} AND id IN (
        SELECT transcript_id FROM internal.grades WHERE {hours}
        AND transcript_id NOT IN (SELECT id FROM internal.transcripts WHERE {hours})))"""
# A join on the ids' hashes takes half the time of one on the ids.
TRAFFIC = Hourly(
    f"""SELECT {HOUR} AS hour, service, harness, model, any_value(harness_parts) AS parts,
        count(*) FILTER (is_own) AS transcripts, count(has_failed) AS decided,
        count(*) FILTER (has_failed) AS failed, count(cost_usd) FILTER (is_own) AS priced,
        sum(cost_usd) FILTER (is_own) AS cost_usd
    FROM {_OWNERS} LEFT JOIN (
        SELECT hash(transcript_id) AS key, bool_or(verdict = 'fail') AS has_failed
        FROM internal.grades WHERE {LIVE} AND verdict IN ('pass', 'fail') GROUP BY ALL
    ) ON key = hash(id)
    WHERE source = 'live' GROUP BY ALL"""
)

PERIODS = ("hour", "day", "week")
COLUMNS = ("harness", "model", "service", "user_id", "session_id")

_MIN_TRANSCRIPTS_BEFORE_DROP = 100
_DETAILS = "SELECT id, model, user_id, session_id, attributes, harness_parts"
_LIVE_GRADES_WITH_HARNESS = (
    f"FROM internal.traffic_grades JOIN ({_DETAILS} FROM internal.transcripts)"
    " ON id = transcript_id WHERE source = 'live'"
)

HarnessCounts = Counter[tuple[tuple[str, str], ...]]
"""How many transcripts had each combination of model and parts of the harness."""

_MIN_SHIFT = 0.25


@dataclass
class Count:
    """A message, and how often it occurred."""

    what: str
    count: int


@dataclass
class ServiceOverview:
    service: str | None
    spans: int
    log_records: int
    last_received: datetime
    transcripts: int
    dialects: list[str]
    warnings: list[Count]


@dataclass
class Refusal:
    """A reason for which incoming data was refused, with how often and when last."""

    reason: str
    count: int
    last_at: datetime


def services(database: Database) -> list[ServiceOverview]:
    """Summarise what has arrived from each service."""
    rows = database.rows(
        """
        WITH raw AS (
            SELECT service, count(*) FILTER (is_span) AS spans,
                count(*) FILTER (NOT is_span) AS log_records,
                to_timestamp(max(received_at)) AS last_received
            FROM (SELECT service, received_at, true AS is_span FROM internal.unique_spans
                  UNION ALL SELECT service, min(received_at), false FROM internal.logs
                  GROUP BY service, digest)
            GROUP BY ALL
        ), made AS (
            SELECT service, sum(count)::BIGINT AS transcripts,
                list_sort(list_distinct(flatten(list(dialects)))) AS dialects
            FROM (SELECT service, dialects, count(*) AS count FROM internal.transcripts
                  WHERE recorded GROUP BY ALL)
            GROUP BY service
        ), warned AS (
            SELECT service, max_by({what: what, count: count}, count, 5) AS warnings
            FROM (SELECT service, what, count(*) AS count
                  FROM (SELECT service, unnest(warnings) AS what FROM internal.transcripts
                        WHERE recorded) GROUP BY ALL)
            GROUP BY service
        )
        SELECT raw.*, coalesce(transcripts, 0) AS transcripts,
            coalesce(dialects, []) AS dialects, coalesce(warnings, []) AS warnings
        FROM raw LEFT JOIN made ON raw.service IS NOT DISTINCT FROM made.service
            LEFT JOIN warned ON raw.service IS NOT DISTINCT FROM warned.service
        ORDER BY raw.service
        """
    )
    for row in rows:
        row["warnings"] = [Count(**warning) for warning in row["warnings"]]
    return [ServiceOverview(**row) for row in rows]


def undecided_grades(database: Database) -> list[Count]:
    """List the live graders that most often gave `unknown` or `error`, with their usual reason."""
    rows = database.rows(
        "SELECT grader || ' gave ' || verdict || ': ' || mode(reason) AS what, count(*) AS count"
        " FROM internal.grades WHERE source = 'live' AND verdict IN ('unknown', 'error')"
        " GROUP BY grader, verdict ORDER BY count DESC LIMIT 10"
    )
    return [Count(**row) for row in rows]


def row_counts(database: Database) -> dict[str, int]:
    """Count the rows of the main views."""
    views = ("spans", "transcripts", "grades", "trials")
    return {view: database.rows(f"SELECT count(*) AS n FROM {view}")[0]["n"] for view in views}


def refusals(database: Database) -> list[Refusal]:
    """List why incoming data was refused in the last week, the latest reason first."""
    rows = database.rows(
        "SELECT reason, sum(count)::BIGINT AS count, to_timestamp(max(noted_at)) AS last_at"
        " FROM internal.refusals WHERE noted_at > epoch(now()) - 7 * 86400"
        " GROUP BY ALL ORDER BY last_at DESC LIMIT ?",
        _MAX_REFUSALS,
    )
    return [Refusal(**row) for row in rows]


def record_refusals(database: Database, counts: Mapping[str, int], now: float) -> None:
    """Store counts of refusals by reason, and delete those older than a week."""
    with database.writing() as tables:
        old = "SELECT DISTINCT noted_at FROM internal.refusals WHERE noted_at < ? - 7 * 86400"
        tables.delete("refusals", "noted_at", tables.columns(old, now)["noted_at"])
        rows = [{"noted_at": now, "reason": reason, "count": n} for reason, n in counts.items()]
        tables.insert("refusals", rows)


@dataclass
class TrafficExtent:
    """How many transcripts there are, and the range of time that the live ones cover."""

    live: int
    trials: int
    first: datetime | None
    latest: datetime | None


@dataclass
class Volume:
    """The amount and cost of live traffic in one period."""

    start: datetime | None
    """When the period starts. None for transcripts with no time, such as those of chat logs."""
    transcripts: int
    decided: int
    """How many transcripts a grader or a label passed or failed."""
    failed: int
    priced: int
    cost_usd: float | None


def extent(database: Database, service: str | None) -> TrafficExtent:
    [row] = totals.rows(
        database,
        STORED_TRANSCRIPTS,
        "SELECT coalesce(sum(count) FILTER (source = 'live'), 0)::BIGINT AS live,"
        " coalesce(sum(count) FILTER (source = 'trial'), 0)::BIGINT AS trials,"
        " min(first) FILTER (is_due) AS first, max(latest) FILTER (is_due) AS latest"
        f" FROM (SELECT *, {_IS_DUE} AS is_due FROM hourly)"
        f" WHERE NOT is_outlived AND {OF_SERVICE}",
        service,
    )
    return TrafficExtent(**row)


def volumes(
    database: Database, service: str | None, since: datetime | None, period: str
) -> list[Volume]:
    """Count the live transcripts and their cost in each hour, day or week."""
    query = (
        f"SELECT date_trunc($2, {_HOUR_START}) AS start, sum(cost_usd) AS cost_usd,"
        f" {_sums('transcripts', 'decided', 'failed', 'priced')}"
        f" FROM hourly WHERE {OF_SERVICE} GROUP BY ALL ORDER BY start"
    )
    rows = totals.rows(database, TRAFFIC, query, service, period, since=since)
    for row in rows:
        row["start"] = row["start"] and row["start"].replace(tzinfo=UTC)
    return [Volume(**row) for row in rows]


def _sums(*columns: str) -> str:
    return ", ".join(f"sum({column})::BIGINT AS {column}" for column in columns)


@dataclass(frozen=True)
class TrendQuery:
    """Selects the grades of a trend, and says how to group them."""

    by: str
    """One of PERIODS, one of COLUMNS, or the name of an attribute."""
    days: float
    """How far back to look from the latest grade."""
    service: str | None = None
    grader: str | None = None
    """None selects every grader except labels, which are not a fair sample of traffic."""


# The grades of the service $1 and the grader $2, either of which may be NULL.
_CHOSEN = (
    f"{OF_SERVICE} AND coalesce(grader = $2::VARCHAR,"
    f" grader <> '{LABEL}' AND NOT starts_with(grader, '{LABEL}:'))"
)
_VERDICTS = (
    "any_value(layer) AS layer, count(*) FILTER (verdict IN ('pass', 'fail')) AS graded,"
    " count(*) FILTER (verdict = 'pass') AS passed,"
    " count(*) FILTER (verdict = 'unknown') AS unknown,"
    " count(*) FILTER (verdict = 'error') AS errors, min(graded_ns) AS first_graded_ns,"
    " min(started_at) AS first"
)
_HARNESSES = "model, harness_parts, count(*) AS count"


@dataclass
class Tally:
    """The counts of verdicts for one grader version in one period or group."""

    service: str | None
    grader: str
    layer: str | None
    version: str
    key: str | None
    graded: int
    passed: int
    unknown: int
    errors: int
    first_graded_ns: int


def tallies(database: Database, chosen: TrendQuery) -> list[Tally]:
    """Count the verdicts in each group. Periods come in order of time."""
    found = _trend_rows(
        database,
        chosen,
        _VERDICTS,
        "SELECT service, grader, any_value(layer) AS layer, grader_version AS version, key,"
        f" {_sums('graded', 'passed', 'unknown', 'errors')},"
        " min(first_graded_ns) AS first_graded_ns FROM chosen"
        " GROUP BY service, grader, version, key"
        " ORDER BY service, grader, key, min(first), first_graded_ns",
    )
    return [Tally(**row) for row in found]


def harness_counts(database: Database, chosen: TrendQuery, among: list[Tally]) -> HarnessCounts:
    """Count the harnesses behind some tallies, which must be of one service and grader."""
    found = _trend_rows(
        database,
        chosen,
        _HARNESSES,
        f"SELECT model, harness_parts, grader_version, {_sums('count')} FROM chosen"
        " WHERE service IS NOT DISTINCT FROM $3 AND grader = $4"
        " AND list_contains($5::VARCHAR[], grader_version || ' ' || coalesce(key, ''))"
        " GROUP BY ALL",
        among[0].service,
        among[0].grader,
        [f"{tally.version} {tally.key or ''}" for tally in among],
    )
    return _harnesses_in(found)


def _trend_rows(
    database: Database, chosen: TrendQuery, figures: str, query: str, *parameters: object
) -> list[Row]:
    """Run a query on `chosen`, which has these figures of a trend's grades by hour and `key`."""
    by, names = chosen.by, (chosen.service, chosen.grader)
    latest = f"SELECT max(latest) AS latest FROM hourly WHERE {_IS_DUE} AND {_CHOSEN}"
    [found] = totals.rows(database, STORED_GRADES, latest, *names)
    if by in PERIODS and not found["latest"]:
        return []
    since = found["latest"] and _days_before(found["latest"], chosen.days)
    value, key, where = "NULL::VARCHAR", "value", _CHOSEN
    pointer: tuple[str, ...] = ()
    if by in PERIODS:
        key = f"strftime(date_trunc('{by}', {_HOUR_START}), '%Y-%m-%dT%H:%M:%SZ')"
        where += f" AND hour <> {UNTIMED}"
    elif by in COLUMNS:
        value = by
    else:
        value = "json_extract_string(attributes, ?)"
        pointer = ("/" + by.replace("~", "~0").replace("/", "~1"),)
    grades = "internal.traffic_grades"
    if figures == _HARNESSES or by not in PERIODS:
        grades += f" JOIN ({_DETAILS} FROM {_OWNERS}) ON id = transcript_id"
    hourly = Hourly(
        f"SELECT {HOUR} AS hour, service, grader, grader_version, {value} AS value, {figures}"
        f" FROM {grades} WHERE {LIVE} GROUP BY ALL",
        pointer,
    )
    # Services can be compared only within one series.
    columns = "* REPLACE (NULL::VARCHAR AS service)" if by == "service" else "*"
    own = f"WITH chosen AS (SELECT {columns}, {key} AS key FROM hourly WHERE {where}) {query}"
    return totals.rows(database, hourly, own, *names, *parameters, since=since)


def _days_before(time: datetime, days: float) -> datetime | None:
    """Return the time so many days earlier, or None if that is before any transcript can be."""
    return time - timedelta(days) if days * 86400 < time.timestamp() else None


def harness_counts_around_drop(
    database: Database, service: str | None, grader: str, now: datetime, window: timedelta
) -> tuple[HarnessCounts, HarnessCounts]:
    """Count the harnesses before and after a drop in the pass rate. "Before" ends where the window
    starts. "After" starts at the window's middle failure, because a steep drop is noticed while
    most of the window is still from before it.
    """
    own = f"{_LIVE_GRADES_WITH_HARNESS} AND service IS NOT DISTINCT FROM $1 AND grader = $2"
    given = service, grader, now - window, now + timedelta(hours=1)
    middle = (
        "SELECT quantile_disc(started_at, 0.5) FROM internal.traffic_grades WHERE source = 'live'"
        " AND service IS NOT DISTINCT FROM $1 AND grader = $2 AND verdict = 'fail'"
        " AND started_at BETWEEN $3 AND $4"
    )
    # After a quiet spell, the runs before the window can be long ago.
    before = (
        f"FROM (SELECT * {own} AND started_at < $3 QUALIFY started_at > $4"
        f" OR row_number() OVER (ORDER BY started_at DESC) <= {_MIN_TRANSCRIPTS_BEFORE_DROP})"
    )
    return (
        _count_harnesses(database, before, *given[:3], now - 3 * window),
        _count_harnesses(database, f"{own} AND started_at BETWEEN ({middle}) AND $4", *given),
    )


def _count_harnesses(database: Database, rows: str, *parameters: object) -> HarnessCounts:
    query = f"SELECT model, harness_parts, grader_version, count(*) AS count {rows} GROUP BY ALL"
    return _harnesses_in(database.rows(query, *parameters))


def _harnesses_in(rows: list[Row]) -> HarnessCounts:
    counts: HarnessCounts = Counter()
    for row in rows:
        parts = {"model": row["model"], **parse_json(row["harness_parts"])}
        counts[tuple((parts | {"grader": row["grader_version"]}).items())] += row["count"]
    return counts


def hourly_counts(database: Database, now: datetime, hours: int) -> list[Row]:
    """Count the grades of each service and grader by the hour, going back from now.

    Only the grader's latest version is counted. Each entry of `counts` is [hours ago, graded,
    failed].
    """
    return database.rows(
        """
        WITH counts AS (
            SELECT service, grader, grader_version, any_value(layer) AS layer,
                greatest(0, floor((epoch($1) - epoch(started_at)) / 3600))::INTEGER AS age,
                count(*) AS graded, count(*) FILTER (verdict = 'fail') AS failed,
                max(started_at) AS latest
            FROM internal.traffic_grades
            WHERE source = 'live' AND verdict IN ('pass', 'fail')
                AND started_at > $1 - to_hours($2) AND started_at < $1 + INTERVAL 1 HOUR
            GROUP BY ALL)
        SELECT service, grader, any_value(layer) AS layer, list([age, graded, failed]) AS counts
        FROM counts GROUP BY service, grader, grader_version
        QUALIFY row_number() OVER (PARTITION BY service, grader ORDER BY max(latest) DESC) = 1
        """,
        now,
        hours,
    )


def latest_failures(database: Database, service: str | None, grader: str, limit: int) -> list[str]:
    found = database.rows(
        "SELECT transcript_id FROM internal.grades WHERE source = 'live' AND verdict = 'fail'"
        " AND service IS NOT DISTINCT FROM ? AND grader = ? ORDER BY started_at DESC LIMIT ?",
        *(service, grader, limit),
    )
    return [row["transcript_id"] for row in found]


def known_names(database: Database, what: str) -> list[str]:
    """List the names in use for a "grader", a "service" or an "attribute"."""
    query = f"SELECT DISTINCT {what} AS name FROM internal.grades WHERE source = 'live'"
    if what == "attribute":
        query = "SELECT DISTINCT unnest(json_keys(attributes)) AS name FROM internal.transcripts"
    return [row["name"] for row in database.rows(f"{query} LIMIT 200") if row["name"]]


@dataclass(frozen=True)
class Shift:
    """A change in the model, in a part of the harness, or in the grader."""

    what: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        if self.before is None or self.after is None:
            return f"{self.what} ({'removed' if self.before else 'added'})"
        if self.what == "grader":
            return "the grader itself"
        is_digest = self.what.startswith(("system prompt", "tool "))
        return self.what if is_digest else f"{self.what} ({self.before} to {self.after})"


def shifts_between(before: HarnessCounts, after: HarnessCounts) -> list[Shift]:
    """Find the parts in which one value became much more common, as in a release or a canary."""
    if not before or not after:
        return []
    (old, old_size), (new, new_size) = ((_by_part(side), side.total()) for side in (before, after))
    shifts = []
    for part in old | new:
        for values, size in ((old[part], old_size), (new[part], new_size)):
            values[None] += size - values.total()
        gains = {
            v: new[part][v] / new_size - old[part][v] / old_size for v in {*old[part], *new[part]}
        }
        rising, falling = (pick(gains, key=lambda v: (gains[v], v or "")) for pick in (max, min))
        counts = (old[part][rising], old_size), (new[part][rising], new_size)
        if gains[rising] >= _MIN_SHIFT and rates_differ(*counts):
            shifts.append(Shift(part, falling, rising))
    return shifts


def _by_part(counts: HarnessCounts) -> defaultdict[str, Counter[str | None]]:
    parts: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    for combination, count in counts.items():
        for part, value in combination:
            parts[part][value] += count
    return parts
