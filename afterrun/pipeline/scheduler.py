"""The traces that have records which no transcript reflects yet.

From raw records to graded transcripts. After a crash it picks up where it had got to.
"""

import logging
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain, groupby
from math import ceil

from afterrun.errors import describe
from afterrun.pipeline.live_setup import LiveSetup, ProjectSetup
from afterrun.pipeline.processor import AssembledTrace, Draft, TraceProcessor, unreadable
from afterrun.pipeline.sessions import share_history
from afterrun.store.database import STORAGE_FAULTS
from afterrun.store.grades import GradeStore
from afterrun.store.spans import Arrival, SpanStore
from afterrun.store.transcripts import TranscriptStore

QUIET_SECONDS = 1.0
ROOT_WAIT_SECONDS = 60.0
# A trace is assembled whole each time, so a huge one that keeps growing would starve the others.
REST_SECONDS_A_RECORD = 0.001


class Backlog:
    def __init__(self, arrivals: Iterable[Arrival]) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, Arrival] = {}
        self._waiting_for_root: set[str] = set()
        self._rests: dict[str, tuple[float, float]] = {}
        self.add(arrivals)

    def __len__(self) -> int:
        return len(self._open)

    def count_new(self) -> int:
        with self._lock:
            return sum(arrival.is_new for arrival in self._open.values())

    def add(self, arrivals: Iterable[Arrival], joined: Container[str] = ()) -> None:
        """Those that are `joined` may have records under another id."""
        with self._lock:
            for arrival in arrivals:
                if earlier := self._open.get(arrival.trace_id):
                    records = earlier.records + arrival.records
                    arrival = earlier._replace(
                        first_batch=min(earlier.first_batch, arrival.first_batch),
                        last_batch=arrival.last_batch,
                        received_at=arrival.received_at,
                        records=records,
                    )
                if arrival.trace_id in joined:
                    arrival = arrival._replace(is_new=False)
                self._open[arrival.trace_id] = arrival
                self._waiting_for_root.discard(arrival.trace_id)

    def due(self, now: float) -> list[Arrival]:
        with self._lock:
            self._rests = {
                trace_id: (since, seconds)
                for trace_id, (since, seconds) in self._rests.items()
                if abs(now - since) < seconds
            }
            return [
                arrival
                for trace_id, arrival in self._open.items()
                if trace_id not in self._rests
                and abs(now - arrival.received_at)  # the clock can be set back
                >= (ROOT_WAIT_SECONDS if trace_id in self._waiting_for_root else QUIET_SECONDS)
            ]

    def rest(self, trace_id: str, records: int, now: float) -> None:
        """Keeps a trace that was just assembled from being due again soon, if it is large."""
        if (seconds := records * REST_SECONDS_A_RECORD) > QUIET_SECONDS:
            with self._lock:
                self._rests[trace_id] = now, seconds

    def among(self, trace_ids: Iterable[str]) -> list[Arrival]:
        with self._lock:
            return [self._open[trace_id] for trace_id in trace_ids if trace_id in self._open]

    def take(self, trace_ids: Iterable[str]) -> list[Arrival]:
        """As they stand. From here on they may have a transcript, and so are no longer new."""
        with self._lock:
            found = [self._open[trace_id] for trace_id in trace_ids if trace_id in self._open]
            self._open.update((one.trace_id, Arrival(*one[:-1])) for one in found if one.is_new)
            return found

    def settle(self, arrival: Arrival, graded: bool) -> None:
        """Does nothing if more of the trace has arrived since."""
        with self._lock:
            if self._open.get(arrival.trace_id, arrival).last_batch != arrival.last_batch:
                return
            if graded:
                self._open.pop(arrival.trace_id, None)
                self._waiting_for_root.discard(arrival.trace_id)
            else:
                self._waiting_for_root.add(arrival.trace_id)

    def oldest_batch(self) -> int | None:
        with self._lock:
            return min((arrival.first_batch for arrival in self._open.values()), default=None)


