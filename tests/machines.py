"""Runs a command as on another kind of Linux machine: python machines.py KIND PROGRAM ...

Each kind has features turned off for real, by a seccomp filter that the command cannot remove.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

ON_ARM = platform.machine() == "aarch64"
UNSHARE, MOUNT, SETNS = (97, 40, 268) if ON_ARM else (272, 165, 308)
MOUNTING = dict.fromkeys([MOUNT, 428, 429, 430, 442], errno.EPERM)
# Docker's default profile needs CAP_SYS_ADMIN for the first three, and CAP_SYS_PTRACE for 438,
# which is pidfd_getfd. It answers 435, clone3, with ENOSYS.
DOCKER = MOUNTING | dict.fromkeys([UNSHARE, SETNS, 438], errno.EPERM) | {435: errno.ENOSYS}
NO_LANDLOCK = dict.fromkeys([444, 445, 446], errno.ENOSYS)

KINDS = {
    "this": (False, {}),
    "no-root": (True, {}),
    "docker": (False, DOCKER),
    # On Ubuntu 24.04, AppArmor lets a user namespace be made, and gives it no capabilities.
    "github": (True, MOUNTING),
    "no-landlock": (True, NO_LANDLOCK),
    "nothing": (False, DOCKER | NO_LANDLOCK),
}
"""For each kind, whether its user is an ordinary one, and the errors of its forbidden calls."""


def become(kind):
    libc = ctypes.CDLL(None, use_errno=True)
    is_ordinary, forbidden = KINDS[kind]
    if is_ordinary and os.geteuid() == 0:
        assert libc.unshare(0x10000000) == 0
        for name, text in [("setgroups", "deny"), ("uid_map", "1000 0 1"), ("gid_map", "1000 0 1")]:
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    program = [(0x20, 0, 0, 0)]
    for number, error in forbidden.items():
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    assert libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.prctl(22, ctypes.c_long(2), header) == 0


if __name__ == "__main__":
    become(sys.argv[1])
    os.execvp(sys.argv[2], sys.argv[2:])
