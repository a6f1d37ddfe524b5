"""Live failures, grouped by cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from afterrun.store.database import ANY_OF, Database

_QUIET = timedelta(days=7)


@dataclass
class FailureGroup:
    id: str
    service: str | None
    grader: str
    layer: str | None
    tool: str | None
    error: str | None
    path: list[str]
    """The commonest."""
    count: int
    first_seen: datetime
    last_seen: datetime
    reason: str
    """Of the latest failure."""
    transcripts: list[str]
    """The latest first."""
    tasks: list[str]
    fixed_by: str | None = None
    """The last of its tasks to start passing."""
    fixed_at: datetime | None = None
    came_back: bool = False


def failure_groups(
    database: Database,
    limit: int,
    tasks: Mapping[str, list[str]],
    service: str | None = None,
    since: datetime | None = None,
) -> list[FailureGroup]:
    """`tasks` names those that were made for each cause."""
    found = database.rows(
        """
        WITH chosen AS (
            FROM internal.grades WHERE source = 'live' AND verdict = 'fail'
                AND ($2::VARCHAR IS NULL OR service = $2)
                AND ($3::TIMESTAMPTZ IS NULL OR started_at IS NULL OR started_at > $3)),
        -- A chat log has no time, and a sender's clock can be ahead.
        arrivals AS (
            SELECT trace_id AS transcript_id, to_timestamp(min(received_at)) AS arrived
            FROM internal.arrivals WHERE trace_id IN (
                SELECT transcript_id FROM chosen
                WHERE coalesce(epoch(started_at) > graded_ns / 1e9, true))
            GROUP BY ALL),
        failed AS (
            SELECT *, least(started_at, arrived) AS seen
            FROM chosen LEFT JOIN arrivals USING (transcript_id))
        SELECT cause AS id, service, grader, any_value(layer) AS layer, tool, error,
            mode(path ORDER BY seen DESC) AS path,
            count(*) AS count, min(seen) AS first_seen, max(seen) AS last_seen,
            max_by(reason, (seen, transcript_id)) AS reason,
            max_by(transcript_id, (seen, transcript_id), $1) AS transcripts
        FROM failed GROUP BY ALL ORDER BY count DESC, last_seen DESC, grader, id
        """,
        *(limit, service, since),
    )
    groups = [FailureGroup(**row, tasks=tasks.get(row["id"], [])) for row in found]
    passes = _passing_since(database, [task for group in groups for task in group.tasks])
    for group in groups:
        if passing := [(passes[task], task) for task in group.tasks if task in passes]:
            group.fixed_at, group.fixed_by = max(passing)
            # A fix ships some time after its task passes, so this must be able to end by itself.
            is_recent = datetime.now(UTC) - group.last_seen < _QUIET
            group.came_back = group.last_seen > group.fixed_at and is_recent
    return groups


def _passing_since(database: Database, tasks: list[str]) -> dict[str, datetime]:
    """When each task last went from failing to passing, or else first passed."""
    if not tasks:
        return {}
    found = database.rows(
        f"""
        WITH runs AS (
            SELECT task_id, max(started_at) AS ended, bool_and(status = 'pass') AS passed
            FROM internal.trials JOIN internal.transcripts ON id = transcript_id
            WHERE NOT recorded AND task_id {ANY_OF}
            GROUP BY task_id, run_id HAVING passed OR bool_or(status = 'fail')),
        turns AS (
            FROM runs QUALIFY passed
                AND NOT lag(passed, 1, false) OVER (PARTITION BY task_id ORDER BY ended))
        SELECT task_id, max(ended) AS ended FROM turns WHERE ended IS NOT NULL GROUP BY task_id
        """,
        tasks,
    )
    return {row["task_id"]: row["ended"] for row in found}
