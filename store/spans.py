"""Raw spans and log records, and the mark up to which they have become graded transcripts."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict
from hashlib import blake2b
from typing import NamedTuple

from afterrun.model.feedback import EVALUATION_EVENT
from afterrun.model.spans import Batch, Join, LogRecord, Span
from afterrun.store.database import ANY_OF, Cursor, Database, columns, insert, insert_columns
from afterrun.store.span_rows import (
    LOG_COLUMNS,
    SPAN_COLUMNS,
    Columns,
    Stored,
    log_columns,
    span_columns,
)


class Arrival(NamedTuple):
    trace_id: str
    first_batch: int
    last_batch: int
    received_at: float
    records: int
    is_new: bool = False
    """The store had nothing of this trace before."""


class SpanStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        [marks] = database.rows(
            "SELECT (SELECT coalesce(max(batch), 0) FROM internal.arrivals) AS latest,"
            "       (SELECT coalesce(max(batch), 0) FROM internal.settled) AS settled"
        )
        self._settled: int = marks["settled"]
        self.latest_batch: int = max(marks["latest"], self._settled)

    def append(
        self, batch: Batch, joins: list[Join], received_at: float
    ) -> tuple[int, list[Arrival]]:
        """Commits the records that are not stored yet. Gives their count and their traces."""
        if not batch.spans and not batch.logs:
            return 0, []
        keys = _keys({record.trace_id for record in batch.records if record.trace_id})
        with self._database.writing() as cursor:
            known, batches = _earlier(cursor, keys)
            new = Batch(
                _new_spans(cursor, batch.spans, known, batches), _new_logs(cursor, batch.logs)
            )
            number = self.latest_batch = self.latest_batch + 1
            stamp = {"batch": number, "received_at": received_at}
            listed = _arrival_columns(new, keys, received_at)
            insert_columns(cursor, "spans", span_columns(new.spans), stamp)
            insert_columns(cursor, "logs", log_columns(new.logs), stamp)
            insert_columns(cursor, "arrivals", listed, stamp)
            counts = dict(zip(listed["trace_id"], listed["records"], strict=True))
            insert(cursor, "joins", [asdict(join) for join in joins if join.trace_id in counts])
        return len(new.records), [
            Arrival(trace_id, number, number, received_at, count, trace_id not in known)
            for trace_id, count in counts.items()
        ]

    def load(self, trace_ids: list[str]) -> dict[str, Batch]:
        with self._database.cursor() as cursor:
            cursor.begin()
            _, batches = _earlier(cursor, _keys(trace_ids))
            return _stored(cursor, trace_ids, _among("batch", batches)).traces()

    def load_new(self, arrivals: list[Arrival]) -> Stored:
        """For traces of which nothing came before these arrivals."""
        first, last = min(a.first_batch for a in arrivals), max(a.last_batch for a in arrivals)
        with self._database.cursor() as cursor:
            trace_ids = [arrival.trace_id for arrival in arrivals]
            return _stored(cursor, trace_ids, f"batch BETWEEN {first:d} AND {last:d}")

    def owners(self, trace_ids: list[str]) -> dict[str, str]:
        """For the groups of loose log records that touch these traces, the trace of each."""
        rows = self._database.rows(
            "WITH pairs AS NOT MATERIALIZED ("
            "  SELECT own.trace_id AS loose, other.trace_id AS owner"
            "  FROM internal.joins own JOIN internal.joins other USING (key)"
            "  WHERE own.loose AND NOT other.loose)"
            " SELECT loose, min(owner) AS owner FROM pairs"
            f" WHERE owner {ANY_OF} OR owner IN (SELECT owner FROM pairs WHERE loose {ANY_OF})"
            " GROUP BY loose",
            trace_ids,
            trace_ids,
        )
        return {row["loose"]: row["owner"] for row in rows}

    def trace_ids(self) -> list[str]:
        rows = self._database.rows(
            "SELECT trace_id FROM internal.arrivals GROUP BY ALL ORDER BY min(batch), trace_id"
        )
        return [row["trace_id"] for row in rows]

    def unsettled(self) -> list[Arrival]:
        rows = self._database.rows(
            "SELECT trace_id, min(batch) AS first_batch, max(batch) AS last_batch,"
            " max(received_at) AS received_at, sum(records)::BIGINT AS records"
            " FROM internal.arrivals WHERE batch > ? GROUP BY ALL ORDER BY first_batch",
            self._settled,
        )
        return [Arrival(**row) for row in rows]

    def mark_settled(self, batch: int) -> None:
        if batch > self._settled:
            with self._database.writing() as cursor:
                cursor.execute("INSERT INTO internal.settled VALUES (?)", [batch])
            self._settled = batch


def _keys(trace_ids: Iterable[str]) -> dict[str, int]:
    return {one: int(blake2b(one.encode(), digest_size=7).hexdigest(), 16) for one in trace_ids}


def _among(column: str, numbers: Collection[int]) -> str:
    """Written out, they let DuckDB skip the row groups that hold none of them."""
    return f"{column} IN ({','.join(map(str, numbers))})" if numbers else "false"


def _earlier(cursor: Cursor, keys: dict[str, int]) -> tuple[set[str], set[int]]:
    """Which of these traces are stored, and in which batches."""
    query = "SELECT key, batch FROM internal.arrivals WHERE key IN (SELECT unnest(?::BIGINT[]))"
    found = columns(cursor, query, str(list(keys.values())))
    seen = set(found["key"])
    return {one for one, key in keys.items() if key in seen}, set(found["batch"])


def _stored(cursor: Cursor, trace_ids: list[str], in_batches: str) -> Stored:
    where = f"WHERE {in_batches} AND trace_id {ANY_OF}"
    spans = f"SELECT {', '.join(SPAN_COLUMNS)} FROM internal.spans {where}"
    logs = f"SELECT {', '.join(LOG_COLUMNS)} FROM internal.logs {where} ORDER BY batch, seq"
    return Stored(columns(cursor, spans, trace_ids), columns(cursor, logs, trace_ids))


def _new_spans(cursor: Cursor, spans: list[Span], known: set[str], batches: set[int]) -> list[Span]:
    unseen = {(span.trace_id, span.span_id): span for span in spans}
    if unseen and known:
        query = (
            "SELECT trace_id, span_id FROM internal.spans"
            f" WHERE {_among('batch', batches)} AND trace_id {ANY_OF}"
        )
        for stored in zip(*columns(cursor, query, list(known)).values(), strict=True):
            unseen.pop(stored, None)
    return list(unseen.values())


def _new_logs(cursor: Cursor, logs: list[LogRecord]) -> list[LogRecord]:
    if not logs:
        return []
    unseen = {log.digest: log for log in logs}
    times = [log.event.time_ns for log in logs]
    query = (
        "SELECT digest FROM internal.logs"
        f" WHERE time_ns BETWEEN ?::UBIGINT AND ?::UBIGINT AND digest {ANY_OF}"
    )
    for digest in columns(cursor, query, min(times), max(times), list(unseen))["digest"]:
        unseen.pop(digest, None)
    return list(unseen.values())


def _arrival_columns(batch: Batch, keys: dict[str, int], received_at: float) -> Columns:
    times: dict[str, list[int]] = defaultdict(list)
    feedback: dict[str, list[int]] = defaultdict(list)
    for span in batch.spans:
        times[span.trace_id].append(span.start_ns)
    for log in batch.logs:
        if log.trace_id:
            kind = feedback if log.event.name == EVALUATION_EVENT else times
            kind[log.trace_id].append(log.event.time_ns)
    latest = feedback | times
    return {
        "key": [keys[one] for one in latest],
        "trace_id": list(latest),
        "records": [len(times.get(one, ())) + len(feedback.get(one, ())) for one in latest],
        "is_feedback": [one not in times for one in latest],
        "happened_at": [
            min(max(own) / 1e9, received_at) if all(own) else received_at for own in latest.values()
        ],
    }
