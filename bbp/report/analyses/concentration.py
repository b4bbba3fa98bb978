"""Whether a few blocks hold most of the change."""

from collections.abc import Iterator
from statistics import fmean

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import SHARE
from bbp.report.phrases import (
    among,
    defined,
    estimates,
    mean_amount,
    on_average,
    written,
)
from bbp.stats.concentration import concentration


def answer(evidence: Evidence) -> Iterator[str]:
    if not (same := defined(evidence.find("concentration", "concentration"))):
        return
    [chance, *_] = estimates(evidence.find("concentration", "chance"))
    if chance == 1:  # every block is a top one
        return
    k = round(chance * len(evidence.series[0].blocks))
    top = "The block that changes most holds" if k == 1 else f"The {k} blocks that change most hold"
    even = f"an even share would be {written(chance, SHARE)}"
    if not (held_out := defined(evidence.find("concentration", "heldout_concentration"))):
        yield f"That cannot be tested here. {top} {mean_amount(same, SHARE)} of the change{on_average(same)}; {even}."
        yield "Even pure noise beats an even share, when the blocks are picked and measured on the same windows."
        return
    above = sum(row.low is not None and row.low > chance for row in held_out)
    if 2 * above <= len(held_out):
        verdict = "Not clearly."
    else:
        verdict = "Yes." if above == len(held_out) and fmean(estimates(held_out)) > 0.5 else "To a degree."
    yield f"{verdict} {top} {mean_amount(held_out, SHARE)} of the change{on_average(held_out)}; {even}."
    if len(held_out) > 1:
        yield f"The share is clearly above an even one{among(above, held_out)}."


ANALYSIS = Analysis(
    name="concentration",
    question="Do a few blocks hold most of the change?",
    version=1,
    takes=Input.SERIES,
    compute=concentration,
    labels={
        "concentration": Label("Top blocks' share of the change, same windows", Unit.SHARE),
        "heldout_concentration": Label("Top blocks' share of the change, held-out windows", Unit.SHARE),
        "chance": Label("An even share", Unit.SHARE),
        "top_block_share": Label("One top block's share", Unit.SHARE),
        "picked": Label("How often it is picked", Unit.SHARE, is_detail=True),
    },
    answer=answer,
    figures=(
        Plot(
            "concentration",
            "Share of the change held by the top blocks",
            "The bars show how much of the change lies in the blocks that change most. Trust the held-out bar, for"
            " which they are picked on one half of the windows and measured on the other."
            " The dashed line is an even share.",
        ),
    ),
    method="The windows are split in half many times. The share counts as above an even one if its 5th percentile over"
    " the splits is. The splits reuse the same windows, so this is a guide and not a test.",
    summarised=("concentration", "heldout_concentration"),
)
