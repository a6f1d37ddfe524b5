"""Starts a trial's process with its own folder and few variables, and ends all that it started.

A process is either spawned afresh, or forked by a fork server that has already loaded the agent's
libraries. This module runs in the runner. `fork_server` is the server's side.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import psutil

from afterrun.model.spans import TRIAL_MARK
from afterrun.model.values import Json
from afterrun.replay.sandbox.providers import PROVIDER_VARIABLES
from afterrun.sdk.trial import TRIAL_URL

PORTABLE_VARIABLES = [
    *("TZ", "OTEL_SERVICE_NAME", "OTEL_SEMCONV_*", "OTEL_INSTRUMENTATION_*", "OTEL_*_LIMIT"),
    *PROVIDER_VARIABLES,
]
"""The variables that every trial gets and that mean the same on another machine."""
_ALWAYS_PASSED = [
    *("PATH", "HOME", "LANG", "LC_*", "SYSTEMROOT", "VIRTUAL_ENV", "PYTHON*"),
    *("LD_LIBRARY_PATH", "SSL_CERT_*", "*_CA_BUNDLE", "HTTP*_PROXY", "http*_proxy"),
    *PORTABLE_VARIABLES,
]
_NO_UPLOADS = {
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "DO_NOT_TRACK": "1",
    # LangSmith reads this one before its other switches, and a .env file does not replace it.
    "LANGSMITH_TRACING_V2": "false",
}
_MARK = "AFTERRUN_PROCESS_TREE"
"""A variable with a random value for each trial. It finds processes that left their session."""

FORK_SERVER_LOST = -1000
"""Stands in for a trial's exit status if the fork server ended before the trial."""
_FORK_SWITCH = "AFTERRUN_FORK"
_FORK_SERVER_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.sandbox.fork_server"]

_MAX_OUTPUT_BYTES = 2**20
_MAX_LOG_BYTES = 2**15
_MAX_SWEEPS = 100
_FLUSH_SECONDS = 5
_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessResult:
    """How an agent's process ended, and the end of what it printed."""

    status: int | None
    """Its exit status, or None if it ran out of time or was cancelled."""
    stdout: str
    stderr: str

    @property
    def last_error_line(self) -> str:
        return self.stderr.strip().rpartition("\n")[2][-300:]


class _Process(Protocol):
    """The part of `subprocess.Popen` that a forked process offers too."""

    pid: int
    returncode: int | None

    def wait(self, timeout: float | None = None) -> int: ...


@dataclass(frozen=True)
class Overrides:
    """What a trial's processes get in place of the real thing, so that they use the runner."""

    variables: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)
    """The text that the trial reads in place of each of these files of the project."""
    redirects: dict[str, int] = field(default_factory=dict)
    """For each HOST:PORT, the port on loopback that gets the trial's connections to it."""


class TrialProcess:
    """An agent's running process."""

    def __init__(self, process: _Process, scratch: Path) -> None:
        self._process, self._scratch = process, scratch

    def wait(self, seconds: float) -> int | None:
        """Return the exit status, or None if the process still runs after this long."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def address(self, port: int) -> tuple[str, int] | None:
        """Return where the runner reaches the agent's server, or None if that is not yet known.

        `port` is the one that the agent asked for, which the sandbox may replace.
        """
        return "127.0.0.1", port

    def terminate(self) -> None:
        """Ask the agent to exit, as a deployment would, so that it can send its spans."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)

    def result(self) -> ProcessResult:
        """Return how the process has done so far."""
        stdout = _tail(self._scratch / "out", _MAX_OUTPUT_BYTES)
        stderr = _tail(self._scratch / "log", _MAX_LOG_BYTES)
        return ProcessResult(self._process.returncode, stdout, stderr)


