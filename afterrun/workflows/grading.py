"""Lets a command see its judges' grades come in: from the server, or else by asking itself.

`grade` on a lake: takes what collectors have committed through the same pipeline.

Bringing files in, and grading what is stored.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from afterrun.api.operations import Api
from afterrun.client import SERVER_URL, AnyApi, connect, open_lake
from afterrun.collector.importers import read_file
from afterrun.graders.pool import collect_garbage_rarely
from afterrun.model.spans import Batch, Span
from afterrun.pipeline.background import BackgroundJob
from afterrun.pipeline.judge_scheduler import JudgeScheduler, JudgeStatus, JudgeWorker
from afterrun.pipeline.processor import TYPICAL_RECORDS, LocalProcessor, TraceProcessor
from afterrun.pipeline.scheduler import QUIET_SECONDS, Backlog, Scheduler
from afterrun.project.settings import Project
from afterrun.store import retention
from afterrun.store.lake.database import LakeDatabase, LakeSpans
from afterrun.store.rows import TranscriptRows
from afterrun.store.transcripts import TranscriptStore
from afterrun.workflows import Progress

_JUDGE_PATIENCE_SECONDS = 20


def _wait_for_judges(project: Project, start: JudgeStatus, progress: Progress) -> JudgeStatus:
    """Until all that were waiting are done, or the provider has made no headway for a while."""

    @contextmanager
    def own_desk() -> Iterator[JudgeScheduler | None]:
        with connect(project) as service:
            yield service.pipeline.judges if isinstance(service, Api) else None

    worker = None if os.environ.get(SERVER_URL) else JudgeWorker(own_desk, project.data_dir)
    status, moved_at = start, time.time()
    while status.waiting:
        progress(start.waiting - status.waiting, start.waiting)
        if not (worker and worker.work(threading.Event())):
            time.sleep(1)
        with connect(project) as service:
            before, status = status, service.judging(start.latest_ns)
        if status.waiting < before.waiting:
            moved_at = time.time()
        elif status.problem:
            resume_at = max(status.resume_at or 0, time.time())
            if status.resume_at is None or resume_at > moved_at + _JUDGE_PATIENCE_SECONDS:
                break
    return status


_POLL_SECONDS = 1
_COMPACT_SECONDS = 60
_BATCHES_AT_ONCE = 1000


class _TrackingStore(TranscriptStore):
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
        self._transcripts = _TrackingStore(service)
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
    with _lake_grader(project, ray, threading.Event()) as (service, grader):
        ids = grader.grade_all(progress) if again else grader.grade_new(progress)
        if days := service.setup.config().retention_days:
            service.expire(days)
        grader.lake.compact()
        return ids


@contextmanager
def watch_lake(project: Project, ray: str | None) -> Iterator[list[str]]:
    """Gives the names of the live graders."""
    stop = threading.Event()
    with _lake_grader(project, ray, stop) as (service, grader):
        chores = [
            BackgroundJob("grading", lambda: grader.keep_up(stop), _POLL_SECONDS),
            BackgroundJob("compacting", grader.lake.compact, _COMPACT_SECONDS),
            *service.pipeline.jobs_after_grading(stop, "", service.expire, idle_seconds=2),
        ]
        with service.pipeline.running(chores, stop):
            yield service.check_setup()


@contextmanager
def _lake_grader(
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


_SPANS_AT_ONCE = 2000
_PROBLEMS_A_FILE = 20
_TRACES_A_STEP = 1000


@dataclass
class Grading:
    transcripts: int
    graders: list[str]
    verdicts: dict[str, int]
    waiting_for_judges: int
    judge_problem: str | None


@dataclass
class Imported:
    records: int = 0
    """Spans, log records and lines of chat logs."""
    new_records: int = 0
    problems: list[str] = field(default_factory=list)


def import_files(
    project: Project,
    paths: Sequence[Path],
    service_name: str | None,
    reading: Progress,
    grading: Progress,
) -> tuple[Imported, Grading]:
    imported = Imported()
    trace_ids: dict[str, None] = {}
    with connect(project) as service:
        service.check_setup()
        for batch in _in_batches(_read(paths, imported.problems, reading)):
            for record in batch.records if service_name else ():
                record.resource["service.name"] = service_name
            ingested = service.ingest(batch)
            imported.records += len(batch.records)
            imported.new_records += ingested.new_records
            imported.problems += [
                f"left out {count:,} records, because {reason}."
                for reason, count in ingested.rejected.items()
            ]
            trace_ids |= dict.fromkeys(ingested.trace_ids)
        _finish(service, list(trace_ids), False, grading)
    return imported, _judge_and_summarise(project, list(trace_ids), grading)


def _read(paths: Sequence[Path], problems: list[str], progress: Progress) -> Iterator[Batch]:
    sizes = [path.stat().st_size if path.is_file() else 0 for path in paths]
    total, done = sum(sizes), 0
    for path, size in zip(paths, sizes, strict=True):
        found = 0
        for piece, position in read_file(path):
            progress(done + position, total)
            if isinstance(piece, Batch):
                yield piece
            elif (found := found + 1) <= _PROBLEMS_A_FILE:
                problems.append(piece.message)
        if found > _PROBLEMS_A_FILE:
            problems.append(f"{path}: {found - _PROBLEMS_A_FILE:,} more lines like these.")
        done += size


def _in_batches(pieces: Iterable[Batch]) -> Iterator[Batch]:
    batch, weight = Batch(), 0
    for record in (record for piece in pieces for record in piece.records):
        if isinstance(record, Span):
            batch.spans.append(record)
        else:
            batch.logs.append(record)
        weight += 1 if isinstance(record, Span) else 10  # one may be a whole conversation
        if weight >= _SPANS_AT_ONCE:
            yield batch
            batch, weight = Batch(), 0
    yield batch


def grade_again(project: Project, progress: Progress) -> Grading:
    with connect(project, warn=False) as service:
        _finish(service, trace_ids := service.trace_ids(), True, progress)
        service.note_all_graded()
    return _judge_and_summarise(project, trace_ids, progress)


def grade_lake(project: Project, ray: str | None, again: bool, progress: Progress) -> Grading:
    pass

    return _judge_and_summarise(project, grade_once(project, ray, again, progress), progress)


def _finish(service: AnyApi, trace_ids: list[str], again: bool, progress: Progress) -> None:
    service.check_setup()
    for start in range(0, len(trace_ids), _TRACES_A_STEP):
        progress(start, len(trace_ids))
        service.finish(trace_ids[start : start + _TRACES_A_STEP], again)


def _judge_and_summarise(project: Project, trace_ids: list[str], progress: Progress) -> Grading:
    with connect(project) as service:
        if not (judges := service.judging()).waiting:
            return _summary(service, trace_ids, judges)
    judges = _wait_for_judges(project, judges, progress)
    with connect(project) as service:
        return _summary(service, trace_ids, judges)


def _summary(service: AnyApi, trace_ids: list[str], judges: JudgeStatus) -> Grading:
    counts = Counter(service.counts(trace_ids))
    verdicts = {verdict: counts[verdict] for verdict in ("pass", "fail", "unknown", "error")}
    return Grading(
        counts["transcripts"], service.check_setup(), verdicts, judges.waiting, judges.problem
    )
