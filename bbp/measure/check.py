"""Testing an installation: the work behind `bbp check`."""

import copy
import platform
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bbp import __version__
from bbp.core.errors import BbpError, first_line
from bbp.core.interventions import BYPASS, Condition
from bbp.core.windows import Batch, Windows
from bbp.engine.hardware import devices
from bbp.engine.model.opened import Findings, opened
from bbp.engine.passes.reference import hooked_forward, plain_metrics
from bbp.engine.profiler import profiling
from bbp.store.database import open_database

LIBRARIES = ("torch", "transformers", "triton", "numpy")

# The tiny model and its text.
WINDOWS = 3
LENGTH = 48
SIZES: dict[str, Any] = {
    "vocab_size": 4112,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.08,
}
COMPARED = ("kl", "js", "nll_change", "intact_nll")  # the others jump where rounding decides a near tie
# Float32's is tight enough to notice TF32.
TOLERANCES = {"float32": 2e-4, "float16": 0.02, "bfloat16": 0.15}


@dataclass(frozen=True)
class Trial:
    """How far the tiny model's profile in one precision was from the plain passes' profile."""

    dtype: str
    difference: float | None  # None if it did not run to the end
    tolerance: float


@dataclass
class Diagnosis:
    """All that `bbp check` prints."""

    versions: dict[str, str | None]
    device: str
    choice: str
    memory: int | None = None  # bytes that a model may take
    kernels: dict[str, str] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def diagnose(device_choice: str) -> Diagnosis:
    """Describe and test the installation. It goes on after a failure, because the rest helps to find the cause."""
    device = devices.choose_device(device_choice)
    versions = {"bbp": __version__, "Python": platform.python_version(), **{x: _version(x) for x in LIBRARIES}}
    diagnosis = Diagnosis(
        {**versions, "SQLite": None}, devices.device_name(device), devices.explain_choice(device_choice)
    )
    try:
        with tempfile.TemporaryDirectory() as folder, open_database(Path(folder, "check.db"), create=True) as db:
            diagnosis.versions["SQLite"] = ".".join(map(str, db.sqlite_version))
    except BbpError as error:
        diagnosis.problems.append(str(error))
    for dtype, tolerance in TOLERANCES.items():
        difference = None
        try:
            diagnosis.memory = diagnosis.memory or devices.available_memory(device)
            difference, environment = run_trial(device, dtype)
        except (BbpError, RuntimeError) as error:
            cause = error.__cause__ if error.__cause__ and devices.is_device_error(error.__cause__) else error
            diagnosis.problems.append(f"In {dtype}: {first_line(cause)}.")
        else:
            diagnosis.kernels = diagnosis.kernels or {x: environment[f"{x}_kernels"] for x in ("matrix", "metric")}
            if not difference <= tolerance:
                diagnosis.problems.append(f"In {dtype}, the results differ from those of plain passes on the CPU.")
        diagnosis.trials.append(Trial(dtype, difference, tolerance))
    return diagnosis


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def run_trial(device: torch.device, dtype: str) -> tuple[float, dict[str, Any]]:
    """Profile a tiny model with random weights on the device, and compare that with plain passes on the CPU.

    Return the largest relative difference in any block's metric, and the environment that `bbp eval` would store.
    """
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        module: Any = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES)).eval()
        tokens = torch.randint(SIZES["vocab_size"], (WINDOWS, LENGTH + 1))
    for weight in module.parameters():  # not the rotary table, which stays in float32
        weight.data = weight.data.to(getattr(torch, dtype))
    conditions = BYPASS.conditions(SIZES["num_hidden_layers"])
    batch = Windows((0,), tuple(range(WINDOWS)), tokens.numpy(), ()).batch()
    expected = _plain_profile(copy.deepcopy(module).float(), batch, conditions)
    with profiling(module.to(device)) as profiler:
        measured = profiler.measure(batch, conditions)
        environment = profiler.environment()
    if failed := [check.name for check in measured.checks if not check.passed]:
        raise BbpError(f"The tiny model failed the {failed[0]} check.")
    if profiler.why_hooks:
        raise BbpError(f"The tiny model could not be measured the fast way: {profiler.why_hooks}.")
    differences = [
        abs(measured.values[condition][name].ravel() - plain[name].numpy()).mean() / float(plain[name].abs().mean())
        for condition, plain in expected.items()
        for name in COMPARED
    ]
    return float(np.max(differences)), environment


def _plain_profile(module: Any, batch: Batch, conditions: list[Condition]) -> dict[Condition, dict[str, torch.Tensor]]:
    """Compute each bypass's metrics [position] with one hooked forward pass for each window."""

    def logits(bypassed: list[int]) -> torch.Tensor:
        windows = torch.from_numpy(batch.inputs).split(1)
        return torch.cat([hooked_forward(model, ids, bypassed, torch.arange(LENGTH)).logits for ids in windows])

    with opened(module, findings=Findings()) as model:
        intact = logits([])
        targets = torch.from_numpy(batch.targets)
        return {condition: plain_metrics(intact, logits([condition.block]), targets) for condition in conditions}