@dataclass(frozen=True)
class Launcher:
    """Starts the processes of one agent, and holds each to the time limit."""

    root: Path
    variables: list[str]
    """Patterns for the environment variables that the project lists under `env`."""
    timeout: float
    overrides: Sequence[Callable[[str], AbstractContextManager[Overrides]]] = ()
    """Each is called with the trial's URL, and stays open for as long as the process runs."""
    reaches_providers: bool = True
    """It is false where the agent must reach its model through the runner."""
    cancelled: threading.Event = field(default_factory=threading.Event)

    @contextmanager
    def start(
        self,
        command: list[str],
        trial_url: str,
        *,
        stdin: str = "",
        in_project: bool = False,
        variables: dict[str, str] | None = None,
        fork_client: "ForkClient | None" = None,
    ) -> Iterator[TrialProcess]:
        """Start a command, and end it with all that it started when the block ends.

        It runs in an empty folder, or with `in_project` in its own view of the project's folder.
        With a `fork_client`, the process is a fork, and the command is started only if that fails.
        """
        with _scratch_folder() as scratch, ExitStack() as stack:
            (scratch / "job").write_text(stdin, "utf-8")
            own = _trial_variables(trial_url, scratch) | (variables or {})
            for opened in self.overrides:
                own |= stack.enter_context(opened(trial_url)).variables
            forked = fork_client.fork(scratch, own) if fork_client else None
            folder = self.root if in_project else None
            process = forked or _spawn(command, scratch, self.shared_variables() | own, (), folder)
            stack.callback(_ProcessTree(process, own[_MARK]).end)
            yield TrialProcess(process, scratch)

    def launch(
        self,
        command: list[str],
        stdin: str,
        trial_url: str,
        is_done: Callable[[], bool] = bool,
        fork_client: "ForkClient | None" = None,
    ) -> ProcessResult:
        """Run a command until it ends, times out or is cancelled.

        Once `is_done` returns true, the process has a few seconds left to send its spans.
        """
        with self.start(command, trial_url, stdin=stdin, fork_client=fork_client) as process:
            deadline, reported = time.monotonic() + self.timeout, False
            while (left := deadline - time.monotonic()) > 0 and not self.cancelled.is_set():
                if process.wait(min(left, _POLL_SECONDS)) is not None:
                    break
                if not reported and is_done():
                    deadline, reported = time.monotonic() + _FLUSH_SECONDS, True
            return process.result()

    def shared_variables(self) -> dict[str, str]:
        """Return the environment variables that are the same for every trial."""
        patterns = _ALWAYS_PASSED + self.variables
        passed = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        if paths := passed.get("PYTHONPATH"):  # The trial runs in another folder.
            passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        return passed | {
            **_NO_UPLOADS,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_RESOURCE_ATTRIBUTES": f"{TRIAL_MARK}=true",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{unproxied}"),
        }


def _trial_variables(trial_url: str, scratch: Path) -> dict[str, str]:
    """Return the environment variables that differ from one trial to the next."""
    return {
        TRIAL_URL: trial_url,
        _MARK: os.urandom(16).hex(),
        "OTEL_EXPORTER_OTLP_ENDPOINT": trial_url,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{trial_url}/v1/traces",
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch / "work")),
    }


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Make a temporary folder for one process.

    It holds the working folder `work`, and the standard streams as the files `job`, `out` and
    `log`.
    """
    with tempfile.TemporaryDirectory(prefix="afterrun-", ignore_cleanup_errors=True) as name:
        Path(name, "work").mkdir()
        Path(name, "out").write_bytes(b"")
        Path(name, "log").write_bytes(b"")
        yield Path(name)


def _spawn(
    command: list[str],
    scratch: Path,
    variables: dict[str, str],
    descriptors: Sequence[int] = (),
    folder: Path | None = None,
) -> _Process:
    with (
        (scratch / "job").open("rb") as stdin,
        (scratch / "out").open("wb") as stdout,
        (scratch / "log").open("wb") as stderr,
    ):
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            cwd=folder or scratch / "work",
            env=variables,
            start_new_session=True,
            pass_fds=descriptors,
        )


def _tail(path: Path, max_bytes: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - max_bytes))
        return file.read().decode(errors="replace")


@contextmanager
def start_fork_server(
    job: dict[str, Json], launcher: Launcher, url: str
) -> "Iterator[ForkClient | None]":
    """Start the fork server of a Python agent, and yield a client for it.

    It yields None where each trial must start afresh: when forking is switched off, when the server
    does not start, and outside Linux. On macOS, system libraries do not survive a fork.
    """
    if sys.platform != "linux" or os.environ.get(_FORK_SWITCH) == "0":
        yield None
        return
    ours, theirs = _socket_pair()
    with ours, theirs, _scratch_folder() as scratch:
        own = _trial_variables(url, scratch)
        job = job | {"requests": theirs.fileno(), "per_trial": list(own), "mark": _MARK}
        (scratch / "job").write_text(json.dumps(job))
        process = _spawn(
            _FORK_SERVER_COMMAND, scratch, launcher.shared_variables() | own, [theirs.fileno()]
        )
        tree = _ProcessTree(process, own[_MARK])
        try:
            theirs.close()
            if _is_ready(ours, launcher.timeout):
                yield ForkClient(ours)
                return
            cause = (scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        finally:
            tree.end()
    log.warning("each trial loads its own libraries: %s", cause or "their parent did not start")
    yield None


class ForkClient:
    """Asks a running fork server for trials' processes."""

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests

    def fork(self, scratch: Path, variables: dict[str, str]) -> _Process | None:
        """Return a new trial's process, or None if the server has gone or cannot fork."""
        ours, theirs = _socket_pair()
        request = json.dumps({"scratch": str(scratch), "variables": variables}).encode()
        with suppress(OSError, ValueError):
            with theirs:
                socket.send_fds(self._requests, [request], [theirs.fileno()])
            return _ForkedProcess(int(ours.recv(32)), ours)
        ours.close()
        return None


