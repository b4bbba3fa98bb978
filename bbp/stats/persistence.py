"""Does the ordering of blocks last through training?"""

from collections.abc import Iterator

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, correlate, divide, spearman, unit_ranks
from bbp.stats.resampling import Halves, row


def persistence(field: ProfileSeries, options: Options) -> Iterator[Estimate]:
    names = [checkpoint.name for checkpoint in field.checkpoints]
    ranks = unit_ranks(field.profiles)
    rho = correlate(ranks[:, None], ranks[None])
    by_lag = [np.diagonal(rho, lag).mean() for lag in range(1, len(names))]
    why = field.why_undefined(CONSTANT)
    yield row("endpoint_change", field.delta.mean(), why)
    yield row("adjacent_rho", by_lag[0] if by_lag else None, why)
    yield row("endpoint_rho", by_lag[-1] if by_lag else None, why)

    halves = Halves(field, options)
    split_half = [spearman(*(half.means for half in halves.at(index))) for index in range(len(names))]
    yield halves.row("split_half_rho", np.mean(split_half, axis=0), CONSTANT)
    yield from _affine_fit(field, why)
    for name, draws in zip(names, split_half, strict=True):
        yield halves.row("checkpoint_split_half_rho", draws, CONSTANT, checkpoint=name)
    for lag, value in enumerate(by_lag, 1):
        yield row("lag_rho", value, CONSTANT, lag=lag)
    for (i, j), value in np.ndenumerate(rho):
        yield row("rho", value, CONSTANT, checkpoint=names[i], versus=names[j])


def _affine_fit(field: ProfileSeries, why: str) -> Iterator[Estimate]:
    """D(T) = a + b D(1), by least squares across blocks."""
    first, last = field.profiles[0], field.profiles[-1] + field.defined_if_several
    # The mean of equal numbers need not equal them, which would leave a variance of rounding errors.
    x, y = ((profile - profile.mean()) * (np.ptp(profile) > 0) for profile in (first, last))
    slope = divide(x @ y, x @ x)
    residuals = y - slope * x
    yield row("affine_r2", 1 - divide(residuals @ residuals, y @ y), why)
    yield row("affine_intercept", last.mean() - slope * first.mean(), why)
    yield row("affine_slope", slope, why)
    for block, residual in zip(field.blocks, residuals, strict=True):
        yield row("affine_residual", residual, why, block=block)