TRACES_A_ROUND = 5000
RECORDS_A_JOB = 2500
_BUSY_TRACES = 300

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        spans: SpanStore,
        transcripts: TranscriptStore,
        grades: GradeStore,
        backlog: Backlog,
        setup: LiveSetup,
        maker: TraceProcessor,
        mark_progress: Callable[[], None],
    ) -> None:
        self._spans = spans
        self._transcripts = transcripts
        self._grades = grades
        self._backlog = backlog
        self._setup = setup
        self._maker = maker
        self._mark_progress = mark_progress
        self.settling = threading.Lock()
        """Held while transcripts are made, so that none is written for a trace being deleted."""

    def settle_due(self, now: float, stop: threading.Event | None = None) -> None:
        """Takes the traces that have been quiet for long enough."""
        if self._backlog.count_new() >= _BUSY_TRACES:  # while the first of them are not yet due
            self._setup.last_good().workers.start_all()
        due = [arrival.trace_id for arrival in self._backlog.due(now)]
        for some in _pieces(due, max(TRACES_A_ROUND, self._maker.at_once)):
            setup = self._setup.last_good()
            for rest in _pieces(self._left_by_workers(some, setup, now), self._maker.at_once):
                if stop and stop.is_set():
                    return
                self._settle(rest, setup, now)
            if stop and stop.is_set():
                return

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        """Takes these traces as ended. With `again`, also grades those that were graded already."""
        setup = self._setup.current()
        left = self._left_by_workers(trace_ids, setup, time.time())
        for rest in _pieces(left, self._maker.at_once):
            # A trace that is still arriving is left to the backlog when all are graded again.
            self._settle(rest, setup, time.time() if again else None, again)

    def _left_by_workers(self, ids: list[str], setup: ProjectSetup, now: float) -> list[str]:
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

    def _make(self, setup: ProjectSetup, now: float, arrivals: list[Arrival]) -> set[str]:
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

    def _settle(
        self, ids: list[str], setup: ProjectSetup, now: float | None, again: bool = False
    ) -> None:
        """With no `now`, no trace waits for its root."""
        with self.settling:
            ids = ids if again else [arrival.trace_id for arrival in self._backlog.among(ids)]
            owners = self._spans.loose_log_owners(ids)
            ids = list(dict.fromkeys([*ids, *owners, *owners.values()]))
            arrivals = self._backlog.take(ids)
            read = self._maker.read(self._spans.locate(ids), owners, setup)
            self._save_feedback([reading for reading in read if reading.feedback])
            traces = {reading.trace_id: reading for reading in read}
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
                and not traces[arrival.trace_id].has_root
            }
            self._save_each(list(traces.values()), waiting, list(owners), setup)
            for arrival in arrivals:
                self._backlog.settle(arrival, graded=arrival.trace_id not in waiting)
            if now is not None:
                for trace_id, trace in traces.items():
                    self._backlog.rest(trace_id, trace.records, now)
            self._mark_progress()

    def _save_feedback(self, traces: list[AssembledTrace]) -> None:
        """Feedback that we cannot store costs no transcript, and no other trace's."""
        try:
            self._grades.add_feedback([one for trace in traces for one in trace.feedback])
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            if len(traces) == 1:
                log.warning("%s: its feedback was lost: %s", traces[0].trace_id, describe(error))
            for half in _halves(traces):
                self._save_feedback(half)

    def _with_only_new_feedback(
        self, traces: dict[str, AssembledTrace], new: list[Arrival]
    ) -> set[str]:
        first_batches = {
            arrival.trace_id: arrival.first_batch
            for arrival in new
            if arrival.trace_id in traces and traces[arrival.trace_id].has_evaluation
        }
        return self._grades.with_only_new_feedback(first_batches)

    def _save_each(
        self,
        traces: list[AssembledTrace],
        waiting: set[str],
        obsolete: list[str],
        setup: ProjectSetup,
    ) -> None:
        """One trace that we cannot grade or store must not hold up the others."""
        try:
            self._save(traces, waiting, obsolete, setup)
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            if len(traces) == 1:
                stub = unreadable(traces[0].trace_id, traces[0].service, error)
                self._transcripts.save(self._maker.grade([Draft(stub)], setup), obsolete)
            for half in _halves(traces):
                self._save_each(half, waiting, obsolete, setup)

    def _save(
        self,
        traces: list[AssembledTrace],
        waiting: set[str],
        obsolete: list[str],
        setup: ProjectSetup,
    ) -> None:
        drafts = [
            Draft(trace.transcript, trace.result, trace.trace_id in waiting)
            for trace in traces
            if trace.transcript
        ]
        later = share_history([draft.transcript for draft in drafts], obsolete, self._transcripts)
        under_way = {arrival.trace_id for arrival in self._backlog.among(t.id for t in later)}
        drafts += [Draft(turn) for turn in later if turn.id not in under_way]
        if drafts or obsolete:
            self._transcripts.save(self._maker.grade(drafts, setup), obsolete)


def _halves(traces: list[AssembledTrace]) -> list[list[AssembledTrace]]:
    middle = len(traces) // 2
    return [traces[:middle], traces[middle:]] if middle else []


def _pieces(ids: list[str], size: int) -> Iterator[list[str]]:
    return (ids[start : start + size] for start in range(0, len(ids), size))


def _jobs(arrivals: list[Arrival]) -> list[list[Arrival]]:
    """Of about the same size, and at least two, so that a small round is shared too."""
    records = sum(arrival.records for arrival in arrivals)
    size = records / max(2, ceil(records / RECORDS_A_JOB))
    before = accumulate((arrival.records for arrival in arrivals), initial=0)
    places = groupby(zip(arrivals, before, strict=False), lambda pair: pair[1] // size)
    return [[arrival for arrival, _ in pairs] for _, pairs in places]
