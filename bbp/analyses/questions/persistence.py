"""Does the ordering of blocks last through training?

The statistics are those of Tao, Cheng and Xie (arXiv:2610.01165), except for the split-half correlation.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, takewhile
from math import sqrt
from statistics import median
from typing import Any

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS, GREY, SIZE
from bbp.analyses.phrases import (
    QUANTITIES,
    RHO,
    Quantity,
    among,
    amount,
    checkpoint_labels,
    counted,
    defined,
    estimates,
    sign,
    varying,
)
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.results import format_estimate, table_by_place
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import correlate, divide, spearman, unit_ranks, why_unranked
from bbp.stats.resampling import Halves, make_row

MOST_PAIRED = 300  # checkpoints, of which every pair gets a row
CHANGE_AND_ORDER_LABELS = {
    "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
    "adjacent_rho": Label("Rank correlation of neighbouring checkpoints", Unit.CORRELATION),
    "endpoint_rho": Label("Rank correlation of the first and last checkpoints", Unit.CORRELATION),
}


def persistence(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Correlate the blocks' order between checkpoints, and between halves of the windows to show the noise."""
    names = [checkpoint.name for checkpoint in series.checkpoints]
    ranks = unit_ranks(series.profiles)
    by_lag = [correlate(ranks[:-lag], ranks[lag:]).mean() for lag in range(1, len(names))]
    at_ends = series.why_undefined(why_unranked(series, (0, -1)))
    anywhere = why_unranked(series, range(len(names)))
    yield make_row("endpoint_change", series.delta.mean(), at_ends)
    yield make_row("adjacent_rho", by_lag[0] if by_lag else None, series.why_undefined(anywhere))
    yield make_row("endpoint_rho", series.if_several(correlate(ranks[0], ranks[-1])), at_ends)

    halves = Halves(series, options)
    split_half = [spearman(*(half.means for half in halves.at(index))) for index in range(len(names))]
    yield halves.row("split_half_rho", np.mean(split_half, axis=0), anywhere)
    yield from _affine_fit(series, at_ends)
    for index, draws in enumerate(split_half):
        yield halves.row("checkpoint_split_half_rho", draws, why_unranked(series, [index]), checkpoint=names[index])
    for lag, value in enumerate(by_lag, 1):
        yield make_row("lag_rho", value, anywhere, lag=lag)
    yield from _pairs(series, ranks)


def _pairs(series: ProfileSeries, ranks: Floats) -> Iterator[Estimate]:
    count = len(series.checkpoints)
    chosen = np.linspace(0, count - 1, min(count, MOST_PAIRED)).round().astype(int).tolist()
    note = f"pairs of {MOST_PAIRED} evenly spaced checkpoints of the {count:,}" if count > MOST_PAIRED else None
    rho = correlate(ranks[chosen, None], ranks[None, chosen]).ravel()
    for (i, j), value in zip(product(chosen, chosen), rho, strict=True):
        why = why_unranked(series, (i, j)) if np.isnan(value) else ""
        yield make_row(
            "rho", value, why, checkpoint=series.checkpoints[i].name, versus=series.checkpoints[j].name, note=note
        )


def _centred(profile: Floats) -> Floats:
    # The mean of equal numbers need not equal them, which would leave a variance of rounding errors.
    return np.zeros_like(profile) if np.ptp(profile) == 0 else profile - profile.mean()


def _affine_fit(series: ProfileSeries, why: str) -> Iterator[Estimate]:
    """Fit the last profile as a + b times the first, by least squares across blocks."""
    first = series.profiles[0]
    last = series.if_several(series.profiles[-1])
    x = _centred(first)
    y = _centred(last)
    slope = divide(x @ y, x @ x)
    residuals = y - slope * x
    yield make_row("affine_r2", 1 - divide(residuals @ residuals, y @ y), why)
    yield make_row("affine_intercept", last.mean() - slope * first.mean(), why)
    yield make_row("affine_slope", slope, why)
    for block, residual in zip(series.blocks, residuals, strict=True):
        yield make_row("affine_residual", residual, why, block=block)


HIGH = 0.7  # bbp's own threshold for a correlation between two orders
NOISY = 0.5  # for the correlation between two halves of the windows
FEW_BLOCKS = 5
UNESTABLISHED = "they are untrained or collapsed, or their blocks differ by little more than noise"
SETTLED = f"From {{}} on, the correlation with the final order is clearly above {HIGH:g}"


