"""The difference between two profiles on one text: its statistics, and those in sentences and a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from bbp.analyses.declaration import Unit
from bbp.analyses.phrases import QUANTITIES, RHO, Quantity, amount, counted, listed, named_blocks, sign
from bbp.analyses.tables.formats import Table, from_columns
from bbp.analyses.tables.results import format_estimate, format_value
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.profiles import Floats, MetricSums, ProfileSeries
from bbp.stats.ranks import CONSTANT, spearman
from bbp.stats.resampling import WindowBootstrap, make_row
from bbp.stats.testing import holm, welch

LEVEL = 0.05  # of the corrected p-value, below which a block gets a star


@dataclass(frozen=True)
class Side:
    """One of the two things that are compared: a series with one checkpoint, for each of its runs."""

    name: str
    trajectory: str
    n_blocks: int
    runs: Sequence[ProfileSeries]

    @cached_property
    def series(self) -> ProfileSeries:
        """The runs together, which share their windows."""
        poorest = min(self.runs, key=lambda series: series.windows is not None)
        windows = poorest.windows and _summed([x.windows for x in self.runs if x.windows])
        return replace(poorest, pooled=_summed([x.pooled for x in self.runs]), windows=windows)

    @property
    def depths(self) -> Floats:
        return np.array([block / (self.n_blocks - 1) for block in self.series.blocks])

    def at_depths(self, means: Floats, grid: "Side") -> Floats:
        """Interpolate means [draw or run, block] linearly, at the relative depths of the grid's blocks."""
        return np.array([np.interp(grid.depths, self.depths, profile) for profile in means])


def _summed(parts: Sequence[MetricSums]) -> MetricSums:
    return reduce(lambda x, y: MetricSums(x.totals + y.totals, x.positions + y.positions), parts)


def shallower(a: Side, b: Side) -> Side:
    """Give the side with fewer blocks, at whose depths the two are compared."""
    return b if b.n_blocks < a.n_blocks else a


def are_replicated(a: Side, b: Side) -> bool:
    return len(a.runs) > 1 and len(b.runs) > 1


def are_same_runs(a: Side, b: Side) -> bool:
    return a.trajectory == b.trajectory and [x.run for x in a.runs] == [x.run for x in b.runs]


def difference(a: Side, b: Side, options: Options, *, is_paired: bool) -> list[Estimate]:
    """Compute B minus A: its mean, the rank correlation, each block's, and then both sides' responses.

    The unit is the run if both sides have several, and otherwise the window. `is_paired` says that both hold the same
    windows in the same order.
    """
    rows = _over_runs(a, b) if are_replicated(a, b) else _over_windows(a, b, options, is_paired)
    return [replace(row, metric=a.series.metric) for row in rows]


def _with_mean(table: Floats) -> Floats:
    """Put the mean over blocks before the columns of [row, block]."""
    return np.column_stack([table.mean(1), table])


def _p_values(blocks: Sequence[int], p_values: Floats) -> Iterator[Estimate]:
    return (make_row("corrected_p_value", p, block=block) for block, p in zip(blocks, holm(p_values), strict=True))


def _over_runs(a: Side, b: Side) -> Iterator[Estimate]:
    grid = shallower(a, b)
    profiles = [np.concatenate([x.profiles for x in side.runs]) for side in (a, b)]  # each [run, block]
    one, other = (_with_mean(side.at_depths(x, grid)) for side, x in zip((a, b), profiles, strict=True))
    change = other.mean(0) - one.mean(0)
    tables = [one, other]
    method = f"95% Welch's t interval over the runs, of which A has {len(one)} and B has {len(other)}"
    if are_same_runs(a, b):
        tables = [other - one]
        method = f"95% Student's t interval over {len(one)} runs, each paired with itself"
    reaches, p_values = welch(change, [x.var(0, ddof=1) / len(x) for x in tables], list(map(len, tables)))
    mean, *by_block = (
        make_row("difference", x, low=x - reach, high=x + reach, block=block, method=method, resampled="runs")
        for block, x, reach in zip((None, *grid.series.blocks), change.tolist(), reaches.tolist(), strict=True)
    )
    yield replace(mean, name="mean_difference")
    yield make_row("rho", spearman(one.mean(0)[1:], other.mean(0)[1:]), CONSTANT)
    yield from by_block
    yield from _p_values(grid.series.blocks, p_values[1:])
    for part, side, table in zip("AB", (a, b), profiles, strict=True):
        for block, value in zip(side.series.blocks, table.mean(0), strict=True):
            yield make_row("response", value, block=block, part=part)


