"""Choosing a device, with torch's answers about GPUs mocked, and the switches for precision."""

import ctypes
import json
import platform
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from tiny import SMALL, query, save, tiny_model, write_text

from bbp.core.errors import log_once
from bbp.engine.hardware import devices
from bbp.errors import BbpError

CPU = torch.device("cpu")


def with_gpus(monkeypatch, count, error=None):
    def init():
        if error:
            raise RuntimeError(error)

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0 and not error)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")


def test_old_driver_is_named_and_auto_goes_on_with_the_cpu(bbp, monkeypatch):
    command = ["eval", save(tiny_model(blocks=3), "model"), "--text", write_text(), *SMALL]
    with_gpus(monkeypatch, 1, "The NVIDIA driver on your system is too old (found version 11040). Please update it.")
    log_once.cache_clear()
    assert "too old (found version 11040)). Update" in bbp(*command, "--device", "cuda", fails=True).stderr
    assert bbp(*command).stderr.count("too old") == 1
    assert query("SELECT substr(device, 1, 3) FROM executions") == [("cpu",)]
    assert devices.device_for_rank("auto", 1) == "auto"


def test_choice_is_explained(monkeypatch):
    with_gpus(monkeypatch, 2)
    assert devices.explain_choice("auto") == "Running on cuda:0 (A100)."
    assert devices.explain_choice("cuda:1") == "Running on cuda:1 (A100)."
    assert devices.explain_choice("cpu") == "Running on the CPU, as asked."
    assert [devices.device_for_rank("auto", rank) for rank in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    with pytest.raises(BbpError, match="last GPU that torch sees is cuda:1"):
        devices.choose_device("cuda:2")
    with_gpus(monkeypatch, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "sees no GPU (CUDA_VISIBLE_DEVICES is '')" in devices.explain_choice("auto")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert devices.explain_choice("auto") == "Running on the CPU, because this build of torch has no GPU support."
    with pytest.raises(BbpError, match="No device cuda: this build"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: no kernel image is available for execution on the device", True),
        ("CUDA driver error: invalid argument", True),
        ("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED", True),
        ("cuDNN Frontend error: [cudnn_frontend] Error: No valid execution plans built.", True),
        ("cuDNN version incompatibility: PyTorch was compiled against (9, 10, 2)", True),
        ("Failed to find C compiler. Please specify via CC environment variable.", True),
        ("Triton Error [CUDA]: device kernel image is invalid", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", False),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", False),
        ("Expected all tensors to be on the same device, but found cuda:0 and cpu", False),
        ("The size of tensor a (3) must match the size of tensor b (4)", False),
    ],
)
def test_faults_of_the_device_are_told_from_the_models(message, expected):
    assert devices.is_device_error(RuntimeError(message)) == expected


def test_windows_is_asked_for_its_free_memory(monkeypatch):
    def fill(pointer):
        address = ctypes.addressof(pointer.contents)
        assert struct.unpack("I", ctypes.string_at(address, 4)) == (64,)
        ctypes.memmove(address, struct.pack("II7Q", 64, 50, 16 * 10**9, 10**10, 1, 2, 3, 4, 0), 64)
        return 1

    monkeypatch.setattr(platform, "system", lambda: "Windows")
    windll = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    assert devices.available_memory(CPU) == 8 * 10**9


# torch's switches cannot all be reset, so each case runs in a forked copy of a fresh process.
SWITCHES = """
import json, os, sys, torch
from bbp.engine.hardware.devices import full_precision, precision_settings

b = torch.backends
OWNERS = ["b", "b.cudnn", "b.cuda.matmul", "b.cudnn.conv", "b.mkldnn.matmul", "b.mkldnn.conv"]
READINGS = [f"{owner}.fp32_precision" for owner in OWNERS]
READINGS += ["b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"]
for half in ("fp16", "bf16"):
    READINGS += [f"b.cuda.matmul.allow_{half}_reduced_precision_reduction{x}" for x in ("", "_split_k")]
READINGS += ["b.cuda.matmul.allow_fp16_accumulation", "b.cuda.fp16_bf16_reduction_math_sdp_allowed()"]

def read():
    for reading in READINGS:
        try:
            yield eval(reading)
        except (RuntimeError, AttributeError):
            yield "raises"

for measures in (False, True):
    for setting in sys.argv[1:]:
        if os.fork() == 0:
            exec(setting)
            inside = None
            if measures:
                with full_precision():
                    inside = [*precision_settings(torch.device("cuda")).values(), b.cuda.matmul.allow_tf32]
            after = list(read())
            for later in ("tf32", "ieee") if hasattr(b, "fp32_precision") else ():
                b.fp32_precision = later  # reaches only the switches that are still unset
                after += read()
            print(json.dumps([inside, after]), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_full_precision_leaves_no_trace_whichever_switches_the_user_set():
    settings = [
        "pass",
        "b.cuda.matmul.allow_tf32 = True",
        "b.cudnn.allow_tf32 = False; b.cuda.allow_fp16_bf16_reduction_math_sdp(True)",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
        "b.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
    ]
    if hasattr(torch.backends, "fp32_precision"):
        settings += [
            "b.fp32_precision = 'tf32'",
            "b.cudnn.fp32_precision = 'tf32'",
            "b.cuda.matmul.fp32_precision = 'tf32'; b.cuda.matmul.allow_fp16_accumulation = True",
            "b.mkldnn.matmul.fp32_precision = 'bf16'; b.cudnn.conv.fp32_precision = 'tf32'",
            "b.cuda.matmul.allow_tf32 = True; b.cuda.matmul.fp32_precision = 'ieee'",
        ]
    result = subprocess.run([sys.executable, "-c", SWITCHES, *settings], capture_output=True, text=True)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(lines) == 2 * len(settings), result.stderr
    for setting, (_, untouched), (inside, after) in zip(settings, lines, lines[len(settings) :], strict=False):
        assert inside == [False, False, False], setting
        assert after == untouched, setting


def test_shortcuts_are_recorded_where_they_are_on():
    assert devices.precision_settings(torch.device("cuda"))["reduced_precision_reductions"]  # torch's default
    assert not any(devices.precision_settings(CPU).values())
