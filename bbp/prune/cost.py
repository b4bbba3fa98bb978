"""What dropping a set of blocks costs, on windows that played no part in choosing it."""

from collections.abc import Iterator, Mapping

import numpy as np

from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import Floats
from bbp.stats.resampling import WINDOW_SEED, over_runs

COSTS = ("perplexity", "kl", "agreement")


def pruning_cost(means: Mapping[str, Floats], greedy_kl: Floats | None = None) -> Iterator[Estimate]:
    """From [window] means of equal windows. A baseline also gets its paired KL less the greedy choice's."""
    columns = [means["intact_nll"] + means["nll_change"], means["kl"], 1 - means["disagreement"]]
    table = np.stack(columns if greedy_kl is None else [*columns, means["kl"] - greedy_kl], axis=1)

    def statistic(weights: Floats) -> Floats:
        drawn: Floats = weights @ table / len(table)
        drawn[:, 0] = np.exp(drawn[:, 0])
        return drawn

    estimates = over_runs([statistic], len(table), Options(), WINDOW_SEED)
    for index, name in enumerate((*COSTS, "kl_over_greedy")[: table.shape[1]]):
        yield estimates.row(index, name, "it overflows")
