"""How do two profiles differ? They may come from two checkpoints, two runs or two models."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bbp.analyses.checkpoint_names import resolve, run_name
from bbp.analyses.declaration import Unit
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import LARGE, Layout, Page
from bbp.analyses.figures.style import shorten, styled
from bbp.analyses.phrases import QUANTITIES, RHO, Quantity, amount, counted, listed, sign
from bbp.analyses.runner import Selection
from bbp.analyses.tables.formats import Table, from_columns
from bbp.analyses.tables.results import format_estimate, format_value
from bbp.core.errors import BbpError
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.interventions import PARTS, Intervention
from bbp.core.metrics import COLLAPSED_FROM, METRICS
from bbp.core.profiles import Floats, MetricSums, ProfileSeries
from bbp.stats.ranks import CONSTANT, divide, spearman
from bbp.stats.resampling import WindowBootstrap, t_reach
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.pairs import window_identities
from bbp.store.profiles import read_profiles


@dataclass(frozen=True)
class Side:
    """One of the two profiles. Its series has one checkpoint."""

    name: str
    trajectory: str
    n_blocks: int
    series: ProfileSeries

    @property
    def depths(self) -> Floats:
        return np.array([block / (self.n_blocks - 1) for block in self.series.blocks])


def shallower(a: Side, b: Side) -> Side:
    """Give the side with fewer blocks, at whose depths the two are compared."""
    return b if b.n_blocks < a.n_blocks else a


def difference(a: Side, b: Side, options: Options, *, is_paired: bool) -> Iterator[Estimate]:
    """Compute B minus A: its mean, the rank correlation, each block's, and then both sides' responses.

    `is_paired` says that both hold the same windows in the same order. The deeper model's profile is
    interpolated linearly at the relative depths of the other's blocks.
    """
    first = WindowBootstrap(a.series, options)
    draws = [first, first if is_paired else WindowBootstrap(b.series, options, "unpaired")]
    means = [drawn.sums(side.series, 0).means for drawn, side in zip(draws, (a, b), strict=True)]
    grid = shallower(a, b)
    one, other = (_at_depths(values, side, grid) for values, side in zip(means, (a, b), strict=True))
    poorer = min(draws, key=lambda x: len(x.draws.weights))  # which decides on the intervals
    count = min(len(one), len(other))
    change = other[:count] - one[:count]
    rows = [
        poorer.row("mean_difference", change.mean(1), is_mean=True),
        poorer.row("rho", spearman(one[:count], other[:count]), CONSTANT, is_mean=False),
        *poorer.block_rows("difference", grid.series.blocks, change, is_mean=True),
    ]
    if not is_paired and count > 1:
        method = "95% interval, each side's windows resampled on their own"
        if poorer.draws.are_few:
            method = "95% Welch's t interval, each side over its own windows"
            reaches = _welch_reaches(draws, (one, other))
            for index, reach in zip((0, *range(2, len(rows))), reaches.tolist(), strict=True):
                middle = rows[index].estimate or 0
                rows[index] = replace(rows[index], low=middle - reach, high=middle + reach)
        rows = [replace(x, method=x.method and method) for x in rows]
    yield from (replace(row, metric=a.series.metric) for row in rows)
    for part, side, drawn, values in zip("AB", (a, b), draws, means, strict=True):
        yield from drawn.block_rows("response", side.series.blocks, values, is_mean=True, part=part)


def _welch_reaches(draws: Sequence[WindowBootstrap], sides: Sequence[Floats]) -> Floats:
    """Give half the width of Welch's interval, for the mean and then each block. `sides` are each [draw, block]."""
    tables = (np.column_stack([means.mean(1), means])[1:] for means in sides)
    variances = np.array([x.draws.variance(table) for x, table in zip(draws, tables, strict=True)])
    freedoms = np.array([[x.draws.weights.shape[1] - 1] for x in draws])
    freedom = divide(variances.sum(0) ** 2, (variances**2 / freedoms).sum(0))
    return t_reach(variances.sum(0), np.nan_to_num(freedom, nan=1))


