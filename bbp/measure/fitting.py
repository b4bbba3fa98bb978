"""How much memory a checkpoint's work needs on a device, and how it is made to fit."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from bbp.core import memory
from bbp.core.errors import BbpError
from bbp.core.interventions import EXPERIMENTS, KINDS, Condition
from bbp.core.settings import Resources
from bbp.core.shapes import Shape
from bbp.core.sizes import format_size

if TYPE_CHECKING:
    from bbp.engine.profiler import Profiler

log = logging.getLogger(__name__)


def needs_on(
    device: Any, shape: Shape, dtype: str, length: int, conditions: Sequence[Condition], reserve: int = 0
) -> Callable[[int | None], memory.Needs]:
    """As a function of the size of a tile of logits. None stands for the usual size."""
    from bbp.engine.workers import worker_count

    names = {condition.intervention for condition in conditions}
    copies = 3 if names & set(EXPERIMENTS["directions"]) else 1  # those branches keep their float32 injection
    called = [len({call.block for call in KINDS[name].calls}) for name in names & KINDS.keys()]
    return partial(
        memory.estimate_needs,
        shape,
        dtype,
        length=length,
        branches=copies * len(conditions),
        on_gpu=device.type == "cuda",
        workers=worker_count(device),
        blocks_at_once=max([1, *called]),
        reserve=reserve,
    )


def fit_model(
    shape: Shape,
    dtype: str,
    length: int,
    conditions: Sequence[Condition],
    resources: Resources,
    device: Any,
    reserve: int = 0,
) -> memory.Fit:
    from bbp.engine.devices import available_memory

    on_gpu = device.type == "cuda"
    needs_of = needs_on(device, shape, dtype, length, conditions, reserve)
    least = needs_of(memory.FEWEST_TILE_ROWS).least
    if resources.max_memory is not None and resources.max_memory < least:
        raise BbpError(
            f"--max-memory {format_size(resources.max_memory)} is too little: even streamed, this model needs"
            f" {format_size(1.02 * least + 100)}. Allow more, or use a shorter --length."
        )
    budget = resources.max_memory or available_memory(device)
    fit = memory.fit_budget(needs_of, memory.tile_rows(shape.vocabulary, on_gpu=on_gpu), budget, on_gpu=on_gpu)
    if fit.stream:
        log.info("Streaming the weights, a block at a time.")
    # Whole chunks keep every window's matrix shapes the same, whatever memory is free on resuming.
    chunk = memory.chunk_windows(length, on_gpu=on_gpu)
    return replace(fit, batch_size=resources.batch_size or fit.batch_size // chunk * chunk or fit.batch_size)


@contextmanager
def profiling_within(fit: memory.Fit, module: Any) -> Iterator["Profiler"]:
    from bbp.engine.profiler import profiling

    with profiling(module, batch_size=fit.batch_size, stream=fit.stream) as profiler:
        profiler.model.most_tile_rows, profiler.model.can_stack = fit.tile_rows, fit.can_stack
        yield profiler


@contextmanager
def naming_device_failures(device: Any) -> Iterator[None]:
    from bbp.engine import devices

    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if devices.is_out_of_memory(error):
            raise BbpError(
                f"Out of memory on {device}, even for one window. Use a shorter --length or a smaller --dtype,"
                " or pass a lower --max-memory."
            ) from None
        if devices.is_device_error(error):
            raise devices.device_failure(error) from error
        raise
