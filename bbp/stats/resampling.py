"""Seeded draws of windows and runs, and the result rows made from them.

The seeds and the numbers of draws are those of Tao, Cheng and Xie (arXiv:2610.01165). Few units are not
drawn: each is left out in turn, which gives a mean Student's t interval, and any other statistic none.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.estimates import FEW_RUNS, FEW_WINDOWS, LEFT_OUT, Estimate, Options
from bbp.core.profiles import Floats, MetricSums, Pair, ProfileSeries

PROFILE_SEED = 20260925
PROFILE_DRAWS = 2_000
WINDOW_SEED = 20260923
WINDOW_DRAWS = 10_000
RUN_DRAWS = 100_000
REPLICATE_SEED = 20260828
EXPERIMENT_SEED = 20260922
MOST_RUNS_TO_MERGE = 12  # with more, few draws are equal
MOST_WEIGHTS = 50_000_000
MOST_UNDEFINED = 0.05  # of the draws; with more, the rest would misstate the uncertainty

# Window weights [draw, window] to one run's statistics [draw, statistic].
Statistic = Callable[[Floats], Floats]


def make_row(name: str, value: Any, why: str = "", **details: Any) -> Estimate:
    """Make the result row of a statistic. `why` is the reason to give if its value is undefined."""
    if value is None or not np.isfinite(value):
        without_interval = dict.fromkeys(("low", "high", "method", "resampled", "resampled_count"))
        return Estimate(name, None, **{**details, **without_interval, "note": why})
    return Estimate(name, float(value), **details)


def left_out(reason: str) -> Estimate:
    return Estimate(LEFT_OUT, None, note=reason)


def interval(
    draws: Floats,
    origin: Mapping[str, Any],
    percentiles: tuple[float, float] = (2.5, 97.5),
    counts: NDArray[np.intp] | None = None,
) -> dict[str, Any]:
    """Compute a percentile interval from [draw], as the columns of a row.

    `origin` has the columns that say where it comes from. A draw stands for `counts` equal ones.
    """
    counts = np.ones(len(draws), np.intp) if counts is None else counts
    is_defined = np.isfinite(draws)
    total = int(counts.sum())
    kept = int(counts[is_defined].sum())
    undefined = f"undefined in {total - kept:,} of {total:,} draws"
    if kept < (1 - MOST_UNDEFINED) * total:
        return {"note": f"no interval: {undefined}"}
    # numpy's linear percentile, without writing out the repeats.
    order = np.argsort(draws[is_defined])
    values = draws[is_defined][order]
    ends = counts[is_defined][order].cumsum()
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


@dataclass(frozen=True)
class Draws:
    """Weights for runs, or for a single run's windows or items, and the way from them to an interval."""

    weights: Floats  # [distinct draw, unit]. There are none if the units allow no interval.
    unit: str
    method: str = ""  # or without weights, why there are none
    counts: NDArray[np.intp] | None = None  # [distinct draw]: how often it came up

    @property
    def are_few(self) -> bool:
        return are_few(self.weights.shape[1], self.unit)

    def columns(self, value: float, drawn: Floats, *, is_mean: bool) -> dict[str, Any]:
        """Give the columns of a row that hold the 95% interval of a statistic, from its values [draw]."""
        count = self.weights.shape[1]
        origin = {"method": self.method, "resampled": self.unit, "resampled_count": count}
        if len(self.weights) and not self.are_few:
            return interval(drawn, origin, counts=self.counts)
        if not len(self.weights):
            why = self.method
        elif not is_mean:
            why = f"with only {count} {self.unit}, bbp gives intervals for means alone"
        elif not np.isfinite(drawn).all():
            why = f"it is undefined without one of the {self.unit}"
        else:
            reach = float(t_reach(self.variance(drawn), count - 1))
            return {"low": float(value - reach), "high": float(value + reach), **origin}
        return {"note": f"no interval: {why}", "resampled_count": count or None}

    def variance(self, drawn: Floats) -> Floats:
        """Estimate the variance of means from their values [draw, ...]. For few units that is the jackknife's."""
        return np.asarray(drawn.var(0) * (len(drawn) - 1 if self.are_few else 1))


def are_few(count: int, unit: str) -> bool:
    return count < (FEW_RUNS if unit == "runs" else FEW_WINDOWS)


def t_reach(variance: Floats, freedom: float | Floats) -> Floats:
    """Give half the width of Student's 95% interval."""
    from scipy.special import stdtrit

    return np.asarray(stdtrit(freedom, 0.975) * np.sqrt(variance))


