"""Lets a command see its judges' grades come in: from the server, or else by asking itself."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from afterrun.api.operations import Api
from afterrun.client import SERVER_URL, connect
from afterrun.pipeline.judge_scheduler import JudgeScheduler, JudgeStatus, JudgeWorker
from afterrun.project.settings import Project
from afterrun.workflows.common import Progress

PATIENCE_SECONDS = 20


def wait_for_judges(project: Project, start: JudgeStatus, progress: Progress) -> JudgeStatus:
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
            if status.resume_at is None or resume_at > moved_at + PATIENCE_SECONDS:
                break
    return status
