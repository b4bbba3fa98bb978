"""When glibc hands freed memory back to the kernel. With other C libraries these functions do nothing."""

import ctypes
import platform
from functools import cache

TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8  # mallopt's names


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Let the process keep 256 MB of freed memory, so that each activation is not handed back and faulted in again.

    This cannot be undone, so only the command line calls it, whose process is bbp's own.
    """
    if glibc := _glibc():
        glibc.mallopt(TRIM_THRESHOLD, 256 << 20)
        glibc.mallopt(MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Hand back the gaps that freed weights leave in the heap, which would otherwise count against the budget."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
