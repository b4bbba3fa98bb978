"""Does the ordering of blocks last through training?"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import correlate, divide, spearman, unit_ranks, why_unranked
from bbp.stats.resampling import Halves, row

MOST_PAIRED = 300  # checkpoints, of which every pair gets a row


def persistence(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    names = [checkpoint.name for checkpoint in series.checkpoints]
    ranks = unit_ranks(series.profiles)
    by_lag = [correlate(ranks[:-lag], ranks[lag:]).mean() for lag in range(1, len(names))]
    at_ends, anywhere = series.why_undefined(why_unranked(series, (0, -1))), why_unranked(series, range(len(names)))
    yield row("endpoint_change", series.delta.mean(), at_ends)
    yield row("adjacent_rho", by_lag[0] if by_lag else None, series.why_undefined(anywhere))
    yield row("endpoint_rho", by_lag[-1] if by_lag else None, at_ends)

    halves = Halves(series, options)
    split_half = [spearman(*(half.means for half in halves.at(index))) for index in range(len(names))]
    yield halves.row("split_half_rho", np.mean(split_half, axis=0), anywhere)
    yield from _affine_fit(series, at_ends)
    for index, draws in enumerate(split_half):
        yield halves.row("checkpoint_split_half_rho", draws, why_unranked(series, [index]), checkpoint=names[index])
    for lag, value in enumerate(by_lag, 1):
        yield row("lag_rho", value, anywhere, lag=lag)
    yield from _pairs(series, ranks)


def _pairs(series: ProfileSeries, ranks: Floats) -> Iterator[Estimate]:
    count = len(series.checkpoints)
    chosen = np.linspace(0, count - 1, min(count, MOST_PAIRED)).round().astype(int).tolist()
    note = f"pairs of {MOST_PAIRED} evenly spaced checkpoints of the {count:,}" if count > MOST_PAIRED else None
    rho = correlate(ranks[chosen, None], ranks[None, chosen]).ravel()
    for (i, j), value in zip(product(chosen, chosen), rho, strict=True):
        why = why_unranked(series, (i, j)) if np.isnan(value) else ""
        yield row(
            "rho", value, why, checkpoint=series.checkpoints[i].name, versus=series.checkpoints[j].name, note=note
        )


def _centred(profile: Floats) -> Floats:
    # The mean of equal numbers need not equal them, which would leave a variance of rounding errors.
    return np.zeros_like(profile) if np.ptp(profile) == 0 else profile - profile.mean()


def _affine_fit(series: ProfileSeries, why: str) -> Iterator[Estimate]:
    """D(T) = a + b D(1), by least squares across blocks."""
    first, last = series.profiles[0], series.if_several(series.profiles[-1])
    x, y = _centred(first), _centred(last)
    slope = divide(x @ y, x @ x)
    residuals = y - slope * x
    yield row("affine_r2", 1 - divide(residuals @ residuals, y @ y), why)
    yield row("affine_intercept", last.mean() - slope * first.mean(), why)
    yield row("affine_slope", slope, why)
    for block, residual in zip(series.blocks, residuals, strict=True):
        yield row("affine_residual", residual, why, block=block)
