"""Raw records in a file, and the mark up to which they have become graded transcripts."""

from afterrun.store.database import Database, Transaction
from afterrun.store.spans import Arrival, SpanStore


class FileSpans(SpanStore):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        [marks] = database.rows(
            "SELECT (SELECT coalesce(max(batch), 0) FROM internal.arrivals) AS latest,"
            "       (SELECT coalesce(max(batch), 0) FROM internal.settled) AS settled"
        )
        self._settled: int = marks["settled"]
        self._latest: int = max(marks["latest"], self._settled)

    def unprocessed(self) -> list[Arrival]:
        rows = self._database.rows(
            "SELECT trace_id, min(batch) AS first_batch, max(batch) AS last_batch,"
            " max(received_at) AS received_at, sum(records)::BIGINT AS records"
            " FROM internal.arrivals WHERE batch > ? GROUP BY ALL ORDER BY first_batch",
            self._settled,
        )
        return [Arrival(**row) for row in rows]

    def mark_processed(self, oldest_open: int | None) -> None:
        batch = self._latest if oldest_open is None else oldest_open - 1
        if batch > self._settled:
            with self._database.writing() as tables:
                tables.insert("settled", [{"batch": batch}])
            self._settled = batch

    def _open_batch(self, tables: Transaction, is_live: bool) -> int:
        self._latest += 1
        return self._latest
