"""The command `grade`, and the end of `import`: traces go through the pipeline to their grades.

A file store grades in the process that holds it. A lake's collectors only commit spans, so `grade`
finds their new batches and grades those itself, in this process or on Ray.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from afterrun.api.operations import Api
from afterrun.client import SERVER_URL, AnyApi, connect, open_lake
from afterrun.graders.pool import collect_garbage_rarely
from afterrun.pipeline.background import BackgroundJob
from afterrun.pipeline.backlog import QUIET_SECONDS, Backlog
from afterrun.pipeline.judge_scheduler import JudgeScheduler, JudgeStatus, JudgeWorker
from afterrun.pipeline.processor import LocalProcessor
from afterrun.pipeline.scheduler import Scheduler
from afterrun.project.settings import Project
from afterrun.store import retention
from afterrun.store.rows import TranscriptRows
from afterrun.store.transcripts import TranscriptStore
from afterrun.workflows import Progress
from afterrun.workflows.discover import discover

if TYPE_CHECKING:  # Importing the lake needs the extra `scale`.
    from afterrun.scale.rounds import Workers
    from afterrun.store.lake.database import LakeDatabase

_TRACES_A_STEP = 1000
_JUDGE_PATIENCE_SECONDS = 20
_BATCHES_AT_ONCE = 1000
_POLL_SECONDS = 1
_COMPACT_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass
class Grading:
    """What a command reports about the traces that it graded."""

    transcripts: int
    graders: list[str]
    verdicts: dict[str, int]
    waiting_for_judges: int
    judge_problem: str | None


def grade_again(project: Project, progress: Progress) -> Grading:
    """Grade every stored trace with the project's current graders."""
    with connect(project, warn=False) as api:
        finish(api, trace_ids := api.trace_ids(), True, progress)
        api.note_all_graded()
    return judge_and_summarise(project, trace_ids, progress)


def grade_lake(project: Project, ray: str | None, again: bool, progress: Progress) -> Grading:
    """Grade a lake's new traces, or with `again` all of them. Then apply retention and compact."""
    with _lake_grader(project, ray, threading.Event()) as (api, grader):
        trace_ids = grader.grade_all(progress) if again else grader.grade_new(progress)
        if days := api.setup.config().retention_days:
            api.expire(days)
        grader.lake.compact()
    return judge_and_summarise(project, trace_ids, progress)


@contextmanager
def watch_lake(project: Project, ray: str | None) -> Iterator[list[str]]:
    """Grade a lake's new traces in the background until the block ends, and yield the names of the
    live graders.

    Of several processes that do this, one works and the others wait to take over.
    """
    from afterrun.store.lake.lease import RENEW_SECONDS, Lease

    def while_held(job: BackgroundJob) -> BackgroundJob:
        return job._replace(work=lambda: lease.is_held and job.work())

    stop = threading.Event()
    with _lake_grader(project, ray, stop) as (api, grader):
        lease = Lease(grader.lake.location, "watch")
        jobs = [
            BackgroundJob("grading", lambda: grader.keep_up(stop), _POLL_SECONDS),
            BackgroundJob("compacting", grader.lake.compact, _COMPACT_SECONDS),
            *api.pipeline.jobs_after_grading(stop, "", api.expire, idle_seconds=2),
        ]
        renewing = BackgroundJob("renewing the lease", lease.renew, RENEW_SECONDS)
        try:
            lease.renew()
            if not lease.is_held:
                log.warning("another `grade --watch` has this lake. This one waits to take over.")
            with api.pipeline.running([renewing, *map(while_held, jobs)], stop):
                yield api.check_setup()
        finally:
            lease.release()


def finish(api: AnyApi, trace_ids: list[str], again: bool, progress: Progress) -> None:
    """Have the store grade these traces, a step at a time so that progress can be shown."""
    api.check_setup()
    for start in range(0, len(trace_ids), _TRACES_A_STEP):
        progress(start, len(trace_ids))
        api.finish(trace_ids[start : start + _TRACES_A_STEP], again)


