"""What happens to a batch before it is acknowledged: limits, redaction and the commit."""

import threading
import time
from collections import Counter, OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass

from afterrun.collector.otlp import Refused, overloaded
from afterrun.collector.timeline import place_loose_logs
from afterrun.model.spans import TRIAL_MARK, Batch, LogRecord, Span
from afterrun.pipeline.backlog import Backlog
from afterrun.pipeline.health import StorageHealth
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.pipeline.shared_commits import SharedCommits
from afterrun.store.spans import CommitInDoubt, SpanStore

MAX_RECORDS_A_TRACE = 50_000
MAX_BACKLOG = 200_000
_COUNTED_TRACES = 50_000
_TOO_LONG = f"a trace has over {MAX_RECORDS_A_TRACE:,} spans and log records: start one a turn"


@dataclass
class Ingested:
    new_records: int
    trace_ids: list[str]
    rejected: dict[str, int]


class Intake:
    def __init__(
        self, spans: SpanStore, backlog: Backlog, setup: LiveSetup, health: StorageHealth
    ) -> None:
        self._spans = spans
        self._backlog = backlog
        self._setup = setup
        self._health = health
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self.committing = threading.Lock()
        """Held from before a batch is committed until it is in the backlog."""
        self._commits = SharedCommits[Batch, dict[str, int]](lambda b: self._commit(b, True)[2])

    def from_exporter(self, batch: Batch) -> dict[str, int]:
        if len(self._backlog) > MAX_BACKLOG:
            raise overloaded()
        return self._commits.submit(batch)

    def ingest(self, batch: Batch) -> Ingested:
        count, kept, [rejected] = self._commit([batch], is_live=False)
        trace_ids = dict.fromkeys(record.trace_id for record in kept.records if record.trace_id)
        return Ingested(count, list(trace_ids), rejected)

    def _commit(
        self, batches: list[Batch], is_live: bool
    ) -> tuple[int, Batch, list[dict[str, int]]]:
        """Gives how many records were new, all that were kept, and what each batch lost."""
        if problem := self._health.lack_of_room():
            raise Refused(503, problem)
        kept, joins, rejected, added = Batch(), [], [], Counter[str]()
        with self.committing:
            for batch in batches:
                live = batch.keeping(lambda record: TRIAL_MARK not in record.resource)
                joins += place_loose_logs(live)
                kept.extend(fitting := self._within_limit(live, added))
                over = len(live.records) - len(fitting.records)
                rejected.append({_TOO_LONG: over} if over else {})
            redacted = self._setup.redactor().batch(kept)
            try:
                with self._health.noting_faults(redacted) if kept.records else nullcontext():
                    count, arrivals = self._spans.append(redacted, joins, time.time(), is_live)
            except CommitInDoubt as doubt:
                # If they were stored, the sender's retry will add nothing that is to be graded.
                self._backlog.add(doubt.arrivals)
                raise
            self._backlog.add(arrivals, {join.trace_id for join in joins})
            for arrival in arrivals:
                self._sizes[arrival.trace_id] = (
                    self._sizes.pop(arrival.trace_id, 0) + arrival.records
                )
            while len(self._sizes) > _COUNTED_TRACES:
                self._sizes.popitem(last=False)
        return count, kept, rejected

    def _within_limit(self, batch: Batch, added: Counter[str]) -> Batch:
        def fits(record: Span | LogRecord) -> bool:
            if record.trace_id is None:
                return True
            added[record.trace_id] += 1
            size = self._sizes.get(record.trace_id, 0) + added[record.trace_id]
            return size <= MAX_RECORDS_A_TRACE

        return batch.keeping(fits)
