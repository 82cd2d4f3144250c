"""Tunes the C allocator for XLA. It affects the whole process, so only commands call it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory for this process. Call it before the first computation.

    XLA's CPU back end allocates its buffers anew on every call. By default glibc maps each large one
    afresh, and the page faults cost about a third of a large matrix product's time. The largest are
    still mapped: an aligned block often fails to fit the hole that it left, and the heap would hold two.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_ARENA_MAX, 1)
        for threshold in (32 << 20, 512 << 20):  # older versions refuse the second
            libc.mallopt(_M_MMAP_THRESHOLD, threshold)
