"""Counts of live grades over time and by group, and the harnesses behind them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from afterrun.model.feedback import LABEL
from afterrun.model.values import parse_json
from afterrun.stats.changes import differ
from afterrun.store.database import Database, Row

PERIODS = ("hour", "day", "week")
COLUMNS = ("harness", "model", "service", "user_id", "session_id")

_FEWEST_BEFORE = 100
_LIVE_GRADES = "FROM internal.traffic_grades WHERE source = 'live'"
_LIVE = (
    "FROM internal.traffic_grades g JOIN ("
    " SELECT id, model, user_id, session_id, attributes, harness_parts FROM internal.transcripts"
    ") t ON id = transcript_id WHERE source = 'live'"
)


@dataclass(frozen=True)
class Slice:
    """Which grades count, and how they are split."""

    by: str
    days: float
    """Back from the latest grade."""
    service: str | None = None
    grader: str | None = None
    """With none, all but labels, which are no sample of traffic."""

    def rows(self, with_makeup: bool = True) -> tuple[str, list[object]]:
        """A query that gives the grades with their `key`, and its parameters."""
        pointer = "/" + self.by.replace("~", "~0").replace("/", "~1")
        key = self.by if self.by in COLUMNS else "json_extract_string(attributes, $4)"
        if self.by in PERIODS:
            start = f"date_trunc('{self.by}', make_timestamp(epoch_us(started_at)))"
            key = f"strftime({start}, '%Y-%m-%dT%H:%M:%SZ')"
        live = _LIVE if with_makeup or self.by not in PERIODS else _LIVE_GRADES
        chosen = (
            "($2::VARCHAR IS NULL OR service = $2)"
            f" AND coalesce(grader = $3::VARCHAR, grader <> '{LABEL}'"
            f" AND NOT starts_with(grader, '{LABEL}:'))"
        )
        # One trace from a clock that is years ahead must not hide the rest.
        latest = (
            "SELECT max(started_at) FILTER (started_at < now() + INTERVAL 1 DAY)"
            f" FROM internal.traffic_grades WHERE source = 'live' AND {chosen}"
        )
        # Services can be compared only within one series.
        columns = "* REPLACE (NULL::VARCHAR AS service)" if self.by == "service" else "*"
        query = (
            f"SELECT {columns}, {key} AS key {live} AND {chosen} AND coalesce("
            f" started_at > ({latest}) - to_seconds($1::DOUBLE * 86400), {self.by not in PERIODS})"
        )
        return query, [self.days, self.service, self.grader, *[pointer] * ("$4" in key)]


@dataclass
class Tally:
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


def tallies(database: Database, chosen: Slice) -> list[Tally]:
    """In the order of time, for periods."""
    query, parameters = chosen.rows(with_makeup=False)
    found = database.rows(
        "SELECT service, grader, any_value(layer) AS layer, grader_version AS version, key,"
        " count(*) FILTER (verdict IN ('pass', 'fail')) AS graded,"
        " count(*) FILTER (verdict = 'pass') AS passed,"
        " count(*) FILTER (verdict = 'unknown') AS unknown,"
        " count(*) FILTER (verdict = 'error') AS errors, min(graded_ns) AS first_graded_ns"
        f" FROM ({query}) GROUP BY ALL"
        " ORDER BY service, grader, key, min(started_at), min(graded_ns)",
        *parameters,
    )
    return [Tally(**row) for row in found]


Makeup = Counter[tuple[tuple[str, str], ...]]
"""How many transcripts had each combination of model and parts of the harness."""


def makeup_of(database: Database, chosen: Slice, among: list[Tally]) -> Makeup:
    query, parameters = chosen.rows()
    at = len(parameters)
    return _makeup(
        database,
        f"FROM ({query}) WHERE service IS NOT DISTINCT FROM ${at + 1} AND grader = ${at + 2}"
        f" AND list_contains(${at + 3}::VARCHAR[], grader_version || ' ' || coalesce(key, ''))",
        *parameters,
        among[0].service,
        among[0].grader,
        [f"{tally.version} {tally.key or ''}" for tally in among],
    )


def makeup_around_drop(
    database: Database, service: str | None, grader: str, now: datetime, window: timedelta
) -> tuple[Makeup, Makeup]:
    """Before the window, and since the middle one of its failures: a steep drop is seen while most
    of the window is still from before it."""
    own = f"{_LIVE} AND service IS NOT DISTINCT FROM $1 AND grader = $2"
    given = service, grader, now - window, now + timedelta(hours=1)
    middle = (
        "SELECT quantile_disc(started_at, 0.5) FROM internal.traffic_grades WHERE source = 'live'"
        " AND service IS NOT DISTINCT FROM $1 AND grader = $2 AND verdict = 'fail'"
        " AND started_at BETWEEN $3 AND $4"
    )
    # After a quiet spell, the runs before the window can be long ago.
    before = (
        f"FROM (SELECT * {own} AND started_at < $3 QUALIFY started_at > $4"
        f" OR row_number() OVER (ORDER BY started_at DESC) <= {_FEWEST_BEFORE})"
    )
    return (
        _makeup(database, before, *given[:3], now - 3 * window),
        _makeup(database, f"{own} AND started_at BETWEEN ({middle}) AND $4", *given),
    )


def _makeup(database: Database, rows: str, *parameters: object) -> Makeup:
    query = f"SELECT model, harness_parts, grader_version, count(*) AS count {rows} GROUP BY ALL"
    makeup: Makeup = Counter()
    for row in database.rows(query, *parameters):
        parts = {"model": row["model"], **parse_json(row["harness_parts"])}
        makeup[tuple((parts | {"grader": row["grader_version"]}).items())] += row["count"]
    return makeup


def hourly(database: Database, now: datetime, hours: int) -> list[Row]:
    """For each service and grader, counts of its latest version by the hour back from now."""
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


def names(database: Database, what: str) -> list[str]:
    """Of the live graders, services or attributes."""
    query = f"SELECT DISTINCT {what} AS name FROM internal.grades WHERE source = 'live'"
    if what == "attribute":
        query = "SELECT DISTINCT unnest(json_keys(attributes)) AS name FROM internal.transcripts"
    return [row["name"] for row in database.rows(f"{query} LIMIT 200") if row["name"]]


_LEAST_SHIFT = 0.25


@dataclass(frozen=True)
class Shift:
    """In the model, a part of the harness, or the grader."""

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


def shifts_between(before: Makeup, after: Makeup) -> list[Shift]:
    """Where one value became much more common, as in a release or a large canary."""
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
        if gains[rising] >= _LEAST_SHIFT and differ(*counts):
            shifts.append(Shift(part, falling, rising))
    return shifts


def _by_part(makeup: Makeup) -> defaultdict[str, Counter[str | None]]:
    parts: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    for combination, count in makeup.items():
        for part, value in combination:
            parts[part][value] += count
    return parts
