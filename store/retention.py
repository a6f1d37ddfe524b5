"""What has outlived the retention period, and what is kept all the same.

Traffic replaces itself. People's labels and the results of trials do not.
"""

from collections.abc import Container
from dataclasses import dataclass

from afterrun.model.feedback import LABEL
from afterrun.model.words import counted
from afterrun.store import erasure
from afterrun.store.database import ANY_OF, Database
from afterrun.store.spans import SpanStore
from afterrun.store.transcripts import HISTORY_TURNS

_LABELS = f"SELECT target FROM internal.feedback WHERE split_part(grader, ':', 1) = '{LABEL}'"
_TRIALS = "SELECT transcript_id FROM internal.trials"
# Traces and trials with nothing newer than $1, apart from feedback.
_OLD = (
    "SELECT trace_id AS id FROM internal.arrivals"
    " WHERE key IN (SELECT key FROM internal.arrivals WHERE happened_at < $1) GROUP BY ALL"
    " HAVING coalesce(max(happened_at) FILTER (NOT is_feedback), max(happened_at)) < $1"
    " UNION SELECT id FROM internal.transcripts WHERE NOT recorded AND epoch(started_at) < $1"
)
_OWNER = "id, service, session_id, user_id"
_ORIGINS = "SELECT origin FROM internal.trials"
# A trial was made from the transcript, or it names the user of a labelled or promoted turn that
# names none.
_LEADS_TO_RESULTS = (
    f"id IN ({_ORIGINS}) OR user_id IS NOT NULL AND session_id IN ("
    f" SELECT session_id FROM (SELECT {_OWNER} FROM internal.transcripts"
    f"  UNION ALL SELECT {_OWNER} FROM internal.expired)"
    f" WHERE user_id IS NULL AND id IN ({_LABELS} UNION {_ORIGINS}))"
)


@dataclass
class Results:
    labelled: int
    """Transcripts that a person has labelled."""
    trials: int

    def __str__(self) -> str:
        counts = {"labelled transcript": self.labelled, "trial result": self.trials}
        return " and ".join(counted(count, what) for what, count in counts.items() if count)

    def __bool__(self) -> bool:
        return bool(self.labelled or self.trials)


@dataclass
class Retention:
    database: Database
    spans: SpanStore
    cutoff: float
    keeps: Container[str]
    """Any of "labels" and "trials"."""

    def expired(self, limit: int | None) -> tuple[list[str], list[str]]:
        """The ids of traces and trials, and the digests of the log records in no trace."""
        kept = self._needed_by_labels()
        no_trial = f"AND id NOT IN ({_TRIALS})" if "trials" in self.keeps else ""
        ids = self.database.rows(
            f"SELECT id FROM ({_OLD}) WHERE id NOT IN (SELECT unnest($2::VARCHAR[])) {no_trial}"
            " LIMIT $3",
            *(self.cutoff, kept, limit),
        )
        loose = self.database.rows(
            "SELECT digest FROM internal.logs WHERE trace_id IS NULL AND received_at < ? LIMIT ?",
            *(self.cutoff, limit),
        )
        return [row["id"] for row in ids], [row["digest"] for row in loose]

    def old_results(self) -> tuple[Results, Results]:
        """Those that have expired, and those that are as old but are kept."""
        old = {row["id"] for row in self.database.rows(_OLD, self.cutoff)}
        expired = set(self.expired(None)[0])
        return self._results_among(expired), self._results_among(old - expired)

    def delete(self, ids: list[str], log_digests: list[str]) -> Results:
        """Notes whose they were, where `forget` needs that to find what stays."""
        if not ids:
            erasure.erase(self.database, [], log_digests)
            return Results(0, 0)
        lost = self._results_among(set(ids))
        with self.database.writing() as tables:
            owners = tables.rows(
                f"SELECT {_OWNER} FROM internal.transcripts WHERE id {ANY_OF}"
                f" AND ({_LEADS_TO_RESULTS}) AND id NOT IN (SELECT id FROM internal.expired)",
                ids,
            )
            tables.insert("expired", owners)
        erasure.erase(self.database, ids, log_digests)
        if lost:
            query = f"SELECT id FROM internal.expired WHERE ({_LEADS_TO_RESULTS}) IS NOT TRUE"
            erasure.erase_owners(self.database, [row["id"] for row in self.database.rows(query)])
        return lost

    def leave_out_of_trends(self) -> None:
        """People label failures above all, so what is kept would give its day a false rate."""
        if kept := self._needed_by_labels():
            with self.database.writing() as tables:
                outlived = tables.rows(
                    f"SELECT id FROM ({_OLD}) WHERE id IN (SELECT id FROM internal.traffic"
                    " WHERE source = 'live' AND id IN (SELECT unnest($2::VARCHAR[])))",
                    *(self.cutoff, kept),
                )
                tables.insert("outlived", outlived)

    def _results_among(self, ids: set[str]) -> Results:
        with self.database.reading() as tables:
            labelled, trials = tables.columns(_LABELS), tables.columns(_TRIALS)
        return Results(len(ids & {*labelled["target"]}), len(ids & {*trials["transcript_id"]}))

    def _needed_by_labels(self) -> list[str]:
        """The labelled traces, with all that it takes to grade them again: their conversations'
        earlier turns, their loose log records and their feedback."""
        found = self.database.rows(_LABELS) if "labels" in self.keeps else []
        if not (labelled := list({row["target"] for row in found})):
            return []
        turns = self.database.rows(
            f"""
            WITH turns AS (
                SELECT {_OWNER}, started_at, id {ANY_OF} AS is_labelled,
                    min(user_id) OVER session <> max(user_id) OVER session AS is_shared
                FROM internal.transcripts WHERE source = 'live' AND session_id IN (
                    SELECT session_id FROM internal.transcripts WHERE id {ANY_OF})
                WINDOW session AS (PARTITION BY service, session_id))
            SELECT id FROM turns QUALIFY bool_or(is_labelled) OVER (
                PARTITION BY service, session_id, CASE WHEN is_shared THEN user_id END
                ORDER BY started_at, id ROWS BETWEEN CURRENT ROW AND {HISTORY_TURNS} FOLLOWING)
            """,
            *(labelled, labelled),
        )
        ids = list({*labelled, *(row["id"] for row in turns)})
        carriers = erasure.carriers_of_feedback(self.database, labelled)
        return [*ids, *self.spans.loose_log_owners(ids), *carriers]