def find_order(evidence: Evidence) -> Iterator[Estimate]:
    """Find for each run and domain the first checkpoint whose order means something, and where the order settles.

    An order means something if two halves of the windows agree on it, and the model is trained and has not collapsed.
    """
    for series, to_last in evidence.by_series("bootstrap", "rho_to_last"):
        if not to_last:
            continue
        place: dict[str, Any] = {"run": series.run, "domain": series.domain}
        halves = defined(evidence.find("persistence", "checkpoint_split_half_rho", **place))
        unfit = {row.checkpoint for row in halves if (row.estimate or 0) < NOISY}
        for name in ("at_chance", "collapsed"):
            unfit |= {row.checkpoint for row in evidence.find("health", name, run=series.run, estimate=1)}
        fit = [i for i, row in enumerate(to_last) if row.checkpoint not in unfit and not series.is_flat[i]]
        if 0 not in fit:
            yield make_row("unestablished_start", 1, checkpoint=to_last[0].checkpoint, **place)
        if not fit:
            why = f"no checkpoint before the last has an established order: {UNESTABLISHED}"
            yield make_row("established_rho", None, why if defined(to_last) else to_last[0].note or "", **place)
            continue
        yield replace(to_last[fit[0]], name="established_rho")
        if settled := list(takewhile(lambda row: (row.low or 0) > HIGH, reversed(to_last[fit[0] :]))):
            start = series.checkpoints[len(to_last) - len(settled)]
            yield make_row("settled_from", start.step, checkpoint=start.name, **place)


def judge(evidence: Evidence) -> str | None:
    if not evidence.findings or (blocks := len(evidence.series[0].blocks)) == 1:
        return None
    if not (ends := defined(evidence.found("established_rho"))):
        hint = "" if defined(evidence.find("bootstrap", "rho_to_last")) else " (--exclude leaves a checkpoint out)"
        raise Unsupported(f"{evidence.found('established_rho')[0].note}{hint}")
    if blocks < FEW_BLOCKS:
        return "too_few_blocks"
    typical = median(estimates(ends))
    agreeing = sum((row.estimate or 0) * typical > 0 and sign(row) != 0 for row in ends)
    by_chance = 1.645 / sqrt(blocks - 1)  # two unrelated orders exceed this one time in twenty
    if abs(typical) > by_chance and 2 * agreeing > len(ends):
        if typical < 0:
            return "reverses"
        return "lasts" if typical >= HIGH and agreeing == len(ends) else "lasts_in_part"
    noise = estimates(evidence.find("persistence", "split_half_rho"))
    return "too_alike" if noise and median(noise) < NOISY else "not_shown"


def answer(evidence: Evidence) -> str:
    verdicts = {
        "lasts": "The order lasts.",
        "lasts_in_part": "The order lasts in part.",
        "reverses": "The order reverses.",
        "not_shown": "The early order is not shown to last.",
        "too_alike": "The blocks are too alike, for this much text, to say.",
        "too_few_blocks": f"With only {counted(len(evidence.series[0].blocks), 'block')}, an order says little.",
    }
    sentences = [verdicts[evidence.verdict], *_correlation(evidence)]
    if evidence.found("unestablished_start"):
        sentences.append(f"Some early checkpoints are not used, because {UNESTABLISHED}.")
    if settled := evidence.found("settled_from"):
        orders = {x.name: x.order for series in evidence.series for x in series.checkpoints}
        latest = max((row.checkpoint or "" for row in settled), key=orders.__getitem__)
        sentences.append(f"{SETTLED.format(latest)}{among(len(settled), evidence.found('established_rho'))}.")
    return " ".join(sentences)


def _rankings(evidence: Evidence) -> str:
    early = " or ".join(dict.fromkeys(row.checkpoint or "" for row in defined(evidence.found("established_rho"))))
    return f"rankings at {early} and at the last checkpoint"


def _correlation(evidence: Evidence) -> Iterator[str]:
    """Give the correlation where one number can stand for it: that of the only profile, or of the runs' mean."""
    ends = evidence.found("established_rho")
    of_mean = defined(evidence.find("replicates", "endpoint_rho", metric=evidence.metric))
    from_first = not evidence.found("unestablished_start")  # as the mean profile's correlation is
    if len(ends) == 1:
        yield f"The {_rankings(evidence)} correlate at {amount(ends[0], RHO)}."
    elif varying(ends) == ["run"] and len(of_mean) == 1 and from_first and evidence.verdict.startswith("lasts"):
        yield f"In the mean of the runs, the {_rankings(evidence)} correlate at {amount(of_mean[0], RHO)}."


def table(evidence: Evidence) -> Table | None:
    title = f"The correlation of the {_rankings(evidence)}"
    return table_by_place(title, evidence.found("established_rho"), Unit.CORRELATION)


# Most correlations lie near 1, so the bands narrow there.
BANDS = (-1, 0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1)


