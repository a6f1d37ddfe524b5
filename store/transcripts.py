"""Saves and loads transcripts and trials, and finds the transcripts related to one."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain

from pydantic import TypeAdapter

from afterrun.errors import AfterrunError
from afterrun.model.diffs import OutcomeSummary
from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.results import Trial
from afterrun.model.transcript import Transcript
from afterrun.model.turns import Extent, Turn
from afterrun.model.values import dump_json
from afterrun.store.database import ID_START, Among, Database, Transaction
from afterrun.store.grades import GradeStore
from afterrun.store.hours import EPOCH
from afterrun.store.rows import DOCUMENT, Row, TranscriptRows

_NEARBY_SEARCHED = 20_000
"""How many transcripts `nearby_ids` searches: the same user's first, then the nearest in time."""
_NEARBY_REACHES = [timedelta(hours=8**step) for step in range(-1, 5)]
_NEARBY_PER_VALUE = 3
NEARBY_PER_TOOL = 30
_MAX_NEARBY_VALUES = 1000
_MOST_RARE_CALLERS = 100_000

HISTORY_TURNS = 50
"""How many of a conversation's earlier traces make up a turn's history."""

# One turn more shows whether a history lacks any.
_NEAR = f"ROWS BETWEEN {HISTORY_TURNS} PRECEDING AND {HISTORY_TURNS + 1} FOLLOWING"
_TURN_NAMES = ("id", "service", "session_id", "user_id")
_TURNS = dump_json([dict.fromkeys(_TURN_NAMES, "VARCHAR") | {"time": "BIGINT"}])
_MICROSECOND = timedelta(microseconds=1)

OUTCOME = TypeAdapter(OutcomeSummary)


class NoSuchTranscript(AfterrunError):
    """No transcript's id starts with what was given."""


@dataclass
class TrialRecord:
    """The stored result of one trial."""

    run_id: str
    task_id: str
    trial: int
    status: str
    score: float | None
    reason: str | None