def draw_units(
    unit: str, count: int, draws: int, seed: int, generator: np.random.Generator, obstacle: str = ""
) -> Draws:
    """Draw `count` runs, windows or items. `obstacle` says why they allow no interval, if that is known."""
    if obstacle or count < 2:
        return Draws(np.empty((0, count)), unit, obstacle or f"there is only one {unit.removesuffix('s')}")
    if are_few(count, unit):
        return Draws(1 - np.eye(count), unit, f"95% Student's t interval over {count} {unit}")
    method = f"95% interval, {count} {unit} resampled ({draws:,} draws, seed {seed})"
    return Draws(multiplicities(generator, draws, count), unit, method)


def draw_windows(unit: str, count: int, stream: str, options: Options, obstacle: str) -> Draws:
    """Draw a profile's windows or items. Draws with another `stream` are independent of these."""
    draws = options.draws or PROFILE_DRAWS
    seed = options.seed_or(PROFILE_SEED)
    return draw_units(unit, count, draws, seed, domain_generator(seed, stream), obstacle)


class WindowBootstrap:
    """Draws of one domain's windows. Every statistic is [draw, ...], where draw 0 is the sample itself.

    Series that share one are paired. Without windows there is only the sample.
    """

    def __init__(self, series: ProfileSeries, options: Options, stream: str | None = None) -> None:
        """Bootstraps with another `stream`, which by default is the domain, draw independently."""
        count = 0 if series.windows is None else series.windows.totals.shape[-1]
        self.draws = draw_windows(series.unit, count, stream or series.domain, options, series.no_windows)

    def sums(self, series: ProfileSeries, checkpoint: int) -> MetricSums:
        """Give the sums at the checkpoint with this index, as [draw, block]."""
        sample = series.pooled[[checkpoint]]
        if series.windows is None or not len(self.draws.weights):
            return sample
        drawn = series.windows[checkpoint].weighted(self.draws.weights)
        return MetricSums(np.vstack([sample.totals, drawn.totals]), np.vstack([sample.positions, drawn.positions]))

    def row(self, name: str, values: Floats, why: str = "", *, is_mean: bool, **details: Any) -> Estimate:
        """Make the row of a statistic from its values [draw], with their interval. A difference of means is a mean."""
        if len(values) == 1 and len(self.draws.weights):  # of a series that lacks these windows
            return make_row(name, values[0], why, note="no interval: window counts are missing", **details)
        return make_row(name, values[0], why, **self.draws.columns(values[0], values[1:], is_mean=is_mean), **details)

    def block_rows(
        self, name: str, blocks: Sequence[int], values: Floats, why: str = "", *, is_mean: bool, **details: Any
    ) -> list[Estimate]:
        """Make a row for each block from values [draw, block]."""
        if len(values) == 1 or self.draws.are_few or not np.isfinite(values).all():
            by_block = zip(blocks, values.T, strict=True)
            return [self.row(name, column, why, is_mean=is_mean, block=x, **details) for x, column in by_block]
        first = self.row(name, values[:, 0], is_mean=is_mean, **details)
        lows, highs = np.percentile(values[1:], (2.5, 97.5), axis=0).tolist()  # far quicker than one by one
        return [
            replace(first, estimate=value, low=low, high=high, block=block)
            for block, value, low, high in zip(blocks, values[0].tolist(), lows, highs, strict=True)
        ]


