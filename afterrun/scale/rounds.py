"""Shares a round of grading among workers, which write the lake's files themselves.

First each worker assembles some of the traces. The results are dealt out again by session, since a
turn needs its session's others. Then each worker takes its traces through an ordinary scheduler,
and writes files that are not committed. The command handles only ids, and commits the files.

So a task that is lost or run twice does no harm: compaction removes the files that it leaves.
"""

import itertools
import logging
import pickle
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from math import ceil
from typing import Any, NamedTuple, Protocol

from afterrun.pipeline.backlog import Backlog
from afterrun.pipeline.live_setup import LiveSetup, ProjectSetup
from afterrun.pipeline.processor import (
    AssembledTrace,
    LocalProcessor,
    TraceLocation,
    locate,
    split,
)
from afterrun.pipeline.scheduler import Round, Scheduler
from afterrun.store.grades import GradeStore
from afterrun.store.lake.database import Changes, LakeDatabase, StagingLake
from afterrun.store.lake.spans import LakeSpans
from afterrun.store.lake.table import Job
from afterrun.store.spans import BatchesByTrace
from afterrun.store.transcripts import TranscriptStore

_RECORDS_A_SHARE, _MOST_RECORDS_A_ROUND = 25_000, 400_000
_SMALLEST_SHARE = 50  # traces

log = logging.getLogger(__name__)


class Node(NamedTuple):
    """What a worker keeps from one task to the next."""

    lake: StagingLake
    setup: LiveSetup


Task = tuple[Any, ...]
"""A function, and the arguments that it takes after a Node."""
Share = list[tuple[TraceLocation, AssembledTrace | None]]
"""Traces, each with what it says by itself. That is None if its records are gone."""


class Workers(Protocol):
    """Runs tasks in other processes."""

    count: int

    def use(self, setup: ProjectSetup) -> None:
        """Give the workers the project's files, if this setup is new to them."""

    def run(self, tasks: list[Task]) -> list[Any]:
        """Run the tasks, and return their results."""

    def deal(self, tasks: list[Task], parts: int) -> list[list[Any]]:
        """Run tasks that each return so many parts, and leave those with the workers.

        Return for each part a reference from each task, which later tasks can take as arguments.
        """


class Briefing(NamedTuple):
    """What all the tasks of a round are told."""

    shares: int
    now: float | None
    again: bool
    backlog: bytes
    """Its arrivals, pickled once and not for each task."""


@dataclass
class Written:
    """What a worker made of its share."""

    changes: Changes
    awaiting_root: list[str]
    records: dict[str, int]
    rating_others: list[AssembledTrace]
    """The traces with feedback that may be about a transcript in another share."""
    warnings: list[str]

    @property
    def transcript_ids(self) -> set[str]:
        """Return the transcripts that it replaces, or whose grades it does."""
        deleted = {name: change.deleted for name, change in self.changes.items()}
        return {
            *deleted.get("transcripts", {}).get("id", ()),
            *deleted.get("grades", {}).get("transcript_id", ()),
        }


class SharedScheduler(Scheduler):
    """A scheduler whose rounds are done by workers. It adds the ids that they save to `saved`."""

    def __init__(
        self,
        lake: LakeDatabase,
        grades: GradeStore,
        backlog: Backlog,
        setup: LiveSetup,
        workers: Workers,
        mark_progress: Callable[[], None],
        saved: set[str],
    ) -> None:
        spans, transcripts = LakeSpans(lake), TranscriptStore(lake, grades)
        size = min(_RECORDS_A_SHARE * workers.count, _MOST_RECORDS_A_ROUND)
        processor = LocalProcessor(spans, records_a_round=size)
        super().__init__(spans, transcripts, grades, backlog, setup, processor, mark_progress)
        self._lake, self._workers, self._saved = lake, workers, saved
        lake.send = lambda jobs: workers.run([(_do, job) for job in jobs])

    def _process(self, rounds: Iterator[Round], setup: ProjectSetup) -> bool:
        if not (asked := next(rounds, None)):
            return False
        ids, now, again = asked
        self._workers.use(setup)
        with self.lock:
            self._lake.update_indexes()  # for the files of the round before
            arrivals = self._backlog.among(ids)
            shares = min(self._workers.count, ceil(len(ids) / _SMALLEST_SHARE))
            waiting = self._backlog.among(self._backlog.trace_ids())
            told = Briefing(shares, now, again, pickle.dumps(waiting))
            records = {arrival.trace_id: arrival.records for arrival in arrivals}
            tasks = [
                (_assemble, some, {one: records[one] for one in some if one in records}, shares)
                for some in split(ids, [1] * len(ids), ceil(len(ids) / shares))
            ]
            written = self._write_and_commit(told, self._workers.deal(tasks, shares))
            self._save_feedback([trace for one in written for trace in one.rating_others])
            awaiting_root = {trace_id for one in written for trace_id in one.awaiting_root}
            for arrival in arrivals:
                self._backlog.mark_processed(arrival, arrival.trace_id in awaiting_root)
            for one in written:
                if now is not None:
                    for trace_id, count in one.records.items():
                        self._backlog.delay(trace_id, count, now)
                for warning in one.warnings:
                    log.warning("%s", warning)
            self._mark_progress()
        return True

    def _write_and_commit(self, told: Briefing, shares: list[list[Any]]) -> list[Written]:
        """Have the shares graded and written, and commit them.

        Two shares can change the same transcript, if it has moved to another session. The second
        is then done again, after the first is committed.
        """
        committed: list[Written] = []
        # Judges wait meanwhile, or a worker would write back grades that lack their latest.
        with self._lake.write_lock:
            while shares:
                began = time.time_ns()
                tasks = [(_write, told, began + n, *share) for n, share in enumerate(shares)]
                taken, accepted, again = set[str](), [], []
                for share, written in zip(shares, self._workers.run(tasks), strict=True):
                    if taken.isdisjoint(ids := written.transcript_ids):
                        taken |= ids
                        accepted.append(written)
                    else:
                        again.append(share)
                self._saved |= taken
                self._lake.commit([one.changes for one in accepted])
                committed, shares = committed + accepted, again
        return committed


