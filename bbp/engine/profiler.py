"""The engine's entry point: a model in memory and token ids go in, and checked arrays come out.

Everything that bbp does when memory runs out is here too.
"""

import logging
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from bbp import __version__
from bbp.core.checks import Check
from bbp.core.declaring import option
from bbp.core.errors import BbpError, ForwardError, first_line, log_once
from bbp.core.groups import grouped
from bbp.core.interventions import Condition
from bbp.core.sizes import format_size
from bbp.core.weights import Weights
from bbp.core.windows import Batch, require_fit
from bbp.engine.hardware import devices, heap
from bbp.engine.hardware.memory import CPU_BATCH, FEWEST_TILE_ROWS, LARGEST_BATCH, Fit, hooks_bytes
from bbp.engine.model.blocks import path_of_blocks
from bbp.engine.model.opened import Findings, Forward, Model, opened
from bbp.engine.model.probing import Unsuited, probe
from bbp.engine.passes import hooked, metrics, sweep
from bbp.engine.passes.checks import FINITENESS, SelfCheck, check_batch
from bbp.engine.passes.perturbations import Targets
from bbp.engine.passes.scoring import Values, by_window

log = logging.getLogger(__name__)

T = TypeVar("T")
UpdateSizes = NDArray[np.float32]  # [window, (r_nat, RMS(h+)), block, input position]
_STREAMING = "Out of memory. Going on with the weights streamed, a block at a time."


@dataclass(frozen=True)
class CheckedValues:
    """Each condition's values, [window, position], and the checks on them. They count only if every check passed."""

    values: dict[Condition, Values]
    checks: list[Check]


