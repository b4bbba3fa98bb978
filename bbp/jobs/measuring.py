"""A loaded checkpoint at work: batches that fit the memory, checked and then stored."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bbp.core.checks import Check
from bbp.core.errors import BbpError, CheckpointError
from bbp.core.interventions import Condition
from bbp.core.memory import estimate_needs
from bbp.core.shapes import Shape
from bbp.core.sizes import format_size
from bbp.jobs.checkpoints import CheckpointLoader, Files
from bbp.jobs.texts import require_fit
from bbp.store import measurements
from bbp.store.catalog import Checkpoint, Context
from bbp.store.measurements import Task

if TYPE_CHECKING:
    from bbp.engine.model import Model

log = logging.getLogger(__name__)

_IN_FLOAT32 = "Measure the whole trajectory again with --dtype float32, under a new --trajectory or --db."
_UNSUITED = (
    "bbp's sweep does not suit this model, so no result was stored. Families that pass state between"
    " blocks outside the residual are not supported."
)
_FAILURES = {
    "finite_logits": "its logits are not finite",
    "fast_engine": "the fast engine disagrees with a plain hooked forward",
    "repeated_pass": "a repeated pass gave other numbers",
    "identity": "the identity intervention changed the output",
}


class Measurer:
    """Made by `measuring`."""

    def __init__(
        self, loader: CheckpointLoader, job: str, checkpoint: Checkpoint, files: Files, model: "Model", batch_size: int
    ):
        self.files, self._job = files, job
        self._loader, self._db, self._checkpoint = loader, loader.db, checkpoint
        self.model, self._batch_size = model, batch_size
        self._execution_id: int | None = None

    def fill(self, task: Task, bar: Any) -> None:
        """Measure whatever the task still lacks."""
        for conditions, windows in measurements.missing(self._db, task).items():
            self._in_batches(windows, partial(self._measure, task, conditions, bar))

    def gather_sizes(self, context: Context) -> None:
        from bbp.engine import sweep

        def gather(windows: Sequence[int]) -> None:
            sizes = sweep.update_sizes(self.model, context.windows.batch(windows))
            self.require([Check("finite_logits", float(np.count_nonzero(~np.isfinite(sizes))), 0)])
            measurements.save_update_sizes(self._db, self._checkpoint, context, windows, sizes)

        self._in_batches(measurements.windows_without_sizes(self._db, self._checkpoint, context), gather)

    def _in_batches(self, windows: Sequence[int], work: Callable[[Sequence[int]], None]) -> None:
        from bbp.engine import devices

        while windows:
            batch = windows[: self._batch_size]
            try:
                work(batch)
                windows = windows[len(batch) :]
            except (MemoryError, RuntimeError) as error:
                if not devices.is_out_of_memory(error) or len(batch) == 1:
                    raise
                self._batch_size, self._execution_id = len(batch) // 2, None
                log.info(f"Out of memory. Going on with batches of {self._batch_size}.")

    def _measure(self, task: Task, conditions: Sequence[Condition], bar: Any, windows: Sequence[int]) -> None:
        from bbp.engine import checks, devices, sweep
        from bbp.engine.perturbations import Targets

        model, batch = self.model, task.context.windows.batch(windows)
        targets = None
        if task.partner:
            pair = (task.checkpoint, task.partner)
            own, partner = (measurements.update_sizes(self._db, x, task.context, windows) for x in pair)
            targets = Targets(own, partner, model.device)
        amount, start = len(conditions) * len(windows), bar.n
        on_block = partial(bar.update, 0.7 * amount / len(model.blocks))  # the rest is the readout
        try:
            measured = sweep.measure(model, batch, conditions, targets=targets, trace=bool(targets), on_block=on_block)
        finally:
            bar.n = start
        self.require(checks.check_batch(batch, measured.values()))
        if self._execution_id is None:
            environment = {**model.environment(), "batch_size": self._batch_size}
            self._execution_id = measurements.save_execution(self._db, devices.device_name(model.device), environment)
        measurements.save_batch(self._db, task, windows, measured, self._execution_id)
        bar.update(amount)

    def require(self, results: Sequence[Check]) -> None:
        """Store the checks. A failure stops the trajectory, whose other checkpoints would share its cause."""
        measurements.save_checks(self._db, self._checkpoint, self._job, results)
        for check in results:
            if check.passed:
                continue
            if check.name in _FAILURES and check.name != "finite_logits":
                cure = _UNSUITED
            elif self._loader.trajectory.dtype != "float32":
                cure = _IN_FLOAT32
            else:
                cure = "That is so even in float32: the checkpoint has diverged or is damaged. Leave it out."
            what = _FAILURES.get(check.name, "a numerical error is over its bound")
            raise BbpError(
                f"{self._checkpoint.name} failed the {check.name} check: {what}"
                f" ({check.value:.3g}; at most {check.bound:g}). {cure}"
            )


@contextmanager
def measuring(
    loader: CheckpointLoader,
    job: str,
    tasks: Sequence[Task],
    *,
    address: str | None = None,
    then: tuple[str, str | None] | None = None,
) -> Iterator[Measurer]:
    """The tasks' checkpoint, loaded, checked and sized for them. A failure is recorded under `job`."""
    checkpoint = tasks[0].checkpoint
    # Not afterwards: a kill after the last batch would leave it for good.
    measurements.clear_failure(loader.db, checkpoint, job)
    try:
        with (
            loader.opened(checkpoint, address or checkpoint.source or "", then) as files,
            _loaded(loader, job, files, tasks) as measurer,
        ):
            yield measurer
    except BbpError as error:
        with suppress(Exception):  # the first error is the one to report
            measurements.save_failure(loader.db, checkpoint, job, str(error))
        raise