class TranscriptStore:
    """Saves transcripts together with their messages, tool calls, grades and trials."""

    def __init__(self, database: Database, grades: GradeStore) -> None:
        self._database = database
        self._grades = grades

    def save(self, items: list[TranscriptRows], obsolete: list[str]) -> None:
        """Save transcripts in place of any with the same ids, and delete the obsolete ones."""
        with self._database.writing() as tables:
            _delete(tables, obsolete, "grades", "past_grades", "judge_queue", "scans", "suspicions")
            self._replace(tables, items)

    def imported_responses(self) -> dict[str, str]:
        """Return the transcript of each model's response that came from an imported log."""
        rows = self._database.rows(
            "SELECT id, response_ids FROM internal.transcripts WHERE len(response_ids) > 0"
            " AND list_has_any(dialects, ['agent-log', 'chat-log'])"
        )
        return {response: row["id"] for row in rows for response in row["response_ids"]}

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
                "outcome": OUTCOME.dump_json(trial.outcome).decode(),
                "origin": trial.origin,
                "task_version": trial.task_version,
                "extra": trial.extra,
            }
            for trial in trials
        ]
        items = [
            TranscriptRows.of(GradedTranscript(trial.transcript, trial.grades), False, [row])
            for trial, row in zip(trials, trial_rows, strict=True)
        ]
        with self._database.writing() as tables:
            self._replace(tables, items)

    def conversation(self, spellings: list[str], limit: int) -> list[str]:
        """Return the ids of the latest transcripts of a session or user, oldest first.

        `spellings` holds the forms in which its id may be stored. If one of them is the id of a
        transcript, the result is empty.
        """
        in_list = self._database.in_list.texts
        found = self._database.rows(
            "SELECT id FROM internal.transcripts"
            f" WHERE recorded AND (session_id {in_list} OR user_id {in_list})"
            f" AND NOT EXISTS (FROM internal.transcripts WHERE id {in_list})"
            " ORDER BY started_at DESC, id LIMIT ?",
            *[spellings] * 3,
            limit,
            among=spellings,
        )
        return [row["id"] for row in reversed(found)]

    def neighbours(self, turns: list[Turn]) -> list[Turn]:
        """Find the stored live turns near these, in the session or the user's part of it."""
        sessions = list({turn.session_id or "" for turn in turns})
        found = self._database.rows(
            f"""
            WITH stored AS (
                SELECT id, service, session_id, user_id, epoch_us(started_at) AS time, lent, shown,
                    false AS is_fresh
                FROM internal.transcripts WHERE session_id {self._database.in_list.texts}
                    AND source = 'live' AND started_at IS NOT NULL
            ), fresh AS (
                SELECT unnest(from_json(?::VARCHAR, '{_TURNS}'), recursive := true),
                    true AS is_fresh
            )
            SELECT * EXCLUDE (is_fresh)
            FROM (FROM fresh UNION ALL BY NAME FROM stored ANTI JOIN fresh USING (id))
            WINDOW session AS (PARTITION BY service, session_id)
            QUALIFY NOT is_fresh AND (
                bool_or(is_fresh) OVER (PARTITION BY service, session_id ORDER BY time, id {_NEAR})
                OR user_id IS NOT NULL AND bool_or(is_fresh) OVER (
                    PARTITION BY service, session_id, user_id ORDER BY time, id {_NEAR})
                -- The first and the last user by name show whether the session has several.
                OR id IN (
                    arg_min(id, user_id) OVER session, arg_max(id, user_id) OVER session)
                    AND min(user_id) OVER session <> max(user_id) OVER session)
            """,
            sessions,
            dump_json([_turn_row(turn) for turn in turns]),
            among=sessions,
        )
        return list(map(_turn_in, found))

    def load_many(self, ids: list[str]) -> list[Transcript]:
        return load_transcripts(self._database, ids) if ids else []

    def resolve(self, prefix: str) -> str:
        """Return the id that starts with this prefix, or fail unless there is just one."""
        starts = [prefix[:ID_START], prefix.strip().lower()[:ID_START]]
        found = self._database.rows(
            "SELECT id FROM internal.transcripts WHERE starts_with(id, $1) OR starts_with(id, $2)"
            " ORDER BY id = $1 DESC, id LIMIT 4",
            prefix,
            prefix.strip().lower(),
            among=starts if len(starts[1]) == ID_START else None,
        )
        ids: list[str] = [row["id"] for row in found]
        if not ids:
            raise NoSuchTranscript(
                f"no transcript's id starts with {prefix!r}. Find one with `afterrun failures` "
                'or `afterrun sql "select id, input from transcripts"`.'
            )
        if len(ids) > 1 and ids[0] != prefix:
            raise AfterrunError(
                f"{prefix!r} is the start of several ids, among them {', '.join(ids)}. "
                "Type more of it."
            )
        return ids[0]

    def load(self, transcript_id: str) -> GradedTranscript:
        with self._database.reading() as tables:
            query = "SELECT unpacked(document) AS document FROM internal.transcripts WHERE id = ?"
            [found] = tables.rows(query, transcript_id, among=[transcript_id])
            grades = tables.rows(
                "SELECT verdict, reason, step, grader, grader_version AS version, layer, weight,"
                " gates FROM internal.grades WHERE transcript_id = ? ORDER BY seq, grader",
                transcript_id,
                among=[transcript_id],
            )
        return GradedTranscript(
            DOCUMENT.validate_json(found["document"]), [Grade(**g) for g in grades]
        )

    def trial(self, transcript_id: str) -> tuple[TrialRecord, OutcomeSummary | None] | None:
        """Return the trial that made this transcript and its outcome, or None if none did."""
        query = (
            "SELECT run_id, task_id, trial, status, score, reason, outcome FROM internal.trials"
            " WHERE transcript_id = ?"
        )
        for row in self._database.rows(query, transcript_id, among=[transcript_id]):
            outcome = row.pop("outcome")
            return TrialRecord(**row), OUTCOME.validate_json(outcome) if outcome else None
        return None

    def latest_using_each_tool(
        self, service: str | None, limit: int, tools: list[str] | None = None
    ) -> list[Transcript]:
        """Load the latest recorded transcripts that call each tool.

        The limit applies to each tool, so that a rare tool is not crowded out. With `tools`, a
        large store may leave out the other tools, unless recent runs call them.
        """
        among = None if tools is None else self._enough_for_each_tool(service, limit, tools)
        latest = {
            one["id"]: one["time"]
            for own in self._latest_by_tool(service, limit, among).values()
            for one in own
        }
        ids = sorted(latest, key=lambda one: (latest[one] is None, latest[one], one))
        return load_transcripts(self._database, ids)

    def tools_by_service(self, recent: bool = False) -> list[tuple[str | None, list[str]]]:
        """List each service's tools. With `recent`, a large store leaves out its older runs."""
        found = self._database.rows(
            "SELECT service, list(DISTINCT name ORDER BY name) AS names FROM ("
            "  SELECT service, unnest(tool_names) AS name FROM internal.transcripts"
            f"  WHERE {(recent and self._recent_runs()) or 'recorded'})"
            " GROUP BY service ORDER BY service"
        )
        return [(row["service"], row["names"]) for row in found]

    def busy_services(self, runs: int, latest: int) -> dict[str | None, list[str]]:
        """Return the tools of each service that has so many of a file's latest live runs."""
        found = self._database.rows(
            "SELECT service, list_distinct(flatten(list(DISTINCT tool_names))) AS tools FROM ("
            "  SELECT service, tool_names FROM internal.transcripts WHERE source = 'live'"
            "  ORDER BY saved_in DESC LIMIT ?) GROUP BY service HAVING count(*) >= ?",
            *(latest, runs),
        )
        return {row["service"]: row["tools"] for row in found}

    def counts(self, ids: list[str] | None = None) -> dict[str, int]:
        """Count these transcripts, or else the live ones, and their grades by verdict."""
        chosen = "source = 'live'" if ids is None else f"{{}} {self._database.in_list.texts}"
        found = self._database.rows(
            "SELECT verdict, count(*) AS count FROM internal.grades"
            f" WHERE {chosen.format('transcript_id')} GROUP BY ALL"
            " UNION ALL SELECT 'transcripts', count(*) FROM internal.transcripts"
            f" WHERE {chosen.format('id')}",
            *([] if ids is None else [ids, ids]),
            among=ids,
        )
        return {row["verdict"]: row["count"] for row in found}

    def _recent_runs(self) -> str | None:
        """Return a SQL condition for enough of the latest runs, or None if there are too few."""
        now = datetime.now(UTC)
        for reach in _NEARBY_REACHES:
            test = f"recorded AND started_at > TIMESTAMPTZ '{now - reach}'"
            query = f"SELECT 1 FROM internal.transcripts WHERE {test} LIMIT 1 OFFSET ?"
            if self._database.rows(query, _NEARBY_SEARCHED):
                return test
        return None

    def _enough_for_each_tool(self, service: str | None, limit: int, tools: list[str]) -> Among:
        """Return the recent runs, and all that call a tool which is rare among those.

        Return None if searching the whole store is no more work.
        """
        if not (is_recent := self._recent_runs()):
            return None
        found = self._database.rows(
            f"SELECT id FROM internal.transcripts WHERE {is_recent}"
            f" ORDER BY started_at DESC, id DESC LIMIT {_NEARBY_SEARCHED}"
        )
        by_tool = self._latest_by_tool(service, limit, [row["id"] for row in found])
        rare = [tool for tool in {*tools, *by_tool} if len(by_tool.get(tool, ())) < limit]
        found = self._database.rows(
            "SELECT DISTINCT transcript_id AS id FROM internal.tool_calls"
            f" WHERE name {self._database.in_list.texts} LIMIT {_MOST_RARE_CALLERS}",
            rare,
            among=rare,
        )
        chosen = {row["id"] for row in chain(found, *by_tool.values())}
        return chosen if len(found) < _MOST_RARE_CALLERS else None

    def _latest_by_tool(
        self, service: str | None, limit: int, among: Among
    ) -> dict[str, list[Row]]:
        """Return for each tool the id and time of its latest callers, among these or all."""
        chosen = "true" if among is None else f"{{}} {self._database.in_list.texts}"
        found = self._database.rows(
            "SELECT name, max_by({'id': id, 'time': epoch_us(started_at)}, (started_at, id), ?)"
            " AS latest FROM internal.transcripts JOIN ("
            "  SELECT DISTINCT transcript_id AS id, name FROM internal.tool_calls"
            f"  WHERE {chosen.format('transcript_id')}) USING (id)"
            f" WHERE {chosen.format('id')} AND recorded AND (?::VARCHAR IS NULL OR service = ?)"
            " GROUP BY name",
            *(limit, *([] if among is None else [list(among)] * 2), service, service),
            among=among,
        )
        return {row["name"]: row["latest"] for row in found}

    def _replace(self, tables: Transaction, items: list[TranscriptRows]) -> None:
        # Delete and insert, because an UPDATE during a long query makes checkpoints fail.
        were_stored = _delete(tables, [item.transcript["id"] for item in items])
        tables.insert_transcripts([item.transcript for item in items])
        tables.insert("trials", [row for item in items for row in item.trials])
        tables.insert("messages", [row for item in items for row in item.messages])
        tables.insert("tool_calls", [row for item in items for row in item.tool_calls])
        self._grades.replace_all(tables, items, were_stored)


