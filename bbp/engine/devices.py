"""Choosing the device, and what is known about it."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from bbp.core.errors import BbpError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise BbpError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise BbpError(f"No device {name}: torch sees {torch.cuda.device_count()} GPUs. Use --device auto.")
    return torch.device("cuda", int(index or 0))


def device_for_rank(name: str, local_rank: int) -> str:
    """More ranks than GPUs take turns on them."""
    gpus = torch.cuda.device_count()
    return f"cuda:{local_rank % gpus}" if gpus else name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"cpu ({processor_field('model name') or platform.machine()})"


def processor_field(name: str) -> str | None:
    return _system_field("/proc/cpuinfo", name)


def _system_field(path: str, name: str) -> str | None:
    with suppress(OSError), Path(path).open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None


def available_memory(device: torch.device) -> int:
    """Bytes that a model and its work may take, leaving the rest of the system some room."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.9 * torch.cuda.mem_get_info(device)[0])
    if kilobytes := _system_field("/proc/meminfo", "MemAvailable"):
        return int(0.8 * min([int(kilobytes.split()[0]) * 1024, *_cgroup_limits()]))
    if hasattr(os, "sysconf"):
        return int(0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return 2**62


def _cgroup_limits() -> Iterator[int]:
    """Containers and Slurm jobs may use less than the machine has."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            for limit in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", limit).read_text())


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(x in str(error) for x in ("allocate memory", "out of memory", "ALLOC_FAILED"))
    )


@contextmanager
def full_precision() -> Iterator[None]:
    """Float32 products in float32, whatever the caller or the environment chose (TF32, say)."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