def judge_and_summarise(project: Project, trace_ids: list[str], progress: Progress) -> Grading:
    """Keep discovery current, wait for judges without holding the store, and count the grades."""
    with connect(project) as api:
        discover(api, progress, asked=False)
        if not (judges := api.judging()).waiting:
            return _summary(api, trace_ids, judges)
    judges = _wait_for_judges(project, judges, progress)
    with connect(project) as api:
        api.rank_runs()
        return _summary(api, trace_ids, judges)


def _wait_for_judges(project: Project, start: JudgeStatus, progress: Progress) -> JudgeStatus:
    """Wait until the jobs that were queued at `start` are done, or a provider stalls.

    If no server is running, this process asks the judges itself.
    """

    @contextmanager
    def own_scheduler() -> Iterator[JudgeScheduler | None]:
        with connect(project) as api:
            yield api.pipeline.judges if isinstance(api, Api) else None

    worker = None if os.environ.get(SERVER_URL) else JudgeWorker(own_scheduler, project.data_dir)
    status, progressed_at = start, time.time()
    while status.waiting:
        progress(start.waiting - status.waiting, start.waiting)
        if not (worker and worker.work(threading.Event())):
            time.sleep(1)
        with connect(project) as api:
            before, status = status, api.judging(start.latest_ns)
        if status.waiting < before.waiting:
            progressed_at = time.time()
        elif status.problem:
            resume_at = max(status.resume_at or 0, time.time())
            if status.resume_at is None or resume_at > progressed_at + _JUDGE_PATIENCE_SECONDS:
                break
    return status


def _summary(api: AnyApi, trace_ids: list[str], judges: JudgeStatus) -> Grading:
    counts = Counter(api.counts(trace_ids))
    verdicts = {verdict: counts[verdict] for verdict in ("pass", "fail", "unknown", "error")}
    return Grading(
        counts["transcripts"], api.check_setup(), verdicts, judges.waiting, judges.problem
    )


