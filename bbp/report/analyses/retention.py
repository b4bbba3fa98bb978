"""Whether the highest and the lowest blocks stay the same."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import SHARE
from bbp.report.phrases import (
    defined,
    estimates,
    mean_amount,
    on_average,
    written,
)
from bbp.stats.retention import retention

SIDES = {"high": "Highest", "low": "Lowest"}
STATISTICS = {
    "retention": "blocks in common, first and last checkpoints",
    "overlap_within": "blocks in common, two halves at one checkpoint",
    "overlap_across": "blocks in common, one half first and the other last",
}


def answer(evidence: Evidence) -> Iterator[str]:
    high, low = (defined(evidence.find("retention", f"{side}_retention")) for side in SIDES)
    if not high:
        return
    [chance, *_] = estimates(evidence.find("retention", "chance"))
    if chance == 1:  # every block is a top one
        return
    k = round(chance * len(evidence.series[0].blocks))
    yield (
        f"From the first checkpoint to the last, {mean_amount(high, SHARE)} of the top {k} and"
        f" {mean_amount(low, SHARE)} of the bottom {k} stay there{on_average(high)};"
        f" chance would keep {written(chance, SHARE)}."
    )


ANALYSIS = Analysis(
    name="retention",
    question="Do the top and bottom blocks stay the same?",
    version=2,
    takes=Input.SERIES,
    compute=retention,
    labels={
        **{f"{x}_{name}": Label(f"{SIDES[x]} {text}", Unit.SHARE) for x in SIDES for name, text in STATISTICS.items()},
        "chance": Label("In common by chance", Unit.SHARE),
    },
    answer=answer,
    figures=(
        Plot(
            "retention",
            "Retention of the highest and lowest blocks",
            "The first bar of each group shows how many of the blocks are the same at both ends of training. Any"
            " other two compare one half of the windows with the other half: the second at both ends of training, and"
            " the third at one checkpoint. A second bar well below the third means more change than noise explains.",
        ),
    ),
    method="The top and the bottom are each a fifth of the blocks, rounded up, unless bbp stats --top says otherwise.",
    summarised=(
        "high_retention",
        "low_retention",
        *(f"{side}_overlap_{kind}" for side in SIDES for kind in ("within", "across")),
    ),
)
