"""Does the change sit in the shallow, middle or deep blocks?

The regions and their shares are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import QUANTITIES, SHARE, highest, means_by, on_average, written
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import ProfileSeries
from bbp.stats.ranks import UNCHANGED, share_held
from bbp.stats.resampling import make_row

REGIONS = ("shallow", "middle", "deep")


def _region_of_each(count: int) -> NDArray[np.intp]:
    return np.searchsorted([-(-count // 3), -(-2 * count // 3)], np.arange(count), side="right")


def regions(series: ProfileSeries, _options: Options) -> Iterator[Estimate]:
    """Compute each third's share of the absolute change, with and without the first interior block."""
    region = _region_of_each(len(series.blocks))
    for suffix, first in (("", 0), ("_without_first", 1)):
        why = series.why_undefined("no block after the first changed" if first else UNCHANGED)
        for index, name in enumerate(REGIONS):
            yield make_row(f"{name}_share{suffix}", share_held(region[first:] == index, series.delta[first:]), why)


# Of an interval's half-width: about 3.4 standard errors, which noise seldom reaches even among dozens of blocks.
CLEAR = 1.75


def _mean_shares(evidence: Evidence) -> dict[str, float]:
    means = means_by("name", evidence.rows("regions"))
    return {name: means[f"{name}_share"] for name in REGIONS if f"{name}_share" in means}


def judge(evidence: Evidence) -> str | None:
    if not (shares := _mean_shares(evidence)) or len(evidence.series[0].blocks) < len(REGIONS):
        return None
    changes = evidence.find("bootstrap", "change")
    tested = [(abs(x.estimate or 0), (x.high - x.low) / 2) for x in changes if x.low is not None and x.high is not None]
    if tested and not any(size > CLEAR * half_width for size, half_width in tested):
        return "noise"
    return highest(shares) if max(shares.values()) > 0.5 else "spread"


def answer(evidence: Evidence) -> str:
    if evidence.verdict == "noise":
        return "No block's change stands clear of sampling noise, so no place can be named."
    verdict = (
        f"Mostly in the {evidence.verdict} blocks." if evidence.verdict in REGIONS else "No third holds most of it."
    )
    sizes = np.bincount(_region_of_each(len(evidence.series[0].blocks)))
    held = "{}, {} and {}".format(*(written(x, SHARE) for x in _mean_shares(evidence).values()))
    held += on_average(evidence.find("regions", "shallow_share"))
    even = "{}, {} and {}".format(*(written(x, SHARE) for x in sizes / sum(sizes)))
    return (
        f"{verdict} The {sizes[0]} shallow, {sizes[1]} middle and {sizes[2]} deep blocks hold these shares of"
        f" the change from the first checkpoint to the last: {held}. Even shares would be {even}."
    )


def draw_change(data: FigureData, page: Page) -> None:
    """Draw each block's change from the first checkpoint to the last."""
    rows = data.require("change")
    series = data.series
    panel = page.panel(data, f"{series.checkpoints[0].name} to {series.checkpoints[-1].name}", scale="change")
    panel.points(series.blocks, rows)
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.from_zero(QUANTITIES[data.metric].difference())


SERIES = {"": "all blocks", "_without_first": "without the first"}


def draw_regions(data: FigureData, page: Page) -> None:
    """Draw the shallow, middle and deep blocks' shares of the change."""
    data.require("shallow_share")
    panel = page.panel(data)
    panel.bars([(label, [data.one(f"{x}_share{suffix}") for x in REGIONS]) for suffix, label in SERIES.items()], SHARE)
    panel.categories("x", "Third of the blocks", REGIONS)


ANALYSIS = Analysis(
    name="regions",
    question="Where does training change the responses?",
    version=3,
    options=(),
    compute=regions,
    labels={
        f"{name}_share{suffix}": Label(f"Share of the change in {name} blocks{words}", Unit.SHARE)
        for suffix, words in (("", ""), ("_without_first", ", without the first block"))
        for name in REGIONS
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "change",
            draw_change,
            "Change from the first checkpoint to the last",
            "Each point is a block's response at the last checkpoint minus its response at the first."
            " Above zero, the block has come to matter more.",
            caption="Any interval is for its own block, with no correction for their number.",
            rows_of="bootstrap",
        ),
        Plot(
            "regions",
            draw_regions,
            "Share of the change by depth",
            "Each bar is one third of the blocks, and shows its share of the change, counting rises and falls alike.",
            caption="The change is in {metric}. These shares have no confidence intervals.",
        ),
    ),
    method="Each block's change counts by its absolute size, and the shares have no intervals. They are means over"
    " any runs and texts, which may differ. Shallow blocks are those nearest the input. The thirds can be unequal: ten"
    " blocks divide into 4, 3 and 3, so an even change would give shares of 40%, 30% and 30%.",
    main_place=6,
    summarised=[f"{name}_share{suffix}" for suffix in ("", "_without_first") for name in REGIONS],
)
