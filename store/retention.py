"""Deletes stored data that is older than the retention period, or that someone asks to forget.

New traffic takes the place of old, but people's labels and the results of trials cannot be
replaced, so retention can keep them.
"""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from afterrun.model.grading import LABEL
from afterrun.model.spans import Attributes
from afterrun.model.values import dump_json, pluralize
from afterrun.store.database import Database
from afterrun.store.spans import SpanStore
from afterrun.store.totals import drop_changed
from afterrun.store.transcripts import HISTORY_TURNS

_WORTH_A_CHECKPOINT = 1000
_ID_COLUMNS = [
    *((table, "trace_id") for table in ("spans", "logs", "joins", "arrivals")),
    *((table, "transcript_id") for table in ("messages", "tool_calls", "grades", "trials")),
    *(
        (table, "transcript_id")
        for table in ("past_grades", "offers", "judge_queue", "judge_cache")
    ),
    *((table, "transcript_id") for table in ("scans", "suspicions", "rule_verdicts")),
    *((table, "origin") for table in ("feedback", "grades", "past_grades")),
    ("feedback", "target"),
    ("outlived", "id"),
    ("transcripts", "id"),
]
_GUESSES_FROM = "SELECT id FROM internal.guesses WHERE list_has_any(sources, ?::VARCHAR[])"
_EMPTIED_RUNS = "SELECT id FROM internal.runs WHERE id NOT IN (SELECT run_id FROM internal.trials)"

_LABELS = f"SELECT target FROM internal.feedback WHERE split_part(grader, ':', 1) = '{LABEL}'"
_TRIALS = "SELECT transcript_id FROM internal.trials"
# Traces and trials with nothing newer than $1, apart from feedback.
_OLD = (
    "SELECT trace_id AS id FROM internal.arrivals"
    " WHERE key IN (SELECT key FROM internal.arrivals WHERE happened_at < $1) GROUP BY ALL"
    " HAVING coalesce(max(happened_at) FILTER (NOT is_feedback), max(happened_at)) < $1"
    " UNION SELECT id FROM internal.transcripts WHERE NOT recorded AND epoch(started_at) < $1"
)
_OWNER_COLUMNS = "id, service, session_id, user_id"
_ORIGINS = "SELECT origin FROM internal.trials"
# `forget` needs to know whose a transcript was if a trial was made from it. It also does if the
# transcript names the user of a session in which a labelled or promoted turn names none.
_NEEDED_BY_FORGET = (
    f"id IN ({_ORIGINS}) OR user_id IS NOT NULL AND session_id IN ("
    f" SELECT session_id FROM (SELECT {_OWNER_COLUMNS} FROM internal.transcripts"
    f"  UNION ALL SELECT {_OWNER_COLUMNS} FROM internal.expired)"
    f" WHERE user_id IS NULL AND id IN ({_LABELS} UNION {_ORIGINS}))"
)


@dataclass
class ResultCounts:
    """Counts of the labelled transcripts and trial results among some data."""

    labelled: int
    """How many transcripts have a label."""
    trials: int

    def __str__(self) -> str:
        counts = {"labelled transcript": self.labelled, "trial result": self.trials}
        return " and ".join(pluralize(count, what) for what, count in counts.items() if count)

    def __bool__(self) -> bool:
        return bool(self.labelled or self.trials)


