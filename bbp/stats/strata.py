"""Does the response change at equal intact margins, or only because the margins moved?"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.metrics import METRICS
from bbp.core.profiles import Floats, MetricSums, Pair
from bbp.stats.options import Options
from bbp.stats.regression import logistic
from bbp.stats.resampling import REPLICATE_SEED, mean_statistic, over_runs, row

STRATA = 5
UNFIT = "disagreement is perfectly separated, or a term of the regression is constant or repeats others"


def strata(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    early_margins = np.concatenate([_margins(pair)[0].ravel() for pair in pairs])
    cutpoints = np.quantile(early_margins, np.arange(1, STRATA) / STRATA)
    for stratum, cutpoint in enumerate(cutpoints, 1):
        yield row("margin_cutpoint", cutpoint, stratum=stratum)
    statistics = [mean_statistic(_sums(pair, cutpoints)) for pair in pairs]
    estimates = over_runs(statistics, len(pairs[0].seed_index), options, REPLICATE_SEED)
    for index, (metric, stratum) in enumerate((x, s) for x in METRICS for s in range(1, STRATA + 1)):
        yield estimates.row(index, "stratum_change", "the stratum is empty", metric=metric, stratum=stratum)
    yield from _log_odds(pairs)


def _margins(pair: Pair) -> Floats:
    """[2, window, position]; the intact pass is the same for every block."""
    return next(iter(pair.values.values()))["intact_margin"].astype(np.float64)


def _sums(pair: Pair, cutpoints: Floats) -> MetricSums:
    """[2, metric and stratum, window]. A margin at a cutpoint belongs to the stratum below."""
    member = np.searchsorted(cutpoints, _margins(pair))[:, None] == np.arange(STRATA)[:, None, None]
    means: list[Any] = [
        np.mean([values[metric] for values in pair.values.values()], axis=0, dtype=np.float64) for metric in METRICS
    ]
    totals = np.concatenate([(member * mean[:, None]).sum(-1) for mean in means], axis=1)
    return MetricSums(totals, np.tile(member.sum(-1), (1, len(METRICS), 1)).astype(np.float64))


def _log_odds(pairs: Sequence[Pair]) -> Iterator[Estimate]:
    tables, outcomes, runs = [], [], []
    for index, pair in enumerate(pairs):
        log_margin = np.log(_margins(pair) + 1e-3)
        for condition, values in pair.values.items():
            terms: list[Any] = [
                np.arange(2.0)[:, None, None],
                log_margin,
                log_margin**2,
                *pair.depth_terms(condition.block),
            ]
            tables.append(np.stack(np.broadcast_arrays(*terms), axis=-1).reshape(-1, len(terms)))
            outcomes.append(values["disagreement"].ravel())
            runs.append(np.full(log_margin.size, index))
    run, outcome = np.concatenate(runs), np.concatenate(outcomes).astype(np.float64)
    table = np.hstack([np.concatenate(tables), run[:, None] == np.arange(len(pairs))])
    whole = logistic(table, outcome)
    yield row("checkpoint_log_odds", whole[0], UNFIT, metric="disagreement")
    for index, pair in enumerate(pairs if len(pairs) > 1 else []):
        columns = np.delete(np.arange(len(whole)), index - len(pairs))
        start = whole[columns] if np.isfinite(whole).all() else None
        fitted = logistic(table[np.ix_(run != index, columns)], outcome[run != index], start)
        yield row("leave_one_out_log_odds", fitted[0], UNFIT, metric="disagreement", part=pair.run)
