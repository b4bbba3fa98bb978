# Triton reads a kernel's annotations as its own types, so the kernels have none for mypy.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The scores of scores.py as one Triton kernel, which reads a branch's logits three times and writes only scores.

Triton comes with torch's CUDA builds for Linux. Elsewhere, importing this module fails.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from bbp.engine.hardware.kernels.scores import MASS, Intact

BLOCK = 2048  # with eight warps, eight logits a thread: one 16-byte load in half precision
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


def reduce(logits: Tensor, intact: Intact | None) -> Tensor:
    """Reduce logits with the Triton kernel. They may have any floating-point type and any distance between rows."""
    rows, vocabulary = logits.shape
    out = torch.empty(rows, MASS + 1, dtype=torch.float32, device=logits.device)
    known = intact or Intact(logits, out)
    with torch.cuda.device(logits.device) if logits.is_cuda else nullcontext():
        score_rows[(rows,)](
            logits,
            known.logits,
            known.scores,
            out,
            logits.stride(0),
            known.logits.stride(0),
            vocabulary,
            int(intact is not None),
            BLOCK=BLOCK,
            **OPTIONS,
        )
    return out


# Both passes run the same machine code, so they add in the same order and equal logits give exactly zero.
@triton.jit(do_not_specialize=["has_intact"])
def score_rows(logits, intact, known, out, stride, intact_stride, n, has_intact, BLOCK: tl.constexpr):
    """One program takes one row, and uses no atomics, so a repeated call gives the same bits."""
    row = tl.program_id(0).to(tl.int64)  # a tile may hold more than 2^31 logits
    z = logits + row * stride
    top, second, best = _leaders(z, n, BLOCK)
    log_total, runner_up = _total(z, n, top, second, best, BLOCK)
    intact_top = top
    intact_log_total = log_total
    if has_intact != 0:
        intact_top = tl.load(known + row * 8)
        intact_log_total = tl.load(known + row * 8 + 4)
    kl, js, mass = _divergences(intact + row * intact_stride, intact_top, intact_log_total, z, top, log_total, n, BLOCK)
    scores = out + row * 8
    tl.store(scores, top)
    tl.store(scores + 1, second)
    tl.store(scores + 2, best.to(tl.float32))
    tl.store(scores + 3, runner_up.to(tl.float32))
    tl.store(scores + 4, log_total)
    tl.store(scores + 5, kl)
    tl.store(scores + 6, js)
    tl.store(scores + 7, mass)


@triton.jit
def _load(z, tokens, n):
    """Tokens past the end of the row count as masked."""
    inside = tokens < n
    return tl.where(inside, tl.load(z + tokens, mask=inside).to(tl.float32), -float("inf"))


@triton.jit
def _leaders(z, n, BLOCK: tl.constexpr):
    """The two largest logits, and the lowest token that has the largest."""
    lanes = tl.arange(0, BLOCK)
    tops = tl.full([BLOCK], -float("inf"), tl.float32)
    seconds = tops
    bests = lanes
    for start in range(0, n, BLOCK):
        x = _load(z, start + lanes, n)
        seconds = tl.maximum(seconds, tl.minimum(tops, x))
        bests = tl.where(x > tops, start + lanes, bests)
        tops = tl.where(x > tops, x, tops)
    top = tl.max(tops, 0)
    best = tl.min(tl.where(tops == top, bests, n), 0)
    return top, tl.max(tl.where(bests == best, seconds, tops), 0), best


@triton.jit
def _total(z, n, top, second, best, BLOCK: tl.constexpr):
    """The logarithm of the sum of exp(z - top), and the runner-up."""
    lanes = tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    runners_up = tl.zeros([BLOCK], tl.int32) + (n - 1)  # a real token even where every logit is NaN
    for start in range(0, n, BLOCK):
        tokens = start + lanes
        x = _load(z, tokens, n)
        sums += tl.exp(x - top)
        runners_up = tl.where((x == second) & (tokens != best), tl.minimum(runners_up, tokens), runners_up)
    return tl.log(tl.sum(sums, 0)), tl.min(runners_up, 0)


@triton.jit
def _divergences(intact, intact_top, intact_log_total, z, top, log_total, n, BLOCK: tl.constexpr):
    """KL, JS and the sum of q, from the terms and series that c/metrics.c explains."""
    lanes = tl.arange(0, BLOCK)
    kls = tl.zeros([BLOCK], tl.float32)
    jss = kls
    masses = kls
    for start in range(0, n, BLOCK):
        log_p = _load(intact, start + lanes, n) - intact_top - intact_log_total
        log_q = _load(z, start + lanes, n) - top - log_total
        p = tl.exp(log_p)
        q = tl.exp(log_q)
        log_ratio = tl.where(p > 0, log_q - log_p, 0.0)
        both = p + q + 1e-35
        gain = q - p
        gap = tl.abs(gain)
        near = gap < both * 0.25
        s = tl.where(near, gain, gap) / tl.where(near, both, both * 2 + gap)
        ss = s * s
        atanh_rest = s * ss * ((((ss * (1 / 11) + 1 / 9) * ss + 1 / 7) * ss + 1 / 5) * ss + 1 / 3)
        near_js = both * ss * (((ss * (1 / 56) + 1 / 30) * ss + 1 / 12) * ss + 1 / 2)
        far_js = both * (s + atanh_rest) * 2 - tl.minimum(p, q) * tl.where(q > 0, tl.abs(log_ratio), 0.0)
        kls += tl.where(near, both * (ss - (1 - s) * atanh_rest), gain - p * log_ratio)
        jss += tl.where(near, near_js, far_js)
        masses += q
    return tl.sum(kls, 0), tl.sum(jss, 0) / 2, tl.sum(masses, 0)
