"""When glibc hands freed memory back to the kernel. With other C libraries these do nothing."""

import ctypes
import mmap
import platform
from functools import cache
from pathlib import Path

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX, ARENA_MAX = -1, -3, -4, -8  # mallopt's names
USUAL = {TRIM_THRESHOLD: 256 << 20, MMAP_THRESHOLD: 32 << 20, MMAP_MAX: 65_536, ARENA_MAX: 1}
KEEPING_ALL = {**USUAL, TRIM_THRESHOLD: -1, MMAP_MAX: 0}

_keeps_all = False


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Else each freed activation is handed back, and faulted in again."""
    if glibc := _glibc():
        for option, value in (KEEPING_ALL if _keeps_all else USUAL).items():
            glibc.mallopt(option, value)


def return_freed_memory() -> None:
    """The gaps that streamed weights leave in the heap would otherwise count against the budget."""
    if not _keeps_all and (glibc := _glibc()):
        glibc.malloc_trim(0)


def keep_all_freed_memory(keep: bool) -> None:
    """So that a checkpoint's weights go where the last one's were. New pages take longer than reading the files."""
    global _keeps_all
    if keep != _keeps_all:
        _keeps_all = keep
        keep_freed_memory()
        return_freed_memory()


def resident_bytes() -> int:
    """Of this process. A container's limit says nothing of what is already in use."""
    sizes = Path("/proc/self/statm")
    return int(sizes.read_text().split()[1]) * mmap.PAGESIZE if sizes.exists() else 0