def _over_windows(a: Side, b: Side, options: Options, is_paired: bool) -> Iterator[Estimate]:
    first = WindowBootstrap(a.series, options)
    draws = [first, first if is_paired else WindowBootstrap(b.series, options, "unpaired")]
    means = [drawn.sums(side.series, 0).means for drawn, side in zip(draws, (a, b), strict=True)]
    grid = shallower(a, b)
    one, other = (side.at_depths(values, grid) for values, side in zip(means, (a, b), strict=True))
    poorer = min(draws, key=lambda x: len(x.draws.weights))  # which decides on the intervals
    count = min(len(one), len(other))
    change = other[:count] - one[:count]
    rows = [
        poorer.row("mean_difference", change.mean(1), is_mean=True),
        poorer.row("rho", spearman(one[:count], other[:count]), CONSTANT, is_mean=False),
        *poorer.block_rows("difference", grid.series.blocks, change, is_mean=True),
    ]
    if count > 1:
        tables = list(zip(draws, [change] if is_paired else [one, other], strict=False))
        variances = [x.draws.variance(_with_mean(table)[1:]) for x, table in tables]
        reaches, p_values = welch(_with_mean(change)[0], variances, [x.draws.weights.shape[1] for x, _ in tables])
        if not is_paired:
            method = "95% interval, each side's windows resampled on their own"
            if poorer.draws.are_few:
                method = "95% Welch's t interval, each side over its own windows"
                for index, reach in zip((0, *range(2, len(rows))), reaches.tolist(), strict=True):
                    middle = rows[index].estimate or 0
                    rows[index] = replace(rows[index], low=middle - reach, high=middle + reach)
            rows = [replace(x, method=x.method and method) for x in rows]
        if are_same_runs(a, b):  # between two runs, a test of the text alone would star what any two seeds show
            rows += _p_values(grid.series.blocks, p_values[1:])
    yield from rows
    for part, side, drawn, values in zip("AB", (a, b), draws, means, strict=True):
        yield from drawn.block_rows("response", side.series.blocks, values, is_mean=True, part=part)