def _at_depths(means: Floats, side: Side, grid: Side) -> Floats:
    """Interpolate a side's means [draw, block] at the depths of the grid's blocks."""
    return np.array([np.interp(grid.depths, side.depths, profile) for profile in means])


@dataclass(frozen=True)
class Difference:
    """How two profiles on one text differ, as rows, sentences and a table."""

    a: Side
    b: Side
    shared_windows: int  # those that both sides were measured on; 0 if the comparison is not paired
    rows: Rows  # as `difference` gives them
    notes: tuple[str, ...]
    updates: Rows = ()  # each block's difference in update size, which other blocks move less than a response

    @property
    def text(self) -> str:
        return " and ".join(dict.fromkeys((self.a.series.domain, self.b.series.domain)))

    def records(self) -> Iterator[dict[str, Any]]:
        about = {"a": self.a.name, "b": self.b.name, "domain": self.text, "metric": self.a.series.metric}
        columns = ("name", "estimate", "low", "high", "block", "part", "method", "note")
        for row in (*self.rows, *(replace(row, name="update_size_difference") for row in self.updates)):
            yield {**about, **{name: getattr(row, name) for name in columns}, "shared_windows": self.shared_windows}

    def sentences(self) -> Iterator[str]:
        quantity = QUANTITIES[self.a.series.metric]
        mean, rho, *_ = self.rows
        verdicts = {1: "is higher in B", -1: "is lower in B", 0: "does not clearly differ"}
        size = f"B minus A is {_change(mean, quantity)}"
        if (direction := sign(mean)) is None:
            yield f"In mean {quantity.name}, {size}."
        else:
            yield f"The mean {quantity.name} {verdicts[direction]}: {size}."
        if rho.estimate is None:
            yield f"The rankings of the blocks cannot be compared, because {rho.note}."
        else:
            yield f"The two rankings of the blocks correlate at {amount([rho], RHO)}."
        if largest := _largest(select(self.rows, "difference")):
            yield f"Block {largest.block}'s response differs most, by {_change(largest, quantity)}."
            yield "A response also moves when other blocks change, so that need not be the block that changed."
        if largest := _largest(self.updates):
            yield f"The size of what a block adds (its update) differs most at block {largest.block}."

    def table(self) -> Table:
        grid = shallower(self.a, self.b)
        metric = grid.series.metric
        columns = {"block": [str(block) for block in grid.series.blocks]}
        if self.a.n_blocks != self.b.n_blocks:
            columns["depth"] = [f"{depth:.2f}" for depth in grid.depths]
        for part, side in (("A", self.a), ("B", self.b)):
            [levels] = _at_depths(side.series.profiles, side, grid)
            columns[part] = [format_value(level, Unit.METRIC, metric) for level in levels]
        columns["B minus A"] = [format_estimate(row, Unit.CHANGE) for row in select(self.rows, "difference")]
        columns[""] = ["*" if sign(row) else "" for row in select(self.rows, "difference")]
        if self.updates:
            columns["update size, B minus A"] = [f"{row.estimate:+z.4f}" for row in self.updates]
        title = f"{QUANTITIES[metric].label} on {self.text}. A is {_name(self.a)}, and B is {_name(self.b)}."
        return from_columns(columns, title, list(self._footnotes()))

    def _footnotes(self) -> Iterator[str]:
        first = select(self.rows, "difference")[0]
        update = " An update's size is its RMS over that of the residual stream." if self.updates else ""
        yield f"Differences are in {QUANTITIES[self.a.series.metric].difference().unit}.{update}"
        if first.method:
            pairing = f", paired on the {counted(self.shared_windows, 'window')} that both share"
            yield f"Brackets: {first.method}{pairing if self.shared_windows else ''}."
            yield "A * marks an interval that excludes zero, as one in twenty does by chance."
        else:
            yield f"There is {first.note}."
        if self.a.n_blocks != self.b.n_blocks:
            numbered, other = "AB" if shallower(self.a, self.b) is self.a else "BA"
            yield (
                f"A has {self.a.n_blocks} blocks and B has {self.b.n_blocks}. The block numbers are {numbered}'s, and"
                f" {other} is interpolated at the same relative depth."
            )
        yield from self.notes


