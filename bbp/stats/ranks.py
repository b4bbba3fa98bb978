"""Rank statistics over the last axis, which holds the blocks."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bbp.core.profiles import Floats, ProfileSeries

CONSTANT = "a profile is constant, or has only one block"
UNCHANGED = "no block changed"


def why_unranked(series: ProfileSeries, checkpoints: Iterable[int]) -> str:
    """Why a statistic of the blocks' order at these checkpoints would be undefined. It names the flat ones."""
    flat = list(dict.fromkeys(series.checkpoints[index].name for index in checkpoints if series.is_flat[index]))
    if not flat or len(series.blocks) == 1:
        return CONSTANT
    names = ", ".join(flat[:3]) + (f" and {len(flat) - 3} more" if len(flat) > 3 else "")
    return f"the profile is constant at {names}"


def average_ranks(values: Floats) -> Floats:
    """From 1, as scipy's rankdata gives them. That takes longer to import than most analyses take to run."""
    count = values.shape[-1]
    order = np.argsort(values, axis=-1)
    ordered, places = np.take_along_axis(values, order, -1), np.arange(1.0, count + 1)
    differs, edge = ordered[..., 1:] != ordered[..., :-1], np.ones((*values.shape[:-1], 1), bool)
    starts, ends = np.concatenate([edge, differs], -1), np.concatenate([differs, edge], -1)
    first_of_tie = np.maximum.accumulate(np.where(starts, places, 0), -1)
    last_of_tie = np.minimum.accumulate(np.where(ends, places, count)[..., ::-1], -1)[..., ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (first_of_tie + last_of_tie) / 2, -1)
    return np.where(np.isnan(values).any(-1, keepdims=True), np.nan, ranks)


def unit_ranks(values: Floats) -> Floats:
    """Average ranks, centred and of length 1, so that a dot product is Spearman's correlation."""
    centred = average_ranks(values) - (values.shape[-1] + 1) / 2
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
    return divide(np.where(chosen, abs(delta), 0).sum(-1), abs(delta).sum(-1))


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
