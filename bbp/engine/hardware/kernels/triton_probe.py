"""Deciding whether a GPU's scores can come from the Triton kernel."""

import logging
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from bbp.core.errors import first_line
from bbp.engine.hardware.devices import full_precision, is_out_of_memory
from bbp.engine.hardware.kernels.scores import KL, LOG_TOTAL, Intact, reduce_with_torch

log = logging.getLogger(__name__)

Reduce = Callable[[Tensor, Intact | None], Tensor]
VOCABULARY = 4112  # two of the kernel's blocks and a part; a multiple of 16, for which Triton compiles apart


@cache
def working_kernel(device: torch.device) -> Reduce | None:
    """Give the kernel, if it runs on this device and agrees with torch. Otherwise say once why not."""
    if os.environ.get("BBP_NATIVE") == "0":
        return None
    if find_spec("triton") is None:
        log.info("Triton is not installed, so the metrics are computed with torch's operators, which is slower.")
        return None
    try:
        from bbp.engine.hardware.kernels.triton_scores import reduce

        with full_precision():
            if all(_agrees(reduce, device, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)):
                return reduce
        problem = "disagrees with torch"
    except Exception as error:  # Triton needs a C compiler, a writable cache and a GPU that it knows
        if is_out_of_memory(error):
            raise
        problem = f"failed ({first_line(error)})"
    log.warning(f"bbp's Triton kernel {problem}. The metrics are computed with torch's operators, which is slower.")
    return None


def _agrees(reduce: Reduce, device: torch.device, dtype: torch.dtype) -> bool:
    logits, changed = (x.to(device=device, dtype=dtype) for x in _trial_logits())

    def both_passes(way: Reduce) -> Tensor:
        intact = Intact(logits, way(logits, None))
        return torch.stack([intact.scores, way(changed, intact)]).cpu()

    actual = both_passes(reduce)
    expected = both_passes(reduce_with_torch)
    notices_nan = bool(actual[1, -1, LOG_TOTAL].isnan())
    actual = actual[:, :-1]
    expected = expected[:, :-1]
    return (
        notices_nan
        and torch.equal(actual[..., :LOG_TOTAL], expected[..., :LOG_TOTAL])
        and torch.allclose(actual, expected, rtol=1e-3, atol=1e-6)
        and torch.equal(actual[1, 0], actual[0, 0])
        and bool(actual[1, 0, KL] == 0)
    )


def _trial_logits() -> tuple[Tensor, Tensor]:
    """Make rows with no change, a small one, a large one, and a NaN. Each has a tie and masked tokens."""
    generator = torch.Generator().manual_seed(0)
    logits, noise = 3 * torch.randn(2, 4, VOCABULARY, generator=generator, dtype=torch.float32, device="cpu")
    logits[:, [4100, 2053, 5]] = 12
    logits[:, 100:200] = -torch.inf
    changed = logits + noise * logits.new_tensor([[0], [0.02], [2], [1]])
    changed[-1, -1] = torch.nan
    return logits, changed
