"""Finds when a service changed its harness or its model."""

from dataclasses import dataclass
from datetime import datetime

from afterrun.model.values import parse_json
from afterrun.store import totals
from afterrun.store.database import Database
from afterrun.store.hours import HOUR
from afterrun.store.rows import Row
from afterrun.store.summaries import LIVE, OF_SERVICE, TRAFFIC
from afterrun.store.totals import Hourly

MAX_RELEASES = 100

# Joins the parts of each setup that have at most 100 transcripts between them. A part is `size` of
# a service's transcripts, from number `n` to number `last`, and `following` is the one after those.
_STINTS = """
    edges AS (
        SELECT *, sum(size) OVER own AS nth, coalesce(n - lag(last) OVER own > 100, true) AS opens,
            coalesce(lead(n) OVER own - last > 100, true) AS closes
        FROM parts WINDOW own AS (PARTITION BY {0} ORDER BY n) QUALIFY opens OR closes
    ), stints AS (
        SELECT * EXCLUDE (nth, opens, closes) REPLACE (
            (if(closes, nth, lead(nth) OVER own) - nth + size)::BIGINT AS size,
            if(closes, last, lead(last) OVER own) AS last,
            if(closes, last_id, lead(last_id) OVER own) AS last_id,
            if(closes, following, lead(following) OVER own) AS following)
        FROM edges WINDOW own AS (PARTITION BY {0} ORDER BY n) QUALIFY opens)"""
_SETUPS = Hourly(
    f"""
    SELECT {HOUR} AS hour, service, harness, hash(service, harness, model) AS setup,
        count(*) AS size, min(started_at) AS first, max(started_at) AS latest,
        min_by(id, started_at) AS first_id, max_by(id, started_at) AS latest_id
    FROM internal.traffic WHERE {LIVE} AND started_at IS NOT NULL AND harness IS NOT NULL
    GROUP BY ALL"""
)
_STINTS_IN_HOURS = Hourly(
    f"""
    WITH timed AS NOT MATERIALIZED (
        SELECT {HOUR} AS hour, service, harness, hash(service, harness, model) AS setup, started_at,
            id, hash(service, hour) AS stretch
        FROM internal.traffic WHERE {LIVE} AND started_at IS NOT NULL AND harness IS NOT NULL
    ), stretches AS (
        SELECT hour, service, harness, setup, hash(service, hour) AS stretch,
            sum(size)::BIGINT AS size, min(first) AS started_at, min_by(first_id, first) AS id,
            max_by(latest_id, latest) AS last_id,
            count(*) OVER (PARTITION BY service, hour) > 1 AS is_mixed
        FROM (SELECT *, first AS started_at FROM hourly) WHERE {{hours}}
        GROUP BY hour, service, harness, setup
    ), parts AS (
        SELECT * EXCLUDE (stretch, is_mixed), (sum(size) OVER in_order)::BIGINT AS last,
            last - size + 1 AS n, lag(setup) OVER in_order AS previous,
            lag(last_id) OVER in_order AS previous_id,
            lead(struct_pack(setup, id, started_at, harness)) OVER in_order AS following
        -- An hour with one setup stays one row, and its transcripts are not read.
        FROM (FROM stretches WHERE NOT is_mixed UNION ALL BY NAME
            SELECT *, 1 AS size, id AS last_id FROM timed
            WHERE stretch IN (SELECT stretch FROM stretches WHERE is_mixed))
        WINDOW in_order AS (PARTITION BY stretch ORDER BY started_at, id ROWS UNBOUNDED PRECEDING)
    ), {_STINTS.format("hour, setup")}
    FROM stints""",
    over=_SETUPS,
)


@dataclass
class Release:
    """The moment when a harness or a model came into use, or came back."""

    service: str | None
    at: datetime
    harness: str | None
    before: dict[str, str]
    after: dict[str, str]
    failed_before: float | None
    """The share that failed a grader, among all transcripts of the previous harness and model."""
    failed_after: float | None
    before_id: str
    """A transcript of the harness and model that the release replaced."""
    after_id: str


