"""Transcripts with their grades, and trials."""

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter

from afterrun.errors import AfterrunError
from afterrun.model.differences import OutcomeSummary
from afterrun.model.grading import Grade, Graded
from afterrun.model.transcript import Transcript
from afterrun.model.trials import Trial, TrialResult
from afterrun.store import rows
from afterrun.store.database import ANY_OF, Cursor, Database, Row, fetch, insert
from afterrun.store.grades import GradeStore

_OUTCOME = TypeAdapter(OutcomeSummary)


@dataclass
class TrialRecord:
    run_id: str
    task_id: str
    trial: int
    status: str
    score: float | None
    reason: str | None


class TranscriptStore:
    def __init__(self, database: Database, grades: GradeStore) -> None:
        self._database = database
        self._grades = grades

    def save(
        self, graded: list[Graded], results: Mapping[str, TrialResult], obsolete: list[str]
    ) -> None:
        """Replaces what was stored under the same ids, and removes the obsolete ones."""
        trial_rows = [rows.imported_trial_row(*result) for result in results.items()]
        with self._database.writing() as cursor:
            _delete(cursor, obsolete, "grades", "past_grades", "judge_queue")
            self._save(cursor, graded, trial_rows, recorded=True)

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
                "origin": trial.origin,
                "task_version": trial.task_version,
                "extra": trial.extra,
            }
            for trial in trials
        ]
        graded = [Graded(trial.transcript, trial.grades) for trial in trials]
        with self._database.writing() as cursor:
            self._save(cursor, graded, trial_rows, recorded=False)

    def conversation(self, spellings: list[str], limit: int) -> list[str]:
        """The latest ids of a session, or else of a user, oldest first."""
        found = self._database.rows(
            "SELECT id FROM internal.transcripts"
            f" WHERE recorded AND (session_id {ANY_OF} OR user_id {ANY_OF})"
            f" AND NOT EXISTS (FROM internal.transcripts WHERE id {ANY_OF})"
            " ORDER BY started_at DESC, id LIMIT ?",
            *[spellings] * 3,
            limit,
        )
        return [row["id"] for row in reversed(found)]

    def neighbours(self, turns: list[Transcript], reach: int) -> list[Transcript]:
        """The live transcripts of these turns' sessions that lie within `reach` turns of one."""
        found = self._database.rows(
            """
            WITH fresh AS (
                SELECT unnest($1) AS id, unnest($2::VARCHAR[]) AS service, unnest($3) AS session_id,
                    unnest($4)::TIMESTAMPTZ AS started_at, true AS is_fresh
            ), everyone AS (
                FROM fresh UNION ALL
                SELECT id, service, session_id, started_at, false FROM internal.transcripts
                WHERE source = 'live' AND started_at IS NOT NULL
                    AND session_id IN (SELECT session_id FROM fresh)
                    AND id NOT IN (SELECT id FROM fresh)
            )
            SELECT document FROM internal.transcripts WHERE id IN (
                SELECT id FROM everyone QUALIFY NOT is_fresh AND bool_or(is_fresh) OVER (
                    PARTITION BY service, session_id ORDER BY started_at, id
                    ROWS BETWEEN $5 PRECEDING AND $5 FOLLOWING))
            """,
            [turn.id for turn in turns],
            [turn.service for turn in turns],
            [turn.session_id for turn in turns],
            [str(turn.started_at) for turn in turns],
            reach,
        )
        return [rows.DOCUMENT.validate_json(row["document"]) for row in found]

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
                "SELECT verdict, reason, step, grader, grader_version AS version, layer, weight,"
                " gates FROM internal.grades WHERE transcript_id = ? ORDER BY seq, grader",
                transcript_id,
            )
        return Graded(rows.DOCUMENT.validate_json(found["document"]), [Grade(**g) for g in grades])

    def trial(self, transcript_id: str) -> tuple[TrialRecord, OutcomeSummary | None] | None:
        query = (
            "SELECT run_id, task_id, trial, status, score, reason, outcome FROM internal.trials"
            " WHERE transcript_id = ?"
        )
        for row in self._database.rows(query, transcript_id):
            outcome = row.pop("outcome")
            return TrialRecord(**row), _OUTCOME.validate_json(outcome) if outcome else None
        return None

    def latest_using_each_tool(self, service: str | None, limit: int) -> list[Transcript]:
        """Transcripts with real tools, chosen by tool so that a rare tool is not crowded out."""
        found = self._database.rows(
            "WITH chosen AS ("
            "  SELECT DISTINCT unnest(ids) AS id FROM ("
            "    SELECT max_by(id, (started_at, id), $2) AS ids"
            "    FROM internal.transcripts JOIN ("
            "      SELECT DISTINCT transcript_id AS id, name FROM internal.tool_calls) USING (id)"
            "    WHERE recorded AND ($1::VARCHAR IS NULL OR service = $1) GROUP BY name))"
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
            "  WHERE recorded) GROUP BY service ORDER BY service"
        )
        return [(row["service"], row["names"]) for row in found]

    def counts(self, ids: list[str] | None = None) -> dict[str, int]:
        """How many transcripts, these or the live ones, and how many grades of each verdict."""
        chosen = "source = 'live'" if ids is None else f"{{}} {ANY_OF}"
        found = self._database.rows(
            "SELECT verdict, count(*) AS count FROM internal.grades"
            f" WHERE {chosen.format('transcript_id')} GROUP BY ALL"
            " UNION ALL SELECT 'transcripts', count(*) FROM internal.transcripts"
            f" WHERE {chosen.format('id')}",
            *([] if ids is None else [ids, ids]),
        )
        return {row["verdict"]: row["count"] for row in found}

    def _save(
        self, cursor: Cursor, graded: list[Graded], trial_rows: list[Row], recorded: bool
    ) -> None:
        transcripts = [item.transcript for item in graded]
        # DELETE and INSERT rather than UPDATE, beside which a long query makes checkpoints fail.
        were_stored = _delete(cursor, [transcript.id for transcript in transcripts])
        insert(cursor, "transcripts", [rows.transcript_row(t, recorded) for t in transcripts])
        insert(cursor, "trials", trial_rows)
        insert(cursor, "messages", [row for t in transcripts for row in rows.message_rows(t)])
        insert(cursor, "tool_calls", [row for t in transcripts for row in rows.tool_call_rows(t)])
        self._grades.replace_all(cursor, graded, were_stored)


def _delete(cursor: Cursor, ids: list[str], *more_tables: str) -> bool:
    """Says whether any was there."""
    query = f"DELETE FROM internal.transcripts WHERE id {ANY_OF}"
    if not ids or cursor.execute(query, [ids]).fetchone() == (0,):
        return False
    for table in ("messages", "tool_calls", "trials", *more_tables):
        cursor.execute(f"DELETE FROM internal.{table} WHERE transcript_id {ANY_OF}", [ids])
    return True
