"""The server's background chores. Each has a thread, so that a slow one holds up no other."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from afterrun.errors import AfterrunError, describe
from afterrun.project import Project
from afterrun.service.alerts import check_for_drops
from afterrun.service.forwarding import Forwarder
from afterrun.service.judging import JudgeWorker
from afterrun.service.operations import Service
from afterrun.service.outgoing import NotDelivered
from afterrun.store.database import StorageFault

RETENTION_SECONDS = 60
ALERT_SECONDS = 10
_LONGEST_RETRY = 60

log = logging.getLogger(__name__)


@contextmanager
def upkeep(service: Service, project: Project) -> Iterator[None]:
    stop, config = threading.Event(), service.setup.config
    judges = JudgeWorker(lambda: nullcontext(service.judge_desk), project.data_dir)
    forwarder = Forwarder(service.database, service.grades)

    def note_refusals() -> None:
        service.refusals.write(service.setup.redactor().value)

    def expire() -> None:
        if days := config().retention_days:
            service.expire(days)

    def alert() -> None:
        started = time.time()
        check_for_drops(service.database, config().alerts, service.url or "", started)
        stop.wait(min(300, 20 * (time.time() - started)))  # a large store is asked less often

    chores = [
        ("grading", lambda: service.pipeline.settle_due(time.time(), stop), 0.2),
        ("judging", lambda: judges.work(stop), 0.5),
        ("sending grades on", lambda: forwarder.send(config().send_grades), 2),
        ("alerting", alert, ALERT_SECONDS),
        ("noting refusals", note_refusals, 10),
        ("retention", expire, RETENTION_SECONDS),
    ]
    threads = [
        threading.Thread(target=_repeat, args=(*chore, stop, service.troubles), name=chore[0])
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
        with suppress(StorageFault):  # a full disk is no reason for stopping to fail
            note_refusals()


def _repeat(
    name: str,
    chore: Callable[[], bool | None],
    seconds: float,
    stop: threading.Event,
    troubles: dict[str, str],
) -> None:
    """A chore that returns True has more to do at once."""
    retry = 0.0
    while not stop.is_set():
        try:
            wait, retry = 0 if chore() else seconds, 0
            troubles.pop(name, None)
        except Exception as error:  # what was acknowledged is safe, and stays in the backlog
            cause = str(error) if isinstance(error, AfterrunError) else describe(error)
            troubles[name] = f"{name} failed and will be tried again: {cause}"
            log.warning("%s", troubles[name])
            wait = 5
            if isinstance(error, NotDelivered):
                retry = min(2 * retry or 2, _LONGEST_RETRY)
                wait = error.retry_after or retry
        stop.wait(wait)
