"""At equal perturbation sizes, does the final checkpoint respond more than the early one?"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, MetricSums, Pair, ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import divide
from bbp.stats.regression import COLLINEAR, cross_products, least_squares, log_size, weighted
from bbp.stats.resampling import EXPERIMENT_SEED, Estimates, Statistic, mean_statistic, over_runs, row

ALL_EXCLUDED = "every position is excluded"


def matched(data: tuple[Sequence[Pair], Mapping[str, Sequence[ProfileSeries]]], options: Options) -> Iterator[Estimate]:
    """The runs' pairs, and by metric their natural bypass at the same two checkpoints."""
    pairs, natural = data
    scales = sorted({condition.setting or 0 for condition in pairs[0].values})

    def estimate(statistics: Sequence[Statistic]) -> Estimates:
        return over_runs(statistics, len(pairs[0].seed_index), options, EXPERIMENT_SEED)

    def levels(estimates: Estimates, index: int, name: str, metric: str) -> Iterator[Estimate]:
        count = len(estimates.values) // 3
        for offset, checkpoint in ((count, pairs[0].early), (2 * count, pairs[0].final)):
            yield estimates.row(index + offset, name, ALL_EXCLUDED, metric=metric, checkpoint=checkpoint.name)

    details: list[Estimate] = []
    for metric, runs in natural.items():
        estimates = estimate([mean_statistic(_natural(*run)) for run in zip(runs, pairs, strict=True)])
        yield estimates.row(0, "natural_change", ALL_EXCLUDED, metric=metric)
        details += levels(estimates, 0, "natural_level", metric)
    yield estimate([_adjusted(pair, scales) for pair in pairs]).row(0, "adjusted_change", COLLINEAR, metric="js")
    estimates = estimate([mean_statistic(_by_scale(pair, scales)) for pair in pairs])
    yield estimates.row(0, "unadjusted_change", ALL_EXCLUDED, metric="js")
    for index, scale in enumerate(scales, 1):
        yield estimates.row(index, "scale_change", ALL_EXCLUDED, metric="js", scale=scale)
    yield from details
    yield from levels(estimates, 0, "matched_level", "js")
    excluded = [values["excluded"][0] for pair in pairs for values in pair.values.values()]
    yield row("excluded", sum(map(np.count_nonzero, excluded)))
    yield row("perturbed", sum(np.count_nonzero(x == 0) for x in excluded))


def _natural(series: ProfileSeries, pair: Pair) -> MetricSums:
    """[2, 1, window]. Each block and window weighs what it does in the matched means, so that the two compare."""
    means = series.profiles[..., None] if series.windows is None else series.windows.means  # None: a single window
    perturbed = np.zeros(means.shape)
    for condition, values in pair.values.items():
        perturbed[:, series.blocks.index(condition.block)] += np.count_nonzero(values["excluded"] == 0, axis=-1)
    return MetricSums((means * perturbed).sum(1, keepdims=True), perturbed.sum(1, keepdims=True))


def _by_scale(pair: Pair, scales: Sequence[float]) -> MetricSums:
    """[2, all scales and then each, window]"""
    totals, positions = np.zeros((2, 2, 1 + len(scales), len(pair.seed_index)))
    for condition, values in pair.values.items():
        kept = values["excluded"] == 0
        for index in (0, 1 + scales.index(condition.setting or 0)):
            totals[:, index] += np.where(kept, values["js"], 0).sum(-1, dtype=np.float64)
            positions[:, index] += kept.sum(-1)
    return MetricSums(totals, positions)


def _adjusted(pair: Pair, scales: Sequence[float]) -> Statistic:
    sizes = np.concatenate([log_size(x["r_exec"])[x["excluded"] == 0] for x in pair.values.values()])
    centre, spread = (sizes.mean(), sizes.std()) if len(sizes) else (0, 0)
    # With the checkpoints coded -1 and 1 and summed apart, two equal ones give exactly 0.
    by_checkpoint = []
    for index, sign in enumerate((-1, 1)):
        parts = []
        for condition, values in pair.values.items():
            z = (log_size(values["r_exec"][index]) - centre) / (spread if spread > 1e-9 else np.inf)
            others = [*pair.depth_terms(condition.block), *(condition.setting == scale for scale in scales[1:])]
            columns = [1, z, z**2, sign, sign * z, sign * z**2, *others, values["js"][index]]
            parts.append(cross_products(columns, values["excluded"][index] == 0))
        by_checkpoint.append(np.sum(parts, axis=0))
    sums = by_checkpoint[0] + by_checkpoint[1]

    def contrast(weights: Floats) -> Floats:
        drawn = weighted(weights, sums)
        means = divide(drawn[:, 0, :3], drawn[:, 0, :1])  # of 1, z and z², over the same rows
        return np.asarray(2 * (least_squares(drawn)[:, 3:6, 0] * means).sum(1, keepdims=True))

    return contrast
