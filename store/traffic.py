"""How much live traffic there was, what it cost, and when its harness changed."""

from dataclasses import dataclass
from datetime import UTC, datetime

from afterrun.model.values import parse_json
from afterrun.store.database import Database, Row

MOST_RELEASES = 12

_CHOSEN = (
    "source = 'live' AND ($1::VARCHAR IS NULL OR service = $1)"
    " AND ($2::TIMESTAMPTZ IS NULL OR started_at IS NULL OR started_at > $2)"
)
_JUDGED = f"""internal.traffic LEFT JOIN (
    SELECT transcript_id AS id, bool_or(verdict = 'fail') AS has_failed FROM internal.grades
    WHERE {_CHOSEN} AND verdict IN ('pass', 'fail')
    GROUP BY ALL) USING (id)"""


@dataclass
class Extent:
    live: int
    trials: int
    first: datetime | None
    latest: datetime | None


@dataclass
class Volume:
    start: datetime | None
    """Of the period. None for transcripts with no time, such as those of chat logs."""
    transcripts: int
    decided: int
    """Those that a grader or a label passed or failed."""
    failed: int
    priced: int
    cost_usd: float | None


@dataclass
class Release:
    """A harness or a model that came into use, or came back."""

    service: str | None
    at: datetime
    harness: str | None
    before: dict[str, str]
    after: dict[str, str]
    failed_before: float | None
    """Of all the transcripts of the one that it followed, the share that failed a grader."""
    failed_after: float | None


def extent(database: Database, service: str | None) -> Extent:
    # One trace from a clock that is years ahead must not hide the rest.
    timed = "FILTER (source = 'live' AND started_at < now() + INTERVAL 1 DAY)"
    [row] = database.rows(
        "SELECT count(*) FILTER (source = 'live') AS live,"
        " count(*) FILTER (source = 'trial') AS trials,"
        f" min(started_at) {timed} AS first, max(started_at) {timed} AS latest"
        " FROM internal.traffic WHERE $1::VARCHAR IS NULL OR service = $1",
        service,
    )
    return Extent(**row)


def volumes(
    database: Database, service: str | None, since: datetime | None, period: str
) -> list[Volume]:
    rows = database.rows(
        f"""
        SELECT date_trunc($3, make_timestamp(epoch_us(started_at))) AS start,
            count(*) AS transcripts, count(has_failed) AS decided,
            count(*) FILTER (has_failed) AS failed, count(cost_usd) AS priced,
            sum(cost_usd) AS cost_usd
        FROM {_JUDGED} WHERE {_CHOSEN} GROUP BY ALL ORDER BY start
        """,
        *(service, since, period),
    )
    for row in rows:
        row["start"] = row["start"] and row["start"].replace(tzinfo=UTC)
    return [Volume(**row) for row in rows]


def releases(database: Database, service: str | None, since: datetime | None) -> list[Release]:
    """A stint of a harness ends when 100 transcripts go by without it. It counts if it has a
    quarter of the traffic, and began too late to have been there all along."""
    rows = database.rows(
        f"""
        WITH numbered AS (
            SELECT service, harness, hash(service, harness, model) AS setup, started_at,
                row_number() OVER in_order AS n, lag(setup) OVER in_order AS previous
            FROM internal.traffic
            WHERE {_CHOSEN} AND started_at IS NOT NULL AND harness IS NOT NULL
            WINDOW in_order AS (PARTITION BY service ORDER BY started_at)
        ), edges AS (
            SELECT *, row_number() OVER own AS nth, max(n) OVER (PARTITION BY service) AS latest,
                coalesce(n - lag(n) OVER own > 100, true) AS opens,
                coalesce(lead(n) OVER own - n > 100, true) AS closes
            FROM numbered WINDOW own AS (PARTITION BY setup ORDER BY n)
            QUALIFY opens OR closes
        ), stints AS (
            SELECT *, if(closes, n, lead(n) OVER own) AS last,
                if(closes, nth, lead(nth) OVER own) - nth + 1 AS size
            FROM edges WINDOW own AS (PARTITION BY setup ORDER BY n)
            QUALIFY opens
        )
        SELECT service, started_at AS at, harness, previous, setup FROM stints
        WHERE size / (last - n + 1) >= 0.25 AND n * size / (last - n + 1) > 5
            AND (size >= 5 OR last = latest)
        ORDER BY size DESC LIMIT {MOST_RELEASES}
        """,
        *(service, since),
    )
    setups = _setups(database, service, since) if rows else {}
    return [
        Release(
            service=row["service"],
            at=row["at"],
            harness=row["harness"],
            before=_parts(old),
            after=_parts(new),
            failed_before=old["failed"],
            failed_after=new["failed"],
        )
        for row in sorted(rows, key=lambda row: row["at"])
        if (old := setups.get(row["previous"])) and (new := setups.get(row["setup"]))
    ]


def _setups(database: Database, service: str | None, since: datetime | None) -> dict[int, Row]:
    rows = database.rows(
        "SELECT hash(service, harness, model) AS setup, any_value(model) AS model,"
        " any_value(harness_parts) AS parts, avg(has_failed::INTEGER) AS failed"
        f" FROM {_JUDGED} WHERE {_CHOSEN} GROUP BY ALL",
        *(service, since),
    )
    return {row["setup"]: row for row in rows}


def _parts(setup: Row) -> dict[str, str]:
    return {**({"model": setup["model"]} if setup["model"] else {}), **parse_json(setup["parts"])}