class LakeGrader:
    """Finds the batches that a lake's collectors have committed, and takes their traces through a
    scheduler.
    """

    def __init__(self, api: Api, lake: "LakeDatabase", workers: "Workers | None" = None) -> None:
        from afterrun.scale.rounds import SharedScheduler
        from afterrun.store.lake.lease import Lease
        from afterrun.store.lake.spans import LakeSpans

        self._api, self.lake, self._lease = api, lake, Lease(lake.location, "round")
        self._spans, self._backlog = LakeSpans(lake), Backlog([])
        self._open: dict[int, list[str]] = {}
        """The trace ids of each batch that is in the backlog."""
        self._taken: object = None
        """The snapshot of the table `arrivals` that was last read to its end."""
        self._transcripts = _TrackingStore(api)
        shared = api.grades, self._backlog, api.setup
        self._scheduler = (
            SharedScheduler(lake, *shared, workers, self._mark_progress, self._transcripts.saved)
            if workers
            else Scheduler(
                self._spans,
                self._transcripts,
                *shared,
                LocalProcessor(self._spans),
                self._mark_progress,
            )
        )
        self._scheduler.lock = api.pipeline.scheduler.lock  # Share the lock that retention takes.

    def grade_new(self, progress: Progress) -> list[str]:
        """Grade what has arrived so far, and return the ids of its traces."""
        batches, ids = self._spans.unprocessed(), []
        time.sleep(QUIET_SECONDS if batches else 0)
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            progress(start, len(batches))
            ids += self._round(batches[start : start + _BATCHES_AT_ONCE], None)
        return list(dict.fromkeys(ids))

    def grade_all(self, progress: Progress) -> list[str]:
        """Grade the new traces and then the old ones again, and return the ids of all."""
        # A trace that came after `grade_new` would not be known to wait for its root.
        ids, new = self._spans.trace_ids(), self.grade_new(progress)
        graded = set(new) - self._spans.with_feedback()  # Feedback alone regrades nothing.
        old = [one for one in ids if one not in graded]
        size = self._scheduler.traces_a_round
        for start in range(0, len(old), size):
            progress(start, len(old))
            self._grade_alone(some := old[start : start + size], None, None)
            self._drop_forgotten(set(some), set(self._spans.locate(some)))
        self._api.note_all_graded()
        return list(dict.fromkeys(ids + new))

    def keep_up(self, stop: threading.Event) -> bool:
        """Grade the traces that are due, and return whether more batches are waiting."""
        listed, batches = self.lake.tables["arrivals"].snapshot(), []
        if listed is not self._taken:
            batches = [batch for batch in self._spans.unprocessed() if batch not in self._open]
        self._round(batches[:_BATCHES_AT_ONCE], stop)
        if len(batches) <= _BATCHES_AT_ONCE:
            self._taken = listed
        return len(batches) > _BATCHES_AT_ONCE

    def _round(self, batches: list[int], stop: threading.Event | None) -> list[str]:
        """Add these batches to the backlog, process the due traces, and return their ids."""
        arrivals = self._spans.arrivals(batches)
        for arrival in arrivals:
            self._open.setdefault(arrival.first_batch, []).append(arrival.trace_id)
        self._backlog.add(arrivals)
        now = time.time()
        due = self._backlog.due(now)
        if ids := [arrival.trace_id for arrival in due]:
            self.lake.update_indexes()
            self._grade_alone(ids, now, stop)
        left = self._spans.arrivals(list({arrival.last_batch for arrival in due}))
        self._drop_forgotten(set(ids), {arrival.trace_id for arrival in left})
        return ids

    def _grade_alone(
        self, ids: list[str], due_at: float | None, stop: threading.Event | None
    ) -> None:
        """Grade the traces that are due, or else these again, while no other process grades.

        Otherwise the one that read a trace or a session first might commit last, and for good. So
        if this process stalls and another takes over, it grades the traces once more.
        """
        stop = stop or threading.Event()
        work = again = partial(self._scheduler.finish, ids, again=True)
        if due_at is not None:
            work = partial(self._scheduler.process_due, due_at, stop)
        while not self._lease.hold_during(work, stop):
            work = again

    def _drop_forgotten(self, taken: set[str], left: set[str]) -> None:
        """Erase what was saved for traces that another process deleted while they were graded.

        `taken` are the traces that were processed, and `left` are those of them that are still
        stored.
        """
        if others := self._transcripts.saved - taken:
            taken, left = taken | others, left | self._spans.locate(list(others)).keys()
        if gone := taken - left:
            with self.lake.purging():
                retention.erase(self.lake, sorted(gone))
        self._transcripts.saved.clear()

    def _mark_progress(self) -> None:
        """Record in the lake the batches whose traces have all left the backlog."""
        done = [batch for batch, ids in self._open.items() if not self._backlog.among(ids)]
        self._spans.mark_processed(done)
        for batch in done:
            del self._open[batch]


class _TrackingStore(TranscriptStore):
    """Remembers which transcripts were saved.

    They can be more than the scheduler was given, since a trace brings along its session's later
    turns, or the trace that its loose records belong to.
    """

    def __init__(self, api: Api) -> None:
        super().__init__(api.database, api.grades)
        self.saved: set[str] = set()

    def save(self, items: list[TranscriptRows], obsolete: list[str]) -> None:
        self.saved.update(item.transcript["id"] for item in items)
        super().save(items, obsolete)


@contextmanager
def _lake_grader(
    project: Project, ray: str | None, stop: threading.Event
) -> Iterator[tuple[Api, LakeGrader]]:
    with open_lake(project) as (api, lake):
        setup = api.setup.current()
        collect_garbage_rarely()
        if ray is None:
            yield api, LakeGrader(api, lake)
            return
        from afterrun.scale.grading import RayWorkers

        with closing(RayWorkers(ray, project, lake.location.url, setup, stop)) as workers:
            yield api, LakeGrader(api, lake, workers)