def _do(node: Node, job: Job) -> Any:
    return node.lake.do(job)


def _assemble(node: Node, ids: list[str], records: dict[str, int], shares: int) -> list[Share]:
    spans, dealt = LakeSpans(node.lake), list[Share]([] for _ in range(shares))
    with node.lake.staging():
        owners = spans.loose_log_owners(ids)
        located = locate(spans, list({*ids, *owners, *owners.values()}), owners, records)
        results = LocalProcessor(spans, is_parallel=False).assemble(located, node.setup.last_good())
        traces = {trace.trace_id: trace for trace in results}
    for location in located:
        trace = traces.get(location.trace_id)
        key = (trace and trace.draft and trace.draft.session_id) or location.trace_id
        dealt[zlib.crc32(key.encode(errors="replace")) % shares].append((location, trace))
    return dealt


def _write(node: Node, told: Briefing, first_ns: int, *parts: Share) -> Written:
    # Two tasks assemble the same trace if one had it, and the other its loose log records.
    share = list({item[0].trace_id: item for part in parts for item in part}.values())
    traces = {trace.trace_id: trace for _, trace in share if trace}
    rating_others = []
    for trace in traces.values():
        if any(one.target != trace.trace_id for one in trace.feedback):
            rating_others.append(replace(trace, draft=None))
            trace.feedback = []
    lake, spans = node.lake, _Located(node.lake, [location for location, _ in share])
    # Grades are sent on in order of their times, so these come from the command's clock.
    grades = GradeStore(lake, itertools.count(first_ns, told.shares).__next__)
    backlog = Backlog(pickle.loads(told.backlog))
    stores = spans, TranscriptStore(lake, grades), grades
    scheduler = Scheduler(*stores, backlog, node.setup, _Assembled(spans, traces), lambda: None)
    with _logged() as logged, lake.staging() as tables:
        asked = Round(list(spans.batches), told.now, told.again)
        scheduler._process(iter([asked]), node.setup.last_good())
        return Written(
            tables.write(),
            [arrival.trace_id for arrival in backlog.among(spans.batches)],
            {trace_id: trace.records for trace_id, trace in traces.items()},
            rating_others,
            [record.getMessage() for record in logged],
        )


class _Located(LakeSpans):
    """Answers for the traces that were located already."""

    def __init__(self, lake: LakeDatabase, traces: list[TraceLocation]) -> None:
        super().__init__(lake)
        self.batches = {one: own for trace in traces for one, own in trace.batches.items()}
        self._owners = {one: t.trace_id for t in traces for one in t.batches if one != t.trace_id}

    def locate(self, trace_ids: list[str]) -> BatchesByTrace:
        return {one: self.batches[one] for one in trace_ids if one in self.batches}

    def loose_log_owners(self, trace_ids: list[str]) -> dict[str, str]:
        return self._owners


class _Assembled(LocalProcessor):
    """Hands over the traces that were assembled already."""

    def __init__(self, spans: LakeSpans, traces: dict[str, AssembledTrace]) -> None:
        super().__init__(spans, is_parallel=False)
        self._traces = traces

    def assemble(self, traces: list[TraceLocation], setup: ProjectSetup) -> list[AssembledTrace]:
        return [self._traces[one.trace_id] for one in traces if one.trace_id in self._traces]


@contextmanager
def _logged() -> Iterator[list[logging.LogRecord]]:
    """Collect what is logged in the block, since nobody reads a worker's own log."""
    handler, logger = BufferingHandler(10**6), logging.getLogger("afterrun")
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
