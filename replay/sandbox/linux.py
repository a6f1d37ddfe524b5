"""Calls the Linux interfaces that restrict a process: namespaces, mounts, Landlock, capabilities.

Python 3.11 has none of them, and a trial that is forked cannot go through a program such as
bubblewrap. So they are called through ctypes.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

# These calls have the same numbers on every architecture.
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446

_NEW_MOUNTS, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
AT_CWD, _AT_RECURSIVE = -100, 0x8000
_READ_ONLY_AND_NO_DEVICES = 0x1 | 0x4

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_TRUNCATE = 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_SCOPE_SIGNALS = 2
SIGNAL_SCOPE_VERSION = 6
"""The first version of Landlock that keeps signals inside the sandbox."""

_SET_PARENT_DEATH_SIGNAL, _SET_SUBREAPER, _SET_NO_NEW_PRIVILEGES = 1, 36, 38
_CAPABILITIES_VERSION, _DAC_OVERRIDE = 0x20080522, 1 << 1


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    # Variadic functions read whole registers, which a C int would leave half undefined.
    widened = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result: int = getattr(_libc(), function)(*widened)
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, so that none can slip away."""
    call("prctl", _SET_SUBREAPER, 1, 0, 0, 0)


def signal_on_parent_death(signal: int) -> None:
    call("prctl", _SET_PARENT_DEATH_SIGNAL, signal, 0, 0, 0)


def drop_privileges() -> None:
    """Give up all capabilities for good. Root only keeps its access to other users' files."""
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION, 0))
    call("capget", header, held := ctypes.create_string_buffer(24))
    kept = struct.unpack_from("I", held, 4)[0] & _DAC_OVERRIDE if os.geteuid() == 0 else 0
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def unshare_mounts() -> None:
    """Give this process its own copy of the mounts, all read-only and without devices."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS | _NEW_IPC)
    except PermissionError:
        call("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_IPC)
        settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1"}
        for name, text in (settings | {"gid_map": f"{group} {group} 1"}).items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _set_attributes("/", _AT_RECURSIVE, _READ_ONLY_AND_NO_DEVICES, 0)


def mount(kind: str, target: str, options: str) -> None:
    call("mount", kind.encode(), os.fsencode(target), kind.encode(), 0, os.fsencode(options))


def bind(source: str, target: str) -> None:
    """Show a file or a folder at `target`, and make it writable where the system has it so."""
    call("mount", os.fsencode(source), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
    with suppress(PermissionError):
        _set_attributes(target, 0, 0, _READ_ONLY_AND_NO_DEVICES)


def forbid(path: str) -> None:
    """Cover a file with one that cannot be opened."""
    call("mount", b"/dev/null", os.fsencode(path), None, _MS_BIND, None)
    _set_attributes(path, 0, _READ_ONLY_AND_NO_DEVICES, 0)


def _set_attributes(path: str, flags: int, added: int, cleared: int) -> None:
    attributes = struct.pack("4Q", added, cleared, 0, 0)
    call("syscall", _MOUNT_SETATTR, AT_CWD, os.fsencode(path), flags, attributes, len(attributes))


def landlock_version() -> int:
    """Return the version of this kernel's Landlock, or 0 if it cannot be used."""
    try:
        return call("syscall", _LANDLOCK_CREATE, None, 0, 1)
    except OSError:
        return 0


def landlock(readable: Iterable[str], writable: Iterable[str], write_only: set[str]) -> None:
    """Limit this thread and its later children to these files and folders.

    Of the writable ones, those in `write_only` do not become readable too. Any folder can still be
    listed. A path that is missing, or is a link, is skipped.
    """
    version = landlock_version()
    # Version 2 added the right to move between folders, and version 3 the right to truncate.
    rights = (1 << 12 + min(version, 3)) - 1
    scopes = _SCOPE_SIGNALS if version >= SIGNAL_SCOPE_VERSION else 0
    attributes = struct.pack("3Q", rights, 0, scopes)
    rules = call("syscall", _LANDLOCK_CREATE, attributes, len(attributes), 0)
    try:
        _allow(rules, "/", _READ_FOLDER)
        for path in readable:
            _allow(rules, path, _READ_FILE | _EXECUTE)
        for path in writable:
            _allow(rules, path, rights & ~_READ_FILE if path in write_only else rights)
        call("syscall", _LANDLOCK_RESTRICT, rules, 0)
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    try:
        opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        if not stat.S_ISLNK(mode := os.fstat(opened).st_mode):
            rule = struct.pack(
                "=Qi", rights if stat.S_ISDIR(mode) else rights & _FILE_RIGHTS, opened
            )
            call("syscall", _LANDLOCK_ADD, rules, 1, rule, 0)
    finally:
        os.close(opened)