class Profiler:
    """Measures how a model's predictions change under interventions, and checks the results. Get one from `profiling`.

    It has two methods, which give the same numbers. The "sweep" runs the blocks one by one, and shares the work of all
    the interventions. If the model turns out not to suit that, `method` becomes "hooks", which makes a whole forward
    pass for each intervention, and `why_hooks` gives the reason.
    """

    def __init__(self, model: Model, batch_size: int | None) -> None:
        self.model = model
        self.method = "sweep"
        self.why_hooks: str | None = None
        self.batch_size = batch_size or (CPU_BATCH if model.device.type == "cpu" else LARGEST_BATCH)
        self.checked_length = 0  # of the longest window on which the method has passed its self-check
        self.spare_memory: int | None = None  # the bytes that a budget leaves for whole forward passes
        self._is_probed = False
        self._given_batch_size = batch_size

    def measure(
        self,
        windows: Batch,
        conditions: Sequence[Condition],
        *,
        on_progress: Callable[[float], object] = lambda _: None,
    ) -> CheckedValues:
        """Measure any number of windows, a batch at a time, and join the results in the order of their numbers."""
        self.prepare(windows, conditions)
        measure_batch = partial(self.measure_batch, conditions=conditions, on_progress=on_progress)
        parts = [measured for _, measured in self.in_batches(windows, measure_batch)]
        order = np.argsort(windows.windows)
        values = {
            condition: {name: np.concatenate([x.values[condition][name] for x in parts])[order] for name in arrays}
            for condition, arrays in parts[0].values.items()
        }
        return CheckedValues(values, [check for part in parts for check in part.checks])

    def prepare(self, windows: Batch, conditions: Sequence[Condition]) -> None:
        """Learn from all of a domain's windows what these conditions need, which is the mean update of each block.

        That is over every input position but the first. Call this before `measure_batch` gets a part of the windows.
        """
        if all(condition.intervention != "mean" for condition in conditions):
            return
        self.measure(windows.part(slice(1)), [])  # which settles the method
        rows = windows.one_row_each()
        sums = defaultdict[int, Any](int)

        def row_sums(batch: Batch) -> list[tuple[int, torch.Tensor]]:
            return [
                (block, (after[1 : window.longest].double() - before[1 : window.longest]).sum(0))
                for block, part, h, h_plus in self._way.intact_steps(self.model, batch)
                for window, before, after in zip(part.contents, h, h_plus, strict=True)
            ]

        for _, found in self.in_batches(rows, row_sums):
            for block, total in found:  # row by row, so that the batches do not change the rounding
                sums[block] += total
        count = max(1, sum(window.longest - 1 for window in rows.contents))
        self.model.mean_updates = {block: (total / count).float() for block, total in sums.items()}

    def measure_batch(
        self,
        batch: Batch,
        conditions: Sequence[Condition],
        *,
        pair_sizes: tuple[UpdateSizes, UpdateSizes] | None = None,
        on_progress: Callable[[float], object] = lambda _: None,
    ) -> CheckedValues:
        """Measure one batch. The first call also settles the method, and checks it against plain forward passes.

        Perturbations need `pair_sizes`, from both checkpoints. `on_progress` is told each further number of windows
        that is done, which may be a fraction.
        """
        model = self.model
        length = batch.longest
        targets = pair_sizes and Targets(*pair_sizes, model.device)
        selfcheck = SelfCheck(model) if length > self.checked_length else None
        is_on_trial = selfcheck is not None and self.method == "sweep"
        try:
            require_fit(batch, model.vocabulary, model.context, "the model", BbpError)
            if not self._is_probed:
                probe(model, torch.from_numpy(batch.inputs[:1]).to(model.device), self._given_batch_size)
                self._is_probed = True
                require_fit(batch, model.vocabulary, model.context, "the model", BbpError)  # which the probe may find
            if self.method == "hooks":
                self._require_room_for_hooks(length)
            sample = selfcheck.sample if selfcheck else None
            values = self._way.measure(
                model, batch, conditions, targets=targets, sample=sample, on_progress=on_progress
            )
            checks = check_batch(batch, values.values())
            if selfcheck and all(check.passed for check in checks):
                checks += selfcheck.run(self._way.measure)
        except Exception as error:
            if not is_on_trial or not self._is_fault_of_sweep(error):
                raise
            is_known = isinstance(error, Unsuited)
            self.why_hooks = str(error) if is_known else f"running its blocks one by one fails ({first_line(error)})"
        else:
            failed = {check.name for check in checks if not check.passed}
            if not failed:
                self.checked_length = max(self.checked_length, length)
            if not is_on_trial or failed <= set(FINITENESS):
                return CheckedValues({x: by_window(batch, flat, model.dtype) for x, flat in values.items()}, checks)
            self.why_hooks = "the sweep did not pass its checks"
        self.method = "hooks"
        self.checked_length = 0
        self._is_probed = True
        return self.measure_batch(batch, conditions, pair_sizes=pair_sizes, on_progress=on_progress)

    def _require_room_for_hooks(self, length: int) -> None:
        if self.spare_memory is None:
            return
        model = self.model
        width = model.known.config.get_text_config().hidden_size
        needed = hooks_bytes(len(model.blocks), width, model.vocabulary, length, model.dtype.itemsize)
        if needed > self.spare_memory:
            raise BbpError(
                f"This model needs a whole forward pass for each block, because {self.why_hooks}. That takes"
                f" {format_size(needed - self.spare_memory)} more than --max-memory. Allow it, or lower --length."
            )
        model.most_tile_rows = FEWEST_TILE_ROWS  # as the budget assumed

    def update_sizes(self, batch: Batch) -> UpdateSizes:
        """Measure the size of each block's update in the intact pass. The method must have been settled before."""
        if not self.model.has_plain_residual:
            raise self.model.unsupported("their residual is not one vector for each token, which perturbations need")
        per_block = grouped(
            (block, torch.stack([metrics.relative_size(h, h_plus), metrics.rms(h_plus)], dim=1))
            for block, _, h, h_plus in self._way.intact_steps(self.model, batch)
        )
        return torch.stack([torch.cat(parts) for parts in per_block.values()], dim=2).cpu().numpy()

    def environment(self) -> dict[str, Any]:
        """Describe how the numbers are being computed, to be stored with them: the libraries, kernels and precision."""
        model = self.model
        config = model.known.config.get_text_config() if model.known is not None else None
        return {
            "bbp": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": getattr(sys.modules.get("transformers"), "__version__", None),
            "attention": getattr(config, "_attn_implementation", None),
            "matrix_kernels": "bbp" if model.packer.is_used else "torch",
            "metric_kernels": metrics.kernel_name(model.device),
            **devices.precision_settings(model.device),
            **({"tf32": True} if model.device.type == "cuda" and _uses_fla(model.module) else {}),
            **({"autocast": str(model.findings.autocast).removeprefix("torch.")} if model.findings.autocast else {}),
            "streamed": model.is_streamed,
            "method": self.method,
            "batch_size": self.batch_size,
            "vocabulary": model.vocabulary,
            "blocks": path_of_blocks(model.known or model.module, model.blocks),
        }

    def in_batches(self, windows: Batch, work: Callable[[Batch], T]) -> Iterator[tuple[Batch, T]]:
        """Do the work on a batch of the windows at a time, and yield each batch with its result.

        If memory runs out, the batch is tried again in a way that needs less.
        """
        start = 0
        while start < len(windows.windows):
            batch = next(windows.part(slice(start, None)).parts(self.batch_size))
            try:
                result = work(batch)
            except (BbpError, OSError):
                raise
            except Exception as error:
                if not devices.is_out_of_memory(error):
                    raise self._explain(error) from error
                if not self._use_less_memory(batch):
                    raise
            else:
                yield batch, result
                start += len(batch.windows)

    def _use_less_memory(self, batch: Batch) -> bool:
        """Go over to smaller batches, else to smaller tiles, else to streaming. Say whether any of these was left."""
        model = self.model
        if model.pass_rows > 1:  # ranks that share weights cannot retry on their own, so this is for the next record
            model.findings.most_pass_rows = model.pass_rows // 2
        # Other models that need hooks take one window at a time anyway.
        can_shrink = self.method == "sweep" and self._is_probed
        if can_shrink and (size := min(self.batch_size, len(batch.windows))) > 1:
            self.batch_size = size // 2
            log.info(f"Out of memory. Going on with batches of {self.batch_size}.")
        elif can_shrink and model.tile_rows > FEWEST_TILE_ROWS:
            model.most_tile_rows = max(FEWEST_TILE_ROWS, min(model.tile_rows, len(batch.targets)) // 4)
            log.info(f"Out of memory. Going on with the logits of {model.tile_rows} positions at a time.")
        elif not model.is_streamed and model.start_streaming():
            log.info(_STREAMING)
        else:
            return False
        return True

    @property
    def _way(self) -> ModuleType:
        return sweep if self.method == "sweep" else hooked

    def _is_fault_of_sweep(self, error: Exception) -> bool:
        """Say whether whole forward passes might get past this error."""
        if isinstance(error, BbpError | OSError) or devices.is_out_of_memory(error) or devices.is_device_error(error):
            return False
        return isinstance(error, Unsuited) or not self.model.is_sharded

    def _explain(self, error: Exception) -> BbpError:
        if devices.is_device_error(error):
            return devices.device_failure(error)
        reason = f"their forward pass fails ({type(error).__name__}: {first_line(error)})"
        if not self.model.has_standard_forward:
            reason += ". If it needs more than token ids, pass forward=. If the windows are too long, pass length="
        return ForwardError(*self.model.unsupported(reason).args)


def _uses_fla(module: torch.nn.Module) -> bool:
    """Say whether a model calls the Triton kernels of the fla package, and warn that torch's switches miss those."""
    sources = {type(part).__module__ for part in module.modules()} & sys.modules.keys()
    # transformers' models with a delta rule take fla's kernel for it wherever that is installed.
    uses = "fla" in sys.modules and any(
        source.startswith("fla.") or any(re.search("chunk.*delta", name) for name in vars(sys.modules[source]))
        for source in sources
    )
    if uses:
        log_once(
            logging.WARNING,
            "This model runs on the kernels of the fla package, which may use TF32 whatever bbp asks of torch, so bbp"
            " stores that TF32 was on. A transformers model runs in full precision where fla is not installed.",
        )
    return uses


@contextmanager
def profiling(
    module: Any,
    *,
    blocks: Any = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    stream: bool = False,
    findings: Findings | None = None,
) -> Iterator[Profiler]:
    """Measure any module that turns token ids into logits through a sequence of blocks, and leave it as it was.

    `stream` is for a model whose blocks' weights are still on disk. `opened` explains `findings`.
    """
    with opened(module, blocks=blocks, forward=forward, stream=stream, findings=findings) as model:
        if len(model.blocks) < 3:
            raise BbpError(f"The model has {len(model.blocks)} blocks. A profile needs at least three.")
        metrics.kernel_name(model.device)  # its first call tests the kernel, which makes the host wait
        yield Profiler(model, batch_size)


@contextmanager
def profiling_saved(outline: Any, weights: Weights, dtype: str, device: torch.device, fit: Fit) -> Iterator[Profiler]:
    """Load a saved model as `fit` says, measure it, and free it. `outline` is from `pretrained.outline_model`."""
    # A model of another kind need not cost the import of transformers.
    from bbp.engine.loading.pretrained import loaded

    with (
        _naming_device_failures(device),
        heap.kept_within(fit.allowance) if device.type == "cpu" else nullcontext(),
        ExitStack() as stack,
    ):
        module = None
        stream = fit.stream
        while module is None:
            try:
                module = stack.enter_context(loaded(outline, weights, dtype, device, stream=stream))
            except (MemoryError, RuntimeError) as error:
                if stream or not devices.is_out_of_memory(error):
                    raise
                log.info(_STREAMING)
                stream = True
        with profiling(module, batch_size=fit.batch_size, stream=stream) as profiler:
            profiler.model.most_tile_rows = fit.tile_rows
            profiler.spare_memory = fit.spare
            yield profiler


@contextmanager
def _naming_device_failures(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if devices.is_out_of_memory(error):
            raise BbpError(
                f"Out of memory on {device}, even for one window. Use a shorter {option('length')} or a smaller"
                " --dtype, or pass a lower --max-memory."
            ) from None
        if devices.is_device_error(error):
            raise devices.device_failure(error) from error
        raise
