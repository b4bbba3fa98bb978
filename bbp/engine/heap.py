"""When glibc hands freed memory back to the kernel. With other C libraries these do nothing."""

import ctypes
import platform
from functools import cache

TRIM_THRESHOLD, MMAP_THRESHOLD, ARENA_MAX = -1, -3, -8  # mallopt's names


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Else each freed activation is handed back, and faulted in again."""
    if glibc := _glibc():
        for option, value in ((TRIM_THRESHOLD, 256 << 20), (MMAP_THRESHOLD, 32 << 20), (ARENA_MAX, 1)):
            glibc.mallopt(option, value)


def return_freed_memory() -> None:
    """The gaps that streamed weights leave in the heap would otherwise count against the budget."""
    if glibc := _glibc():
        glibc.malloc_trim(0)