def find_releases(database: Database, service: str | None, since: datetime | None) -> list[Release]:
    """Find the times when a service changed its harness or model, the newest first.

    A stint of a harness ends when 100 transcripts go by without it. A stint counts as a release if
    it has a quarter of the traffic, and began too late to have been there all along. A release that
    took the traffic over and then gave it back to a stint that had not ended was rolled back, which
    is a release too. If there are too many, each service keeps its newest.
    """
    rows = totals.rows(
        database,
        _STINTS_IN_HOURS,
        f"""
        WITH hours AS (
            SELECT service, hour, sum(sum(size)) OVER in_order - sum(size) AS earlier,
                sum(sum(size)) OVER (PARTITION BY service) AS latest,
                lag(max_by(setup, last)) OVER in_order AS setup_before,
                lag(max_by(last_id, last)) OVER in_order AS id_before,
                lead(min_by(struct_pack(setup, id, started_at, harness), n)) OVER in_order AS after
            FROM hourly WHERE {OF_SERVICE} GROUP BY service, hour
            WINDOW in_order AS (PARTITION BY service ORDER BY hour ROWS UNBOUNDED PRECEDING)
        ), parts AS (
            SELECT latest, own.* REPLACE (n + earlier AS n, last + earlier AS last,
                coalesce(previous, setup_before) AS previous,
                coalesce(previous_id, id_before) AS previous_id,
                coalesce(following, after) AS following)
            FROM hourly own JOIN hours
                ON own.hour = hours.hour AND own.service IS NOT DISTINCT FROM hours.service
        ), {_STINTS.format("setup")}, released AS (
            SELECT *, size / (last - n + 1) AS share
            FROM (FROM stints WHERE size >= 5 OR last = latest) new LEFT JOIN LATERAL (
                -- The transcript just before may be another agent's, or a stray one.
                SELECT old.setup AS old_setup, old.id AS old_id, old.last AS old_last
                FROM stints old
                WHERE old.service IS NOT DISTINCT FROM new.service AND old.size >= 5
                    AND old.n < new.n AND old.last > new.n - 20
                ORDER BY abs(old.last - new.n), old.n LIMIT 1) ON true
            WHERE share >= 0.25 AND n * share > 5
        )
        FROM (
            SELECT service, n, started_at, harness, setup, id,
                coalesce(old_setup, previous) AS previous,
                if(old_setup <> previous, old_id, previous_id) AS previous_id
            FROM released
            UNION ALL BY NAME
            SELECT service, last + 1 AS n, following.*, released.setup AS previous,
                last_id AS previous_id
            FROM released WHERE following.setup = old_setup AND old_last > last
                AND (share = 1 OR share >= 0.75 AND latest - last >= 5))
        ORDER BY row_number() OVER (PARTITION BY service ORDER BY n DESC), started_at DESC
        LIMIT {MAX_RELEASES}
        """,
        service,
        since=since,
    )
    setups = _setups(database, since) if rows else {}
    return [
        Release(
            service=row["service"],
            at=row["started_at"],
            harness=row["harness"],
            before=_parts(old),
            after=_parts(new),
            failed_before=old["failed"],
            failed_after=new["failed"],
            before_id=row["previous_id"],
            after_id=row["id"],
        )
        for row in sorted(rows, key=lambda row: row["started_at"], reverse=True)
        if (old := setups.get(row["previous"])) and (new := setups.get(row["setup"]))
    ]


def _setups(database: Database, since: datetime | None) -> dict[int, Row]:
    """Describe each combination of service, harness and model, keyed by its hash."""
    query = (
        "SELECT hash(service, harness, model) AS setup, any_value(model) AS model,"
        " min_by(parts, hour) AS parts, sum(failed) / nullif(sum(decided), 0) AS failed"
        " FROM hourly GROUP BY ALL"
    )
    return {row["setup"]: row for row in totals.rows(database, TRAFFIC, query, since=since)}


def _parts(setup: Row) -> dict[str, str]:
    return {**({"model": setup["model"]} if setup["model"] else {}), **parse_json(setup["parts"])}
