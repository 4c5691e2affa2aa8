"""Keep the C library from handing a step's activations back to the system."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory(of_all_threads: bool = False) -> None:
    """Let glibc reuse up to 1 GiB of freed memory.

    By default it returns most of it after every step, and a small network on a CPU then spends
    a large part of its time faulting the same pages in again. Other threads have their own heaps,
    which are handed back regardless, so `of_all_threads` makes them share the first.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        if of_all_threads:
            libc.mallopt(_M_ARENA_MAX, 1)
