"""Seeded draws of windows and runs, and the result rows made from them.

The seeds and the numbers of draws are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.estimates import FEW_RUNS, LEFT_OUT, Estimate, Options
from bbp.core.profiles import Floats, MetricSums, ProfileSeries

PROFILE_SEED, PROFILE_DRAWS = 20260925, 2_000
WINDOW_SEED, WINDOW_DRAWS = 20260923, 10_000
RUN_DRAWS = 100_000
REPLICATE_SEED, EXPERIMENT_SEED = 20260828, 20260922
MOST_RUNS_TO_MERGE = 12  # with more, few draws are equal
MOST_WEIGHTS = 50_000_000
MOST_UNDEFINED = 0.05  # of the draws; with more, the rest would misstate the uncertainty

# Window weights [draw, window] to one run's statistics [draw, statistic].
Statistic = Callable[[Floats], Floats]
# The columns of a row that say where its interval comes from.
IntervalColumns = Mapping[str, Any]


def make_row(name: str, value: Any, why: str = "", **details: Any) -> Estimate:
    """Make the result row of a statistic. `why` is the reason to give if its value is undefined."""
    if value is None or not np.isfinite(value):
        without_interval = dict.fromkeys(("low", "high", "method", "resampled", "resampled_count"))
        return Estimate(name, None, **{**details, **without_interval, "note": why})
    return Estimate(name, float(value), **details)


def left_out(reason: str) -> Estimate:
    return Estimate(LEFT_OUT, None, note=reason)


def usable(draws: Floats) -> Floats:
    """Keep the defined values of [draw], or none if too many are undefined."""
    defined = draws[np.isfinite(draws)]
    return defined if len(defined) >= (1 - MOST_UNDEFINED) * len(draws) else defined[:0]


def resampling_of(unit: str, count: int, draws: int, seed: int) -> IntervalColumns:
    """Describe how an interval was made. `unit` is what was resampled: runs, windows or items."""
    method = f"95% interval, {count} {unit} resampled ({draws:,} draws, seed {seed})"
    if unit == "runs" and count < FEW_RUNS:
        method += "; with so few runs it is too narrow"
    return {"method": method, "resampled": unit, "resampled_count": count}


def interval(
    draws: Floats,
    origin: IntervalColumns,
    percentiles: tuple[float, float] = (2.5, 97.5),
    counts: NDArray[np.intp] | None = None,
) -> dict[str, Any]:
    """Compute a percentile interval from [draw], as the columns of a row. A draw stands for `counts` equal ones."""
    counts = np.ones(len(draws), np.intp) if counts is None else counts
    is_defined = np.isfinite(draws)
    total, kept = int(counts.sum()), int(counts[is_defined].sum())
    undefined = f"undefined in {total - kept:,} of {total:,} draws"
    if kept < (1 - MOST_UNDEFINED) * total:
        return {"note": f"no interval: {undefined}"}
    # numpy's linear percentile, without writing out the repeats.
    order = np.argsort(draws[is_defined])
    values, ends = draws[is_defined][order], counts[is_defined][order].cumsum()
    places = np.array(percentiles) / 100 * (kept - 1)
    below, above = (values[np.searchsorted(ends, x, side="right")] for x in (np.floor(places), np.ceil(places)))
    low, high = (below + (above - below) * (places % 1)).tolist()
    return {"low": low, "high": high, **origin, "note": undefined if kept < total else None}


def _require_size(draws: int, units: int) -> None:
    if draws * units > MOST_WEIGHTS:
        raise BbpError(
            f"{draws:,} draws of {units:,} windows are too many. Ask for {MOST_WEIGHTS // units:,} or fewer."
        )


def multiplicities(generator: np.random.Generator, draws: int, units: int) -> Floats:
    """Count how often each unit comes up in each draw with replacement, as [draw, unit]."""
    _require_size(draws, units)
    drawn = generator.integers(units, size=(draws, units)) + units * np.arange(draws)[:, None]
    return np.bincount(drawn.ravel(), minlength=draws * units).reshape(draws, units).astype(np.float64)


def domain_generator(seed: int, domain: str) -> np.random.Generator:
    """Make a domain's own random generator, so that whatever else the database holds changes no draw."""
    return np.random.default_rng([seed, zlib.crc32(domain.encode())])


class WindowBootstrap:
    """Draws of one domain's windows. Every statistic is [draw, ...], where draw 0 is the sample itself.

    Series that share one are paired. Without windows there is only the sample.
    """

    def __init__(self, series: ProfileSeries, options: Options, stream: str | None = None) -> None:
        """Bootstraps with another `stream`, which by default is the domain, draw independently."""
        draws, seed = options.draws or PROFILE_DRAWS, options.seed_or(PROFILE_SEED)
        self._no_windows, self._weights = series.no_windows, None
        if series.windows is not None:
            count = series.windows.totals.shape[-1]
            self._weights = multiplicities(domain_generator(seed, stream or series.domain), draws, count)
            self._origin = resampling_of(series.unit, count, draws, seed)

    def sums(self, series: ProfileSeries, checkpoint: int) -> MetricSums:
        """Give the sums at the checkpoint with this index, as [draw, block]."""
        sample = series.pooled[[checkpoint]]
        if series.windows is None or self._weights is None:
            return sample
        drawn = series.windows[checkpoint].weighted(self._weights)
        return MetricSums(np.vstack([sample.totals, drawn.totals]), np.vstack([sample.positions, drawn.positions]))

    def row(self, name: str, values: Floats, why: str = "", **details: Any) -> Estimate:
        """Make the row of a statistic from its values [draw], with their interval."""
        if len(values) == 1:
            return make_row(name, values[0], why, note=f"no interval: {self._no_windows}", **details)
        return make_row(name, values[0], why, **interval(values[1:], self._origin), **details)

    def block_rows(
        self, name: str, blocks: Sequence[int], values: Floats, why: str = "", **details: Any
    ) -> list[Estimate]:
        """Make a row for each block from values [draw, block]."""
        if len(values) == 1 or not np.isfinite(values).all():
            return [self.row(name, column, why, block=x, **details) for x, column in zip(blocks, values.T, strict=True)]
        lows, highs = np.percentile(values[1:], (2.5, 97.5), axis=0).tolist()  # far quicker than one by one
        return [
            make_row(name, value, low=low, high=high, block=block, **self._origin, **details)
            for block, value, low, high in zip(blocks, values[0], lows, highs, strict=True)
        ]


