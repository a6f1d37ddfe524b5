"""Worker processes for graders, so that one that hangs or dies costs a single `error` grade.

A grader that may stall is never run by the process that calls it. It runs in a worker, under the
time limit `grader_timeout`. The pipeline also hands whole jobs to workers, to use several cores.

A worker builds its own graders from the project's files, since the user's functions cannot be
pickled. It tells its parent when each grader starts and what grade it gave. So when a worker is
lost, the parent knows which grader is to blame, and a new worker repeats no finished grader.
"""

import faulthandler
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from queue import LifoQueue
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

from afterrun import machine
from afterrun.errors import describe
from afterrun.graders.grader import Grader
from afterrun.model.grading import Episode, Grade, Verdict
from afterrun.project.yaml_files import YamlFile

T = TypeVar("T")

Runner = Callable[[YamlFile, str, Grader, Episode], Grade]
"""Runs a grader under the time limit. The file and the key say where the grader is listed."""

_MEMORY_PER_WORKER = 500_000_000  # A worker takes a fifth of this, and the store needs the rest.
_MAX_FAILURES_IN_A_ROW = 3
_PAUSE_SECONDS = 300
_LOAD_SECONDS = 120
_SLACK_SECONDS = 0.1
_LONG_JOB = 10  # A job is long once it has given more grades than this.
_POLL_SECONDS = 0.005
_PAUSED = f"not run: it hung or died {_MAX_FAILURES_IN_A_ROW} times in a row. Fix it; then regrade."
_DIED = "the grader ended its own process"


class _Catalog(Protocol):
    def build(self, file: YamlFile, key: str) -> list[Grader]: ...


class JobFailed(Exception):
    """A worker could not finish a job, for a reason other than one of its graders."""


_Call = tuple[str, str]
"""A transcript's id and a grader's name."""
_Finding = tuple[Verdict, str, int | None]
"""A grade's verdict, reason and step."""

# A worker's messages are plain tuples, since classes take ten times as long to pickle:
# (_STARTED, call, time) and then (_GRADED, finding) for each grader that may stall, and at the end
# of the job (_DONE, result) or (_FAILED, description of the error).
_STARTED, _GRADED, _DONE, _FAILED = range(4)


class _Request(NamedTuple):
    listing: bytes
    """The file and the key that list the graders, pickled, so that a worker can cache by it."""
    job: Callable[..., Any]
    arguments: tuple[Any, ...]
    known: dict[_Call, _Finding]
    """The grades from workers that were lost during this job."""
    paused: set[str]


