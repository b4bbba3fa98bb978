"""Does the ordering of blocks last through training?

The statistics are those of Tao, Cheng and Xie (arXiv:2610.01165), except for the split-half correlation.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from math import floor, sqrt
from statistics import median

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS, GREY, SIZE
from bbp.analyses.phrases import (
    QUANTITIES,
    RHO,
    UNCLEAR,
    Quantity,
    among,
    amount,
    checkpoint_labels,
    counted,
    defined,
    depending,
    estimates,
    listed,
    mean_amount,
    on_average,
    sentence,
    sign,
    varying,
)
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import correlate, divide, spearman, unit_ranks, why_unranked
from bbp.stats.resampling import Halves, make_row

MOST_PAIRED = 300  # checkpoints, of which every pair gets a row
CHANGE_AND_ORDER_LABELS = {
    "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
    "adjacent_rho": Label("Rank correlation of neighbouring checkpoints", Unit.CORRELATION),
    "endpoint_rho": Label("Rank correlation of the first and last checkpoints", Unit.CORRELATION),
}


def change_and_order(series: ProfileSeries, delta: Floats, ranks: Iterable[Floats]) -> dict[str, tuple[Floats, str]]:
    """Compute the mean change in response, and the rank correlations of neighbouring and of end checkpoints.

    `delta` is the last profile minus the first, and `ranks` gives each checkpoint's `unit_ranks` in turn. Both are
    [block], or [draw, block] in a bootstrap. Each statistic comes with the reason to give if it is undefined.
    """
    remaining, adjacent = iter(ranks), []
    first = last = next(remaining)
    for current in remaining:
        adjacent.append(correlate(last, current))
        last = current
    endpoint_rho = series.if_several(correlate(first, last))
    at_ends, anywhere = (series.why_undefined(why_unranked(series, x)) for x in ((0, -1), range(len(adjacent) + 1)))
    return {
        "endpoint_change": (delta.mean(-1), at_ends),
        "adjacent_rho": (np.mean(adjacent, axis=0) if adjacent else endpoint_rho, anywhere),
        "endpoint_rho": (endpoint_rho, at_ends),
    }


def persistence(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Correlate the blocks' order between checkpoints, and between halves of the windows to show the noise."""
    names = [checkpoint.name for checkpoint in series.checkpoints]
    ranks = unit_ranks(series.profiles)
    by_lag = [correlate(ranks[:-lag], ranks[lag:]).mean() for lag in range(1, len(names))]
    at_ends, anywhere = series.why_undefined(why_unranked(series, (0, -1))), why_unranked(series, range(len(names)))
    for name, (value, why) in change_and_order(series, series.delta, ranks).items():
        yield make_row(name, value, why)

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
    first, last = series.profiles[0], series.if_several(series.profiles[-1])
    x, y = _centred(first), _centred(last)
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


def established(evidence: Evidence) -> dict[tuple[str, str], int | None]:
    """Give each run and domain's first checkpoint before the last whose order of the blocks means something.

    Its two halves of the windows agree on the order, it has not collapsed, and it predicts better than chance.
    """
    starts = {}
    for series, halves in evidence.by_series("persistence", "checkpoint_split_half_rho"):
        signs = (x for x in evidence.rows("health") if x.name in ("at_chance", "collapsed") and x.estimate)
        unfit = {x.checkpoint for x in signs if x.run == series.run}
        unfit |= {x.checkpoint for x in halves if x.estimate is not None and x.estimate < NOISY}
        fit = (i for i, x in enumerate(series.checkpoints[:-1]) if x.name not in unfit and not series.is_flat[i])
        starts[series.run, series.domain] = next(fit, None)
    return starts


def unestablished_start(evidence: Evidence) -> str:
    """Write a sentence, with its leading space, that warns of a first checkpoint without an established order."""
    starts = established(evidence)
    names = [x.checkpoints[0].name for x in evidence.series if starts[x.run, x.domain] != 0 and x.checkpoints[1:]]
    return f" This says little, because the order at {listed(names)} is not established." if names else ""


def answer(evidence: Evidence) -> Iterator[str]:
    starts, compared = established(evidence), evidence.by_series("bootstrap", "rho_to_last")
    ends = [rows[starts[x.run, x.domain] or 0] for x, rows in compared if rows]
    if not ends or len(evidence.series[0].blocks) == 1:
        return
    if not defined(ends):
        yield f"The data cannot say, because {ends[0].note}. To leave a checkpoint out, use --exclude."
        return
    noise, blocks = defined(evidence.find("persistence", "split_half_rho")), len(evidence.series[0].blocks)
    sound = [row for row in defined(ends) if starts[row.run or "", row.domain or ""] is not None]
    if not sound:
        yield f"The data cannot say, because no checkpoint before the last has an established order: {UNESTABLISHED}."
        return
    is_later = any(starts.values())
    verdict = f"{_verdict(sound, noise, blocks)} {_correlations(evidence, sound, is_later)}"
    yield verdict + (f" Earlier checkpoints are not used, because {UNESTABLISHED}." if is_later else "")
    if rest := [row for row in ends if row not in sound]:
        why = rest[0].note if rest[0].estimate is None else "no earlier checkpoint has an established order"
        yield f"They cannot be compared{among(len(rest), ends)}, because {why}."
    adjacent = defined(evidence.find("bootstrap", "adjacent_rho"))
    if adjacent and any(len(series.checkpoints) > 2 for series in evidence.series):
        yield f"Neighbouring checkpoints correlate at {mean_amount(adjacent, RHO)}{on_average(adjacent)}."
    if noise:
        yield f"Two halves of the windows, which differ only by sampling noise, correlate at {mean_amount(noise, RHO)}."
    yield from settling(evidence)