class Halves:
    """Random splits of a series's windows into two equal halves. With an odd number, one sits out."""

    def __init__(self, series: ProfileSeries, options: Options) -> None:
        self._series, seed = series, options.seed_or(PROFILE_SEED)
        self.method = f"{options.splits:,} splits of the windows into halves (seed {seed})"
        self._weights = []
        if series.windows:
            windows = series.windows.totals.shape[-1]
            _require_size(options.splits, windows)
            order = domain_generator(seed, series.domain).random((options.splits, windows)).argsort(1)
            self._weights = [(order // (windows // 2) == half).astype(np.float64) for half in (0, 1)]

    def at(self, checkpoint: int) -> list[MetricSums]:
        """Give each half's sums [split, block] at a checkpoint. They are undefined without windows."""
        if self._series.windows is None:
            undefined = np.full((1, len(self._series.blocks)), np.nan)
            return [MetricSums(undefined, undefined)] * 2
        return [self._series.windows[checkpoint].weighted(weights) for weights in self._weights]

    def row(self, name: str, draws: Floats, why: str, *, median: bool = False, **details: Any) -> Estimate:
        """Make the row of a statistic from its values [split]: their mean, or their median with percentiles."""
        defined, why = usable(draws), self._series.no_windows or why
        if not len(defined):
            return make_row(name, None, why, **details)
        if median:
            spread = interval(draws, {"method": f"median and 5th to 95th percentile over {self.method}"}, (5, 95))
            return make_row(name, np.median(defined), **spread, **details)
        return make_row(name, defined.mean(), method=f"mean over {self.method}", **details)


@dataclass(frozen=True)
class Draws:
    """Multiplicities of runs, or of a single run's windows. Few runs allow few distinct draws."""

    weights: Floats  # [distinct draw, unit]
    counts: NDArray[np.intp]  # [distinct draw]: how often it came up
    origin: IntervalColumns


@lru_cache(maxsize=4)
def run_draws(runs: int, draws: int, seed: int) -> Draws:
    weights, origin = multiplicities(np.random.default_rng(seed), draws, runs), resampling_of("runs", runs, draws, seed)
    if runs > MOST_RUNS_TO_MERGE:
        return Draws(weights, np.ones(draws, np.intp), origin)
    codes = weights.astype(np.int64) @ (runs + 1) ** np.arange(runs)
    _, distinct, counts = np.unique(codes, return_index=True, return_counts=True)
    return Draws(weights[distinct], counts, origin)


def window_draws(options: Options, groups: NDArray[np.int64]) -> Draws:
    """Draw a single run's windows. `groups` is [window], and each group is resampled within itself."""
    draws, seed = options.draws or min(WINDOW_DRAWS, MOST_WEIGHTS // len(groups)), options.seed_or(WINDOW_SEED)
    _require_size(draws, len(groups))
    generator, weights = np.random.default_rng(seed), np.empty((draws, len(groups)))
    for group in np.unique(groups):
        members = groups == group
        weights[:, members] = multiplicities(generator, draws, int(members.sum())) if members.sum() > 1 else np.nan
    return Draws(weights, np.ones(draws, np.intp), resampling_of("windows", len(groups), draws, seed))


@dataclass(frozen=True)
class Estimates:
    """Several statistics, each with its resampled values."""

    values: Floats  # [statistic]
    per_run: Floats  # [run, statistic]
    resampled: Floats  # [distinct draw, statistic]
    draws: Draws

    def row(self, index: int, name: str, why: str, **details: Any) -> Estimate:
        spread = interval(self.resampled[:, index], self.draws.origin, counts=self.draws.counts)
        if np.isnan(self.draws.weights[0]).any():
            spread = {"note": "no interval: there is only one window to resample"}
        return make_row(name, self.values[index], why, **spread, **details)


def over_runs(statistics: Sequence[Statistic], windows: int, options: Options, seed: int) -> Estimates:
    """Average each run's statistics, and resample the runs. With only one run, its windows are resampled."""
    per_run = np.concatenate([statistic(np.ones((1, windows))) for statistic in statistics])
    if len(statistics) > 1:
        draws = run_draws(len(statistics), options.draws or RUN_DRAWS, options.seed_or(seed))
        resampled = draws.weights @ per_run / len(statistics)
    else:
        draws = window_draws(options, np.zeros(windows, np.int64))
        pieces = np.array_split(draws.weights, len(draws.weights) // 2000 + 1)
        resampled = np.concatenate([statistics[0](piece) for piece in pieces])
    return Estimates(per_run.mean(0), per_run, resampled, draws)


def mean_statistic(sums: MetricSums) -> Statistic:
    """Make the statistic of sums [2, statistic, window] that gives final less early, then early, then final."""

    def statistic(weights: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # no positions: undefined
            early, final = (sums[index].weighted(weights).means for index in (0, 1))
        return np.concatenate([final - early, early, final], axis=1)

    return statistic
