"""One saved checkpoint at work: loading it, handing it to the engine, and storing what comes back."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from bbp.core.checks import Check, require_passed
from bbp.core.errors import BbpError, CheckpointError
from bbp.core.interventions import Condition
from bbp.core.memory import Fit
from bbp.core.windows import Batch
from bbp.measure.checkpoints import CheckpointLoader, Files, FilesChanged
from bbp.measure.fitting import fit_model, naming_device_failures, profiling_within
from bbp.measure.texts import require_fit
from bbp.store import measurements
from bbp.store.catalog import Context
from bbp.store.measurements import Task

if TYPE_CHECKING:
    from bbp.engine.model import Model
    from bbp.engine.profiler import Profiler

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# A job's own way of measuring a batch's conditions. It calls its last argument after each block.
OwnWay = Callable[[Batch, Sequence[Condition], Callable[[], object]], Mapping[Condition, Any]]


class Measurer:
    """Made by `measuring`."""

    def __init__(
        self, loader: CheckpointLoader, job: str, files: Files, task: Task, device: Any, fit: Fit, stack: ExitStack
    ) -> None:
        self.files = files
        self._db, self._dtype, self._job, self._task = loader.db, loader.trajectory.dtype or "", job, task
        self._device, self._fit, self._stack = device, fit, stack
        self._engine: Profiler | None = None
        self._execution: tuple[dict[str, Any], int] | None = None

    @property
    def profiler(self) -> "Profiler":
        """The engine, once it has passed its self-check on this checkpoint."""
        if self._engine is None or not self._engine.checked_length:
            window = self._task.context.windows.batch([0])
            self.require(self._run(lambda engine: engine.measure(window, [])).checks)
        return self._loaded()

    @property
    def model(self) -> "Model":
        return self.profiler.model

    def fill(self, task: Task, bar: Any, measure: OwnWay | None = None) -> None:
        """Measure whatever the task still lacks, and store it a batch at a time."""
        for conditions, windows in measurements.missing(self._db, task).items():
            for batch in self._batches(task.context, windows):
                amount, start = len(conditions) * len(batch.windows), bar.n

                def on_progress(share: float, amount: int = amount, end: float = start + amount) -> None:
                    self.files.sweep_has_begun.set()
                    bar.update(min(share * amount, end - bar.n))  # a batch may have to be tried again

                if measure:
                    self._measure_own_way(task, batch, conditions, measure, on_progress)
                else:
                    self._measure(task, batch, conditions, on_progress)
                on_progress(1)

    def gather_sizes(self, context: Context) -> None:
        checkpoint = self._task.checkpoint
        for batch in self._batches(context, measurements.windows_without_sizes(self._db, checkpoint, context)):
            self.profiler  # noqa: B018 (it settles the method)
            sizes = self._run(lambda engine, batch=batch: engine.update_sizes(batch))  # type: ignore[misc]
            self.require([Check("finite_logits", float(np.count_nonzero(~np.isfinite(sizes))), 0)])
            measurements.save_update_sizes(self._db, checkpoint, context, batch.windows, sizes)

    def require(self, checks: Sequence[Check]) -> None:
        """Store the checks, and raise if one has failed. Everything that is stored comes through here first."""
        self._require_same_files()
        measurements.save_checks(self._db, self._task.checkpoint, self._job, checks)
        for check in checks:
            if check.name == "repeated_pass" and check.passed and check.value:
                log.info(f"Repeated passes differ a little: {check.value:.1%} of what could affect the results.")
        require_passed(checks, self._dtype)

    def _batches(self, context: Context, windows: Sequence[int]) -> Iterator[Batch]:
        while windows:
            size = self._engine.batch_size if self._engine else self._fit.batch_size
            yield context.windows.batch(windows[:size])
            windows = windows[size:]

    def _measure(self, task: Task, batch: Batch, conditions: Sequence[Condition], on_progress: Any) -> None:
        options = {"on_progress": on_progress}
        if task.partner:
            pair = (task.checkpoint, task.partner)
            options["pair_sizes"] = [measurements.update_sizes(self._db, x, task.context, batch.windows) for x in pair]
        measured = self._run(lambda engine: engine.measure(batch, conditions, **options))
        self.require(measured.checks)
        self._save(task, batch, measured.values)

    def _measure_own_way(
        self, task: Task, batch: Batch, conditions: Sequence[Condition], measure: OwnWay, on_progress: Any
    ) -> None:
        from bbp.engine.checks import check_batch

        engine = self.profiler
        on_block = partial(on_progress, 0.7 / len(engine.model.blocks))
        for part, values in engine.in_parts(batch, lambda _, part: (part, measure(part, conditions, on_block))):
            self.require(check_batch(part, values.values()))
            self._save(task, part, values)

    def _save(self, task: Task, batch: Batch, values: Mapping[Condition, Any]) -> None:
        from bbp.engine.devices import device_name

        engine = self._loaded()
        environment = engine.environment()
        if self._execution is None or self._execution[0] != environment:
            self._execution = environment, measurements.save_execution(self._db, device_name(self._device), environment)
            if engine.why_hooks:
                log.info(f"Using one forward pass for each block, which is slower, because {engine.why_hooks}.")
        measurements.save_batch(self._db, task, batch.windows, values, self._execution[1])

    def _loaded(self) -> "Profiler":
        if self._engine is None:
            module = self._stack.enter_context(self.files.loaded(self._dtype, self._device, stream=self._fit.stream))
            self._engine = self._stack.enter_context(profiling_within(self._fit, module))
        return self._engine

    def _run(self, work: Callable[["Profiler"], Result]) -> Result:
        """The engine tries smaller batches and tiles by itself. After those, streaming is the last resort."""
        from bbp.engine.devices import is_out_of_memory

        try:
            return work(self._loaded())
        except (MemoryError, RuntimeError) as error:
            if self._fit.stream or not is_out_of_memory(error):
                raise
        except BbpError:
            self._require_same_files()  # the likelier cause
            raise
        log.info("Out of memory. Going on with the weights streamed, a block at a time.")
        self._stack.close()
        self._engine, self._fit = None, replace(self._fit, stream=True, can_stack=False)
        return self._run(work)

    def _require_same_files(self) -> None:
        if self._fit.stream:  # weights in memory no longer depend on their files
            self.files.require_unchanged()


@contextmanager
def measuring(
    loader: CheckpointLoader,
    job: str,
    tasks: Sequence[Task],
    *,
    address: str | None = None,
    then: tuple[str, str | None] | None = None,
    reserve: int = 0,
) -> Iterator[Measurer]:
    """The tasks' checkpoint, sized for them and for `reserve` more bytes. A failure is recorded under `job`."""
    from bbp.engine import devices

    db, checkpoint = loader.db, tasks[0].checkpoint
    device = devices.choose_device(loader.resources.device)
    _say_device(loader.resources.device)
    # Not afterwards: a kill after the last batch would leave it for good.
    measurements.clear_failure(db, checkpoint, job)
    try:
        with loader.opened(checkpoint, address or checkpoint.source or "", then) as files, ExitStack() as stack:
            _require_same_model(loader, files, tasks)
            longest = max(tasks, key=lambda task: task.context.windows.length)
            length, conditions = longest.context.windows.length, max((task.conditions for task in tasks), key=len)
            dtype = loader.trajectory.dtype or ""
            fit = fit_model(files.shape, dtype, length, conditions, loader.resources, device, reserve)
            with naming_device_failures(device):
                yield Measurer(loader, job, files, longest, device, fit, stack)
    except BbpError as error:
        with suppress(Exception):  # the first error is the one to report
            if isinstance(error, FilesChanged) and not error.are_gone and not checkpoint.is_measured:
                measurements.discard(db, checkpoint)  # a part of the old weights' profile would only block the new
            measurements.save_failure(db, checkpoint, job, str(error))
        raise


@cache
def _say_device(name: str) -> None:
    """Once in a process, and only where bbp made the choice."""
    from bbp.engine.devices import explain_choice

    if name == "auto":
        log.info(explain_choice(name))


def _require_same_model(loader: CheckpointLoader, files: Files, tasks: Sequence[Task]) -> None:
    shape, trajectory, name = files.shape, loader.trajectory, tasks[0].checkpoint.name
    if shape.blocks != trajectory.blocks:
        raise CheckpointError(
            f"{name} has {shape.blocks} blocks and {trajectory.name} has {trajectory.blocks}."
            " Give it its own --trajectory."
        )
    for task in tasks:
        require_fit(shape, task.context.windows, name)
