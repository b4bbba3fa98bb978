"""Measuring one saved checkpoint, once its files are fetched: load it, verify it, sweep it, and save the results."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bbp.core.checks import Check, require_passed
from bbp.core.errors import BbpError, CheckpointError, log_once
from bbp.core.interventions import Condition
from bbp.core.windows import Batch, require_fit
from bbp.inputs.checkpoints.contents import FilesChanged
from bbp.inputs.checkpoints.fetching import Fetcher
from bbp.inputs.checkpoints.order import Source
from bbp.measure.checkpoints import CheckpointFiles, CheckpointLoader
from bbp.measure.planning import Plan
from bbp.measure.progress import ProgressBar
from bbp.store import measurements
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import Database
from bbp.store.measurements import Task

if TYPE_CHECKING:
    from bbp.engine.profiler import CheckedValues, Profiler

log = logging.getLogger(__name__)


class Measurer:
    """A loaded and verified checkpoint, whose measurements go into the database a batch at a time.

    Get one from `measuring`. `job` is the name that its checks are stored under, such as "eval" or "prune".
    """

    def __init__(
        self, db: Database, job: str, checkpoint: Checkpoint, dtype: str, files: CheckpointFiles, profiler: "Profiler"
    ) -> None:
        self.files = files
        self.profiler = profiler
        self._db = db
        self._job = job
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._execution: tuple[dict[str, Any], int] | None = None  # the last environment, and its id

    def fill(self, task: Task, bar: ProgressBar, measure: Callable[..., "CheckedValues"] | None = None) -> None:
        """Measure whatever the task still lacks, and save each batch as soon as it is done.

        `measure` takes the place of the profiler's `measure_batch`.
        """
        for conditions, windows in measurements.missing(self._db, task).items():
            self.profiler.prepare(task.context.windows.batch(), conditions)
            on_progress = partial(bar.advance, times=len(conditions))
            work = partial(measure or self.profiler.measure_batch, conditions=conditions, on_progress=on_progress)
            for batch, measured in self.profiler.in_batches(task.context.windows.batch(windows), work):
                self.save(task, batch, measured)

    def check_method(self, context: Context) -> None:
        """Settle the profiler's method and run its self-check, for work that does not begin with a measurement."""
        if not self.profiler.checked_length:
            self.save_checks(self.profiler.measure(context.windows.batch([0]), []).checks)

    def save(self, task: Task, batch: Batch, measured: "CheckedValues") -> None:
        """Store a batch's checks and, if they have passed, its values."""
        from bbp.engine.hardware.devices import device_name

        self.save_checks(measured.checks)
        profiler = self.profiler
        environment = self.profiler.environment()
        if self.files.reading:
            environment["weights"] = self.files.reading.removeprefix(", ")
        if self._execution is None or self._execution[0] != environment:
            device = device_name(profiler.model.device)
            self._execution = environment, measurements.save_execution(self._db, device, environment)
            if profiler.why_hooks:
                log.info(f"Using one forward pass for each block, which is slower, because {profiler.why_hooks}.")
        measurements.save_batch(self._db, task, batch.windows, measured.values, self._execution[1])

    def save_checks(self, checks: Sequence[Check]) -> None:
        """Store the checks, and raise if one has failed. Every result comes through here before it is stored."""
        self.require_same_files()
        measurements.save_checks(self._db, self._checkpoint, self._job, checks)
        for check in checks:
            if check.name == "repeated_pass" and check.passed and check.value:
                log.info(f"Repeated passes differ a little: {check.value:.1%} of what could affect the results.")
        require_passed(checks, self._dtype)

    def require_same_files(self) -> None:
        """Raise if a streamed model's files have changed. Weights in memory no longer depend on their files."""
        if self.profiler.model.is_streamed:
            self.files.contents.require_unchanged()


@contextmanager
def measuring(
    loader: CheckpointLoader,
    job: str,
    checkpoint: Checkpoint,
    files: CheckpointFiles,
    contexts: Sequence[Context],
    conditions: Sequence[Condition],
    *,
    reserve: int = 0,
) -> Iterator[Measurer]:
    """Load and verify a checkpoint, in a way that leaves room to measure these conditions on any of these contexts.

    `reserve` is the further bytes that the job needs on the device. The model is freed at the end.
    """
    from bbp.engine.hardware import devices, memory
    from bbp.engine.profiler import profiling_saved

    trajectory = loader.trajectory
    resources = loader.resources
    shape = files.shape
    if shape.blocks != trajectory.blocks:
        raise CheckpointError(
            f"{checkpoint.name} has {shape.blocks} blocks and {trajectory.name} has {trajectory.blocks}."
            " Give it its own --trajectory."
        )
    if shape.image_blocks != trajectory.image_blocks:
        raise CheckpointError(
            f"{checkpoint.name} differs from what is stored of {trajectory.name} in which blocks run only on images."
            " Releases up to 0.2 ranked those too. Remove the trajectory with bbp forget, and measure it again."
        )
    for context in contexts:
        require_fit(context.windows.batch(), shape.vocabulary, shape.context, checkpoint.name)
    way = (trajectory.name, Path(files.snapshot.weight_names()[0]).suffix, files.reading)
    if way not in loader.announced:
        loader.announced.add(way)
        log.info(files.snapshot.announcement(files.reading))
    if shape.image_blocks:
        numbers = ", ".join(map(str, shape.image_blocks))
        log_once(logging.INFO, f"Leaving out blocks {numbers}, which attend to images and never run on text.")
    device = devices.choose_device(resources.device)
    dtype = trajectory.dtype or ""
    if resources.device == "auto":
        log_once(logging.INFO, devices.explain_choice("auto"))
    length = max(context.windows.room for context in contexts)
    fit = memory.fit_model(shape, dtype, length, conditions, resources, reserve)
    with ExitStack() as stack:
        with loader.verifying(checkpoint, files):
            profiler = stack.enter_context(profiling_saved(files.outline, files.weights, dtype, device, fit))
        yield Measurer(loader.db, job, checkpoint, dtype, files, profiler)


@contextmanager
def loaded_alone(plan: Plan, source: Source, length: int, conditions: Sequence[Condition]) -> Iterator["Profiler"]:
    """Load a checkpoint for work that is not stored under it, with room for these conditions at this length."""
    from bbp.engine.hardware import devices, memory
    from bbp.engine.profiler import profiling_saved

    resources = plan.resources
    dtype = plan.evaluation.dtype
    device = devices.choose_device(resources.device)
    fetcher = Fetcher(delete=resources.delete_downloads)
    try:
        files = CheckpointFiles(fetcher.fetch(lambda: plan.describe(source)), resources)
        files.require_key_applies()
        fit = memory.fit_model(files.shape, dtype, length, conditions, resources)
        with files.blaming_changes(), profiling_saved(files.outline, files.weights, dtype, device, fit) as profiler:
            yield profiler
        files.contents.require_unchanged()
    finally:
        fetcher.release(source.address)


@contextmanager
def recording_failure(db: Database, job: str, checkpoint: Checkpoint) -> Iterator[None]:
    """Store the message of a failure in the body, for `bbp status` to show, in place of the job's earlier one."""
    measurements.clear_failure(db, checkpoint, job)  # not afterwards: a kill after the last batch would leave it
    try:
        yield
    except BbpError as error:
        with suppress(Exception):  # the first error is the one to report
            if isinstance(error, FilesChanged) and not error.are_gone and not checkpoint.is_measured:
                measurements.discard(db, checkpoint)  # a part of the old weights' profile would only block the new
            measurements.save_failure(db, checkpoint, job, str(error))
        raise