def worker_count() -> int:
    return max(1, min(machine.cores(), machine.memory() // _MEMORY_PER_WORKER))


class GraderPool:
    """One worker for each core, as memory allows. Each starts when needed, and ends with the pool.

    `load(runner=...)` makes the catalog inside a worker, so it has to be picklable. With `pauses`,
    a grader that hangs or dies three times in a row is left out for five minutes.
    """

    def __init__(self, load: Callable[..., _Catalog], timeout: float, pauses: bool = False) -> None:
        self.size = worker_count()
        self.is_warm = False
        """Whether `warm_up` has started every worker."""
        self._timeout, self._pauses = timeout, pauses
        self._workers = [_Worker(load, timeout) for _ in range(self.size)]
        self._idle = LifoQueue[_Worker]()  # Callers that take turns reuse one worker.
        for worker in self._workers:
            self._idle.put(worker)
            weakref.finalize(self, worker.close)
        self._failures_in_a_row: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}

    def grade(self, file: YamlFile, key: str, grader: Grader, episode: Episode) -> Grade:
        """Run one grader in a worker. The episode has to be picklable."""
        if grader.name in self._paused():
            return grader.signed(Grade("error", _PAUSED))
        try:
            return self.run(file, key, _grade_by_name, grader.name, episode)
        except JobFailed as problem:
            self._count_failure(grader.name)
            return grader.signed(Grade("error", str(problem)))

    def run(self, file: YamlFile, key: str, job: Callable[..., T], *arguments: object) -> T:
        """Return `job(graders, *arguments)` from a worker, for the graders listed in the file.

        If a grader hangs or dies, it gets an `error` grade, and a new worker runs the job again
        with the grades that are known by then. So a job may grade a transcript only once with each
        grader, and must have no other effects. Any other failure raises JobFailed.
        """
        listing = pickle.dumps((YamlFile(file.path, {key: (file.data or {}).get(key)}), key))
        known: dict[_Call, _Finding] = {}
        with self._borrowed() as worker:
            while True:
                running: _Call | None = None
                request = _Request(listing, job, arguments, known, self._paused())
                for kind, *content in worker.ask(request):
                    if kind == _STARTED:
                        running, started_at = content
                        # Waking for each message of a long job would cost a tenth of its time.
                        if len(known) > _LONG_JOB and time.monotonic() - started_at < _POLL_SECONDS:
                            time.sleep(_POLL_SECONDS)
                    elif kind == _GRADED and running:
                        known[running] = content[0]
                        self._failures_in_a_row[running[1]] = 0
                        running = None
                    elif kind == _DONE:
                        result: T = content[0]
                        return result
                    else:
                        raise JobFailed(f"the grader could not be run: {content[0]}")
                if running is None:
                    raise JobFailed(_DIED)
                self._count_failure(running[1])
                known[running] = "error", self._why_lost(started_at), None

    def warm_up(self, *modules: str) -> None:
        """Start every worker without waiting for it, and have it import these modules."""
        if not self.is_warm:
            self.is_warm = True
            with suppress(OSError):  # The first job will meet the error again.
                for worker in self._workers:
                    worker.start(*modules)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    @contextmanager
    def _borrowed(self) -> Iterator["_Worker"]:
        worker = self._idle.get()
        try:
            yield worker
        finally:
            self._idle.put(worker)

    def _why_lost(self, started_at: float) -> str:
        if time.monotonic() - started_at < self._timeout:
            return _DIED
        return f"the grader ran for over {self._timeout:g} seconds (`grader_timeout`)"

    def _count_failure(self, name: str) -> None:
        self._failures_in_a_row[name] += 1
        if self._pauses and self._failures_in_a_row[name] >= _MAX_FAILURES_IN_A_ROW:
            self._paused_until[name] = time.monotonic() + _PAUSE_SECONDS

    def _paused(self) -> set[str]:
        now = time.monotonic()
        return {name for name, until in self._paused_until.copy().items() if now < until}


def _grade_by_name(graders: list[Grader], name: str, episode: Episode) -> Grade:
    return next(grader for grader in graders if grader.name == name)(episode)


class _Worker:
    """The parent's side of one worker, whose process is started again after it was lost."""

    def __init__(self, load: Callable[..., _Catalog], timeout: float) -> None:
        self._load, self._timeout = load, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._is_set_up = self._is_busy = False
        self._starting = threading.Lock()

    def start(self, *modules: str) -> "subprocess.Popen[bytes]":
        with self._starting:
            if self._process is None:
                flags = 0
                if sys.platform == "win32":  # It has no sessions.
                    flags = subprocess.CREATE_NEW_PROCESS_GROUP
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-c",
                        f"from {__name__} import serve; serve()",
                        *modules,
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    pipesize=2**20,
                    start_new_session=True,  # Ctrl-C must not count as a grader's fault.
                    creationflags=flags,
                )
            return self._process

    def ask(self, request: _Request) -> Iterator[tuple[Any, ...]]:
        """Yield the worker's messages. They stop short of the job's end if the worker is lost."""
        data = pickle.dumps(request)
        # A worker whose last job was interrupted would answer that job first.
        if self._is_busy or (self._process and self._process.poll() is not None):
            self.close()
        try:
            process = self.start()
            assert process.stdin and process.stdout
            self._is_busy = True
            if not self._is_set_up:
                # The path goes along, since pytest and the user's scripts add to it.
                pickle.dump((sys.path, self._load, self._timeout), process.stdin)
                self._is_set_up = True
            process.stdin.write(data)
            process.stdin.flush()
            while self._is_busy:
                message = pickle.load(process.stdout)
                self._is_busy = message[0] in (_STARTED, _GRADED)
                yield message
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()

    def close(self) -> None:
        """End the process, and whatever its graders have started."""
        process, self._process = self._process, None
        self._is_set_up = self._is_busy = False
        if process:
            with suppress(OSError), process:
                if sys.platform == "win32":
                    process.kill()
                elif process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)


