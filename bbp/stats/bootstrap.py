"""How sure are the profiles, given that they rest on a sample of windows?"""

from collections.abc import Iterator

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import correlate, unit_ranks, why_unranked
from bbp.stats.resampling import WindowBootstrap, row


def bootstrap(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    draws, count = WindowBootstrap(series, options), len(series.checkpoints)
    first, last = draws.sums(series, 0), draws.sums(series, -1)
    last_ranks = unit_ranks(last.means)
    responses, to_last, adjacent, previous = [], [], [], None
    for index, checkpoint in enumerate(series.checkpoints):  # one at a time: all draws at once could be gigabytes
        means = draws.sums(series, index).means
        ranks = unit_ranks(means)
        responses += draws.block_rows("response", series.blocks, means, checkpoint=checkpoint.name)
        if index < count - 1:
            why = why_unranked(series, (index, -1))
            to_last.append(draws.row("rho_to_last", correlate(ranks, last_ranks), why, checkpoint=checkpoint.name))
        if previous is not None:
            adjacent.append(correlate(previous, ranks))
        previous = ranks

    at_ends, anywhere = (series.why_undefined(why_unranked(series, own)) for own in ((0, -1), range(count)))
    delta = series.if_several(last.minus(first))
    endpoint_rho = series.if_several(correlate(unit_ranks(first.means), last_ranks))
    adjacent_rho = np.mean(adjacent, axis=0) if adjacent else endpoint_rho
    yield draws.row("endpoint_change", delta.mean(1), at_ends)
    yield draws.row("adjacent_rho", adjacent_rho, anywhere)
    yield draws.row("endpoint_rho", endpoint_rho, at_ends)
    if count == 2:
        yield row("rho_gap", None, "with two checkpoints, the adjacent pair is the endpoints")
    else:
        yield draws.row("rho_gap", adjacent_rho - endpoint_rho, anywhere)
    yield from draws.block_rows("change", series.blocks, delta, at_ends)
    yield from responses
    yield from to_last
