"""Background chores. Each has a thread, so that a slow one holds up no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from afterrun.api.operations import Api
from afterrun.errors import cause_of
from afterrun.pipeline.judge_scheduler import JudgeWorker
from afterrun.pipeline.notifications import Forwarder, NotDelivered, check_for_drops
from afterrun.store.database import StorageFault

RETENTION_SECONDS = 60
ALERT_SECONDS = 10
PROBE_SECONDS = 2
_LONGEST_RETRY = 60

log = logging.getLogger(__name__)


class BackgroundJob(NamedTuple):
    name: str
    work: Callable[[], bool | None]
    """True if it has more to do at once."""
    seconds: float


@contextmanager
def upkeep_of_server(service: Api) -> Iterator[None]:
    def note_refusals() -> None:
        service.refusals.write(service.setup.redactor().value)

    stop, chores = threading.Event(), [BackgroundJob("noting refusals", note_refusals, 10)]
    chores.append(BackgroundJob("trying to write", service.health.probe, PROBE_SECONDS))
    if not service.database.lake_url:  # in a lake, one `grade --watch` does these for all
        grading = BackgroundJob(
            "grading", lambda: service.pipeline.settle_due(time.time(), stop), 0.2
        )
        chores += [grading, *chores_of_grading(service, stop, idle_seconds=0.5)]
    try:
        with running_jobs(chores, stop, service.troubles):
            yield
    finally:
        with suppress(StorageFault):  # a full disk is no reason for stopping to fail
            note_refusals()


def chores_of_grading(
    service: Api, stop: threading.Event, idle_seconds: float
) -> list[BackgroundJob]:
    """What follows from new grades, and must not be done by two processes."""
    config = service.setup.config
    judges = JudgeWorker(lambda: nullcontext(service.judge_desk), service.project.data_dir)
    forwarder = Forwarder(service.database, service.grades)

    def expire() -> None:
        if days := config().retention_days:
            service.expire(days)

    def alert() -> None:
        started = time.time()
        check_for_drops(service.database, config().alerts, service.url or "", started)
        stop.wait(min(300, 20 * (time.time() - started)))  # a large store is asked less often

    return [
        BackgroundJob("judging", lambda: judges.work(stop), idle_seconds),
        BackgroundJob(
            "sending grades on", lambda: forwarder.send(config().send_grades), 4 * idle_seconds
        ),
        BackgroundJob("alerting", alert, ALERT_SECONDS),
        BackgroundJob("retention", expire, RETENTION_SECONDS),
    ]


@contextmanager
def running_jobs(
    chores: list[BackgroundJob], stop: threading.Event, troubles: dict[str, str]
) -> Iterator[None]:
    threads = [
        threading.Thread(target=_repeat, args=(chore, stop, troubles), name=chore.name)
        for chore in chores
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _repeat(chore: BackgroundJob, stop: threading.Event, troubles: dict[str, str]) -> None:
    retry = 0.0
    while not stop.is_set():
        try:
            wait, retry = 0 if chore.work() else chore.seconds, 0
            troubles.pop(chore.name, None)
        except Exception as error:  # what was acknowledged is safe, and stays in the backlog
            if stop.is_set():
                return
            cause = cause_of(error)
            troubles[chore.name] = f"{chore.name} failed and will be tried again: {cause}"
            log.warning("%s", troubles[chore.name])
            wait = 5
            if isinstance(error, NotDelivered):
                retry = min(2 * retry or 2, _LONGEST_RETRY)
                wait = error.retry_after or retry
        stop.wait(wait)
