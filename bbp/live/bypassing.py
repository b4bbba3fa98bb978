"""Skipping blocks during a user's own evaluation: the work behind `bbp.bypassed`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.errors import BbpError
from bbp.core.interventions import PARTS, Condition
from bbp.core.windows import Windows
from bbp.engine.model.blocks import blocks_of
from bbp.engine.model.borrowing import claimed
from bbp.engine.model.opened import Findings
from bbp.engine.model.residual import Residual
from bbp.engine.passes.interventions import sublayers_of, zeroed
from bbp.engine.profiler import profiling
from bbp.live.measuring import with_autocast_if_needed

_TRIAL = Windows((0,), (0,), np.arange(1, 10)[None], ())


@contextmanager
def skipping(model: Any, numbers: Sequence[int], part: str | None, blocks: Any, forward: Any) -> Iterator[None]:
    """Discard the updates of the blocks with these numbers, or of one part of them.

    The blocks still run, so that a cache gets the entries that the model expects of them.
    """
    if not isinstance(model, nn.Module) or part not in (None, *PARTS):
        raise BbpError('bypassed takes a torch module, and part is "attention", "mlp" or None.')
    every = blocks_of(model, blocks)
    if wrong := [x for x in numbers if not 0 <= x < len(every)]:
        raise BbpError(f"There is no block {wrong[0]}. The model has blocks 0 to {len(every) - 1}.")

    def trial(findings: Findings) -> Residual:
        """Measure a few tokens, which refuses any model whose blocks cannot be skipped in this way."""
        with profiling(model, blocks=every, forward=forward, findings=findings) as profiler:
            profiler.measure(_TRIAL.batch(), [Condition(part, number) for number in numbers] if part else [])
            return profiler.model.residual

    inputs: dict[tuple[int, nn.Module], Tensor] = {}  # by thread, since several may be inside a block at once

    def before(block: nn.Module, *arguments: Any) -> None:
        inputs[get_ident(), block] = residual.read(arguments).clone()  # the block may add to it in place

    def after(block: nn.Module, _args: Any, output: Any) -> Any:
        return residual.replace(output, inputs.pop((get_ident(), block)).to(residual.of(output)))

    with ExitStack() as stack:
        stack.enter_context(claimed(model))
        residual = with_autocast_if_needed(model, Findings(), trial)
        stack.enter_context(
            torch.compiler.set_stance("force_eager")
        )  # compiled code would miss the hooks, or keep them
        for block in {every[number] for number in numbers}:
            if part:
                stack.enter_context(sublayers_of(block)[part].register_forward_hook(lambda _, __, x: zeroed(x)))
            else:
                stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(block.register_forward_hook(after, prepend=True))  # so that others see the bypass
        yield
