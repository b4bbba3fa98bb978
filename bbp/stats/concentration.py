"""Do a few blocks hold most of the change?"""

from collections.abc import Iterator

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import UNCHANGED, share_of_top, top_k
from bbp.stats.resampling import Halves, row


def concentration(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    k, delta, why = options.k(len(series.blocks)), series.delta, series.why_undefined(UNCHANGED)
    same_sample = share_of_top(delta, delta, k)
    yield row("concentration", same_sample, why)

    halves = Halves(series, options)
    one, other = (last.minus(first) for first, last in zip(halves.at(0), halves.at(-1), strict=True))
    held_out = (share_of_top(one, other, k) + share_of_top(other, one, k)) / 2
    yield halves.row("heldout_concentration", held_out, why, median=True)
    yield row("chance", k / len(series.blocks))
    if np.isfinite(same_sample):
        for index in np.flatnonzero(top_k(abs(delta), k)):
            yield row("top_block_share", abs(delta[index]) / abs(delta).sum(), block=series.blocks[index])
    picked = top_k(abs(one), k) / 2 + top_k(abs(other), k) / 2
    picked[np.isnan(held_out)] = np.nan
    for block, draws in zip(series.blocks, picked.T, strict=True):
        yield halves.row("picked", draws, why, block=block)
