"""Answers a trial's system calls that change files, on Linux.

Landlock and read-only mounts are what stop a write. But an agent that met only their error would be
graded on what that made it do, so the supervisor ends the trial first and names the file. It also
refuses changes of a file's mode, owner and times, which Landlock lets through.
"""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from afterrun.replay.sandbox.files import SHARED_MEMORY, FileView, is_within
from afterrun.replay.sandbox.linux import AT_CWD
from afterrun.replay.sandbox.network import TrialEnded
from afterrun.replay.sandbox.plan import Events
from afterrun.replay.sandbox.seccomp import OPEN_FLAGS_AT, SystemCall

_Effect = Literal["opens", "creates", "removes", "replaces", "changes", "changes link"]
_Target = tuple[_Effect, int | None, int | None]
"""What a call does to a file, with the positions of its folder's descriptor and of its path."""

_TARGETS: dict[str, list[_Target]] = {
    "open": [("opens", None, 0)],
    "creat": [("opens", None, 0)],
    "openat": [("opens", 0, 1)],
    "mkdir": [("creates", None, 0)],
    "mkdirat": [("creates", 0, 1)],
    "symlink": [("creates", None, 1)],
    "symlinkat": [("creates", 1, 2)],
    "link": [("creates", None, 1)],
    "linkat": [("creates", 2, 3)],
    "unlink": [("removes", None, 0)],
    "rmdir": [("removes", None, 0)],
    "unlinkat": [("removes", 0, 1)],
    "rename": [("removes", None, 0), ("replaces", None, 1)],
    **{name: [("removes", 0, 1), ("replaces", 2, 3)] for name in ("renameat", "renameat2")},
    **{name: [("changes", None, 0)] for name in ("truncate", "chmod", "chown", "utime", "utimes")},
    **{name: [("changes", None, 0)] for name in ("setxattr", "removexattr")},
    **{name: [("changes link", None, 0)] for name in ("lchown", "lsetxattr", "lremovexattr")},
    **{name: [("changes", 0, None)] for name in ("fchmod", "fchown", "fsetxattr", "fremovexattr")},
    **{name: [("changes", 0, 1)] for name in ("fchmodat", "fchmodat2", "fchownat", "futimesat")},
    "utimensat": [("changes", 0, 1)],
}
_LINK_FLAGS_AT = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3}
_NO_FOLLOW = 0x100
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
# Python and Java try to write these by themselves, and do without them.
_OPTIONAL = ("/__pycache__", "/hsperfdata_")


class WriteCalls:
    """Lets a trial write in its own folders, and reports any other write.

    `outside` is a descriptor of the root folder as it is outside the sandbox.
    """

    NAMES = tuple(_TARGETS)

    def __init__(self, view: FileView, events: Events, outside: int) -> None:
        self._view, self._events, self._outside = view, events, outside
        self._shared_memory: set[str] = set()

    def answer(self, call: SystemCall) -> None:
        paths = []
        for effect, path in self._targets(call):
            self._view.copy_up(path)
            if effect in ("opens", "changes"):
                self._view.copy_up(path := os.path.realpath(path))
            else:
                path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            if not self._is_own(path):
                self._refuse(call, effect, path)
            paths.append(path)
        is_plain = call.name != "renameat2" or not call.integer(4)
        if call.name.startswith("rename") and is_plain and self._view.layers is not None:
            _move(*paths)
            return call.succeed()
        return call.let_run()

    def remove_shared_memory(self) -> None:
        """Remove what the trial left in the machine's own /dev/shm."""
        for path in self._shared_memory:
            with suppress(OSError):
                os.unlink(path)

    def _targets(self, call: SystemCall) -> Iterator[tuple[_Effect, str]]:
        for effect, folder_at, path_at in _TARGETS[call.name]:
            path = "" if path_at is None else call.text(path_at)
            if not path.startswith("/"):
                folder = call.target_of(AT_CWD if folder_at is None else call.integer(folder_at))
                if not folder.startswith("/"):  # It is a pipe or a socket.
                    continue
                path = os.path.join(folder, path)
            for alias in ("/proc/self/fd/", "/dev/fd/"):
                if path.startswith(alias):
                    path = f"/proc/{call.thread}/fd/{path.removeprefix(alias)}"
            at = _LINK_FLAGS_AT.get(call.name)
            is_of_link = at is not None and call.integer(at) & _NO_FOLLOW
            yield "changes link" if is_of_link else effect, os.path.normpath(path)

    def _is_own(self, path: str) -> bool:
        if any(is_within(path, folder) for folder in self._view.writable):
            return not self._view.is_hidden(path)
        if path.startswith(("/memfd:", *(f"{one} (deleted)" for one in self._shared_memory))):
            return True
        # Locks between processes live here, so a trial may add entries and change those.
        if is_within(path, SHARED_MEMORY) and not os.path.lexists(path):
            self._shared_memory.add(path)
        return path in self._shared_memory

    def _refuse(self, call: SystemCall, effect: _Effect, path: str) -> None:
        """Refuse a write outside the trial's folders, or return to leave that to the kernel."""
        flags = call.integer(OPEN_FLAGS_AT[call.name]) if call.name in OPEN_FLAGS_AT else None
        is_there = os.path.lexists(path)
        is_in_kernel = any(is_within(path, folder) for folder in _KERNEL_FOLDERS)
        if is_in_kernel and not is_within(path, SHARED_MEMORY):
            if effect == "opens":
                return
            raise OSError(errno.EEXIST if effect == "creates" and is_there else errno.EPERM, "")
        may_create = effect in ("creates", "replaces") or (
            effect == "opens" and (flags is None or flags & os.O_CREAT)
        )
        if effect == "creates" and is_there:
            raise OSError(errno.EEXIST, "it is there already")
        if not is_there and not (may_create and os.path.isdir(os.path.dirname(path))):
            raise OSError(errno.ENOENT, "it is not there")
        if any(mark in path for mark in _OPTIONAL) or not self._is_possible_outside(effect, path):
            raise OSError(errno.EACCES, "refused")
        # SQLite opens a file like this first, even if it only reads, and then tries again. So does
        # `tempfile` with a folder.
        is_tentative = (
            is_there and flags is not None and flags & (os.O_RDWR | os.O_TRUNC) == os.O_RDWR
        )
        folder = os.path.dirname(path)
        is_enough = (is_there and effect != "removes") or self._view.is_crowded(folder)
        shown = path + "/" * call.name.startswith("mkdir") if is_enough else folder
        reason = (
            f"a write to {path} was refused. If a tool made it, let the environment answer that "
            "tool, with @afterrun.tool or by interception. If trials may really change it, add "
            f'`sandbox: {{write: ["{shown}"]}}` to afterrun.yaml.'
        )
        if is_tentative:
            self._events.refuse(path, reason, is_error=False)
            raise OSError(errno.EACCES, "refused")
        self._events.end_trial(reason)
        raise TrialEnded

    def _is_possible_outside(self, effect: _Effect, path: str) -> bool:
        """Return whether the user could make this change without the sandbox."""
        is_of_file = effect.startswith(("opens", "changes")) and os.path.lexists(path)
        changed = path if is_of_file else os.path.dirname(path)
        return os.access(f".{changed}", os.W_OK, dir_fd=self._outside)


def _move(source: str, target: str) -> None:
    """Rename a path, also where only the overlays make that a move between file systems."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        os.lstat(source)
        if os.path.isdir(target) and not os.path.islink(target):
            os.rmdir(target)
        shutil.move(source, target)
