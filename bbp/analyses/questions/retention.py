"""Are the blocks that matter most, and least, the same at both ends of training?

The statistics are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator
from dataclasses import replace

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import (
    QUANTITIES,
    SHARE,
    defined,
    estimates,
    listed,
    mean_amount,
    on_average,
    written,
)
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import ProfileSeries
from bbp.stats.ranks import overlap, why_unranked
from bbp.stats.resampling import Halves, make_row


def retention(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Compute the overlap of the highest and of the lowest blocks, between the ends and between halves of windows."""
    k = options.k(len(series.blocks))
    halves = Halves(series, options)
    flat = why_unranked(series, (0, -1))
    why = series.why_undefined(flat)
    for side, sign in (("high", 1), ("low", -1)):
        first, last = sign * series.profiles[[0, -1]]
        yield make_row(f"{side}_retention", series.if_several(overlap(first, last, k)), why)
        (first_a, first_b), (last_a, last_b) = ([sign * half.means for half in halves.at(end)] for end in (0, -1))
        within = (overlap(first_a, first_b, k) + overlap(last_a, last_b, k)) / 2
        across = (overlap(first_a, last_b, k) + overlap(first_b, last_a, k)) / 2
        yield halves.row(f"{side}_overlap_within", within, flat)
        yield halves.row(f"{side}_overlap_across", series.if_several(across), why)
    yield make_row("chance", k / len(series.blocks))


SIDES = {"high": "Highest", "low": "Lowest"}
STATISTICS = {
    "retention": "blocks in common, first and last checkpoints",
    "overlap_within": "blocks in common, two halves at one checkpoint",
    "overlap_across": "blocks in common, one half first and the other last",
}


def answer(evidence: Evidence) -> str:
    high, low = (defined(evidence.find("retention", f"{side}_retention")) for side in SIDES)
    chance = estimates(evidence.find("retention", "chance"))[0]
    if not high or chance == 1:  # then every block is a top one
        return ""
    starts = listed(row.checkpoint for row in evidence.found("unestablished_start"))
    warning = f" This says little, because the order at {starts} is not established." if starts else ""
    k = round(chance * len(evidence.series[0].blocks))
    return (
        f"From the first checkpoint to the last, {mean_amount(high, SHARE)} of the top {k} and"
        f" {mean_amount(low, SHARE)} of the bottom {k} stay there{on_average(high)};"
        f" chance would keep {written(chance, SHARE)}.{warning}"
    )


SERIES = {
    "retention": "first and last checkpoint",
    "overlap_across": "halves, first and last",
    "overlap_within": "halves, one checkpoint",
}


def draw_retention(data: FigureData, page: Page) -> None:
    """Draw how many of the highest and the lowest blocks stay the same."""
    data.require("high_retention")
    chance = data.one("chance")
    k = round((chance.estimate or 0) * len(data.series.blocks))
    panel = page.panel(data)
    panel.bars(
        [(label, [data.one(f"{x}_{name}") for x in ("high", "low")]) for name, label in SERIES.items()],
        replace(SHARE, name="blocks in common"),
    )
    panel.level(chance, "chance")
    panel.categories("x", f"Blocks, by {QUANTITIES[data.metric].name}", [f"highest {k}", f"lowest {k}"])


ANALYSIS = Analysis(
    name="retention",
    question="Do the top and bottom blocks stay the same?",
    version=3,
    options=("seed", "splits", "top"),
    compute=retention,
    labels={
        **{f"{x}_{name}": Label(f"{SIDES[x]} {text}", Unit.SHARE) for x in SIDES for name, text in STATISTICS.items()},
        "chance": Label("In common by chance", Unit.SHARE),
    },
    answer=answer,
    figures=(
        Plot(
            "retention",
            draw_retention,
            "Retention of the highest and lowest blocks",
            "The first bar of each group shows how many of the blocks are the same at both ends of training. Any"
            " other two compare one half of the windows with the other half: the second at both ends of training, and"
            " the third at one checkpoint. A second bar well below the third means more change than noise explains.",
            caption="Two halves of the windows at one checkpoint differ by sampling noise alone.",
        ),
    ),
    method="The top and the bottom are each a fifth of the blocks, rounded up, unless bbp stats --top says otherwise.",
    summarised=(
        "high_retention",
        "low_retention",
        *(f"{side}_overlap_{kind}" for side in SIDES for kind in ("within", "across")),
    ),
)