def load_transcripts(database: Database, ids: list[str]) -> list[Transcript]:
    """Load transcripts in the order of these ids, leaving out any that are not stored.

    It takes ids and not a subquery, so that a lake reads only the files that hold them.
    """
    with database.reading() as tables:
        columns = "id, unpacked(document) AS document"
        found = tables.fetch(columns, "transcripts", "id", ids).to_pylist()
    documents = {row["id"]: row["document"] for row in found}
    return [DOCUMENT.validate_json(documents[one]) for one in ids if documents.get(one)]


def nearby_ids(database: Database, source: str, values: list[str], tools: list[str]) -> list[str]:
    """Find the transcripts nearest in time to `source` that mention these values or call these
    tools.

    Each value and each tool has its own limit, so that a rare one is not crowded out.
    """
    cores = {re.sub(r"^\W+|\W+$", "", v, flags=re.ASCII) for v in values[:_MAX_NEARBY_VALUES]} - {
        ""
    }
    literals = [re.sub(r"([!-/:-@[-^`{-~])", r"\\\1", core) for core in sorted(cores, key=len)]
    pattern = rf"\b(?:{'|'.join(reversed(literals))})\b" if literals else r"\b\B"
    own, others = _nearest(database, source)
    ids = own + others
    with database.reading() as tables:
        columns = "transcript_id AS id, name, arguments, result"
        tables.cursor.register("calls", tables.fetch(columns, "tool_calls", "transcript_id", ids))
        found = tables.rows(
            """
            WITH near AS (
                SELECT id, nth, nth <= $2 AS is_own
                FROM unnest($1::VARCHAR[]) WITH ORDINALITY ids(id, nth)
            ), uses AS (
                SELECT id, name, 'arguments' AS place,
                    unnest(regexp_extract_all(arguments, $3)) AS value, $4 AS wanted
                FROM calls UNION
                SELECT id, name, 'result', unnest(regexp_extract_all(result, $3)), $4
                FROM calls UNION
                SELECT id, name, '', '', $5 FROM calls WHERE list_contains($6::VARCHAR[], name)
            )
            SELECT DISTINCT id FROM uses JOIN near USING (id) QUALIFY wanted >= row_number() OVER (
                PARTITION BY name, place, value, is_own ORDER BY nth)
            """,
            *(ids, len(own), pattern, _NEARBY_PER_VALUE, NEARBY_PER_TOOL, tools),
        )
    return sorted(row["id"] for row in found)


