"""From logits to per-position metrics. The device reduces each row to a few scores."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.engine.kernels import native

# The columns of a row of scores. c/metrics.c fills the first eight; the rest are single logits.
TOP, SECOND, BEST, RUNNER_UP, LOG_TOTAL, KL, JS, MASS, AT_TARGET, AT_BEST, AT_RUNNER_UP = range(11)
CACHED_LOGITS = 2**18  # what torch's temporaries can cover and stay in a CPU's cache


class Scorer:
    """Scores one tile's logits, [row, vocabulary], against its intact ones."""

    def __init__(self, intact: Tensor, targets: Tensor) -> None:
        self._intact = intact.float().contiguous()
        self._known = _reduce(self._intact, None, None)
        self._tokens = torch.cat([targets[:, None], self._known[:, BEST : RUNNER_UP + 1].long()], dim=1)
        self.intact_scores = torch.cat([self._known, self._intact.gather(1, self._tokens)], dim=1)

    def __call__(self, logits: Tensor) -> Tensor:
        """[row, score]"""
        logits = logits.float().contiguous()
        return torch.cat([_reduce(logits, self._intact, self._known), logits.gather(1, self._tokens)], dim=1)


def _reduce(logits: Tensor, intact: Tensor | None, known: Tensor | None) -> Tensor:
    rows, vocabulary = logits.shape
    if not logits.is_cpu:
        return _reduce_with_torch(logits, intact)
    if library := native.library():
        scratch, out = logits.new_empty(vocabulary + 16), logits.new_empty(rows, MASS + 1)
        pointers = (None if x is None else x.data_ptr() for x in (logits, intact, known))
        library.score(*pointers, rows, vocabulary, scratch.data_ptr(), out.data_ptr())
        return out
    step = max(1, CACHED_LOGITS // vocabulary)
    slices = [slice(start, start + step) for start in range(0, rows, step)]
    return torch.cat([_reduce_with_torch(logits[s], None if intact is None else intact[s]) for s in slices])


def _reduce_with_torch(logits: Tensor, intact: Tensor | None) -> Tensor:
    # topk breaks ties in another order than argmax, so mask the winner to find the runner-up.
    best = logits.argmax(1, keepdim=True)
    top = logits.gather(1, best)
    others = logits.scatter(1, best, -torch.inf)
    second = others.amax(1, keepdim=True)
    runner_up = others.argmax(1, keepdim=True) if intact is None else best
    log_q = log_probabilities(logits)
    q = log_q.exp()
    mass = q.sum(1, keepdim=True)
    kl = js = torch.zeros_like(top)
    if intact is not None:
        # Summed as terms that are each at least 0: differences of entropies lose small values.
        log_p = log_probabilities(intact)
        p = log_p.exp()
        gain = q - p
        kl = gain.addcmul(p, log_p.sub_(log_q)).sum(1, keepdim=True).clamp_(min=0)
        u = gain.div_((p + q).add_(1e-30)).clamp_(-1 + 2**-24, 1 - 2**-24)
        js = u.log1p().mul_(q).addcmul_(p, u.neg_().log1p_()).sum(1, keepdim=True).clamp_(min=0) / 2
    poison = top * 0 + logits.amin(1, keepdim=True) * 0  # NaN if any logit is NaN or infinite
    log_total = -log_q.gather(1, best)
    return torch.cat([top + poison, second, best.float(), runner_up.float(), log_total, kl, js, mass], dim=1)


def log_probabilities(logits: Tensor) -> Tensor:
    """[row, vocabulary]. On a CPU, log_softmax adds in one long chain, and loses 6e-5 over 262,144 tokens."""
    if not logits.is_cpu:
        return logits.log_softmax(1)
    below_top = logits - logits.amax(1, keepdim=True)
    return below_top.sub_(below_top.exp().sum(1, keepdim=True).log_())


def position_metrics(
    intact_scores: NDArray[np.float32], scores: NDArray[np.float32], dtype: torch.dtype
) -> dict[str, NDArray[np.float32]]:
    """Named [...] arrays from the [..., score] arrays of both paths."""
    p, q = (np.moveaxis(x.astype(np.float64), -1, 0) for x in (intact_scores, scores))
    nll_p, nll_q = (x[TOP] - x[AT_TARGET] + x[LOG_TOTAL] for x in (p, q))
    margin_p, margin_q = (x[AT_BEST] - x[AT_RUNNER_UP] for x in (p, q))
    close_p, close_q = (x[TOP] - x[SECOND] <= spacing(x[TOP], dtype) for x in (p, q))
    values = {
        "disagreement": p[BEST] != q[BEST],
        "kl": q[KL],
        "js": q[JS],
        "nll_change": nll_q - nll_p,
        "margin_loss": margin_p - margin_q,
        "intact_nll": nll_p,
        "intact_margin": margin_p,
        "ambiguous": close_p | close_q,
        "largest_logit": np.maximum(abs(p[TOP]), abs(q[TOP])),  # NaN if any is not finite
        "mass_error": np.maximum(abs(p[MASS] - 1), abs(q[MASS] - 1)),
    }
    return {name: value.astype(np.float32) for name, value in values.items()}


def spacing(x: NDArray[np.float64], dtype: torch.dtype) -> NDArray[np.float64]:
    """The gap between neighbouring numbers of `dtype` at the magnitude of x."""
    info = torch.finfo(dtype)
    exponent = np.frexp(np.maximum(abs(x), info.tiny))[1]
    return np.asarray(np.ldexp(info.eps, exponent - 1), np.float64)


def rms(x: Tensor) -> Tensor:
    """Over the last dimension, in float32."""
    return x.float().square().mean(-1).sqrt()


def relative_size(changed: Tensor, intact: Tensor) -> Tensor:
    """RMS(changed - intact) / (RMS(intact) + 1e-8), over the last dimension."""
    return rms(changed.float() - intact.float()) / (rms(intact) + 1e-8)


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """Over the last dimension; 0 where either is zero."""
    return (_unit(a) * _unit(b)).sum(-1)


def angle_proxies(changed: Tensor, intact: Tensor) -> dict[str, Tensor]:
    """1 - cos and arccos / pi, from the chord: the cosine itself rounds to 1 for small updates."""
    chord = torch.linalg.vector_norm(_unit(changed) - _unit(intact), dim=-1)
    return {
        "block_influence": chord.square() / 2,
        "angular_distance": (chord / 2).clamp(max=1).asin() * (2 / torch.pi),
    }


def _unit(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x.float(), dim=-1, eps=1e-30)
