"""Rank statistics over the last axis, which holds the blocks."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bbp.core.profiles import Floats, ProfileSeries

CONSTANT = "a profile is constant, or has only one block"
UNCHANGED = "no block changed"


def why_unranked(series: ProfileSeries, checkpoints: Iterable[int]) -> str:
    """Say why a statistic of the blocks' order at these checkpoints would be undefined, naming the flat ones."""
    flat = list(dict.fromkeys(series.checkpoints[index].name for index in checkpoints if series.is_flat[index]))
    if not flat or len(series.blocks) == 1:
        return CONSTANT
    names = ", ".join(flat[:3]) + (f" and {len(flat) - 3} more" if len(flat) > 3 else "")
    return f"the profile is constant at {names}"


def unit_ranks(values: Floats) -> Floats:
    """Rank values [..., block], then centre and scale the ranks so that a dot product is Spearman's correlation."""
    from scipy.stats import rankdata  # only now, because importing it takes longer than most commands do

    centred = rankdata(values, axis=-1) - (values.shape[-1] + 1) / 2
    return divide(centred, np.linalg.norm(centred, axis=-1, keepdims=True))


def correlate(unit_a: Floats, unit_b: Floats) -> Floats:
    """Give Spearman's correlation of two results of `unit_ranks`."""
    return np.asarray((unit_a * unit_b).sum(-1).round(14))  # so that a perfect one is exactly 1


def spearman(a: Floats, b: Floats) -> Floats:
    return correlate(unit_ranks(a), unit_ranks(b))


def top_k(values: Floats, k: int) -> NDArray[np.bool_]:
    """Mark the k largest values. Ties go to the lower block."""
    return np.argsort(np.argsort(-values, axis=-1, kind="stable"), axis=-1) < k


def share_held(chosen: NDArray[np.bool_], delta: Floats) -> Floats:
    """Give the share of the summed absolute change that the chosen blocks hold."""
    return divide(np.where(chosen, abs(delta), 0).sum(-1), abs(delta).sum(-1))


def share_of_top(picked_on: Floats, measured_on: Floats, k: int) -> Floats:
    """Pick the k largest changes on one delta, and measure their share on another."""
    share = share_held(top_k(abs(picked_on), k), measured_on)
    return np.where(abs(picked_on).sum(-1) > 0, share, np.nan)


def overlap(a: Floats, b: Floats, k: int) -> Floats:
    """Give the share of a's k largest blocks that are among b's too. A constant profile has no largest."""
    shared = (top_k(a, k) & top_k(b, k)).sum(-1) / k
    return np.where((np.ptp(a, axis=-1) > 0) & (np.ptp(b, axis=-1) > 0), shared, np.nan)


def divide(numerator: Floats, denominator: Floats) -> Floats:
    """Divide, with NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
