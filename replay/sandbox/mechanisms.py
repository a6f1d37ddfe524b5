"""Finds out which of the operating system's mechanisms can enforce the sandbox on this machine.

Only trying tells, since containers and security modules forbid what the kernel offers. A try cannot
be undone, so the tries run in a process of their own.
"""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from afterrun.replay.sandbox import linux, seatbelt

_OLDEST_LINUX = (5, 14)


class Mechanisms(NamedTuple):
    """The mechanisms that work here, or why the sandbox cannot be enforced."""

    names: list[str]
    problem: str | None = None

    def __str__(self) -> str:
        if self.problem:
            return f"cannot be enforced here, since {self.problem}"
        private = "overlays" if "namespaces" in self.names else "copies"
        untested = " (untested)" if "Seatbelt" in self.names else ""
        return (
            f"enforced for files, network and processes, by {', '.join(self.names)}{untested}; "
            f"trials write to private {private}"
        )


@cache
def find_mechanisms() -> Mechanisms:
    if sys.platform == "darwin":
        command = [seatbelt.PROGRAM, "-p", "(version 1) (allow default)", "/usr/bin/true"]
        works = os.path.exists(command[0]) and not subprocess.run(command, check=False).returncode
        return Mechanisms(["Seatbelt"]) if works else Mechanisms([], "sandbox-exec does not run")
    if sys.platform != "linux":
        return Mechanisms([], f"{platform.system()} has no mechanism that Afterrun can use")
    command = [sys.executable, "-P", "-m", __name__]
    return Mechanisms(*json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL)))


def _try_on_linux() -> Mechanisms:
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_LINUX:
        return Mechanisms([], f"Linux {platform.release()} is older than 5.14")
    if not _works(_try_seccomp):
        return Mechanisms([], "this process may not supervise system calls with seccomp")
    names = ["namespaces"] * _works(_try_mounts) + ["Landlock"] * bool(linux.landlock_version())
    if not names:
        return Mechanisms(
            [], "this kernel or container allows neither Landlock nor user namespaces"
        )
    return Mechanisms([*names, "seccomp"])


def _try_seccomp() -> None:
    from afterrun.replay.sandbox import seccomp

    linux.drop_privileges()
    seccomp.install(set())
    # The supervisor reads a call's arguments from the memory of a descendant.
    if not (child := os.fork()):
        os.kill(os.getpid(), 19)  # SIGSTOP
    try:
        open(f"/proc/{child}/mem", "rb").close()
    finally:
        os.kill(child, 9)


def _try_mounts() -> None:
    folder = tempfile.gettempdir()
    linux.unshare_mounts()
    linux.mount("tmpfs", folder, "size=4096")


def _works(attempt: Callable[[], None]) -> bool:
    if not (child := os.fork()):
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    print(json.dumps(_try_on_linux()))
