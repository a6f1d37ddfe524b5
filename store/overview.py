"""What has arrived and what was refused, for `status`."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from afterrun.store.database import Database

REFUSALS_SHOWN = 20


@dataclass
class Count:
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
    reason: str
    count: int
    last_at: datetime


def services(database: Database) -> list[ServiceOverview]:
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
    rows = database.rows(
        "SELECT grader || ' gave ' || verdict || ': ' || mode(reason) AS what, count(*) AS count"
        " FROM internal.grades WHERE source = 'live' AND verdict IN ('unknown', 'error')"
        " GROUP BY grader, verdict ORDER BY count DESC LIMIT 10"
    )
    return [Count(**row) for row in rows]


def row_counts(database: Database) -> dict[str, int]:
    """Of the main views."""
    views = ("spans", "transcripts", "grades", "trials")
    return {view: database.rows(f"SELECT count(*) AS n FROM {view}")[0]["n"] for view in views}


def refusals(database: Database) -> list[Refusal]:
    """Of the last week."""
    rows = database.rows(
        "SELECT reason, sum(count)::BIGINT AS count, to_timestamp(max(noted_at)) AS last_at"
        " FROM internal.refusals WHERE noted_at > epoch(now()) - 7 * 86400"
        " GROUP BY ALL ORDER BY last_at DESC LIMIT ?",
        REFUSALS_SHOWN,
    )
    return [Refusal(**row) for row in rows]


def note_refusals(database: Database, counts: Mapping[str, int], now: float) -> None:
    with database.writing() as tables:
        old = "SELECT DISTINCT noted_at FROM internal.refusals WHERE noted_at < ? - 7 * 86400"
        tables.delete("refusals", "noted_at", tables.columns(old, now)["noted_at"])
        rows = [{"noted_at": now, "reason": reason, "count": n} for reason, n in counts.items()]
        tables.insert("refusals", rows)
