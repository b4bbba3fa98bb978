"""Do the blocks that change most on one domain also change most on another?"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.options import Options
from bbp.stats.ordering import UNCHANGED, divide, share_of_top, spearman
from bbp.stats.replicates import on_common_checkpoints
from bbp.stats.resampling import row


def transfer(domains: Sequence[ProfileSeries], options: Options) -> Iterator[Estimate]:
    """One run's domains. A row's `domain` is where it is measured, and `versus` where blocks are picked."""
    if len(domains) < 2:
        raise Unsupported("it needs two domains")
    domains, notes = on_common_checkpoints(domains, "domain")
    yield from notes
    k, deltas = options.k(len(domains[0].blocks)), {series.domain: series.delta for series in domains}
    for picked, measured in permutations(deltas, 2):
        share = share_of_top(deltas[picked], deltas[measured], k)
        yield row("transfer_share", share, UNCHANGED, domain=measured, versus=picked)
    for picked, measured in permutations(deltas, 2):
        rho = spearman(deltas[picked], deltas[measured])
        yield row("change_rho", rho, "every block changed alike", domain=measured, versus=picked)
    for domain, delta in deltas.items():
        others = np.mean([divide(abs(x), abs(x).sum()) for name, x in deltas.items() if name != domain], axis=0)
        yield row("leave_one_out_share", share_of_top(others, delta, k), UNCHANGED, domain=domain)
        yield row("chance", k / len(delta), domain=domain)