@contextmanager
def _loaded(loader: CheckpointLoader, job: str, files: Files, tasks: Sequence[Task]) -> Iterator[Measurer]:
    from bbp.engine import checks, devices
    from bbp.engine.model import opened

    trajectory, checkpoint, shape = loader.trajectory, tasks[0].checkpoint, files.shape
    device = devices.choose_device(loader.resources.device)
    if shape.blocks != trajectory.blocks:
        raise CheckpointError(
            f"{checkpoint.name} has {shape.blocks} blocks and {trajectory.name} has {trajectory.blocks}."
            " Give it its own --trajectory."
        )
    for task in tasks:
        require_fit(shape, task.context.windows, checkpoint.name)
    stream, batch_size = _fit(loader, job, shape, tasks, device)
    try:
        with (
            files.loaded(trajectory.dtype or "", device, stream=stream) as module,
            opened(module, stream=stream) as model,
        ):
            measurer = Measurer(loader, job, checkpoint, files, model, batch_size)
            longest = max((task.context.windows for task in tasks), key=lambda windows: windows.length)
            with model.refusing_failures():
                results = checks.check_engine(model, longest.batch([0]))
            measurer.require(results)
            yield measurer
    except (MemoryError, RuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise BbpError(
            f"Out of memory on {device}, even for one window. Pass a lower --max-memory, which streams the"
            " weights, or a shorter --length."
        ) from None


def _fit(loader: CheckpointLoader, job: str, shape: Shape, tasks: Sequence[Task], device: Any) -> tuple[bool, int]:
    from bbp.engine import devices, sweep
    from bbp.engine.workers import worker_count

    resources, on_gpu = loader.resources, device.type == "cuda"
    copies = 3 if job == "directions" else 1  # those branches keep their float32 injection
    needs = estimate_needs(
        shape,
        loader.trajectory.dtype or "",
        length=max(task.context.windows.length for task in tasks),
        branches=copies * max(len(task.conditions) for task in tasks),
        on_gpu=on_gpu,
        workers=worker_count(device),
    )
    if resources.max_memory is not None and resources.max_memory < needs.least:
        raise BbpError(
            f"--max-memory {format_size(resources.max_memory)} is too little: even streamed, this model needs"
            f" {format_size(1.02 * needs.least + 100)}. Allow more, or use a shorter --length."
        )
    stream, batch_size = needs.fit(resources.max_memory or devices.available_memory(device), on_gpu=on_gpu)
    # Whole chunks keep every window's matrix shapes the same, whatever memory is free on resuming.
    chunk = sweep.chunk_windows(device, max(task.context.windows.length for task in tasks))
    batch_size = batch_size // chunk * chunk or batch_size
    if stream:
        log.info("Streaming the weights, a block at a time.")
    return stream, resources.batch_size or batch_size
