"""Rank statistics over the last axis, which holds the blocks."""

import numpy as np
from numpy.typing import NDArray

from bbp.core.profiles import Floats

CONSTANT = "a profile is constant, or has only one block"
UNCHANGED = "no block changed"


def unit_ranks(values: Floats) -> Floats:
    """Average ranks, centred and of length 1, so that a dot product is Spearman's correlation."""
    from scipy.stats import rankdata  # slow to import, and stored results do not need it

    centred = rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2
    return divide(centred, np.linalg.norm(centred, axis=-1, keepdims=True))


def correlate(unit_a: Floats, unit_b: Floats) -> Floats:
    return np.asarray((unit_a * unit_b).sum(-1).round(14))  # so that a perfect one is exactly 1


def spearman(a: Floats, b: Floats) -> Floats:
    return correlate(unit_ranks(a), unit_ranks(b))


def top_k(values: Floats, k: int) -> NDArray[np.bool_]:
    """Marks the k largest. Ties go to the lower block."""
    return np.argsort(np.argsort(-values, axis=-1, kind="stable"), axis=-1) < k


def share_held(chosen: NDArray[np.bool_], delta: Floats) -> Floats:
    """Of the summed abs(delta)."""
    return divide((abs(delta) * chosen).sum(-1), abs(delta).sum(-1))


def share_of_top(picked_on: Floats, measured_on: Floats, k: int) -> Floats:
    """Pick the k largest changes on one delta, and measure their share on another."""
    share = share_held(top_k(abs(picked_on), k), measured_on)
    return np.where(abs(picked_on).sum(-1) > 0, share, np.nan)


def overlap(a: Floats, b: Floats, k: int) -> Floats:
    """Of the k largest of each, over k. A constant profile has no largest."""
    shared = (top_k(a, k) & top_k(b, k)).sum(-1) / k
    return np.where((np.ptp(a, axis=-1) > 0) & (np.ptp(b, axis=-1) > 0), shared, np.nan)


def divide(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.where(denominator == 0, np.nan, denominator)