def draw_correlation(data: FigureData, page: Page) -> None:
    """Draw how alike the checkpoints order the blocks: every pair, and by how far apart they are."""
    if len(data.series.checkpoints) < 2:
        raise Unsupported("there is only one checkpoint")
    rows = data.require("rho")
    by_lag = data.find("lag_rho")
    paired = [row for row in rows if row.versus == rows[0].versus]  # of a very long run, only some
    label, names = checkpoint_labels(data.checkpoints(paired))
    matrix = page.panel(data)
    matrix.banded_heat(column(rows).reshape(len(names), -1), RHO, BANDS)
    matrix.remarks += [f"Note: {rows[0].note}."] if rows[0].note else []
    matrix.categories("x", label, names, ordered=True)
    matrix.categories("y", label, names, ordered=True)

    panel = page.panel(data, scale="rho")
    lags = range(1, len(by_lag) + 1)
    split_half = data.one("split_half_rho")
    panel.points(lags, by_lag, "mean over pairs", join=True)
    panel.level(split_half, "halves of one checkpoint")
    panel.axes.legend(loc="best", fontsize=SIZE - 1)  # above the page, it would seem to be the map's
    panel.cite([split_half], "Dashed line")
    panel.whole_numbers("Checkpoints apart", lags)
    panel.from_zero(RHO, (np.nanmin([0, *column([*by_lag, split_half]), *column(by_lag, "low")]) - 0.15, 1.05))


def draw_affine(data: FigureData, page: Page) -> None:
    """Draw the last profile against the first, to show whether it is only shifted and scaled."""
    [slope] = data.require("affine_slope")
    series = data.series
    quantity = QUANTITIES[data.metric]
    r2 = data.one("affine_r2")
    intercept = data.one("affine_intercept")
    fit = page.panel(data, f"R² {format_estimate(r2, Unit.CORRELATION)}, slope {format_estimate(slope)}")
    first, last = series.profiles[[0, -1]]
    ends = np.array([first.min(), first.max()])
    fit.axes.plot(first, last, "o", color=COLOURS[0], label="a block")
    fit.axes.plot(ends, column([intercept]) + column([slope]) * ends, color=GREY, label="least squares")
    fit.cite([r2], "R²")
    for side, word in (("x", "first"), ("y", "last")):
        fit.measure(side, Quantity(f"{word} {quantity.name}", quantity.unit, quantity.factor))

    panel = page.panel(data, f"{series.checkpoints[0].name} to {series.checkpoints[-1].name}", scale="residual")
    panel.points(series.blocks, data.find("affine_residual"))
    least = 0.01 * abs(last).max()  # or an exact fit's rounding errors would fill the panel
    panel.axes.update_datalim([(series.blocks[0], -least), (series.blocks[0], least)])
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.from_zero(quantity.difference("residual"))


ANALYSIS = Analysis(
    name="persistence",
    question="Does the order of the blocks last through training?",
    version=4,
    options=("seed", "splits"),
    compute=persistence,
    labels={
        **CHANGE_AND_ORDER_LABELS,
        "split_half_rho": Label("Rank correlation of two halves of the windows", Unit.CORRELATION),
        "affine_r2": Label("Line from first to last profile: R²", Unit.CORRELATION),
        "affine_intercept": Label("Line from first to last profile: intercept", Unit.METRIC),
        "affine_slope": Label("Line from first to last profile: slope"),
        "affine_residual": Label("Line from first to last profile: residual", Unit.CHANGE, is_detail=True),
        "checkpoint_split_half_rho": Label("Rank correlation of two halves", Unit.CORRELATION, is_detail=True),
        "lag_rho": Label("Mean rank correlation", Unit.CORRELATION, is_detail=True),
        "rho": Label("Rank correlation", Unit.CORRELATION, is_detail=True),
        "unestablished_start": Label("The first order is not established", Unit.VERDICT),
        "established_rho": Label("Rank correlation of the first established order with the last", Unit.CORRELATION),
        "settled_from": Label("The order has settled from step"),
    },
    find=find_order,
    judge=judge,
    answer=answer,
    table=table,
    figures=(
        Plot(
            "correlation",
            draw_correlation,
            "Rank correlation between checkpoints",
            "Each cell of the map compares how two checkpoints rank the blocks: 1 is the same order, and 0 is no"
            " relation. The curve averages the pairs that lie equally far apart; if it stays high, the order lasts."
            " Any dashed line is the correlation between two halves of the windows at one checkpoint.",
            caption="Blocks are ranked by {metric}. The dashed line compares two halves of the windows at one"
            " checkpoint, so it shows how far sampling noise alone lowers a correlation.",
            panels=2,
        ),
        Plot(
            "affine",
            draw_affine,
            "The last profile against the first",
            "Each point is a block. Points on the line mean that training only shifted and scaled the profile.",
            panels=2,
            has_typical=False,
        ),
    ),
    method="Blocks are ranked by their response at each checkpoint, and rankings are compared by Spearman's"
    " correlation. The answer begins at the first checkpoint whose order is established: it is trained, it has not"
    f" collapsed, and two halves of its windows correlate at {NOISY:g} or more."
    f" “Lasts” needs a median of {HIGH:g} or more, which is bbp's own threshold, and more than unrelated"
    " orders would give. Half of the windows are noisier than all of them, so the dashed line overstates the noise."
    " The table's “line” is the least-squares fit of the blocks' last responses to their first.",
    main_place=4,
    summarised=("endpoint_change", "adjacent_rho", "endpoint_rho", "split_half_rho", "affine_r2"),
)
