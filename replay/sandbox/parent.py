"""The runner's side of the process from which a Python agent's trials are forked."""

import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from afterrun.model.values import Json
from afterrun.replay.sandbox.process import Launcher, own_variables, scratch_folder, spawn
from afterrun.replay.sandbox.process_tree import MARK, Process, ProcessTree

SWITCH = "AFTERRUN_FORK"
LOST = -1000
"""In place of a trial's exit status, if its parent ended first."""

_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.sandbox.fork_server"]

log = logging.getLogger(__name__)


class Fork:
    """A trial's process. It is the parent's child, so the parent tells how it ends."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid, self._channel = pid, channel
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            self._channel.settimeout(timeout)
            try:
                self.returncode = int(self._channel.recv(32) or LOST)
            except TimeoutError:
                raise subprocess.TimeoutExpired("a trial", timeout or 0) from None
            self._channel.close()
        return self.returncode


class Parent:
    def __init__(self, orders: socket.socket) -> None:
        self._orders = orders

    def fork(self, scratch: Path, variables: dict[str, str]) -> Process | None:
        """None if the parent has gone, or cannot fork."""
        ours, theirs = _pair()
        order = json.dumps({"scratch": str(scratch), "variables": variables}).encode()
        with suppress(OSError, ValueError):
            with theirs:
                socket.send_fds(self._orders, [order], [theirs.fileno()])
            return Fork(int(ours.recv(32)), ours)
        ours.close()
        return None


@contextmanager
def parent_for(job: dict[str, Json], launcher: Launcher, url: str) -> Iterator[Parent | None]:
    """None where trials must start afresh. On macOS, system libraries do not survive a fork."""
    if sys.platform != "linux" or os.environ.get(SWITCH) == "0":
        yield None
        return
    ours, theirs = _pair()
    with ours, theirs, scratch_folder() as scratch:
        own = own_variables(url, scratch)
        job = job | {"orders": theirs.fileno(), "per_trial": list(own)}
        (scratch / "job").write_text(json.dumps(job))
        process = spawn(_COMMAND, scratch, launcher.shared_variables() | own, [theirs.fileno()])
        tree = ProcessTree(process, own[MARK])
        try:
            theirs.close()
            if _is_ready(ours, launcher.timeout):
                yield Parent(ours)
                return
            cause = (scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        finally:
            tree.end()
    log.warning("each trial loads its own libraries: %s", cause or "their parent did not start")
    yield None


def _is_ready(orders: socket.socket, seconds: float) -> bool:
    orders.settimeout(seconds)
    try:
        left_out = orders.recv(2**16)
    except OSError:
        return False
    orders.settimeout(None)
    if os.environ.get("AFTERRUN_DEBUG") and left_out:
        for module, reason in json.loads(left_out).items():
            log.warning("each trial imports %s itself: %s", module, reason)
    return bool(left_out)


def _pair() -> tuple[socket.socket, socket.socket]:
    """It keeps messages whole, so threads can share it."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
