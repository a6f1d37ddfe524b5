"""From spans to graded transcripts. After a crash it picks up where the store says it stopped."""

import logging
import threading
import time
from collections.abc import Iterable

from afterrun.collector.assembly import assemble
from afterrun.collector.completeness import has_root
from afterrun.errors import describe
from afterrun.model.grading import Graded
from afterrun.model.spans import TRIAL_MARK, Batch
from afterrun.model.transcript import Transcript
from afterrun.service.backlog import ROOT_WAIT_SECONDS, Backlog
from afterrun.service.live_setup import LiveSetup, Setup
from afterrun.store.spans import Arrival, SpanStore
from afterrun.store.transcripts import TranscriptStore

TRACES_AT_ONCE = 200

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, spans: SpanStore, transcripts: TranscriptStore, setup: LiveSetup) -> None:
        self._spans = spans
        self._transcripts = transcripts
        self._setup = setup
        self._backlog = Backlog(spans.unsettled())
        # No batch may be committed and not yet in the backlog while the mark is being moved.
        self._arriving = threading.Lock()
        self._settling = threading.Lock()

    def ingest(self, batch: Batch) -> int:
        """Commits the batch, and gives the number of spans that were new."""
        live = Batch([span for span in batch.spans if TRIAL_MARK not in span.resource])
        with self._arriving:
            count, arrivals = self._spans.append(live, time.time())
            self._backlog.add(arrivals)
        return count

    def settle_due(self, now: float, stop: threading.Event | None = None) -> None:
        """Takes the traces that have been quiet for long enough."""
        due = [arrival.trace_id for arrival in self._backlog.due(now)]
        for start in range(0, len(due), TRACES_AT_ONCE):
            if stop and stop.is_set():
                return
            self._settle(due[start : start + TRACES_AT_ONCE], self._setup.last_good(), now)

    def finish(self, trace_ids: list[str], again: bool = False) -> dict[str, int]:
        """Takes these traces as ended. With `again`, also grades those that were graded already."""
        setup = self._setup.current()
        # A trace that is still arriving is left to the backlog when all are graded again.
        self._settle(trace_ids, setup, time.time() if again else None, again)
        return self._transcripts.live_counts(trace_ids)

    def _settle(
        self, trace_ids: list[str], setup: Setup, now: float | None, again: bool = False
    ) -> None:
        """With no `now`, no trace waits for its root."""
        with self._settling:
            arrivals = self._backlog.among(trace_ids)
            traces = self._spans.load(trace_ids if again else [a.trace_id for a in arrivals])
            # Half a trace fails graders falsely, so it is listed but not graded yet.
            waiting = {
                arrival.trace_id
                for arrival in arrivals
                if now is not None
                and abs(now - arrival.received_at) < ROOT_WAIT_SECONDS
                and not has_root(traces[arrival.trace_id].spans)
            }
            graded = [
                Graded(transcript, []) if trace_id in waiting else setup.grade(transcript)
                for trace_id, trace in traces.items()
                if (transcript := _assemble(trace_id, trace))
            ]
            if graded:
                self._transcripts.save(graded)
            self._advance(arrivals, waiting)

    def _advance(self, arrivals: Iterable[Arrival], waiting: set[str]) -> None:
        for arrival in arrivals:
            self._backlog.settle(arrival, graded=arrival.trace_id not in waiting)
        with self._arriving:
            oldest = self._backlog.oldest_batch()
            self._spans.mark_settled(self._spans.latest_batch if oldest is None else oldest - 1)


def _assemble(trace_id: str, trace: Batch) -> Transcript | None:
    try:
        return assemble(trace_id, trace)
    except Exception as error:  # one trace must not hold up the others, and its spans are kept
        warning = f"Afterrun could not read this trace; please report it: {describe(error)}"
        log.warning("%s: %s", trace_id, warning)
        return Transcript(
            trace_id,
            service=trace.spans[0].service,
            calls_known=False,
            complete=False,
            warnings=[warning],
        )
