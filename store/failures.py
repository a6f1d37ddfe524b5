"""Live failures, grouped by cause."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from afterrun.store.database import ANY_OF, Database


@dataclass
class FailureGroup:
    id: str
    service: str | None
    grader: str
    layer: str | None
    tool: str | None
    error: str | None
    path: list[str]
    count: int
    first_seen: datetime
    last_seen: datetime
    reason: str
    """Of the latest failure."""
    transcripts: list[str]
    """The latest first."""
    tasks: list[str]
    fixed_at: datetime | None = None
    """When one of its tasks first passed all of a run's trials."""
    came_back: bool = False


def failure_groups(
    database: Database, limit: int, tasks: Mapping[str, list[str]]
) -> list[FailureGroup]:
    """`tasks` names those that were made for each cause."""
    found = database.rows(
        """
        SELECT cause AS id, service, grader, any_value(layer) AS layer, tool, error, path,
            count(*) AS count, min(seen) AS first_seen, max(seen) AS last_seen,
            max_by(reason, (seen, transcript_id)) AS reason,
            max_by(transcript_id, (seen, transcript_id), ?) AS transcripts
        FROM (
            SELECT *, coalesce(started_at, make_timestamptz((graded_ns // 1000)::BIGINT)) AS seen
            FROM internal.grades WHERE source = 'live' AND verdict = 'fail')
        GROUP BY ALL ORDER BY count DESC, last_seen DESC, grader, id
        """,
        limit,
    )
    groups = [FailureGroup(**row, tasks=tasks.get(row["id"], [])) for row in found]
    passed = _first_passes(database, [task for group in groups for task in group.tasks])
    for group in groups:
        group.fixed_at = min((passed[task] for task in group.tasks if task in passed), default=None)
        group.came_back = bool(group.fixed_at and group.last_seen > group.fixed_at)
    return groups


def _first_passes(database: Database, tasks: list[str]) -> dict[str, datetime]:
    found = database.rows(
        f"""
        SELECT task_id, min(ended) AS ended FROM (
            SELECT task_id, max(started_at) AS ended
            FROM internal.trials JOIN internal.transcripts ON id = transcript_id
            WHERE NOT recorded AND task_id {ANY_OF}
            GROUP BY task_id, run_id HAVING bool_and(status = 'pass'))
        GROUP BY task_id
        """,
        tasks,
    )
    return {row["task_id"]: row["ended"] for row in found}