class _Server:
    """The worker's own side: it runs the jobs that its parent sends, one after the other."""

    def __init__(self, requests: BinaryIO, replies: BinaryIO, nowhere: int) -> None:
        self._requests, self._replies, self._nowhere = requests, replies, nowhere
        sys.path[:], self._load, self._timeout = pickle.load(requests)
        self._catalog: _Catalog | None = None
        self._graders = lru_cache(64)(self._build)
        self._timer_set_at = float("-inf")

    def serve(self) -> None:
        while True:
            self._request: _Request = pickle.load(self._requests)
            try:
                graders = self._graders(self._request.listing)
                result = self._request.job(graders, *self._request.arguments)
                self._stop_timer()
                self._send(_DONE, result)
                del result, self._request  # They would double the next job's memory.
            except Exception as error:
                self._stop_timer()
                self._send(_FAILED, describe(error))

    def _build(self, listing: bytes) -> list[Grader]:
        if self._catalog is None:
            self._start_timer(_LOAD_SECONDS)
            self._catalog = self._load(runner=self._run)
            self._stop_timer()
            collect_garbage_rarely()
        return self._catalog.build(*pickle.loads(listing))

    def _run(self, file: YamlFile, key: str, grader: Grader, episode: Episode) -> Grade:
        """Run a grader that may stall, and tell the parent of its start and its grade."""
        call = episode.transcript.id, grader.name
        if call in self._request.known:
            verdict, reason, step = self._request.known[call]
            return grader.signed(Grade(verdict, reason, step=step))
        if grader.name in self._request.paused:
            return grader.signed(Grade("error", _PAUSED))
        self._send(_STARTED, call, time.monotonic())
        self._start_timer(self._timeout)
        grade = grader.run(episode)
        self._send(_GRADED, (grade.verdict, grade.reason, grade.step))
        return grade

    def _send(self, *message: object) -> None:
        self._replies.write(pickle.dumps(message))
        self._replies.flush()

    def _start_timer(self, seconds: float) -> None:
        """End this process after so many seconds.

        The timer is in C, so it ends even a regular expression that holds the interpreter's lock.
        Setting it starts a thread, which takes longer than most graders, so a recent one is kept.
        """
        if (now := time.monotonic()) - self._timer_set_at > _SLACK_SECONDS:
            self._timer_set_at = now
            limit = seconds + _SLACK_SECONDS
            faulthandler.dump_traceback_later(limit, exit=True, file=self._nowhere)

    def _stop_timer(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._timer_set_at = float("-inf")


def serve() -> None:
    """Be a worker until the parent closes the pipe. The arguments are modules to import first."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)  # What graders print goes to standard error.
    sys.stdout = sys.stderr
    if sys.platform != "win32":
        # A process that a grader forks must not hold the pipe, or the parent would miss our end.
        os.register_at_fork(after_in_child=lambda: os.dup2(nowhere, replies.fileno()))
    for module in sys.argv[1:]:
        import_module(module)
    with suppress(EOFError, BrokenPipeError):
        _Server(requests, replies, nowhere).serve()


def collect_garbage_rarely() -> None:
    """Tune the garbage collector of a process that handles many traces.

    Traces are many small objects with few cycles, which would be scanned again and again.
    """
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)
