"""Starts the agent in a process of its own, with its own folder and few variables."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from afterrun.model.spans import TRIAL_MARK
from afterrun.replay.sandbox.hosts import PROVIDER_VARIABLES
from afterrun.replay.sandbox.process_tree import MARK, Process, ProcessTree
from afterrun.replay.trials.attempt import Ending
from afterrun.sdk.trial import TRIAL_URL

MOST_OUTPUT_BYTES = 2**20
_MOST_LOG_BYTES = 2**15
_FLUSH_SECONDS = 5
_LOOK_SECONDS = 0.1
PORTABLE_VARIABLES = [
    *("TZ", "OTEL_SERVICE_NAME", "OTEL_SEMCONV_*", "OTEL_INSTRUMENTATION_*", "OTEL_*_LIMIT"),
    *PROVIDER_VARIABLES,
]
"""Of those that every trial gets, the ones that mean the same on another machine."""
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

Forker = Callable[[Path, dict[str, str]], Process | None]
"""From a scratch folder and a trial's own variables to its process, if it can make one."""


@dataclass(frozen=True)
class Ended:
    status: int | None
    """None if it ran out of time."""
    output: str
    complaints: str
    """The end of its standard error."""
    timeout: float

    @property
    def last_complaint(self) -> str:
        return self.complaints.strip().rpartition("\n")[2][-300:]

    def as_failure(self) -> Ending:
        if self.status is None:
            return Ending("timed out", f"no answer in {self.timeout:g} seconds")
        text = f"its process ended with status {self.status}. {self.last_complaint}"
        return Ending("crashed", text.strip())


@dataclass(frozen=True)
class Launcher:
    root: Path
    variables: list[str]
    timeout: float
    cancelled: threading.Event = field(default_factory=threading.Event)

    def launch(
        self,
        command: list[str],
        stdin: str,
        trial_url: str,
        is_done: Callable[[], bool] = bool,
        fork: Forker | None = None,
    ) -> Ended:
        """Once `is_done`, the process has a few seconds left to send its spans."""
        with scratch_folder() as scratch:
            (scratch / "job").write_text(stdin, "utf-8")
            own = own_variables(trial_url, scratch)
            forked = fork(scratch, own) if fork else None
            process = forked or spawn(command, scratch, self.shared_variables() | own)
            tree = ProcessTree(process, own[MARK])
            try:
                status = self._wait(process, is_done)
            finally:
                tree.end()
            output = _tail(scratch / "out", MOST_OUTPUT_BYTES)
            return Ended(status, output, _tail(scratch / "log", _MOST_LOG_BYTES), self.timeout)

    def _wait(self, process: Process, is_done: Callable[[], bool]) -> int | None:
        deadline, reported = time.monotonic() + self.timeout, False
        while (left := deadline - time.monotonic()) > 0 and not self.cancelled.is_set():
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, _LOOK_SECONDS))
            if not reported and is_done():
                deadline, reported = time.monotonic() + _FLUSH_SECONDS, True
        return None

    def shared_variables(self) -> dict[str, str]:
        patterns = _ALWAYS_PASSED + self.variables
        passed = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatchcase(name, pattern) for pattern in patterns)
        }
        if paths := passed.get("PYTHONPATH"):  # the trial runs in another folder
            passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        return passed | {
            **_NO_UPLOADS,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_RESOURCE_ATTRIBUTES": f"{TRIAL_MARK}=true",
            **dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{unproxied}"),
        }


def own_variables(trial_url: str, scratch: Path) -> dict[str, str]:
    """Those that differ from one trial to the next."""
    return {
        TRIAL_URL: trial_url,
        MARK: os.urandom(16).hex(),
        "OTEL_EXPORTER_OTLP_ENDPOINT": trial_url,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{trial_url}/v1/traces",
        **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(scratch / "work")),
    }


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It holds a process's working folder, and its standard streams as `job`, `out` and `log`."""
    with tempfile.TemporaryDirectory(prefix="afterrun-", ignore_cleanup_errors=True) as name:
        Path(name, "work").mkdir()
        Path(name, "out").write_bytes(b"")
        Path(name, "log").write_bytes(b"")
        yield Path(name)


def spawn(
    command: list[str], scratch: Path, variables: dict[str, str], descriptors: Sequence[int] = ()
) -> Process:
    with (
        (scratch / "job").open("rb") as given,
        (scratch / "out").open("wb") as output,
        (scratch / "log").open("wb") as complaints,
    ):
        return subprocess.Popen(
            command,
            stdin=given,
            stdout=output,
            stderr=complaints,
            cwd=scratch / "work",
            env=variables,
            start_new_session=True,
            pass_fds=descriptors,
        )


def _tail(path: Path, most: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - most))
        return file.read().decode(errors="replace")
