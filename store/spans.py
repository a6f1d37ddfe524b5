"""Raw spans and log records, and the mark up to which they have become graded transcripts."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, fields

from afterrun.model.spans import Batch, Event, Join, LogRecord, Span
from afterrun.model.values import dump_json
from afterrun.store.database import ANY_OF, Cursor, Database, Row, fetch, insert

_SPAN_COLUMNS = [field.name for field in fields(Span)]


@dataclass(frozen=True)
class Arrival:
    trace_id: str
    first_batch: int
    last_batch: int
    received_at: float
    records: int


class SpanStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        [marks] = database.rows(
            "SELECT (SELECT coalesce(max(batch), 0) FROM internal.records) AS latest,"
            "       (SELECT coalesce(max(batch), 0) FROM internal.settled) AS settled"
        )
        self._settled: int = marks["settled"]
        self.latest_batch: int = max(marks["latest"], self._settled)

    def append(
        self, batch: Batch, joins: list[Join], received_at: float
    ) -> tuple[int, list[Arrival]]:
        """Commits the records that are not stored yet. Gives their count and their traces."""
        if not batch.records:
            return 0, []
        with self._database.writing() as cursor:
            new = Batch(_new_spans(cursor, batch.spans), _new_logs(cursor, batch.logs))
            number = self.latest_batch = self.latest_batch + 1
            stamp = {"batch": number, "received_at": received_at}
            counts = Counter(record.trace_id for record in new.records)
            insert(cursor, "spans", [_span_row(span) | stamp for span in new.spans])
            insert(
                cursor,
                "logs",
                [_log_row(log) | stamp | {"seq": n} for n, log in enumerate(new.logs)],
            )
            insert(cursor, "joins", [asdict(join) for join in joins if join.trace_id in counts])
        arrivals = [Arrival(t, number, number, received_at, n) for t, n in counts.items() if t]
        return counts.total(), arrivals

    def load(self, trace_ids: list[str]) -> dict[str, Batch]:
        traces: dict[str, Batch] = defaultdict(Batch)
        query = f"SELECT {', '.join(_SPAN_COLUMNS)} FROM internal.spans WHERE trace_id {ANY_OF}"
        for row in self._database.rows(query, trace_ids):
            traces[row["trace_id"]].spans.append(_span(row))
        query = f"FROM internal.logs WHERE trace_id {ANY_OF} ORDER BY batch, seq"
        for row in self._database.rows(query, trace_ids):
            traces[row["trace_id"]].logs.append(_log(row))
        return dict(traces)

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
            "SELECT trace_id FROM internal.records WHERE trace_id IS NOT NULL"
            " GROUP BY ALL ORDER BY min(batch), trace_id"
        )
        return [row["trace_id"] for row in rows]

    def unsettled(self) -> list[Arrival]:
        rows = self._database.rows(
            "SELECT trace_id, min(batch) AS first_batch, max(batch) AS last_batch,"
            " max(received_at) AS received_at, count(*) AS records FROM internal.records"
            " WHERE batch > ? AND trace_id IS NOT NULL GROUP BY ALL ORDER BY first_batch",
            self._settled,
        )
        return [Arrival(**row) for row in rows]

    def mark_settled(self, batch: int) -> None:
        if batch > self._settled:
            with self._database.writing() as cursor:
                cursor.execute("INSERT INTO internal.settled VALUES (?)", [batch])
            self._settled = batch


def _new_spans(cursor: Cursor, spans: list[Span]) -> list[Span]:
    if not spans:
        return []
    unseen = {(span.trace_id, span.span_id): span for span in spans}
    # A repeat has the same start, and asking for that lets DuckDB skip older row groups.
    # The second's margin is for files, which may round times that an exporter sent exactly.
    starts = [span.start_ns for span in spans]
    for row in fetch(
        cursor,
        "SELECT trace_id, span_id FROM internal.spans"
        f" WHERE start_ns BETWEEN ?::UBIGINT AND ?::UBIGINT AND trace_id {ANY_OF}",
        max(min(starts) - 10**9, 0),
        min(max(starts) + 10**9, 2**64 - 1),
        list({span.trace_id for span in spans}),
    ):
        unseen.pop((row["trace_id"], row["span_id"]), None)
    return list(unseen.values())


def _new_logs(cursor: Cursor, logs: list[LogRecord]) -> list[LogRecord]:
    if not logs:
        return []
    unseen = {log.digest: log for log in logs}
    times = [log.event.time_ns for log in logs]
    for row in fetch(
        cursor,
        "SELECT digest FROM internal.logs"
        f" WHERE time_ns BETWEEN ?::UBIGINT AND ?::UBIGINT AND digest {ANY_OF}",
        min(times),
        max(times),
        list(unseen),
    ):
        unseen.pop(row["digest"], None)
    return list(unseen.values())


def _span_row(span: Span) -> Row:
    return {name: getattr(span, name) for name in _SPAN_COLUMNS} | {
        "service": span.service,
        "attributes": dump_json(span.attributes),
        "resource": dump_json(span.resource),
        "events": dump_json([[e.name, e.time_ns, e.attributes, e.body] for e in span.events]),
        "links": dump_json(span.links),
    }


def _span(row: Row) -> Span:
    for name in ("attributes", "resource", "events", "links"):
        row[name] = json.loads(row[name])
    row["events"] = [Event(*event) for event in row["events"]]
    return Span(**row)


def _log_row(log: LogRecord) -> Row:
    return {
        "digest": log.digest,
        "trace_id": log.trace_id,
        "span_id": log.span_id,
        "service": log.service,
        "name": log.event.name,
        "time_ns": log.event.time_ns,
        "attributes": dump_json(log.event.attributes),
        "body": dump_json(log.event.body),
        "resource": dump_json(log.resource),
    }


def _log(row: Row) -> LogRecord:
    attributes, body, resource = (json.loads(row[n]) for n in ("attributes", "body", "resource"))
    event = Event(row["name"], row["time_ns"], attributes, body)
    return LogRecord(row["digest"], row["trace_id"], row["span_id"], event, resource)
