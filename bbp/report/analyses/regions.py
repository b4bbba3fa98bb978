"""Where in the network the change lies."""

from collections.abc import Iterator
from statistics import fmean

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import SHARE
from bbp.report.phrases import (
    defined,
    estimates,
    means_by_block,
    on_average,
    written,
)
from bbp.stats.regions import REGIONS, regions

# Of an interval's half-width: about 3.4 standard errors, which noise seldom reaches even among dozens of blocks.
CLEAR = 1.75


def answer(evidence: Evidence) -> Iterator[str]:
    shares = {name: defined(evidence.find("regions", f"{name}_share")) for name in REGIONS}
    if not (rows := shares[REGIONS[0]]) or len(evidence.series[0].blocks) < len(REGIONS):
        return
    changes = evidence.find("bootstrap", "change")
    tested = [(abs(x.estimate or 0), (x.high - x.low) / 2) for x in changes if x.low is not None and x.high is not None]
    if tested and not any(size > CLEAR * half_width for size, half_width in tested):
        yield "No block's change stands clear of sampling noise, so no place can be named."
        return
    means = {name: fmean(estimates(own)) for name, own in shares.items()}
    largest = max(means, key=means.__getitem__)
    verdict = f"Mostly in the {largest} blocks." if means[largest] > 0.5 else "No one part dominates."
    shallow, middle, deep = (written(mean, SHARE) for mean in means.values())
    yield f"{verdict} The shallow, middle and deep thirds hold {shallow}, {middle} and {deep} of the change."
    by_block = means_by_block(changes)
    block = max(by_block, key=lambda x: abs(by_block[x]))
    size = written(by_block[block], evidence.quantity.difference())
    yield f"Block {block} changes most{on_average(rows)}, by {size}."


ANALYSIS = Analysis(
    name="regions",
    question="Where does training change the responses?",
    version=1,
    takes=Input.SERIES,
    compute=regions,
    labels={
        f"{name}_share{suffix}": Label(f"Share of the change in {name} blocks{words}", Unit.SHARE)
        for suffix, words in (("", ""), ("_without_first", ", without the first block"))
        for name in REGIONS
    },
    answer=answer,
    figures=(
        Plot(
            "change",
            "Change from the first checkpoint to the last",
            "Each point is a block's response at the last checkpoint minus its response at the first."
            " Above zero, the block has come to matter more.",
            rows_of="bootstrap",
        ),
        Plot(
            "regions",
            "Share of the change by depth",
            "Each bar is one third of the blocks, and shows its share of the change, counting rises and falls alike.",
        ),
    ),
    method="Each block's change counts by its absolute size, and the shares have no intervals. They are means over"
    " any runs and texts, which may differ. Shallow blocks are those nearest the input. The thirds can be unequal: ten"
    " blocks divide into 4, 3 and 3, so an even change would give shares of 40%, 30% and 30%.",
    main_place=4,
    summarised=[f"{name}_share{suffix}" for suffix in ("", "_without_first") for name in REGIONS],
)
