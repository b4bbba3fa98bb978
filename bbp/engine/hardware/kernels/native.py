"""Builds the kernels in c/ once per processor, with the system's C compiler. Without one, torch stands in."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from ctypes import c_long, c_void_p
from functools import cache
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.files import cache_folder, write_atomically
from bbp.engine.hardware.devices import processor_field

log = logging.getLogger(__name__)

SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=fast", "-shared", "-fPIC")


@cache
def library() -> ctypes.CDLL | None:
    """Load the kernels, after building them if need be. Give None if they are turned off or cannot be built."""
    if os.environ.get("BBP_NATIVE") == "0":
        return None
    # A cluster's nodes share the cache but not their instruction sets.
    processor = processor_field("flags") or processor_field("Features") or platform.node()
    key = hashlib.sha256(repr(([x.read_bytes() for x in SOURCES], FLAGS, platform.machine(), processor)).encode())
    built = cache_folder() / f"native-{key.hexdigest()[:16]}.so"
    try:
        if not _is_whole(built):
            _build(built)
        loaded = ctypes.CDLL(str(built))
    except (OSError, BbpError, subprocess.SubprocessError):
        log.info("Could not build bbp's CPU kernels (is there a C compiler?). Using torch's, which are slower.")
        return None
    loaded.probabilities.argtypes = [c_void_p, c_void_p, c_long, c_long, c_void_p]
    loaded.score.argtypes = [*[c_void_p] * 4, c_long, c_long, c_void_p, c_void_p]
    loaded.pack.argtypes = [c_void_p, *[c_long] * 4, c_void_p]
    loaded.linear.argtypes = [*[c_void_p] * 3, *[c_long] * 4, c_void_p]
    return loaded


def _is_whole(built: Path) -> bool:
    """Verify the checksum at the library's end, because loading a damaged library can crash the process."""
    content = built.read_bytes() if built.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _build(target: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / target.name
        command = [*compiler, *FLAGS, *(str(x) for x in SOURCES if x.suffix == ".c"), "-o", str(draft), "-lm"]
        if subprocess.run([*command, "-march=native"], capture_output=True, timeout=120).returncode:
            subprocess.run(command, capture_output=True, timeout=120, check=True)
        content = draft.read_bytes()
    write_atomically(target, content + hashlib.sha256(content).digest())