@dataclass
class Retention:
    """Finds and deletes the data that has expired."""

    database: Database
    spans: SpanStore
    cutoff: float
    """Data from before this time, in seconds since the epoch, has expired."""
    keeps: Container[str]
    """What to keep however old it is: any of "labels" and "trials"."""

    def expired(self, limit: int | None) -> tuple[list[str], list[str]]:
        """Return the ids of expired traces and trials, and the digests of expired loose logs."""
        kept = self._needed_by_labels()
        no_trial = f"AND id NOT IN ({_TRIALS})" if "trials" in self.keeps else ""
        ids = self.database.rows(
            f"SELECT id FROM ({_OLD}) WHERE id NOT IN (SELECT unnest($2::VARCHAR[])) {no_trial}"
            " LIMIT $3",
            *(self.cutoff, kept, limit),
            among=self.spans.maybe_older_than(self.cutoff),
        )
        loose = self.database.rows(
            "SELECT digest FROM internal.logs WHERE trace_id IS NULL AND received_at < ? LIMIT ?",
            *(self.cutoff, limit),
        )
        return [row["id"] for row in ids], [row["digest"] for row in loose]

    def old_results(self) -> tuple[ResultCounts, ResultCounts]:
        """Count the results that have expired, and those that are as old but are kept."""
        old = {row["id"] for row in self.database.rows(_OLD, self.cutoff)}
        expired = set(self.expired(None)[0])
        return self._results_among(expired), self._results_among(old - expired)

    def delete(self, ids: list[str], log_digests: list[str]) -> ResultCounts:
        """Delete expired data, and count the results that were lost with it.

        It first records whose each transcript was, where `forget` will need that to find the data
        that is kept.
        """
        if not ids:
            erase(self.database, [], log_digests)
            return ResultCounts(0, 0)
        lost = self._results_among(set(ids))
        with self.database.writing() as tables:
            others = tables.columns(f"{_LABELS} UNION {_ORIGINS} WHERE origin IS NOT NULL")
            owners = tables.rows(
                f"SELECT {_OWNER_COLUMNS} FROM internal.transcripts WHERE id {tables.in_list.texts}"
                f" AND ({_NEEDED_BY_FORGET}) AND id NOT IN (SELECT id FROM internal.expired)",
                ids,
                among=ids + others["target"],
            )
            tables.insert("expired", owners)
        erase(self.database, ids, log_digests)
        # Until a checkpoint, DuckDB holds ten times as much for a deleted row in memory as in its
        # log, so the log's own limit comes too late.
        if len(ids) >= _WORTH_A_CHECKPOINT:
            self.database.checkpoint()
        if lost:
            query = f"SELECT id FROM internal.expired WHERE ({_NEEDED_BY_FORGET}) IS NOT TRUE"
            erase_owners(self.database, [row["id"] for row in self.database.rows(query)])
        return lost

    def leave_out_of_trends(self) -> None:
        """Exclude from trends the old transcripts that are kept only for their labels.

        People mostly label failures, so these would give their day a false pass rate.
        """
        if kept := self._needed_by_labels():
            with self.database.writing() as tables:
                outlived = tables.rows(
                    f"SELECT id FROM ({_OLD}) WHERE id IN (SELECT id FROM internal.traffic"
                    " WHERE source = 'live' AND id IN (SELECT unnest($2::VARCHAR[])))",
                    *(self.cutoff, kept),
                    among=kept,
                )
                tables.insert("outlived", outlived)

    def _results_among(self, ids: set[str]) -> ResultCounts:
        with self.database.reading() as tables:
            labelled, trials = tables.columns(_LABELS), tables.columns(_TRIALS)
        return ResultCounts(len(ids & {*labelled["target"]}), len(ids & {*trials["transcript_id"]}))

    def _needed_by_labels(self) -> list[str]:
        """Return the labelled traces, and all the traces needed to grade them again.

        Those hold their conversations' earlier turns, their loose log records and their feedback.
        """
        found = self.database.rows(_LABELS) if "labels" in self.keeps else []
        if not (labelled := list({row["target"] for row in found})):
            return []
        in_list = self.database.in_list.texts
        query = f"SELECT DISTINCT session_id FROM internal.transcripts WHERE id {in_list}"
        found = self.database.rows(query, labelled, among=labelled)
        sessions = [row["session_id"] for row in found if row["session_id"] is not None]
        turns = self.database.rows(
            f"""
            WITH turns AS (
                SELECT {_OWNER_COLUMNS}, started_at, id {in_list} AS is_labelled,
                    min(user_id) OVER session <> max(user_id) OVER session AS is_shared
                FROM internal.transcripts WHERE source = 'live' AND session_id {in_list}
                WINDOW session AS (PARTITION BY service, session_id))
            SELECT id FROM turns QUALIFY bool_or(is_labelled) OVER (
                PARTITION BY service, session_id, CASE WHEN is_shared THEN user_id END
                ORDER BY started_at, id ROWS BETWEEN CURRENT ROW AND {HISTORY_TURNS} FOLLOWING)
            """,
            *(labelled, sessions),
            among=sessions,
        )
        ids = list({*labelled, *(row["id"] for row in turns)})
        feedback = feedback_traces(self.database, labelled)
        return [*ids, *self.spans.loose_log_owners(ids), *feedback]