def _largest(rows: Rows) -> Estimate | None:
    """Give the row that is furthest from zero, if any is not zero."""
    return max((row for row in rows if row.estimate), key=lambda row: abs(row.estimate or 0), default=None)


def _name(side: Side) -> str:
    """Name a side. A single model is its own checkpoint, which need not be named twice."""
    return side.trajectory if side.name == f"{side.trajectory}@{side.trajectory}" else side.name


def _change(row: Estimate, quantity: Quantity) -> str:
    """Write a change and its interval with the same decimals, which give the largest of them three digits."""
    change = quantity.difference()
    largest = change.factor * max(abs(x or 0) for x in (row.estimate, row.low, row.high))
    if largest > 0:
        change = replace(change, decimals=max(0, 2 - int(np.floor(np.log10(largest)))))
    return amount([row], change)


@dataclass(frozen=True)
class _CheckpointProfiles:
    """One checkpoint's profile on each domain."""

    name: str
    trajectory: catalog.Trajectory
    by_domain: dict[str, ProfileSeries]
    updates: dict[str, ProfileSeries]
    has_collapsed: bool


def differences(
    db: Database, a: str, b: str, selection: Selection, domains: Sequence[str], options: Options
) -> list[Difference]:
    """Compare the checkpoints or runs that `a` and `b` name, on each text that both have."""
    one, other = (_find(db, text, selection) for text in (a, b))
    if one.name == other.name:
        raise BbpError(f"Both {a} and {b} mean {one.name}. Name two checkpoints, as in RUN@CHECKPOINT.")
    windows = [{x: window_identities(db, side.trajectory, x) for x in side.by_domain} for side in (one, other)]
    pairs = [(x, y) for x in one.by_domain for y in other.by_domain if x == y or windows[0][x] == windows[1][y] != []]
    pairs = [(x, y) for x, y in pairs if x == y or (x, x) not in pairs]
    if not pairs and len(one.by_domain) == len(other.by_domain) == 1:
        pairs = list(zip(one.by_domain, other.by_domain, strict=True))
    if not pairs:
        raise BbpError(
            f"{one.name} has {listed(one.by_domain)}, and {other.name} has {listed(other.by_domain)}."
            " Evaluate both on the same text."
        )
    if unknown := set(domains) - {name for pair in pairs for name in pair}:
        raise BbpError(f"No domain {min(unknown)!r} that both have. Choose from: {', '.join(x for x, _ in pairs)}.")
    chosen = [(x, y) for x, y in pairs if not domains or x in domains or y in domains]
    return [_compare((one, other), (x, y), (windows[0][x], windows[1][y]), options) for x, y in chosen]


def _compare(
    sides: tuple[_CheckpointProfiles, _CheckpointProfiles],
    domains: tuple[str, str],
    windows: tuple[list[Hashable], list[Hashable]],
    options: Options,
) -> Difference:
    series = [side.by_domain[domain] for side, domain in zip(sides, domains, strict=True)]
    is_same = windows[0] == windows[1] != []
    shared = windows[0] if is_same else [x for x in dict.fromkeys(windows[0]) if x in windows[1]]
    is_paired = len(shared) > 1 and all(x.windows for x in series)
    series += [side.updates[domain] for side, domain in zip(sides, domains, strict=True) if domain in side.updates]
    notes = [f"{x.name} has collapsed, so its responses say nothing of its blocks." for x in sides if x.has_collapsed]
    if is_paired and not is_same:
        series = [_on_windows(x, [held.index(w) for w in shared]) for x, held in zip(series, 2 * windows, strict=False)]
        if len(shared) < max(map(len, windows)):
            notes.append(f"Both profiles use only the {counted(len(shared), 'window')} that they share.")
    if not is_paired and not is_same and (sides[0].trajectory, domains[0]) != (sides[1].trajectory, domains[1]):
        notes.append("The two are not known to share their windows, so part of a difference may come from the text.")
    notes += dict.fromkeys(side.trajectory.note for side in sides if side.trajectory.note)
    a, b, *sizes = (
        Side(x.name, x.trajectory.name, x.trajectory.blocks, y) for x, y in zip(2 * sides, series, strict=False)
    )
    updates = (
        select(difference(sizes[0], sizes[1], options, is_paired=is_paired), "difference") if len(sizes) == 2 else []
    )
    rows = list(difference(a, b, options, is_paired=is_paired))
    return Difference(a, b, len(shared) if is_paired else 0, rows, tuple(notes), updates)


