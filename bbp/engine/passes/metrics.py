"""From logits to per-position metrics. The device reduces each row to a few scores.

The metrics are those of Tao, Cheng and Xie (arXiv:2610.01165). `reference.plain_metrics` has them as plain formulas.
"""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.hardware import heap
from bbp.engine.hardware.kernels import native, scores, triton_probe
from bbp.engine.hardware.kernels.buffers import reused
from bbp.engine.hardware.kernels.scores import (
    AT_BEST,
    AT_RUNNER_UP,
    AT_TARGET,
    BEST,
    JS,
    KL,
    LOG_TOTAL,
    MASS,
    RUNNER_UP,
    SECOND,
    TOP,
    Intact,
)

MASKED = 1e20  # only a masked token makes a metric this large, whether its logit is -inf or the lowest float32


def kernel_name(device: torch.device) -> str:
    """Name what reduces logits on this device: "bbp" for the C kernel, "triton" or "torch"."""
    if device.type == "cpu" and native.library():
        return "bbp"
    if device.type == "cuda" and triton_probe.working_kernel(device):
        return "triton"
    return "torch"


class Scorer:
    """Scores one tile's logits, [row, vocabulary], against its intact ones. Use it within `full_precision`.

    It may change logits for a moment, so no other thread may read them meanwhile. With `local`, it works in the
    thread's buffers there, and so lasts only until the thread's next scorer.
    """

    def __init__(self, intact: Tensor, targets: Tensor, local: threading.local | None = None) -> None:
        self._local = local
        intact = _laid_out(intact, local, "wide_intact")
        self._intact = Intact(intact, _reduce(intact, None), local)
        self._tokens = torch.cat([targets[:, None], self._intact.scores[:, BEST : RUNNER_UP + 1].long()], dim=1)
        self.intact_scores = torch.cat([self._intact.scores, intact.gather(1, self._tokens)], dim=1)

    def __call__(self, logits: Tensor) -> Tensor:
        """Score changed logits [row, vocabulary], which gives float32 [row, score]."""
        heap.shrink_if_over()
        logits = _laid_out(logits, self._local, "wide_changed")
        return torch.cat([_reduce(logits, self._intact), logits.gather(1, self._tokens)], dim=1)


def _laid_out(logits: Tensor, local: threading.local | None, buffer: str) -> Tensor:
    """Make logits contiguous, and float32 unless they are half precision on a GPU, which reads them as they are."""
    if logits.is_cpu and logits.dtype != torch.float32:
        return reused(local, buffer, len(logits), logits.shape[1], torch.float32).copy_(logits)
    return (logits.float() if logits.dtype == torch.float64 else logits).contiguous()


def _reduce(logits: Tensor, intact: Intact | None) -> Tensor:
    if logits.is_cpu and (library := native.library()):
        return scores.reduce_in_c(library, logits, intact)
    if logits.is_cuda and (kernel := triton_probe.working_kernel(logits.device)):
        return kernel(logits, intact)
    return scores.reduce_with_torch(logits, intact)


def position_metrics(
    intact_scores: NDArray[np.float32], scores: NDArray[np.float32], dtype: torch.dtype
) -> dict[str, NDArray[np.float32]]:
    """Compute each metric [...] from the scores [..., score] of the intact and the changed pass.

    Each pass's top token and its probability come with them.

    `largest_logit` is finite only where the metrics may be stored. It is NaN where the logits are broken,
    and infinite where a metric is: the target is masked, the changed pass alone masks a token, or the
    intact pass leaves only one.
    """
    p, q = (np.moveaxis(x.astype(np.float64), -1, 0) for x in (intact_scores, scores))
    with np.errstate(invalid="ignore", over="ignore"):
        nll_p, nll_q = (x[TOP] - x[AT_TARGET] + x[LOG_TOTAL] for x in (p, q))
        margin_p, margin_q = (x[AT_BEST] - x[AT_RUNNER_UP] for x in (p, q))
        close_p, close_q = (x[TOP] - x[SECOND] <= spacing(x[TOP], dtype) for x in (p, q))
        broken = np.isnan(p[LOG_TOTAL]) | np.isnan(q[LOG_TOTAL])
        bounded = np.all([abs(x) < MASKED for x in (q[KL], nll_p, nll_q, margin_p, margin_q)], axis=0)
        largest = np.maximum(abs(p[TOP]), abs(q[TOP]))
        below_top = scores[..., AT_BEST] - scores[..., TOP]
        values = {
            "disagreement": p[BEST] != q[BEST],
            "kl": np.where(q[KL] >= MASKED, np.inf, q[KL]),
            "js": q[JS],
            "nll_change": nll_q - nll_p,
            "margin_loss": margin_p - margin_q,
            "intact_nll": nll_p,
            "intact_margin": margin_p,
            "ambiguous": close_p | close_q,
            "largest_logit": np.select([broken, bounded], [np.nan, largest], default=np.inf),
            "mass_error": np.maximum(abs(p[MASS] - 1), abs(q[MASS] - 1)),
            "intact_token": p[BEST],
            "intact_probability": np.exp(-intact_scores[..., LOG_TOTAL]),
            "token": q[BEST],
            "probability": np.exp(-scores[..., LOG_TOTAL]),
            "probability_of_intact_token": np.exp(below_top - scores[..., LOG_TOTAL]),
        }
        return {name: value.astype(np.float32) for name, value in values.items()}


def spacing(x: NDArray[np.float64], dtype: torch.dtype) -> NDArray[np.float64]:
    """Give the gap between neighbouring numbers of `dtype` at the magnitude of x."""
    info = torch.finfo(dtype)
    exponent = np.frexp(np.maximum(abs(x), info.tiny))[1]
    return np.asarray(np.ldexp(info.eps, exponent - 1), np.float64)


def rms(x: Tensor) -> Tensor:
    """Compute the root mean square over the last dimension, in float32."""
    return x.float().square().mean(-1).sqrt()


def relative_size(changed: Tensor, intact: Tensor) -> Tensor:
    """Compute RMS(changed - intact) / (RMS(intact) + 1e-8), over the last dimension."""
    return rms(changed.float() - intact.float()) / (rms(intact) + 1e-8)


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """Compute the cosine over the last dimension. It is 0 where either vector is zero."""
    return (_unit(a) * _unit(b)).sum(-1)


def angle_proxies(changed: Tensor, intact: Tensor) -> dict[str, Tensor]:
    """Compute 1 - cos and arccos / pi from the chord, because the cosine itself rounds to 1 for small updates."""
    chord = torch.linalg.vector_norm(_unit(changed) - _unit(intact), dim=-1)
    return {
        "block_influence": chord.square() / 2,
        "angular_distance": (chord / 2).clamp(max=1).asin() * (2 / torch.pi),
    }


def _unit(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x.float(), dim=-1, eps=1e-30)
