"""Settings for a process that handles traces all day."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8


def collect_garbage_rarely() -> None:
    """Traces are many small objects with few cycles, which would be scanned again and again."""
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)


def share_one_heap() -> None:
    """Arrow, and under glibc each thread, would keep what it freed for itself."""
    import pyarrow

    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
