"""When glibc hands freed memory back to the kernel. With other C libraries these functions do nothing."""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# mallopt's names for its parameters
TRIM_THRESHOLD = -1
MMAP_THRESHOLD = -3
ARENA_MAX = -8
FILLED = 0.8  # the share of a budget from which freed memory is handed back. The rest is for growth between two looks.
LEAST_GROWTH = 16 << 20  # bytes, so that a budget that is really in use does not cost a trim at every look

_ceiling: int | None = None
_after_shrinking = 0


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


@contextmanager
def kept_within(budget: int) -> Iterator[None]:
    """While this lasts, `shrink_if_over` holds the process to its present size and `budget` more bytes."""
    global _ceiling, _after_shrinking
    return_freed_memory()
    _after_shrinking = 0
    _ceiling = _resident() + int(FILLED * budget)
    try:
        yield
    finally:
        _ceiling = None


def shrink_if_over() -> None:
    """Hand back freed memory if the process has outgrown its budget.

    glibc often cannot reuse a freed tensor's place for the next of the same size, so temporaries pile up.
    """
    global _after_shrinking
    if _ceiling is not None and _resident() > max(_ceiling, _after_shrinking + LEAST_GROWTH):
        return_freed_memory()
        _after_shrinking = _resident()


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE if _glibc() else 0