@dataclass(frozen=True)
class Difference:
    """How two profiles on one text differ, as rows, sentences and a table."""

    a: Side
    b: Side
    shared_windows: int  # those that both sides were measured on; 0 if the comparison is not paired
    rows: Rows  # as `difference` gives them
    notes: tuple[str, ...]
    updates: Rows = ()  # each block's difference in update size, which other blocks move less than a response
    loss: Rows = ()  # the difference in the intact loss, if that is known

    @property
    def text(self) -> str:
        return " and ".join(dict.fromkeys((self.a.series.domain, self.b.series.domain)))

    @property
    def starred(self) -> list[int | None]:
        return [row.block for row in select(self.rows, "corrected_p_value") if (row.estimate or 0) < LEVEL]

    def records(self) -> Iterator[dict[str, Any]]:
        about = {"a": self.a.name, "b": self.b.name, "domain": self.text}
        counts = {"shared_windows": self.shared_windows, "runs_in_a": len(self.a.runs), "runs_in_b": len(self.b.runs)}
        columns = ("name", "estimate", "low", "high", "block", "part", "method", "note")
        updates = (replace(row, name="update_size_difference") for row in self.updates)
        for row in (*self.rows, *updates, *(replace(row, name="loss_difference") for row in self.loss)):
            yield {**about, "metric": self.a.series.metric, **{name: getattr(row, name) for name in columns}, **counts}

    def sentences(self) -> Iterator[str]:
        quantity = QUANTITIES[self.a.series.metric]
        mean, rho, *_ = self.rows
        if are_replicated(self.a, self.b):
            yield self._verdict()
            steps = sorted(
                {
                    x.checkpoints[0].step
                    for side in (self.a, self.b)
                    for x in side.runs
                    if x.checkpoints[0].has_true_step
                }
            )
            if len(steps) > 1 and not are_same_runs(self.a, self.b):
                yield f"But the runs are at different steps ({listed(steps)}), which can itself make a difference."
        elif not are_same_runs(self.a, self.b):
            single = " and one in ".join(
                name for name, side in zip("AB", (self.a, self.b), strict=True) if len(side.runs) == 1
            )
            yield f"Nothing follows about the recipes, because there is only one run in {single}."
            yield "Two seeds of one recipe can differ as much, and the intervals cover only the choice of text."
        yield from (_compared("intact loss", row, QUANTITIES["intact_nll"]) for row in self.loss)
        yield _compared(f"mean {quantity.name}", mean, quantity)
        if rho.estimate is None:
            yield f"The rankings of the blocks cannot be compared, because {rho.note}."
        else:
            yield f"The two rankings of the blocks correlate at {amount(rho, RHO)}."
        by_block = select(self.rows, "difference")
        if largest := _largest([x for x in by_block if x.block in self.starred] or by_block):
            which = "Of the blocks that clearly differ, block" if len(self.starred) > 1 else "Block"
            how = "differs" if len(self.starred) == 1 else "differs most,"
            yield f"{which} {largest.block}'s response {how} by {amount(largest, quantity.difference())}."
            tested = [x.block for x in select(self.rows, "corrected_p_value")]
            if doubtful := [x.block for x in by_block if sign(x) and x.block in tested and x.block not in self.starred]:
                yield f"At {named_blocks(doubtful, 6)} the interval excludes zero, but among so many that may be luck."
            yield "A response also moves when other blocks change, so that need not be the block that changed."
        if largest := _largest(self.updates):
            yield f"The size of what a block adds (its update) differs most at block {largest.block}."

    def _verdict(self) -> str:
        """Say whether two sides with several runs differ beyond chance."""
        chance = "chance explains" if are_same_runs(self.a, self.b) else "seeds do"
        found = ["in the intact loss" for row in self.loss if sign(row)]
        found += [f"at {named_blocks(self.starred, 12)}"] * bool(self.starred)
        if not found:
            subject = "Neither the intact loss nor any" if self.loss else "No"
            return f"{subject} single block is shown to differ by more than {chance}."
        but = "" if self.starred else ", though that is not shown for any one block"
        return f"A and B differ by more than {chance}: {' and '.join(found)}{but}."

    def table(self) -> Table:
        grid = shallower(self.a, self.b)
        metric = grid.series.metric
        columns = {"block": [str(block) for block in grid.series.blocks]}
        if self.a.n_blocks != self.b.n_blocks:
            columns["depth"] = [f"{depth:.2f}" for depth in grid.depths]
        for part, side in (("A", self.a), ("B", self.b)):
            [levels] = side.at_depths(side.series.profiles, grid)
            columns[part] = [format_value(level, Unit.METRIC, metric) for level in levels]
        columns["B minus A"] = [format_estimate(row, Unit.CHANGE) for row in select(self.rows, "difference")]
        if self.starred:
            columns[""] = ["*" if block in self.starred else "" for block in grid.series.blocks]
        if self.updates:
            columns["update size, B minus A"] = [f"{row.estimate:+z.3f}" for row in self.updates]
        return from_columns(columns, self.title, list(self._footnotes()))

    @property
    def title(self) -> str:
        return (
            f"{QUANTITIES[self.a.series.metric].label} on {self.text}. A is {_name(self.a)}, and B is {_name(self.b)}."
        )

    def _footnotes(self) -> Iterator[str]:
        first = select(self.rows, "difference")[0]
        update = " An update's size is its RMS over that of the residual stream." if self.updates else ""
        yield f"Differences are in {QUANTITIES[self.a.series.metric].difference().unit}.{update}"
        pairing = f", paired on the {counted(self.shared_windows, 'window')} that both share"
        pairing *= self.shared_windows > 0 and not are_replicated(self.a, self.b)
        yield f"Brackets: {first.method}{pairing}." if first.method else f"There is {first.note}."
        if self.starred:
            yield "A * marks a difference that is significant at 5%, after Holm's correction for the number of blocks."
        if self.a.n_blocks != self.b.n_blocks:
            numbered, other = "AB" if shallower(self.a, self.b) is self.a else "BA"
            yield (
                f"A has {self.a.n_blocks} blocks and B has {self.b.n_blocks}. The block numbers are {numbered}'s, and"
                f" {other} is interpolated at the same relative depth."
            )
        yield from self.notes


def _compared(subject: str, row: Estimate, quantity: Quantity) -> str:
    verdicts = {1: "is higher in B", -1: "is lower in B", 0: "does not clearly differ"}
    size = f"B minus A is {amount(row, quantity.difference())}"
    return f"In {subject}, {size}." if (way := sign(row)) is None else f"The {subject} {verdicts[way]}: {size}."


def _largest(rows: Rows) -> Estimate | None:
    """Give the row that is furthest from zero, if any is not zero."""
    return max((row for row in rows if row.estimate), key=lambda row: abs(row.estimate or 0), default=None)


def _name(side: Side) -> str:
    """Name a side. A single model is its own checkpoint, which need not be named twice."""
    name = side.trajectory if side.name == f"{side.trajectory}@{side.trajectory}" else side.name
    return name if len(side.runs) == 1 else f"{name} ({len(side.runs)} runs)"
