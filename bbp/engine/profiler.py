"""The engine's entry point: a model in memory and token ids go in, and checked arrays come out."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from bbp.core.checks import Check
from bbp.core.errors import BbpError, first_line
from bbp.core.interventions import Condition
from bbp.core.memory import CPU_BATCH, FEWEST_TILE_ROWS, LARGEST_BATCH
from bbp.core.windows import Batch
from bbp.engine import checks, devices, hooked, metrics, sweep
from bbp.engine.model import Forward, Model, opened
from bbp.engine.perturbations import Targets
from bbp.engine.probing import Unsuited, probe
from bbp.engine.scoring import Values, part_of
from bbp.engine.selfcheck import SelfCheck

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Sizes = NDArray[np.float32]  # [window, (r_nat, RMS(h+)), block, input position]


@dataclass(frozen=True)
class Measured:
    """The values count only if every check has passed."""

    values: dict[Condition, Values]
    checks: list[Check]


class Profiler:
    """Made by `profiling`. `method` is "sweep", or "hooks" once the model has turned out to need that."""

    def __init__(self, model: Model, batch_size: int | None) -> None:
        self.model, self.method = model, "sweep"
        self.why_hooks: str | None = None
        self.batch_size = batch_size or (CPU_BATCH if model.device.type == "cpu" else LARGEST_BATCH)
        self.checked_length = 0  # of the longest window on which the method has passed its self-check
        self._is_probed = False

    def measure(
        self,
        batch: Batch,
        conditions: Sequence[Condition],
        *,
        pair_sizes: tuple[Sizes, Sizes] | None = None,
        on_progress: Callable[[float], object] = lambda _: None,
    ) -> Measured:
        """Each condition's values, [window, position]. The first call also checks the method against plain passes.

        Perturbations need `pair_sizes`, from both checkpoints. `on_progress` is told each share that is done.
        """

        def measure_part(rows: slice, part: Batch) -> Measured:
            targets = pair_sizes and Targets(pair_sizes[0][rows], pair_sizes[1][rows], self.model.device)
            share = len(part.windows) / len(batch.windows)
            return self._measure(part, conditions, targets, lambda done: on_progress(done * share))

        parts = self.in_parts(batch, measure_part)
        values = {
            condition: {name: np.concatenate([part.values[condition][name] for part in parts]) for name in own}
            for condition, own in parts[0].values.items()
        }
        return Measured(values, [check for part in parts for check in part.checks])

    def update_sizes(self, batch: Batch) -> Sizes:
        """Of the intact pass. Call `measure` first, if need be with no conditions, to settle the method."""
        way = sweep if self.method == "sweep" else hooked
        return np.concatenate(self.in_parts(batch, lambda _, part: way.update_sizes(self.model, part)))

    def environment(self) -> dict[str, Any]:
        return {**self.model.environment(), "method": self.method, "batch_size": self.batch_size}

    def in_parts(self, batch: Batch, work: Callable[[slice, Batch], Result]) -> list[Result]:
        """`work` takes some rows of the batch. Out of memory, it gets fewer, and then smaller tiles of logits."""
        model, results, start = self.model, [], 0
        while start < len(batch.windows):
            size = min(self.batch_size, len(batch.windows) - start)
            try:
                results.append(work(rows := slice(start, start + size), part_of(batch, rows)))
                start += size
            except (BbpError, OSError):
                raise
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise self._explain(error) from error
                # Hooks take one window at a time anyway, and ranks that share weights cannot retry on their own.
                if self.method == "hooks" or not self._is_probed or (size == 1 and model.tile_rows <= FEWEST_TILE_ROWS):
                    raise
                model.can_stack = False
                if size > 1:
                    self.batch_size = size // 2
                    log.info(f"Out of memory. Going on with batches of {self.batch_size}.")
                else:
                    model.most_tile_rows = max(FEWEST_TILE_ROWS, min(model.tile_rows, batch.targets.shape[1]) // 4)
                    log.info(f"Out of memory. Going on with the logits of {model.tile_rows} positions at a time.")
        return results

    def _explain(self, error: Exception) -> BbpError:
        if devices.is_device_error(error):
            return devices.device_failure(error)
        cure = "" if self.model.has_standard_forward else ". If it needs more than token ids, pass forward="
        return self.model.unsupported(f"their forward pass fails ({type(error).__name__}: {first_line(error)}){cure}")

    def _measure(
        self, batch: Batch, conditions: Sequence[Condition], targets: Targets | None, on_progress: Callable[..., object]
    ) -> Measured:
        measure = partial(self._measure_and_check, batch, conditions, targets, on_progress)
        if self.method == "hooks" or batch.inputs.shape[1] <= self.checked_length:
            return measure()
        try:
            if not self._is_probed:
                self._require_fit(batch)
                probe(self.model, torch.from_numpy(batch.inputs[:1]).to(self.model.device))
                self._is_probed = True
            measured = measure()
            if all(check.passed or check.name in checks.FINITENESS for check in measured.checks):
                return measured
            self.why_hooks = "the sweep did not pass its checks"
        except Unsuited as reason:
            self.why_hooks = str(reason)
        except (BbpError, OSError):
            raise
        except Exception as error:
            if devices.is_out_of_memory(error) or devices.is_device_error(error) or self.model.is_sharded:
                raise
            self.why_hooks = f"running its blocks one by one fails ({first_line(error)})"
        self.method, self.checked_length = "hooks", 0
        return measure()

    def _measure_and_check(
        self, batch: Batch, conditions: Sequence[Condition], targets: Targets | None, on_progress: Callable[..., object]
    ) -> Measured:
        self._require_fit(batch)
        way, length = sweep if self.method == "sweep" else hooked, batch.inputs.shape[1]
        selfcheck = SelfCheck(self.model, is_sweep=way is sweep) if length > self.checked_length else None
        sample = selfcheck.sample if selfcheck else None
        values = way.measure(
            self.model, batch, conditions, targets=targets, trace=bool(targets), sample=sample, on_progress=on_progress
        )
        results = checks.check_batch(batch, values.values()) if values else []
        if selfcheck and sample and all(check.passed for check in results):
            results += checks.check_batch(part_of(batch, slice(sample.windows)), sample.values.values())
            if all(check.passed for check in results):
                results += selfcheck.run(batch, lambda part, again: way.measure(self.model, part, [], sample=again))
            if all(check.passed for check in results):
                self.checked_length = length
        return Measured(values, results)

    def _require_fit(self, batch: Batch) -> None:
        """Some models accept too long a window, or too large an id, and give nonsense."""
        if 0 < (context := self.model.context or 0) < batch.inputs.shape[1]:
            raise BbpError(
                f"The windows are longer than the model's context. Use a length of {context - batch.unscored} or less."
            )
        largest = max(batch.inputs.max(), batch.targets.max())
        if 0 < self.model.vocabulary <= largest:
            raise BbpError(
                f"Token id {largest:,} is outside the model's vocabulary of {self.model.vocabulary:,}."
                " Use the model's own tokenizer."
            )


@contextmanager
def profiling(
    module: Any,
    *,
    blocks: Any = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    stream: bool = False,
    is_borrowed: bool = False,
) -> Iterator[Profiler]:
    """Measure any module that turns token ids into logits through a sequence of blocks, and leave it as it was.

    `stream` is for a model whose blocks' weights are still on disk. `model.opened` explains `is_borrowed`.
    """
    with opened(module, blocks=blocks, forward=forward, stream=stream, is_borrowed=is_borrowed) as model:
        if len(model.blocks) < 3:
            raise BbpError(f"The model has {len(model.blocks)} blocks. A profile needs at least three.")
        metrics.kernel_name(model.device)  # its first call tests the kernel, which makes the host wait
        yield Profiler(model, batch_size)