def erase(database: Database, ids: list[str], log_digests: list[str] | None = None) -> None:
    """Delete all rows of these traces or transcripts, and the log records with these digests.

    It uses several transactions, so that exporters can write in between.
    """
    for start in range(0, len(ids), database.traces_per_delete):
        with database.writing() as tables:
            piece = ids[start : start + database.traces_per_delete]
            targets = tables.columns(_feedback_targets(database), piece, among=piece)["target"]
            tables.delete("feedback", "target", targets)
            tables.delete("guesses", "id", tables.columns(_GUESSES_FROM, piece)["id"])
            for table, column in _ID_COLUMNS:
                tables.delete(table, column, piece)
            tables.delete("runs", "id", tables.columns(_EMPTIED_RUNS)["id"])
    if log_digests:
        with database.writing() as tables:
            tables.delete("logs", "digest", log_digests)
    database.sweep()  # Even with no ids, since an earlier call may have been interrupted.
    if ids:
        drop_changed(database)


def erase_owners(database: Database, ids: list[str]) -> None:
    """Delete the record that retention kept of whose these transcripts were."""
    with database.writing() as tables:
        tables.delete("expired", "id", ids)


class TranscriptOwner(NamedTuple):
    """The service, session and user that a transcript belongs to."""

    id: str
    service: str | None
    session_id: str | None
    user_id: str | None
    recorded: bool
    is_expired: bool


def records_mentioning(
    database: Database, texts: list[str]
) -> Iterator[tuple[str | None, str | None, list[Attributes]]]:
    """Find the spans and log records that have one of these texts as a value.

    Yield each one's trace id, its digest if it is a log record, and its attributes and resource.
    """
    rows = database.rows(
        "SELECT trace_id, digest, attributes, resource FROM ("
        "  SELECT trace_id, NULL AS digest, unpacked(attributes) AS attributes, resource"
        "  FROM internal.spans UNION ALL"
        "  SELECT trace_id, digest, attributes, resource FROM internal.logs)"
        " WHERE regexp_matches(attributes::VARCHAR, $1) OR regexp_matches(resource::VARCHAR, $1)",
        # Match only a whole JSON value, which may itself be inside JSON text, because a short id is
        # part of a great many other values.
        rf"""[":] ?({"|".join(re.escape(dump_json(text)[1:-1]) for text in texts)})[\\",}}]""",
    )
    for row in rows:
        places = [json.loads(row["attributes"]), json.loads(row["resource"])]
        yield row["trace_id"], row["digest"], places


def transcripts_of(database: Database, column: str, values: list[str]) -> list[TranscriptOwner]:
    """Find the transcripts whose column has one of these values.

    Expired transcripts are included if retention recorded whose they were.
    """
    where = f"WHERE {column} {database.in_list.texts}"
    found = database.rows(
        "SELECT id, service, session_id, user_id, recorded, false AS is_expired"
        f" FROM internal.transcripts {where} UNION ALL"
        f" SELECT id, service, session_id, user_id, true, true FROM internal.expired {where}",
        *(values, values),
    )
    return [TranscriptOwner(**row) for row in found]


def feedback_traces(database: Database, ids: list[str]) -> list[str]:
    """Return the traces that hold nothing but feedback on these transcripts."""
    with database.reading() as tables:
        in_list = tables.in_list.texts
        targets = tables.columns(_feedback_targets(database), ids, among=ids)["target"]
        query = f"SELECT origin FROM internal.feedback WHERE target {in_list}"
        origins = list(set(tables.columns(query, targets, among=targets)["origin"]) - {None})
        query = f"SELECT id FROM internal.transcripts WHERE id {in_list}"
        return list(set(origins) - set(tables.columns(query, origins, among=origins)["id"]))


def trials_made_from(database: Database, ids: list[str]) -> list[str]:
    """Return the transcript ids of the trials whose tasks were promoted from these transcripts."""
    query = f"SELECT transcript_id FROM internal.trials WHERE origin {database.in_list.texts}"
    return [row["transcript_id"] for row in database.rows(query, ids)]


def _feedback_targets(database: Database) -> str:
    """Return a query for every id by which feedback can name the transcripts in its parameter."""
    return (
        "SELECT unnest(list_append(response_ids, id)) AS target FROM internal.transcripts"
        f" WHERE id {database.in_list.texts}"
    )
