"""Where, on the way through the later blocks, do the two checkpoints treat a perturbation differently?"""

from collections.abc import Iterator, Sequence

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import MetricSums, Pair
from bbp.stats.options import Options
from bbp.stats.resampling import EXPERIMENT_SEED, mean_statistic, over_runs

PLACES = ("injection", "first_third", "middle_third", "last_third", "final_norm")
EMPTY = "no perturbed position has a block in this stretch"


def propagation(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    statistics = [mean_statistic(_sums(pair)) for pair in pairs]
    estimates = over_runs(statistics, len(pairs[0].seed_index), options, EXPERIMENT_SEED)
    for index, place in enumerate(PLACES):
        yield estimates.row(index, "size_change", EMPTY, part=place)
    for offset, checkpoint in ((len(PLACES), pairs[0].early), (2 * len(PLACES), pairs[0].final)):
        for index, place in enumerate(PLACES):
            yield estimates.row(offset + index, "size", EMPTY, part=place, checkpoint=checkpoint.name)


def _sums(pair: Pair) -> MetricSums:
    """[2, place, window]. A third is the mean of its boundaries, so that each perturbed block counts once."""
    totals, positions = np.zeros((2, 2, len(PLACES), len(pair.seed_index)))
    for condition, values in pair.values.items():
        remaining = pair.n_blocks - 1 - condition.block
        by_place: list[list[str]] = [["r_exec"], [], [], [], ["r_final"]]
        for done in range(1, remaining + 1):
            by_place[-(-3 * done // remaining)].append(f"r_after_{condition.block + done}")
        kept = values["excluded"] == 0
        for index, names in enumerate(by_place):
            if names:
                totals[:, index] += (np.mean([values[x] for x in names], axis=0, dtype=np.float64) * kept).sum(-1)
                positions[:, index] += kept.sum(-1)
    return MetricSums(totals, positions)
