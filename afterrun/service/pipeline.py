"""From raw records to graded transcripts. After a crash it picks up where it had got to."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain, groupby
from math import ceil

from afterrun.collector import chat_log
from afterrun.collector.assembly import assemble
from afterrun.collector.completeness import has_root
from afterrun.collector.evaluations import feedback_in, is_evaluation, without_feedback
from afterrun.errors import describe
from afterrun.model.grading import Graded
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.service.backlog import ROOT_WAIT_SECONDS, Backlog
from afterrun.service.live_setup import LiveSetup, Setup
from afterrun.service.sessions import share_history
from afterrun.store.database import STORAGE_FAULTS
from afterrun.store.grades import GradeStore
from afterrun.store.rows import Rows
from afterrun.store.spans import Arrival, SpanStore
from afterrun.store.transcripts import TranscriptStore

TRACES_AT_ONCE = 200
TRACES_A_ROUND = 5000
RECORDS_A_JOB = 2500
_BUSY_TRACES = 300

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self,
        spans: SpanStore,
        transcripts: TranscriptStore,
        grades: GradeStore,
        backlog: Backlog,
        setup: LiveSetup,
        mark_progress: Callable[[], None],
    ) -> None:
        self._spans = spans
        self._transcripts = transcripts
        self._grades = grades
        self._backlog = backlog
        self._setup = setup
        self._mark_progress = mark_progress
        self.settling = threading.Lock()
        """Held while transcripts are made, so that none is written for a trace being deleted."""

    def settle_due(self, now: float, stop: threading.Event | None = None) -> None:
        """Takes the traces that have been quiet for long enough."""
        if len(self._backlog) >= _BUSY_TRACES:  # while the first of them are not yet due
            self._setup.last_good().workers.start_all()
        due = [arrival.trace_id for arrival in self._backlog.due(now)]
        for some in _pieces(due, TRACES_A_ROUND):
            setup = self._setup.last_good()
            for rest in _pieces(self._left_by_workers(some, setup, now), TRACES_AT_ONCE):
                if stop and stop.is_set():
                    return
                self._settle(rest, setup, now)
            if stop and stop.is_set():
                return

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        """Takes these traces as ended. With `again`, also grades those that were graded already."""
        setup = self._setup.current()
        for rest in _pieces(self._left_by_workers(trace_ids, setup, time.time()), TRACES_AT_ONCE):
            # A trace that is still arriving is left to the backlog when all are graded again.
            self._settle(rest, setup, time.time() if again else None, again)

    def _left_by_workers(self, ids: list[str], setup: Setup, now: float) -> list[str]:
        """Most traces are new and stand alone. Those are made side by side, in other processes."""
        with self.settling:
            new = [arrival for arrival in self._backlog.among(ids) if arrival.is_new]
            if not setup.workers.are_worth_it(sum(arrival.records for arrival in new)):
                return ids
            arrivals = [one for one in self._backlog.take(a.trace_id for a in new) if one.is_new]
            # One thread more than there are workers, so that none waits while the store is used.
            with ThreadPoolExecutor(setup.workers.count + 1, "making") as threads:
                made = threads.map(partial(self._make, setup, now), _jobs(arrivals))
                done = set(chain.from_iterable(made))
            self._mark_progress()
        return [one for one in ids if one not in done]

    def _make(self, setup: Setup, now: float, arrivals: list[Arrival]) -> set[str]:
        try:
            made, empty = setup.workers.make(self._spans.load_new(arrivals))
            done = {*self._transcripts.add_lone(made), *empty}
        except STORAGE_FAULTS:
            raise
        except Exception:  # the careful way will find the trace that is to blame
            return set()
        for arrival in arrivals:
            if arrival.trace_id in done:
                self._backlog.settle(arrival, graded=True)
                self._backlog.rest(arrival.trace_id, arrival.records, now)
        return done

    def _settle(self, ids: list[str], setup: Setup, now: float | None, again: bool = False) -> None:
        """With no `now`, no trace waits for its root."""
        with self.settling:
            ids = ids if again else [arrival.trace_id for arrival in self._backlog.among(ids)]
            owners = self._spans.owners(ids)
            ids = list({*ids, *owners, *owners.values()})
            arrivals = self._backlog.take(ids)
            traces = self._spans.load(ids)
            for loose, owner in owners.items():
                traces.setdefault(owner, Batch()).extend(traces.pop(loose, Batch()))
            self._save_feedback(traces, setup)
            if not again:  # or late feedback would pick which old runs today's graders see
                for trace_id in self._with_only_new_feedback(traces, arrivals) - {*owners.values()}:
                    del traces[trace_id]
            # Half a trace fails graders falsely, so it is listed but not graded yet.
            waiting = {
                arrival.trace_id
                for arrival in arrivals
                if now is not None
                and arrival.trace_id in traces
                and abs(now - arrival.received_at) < ROOT_WAIT_SECONDS
                and not has_root(traces[arrival.trace_id].spans)
            }
            self._save_each(traces, waiting, list(owners), setup)
            for arrival in arrivals:
                self._backlog.settle(arrival, graded=arrival.trace_id not in waiting)
            if now is not None:
                for trace_id, trace in traces.items():
                    self._backlog.rest(trace_id, len(trace.records), now)
            self._mark_progress()

    def _save_feedback(self, traces: dict[str, Batch], setup: Setup) -> None:
        """Feedback that we cannot read or store costs no transcript, and no other trace's."""
        names, scales = {grader.name for grader in setup.graders}, setup.config.feedback
        try:
            self._grades.add_feedback(
                [one for item in traces.items() for one in feedback_in(*item, scales, names)]
            )
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            for trace_id, trace in traces.items():
                if len(traces) > 1:
                    self._save_feedback({trace_id: trace}, setup)
                else:
                    log.warning("%s: its feedback was not read: %s", trace_id, describe(error))

    def _with_only_new_feedback(self, traces: dict[str, Batch], new: list[Arrival]) -> set[str]:
        first_batches = {
            arrival.trace_id: arrival.first_batch
            for arrival in new
            if any(map(is_evaluation, traces.get(arrival.trace_id, Batch()).logs))
        }
        return self._grades.with_only_new_feedback(first_batches)

    def _save_each(
        self, traces: dict[str, Batch], waiting: set[str], obsolete: list[str], setup: Setup
    ) -> None:
        """One trace that we cannot read or store must not hold up the others."""
        try:
            self._save(traces, waiting, obsolete, setup)
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            if len(traces) > 1:
                for trace_id, trace in traces.items():
                    self._save_each({trace_id: trace}, waiting, obsolete, setup)
                return
            stubs = [setup.grade(_unreadable(*trace, error)) for trace in traces.items()]
            self._transcripts.save([Rows.of_recorded(stub, None) for stub in stubs], obsolete)

    def _save(
        self, traces: dict[str, Batch], waiting: set[str], obsolete: list[str], setup: Setup
    ) -> None:
        made = [
            assemble(trace_id, without_feedback(trace), setup.config.prices)
            for trace_id, trace in traces.items()
        ]
        fresh = [transcript for transcript in made if transcript]
        later = share_history(fresh, obsolete, self._transcripts)
        under_way = {arrival.trace_id for arrival in self._backlog.among(t.id for t in later)}
        graded = [
            Graded(transcript, []) if transcript.id in waiting else setup.grade(transcript)
            for transcript in fresh + [turn for turn in later if turn.id not in under_way]
        ]
        results = {key: chat_log.trial_of(trace) for key, trace in traces.items()}
        if graded or obsolete:
            rows = [Rows.of_recorded(one, results.get(one.transcript.id)) for one in graded]
            self._transcripts.save(rows, obsolete)


def _pieces(ids: list[str], size: int) -> Iterator[list[str]]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def _jobs(arrivals: list[Arrival]) -> list[list[Arrival]]:
    """Of about the same size, and at least two, so that a small round is shared too."""
    records = sum(arrival.records for arrival in arrivals)
    size = records / max(2, ceil(records / RECORDS_A_JOB))
    before = accumulate((arrival.records for arrival in arrivals), initial=0)
    places = groupby(zip(arrivals, before, strict=False), lambda pair: pair[1] // size)
    return [[arrival for arrival, _ in pairs] for _, pairs in places]


def _unreadable(trace_id: str, trace: Batch, error: Exception) -> Transcript:
    warning = f"Afterrun could not read this trace; please report it: {describe(error)[:300]}"
    log.warning("%s: %s", trace_id, warning)
    service = next((record.service for record in trace.records), None)
    return Transcript(
        trace_id, service=service, calls_known=False, complete=False, warnings=[warning]
    )