class Halves:
    """Random splits of a series's windows into two equal halves. With an odd number, one sits out."""

    def __init__(self, series: ProfileSeries, options: Options) -> None:
        self._series = series
        seed = options.seed_or(PROFILE_SEED)
        self.method = f"{options.splits:,} splits of the windows into halves (seed {seed})"
        self._weights = []
        if series.windows and not series.no_windows:
            windows = series.windows.totals.shape[-1]
            _require_size(options.splits, windows)
            order = domain_generator(seed, series.domain).random((options.splits, windows)).argsort(1)
            self._weights = [(order // (windows // 2) == half).astype(np.float64) for half in (0, 1)]

    def at(self, checkpoint: int) -> list[MetricSums]:
        """Give each half's sums [split, block] at a checkpoint. They are undefined without windows."""
        if self._series.windows is None or not self._weights:
            undefined = np.full((1, len(self._series.blocks)), np.nan)
            return [MetricSums(undefined, undefined)] * 2
        return [self._series.windows[checkpoint].weighted(weights) for weights in self._weights]

    def row(self, name: str, draws: Floats, why: str, *, median: bool = False, **details: Any) -> Estimate:
        """Make the row of a statistic from its values [split]: their mean, or their median with percentiles."""
        defined = draws[np.isfinite(draws)]
        if len(defined) < (1 - MOST_UNDEFINED) * len(draws):
            return make_row(name, None, self._series.no_windows or why, **details)
        if not median:
            return make_row(name, defined.mean(), method=f"mean over {self.method}", **details)
        if are_few(count := self._weights[0].shape[1], self._series.unit):
            note = f"no percentiles: {count} {self._series.unit} are too few"
            return make_row(name, np.median(defined), method=f"median over {self.method}", note=note, **details)
        spread = interval(draws, {"method": f"median and 5th to 95th percentile over {self.method}"}, (5, 95))
        return make_row(name, np.median(defined), **spread, **details)


@lru_cache(maxsize=4)
def run_draws(runs: int, draws: int, seed: int) -> Draws:
    drawn = draw_units("runs", runs, draws, seed, np.random.default_rng(seed))
    if drawn.are_few or runs > MOST_RUNS_TO_MERGE:
        return drawn
    codes = drawn.weights.astype(np.int64) @ (runs + 1) ** np.arange(runs)
    _, distinct, counts = np.unique(codes, return_index=True, return_counts=True)
    return replace(drawn, weights=drawn.weights[distinct], counts=counts)


def window_draws(options: Options, groups: NDArray[np.int64], obstacle: str, unit: str = "windows") -> Draws:
    """Draw a single run's windows. `groups` is [window], and each group is resampled within itself."""
    draws = options.draws or min(WINDOW_DRAWS, MOST_WEIGHTS // len(groups))
    seed = options.seed_or(WINDOW_SEED)
    sizes = np.unique(groups, return_counts=True)[1]
    obstacle = obstacle or ("there is only one window to resample" if sizes.min() < 2 else "")
    drawn = draw_units(unit, len(groups), draws, seed, np.random.default_rng(seed), obstacle)
    if len(sizes) > 1 and not obstacle and not drawn.are_few:
        generator = np.random.default_rng(seed)
        for group, size in zip(np.unique(groups), sizes, strict=True):
            drawn.weights[:, groups == group] = multiplicities(generator, draws, int(size))
    return drawn


@dataclass(frozen=True)
class Estimates:
    """Several statistics, each with its resampled values."""

    values: Floats  # [statistic]
    per_run: Floats  # [run, statistic]
    resampled: Floats  # [distinct draw, statistic]
    draws: Draws
    are_means: bool

    def row(self, index: int, name: str, why: str, **details: Any) -> Estimate:
        spread = self.draws.columns(self.values[index], self.resampled[:, index], is_mean=self.are_means)
        return make_row(name, self.values[index], why, **spread, **details)


def over_runs(
    statistics: Sequence[Statistic],
    windows: int,
    options: Options,
    seed: int,
    obstacle: str = "",
    *,
    are_means: bool = True,
    unit: str = "windows",
) -> Estimates:
    """Average each run's statistics, and resample the runs. With only one run, its windows are resampled.

    `obstacle` says why those windows allow no interval, and `are_means` whether the statistics are means over them.
    """
    per_run = np.concatenate([statistic(np.ones((1, windows))) for statistic in statistics])
    if len(statistics) > 1:
        draws = run_draws(len(statistics), options.draws or RUN_DRAWS, options.seed_or(seed))
        resampled = draws.weights @ per_run / draws.weights[0].sum()
    else:
        draws = window_draws(options, np.zeros(windows, np.int64), obstacle, unit)
        pieces = np.array_split(draws.weights, len(draws.weights) // 2000 + 1)
        resampled = np.concatenate([per_run[:0], *(statistics[0](piece) for piece in pieces if len(piece))])
    return Estimates(per_run.mean(0), per_run, resampled, draws, are_means or len(statistics) > 1)


def window_means(table: Floats, obstacle: str, unit: str = "windows") -> Estimates:
    """Estimate the mean of each column of [window, column], by resampling the windows."""

    def means(weights: Floats) -> Floats:
        return np.asarray(weights @ table / weights[0].sum())

    return over_runs([means], len(table), Options(), WINDOW_SEED, obstacle, unit=unit)


def over_pairs(
    statistics: Sequence[Statistic],
    pairs: Sequence[Pair],
    options: Options,
    *,
    seed: int = EXPERIMENT_SEED,
    are_means: bool = True,
) -> Estimates:
    """Do as `over_runs` does, for a statistic of each run's pair of checkpoints."""
    return over_runs(statistics, len(pairs[0].seed_index), options, seed, pairs[0].no_windows, are_means=are_means)


def mean_statistic(sums: MetricSums) -> Statistic:
    """Make the statistic of sums [2, statistic, window] that gives final less early, then early, then final."""

    def statistic(weights: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # no positions: undefined
            early, final = (sums[index].weighted(weights).means for index in (0, 1))
        return np.concatenate([final - early, early, final], axis=1)

    return statistic
