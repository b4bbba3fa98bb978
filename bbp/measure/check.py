"""Testing an installation: the work behind `bbp check`."""

import platform
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from bbp import __version__
from bbp.core.errors import BbpError, first_line
from bbp.engine import devices
from bbp.engine.trial import TOLERANCES, run_trial
from bbp.store.database import open_database

LIBRARIES = ("torch", "transformers", "triton", "numpy")


@dataclass(frozen=True)
class Trial:
    dtype: str
    difference: float | None  # None if it did not run to the end
    tolerance: float


@dataclass
class Diagnosis:
    versions: dict[str, str | None]
    device: str
    choice: str
    memory: int | None = None  # bytes that a model may take
    kernels: dict[str, str] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def diagnose(device_choice: str) -> Diagnosis:
    """Goes on after a failure, because the rest helps to find its cause."""
    device = devices.choose_device(device_choice)
    versions = {"bbp": __version__, "Python": platform.python_version(), **{x: _version(x) for x in LIBRARIES}}
    found = Diagnosis({**versions, "SQLite": None}, devices.device_name(device), devices.explain_choice(device_choice))
    try:
        with tempfile.TemporaryDirectory() as folder, open_database(Path(folder, "check.db"), create=True) as db:
            found.versions["SQLite"] = ".".join(map(str, db.sqlite_version))
    except BbpError as error:
        found.problems.append(str(error))
    for dtype, tolerance in TOLERANCES.items():
        difference = None
        try:
            found.memory = found.memory or devices.available_memory(device)
            difference, environment = run_trial(device, dtype)
        except (BbpError, RuntimeError) as error:
            cause = error.__cause__ if error.__cause__ and devices.is_device_error(error.__cause__) else error
            found.problems.append(f"In {dtype}: {first_line(cause)}.")
        else:
            found.kernels = found.kernels or {x: environment[f"{x}_kernels"] for x in ("matrix", "metric")}
            if not difference <= tolerance:
                found.problems.append(f"In {dtype}, the results differ from those of plain passes on the CPU.")
        found.trials.append(Trial(dtype, difference, tolerance))
    return found


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
