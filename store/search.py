"""Finds transcripts by what they are, how they were graded and what was said in them.

Live failures, grouped by cause.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from afterrun.errors import AfterrunError
from afterrun.store.database import Database, Transaction

MOST_WORDS = 10
MOST_CHOICES = 200
CHOICES = {
    "service": ("transcripts", "service"),
    "grader": ("grades", "grader"),
    "tool": ("tool_calls", "name"),
    "harness": ("transcripts", "harness"),
}
_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Search:
    """Each part that is given has to hold. Grader, verdict and cause are of one grade."""

    text: str | None = None
    source: str | None = None
    service: str | None = None
    harness: str | None = None
    tool: str | None = None
    grader: str | None = None
    verdict: str | None = None
    cause: str | None = None
    since: datetime | None = None
    until: datetime | None = None


@dataclass
class GradeSummary:
    grader: str
    verdict: str
    reason: str


@dataclass
class TranscriptSummary:
    id: str
    source: str
    service: str | None
    started_at: datetime | None
    duration_ms: float | None
    cost_usd: float | None
    input: str | None
    final_message: str | None
    grades: list[GradeSummary]
    task: str | None = None
    status: str | None = None
    """Of a trial."""


@dataclass
class SearchResults:
    transcripts: list[TranscriptSummary]
    total: int


def find(database: Database, search: Search, skip: int, limit: int) -> SearchResults:
    """The latest first."""
    conditions = _conditions(search)
    where = " AND ".join(["true", *conditions])
    [found] = database.rows(
        f"WITH hits AS MATERIALIZED (SELECT id, started_at FROM internal.transcripts WHERE {where})"
        " SELECT (SELECT count(*) FROM hits) AS total, ARRAY(SELECT id FROM hits"
        f"  ORDER BY started_at DESC NULLS LAST, id LIMIT {limit:d} OFFSET {skip:d}) AS ids",
        *(value for values in conditions.values() for value in values),
    )
    with database.reading() as tables:
        return SearchResults(_summaries(tables, found["ids"]), found["total"])


def commonest(database: Database, what: str) -> list[str]:
    """The values of one of the CHOICES, in alphabetical order."""
    table, column = CHOICES[what]
    rows = database.rows(
        f"SELECT {column} AS value FROM internal.{table} WHERE value IS NOT NULL"
        f" GROUP BY ALL ORDER BY count(*) DESC LIMIT {MOST_CHOICES}"
    )
    return sorted(row["value"] for row in rows)


def _conditions(search: Search) -> dict[str, list[object]]:
    """Each with its parameters."""
    plain = {
        "source = ?": search.source,
        "service = ?": search.service,
        "harness = ?": search.harness,
        "started_at >= ?": search.since,
        "started_at < ?": search.until,
        "id IN (SELECT transcript_id FROM internal.tool_calls WHERE name = ?)": search.tool,
    }
    conditions: dict[str, list[object]] = {test: [value] for test, value in plain.items() if value}
    of_grade = {name: getattr(search, name) for name in ("grader", "verdict", "cause")}
    if given := {f"{name} = ?": value for name, value in of_grade.items() if value}:
        graded = f"id IN (SELECT transcript_id FROM internal.grades WHERE {' AND '.join(given)})"
        values: list[object] = list(given.values())
        if search.verdict == "fail" and len(given) == 1:  # as by a crash, or an imported reward
            graded += " OR id IN (SELECT transcript_id FROM internal.trials WHERE status = 'fail')"
        conditions[f"({graded})"] = values
    return conditions | _text_condition(search.text or "")


def _text_condition(text: str) -> dict[str, list[object]]:
    words = [phrase or word for phrase, word in re.findall(r'"([^"]+)"|(\S+)', text)]
    if not words:
        return {}
    if len(words) > MOST_WORDS:
        raise AfterrunError(f"a search has at most {MOST_WORDS} words. Put a phrase in quotes.")
    holds = ["contains(text, lower(?))"] * len(words)
    said = (
        "SELECT transcript_id FROM ("
        "  SELECT transcript_id, lower(content) AS text FROM internal.messages UNION ALL"
        "  SELECT transcript_id, lower(arguments::VARCHAR) FROM internal.tool_calls)"
        f" WHERE {' OR '.join(holds)} GROUP BY ALL"
        f" HAVING {' AND '.join(f'bool_or({one})' for one in holds)}"
    )
    # A short word such as "bad" is also the start of some ids.
    named = "? IN (id, session_id, user_id) OR starts_with(id, nullif(?, ''))"
    name = text.strip()
    return {f"({named} OR id IN ({said}))": [name, name.lower() * (len(name) >= 8), *words * 2]}


def _summaries(tables: Transaction, ids: list[str]) -> list[TranscriptSummary]:
    if not ids:
        return []
    among = f"IN ({', '.join('?' * len(ids))})"
    # By their places first, so that the text of other rows is never unpacked.
    places = tables.rows(f"SELECT rowid FROM internal.transcripts WHERE id {among}", *ids)
    nearby = ", ".join(str(row["rowid"]) for row in places) or "NULL"
    rows = tables.rows(
        "SELECT id, source, service, started_at, duration_ms, cost_usd,"
        f" left(input, {_SHOWN_CHARACTERS}) AS input,"
        f" left(final_message, {_SHOWN_CHARACTERS}) AS final_message"
        f" FROM internal.transcripts WHERE rowid IN ({nearby}) AND id {among}",
        *ids,
    )
    listed = {row["id"]: TranscriptSummary(**row, grades=[]) for row in rows}
    for row in tables.rows(
        f"SELECT transcript_id, grader, verdict, left(reason, {_SHOWN_CHARACTERS}) AS reason"
        f" FROM internal.grades WHERE transcript_id {among} ORDER BY seq, grader",
        *ids,
    ):
        if owner := listed.get(row.pop("transcript_id")):
            owner.grades.append(GradeSummary(**row))
    query = f"SELECT transcript_id, task_id, status FROM trials WHERE transcript_id {among}"
    for row in tables.rows(query, *ids):
        if owner := listed.get(row["transcript_id"]):
            owner.task, owner.status = row["task_id"], row["status"]
    return [listed[one] for one in ids if one in listed]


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
            WHERE NOT recorded AND task_id {database.in_list.texts}
            GROUP BY task_id, run_id HAVING passed OR bool_or(status = 'fail')),
        turns AS (
            FROM runs QUALIFY passed
                AND NOT lag(passed, 1, false) OVER (PARTITION BY task_id ORDER BY ended))
        SELECT task_id, max(ended) AS ended FROM turns WHERE ended IS NOT NULL GROUP BY task_id
        """,
        tasks,
    )
    return {row["task_id"]: row["ended"] for row in found}
