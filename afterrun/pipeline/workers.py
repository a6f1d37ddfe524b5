"""Processes that run the user's graders, so that one that hangs or dies costs one grade, and that
make transcripts side by side when there are many."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from typing import Any

from afterrun.graders.grader import Grader
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript
from afterrun.pipeline import inside_worker
from afterrun.pipeline.inside_worker import Snapshot
from afterrun.store.rows import StoredRecords, TranscriptRows

STRIKES = 3
PAUSE_SECONDS = 300
MOST_WORKERS = 4  # one process feeds them all, and cannot keep more busy
# In records. Fewer are made sooner by the process that has them.
WORTH_STARTING = 2000
_WORTH_ASKING = 100
_LOST = (EOFError, OSError, pickle.UnpicklingError)


class _Worker:
    """Its process starts when it is first needed, and again after it was lost."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self._holds: Transcript | None = None
        self._starting = threading.Lock()
        self.asked_at = 0.0

    def start(self, *flags: str) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", inside_worker.__name__, *flags],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pipesize=2**20,
                    start_new_session=True,  # Ctrl-C is no fault of a grader's
                )
            return self._process

    def grade(self, name: str, transcript: Transcript) -> Grade:
        """The process keeps the latest transcript, and its outcome, for the next grader."""
        grade: Grade = self.ask("grade", name, None if self._holds is transcript else transcript)
        self._holds = transcript
        return grade

    def close_if_dead(self) -> None:
        if self._process and self._process.poll() is not None:
            self.close()

    def ask(self, *request: object) -> Any:
        try:
            if not self._is_ready:
                self._exchange(self._snapshot)
                self._is_ready = True
            return self._exchange(request)
        except BaseException:  # its next reply would be to this request
            self.close()
            raise

    def close(self) -> None:
        process, self._process, self._is_ready, self._holds = self._process, None, False, None
        if process:
            with suppress(OSError), process:
                process.kill()

    def _exchange(self, message: object) -> Any:
        process = self.start()
        assert process.stdin and process.stdout
        self.asked_at = time.monotonic()
        pickle.dump(message, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)


class Workers:
    def __init__(self, snapshot: Snapshot) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        self.count = min(cores or 1, MOST_WORKERS)
        self._timeout = snapshot.timeout
        self._all = [_Worker(snapshot) for _ in range(self.count)]
        self._idle = LifoQueue[_Worker]()
        for worker in self._all:
            self._idle.put(worker)
        self._are_started = False
        self._careful_until = 0.0
        self._strikes: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}

    def start_all(self) -> None:
        if not self._are_started:
            self._are_started = True
            with suppress(OSError):  # the first request will meet it again
                for worker in self._all:
                    worker.start(inside_worker.WARM_UP)

    def are_worth_it(self, records: int) -> bool:
        """Not for a while after one was lost: only `grade` can tell which grader did it."""
        enough = _WORTH_ASKING if self._are_started else WORTH_STARTING
        return records >= enough and time.monotonic() >= self._careful_until

    def make(self, stored: StoredRecords) -> tuple[list[TranscriptRows], list[str]]:
        """Gives what could be made of the traces, and the ids of those that make no transcript."""
        self.start_all()
        with self._borrowed() as worker:
            if time.monotonic() >= self._careful_until:
                try:
                    made: tuple[list[TranscriptRows], list[str]] = worker.ask("make", stored)
                    return made
                except _LOST:
                    self._careful_until = time.monotonic() + PAUSE_SECONDS
        return [], []

    def grade(self, transcript: Transcript, graders: list[Grader]) -> dict[str, Grade]:
        if not graders:
            return {}
        with self._borrowed() as worker:
            return {grader.name: self._grade(worker, grader, transcript) for grader in graders}

    def close(self) -> None:
        for worker in self._all:
            worker.close()

    @contextmanager
    def _borrowed(self) -> Iterator[_Worker]:
        worker = self._idle.get()
        try:
            worker.close_if_dead()
            yield worker
        finally:
            self._idle.put(worker)

    def _grade(self, worker: _Worker, grader: Grader, transcript: Transcript) -> Grade:
        if time.monotonic() < self._paused_until.get(grader.name, 0):
            reason = f"not run: it hung or died {STRIKES} times in a row. Fix it; then regrade."
            return grader.signed(Grade("error", reason))
        try:
            grade = worker.grade(grader.name, transcript)
        except _LOST:
            return grader.signed(Grade("error", self._blame(worker, grader)))
        self._strikes[grader.name] = 0
        return grade

    def _blame(self, worker: _Worker, grader: Grader) -> str:
        self._careful_until = time.monotonic() + PAUSE_SECONDS
        self._strikes[grader.name] += 1
        if self._strikes[grader.name] >= STRIKES:
            self._paused_until[grader.name] = self._careful_until
        if time.monotonic() - worker.asked_at >= self._timeout:
            return f"the grader ran for over {self._timeout:g} seconds (`grader_timeout`)"
        return "the grader ended its own process"
