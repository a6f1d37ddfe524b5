"""Makes Linux hand some of a trial's system calls to its supervisor, and answers them.

Landlock and mounts cannot filter by address, and do not say what they refused. So a seccomp filter
pauses each call that connects or writes until the supervisor has answered it. This needs no
privileges and no namespace, so it works in a default Docker container too.
"""

import ctypes
import errno
import os
import platform
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from afterrun.replay.sandbox.linux import AT_CWD, call

# The number of each call on x86-64 and on 64-bit Arm, which lacks the oldest ones.
_NUMBERS = {
    "socket": (41, 198),
    "connect": (42, 203),
    "bind": (49, 200),
    "listen": (50, 201),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "recvfrom": (45, 207),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "rmdir": (84, None),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "link": (86, None),
    "linkat": (265, 37),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425),
    "seccomp": (317, 277),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
# These calls would get past the supervisor, or reach the user's keys. Programs cope without them,
# since older kernels and Docker lack them too.
_ABSENT = [
    *("io_uring_setup", "openat2", "setxattrat", "removexattrat", "file_setattr"),
    *("add_key", "request_key", "keyctl"),
]
OPEN_FLAGS_AT = {"open": 1, "openat": 2}
_ADDRESS_AT = {"sendto": 4, "recvfrom": 4}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ASK, _NOT_IMPLEMENTED = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_KILL, _CORE_SIZE = 0x80000000, 4
_X32_CALLS = 0x40000000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE, _ADD_AND_SEND = 1, 2
_MAX_PATH = 4096

_Instruction = tuple[int, int, int, int]


def numbers() -> dict[str, int]:
    """Return this machine's number for each system call, or raise OSError if they are unknown."""
    if platform.machine() not in _ARCHITECTURES or struct.calcsize("P") != 8:
        raise OSError(errno.ENOSYS, f"only x86-64 and arm64 are known, not {platform.machine()}")
    column = _ARCHITECTURES[platform.machine()][0]
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


def install(watched: set[str]) -> int:
    """Filter this thread and its later children, and return the descriptor to listen on."""
    # Since Linux 5.19, a signal need not interrupt a call that the supervisor is answering.
    with suppress(OSError):
        return _set_filter(watched, _ASK, _NEW_LISTENER | _WAIT_KILLABLE)
    return _set_filter(watched, _ASK, _NEW_LISTENER)


def kill_on(watched: set[str]) -> None:
    """Have the kernel kill this process, with no core file, at any call that would be paused."""
    call("setrlimit", _CORE_SIZE, bytes(16))
    _set_filter(watched, _KILL, 0)


def _set_filter(watched: set[str], action: int, flags: int) -> int:
    instructions = b"".join(struct.pack("HBBI", *one) for one in _program(watched, action))
    code = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
    return call("syscall", numbers()["seccomp"], _SET_FILTER, flags, program)


def _program(watched: set[str], action: int) -> Iterator[_Instruction]:
    """Yield the filter, in classic BPF. A jump counts the instructions that it skips."""
    known = numbers()
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES[platform.machine()][1])]
    yield from [(_RETURN, 0, 0, _NOT_IMPLEMENTED), (_LOAD, 0, 0, 0)]
    yield from [(_IF_AT_LEAST, 0, 1, _X32_CALLS), (_RETURN, 0, 0, _NOT_IMPLEMENTED)]
    for name, number in known.items():
        if name in _ABSENT or name in watched:
            body = _decision(name, action)
            yield from [(_IF_EQUAL, 0, len(body), number), *body]
    yield _RETURN, 0, 0, _ALLOW


def _decision(name: str, action: int) -> list[_Instruction]:
    """Return the instructions for one call. Plain reads, sends and receives are never paused."""
    ask, allow = (_RETURN, 0, 0, action), (_RETURN, 0, 0, _ALLOW)
    if name in _ABSENT:
        return [(_RETURN, 0, 0, _NOT_IMPLEMENTED)]
    if name in OPEN_FLAGS_AT:
        flags = _LOAD, 0, 0, 16 + 8 * OPEN_FLAGS_AT[name]
        return [flags, (_IF_ANY_BIT, 0, 1, _WRITING), ask, allow]
    if name in _ADDRESS_AT:
        low, high = ((_LOAD, 0, 0, 16 + 8 * _ADDRESS_AT[name] + half) for half in (0, 4))
        return [low, (_IF_EQUAL, 0, 2, 0), high, (_IF_EQUAL, 1, 0, 0), ask, allow]
    return [ask]


class SystemCall(NamedTuple):
    """A paused call of one of the trial's threads. It goes on once it is answered."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def integer(self, index: int) -> int:
        """Return an argument that is a C int."""
        return ctypes.c_int(self.arguments[index]).value

    def read(self, address: int, size: int) -> bytes:
        """Return bytes of the caller's memory. There are fewer if that ends sooner."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def write(self, address: int, data: bytes, root: int) -> None:
        """Write to the caller's memory. `root` is a descriptor of / as it was, not read-only."""
        memory = os.open(f"proc/{self.thread}/mem", os.O_WRONLY, dir_fd=root)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def text(self, index: int) -> str:
        """Return an argument that is a path."""
        address = self.arguments[index]
        return os.fsdecode(self.read(address, _MAX_PATH).partition(b"\0")[0]) if address else ""

    def target_of(self, descriptor: int) -> str:
        """Return what one of the caller's descriptors is open on. AT_FDCWD is its folder."""
        name = "cwd" if descriptor == AT_CWD else f"fd/{descriptor}"
        try:
            return os.readlink(f"/proc/{self.thread}/{name}")
        except FileNotFoundError:
            raise OSError(errno.EBADF, "no such descriptor") from None

    def let_run(self) -> None:
        """Have the kernel carry the call out."""
        self._answer(0, 0, _CONTINUE)

    def succeed(self, value: int = 0) -> None:
        self._answer(value, 0, 0)

    def fail(self, number: int) -> None:
        self._answer(0, -number, 0)

    def give(self, descriptor: int, flags: int) -> None:
        """Answer with a copy of one of the supervisor's descriptors."""
        request = struct.pack("Q4I", self.id, _ADD_AND_SEND, descriptor, 0, flags)
        call("ioctl", self.listener, _ADD_DESCRIPTOR, request)

    def _answer(self, value: int, error: int, flags: int) -> None:
        with suppress(OSError):  # The caller may have been killed meanwhile.
            call("ioctl", self.listener, _SEND, struct.pack("QqiI", self.id, value, error, flags))


def paused_calls(listener: int) -> Iterator[SystemCall]:
    """Yield each call that the filter pauses, until no process is left under it."""
    names = {number: name for name, number in numbers().items()}
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        notice = ctypes.create_string_buffer(80)
        try:
            call("ioctl", listener, _RECEIVE, notice)
        except (FileNotFoundError, InterruptedError):  # A signal took the call back.
            continue
        key, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
        yield SystemCall(listener, key, thread, names[number], tuple(arguments))