class _ForkedProcess:
    """A trial's process that is the fork server's child, so the server reports how it ends."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid, self._channel = pid, channel
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self._channel.settimeout(timeout)
            try:
                self.returncode = int(self._channel.recv(32) or FORK_SERVER_LOST)
            except TimeoutError:
                raise subprocess.TimeoutExpired("a trial", timeout or 0) from None
            self._channel.close()
        return self.returncode


def _is_ready(requests: socket.socket, seconds: float) -> bool:
    """Wait until the fork server has loaded the libraries, and return whether it did."""
    requests.settimeout(seconds)
    try:
        skipped = requests.recv(2**16)
    except OSError:
        return False
    requests.settimeout(None)
    if os.environ.get("AFTERRUN_DEBUG") and skipped:
        for module, reason in json.loads(skipped).items():
            log.warning("each trial imports %s itself: %s", module, reason)
    return bool(skipped)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return a pair of sockets that keep messages whole, so that threads can share one."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class _ProcessTree:
    """A process and all that it started, including those that left their parent or session."""

    def __init__(self, process: _Process, mark: str) -> None:
        self._process, self._mark = process, mark
        self._root: psutil.Process | None = None
        self._started = 0.0
        with suppress(psutil.Error):  # The process may have ended already.
            self._root = psutil.Process(process.pid)
            self._started = self._root.create_time()

    def end(self) -> None:
        """Kill every process of the tree, and wait for its root."""
        members = self._stopped_members()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        self._process.wait()

    def _stopped_members(self) -> set[psutil.Process]:
        """Suspend every process of the tree, and return them.

        All are suspended before any is killed, so that none starts another or loses its parent.
        """
        stopped: set[psutil.Process] = set()
        for _ in range(_MAX_SWEEPS):
            if not (running := self._members() - stopped):
                break
            for member in running:
                with suppress(psutil.Error):
                    member.suspend()
            stopped |= running
        return stopped

    def _members(self) -> set[psutil.Process]:
        members = set()
        for pid in filter(self._is_marked, psutil.pids()):
            with suppress(psutil.Error):
                members.add(psutil.Process(pid))
        if self._root and self._process.returncode is None:
            members.add(self._root)
        for member in list(members):
            with suppress(psutil.Error):
                members.update(member.children(recursive=True))
        return members

    def _is_marked(self, pid: int) -> bool:
        with suppress(psutil.Error, OSError):
            # Every trial asks this of every process, so it skips psutil for speed.
            if sys.platform == "linux":
                with open(f"/proc/{pid}/environ", "rb", buffering=0) as variables:
                    return f"{_MARK}={self._mark}".encode() in variables.read()
            process = psutil.Process(pid)
            is_new = process.create_time() >= self._started - 1  # The clock is coarse.
            return is_new and process.environ().get(_MARK) == self._mark
        return False
