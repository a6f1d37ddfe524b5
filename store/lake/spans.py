"""Raw records in a lake, and the list of the batches that have become graded transcripts."""

import random
import time

from afterrun.model.spans import Batch, LogRecord
from afterrun.store.database import ANY_NUMBER, ANY_OF, Transaction
from afterrun.store.spans import Arrival, SpanStore

_UNSETTLED = "SELECT batch FROM internal.arrivals EXCEPT SELECT batch FROM internal.settled"


class LakeSpans(SpanStore):
    _latest = 0

    def unprocessed(self) -> list[int]:
        """Collectors commit in any order, so no one number could mark how far grading has got."""
        return [row["batch"] for row in self._database.rows(f"{_UNSETTLED} ORDER BY batch")]

    def arrivals(self, batches: list[int]) -> list[Arrival]:
        """One for each trace in each of them."""
        if not batches:
            return []
        rows = self._database.rows(
            "SELECT trace_id, batch AS first_batch, batch AS last_batch, received_at, records"
            f" FROM internal.arrivals WHERE batch {ANY_NUMBER} ORDER BY batch",
            batches,
        )
        return [Arrival(**row) for row in rows]

    def waiting(self) -> tuple[int, float | None]:
        """How many traces came in those batches, and when the first did."""
        [row] = self._database.rows(
            "SELECT count(DISTINCT key) AS count, min(received_at) AS since"
            f" FROM internal.arrivals WHERE batch IN ({_UNSETTLED})"
        )
        return row["count"], row["since"]

    def with_feedback(self) -> set[str]:
        """The traces of which some batch brought nothing but feedback."""
        query = "SELECT DISTINCT trace_id FROM internal.arrivals WHERE is_feedback"
        return {row["trace_id"] for row in self._database.rows(query)}

    def mark_processed(self, batches: list[int]) -> None:
        with self._database.writing() as tables:
            tables.insert_columns("settled", {"batch": list(batches)})

    def unlisted_traces(self, cutoff: float) -> list[str]:
        """The old traces of which a collector stored records, but died before it listed any."""
        found = self._database.rows(
            "SELECT trace_id FROM internal.spans WHERE received_at < $1"
            " UNION SELECT trace_id FROM internal.logs WHERE received_at < $1 AND trace_id <> ''"
            " EXCEPT SELECT trace_id FROM internal.arrivals",
            cutoff,
        )
        return [row["trace_id"] for row in found]

    def _unstored(self, tables: Transaction, batch: Batch, is_live: bool) -> tuple[Batch, set[str]]:
        """A search of the lake would hold exporters up. Their repeats are dropped on reading."""
        if not is_live:
            new, known = super()._unstored(tables, batch, is_live)
            return Batch(new.spans, _unlisted(tables, batch.logs, new.logs)), known
        spans = {(span.trace_id, span.span_id): span for span in batch.spans}
        return Batch([*spans.values()], [*{log.digest: log for log in batch.logs}.values()]), set()

    def _open_batch(self, tables: Transaction, is_live: bool) -> int:
        """In order of time, so that a number leads to few files, and unlike other collectors'."""
        self._latest = max(time.time_ns() + random.randrange(1000), self._latest + 1)
        if not is_live:  # `import` grades what it brings, and knows where its traces end
            tables.insert("settled", [{"batch": self._latest}])
        return self._latest


def _unlisted(tables: Transaction, logs: list[LogRecord], new: list[LogRecord]) -> list[LogRecord]:
    """The new ones, and those stored by a process that died before it listed their batch."""
    fresh, every = {log.digest for log in new}, {log.digest: log for log in logs}
    if not (stored := [key for key, log in every.items() if log.trace_id and key not in fresh]):
        return new
    query = (
        "SELECT digest FROM internal.logs SEMI JOIN internal.arrivals USING (trace_id, batch)"
        f" WHERE digest {ANY_OF}"
    )
    fresh |= set(stored) - set(tables.columns(query, stored)["digest"])
    return [log for digest, log in every.items() if digest in fresh]