def _nearest(database: Database, source: str) -> tuple[list[str], list[str]]:
    """Return the transcripts to search, the nearest in time first: the user's own, and others."""
    query = "SELECT service, user_id, started_at FROM internal.transcripts WHERE id = ?"
    if not (found := database.rows(query, source, among=[source])):
        return [], []
    service, user, time = found[0].values()

    def nearest(limit: int, where: str, *values: object, among: Among = None) -> list[str]:
        with database.reading() as tables:
            ids: list[str] = tables.columns(
                f"SELECT id FROM internal.transcripts WHERE {where}"
                " AND recorded AND id <> ? AND service IS NOT DISTINCT FROM ?::VARCHAR"
                f" ORDER BY abs(epoch_us(started_at) - epoch_us(?::TIMESTAMPTZ)), id LIMIT {limit}",
                *(*values, source, service, time),
                among=among,
            )["id"]
        return ids

    own = [] if user is None else nearest(_NEARBY_SEARCHED, "user_id = ?", user, among=[user])
    limit, is_other = _NEARBY_SEARCHED - len(own), "(user_id = ?::VARCHAR) IS NOT TRUE"
    # A range of time lets a file skip row groups, and a lake files.
    for reach in _NEARBY_REACHES if time else ():
        in_reach = f"{is_other} AND started_at BETWEEN ? AND ?"
        if len(others := nearest(limit, in_reach, user, time - reach, time + reach)) == limit:
            return own, others
    return own, nearest(limit, is_other, user)


def _turn_row(turn: Turn) -> Row:
    time = ((turn.started_at or EPOCH) - EPOCH) // _MICROSECOND
    return dict(zip(_TURN_NAMES, turn, strict=False)) | {"time": time}


def _turn_in(row: Row) -> Turn:
    lent, shown = (row[name] and Extent(*row[name]) for name in ("lent", "shown"))
    started_at = EPOCH + row["time"] * _MICROSECOND
    return Turn(
        row["id"], row["service"], row["session_id"], row["user_id"], started_at, lent, shown
    )


def _delete(tables: Transaction, ids: list[str], *more_tables: str) -> bool:
    """Delete transcripts and the rows that belong to them. Return False if none was stored."""
    if not tables.delete("transcripts", "id", ids):
        return False
    for table in ("messages", "tool_calls", "trials", *more_tables):
        tables.delete(table, "transcript_id", ids)
    return True
