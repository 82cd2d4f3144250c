"""Tunes the C allocator for XLA. It affects the whole process, so only commands call it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory for this process. Call it before the first computation.

    XLA's CPU back end allocates its buffers anew on every call. By default glibc maps each large one
    afresh, and the page faults cost about a third of a large matrix product's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            libc.mallopt(option, value)
