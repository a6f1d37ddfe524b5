"""What the runner and a trial's supervisor tell each other.

The runner writes a `Plan` into the trial's folder, and the supervisor sends events back as lines
of JSON.
"""

import json
import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

WORK, NOTES, JOB, OUTPUT, LOG, PLAN = "work", "notes", "job", "out", "log", "plan"
"""The entries of a trial's folder: its empty working folder, a folder for what a Python agent
reports, its three standard streams, and its plan."""
REPORT, CALLERS, MODEL_NOTE, MODEL_WAIT = "report", "callers", "model", "wait"
"""A Python agent's notes: how it ended, where its connections start, and how its model did."""
NOTES_VARIABLE = "AFTERRUN_TRIAL_NOTES"
PROJECT_VARIABLE = "AFTERRUN_TRIAL_PROJECT"
"""It holds the folder in which the trial sees the project."""
TERMINATE, KILL = b"t", b"k"
"""The runner's commands. When its pipe closes, the supervisor also removes the trial's folder."""


class Limits(TypedDict):
    memory_mb: float
    processes: int
    disk_mb: float
    output_mb: float


class Restrictions(TypedDict):
    """What the sandbox enforces, and with which of this machine's mechanisms."""

    mechanisms: list[str]
    hidden: list[str]
    writable: list[str]
    hosts: Sequence[tuple[str, int | None]]
    dropped: Sequence[tuple[str, int | None]]
    """The hosts that are refused without ending the trial."""
    models: Sequence[tuple[str, int | None]]
    """The providers' hosts. They are among `hosts` too, unless the runner stands in for them."""
    redirects: dict[str, int]
    proxies: dict[str, str] | None
    """The user's own proxies by scheme, or None if the trial needs no HTTP proxy."""
    limits: Limits


class Plan(TypedDict):
    """How to start one process of a trial."""

    command: list[str]
    variables: dict[str, str]
    project: str
    in_project: bool
    lent: str | None
    """A further folder that the process may write in, and that outlasts it."""
    start_in: str | None
    """The working folder, if it is in the lent one."""
    links: dict[str, str]
    """The file in the lent folder that the trial finds at each of these paths of the project."""
    stand_ins: dict[str, str]
    """The text that the trial reads in place of each of these files."""
    restrictions: Restrictions | None


class Refusal(NamedTuple):
    """Something that the sandbox kept a trial from doing."""

    reason: str
    at: float
    is_error: bool
    """If it is not, the trial can still pass, but a failure after it is not the agent's."""


class Events:
    """The supervisor's line to the runner. Any of its threads may use it."""

    def __init__(self, descriptor: int) -> None:
        self.must_end = threading.Event()
        self._descriptor = descriptor
        self._lock = threading.Lock()

    def send(self, kind: str, *values: Any) -> None:
        with self._lock, suppress(OSError):  # The runner may have been killed.
            os.write(self._descriptor, json.dumps([kind, *values]).encode() + b"\n")

    def refuse(self, key: str, reason: str, is_error: bool = True) -> None:
        """Report a refusal. The event `withdrawn` can take it back by its key."""
        self.send("refused", key, reason[:2000], time.time(), is_error)

    def end_trial(self, reason: str) -> None:
        """Report a refusal and have the trial killed, before its agent can act on the refusal."""
        if not self.must_end.is_set():
            self.refuse(reason, reason)
            self.must_end.set()


def remove_folder(folder: Path, root: int | None = None) -> None:
    """Remove a trial's folder, with any read-only folders in it. `root` stands for /."""
    path = str(folder) if root is None else f"/proc/self/fd/{root}{folder}"
    shutil.rmtree(path, ignore_errors=True)
    for parent, folders, _ in os.walk(path):
        for inner in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(inner):
                with suppress(OSError):
                    os.chmod(inner, 0o700)
    shutil.rmtree(path, ignore_errors=True)
