"""Do a few blocks hold most of the change?

The statistics are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator
from statistics import fmean

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import SHARE, defined, estimates, mean_amount, on_average, written
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.profiles import ProfileSeries
from bbp.stats.ranks import UNCHANGED, share_of_top, top_k
from bbp.stats.resampling import Halves, make_row


def concentration(series: ProfileSeries, options: Options) -> Iterator[Estimate]:
    """Compute the top blocks' share of the absolute change, on the windows that picked them and on the others."""
    k = options.k(len(series.blocks))
    delta = series.delta
    why = series.why_undefined(UNCHANGED)
    same_sample = share_of_top(delta, delta, k)
    yield make_row("concentration", same_sample, why)

    halves = Halves(series, options)
    one, other = (last.minus(first) for first, last in zip(halves.at(0), halves.at(-1), strict=True))
    held_out = (share_of_top(one, other, k) + share_of_top(other, one, k)) / 2
    row = halves.row("heldout_concentration", held_out, why, median=True)
    yield row
    yield make_row("chance", k / len(series.blocks))
    if row.low is not None:
        yield make_row("above_even_share", row.low > k / len(series.blocks))
    if np.isfinite(same_sample):
        for index in np.flatnonzero(top_k(abs(delta), k)):
            yield make_row("top_block_share", abs(delta[index]) / abs(delta).sum(), block=series.blocks[index])
    picked = top_k(abs(one), k) / 2 + top_k(abs(other), k) / 2
    picked[np.isnan(held_out)] = np.nan
    for block, draws in zip(series.blocks, picked.T, strict=True):
        yield halves.row("picked", draws, why, block=block)


def judge(evidence: Evidence) -> str | None:
    is_every_block_top = estimates(evidence.find("concentration", "chance"))[0] == 1
    if is_every_block_top or not defined(evidence.find("concentration", "concentration")):
        return None
    if not (above := estimates(evidence.find("concentration", "above_even_share"))):
        return "untested"
    if fmean(above) <= 0.5:
        return "unclear"
    return "yes" if all(above) and fmean(estimates(_tested(evidence))) > 0.5 else "to_a_degree"


def _tested(evidence: Evidence) -> Rows:
    return [row for row in evidence.find("concentration", "heldout_concentration") if row.low is not None]


def answer(evidence: Evidence) -> str:
    chance = estimates(evidence.find("concentration", "chance"))[0]
    k = round(chance * len(evidence.series[0].blocks))
    top = "The block that changes most holds" if k == 1 else f"The {k} blocks that change most hold"
    even = f"an even share would be {written(chance, SHARE)}"
    if evidence.verdict == "untested":
        same = defined(evidence.find("concentration", "concentration"))
        return f"That cannot be tested here. {top} {mean_amount(same, SHARE)} of the change{on_average(same)}; {even}."
    held_out = _tested(evidence)
    verdict = {"yes": "Yes.", "to_a_degree": "To a degree.", "unclear": "Not clearly."}[evidence.verdict]
    share = f"{mean_amount(held_out, SHARE)} of the change{on_average(held_out)} on the other half"
    return f"{verdict} {top.replace('most', 'most on one half of the text')} {share}; {even}."


def draw_concentration(data: FigureData, page: Page) -> None:
    """Draw the top blocks' share of the change, on the same windows and on others, against chance."""
    [same] = data.require("concentration")
    held_out = data.one("heldout_concentration")
    chance = data.one("chance")
    blocks = len(data.series.blocks)
    panel = page.panel(data, f"top {round((chance.estimate or 0) * blocks)} of {blocks} blocks")
    panel.bars([("", [same, held_out])], SHARE, "Held-out")
    panel.level(chance, "an even share")
    panel.categories("x", "Windows that picked the blocks", ["the same", "the other half\n(held-out)"])


ANALYSIS = Analysis(
    name="concentration",
    question="Do a few blocks hold most of the change?",
    version=3,
    options=("seed", "splits", "top"),
    compute=concentration,
    labels={
        "concentration": Label("Top blocks' share of the change, same windows", Unit.SHARE),
        "heldout_concentration": Label("Top blocks' share of the change, held-out windows", Unit.SHARE),
        "chance": Label("An even share", Unit.SHARE),
        "above_even_share": Label("The held-out share is clearly above that", Unit.VERDICT),
        "top_block_share": Label("One top block's share", Unit.SHARE),
        "picked": Label("How often it is picked", Unit.SHARE, is_detail=True),
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "concentration",
            draw_concentration,
            "Share of the change held by the top blocks",
            "The bars show how much of the change lies in the blocks that change most. Trust the held-out bar, for"
            " which they are picked on one half of the windows and measured on the other."
            " The dashed line is an even share.",
            caption="The change is in {metric}. On the same windows, pure noise too beats an even share; go by the"
            " held-out bar.",
        ),
    ),
    method="The windows are split in half many times. The share counts as above an even one if its 5th percentile over"
    " the splits is. The splits reuse the same windows, so this is a guide and not a test.",
    summarised=("concentration", "heldout_concentration"),
)
