"""Choosing the device, and what is known about it."""

import ctypes
import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from bbp.core.errors import BbpError, first_line, log_once

_DRIVER_CURE = "Update the GPU's driver, install a build of torch that suits it, or pass --device cpu."
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN|NCCL|cusolver|cuFFT) (driver |unknown )?error|CU(BLAS|DNN|SOLVER)_STATUS_|NVIDIA driver"
    r"|Triton Error|No CUDA GPUs|cuDNN (Frontend|version)"
    r"|Failed to find C compiler",  # torch runs some of its own operators through Triton
    re.IGNORECASE,
)
_HALF_PRECISION_SHORTCUTS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def choose_device(name: str) -> torch.device:
    """Turn a name into a device. `auto` takes the first GPU if torch can use it, and warns if it cannot."""
    if name == "auto":
        reason = _why_no_gpu()
        if reason and torch.cuda.device_count():
            log_once(logging.WARNING, f"{reason}. {_DRIVER_CURE}")
        name = "cpu" if reason else "cuda"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise BbpError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    gpus = torch.cuda.device_count()
    if reason := _why_no_gpu():
        raise BbpError(f"No device {name}: {reason}. {_DRIVER_CURE if gpus else 'Use --device auto.'}")
    if int(index or 0) >= gpus:
        raise BbpError(f"No device {name}: the last GPU that torch sees is cuda:{gpus - 1}. Use --device auto.")
    return torch.device("cuda", int(index or 0))


def explain_choice(name: str) -> str:
    """Say in a sentence which device `name` stands for, and why."""
    device = choose_device(name)
    if device.type == "cuda":
        return f"Running on {device} ({torch.cuda.get_device_name(device)})."
    if name == "cpu":
        return "Running on the CPU, as asked."
    # Where there is a GPU, choose_device has just warned with the details.
    reason = "torch sees a GPU but cannot use it" if torch.cuda.device_count() else _why_no_gpu()
    return f"Running on the CPU, because {reason}."


def _why_no_gpu() -> str | None:
    if torch.cuda.device_count() == 0:
        if not torch.backends.cuda.is_built():
            return "this build of torch has no GPU support"
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return "torch sees no GPU" + ("" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})")
    # GPUs are counted without starting CUDA, so those with too old a driver are counted too.
    cause = "its driver may be too old"
    try:
        torch.cuda.init()
        if torch.cuda.is_available():
            return None
    except (RuntimeError, AssertionError) as error:  # the second is how torch says that it lacks CUDA's libraries
        cause = first_line(error).split(". ")[0]
    return f"torch {torch.__version__} sees a GPU but cannot use it ({cause})"


def device_for_rank(name: str, local_rank: int) -> str:
    """Name the GPU of one of a node's processes. Where there are more processes than GPUs, they share them."""
    return name if _why_no_gpu() else f"cuda:{local_rank % torch.cuda.device_count()}"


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
    """Say how many bytes a model and its work may take, leaving the rest of the system some room."""
    if device.type == "cuda":
        try:  # this is usually the first use of the GPU
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info(device)[0]
            # A GPU that shares main memory counts the page cache as used, although the system would give that up.
            if getattr(torch.cuda.get_device_properties(device), "is_integrated", False):
                return available_memory(torch.device("cpu"))
            return int(0.9 * free)
        except RuntimeError as error:
            raise BbpError(
                f"bbp cannot use {device} ({first_line(error)}). If another program holds it, wait for that"
                " or choose another --device."
            ) from error
    if platform.system() == "Windows":
        return int(0.8 * _available_on_windows())
    if kilobytes := _system_field("/proc/meminfo", "MemAvailable"):
        return int(0.8 * min([int(kilobytes.split()[0]) * 1024, *_cgroup_limits()]))
    return int(0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total", ctypes.c_uint64),
        ("available", ctypes.c_uint64),
        ("page_file_and_virtual", ctypes.c_uint64 * 5),
    )


def _available_on_windows() -> int:
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.pointer(status)):  # type: ignore[attr-defined]
        raise BbpError("Windows did not say how much memory is free. Give --max-memory.")
    return int(status.available)


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of a container or a Slurm job, which may be less than the machine has."""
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


def is_device_error(error: BaseException) -> bool:
    """Say whether the GPU, its driver or its libraries failed, other than by lack of memory."""
    if not isinstance(error, RuntimeError) or is_out_of_memory(error):
        return False
    return type(error).__name__ == "AcceleratorError" or _DEVICE_ERROR.search(str(error)) is not None


def device_failure(error: BaseException) -> BbpError:
    """Make the error to raise in place of one that `is_device_error`."""
    return BbpError(
        f"The GPU failed ({first_line(error)}). Run bbp check to test the GPU and its driver, or pass --device cpu."
    )


@contextmanager
def full_precision() -> Iterator[None]:
    """Make matrix products add up in float32, whatever the caller or the environment chose (TF32, say).

    This runs inside users' training loops, so every switch is put back exactly as it was.
    """
    backends: Any = torch.backends
    with ExitStack() as undo:
        if hasattr(backends, "fp32_precision"):  # from torch 2.9
            _switch_to_ieee(undo)
        else:
            _switch_to_highest(undo)
            _switch(undo, backends.cudnn, "allow_tf32", False)
        for name in _HALF_PRECISION_SHORTCUTS:
            if hasattr(backends.cuda.matmul, name):
                _switch(undo, backends.cuda.matmul, name, False)
        attention = backends.cuda
        undo.callback(attention.allow_fp16_bf16_reduction_math_sdp, attention.fp16_bf16_reduction_math_sdp_allowed())
        attention.allow_fp16_bf16_reduction_math_sdp(False)
        yield


def precision_settings(device: torch.device) -> dict[str, bool]:
    """Say which shortcuts matrix products on this device may take at this moment."""
    matmul: Any = torch.backends.cuda.matmul
    on_gpu = device.type == "cuda"
    tf32 = matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32
    reduced = any(getattr(matmul, name, False) for name in _HALF_PRECISION_SHORTCUTS)
    return {"tf32": on_gpu and tf32, "reduced_precision_reductions": on_gpu and reduced}


def _switch_to_ieee(undo: ExitStack) -> None:
    """Turn TF32 off from torch 2.9 on.

    A switch that is not set reads as the more general one above it, and must stay unset afterwards.
    """
    backends: Any = torch.backends
    for general in (backends, backends.cudnn):
        _switch(undo, general, "fp32_precision", "none")
    for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "ieee"
    _switch_to_highest(undo)  # torch raises where its older switch contradicts these
    for switch in (backends, backends.cudnn.conv, backends.mkldnn.conv):
        _switch(undo, switch, "fp32_precision", "ieee")


def _switch_to_highest(undo: ExitStack) -> None:
    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _switch(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    before = getattr(owner, name)
    if before != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)
