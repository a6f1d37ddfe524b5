"""The pipeline of one open store, and the background jobs that keep it moving."""

import ctypes
import logging
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

from afterrun.errors import cause_of
from afterrun.pipeline.backlog import Backlog, FileBacklog, Lag
from afterrun.pipeline.discovering import Discovery
from afterrun.pipeline.ingest import Intake, StorageHealth
from afterrun.pipeline.judge_scheduler import JudgeScheduler, JudgeWorker
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.pipeline.notifications import (
    Forwarder,
    NotDelivered,
    announce_findings,
    check_for_drops,
)
from afterrun.pipeline.processor import LocalProcessor
from afterrun.pipeline.rule_learning import RuleLearner
from afterrun.pipeline.scheduler import Scheduler
from afterrun.project.settings import Project
from afterrun.store.database import Database
from afterrun.store.file_spans import FileSpans
from afterrun.store.grades import GradeStore
from afterrun.store.spans import Arrival, SpanStore
from afterrun.store.totals import drop_changed
from afterrun.store.transcripts import TranscriptStore

_GRADING_SECONDS = 0.2
_PROBE_SECONDS = 2
_LEARNING_SECONDS = 5
_ALERT_SECONDS = 10
_RETENTION_SECONDS = 60
_RETRY_SECONDS = 5
_LONGEST_RETRY = 60
_M_ARENA_MAX = -8

log = logging.getLogger(__name__)


class BackgroundJob(NamedTuple):
    """Work that is repeated in a thread of its own, so that a slow job holds up no other."""

    name: str
    work: Callable[[], bool | None]
    """Does the work once, and returns True if there is more to do at once."""
    seconds: float
    """How long to wait otherwise."""


class _NoBacklog(Backlog):
    def add(self, arrivals: Iterable[Arrival]) -> None:
        """Keep nothing, because a lake lists its own ungraded traces for `afterrun grade`."""


class Pipeline:
    """The parts that take spans into one store and grade them, connected to each other.

    `key` returns the secret from which redaction makes stand-ins.
    """

    def __init__(
        self,
        project: Project,
        database: Database,
        spans: SpanStore,
        grades: GradeStore,
        key: Callable[[], bytes],
    ) -> None:
        self._project, self._database, self._spans, self._grades = project, database, spans, grades
        self.setup = LiveSetup(project, key)
        self.backlog = FileBacklog(spans) if isinstance(spans, FileSpans) else _NoBacklog([])
        self.health = StorageHealth(database, self.setup, [project.data_dir, *database.folders])
        self.intake = Intake(spans, self.backlog, self.setup, self.health)
        self.judges = JudgeScheduler(database, grades, self.setup)
        self.discovery = Discovery(database, self.setup)
        transcripts = TranscriptStore(database, grades)
        self.rule_learner = RuleLearner(transcripts, self.setup)
        self.scheduler = Scheduler(
            spans,
            transcripts,
            grades,
            self.backlog,
            self.setup,
            LocalProcessor(spans),
            self._mark_progress,
        )
        self.troubles: dict[str, str] = {}
        """The error of each background job that is failing, by the job's name."""

    def lag(self) -> Lag:
        """Return how many traces wait to be graded, and since when."""
        if isinstance(self.backlog, FileBacklog):
            return self.backlog.lag()
        return Lag(*self._spans.waiting())

    def server_jobs(
        self, stop: threading.Event, url: str, expire: Callable[[float], object]
    ) -> list[BackgroundJob]:
        """Return the jobs of a server at `url`. In a lake, `grade --watch` does the grading."""
        probe = BackgroundJob("trying to write", self.health.probe, _PROBE_SECONDS)
        if not isinstance(backlog := self.backlog, FileBacklog):
            # Another process may have forgotten what this one's pages have added up.
            tidy = partial(drop_changed, self._database)
            return [probe, BackgroundJob("dropping old totals", tidy, _RETENTION_SECONDS)]
        grading = BackgroundJob(
            "grading", lambda: self.scheduler.keep_up(backlog, stop), _GRADING_SECONDS
        )
        learning = BackgroundJob(
            "learning tool rules", self.rule_learner.keep_up, _LEARNING_SECONDS
        )
        return [
            probe,
            grading,
            learning,
            *self.jobs_after_grading(stop, url, expire, idle_seconds=0.5),
        ]

    def jobs_after_grading(
        self,
        stop: threading.Event,
        url: str,
        expire: Callable[[float], object],
        idle_seconds: float,
    ) -> list[BackgroundJob]:
        """Return the jobs that follow up on new grades, which only one process may run.

        Alerts link to the server at `url`. `expire` deletes what is older than so many days.
        """
        config = self.setup.config
        judges = JudgeWorker(lambda: nullcontext(self.judges), self._project.data_dir)
        forwarder = Forwarder(self._database, self._grades)

        def forward() -> bool:
            return forwarder.send(config().send_grades)

        def alert() -> None:
            started = time.time()
            check_for_drops(self._database, config().alerts, url, started)
            stop.wait(min(300, 20 * (time.time() - started)))  # A large store is asked less often.

        def discover() -> bool:
            has_more, seconds = self.discovery.keep_up()
            # It takes a tenth of the time, or more while ingest has no need of that time.
            longest = 300 if self.backlog.is_busy else 0 if has_more else 10
            stop.wait(min(longest, 10 * seconds))
            return has_more

        def announce() -> None:
            announce_findings(self._database, config().alerts, url, self.discovery.rising())

        def apply_retention() -> None:
            if days := config().retention_days:
                expire(days)

        return [
            BackgroundJob("judging", lambda: judges.work(stop), idle_seconds),
            BackgroundJob("sending grades on", forward, 4 * idle_seconds),
            BackgroundJob("alerting", alert, _ALERT_SECONDS),
            BackgroundJob("discovering", discover, 4 * idle_seconds),
            BackgroundJob("announcing findings", announce, 8 * idle_seconds),
            BackgroundJob("retention", apply_retention, _RETENTION_SECONDS),
        ]

    @contextmanager
    def running(self, jobs: list[BackgroundJob], stop: threading.Event) -> Iterator[None]:
        """Repeat the jobs until the block ends. Then set `stop`, and wait for them."""
        threads = [
            threading.Thread(target=self._repeat, args=(job, stop), name=job.name) for job in jobs
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def _repeat(self, job: BackgroundJob, stop: threading.Event) -> None:
        """Repeat a job, also after errors. Acknowledged traces stay in the backlog meanwhile."""
        retry = 0.0
        while not stop.is_set():
            try:
                wait, retry = 0 if job.work() else job.seconds, 0
                self.troubles.pop(job.name, None)
            except Exception as error:
                if stop.is_set():
                    return
                trouble = f"{job.name} failed and will be tried again: {cause_of(error)}"
                self.troubles[job.name] = trouble
                log.warning("%s", trouble)
                wait = _RETRY_SECONDS
                if isinstance(error, NotDelivered):
                    retry = min(2 * retry or 2, _LONGEST_RETRY)
                    wait = error.retry_after or retry
            stop.wait(wait)

    def _mark_progress(self) -> None:
        """Record in a file store which batches are done. A lake's are recorded by `grade`."""
        if isinstance(self._spans, FileSpans):
            with self.backlog.committing:
                self._spans.mark_processed(self.backlog.oldest_batch())


def share_one_heap() -> None:
    """Make a long-running process reuse freed memory.

    Otherwise Arrow, and under glibc each thread, would keep what it freed for itself.
    """
    import pyarrow

    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
