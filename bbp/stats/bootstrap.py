"""How sure are the profiles, given that they rest on a sample of windows?"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, ProfileSeries, Sums
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, correlate, unit_ranks
from bbp.stats.resampling import PROFILE_DRAWS, PROFILE_SEED, domain_generator, interval, multiplicities, row


def bootstrap(field: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Every statistic is [draw, ...], where draw 0 is the sample itself."""
    draws, seed = options.draws or PROFILE_DRAWS, options.seed_or(PROFILE_SEED)
    windows = field.windows.totals.shape[-1] if field.windows else 0
    weights = multiplicities(domain_generator(seed, field.domain), draws, windows) if windows else None
    method = f"95% interval, {windows} windows resampled ({draws:,} draws, seed {seed})"

    def summarise(name: str, values: Floats, why: str = "", **details: Any) -> Estimate:
        spread = interval(values[1:], method) if windows else {"note": f"no interval: {field.no_windows}"}
        return row(name, values[0], why, **spread, **details)

    def sums_at(index: int) -> Sums:
        sample = field.pooled[[index]]
        if field.windows is None or weights is None:
            return sample
        drawn = field.windows[index].weighted(weights)
        return Sums(np.vstack([sample.totals, drawn.totals]), np.vstack([sample.positions, drawn.positions]))

    responses, adjacent = [], []
    first = last = sums_at(0)
    first_ranks = ranks = unit_ranks(first.means)
    for index, checkpoint in enumerate(field.checkpoints):  # one at a time: all draws at once could be gigabytes
        if index:
            last = sums_at(index)
            previous, ranks = ranks, unit_ranks(last.means)
            adjacent.append(correlate(previous, ranks))
        for block, values in zip(field.blocks, last.means.T, strict=True):
            responses.append(summarise("response", values, checkpoint=checkpoint.name, block=block))

    why = field.why_undefined(CONSTANT)
    delta = last.minus(first) + field.defined_if_several
    endpoint_rho = correlate(first_ranks, ranks) + field.defined_if_several
    adjacent_rho = np.mean(adjacent, axis=0) if adjacent else endpoint_rho
    yield summarise("endpoint_change", delta.mean(1), why)
    yield summarise("adjacent_rho", adjacent_rho, why)
    yield summarise("endpoint_rho", endpoint_rho, why)
    if len(field.checkpoints) == 2:
        yield row("rho_gap", None, "with two checkpoints, the adjacent pair is the endpoints")
    else:
        yield summarise("rho_gap", adjacent_rho - endpoint_rho, why)
    for block, values in zip(field.blocks, delta.T, strict=True):
        yield summarise("change", values, why, block=block)
    yield from responses
    for index, checkpoint in enumerate(field.checkpoints[:-1]):
        to_last = correlate(unit_ranks(sums_at(index).means), ranks)
        yield summarise("rho_to_last", to_last, CONSTANT, checkpoint=checkpoint.name)
