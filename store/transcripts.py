"""Transcripts with their grades, and trials."""

from dataclasses import dataclass
from datetime import datetime

from pydantic import TypeAdapter

from afterrun.errors import AfterrunError
from afterrun.model.grading import Grade, Graded
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.transcript import Transcript
from afterrun.model.trials import Trial
from afterrun.store import rows
from afterrun.store.database import ANY_OF, Cursor, Database, fetch, insert

_OUTCOME = TypeAdapter(OutcomeSummary)


@dataclass
class FailureGroup:
    service: str | None
    grader: str
    count: int
    last_seen: datetime | None
    reason: str
    """Of the latest failure."""
    transcripts: list[str]
    """The latest first."""


@dataclass
class TrialRecord:
    run_id: str
    task_id: str
    trial: int
    status: str
    score: float | None
    reason: str | None


class TranscriptStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def save(self, graded: list[Graded]) -> None:
        """Replaces what was stored under the same ids."""
        with self._database.writing() as cursor:
            _save(cursor, graded)

    def save_trials(self, run_id: str, trials: list[Trial]) -> None:
        trial_rows = [
            {
                "run_id": run_id,
                "task_id": trial.task_id,
                "trial": trial.number,
                "transcript_id": trial.transcript.id,
                "status": trial.status,
                "score": trial.score,
                "reason": trial.reason,
                "outcome": _OUTCOME.dump_json(trial.outcome).decode(),
            }
            for trial in trials
        ]
        ids = [trial.transcript.id for trial in trials]
        with self._database.writing() as cursor:
            _save(cursor, [Graded(trial.transcript, trial.grades) for trial in trials])
            cursor.execute(f"DELETE FROM internal.trials WHERE transcript_id {ANY_OF}", [ids])
            insert(cursor, "trials", trial_rows)

    def resolve(self, prefix: str) -> str:
        """The one id that starts this way."""
        found = self._database.rows(
            "SELECT id FROM internal.transcripts WHERE starts_with(id, $1) OR starts_with(id, $2)"
            " ORDER BY id = $1 DESC, id LIMIT 4",
            prefix,
            prefix.strip().lower(),
        )
        ids: list[str] = [row["id"] for row in found]
        if not ids:
            raise AfterrunError(
                f"no transcript's id starts with {prefix!r}. Find one with `afterrun failures` "
                'or `afterrun sql "select id, input from transcripts"`.'
            )
        if len(ids) > 1 and ids[0] != prefix:
            raise AfterrunError(
                f"{prefix!r} is the start of several ids, among them {', '.join(ids)}. "
                "Type more of it."
            )
        return ids[0]

    def load(self, transcript_id: str) -> Graded:
        with self._database.cursor() as cursor:
            cursor.begin()
            query = "SELECT document FROM internal.transcripts WHERE id = ?"
            [found] = fetch(cursor, query, transcript_id)
            grades = fetch(
                cursor,
                "SELECT verdict, reason, step, grader, grader_version AS version"
                " FROM internal.grades WHERE transcript_id = ? ORDER BY seq",
                transcript_id,
            )
        return Graded(rows.DOCUMENT.validate_json(found["document"]), [Grade(**g) for g in grades])

    def trial(self, transcript_id: str) -> tuple[TrialRecord, OutcomeSummary] | None:
        query = "SELECT * EXCLUDE transcript_id FROM internal.trials WHERE transcript_id = ?"
        for row in self._database.rows(query, transcript_id):
            outcome = _OUTCOME.validate_json(row.pop("outcome"))
            return TrialRecord(**row), outcome
        return None

    def latest_using_each_tool(self, service: str | None, limit: int) -> list[Transcript]:
        """Live transcripts, chosen by tool so that a rare tool is not crowded out."""
        found = self._database.rows(
            "WITH chosen AS ("
            "  SELECT DISTINCT unnest(ids) AS id FROM ("
            "    SELECT max_by(id, (started_at, id), $2) AS ids"
            "    FROM internal.transcripts JOIN ("
            "      SELECT DISTINCT transcript_id AS id, name FROM internal.tool_calls) USING (id)"
            "    WHERE source = 'live' AND ($1::VARCHAR IS NULL OR service = $1) GROUP BY name))"
            " SELECT document FROM internal.transcripts WHERE id IN (FROM chosen)"
            " ORDER BY started_at, id",
            service,
            limit,
        )
        return [rows.DOCUMENT.validate_json(row["document"]) for row in found]

    def tools_by_service(self) -> list[tuple[str | None, list[str]]]:
        found = self._database.rows(
            "SELECT service, list(DISTINCT name ORDER BY name) AS names FROM ("
            "  SELECT service, unnest(tool_names) AS name FROM internal.transcripts"
            "  WHERE source = 'live') GROUP BY service ORDER BY service"
        )
        return [(row["service"], row["names"]) for row in found]

    def failures(self, limit: int) -> list[FailureGroup]:
        found = self._database.rows(
            "SELECT service, grader, count(*) AS count, max(started_at) AS last_seen,"
            " max_by(reason, (started_at, transcript_id)) AS reason,"
            " max_by(transcript_id, (started_at, transcript_id), ?) AS transcripts"
            " FROM internal.grades WHERE source = 'live' AND verdict = 'fail'"
            " GROUP BY service, grader ORDER BY count DESC, last_seen DESC, grader",
            limit,
        )
        return [FailureGroup(**row) for row in found]

    def live_counts(self, ids: list[str] | None = None) -> dict[str, int]:
        """How many live transcripts there are, and how many of their grades have each verdict."""
        chosen = "IS NOT NULL" if ids is None else ANY_OF
        found = self._database.rows(
            "SELECT verdict, count(*) AS count FROM internal.grades"
            f" WHERE source = 'live' AND transcript_id {chosen} GROUP BY ALL"
            " UNION ALL SELECT 'transcripts', count(*) FROM internal.transcripts"
            f" WHERE source = 'live' AND id {chosen}",
            *([] if ids is None else [ids, ids]),
        )
        return {row["verdict"]: row["count"] for row in found}


def _save(cursor: Cursor, graded: list[Graded]) -> None:
    transcripts = [item.transcript for item in graded]
    ids = [transcript.id for transcript in transcripts]
    # DELETE and INSERT rather than UPDATE, beside which a long query makes checkpoints fail.
    query = f"DELETE FROM internal.transcripts WHERE id {ANY_OF}"
    if cursor.execute(query, [ids]).fetchone() != (0,):
        for table in ("messages", "tool_calls", "grades"):
            cursor.execute(f"DELETE FROM internal.{table} WHERE transcript_id {ANY_OF}", [ids])
    insert(cursor, "transcripts", [rows.transcript_row(t) for t in transcripts])
    insert(cursor, "messages", [row for t in transcripts for row in rows.message_rows(t)])
    insert(cursor, "tool_calls", [row for t in transcripts for row in rows.tool_call_rows(t)])
    insert(cursor, "grades", [row for item in graded for row in rows.grade_rows(item)])
