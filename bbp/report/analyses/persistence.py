"""Whether the order of the blocks lasts through training."""

from collections.abc import Iterator
from math import floor, sqrt
from statistics import median

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, Rows
from bbp.report.labels import RHO, counted
from bbp.report.phrases import (
    UNCLEAR,
    among,
    amount,
    defined,
    depending,
    estimates,
    mean_amount,
    on_average,
    sign,
    varying,
)
from bbp.stats.persistence import persistence

HIGH = 0.7  # bbp's own threshold for a correlation between two orders
NOISY = 0.5  # for the correlation between two halves of the windows
FEW_BLOCKS = 5


def answer(evidence: Evidence) -> Iterator[str]:
    ends = [rows[0] for x, rows in evidence.by_series("bootstrap", "endpoint_rho") if rows and len(x.checkpoints) > 1]
    if not ends or len(evidence.series[0].blocks) == 1:
        return
    if not defined(ends):
        yield f"The data cannot say, because {ends[0].note}. To leave a checkpoint out, use --exclude."
        return
    noise = defined(evidence.find("persistence", "split_half_rho"))
    yield f"{_verdict(defined(ends), noise, len(evidence.series[0].blocks))} {_correlations(evidence, defined(ends))}"
    if undefined := [row for row in ends if row.estimate is None]:
        yield f"They cannot be compared{among(len(undefined), ends)}, because {undefined[0].note}."
    adjacent = defined(evidence.find("bootstrap", "adjacent_rho"))
    if adjacent and any(len(series.checkpoints) > 2 for series in evidence.series):
        yield f"Neighbouring checkpoints correlate at {mean_amount(adjacent, RHO)}{on_average(adjacent)}."
    if noise:
        yield f"Two halves of the windows, which differ only by sampling noise, correlate at {mean_amount(noise, RHO)}."
    yield from _settling(evidence)


def _verdict(ends: Rows, noise: Rows, blocks: int) -> str:
    if blocks < FEW_BLOCKS:
        return f"With only {counted(blocks, 'block')}, an order says little."
    typical, signs = median(estimates(ends)), [sign(row) for row in ends]
    by_chance = 1.645 / sqrt(blocks - 1)  # two unrelated orders exceed this one time in twenty
    agreeing = sum(x * typical > 0 and own != UNCLEAR for x, own in zip(estimates(ends), signs, strict=True))
    if abs(typical) > by_chance and 2 * agreeing > len(ends):
        if typical < 0:
            return "The order reverses."
        return "The order lasts." if typical >= HIGH and agreeing == len(ends) else "The order lasts in part."
    if noise and median(estimates(noise)) < NOISY:
        return "The blocks are too alike, for this much text, to say."
    return "The early order is not shown to last."


def _correlations(evidence: Evidence, ends: Rows) -> str:
    lead, values = "Early and final rankings correlate at", estimates(ends)
    if len(ends) == 1:
        return f"{lead} {amount(ends, RHO)}."
    of_mean = defined(evidence.find("replicates", "endpoint_rho", metric=evidence.metric))
    if varying(ends) == ["run"] and len(of_mean) == 1 and min(values) > 0:
        least = RHO.number(floor(min(values) * 100 + 1e-9) / 100)
        each = f"{least} or more in each of the {len(ends)} runs"
        return f"{lead} {amount(of_mean, RHO)} for the mean profile, and at {each}."
    return f"{lead} {amount(ends, RHO)}{depending(ends, RHO)} (median {RHO.number(median(values))})."


def _settling(evidence: Evidence) -> Iterator[str]:
    tested = [(x, rows) for x, rows in evidence.by_series("bootstrap", "rho_to_last") if rows and x.windows]
    starts = []
    for series, rows in tested:
        unsettled = [index for index, row in enumerate(rows) if row.low is None or row.low <= HIGH]
        if (start := max(unsettled, default=-1) + 1) < len(rows):
            starts.append(series.checkpoints[start])
    if starts:
        latest, where = max(starts, key=lambda x: x.order), among(len(starts), [rows[0] for _, rows in tested])
        yield f"From {latest.name} on, the correlation with the final order is clearly above {HIGH:g}{where}."


ANALYSIS = Analysis(
    name="persistence",
    question="Does the order of the blocks last through training?",
    version=2,
    takes=Input.SERIES,
    compute=persistence,
    labels={
        "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
        "adjacent_rho": Label("Rank correlation of neighbouring checkpoints", Unit.CORRELATION),
        "endpoint_rho": Label("Rank correlation of the first and last checkpoints", Unit.CORRELATION),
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
            "Rank correlation between checkpoints",
            "Each cell of the map compares how two checkpoints rank the blocks: 1 is the same order, and 0 is no"
            " relation. The curve averages the pairs that lie equally far apart; if it stays high, the order lasts."
            " Any dashed line is the correlation between two halves of the windows at one checkpoint.",
            panels=2,
        ),
        Plot(
            "affine",
            "The last profile against the first",
            "Each point is a block. Points on the line mean that training only shifted and scaled the profile.",
            panels=2,
            has_typical=False,
        ),
    ),
    method="Blocks are ranked by their response at each checkpoint, and rankings are compared by Spearman's"
    f" correlation. “Lasts” needs a median of {HIGH:g} or more, which is bbp's own threshold, and more than unrelated"
    " orders would give. Half of the windows are noisier than all of them, so the dashed line overstates the noise."
    " The table's “line” is the least-squares fit of the blocks' last responses to their first.",
    main_place=2,
    summarised=("endpoint_change", "adjacent_rho", "endpoint_rho", "split_half_rho", "affine_r2"),
)
