"""Ends everything that a trial started."""

import os
import signal
import sys
from contextlib import suppress
from typing import Protocol

import psutil

MARK = "AFTERRUN_PROCESS_TREE"
"""An environment variable. It finds a process that left both its parent and its session."""

_MOST_SWEEPS = 100


class Process(Protocol):
    """As much of `subprocess.Popen` as a fork offers too."""

    pid: int
    returncode: int | None

    def wait(self, timeout: float | None = None) -> int: ...


class ProcessTree:
    def __init__(self, process: Process, mark: str) -> None:
        self._process, self._mark = process, mark
        self._root: psutil.Process | None = None
        self._started = 0.0
        with suppress(psutil.Error):  # it may have ended already
            self._root = psutil.Process(process.pid)
            self._started = self._root.create_time()

    def end(self) -> None:
        members = self._stopped_members()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        self._process.wait()

    def _stopped_members(self) -> set[psutil.Process]:
        """Stopped before any is killed, so that none starts another or loses its parent."""
        stopped: set[psutil.Process] = set()
        for _ in range(_MOST_SWEEPS):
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
            if sys.platform == "linux":  # every trial asks this of every process, so it is direct
                with open(f"/proc/{pid}/environ", "rb", buffering=0) as variables:
                    return f"{MARK}={self._mark}".encode() in variables.read()
            process = psutil.Process(pid)
            is_new = process.create_time() >= self._started - 1  # the clock is coarse
            return is_new and process.environ().get(MARK) == self._mark
        return False