def _on_windows(series: ProfileSeries, chosen: list[int]) -> ProfileSeries:
    assert series.windows is not None
    totals = series.windows.totals[..., chosen]
    positions = series.windows.positions[..., chosen]
    return replace(series, pooled=MetricSums(totals.sum(-1), positions.sum(-1)), windows=MetricSums(totals, positions))


def _find(db: Database, text: str, selection: Selection) -> _CheckpointProfiles:
    """Read the profiles of the checkpoint that the text names. A run stands for its last whole profile."""
    trajectory, checkpoints = resolve(db, text, selection.trajectory)
    metric = selection.metric or METRICS[0]
    run = checkpoints[0].run
    others = {x.name for x in catalog.checkpoints(db, trajectory, run)} - {x.name for x in checkpoints}
    stored = read_profiles(db, trajectory, selection.intervention, run=run, without=others)
    series = [x.by_metric[metric] for x in stored if metric in x.by_metric]
    if not series:
        raise BbpError(f"{text} has no whole profile of {selection.intervention} in {metric}. See bbp status.")
    last = max((x.checkpoints[-1] for x in series), key=lambda checkpoint: checkpoint.order)

    def at_last(name: str) -> dict[str, ProfileSeries]:
        found = (x.by_metric[name] for x in stored if name in x.by_metric)
        return {x.domain: x.at([last.order]) for x in found if last in x.checkpoints}

    has_collapsed = any(x.profiles[0, 0] >= COLLAPSED_FROM for x in at_last("top_token_share").values())
    updates = at_last("r_nat") if metric != "r_nat" and selection.intervention.name in ("bypass", *PARTS) else {}
    name = f"{run_name(db, trajectory, run)}@{last.name}"
    return _CheckpointProfiles(name, trajectory, at_last(metric), updates, has_collapsed)


DEPTH = Quantity("relative depth", "0 is the first block, 1 the last")


def overlay(differences: Sequence[Difference], intervention: Intervention, layout: Layout) -> Page:
    """Draw both profiles and their difference, with a row of panels for each text."""
    with styled():
        page = Page("Two profiles and their difference", 2, LARGE, layout, len(differences))
        for difference in differences:
            _draw(difference, intervention, page)
        return page.finish()


def _draw(difference: Difference, intervention: Intervention, page: Page) -> None:
    sides = difference.a, difference.b
    metric = difference.a.series.metric
    data = FigureData(
        difference.text, " ".join(difference.notes), None, None, metric, intervention, difference.rows, []
    )
    profiles = page.panel(data)
    change = page.panel(data, "B minus A")
    grid = shallower(*sides)
    by_depth = sides[0].n_blocks != sides[1].n_blocks
    for index, (part, side, name) in enumerate(zip("AB", sides, shorten([x.name for x in sides], 40), strict=True)):
        places = side.depths if by_depth else side.series.blocks
        profiles.points(places, data.find("response", part=part), f"{part}: {name}", index, join=True)
    change.points(grid.depths if by_depth else grid.series.blocks, data.find("difference"), series=2)
    for panel, quantity in ((profiles, QUANTITIES[metric]), (change, QUANTITIES[metric].difference("difference"))):
        panel.from_zero(quantity)
        if by_depth:
            panel.measure("x", DEPTH, (0, 1))
        else:
            panel.whole_numbers(intervention.axis_label, grid.series.blocks)