def _verdict(ends: Rows, noise: Rows, blocks: int) -> str:
    if blocks < FEW_BLOCKS:
        return f"With only {counted(blocks, 'block')}, an order says little."
    typical, signs = median(estimates(ends)), [sign(row) for row in ends]
    by_chance = 1.645 / sqrt(blocks - 1)  # two unrelated orders exceed this one time in twenty
    agreeing = sum(x * typical > 0 and its_sign != UNCLEAR for x, its_sign in zip(estimates(ends), signs, strict=True))
    if abs(typical) > by_chance and 2 * agreeing > len(ends):
        if typical < 0:
            return "The order reverses."
        return "The order lasts." if typical >= HIGH and agreeing == len(ends) else "The order lasts in part."
    if noise and median(estimates(noise)) < NOISY:
        return "The blocks are too alike, for this much text, to say."
    return "The early order is not shown to last."


def _correlations(evidence: Evidence, ends: Rows, is_later: bool) -> str:
    """`is_later` says that some of these correlations begin after the first checkpoint."""
    early = " or ".join(dict.fromkeys(row.checkpoint or "" for row in ends))
    lead, values = f"The rankings at {early} and at the last checkpoint correlate at", estimates(ends)
    if len(ends) == 1:
        return f"{lead} {amount(ends, RHO)}."
    of_mean = defined(evidence.find("replicates", "endpoint_rho", metric=evidence.metric))
    if varying(ends) == ["run"] and len(of_mean) == 1 and min(values) > 0 and not is_later:
        least = RHO.number(floor(min(values) * 100 + 1e-9) / 100)
        each = f"{least} or more in each of the {len(ends)} runs"
        return f"{lead} {amount(of_mean, RHO)} for the mean profile, and at {each}."
    return f"{lead} {amount(ends, RHO)}{depending(ends, RHO)} (median {RHO.number(median(values))})."


def settling(evidence: Evidence) -> Iterator[str]:
    """Say from which checkpoint on the order is clearly like the final one, if it is before the last."""
    tested = [(x, rows) for x, rows in evidence.by_series("bootstrap", "rho_to_last") if rows and not x.no_windows]
    starts, sound = [], established(evidence)
    for series, rows in tested:
        first = len(rows) if (fit := sound[series.run, series.domain]) is None else fit
        unsettled = [index for index, row in enumerate(rows) if index < first or row.low is None or row.low <= HIGH]
        if (start := max(unsettled, default=-1) + 1) < len(rows):
            starts.append(series.checkpoints[start])
    if starts:
        latest, where = max(starts, key=lambda x: x.order), among(len(starts), [rows[0] for _, rows in tested])
        yield f"From {latest.name} on, the correlation with the final order is clearly above {HIGH:g}{where}."


# Most correlations lie near 1, so the bands narrow there.
BANDS = (-1, 0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1)


def draw_correlation(data: FigureData, page: Page) -> None:
    """Draw how alike the checkpoints order the blocks: every pair, and by how far apart they are."""
    if len(data.series.checkpoints) < 2:
        raise Unsupported("there is only one checkpoint")
    rows, by_lag = data.require("rho"), data.find("lag_rho")
    paired = [row for row in rows if row.versus == rows[0].versus]  # of a very long run, only some
    label, names = checkpoint_labels(data.checkpoints(paired))
    matrix = page.panel(data)
    matrix.banded_heat(cells := column(rows).reshape(len(names), -1), RHO, BANDS)
    matrix.number_cells(cells, RHO, cells < 0.8)
    matrix.remarks += [sentence(rows[0].note)] if rows[0].note else []
    matrix.categories("x", label, names, ordered=True)
    matrix.categories("y", label, names, ordered=True)

    panel, lags, split_half = page.panel(data, scale="rho"), range(1, len(by_lag) + 1), data.one("split_half_rho")
    panel.points(lags, by_lag, "mean over pairs", join=True)
    panel.level(split_half, "halves of one checkpoint")
    panel.axes.legend(loc="best", fontsize=SIZE - 1)  # above the page, it would seem to be the map's
    panel.cite([split_half], "Dashed line")
    panel.zero()
    panel.whole_numbers("Checkpoints apart", lags)
    panel.measure("y", RHO, (np.nanmin([0, *column([*by_lag, split_half]), *column(by_lag, "low")]) - 0.15, 1.05))
    page.explanation = (
        f"Blocks are ranked by {QUANTITIES[data.metric].name}. The dashed line compares two halves of the"
        " windows at one checkpoint, so it shows how far sampling noise alone lowers a correlation."
    )


def draw_affine(data: FigureData, page: Page) -> None:
    """Draw the last profile against the first, to show whether it is only shifted and scaled."""
    [slope], series, quantity = data.require("affine_slope"), data.series, QUANTITIES[data.metric]
    r2, intercept = data.one("affine_r2"), data.one("affine_intercept")
    plain = Quantity("R²")
    fit = page.panel(data, f"R² {plain.estimate(r2)}, slope {plain.estimate(slope)}")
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
    panel.zero()
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.measure("y", quantity.difference("residual"))


ANALYSIS = Analysis(
    name="persistence",
    question="Does the order of the blocks last through training?",
    version=3,
    takes=Input.SERIES,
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
    },
    answer=answer,
    figures=(
        Plot(
            "correlation",
            draw_correlation,
            "Rank correlation between checkpoints",
            "Each cell of the map compares how two checkpoints rank the blocks: 1 is the same order, and 0 is no"
            " relation. The curve averages the pairs that lie equally far apart; if it stays high, the order lasts."
            " Any dashed line is the correlation between two halves of the windows at one checkpoint.",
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
