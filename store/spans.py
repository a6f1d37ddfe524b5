"""Raw spans, and the mark up to which they have become graded transcripts."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, fields

from afterrun.model.spans import Batch, Event, Span
from afterrun.model.values import dump_json
from afterrun.store.database import ANY_OF, Database, Row, fetch, insert

_COLUMNS = [field.name for field in fields(Span)]


@dataclass(frozen=True)
class Arrival:
    trace_id: str
    first_batch: int
    last_batch: int
    received_at: float


class SpanStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        [marks] = database.rows(
            "SELECT (SELECT coalesce(max(batch), 0) FROM internal.spans) AS latest,"
            "       (SELECT coalesce(max(batch), 0) FROM internal.settled) AS settled"
        )
        self._settled: int = marks["settled"]
        self.latest_batch: int = max(marks["latest"], self._settled)

    def append(self, batch: Batch, received_at: float) -> tuple[int, list[Arrival]]:
        """Commits the spans that are not stored yet. Gives their count and their traces."""
        spans = {(span.trace_id, span.span_id): span for span in batch.spans}
        if not spans:
            return 0, []
        with self._database.writing() as cursor:
            # A repeat has the same start, and asking for that lets DuckDB skip older row groups.
            starts = [span.start_ns for span in spans.values()]
            for row in fetch(
                cursor,
                "SELECT trace_id, span_id FROM internal.spans"
                f" WHERE start_ns BETWEEN ?::UBIGINT AND ?::UBIGINT AND trace_id {ANY_OF}",
                min(starts),
                max(starts),
                list({trace_id for trace_id, _ in spans}),
            ):
                spans.pop((row["trace_id"], row["span_id"]), None)
            number = self.latest_batch = self.latest_batch + 1
            stamp = {"batch": number, "received_at": received_at}
            insert(cursor, "spans", [_row(span) | stamp for span in spans.values()])
        traces = dict.fromkeys(trace_id for trace_id, _ in spans)
        return len(spans), [Arrival(trace, number, number, received_at) for trace in traces]

    def load(self, trace_ids: list[str]) -> dict[str, Batch]:
        traces: dict[str, Batch] = defaultdict(Batch)
        query = f"SELECT {', '.join(_COLUMNS)} FROM internal.spans WHERE trace_id {ANY_OF}"
        for row in self._database.rows(query, trace_ids):
            traces[row["trace_id"]].spans.append(_span(row))
        return traces

    def trace_ids(self) -> list[str]:
        query = "SELECT trace_id FROM internal.spans GROUP BY ALL ORDER BY min(batch), trace_id"
        return [row["trace_id"] for row in self._database.rows(query)]

    def unsettled(self) -> list[Arrival]:
        rows = self._database.rows(
            "SELECT trace_id, min(batch) AS first_batch, max(batch) AS last_batch,"
            " max(received_at) AS received_at FROM internal.spans WHERE batch > ? GROUP BY ALL",
            self._settled,
        )
        return [Arrival(**row) for row in rows]

    def mark_settled(self, batch: int) -> None:
        if batch > self._settled:
            with self._database.writing() as cursor:
                cursor.execute("INSERT INTO internal.settled VALUES (?)", [batch])
            self._settled = batch


def _row(span: Span) -> Row:
    return {name: getattr(span, name) for name in _COLUMNS} | {
        "service": span.service,
        "attributes": dump_json(span.attributes),
        "resource": dump_json(span.resource),
        "events": dump_json([asdict(event) for event in span.events]),
        "links": dump_json(span.links),
    }


def _span(row: Row) -> Span:
    for name in ("attributes", "resource", "events", "links"):
        row[name] = json.loads(row[name])
    row["events"] = [Event(**event) for event in row["events"]]
    return Span(**row)
