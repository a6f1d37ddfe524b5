"""`grade` on a lake: takes what collectors have committed through the same pipeline."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from afterrun.api.operations import Api
from afterrun.client import open_lake
from afterrun.graders.pool import collect_garbage_rarely
from afterrun.pipeline.background import BackgroundJob
from afterrun.pipeline.processor import TYPICAL_RECORDS, LocalProcessor, TraceProcessor
from afterrun.pipeline.scheduler import QUIET_SECONDS, Backlog, Scheduler
from afterrun.project.settings import Project
from afterrun.store import retention
from afterrun.store.lake.database import LakeDatabase, LakeSpans
from afterrun.store.rows import TranscriptRows
from afterrun.store.transcripts import TranscriptStore
from afterrun.workflows.common import Progress

LOOK_SECONDS = 1
TIDY_SECONDS = 60
_BATCHES_AT_ONCE = 1000


class _NotingStore(TranscriptStore):
    """A trace can bring others with it: its session's later turns, or the owner of its records."""

    def __init__(self, service: Api) -> None:
        super().__init__(service.database, service.grades)
        self.saved: set[str] = set()

    def save(self, made: list[TranscriptRows], obsolete: list[str]) -> None:
        self.saved.update(item.transcript["id"] for item in made)
        super().save(made, obsolete)


class LakeGrader:
    def __init__(self, service: Api, lake: LakeDatabase, maker: TraceProcessor) -> None:
        self._service, self.lake, self._maker = service, lake, maker
        self._spans, self._backlog = LakeSpans(self.lake), Backlog([])
        self._open: dict[int, list[str]] = {}
        """The traces of the batches that are in the backlog."""
        self._taken: object = None
        """The list of arrivals as it was when all of it had been taken."""
        self._transcripts = _NotingStore(service)
        stores = lake, self._spans, self._transcripts, service.grades
        self._pipeline = Scheduler(
            *stores, self._backlog, service.setup, maker, self._mark_progress
        )
        self._pipeline.lock = service.pipeline.scheduler.lock  # retention holds it too

    def grade_new(self, progress: Progress) -> list[str]:
        """What has come up to now. Gives the ids of its traces."""
        batches, ids = self._spans.unprocessed(), []
        time.sleep(QUIET_SECONDS if batches else 0)
        for start in range(0, len(batches), _BATCHES_AT_ONCE):
            progress(start, len(batches))
            ids += self._round(batches[start : start + _BATCHES_AT_ONCE], None)
        return list(dict.fromkeys(ids))

    def grade_all(self, progress: Progress) -> list[str]:
        new, ids = set(self.grade_new(progress)), self._spans.trace_ids()
        new -= self._spans.with_feedback()  # feedback alone does not regrade a trace
        old, size = (
            [one for one in ids if one not in new],
            self._maker.records_a_round // TYPICAL_RECORDS,
        )
        for start in range(0, len(old), size):
            progress(start, len(old))
            self._pipeline.finish(some := old[start : start + size], again=True)
            self._drop_forgotten(set(some), set(self._spans.locate(some)))
        self._service.note_all_graded()
        return ids

    def keep_up(self, stop: threading.Event) -> bool:
        """Says whether more is waiting."""
        listed, batches = self.lake.tables["arrivals"].snapshot(), []
        if listed is not self._taken:  # the search takes a while in a large lake
            batches = [batch for batch in self._spans.unprocessed() if batch not in self._open]
        self._round(batches[:_BATCHES_AT_ONCE], stop)
        if len(batches) <= _BATCHES_AT_ONCE:
            self._taken = listed
        return len(batches) > _BATCHES_AT_ONCE

    def _round(self, batches: list[int], stop: threading.Event | None) -> list[str]:
        arrivals = self._spans.arrivals(batches)
        for arrival in arrivals:
            self._open.setdefault(arrival.first_batch, []).append(arrival.trace_id)
        self._backlog.add(arrivals)
        now = time.time()
        due = self._backlog.due(now)
        self._pipeline.process_due(now, stop)
        ids = [arrival.trace_id for arrival in due]
        left = self._spans.arrivals(list({arrival.last_batch for arrival in due}))
        self._drop_forgotten(set(ids), {arrival.trace_id for arrival in left})
        return ids

    def _drop_forgotten(self, taken: set[str], left: set[str]) -> None:
        """Another process may have deleted a trace between our reading it and our writing."""
        if others := self._transcripts.saved - taken:
            taken, left = taken | others, left | self._spans.locate(list(others)).keys()
        if gone := taken - left:
            with self.lake.purging():
                retention.erase(self.lake, sorted(gone))
        self._transcripts.saved.clear()

    def _mark_progress(self) -> None:
        done = [batch for batch, ids in self._open.items() if not self._backlog.among(ids)]
        self._spans.mark_processed(done)
        for batch in done:
            del self._open[batch]


def grade_once(project: Project, ray: str | None, again: bool, progress: Progress) -> list[str]:
    """Gives the ids of the traces."""
    with _grading(project, ray, threading.Event()) as (service, grader):
        ids = grader.grade_all(progress) if again else grader.grade_new(progress)
        if days := service.setup.config().retention_days:
            service.expire(days)
        grader.lake.compact()
        return ids


@contextmanager
def watching(project: Project, ray: str | None) -> Iterator[list[str]]:
    """Gives the names of the live graders."""
    stop = threading.Event()
    with _grading(project, ray, stop) as (service, grader):
        chores = [
            BackgroundJob("grading", lambda: grader.keep_up(stop), LOOK_SECONDS),
            BackgroundJob("compacting", grader.lake.compact, TIDY_SECONDS),
            *service.pipeline.jobs_after_grading(stop, "", service.expire, idle_seconds=2),
        ]
        with service.pipeline.running(chores, stop):
            yield service.check_setup()


@contextmanager
def _grading(
    project: Project, ray: str | None, stop: threading.Event
) -> Iterator[tuple[Api, LakeGrader]]:
    with open_lake(project) as (service, lake):
        setup = service.setup.current()
        collect_garbage_rarely()
        if ray is None:
            yield (
                service,
                LakeGrader(service, lake, LocalProcessor(LakeSpans(lake))),
            )
            return
        from afterrun.scale.grading import ClusterProcessor

        with closing(ClusterProcessor(ray, project, lake.location.url, setup, stop)) as maker:
            yield service, LakeGrader(service, lake, maker)
