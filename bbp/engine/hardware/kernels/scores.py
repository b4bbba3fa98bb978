"""Reducing each row of logits to a few scores: with bbp's C kernel, or with torch's operators on any device.

Every way of doing so takes logits [row, vocabulary] and the `Intact` pass, or None if these logits are
the intact ones, and returns float32 [row, MASS + 1]. A logit of minus infinity masks its token.
"""

import threading
from ctypes import CDLL
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bbp.engine.hardware.kernels.buffers import reused

# The columns of a row of scores. The kernels fill the first eight, and the rest are single logits.
# LOG_TOTAL is NaN if a logit is NaN or plus infinity, or if every token is masked.
TOP, SECOND, BEST, RUNNER_UP, LOG_TOTAL, KL, JS, MASS, AT_TARGET, AT_BEST, AT_RUNNER_UP = range(11)

PADDING = 16  # the C kernel writes a row in whole vectors
CACHED_LOGITS = 2**17  # what torch's temporaries can cover and stay in a CPU's cache
LOWEST = torch.finfo(torch.float32).min
LARGEST_LOG_RATIO = 20.0  # beyond this, p is lost in the rounding of q


@dataclass
class Intact:
    """The intact pass on a tile, which changed logits are scored against."""

    logits: Tensor  # [row, vocabulary]
    scores: Tensor  # [row, MASS + 1]
    local: threading.local | None = None  # where the thread keeps its buffers
    padded_p: Tensor | None = None  # [row, vocabulary + PADDING], once the C kernel has needed it

    @cached_property
    def distribution(self) -> tuple[Tensor, Tensor]:
        """A finite log p, and [row, 2, vocabulary] with p and room for q. Only torch's operators need them."""
        log_p = log_probabilities(self.logits)
        rows, vocabulary = log_p.shape
        if log_p.is_cpu:
            shares = reused(self.local, "shares", rows, 2 * vocabulary, log_p.dtype).view(rows, 2, vocabulary)
        else:
            shares = log_p.new_empty(rows, 2, vocabulary)
        torch.exp(log_p, out=shares[:, 0])
        return log_p.clamp_(min=LOWEST), shares


def reduce_in_c(library: CDLL, logits: Tensor, intact: Intact | None) -> Tensor:
    """Reduce contiguous float32 logits on the CPU with the C kernel."""
    rows, vocabulary = logits.shape
    scratch = logits.new_empty(vocabulary + PADDING)
    out = logits.new_empty(rows, MASS + 1)
    known: list[int | None] = [None] * 3
    if intact is not None:
        known = [intact.logits.data_ptr(), intact.scores.data_ptr()]
        if intact.padded_p is None:
            intact.padded_p = reused(intact.local, "p", rows, vocabulary + PADDING, torch.float32)
            library.probabilities(*known, rows, vocabulary, intact.padded_p.data_ptr())
        known.append(intact.padded_p.data_ptr())
    library.score(logits.data_ptr(), *known, rows, vocabulary, scratch.data_ptr(), out.data_ptr())
    return out


def reduce_with_torch(logits: Tensor, intact: Intact | None) -> Tensor:
    rows, vocabulary = logits.shape
    step = max(1, CACHED_LOGITS // vocabulary) if logits.is_cpu else rows
    with torch.inference_mode(), torch.autocast(logits.device.type, enabled=False):
        parts = [_reduce_rows(logits, intact, slice(start, start + step)) for start in range(0, rows, step)]
    return torch.cat(parts)


def _reduce_rows(logits: Tensor, intact: Intact | None, rows: slice) -> Tensor:
    logits = logits[rows]
    # topk breaks ties in another order than max. Hiding the winner for a moment saves a copy of the logits.
    top, best = logits.max(1, keepdim=True)
    second, runner_up = logits.scatter_(1, best, -torch.inf).max(1, keepdim=True)
    logits.scatter_(1, best, top)
    runner_up = torch.where(runner_up == best, 1, runner_up)  # token 0 is the only one that is not masked
    log_q = log_probabilities(logits)
    log_total = -log_q.gather(1, best)
    if intact is None:
        kl = js = torch.zeros_like(log_total)
        mass = log_q.exp_().sum(1, keepdim=True)
    else:
        log_p, shares = intact.distribution
        kl, js, extra_mass = _divergences(log_p[rows], log_q, shares[rows])
        mass = intact.scores[rows, MASS, None] + extra_mass
    return torch.cat([top.float(), second.float(), best.float(), runner_up.float(), log_total, kl, js, mass], dim=1)


def _divergences(log_p: Tensor, log_q: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute KL, JS and the sum of q - p, each [row, 1]. `shares` is as in `Intact.distribution`.

    Every term is small where the change is: differences of entropies would lose small divergences.
    """
    logs = log_q.new_empty(len(log_q), 2, log_q.shape[1])  # log(q / p) and log(m / p), for m = (p + q) / 2
    torch.sub(log_q, log_p, out=logs[:, 0]).clamp_(LOWEST, LARGEST_LOG_RATIO)
    torch.expm1(logs[:, 0], out=logs[:, 1]).mul_(0.5).log1p_()
    p = shares[:, 0]
    q = torch.exp(log_q, out=shares[:, 1])
    under_p, under_q = _weighted_sums(logs, shares).split(1, dim=2)
    extra_mass = q.sub_(p).sum(1, keepdim=True)  # 0 but for rounding, which it takes out of KL
    kl = extra_mass - under_p[:, 0]
    js = (under_q[:, 0] - under_q[:, 1] - under_p[:, 1]) / 2
    return kl.clamp_(min=0), js.clamp_(min=0), extra_mass


def _weighted_sums(values: Tensor, weights: Tensor) -> Tensor:
    """Multiply [row, j, vocabulary] and [row, k, vocabulary] into [row, j, k].

    bmm would add in one long chain, on any device, which over a large vocabulary fails the self-check.
    """
    return torch.stack([(values * column[:, None]).sum(2) for column in weights.unbind(1)], dim=2)


def log_probabilities(logits: Tensor) -> Tensor:
    """Compute float32 [row, vocabulary].

    On a CPU, log_softmax adds in one long chain, and would lose 6e-5 over 262,144 tokens.
    """
    if not logits.is_cpu:
        return logits.log_softmax(1, dtype=torch.float32)
    below_top = logits.float() - logits.amax(1, keepdim=True)
    return below_top.sub_(below_top.exp().sum(1, keepdim=True).log_())
