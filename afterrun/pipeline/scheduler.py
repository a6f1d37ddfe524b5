"""Decides when each trace is processed, and takes it from stored records to stored grades.

Every trace takes the same steps, in rounds of many traces: wait until it is quiet, assemble it, add
its session's history, grade it, and save it. Progress is recorded after each round, so the work
resumes there after a crash.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from afterrun.errors import describe
from afterrun.pipeline.backlog import ROOT_WAIT_SECONDS, Backlog, FileBacklog
from afterrun.pipeline.live_setup import LiveSetup, ProjectSetup
from afterrun.pipeline.processor import (
    TYPICAL_RECORDS,
    AssembledTrace,
    Draft,
    TraceProcessor,
    locate,
    split,
    unreadable,
    warm_up,
)
from afterrun.pipeline.sessions import sessions_to_share_in, share_history
from afterrun.store.database import STORAGE_FAULTS
from afterrun.store.grades import GradeStore
from afterrun.store.spans import Arrival, SpanStore
from afterrun.store.transcripts import TranscriptStore

_ROUNDS_AT_ONCE = 4  # After these the lock is free for a moment, and edited settings are read.
_TURNS_LOADED_AT_ONCE = 500

log = logging.getLogger(__name__)


class Round(NamedTuple):
    """Traces that are processed together."""

    trace_ids: list[str]
    now: float | None
    """If it is None, no trace waits for its root or is delayed."""
    again: bool = False
    """Whether to process those that are not in the backlog too."""


class _StartedRound(NamedTuple):
    asked: Round
    arrivals: list[Arrival]
    owners: dict[str, str]
    """The trace of each group of loose log records."""
    traces: Future[list[AssembledTrace]]


class Scheduler:
    """Takes the backlog's traces through a processor and into the store.

    `mark_progress` is called after each round, to record in the store what the backlog has left.
    """

    def __init__(
        self,
        spans: SpanStore,
        transcripts: TranscriptStore,
        grades: GradeStore,
        backlog: Backlog,
        setup: LiveSetup,
        processor: TraceProcessor,
        mark_progress: Callable[[], None],
    ) -> None:
        self._spans = spans
        self._transcripts = transcripts
        self._grades = grades
        self._backlog = backlog
        self._setup = setup
        self._processor = processor
        self._mark_progress = mark_progress
        self.lock = threading.Lock()
        """Held during rounds. Deleting takes it, so that no transcript outlives its trace."""

    @property
    def traces_a_round(self) -> int:
        return self._processor.records_a_round // TYPICAL_RECORDS

    def process_due(self, now: float, stop: threading.Event | None = None) -> None:
        """Process the traces that have been quiet for long enough."""
        self._backlog.refill(math.inf)
        due = self._split([arrival.trace_id for arrival in self._backlog.due(now)])
        rounds = (Round(ids, now) for ids in due if not (stop and stop.is_set()))
        while due and self._process(rounds, self._setup.last_good()):
            pass

    def keep_up(self, backlog: FileBacklog, stop: threading.Event) -> bool:
        """Do a few rounds of a server, and return whether more traces may be due."""
        if backlog.is_busy:  # The workers can start while the first traces are not yet due.
            warm_up(self._setup.last_good())
        return self._process(self._as_they_come(backlog, stop), self._setup.last_good())

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        """Treat these traces as ended, and process those that are in the backlog.

        With `again`, process all of them. One that is still arriving then waits for its root.
        """
        setup = self._setup.current()
        self._backlog.refill(math.inf)
        rounds = (
            Round(ids, time.time() if again else None, again) for ids in self._split(trace_ids)
        )
        while self._process(rounds, setup):
            pass

    def finish_all(self) -> None:
        """Treat every trace in the backlog as ended, and process it."""
        self._backlog.refill(math.inf)
        self.finish(self._backlog.trace_ids())

    def _as_they_come(self, backlog: FileBacklog, stop: threading.Event) -> Iterator[Round]:
        """Yield a round of the oldest due traces, and more while there are many.

        When grading is behind, a few of the newest traces join in, so that today's failures show.
        """
        unsaved: set[str] = set()
        while not stop.is_set():
            backlog.refill()
            now = time.time()
            due = [arrival for arrival in backlog.due(now) if arrival.trace_id not in unsaved]
            records = sum(arrival.records for arrival in due)
            if not due or (unsaved and records < self._processor.records_a_round / 2):
                return
            ids, *later = self._split([arrival.trace_id for arrival in due])
            ids += [one for one in backlog.newest(now) if one not in unsaved] if later else []
            unsaved = set(ids)
            yield Round(ids, now)

    def _split(self, ids: list[str]) -> list[list[str]]:
        records = {arrival.trace_id: arrival.records for arrival in self._backlog.among(ids)}
        sizes = [records.get(one, TYPICAL_RECORDS) for one in ids]
        return split(ids, sizes, self._processor.records_a_round)

    def _process(self, rounds: Iterator[Round], setup: ProjectSetup) -> bool:
        """Do the next few rounds, and return whether there may be more.

        Each round is assembled while the one before it is saved, so that the workers never wait.
        """
        with self.lock, ThreadPoolExecutor(1, "assembling") as thread:
            started = (self._start(one, setup, thread) for one in islice(rounds, _ROUNDS_AT_ONCE))
            current, count = next(started, None), 0
            while current:
                following = next(started, None)
                try:
                    self._save_round(current, setup)
                except BaseException:  # Ctrl-C must not wait for a round that has not begun.
                    thread.shutdown(cancel_futures=True)
                    raise
                current, count = following, count + 1
        return count == _ROUNDS_AT_ONCE

    def _start(self, asked: Round, setup: ProjectSetup, thread: Executor) -> _StartedRound:
        ids = asked.trace_ids
        # No batch may come between these reads, or its trace would be graded a second time.
        with self._backlog.committing:
            ids = ids if asked.again else [arrival.trace_id for arrival in self._backlog.among(ids)]
            owners = self._spans.loose_log_owners(ids)
            ids = list(dict.fromkeys([*ids, *owners, *owners.values()]))
            arrivals = self._backlog.among(ids)
            located = locate(self._spans, ids, owners, {a.trace_id: a.records for a in arrivals})
        traces = thread.submit(self._processor.assemble, located, setup)
        return _StartedRound(asked, arrivals, owners, traces)

    def _save_round(self, started: _StartedRound, setup: ProjectSetup) -> None:
        (_, now, again), arrivals, owners, assembled = started
        traces = {trace.trace_id: trace for trace in assembled.result()}
        if not again:
            # Feedback alone regrades nothing, or it would pick which old runs new graders see.
            rated = {one for one, trace in traces.items() if trace.has_evaluation}
            rated -= {*owners.values()}
            for one in self._with_only_feedback(a for a in arrivals if a.trace_id in rated):
                traces.pop(one).draft = None
        self._save_feedback([trace for trace in assembled.result() if trace.feedback])
        # Half a trace fails graders falsely, so it is listed but not graded yet.
        awaiting_root = {
            arrival.trace_id
            for arrival in arrivals
            if now is not None
            and arrival.trace_id in traces
            and abs(now - arrival.received_at) < ROOT_WAIT_SECONDS
            and not traces[arrival.trace_id].is_whole
        }
        for trace in assembled.result():
            _warn(trace.trace_id, trace.problems)
            if trace.draft:
                trace.draft.awaits_root = trace.trace_id in awaiting_root
        self._save_each(list(traces.values()), list(owners), setup)
        for arrival in arrivals:
            self._backlog.mark_processed(arrival, arrival.trace_id in awaiting_root)
        if now is not None:
            for trace_id, trace in traces.items():
                self._backlog.delay(trace_id, trace.records, now)
        self._mark_progress()

    def _with_only_feedback(self, arrivals: Iterable[Arrival]) -> set[str]:
        """Return the traces whose unprocessed records are all evaluation events."""
        return self._grades.with_only_new_feedback({a.trace_id: a.first_batch for a in arrivals})

    def _save_feedback(self, traces: list[AssembledTrace]) -> None:
        """Save the traces' feedback. What cannot be stored costs no other trace its own."""
        try:
            feedback = [one for trace in traces for one in trace.feedback]
            self._grades.add_feedback(feedback, {trace.trace_id for trace in traces if trace.draft})
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            if len(traces) == 1:
                log.warning("%s: its feedback was lost: %s", traces[0].trace_id, describe(error))
            for half in _halves(traces):
                self._save_feedback(half)

    def _save_each(
        self, traces: list[AssembledTrace], obsolete: list[str], setup: ProjectSetup
    ) -> None:
        """Save the traces, after adding history to their drafts and grading those.

        After an error, each half is tried alone, until the trace to blame is found and saved as a
        placeholder. `obsolete` has the ids of loose records that have found their trace.
        """
        try:
            drafts = [trace.draft for trace in traces if trace.draft]
            self._grade_and_save(drafts + self._add_history(drafts, obsolete), obsolete, setup)
        except STORAGE_FAULTS:
            raise
        except Exception as error:
            if len(traces) == 1:
                placeholder = unreadable(traces[0].trace_id, traces[0].service, error)
                _warn(traces[0].trace_id, placeholder.transcript.warnings)
                self._grade_and_save([placeholder], obsolete, setup)
            for half in _halves(traces):
                self._save_each(half, obsolete, setup)

    def _add_history(self, drafts: list[Draft], obsolete: list[str]) -> list[Draft]:
        """Give the drafts their sessions' history, and return the stored turns to grade again."""
        turns = [draft.turn for draft in drafts if draft.turn]
        fresh = {draft.turn.id: draft for draft in drafts if draft.turn}
        sessions = list(sessions_to_share_in(turns, obsolete, self._transcripts))
        changed = []
        # A few sessions at a time, since their stored turns are loaded too.
        for some in split(sessions, list(map(len, sessions)), _TURNS_LOADED_AT_ONCE):
            ids = [one for session in some for one in session]
            stored = self._transcripts.load_many([one for one in ids if one not in fresh])
            by_id = {t.id: t for t in stored} | {i: fresh[i].transcript for i in ids if i in fresh}
            for session in some:
                changed += share_history([by_id[i] for i in session if i in by_id], fresh.keys())
        # A turn with new spans in the backlog gets its history when it is processed itself.
        waiting = self._backlog.among(turn.id for turn in changed)
        to_come = {arrival.trace_id for arrival in waiting} - self._with_only_feedback(waiting)
        return [Draft(turn) for turn in changed if turn.id not in to_come]

    def _grade_and_save(
        self, drafts: list[Draft], obsolete: list[str], setup: ProjectSetup
    ) -> None:
        rows = [draft.rows for draft in drafts if draft.rows]
        rows += self._processor.grade([draft for draft in drafts if not draft.rows], setup)
        if rows or obsolete:
            self._transcripts.save(rows, obsolete)


def _warn(trace_id: str, problems: list[str]) -> None:
    for problem in problems:
        log.warning("%s: %s", trace_id, problem)


def _halves(traces: list[AssembledTrace]) -> list[list[AssembledTrace]]:
    middle = len(traces) // 2
    return [traces[:middle], traces[middle:]] if middle else []
