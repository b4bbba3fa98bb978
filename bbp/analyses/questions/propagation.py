"""Where, on the way through the later blocks, do the two checkpoints treat a perturbation differently?

The places and the statistic are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, judge_trends, trends
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import each_text_in_pairs
from bbp.analyses.phrases import Quantity, defined, trend_in_words
from bbp.analyses.tables.results import table_by_place
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.profiles import MetricSums, Pair
from bbp.stats.resampling import mean_statistic, over_pairs

PLACES = ("injection", "first_third", "middle_third", "last_third", "final_norm")
EMPTY = "no perturbed position has a block in this stretch"


def propagation(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Compute the perturbation's relative size at each place, and its change between the two checkpoints."""
    estimates = over_pairs([mean_statistic(_sums(pair)) for pair in pairs], pairs, options)
    for index, place in enumerate(PLACES):
        yield estimates.row(index, "size_change", EMPTY, part=place)
    for offset, checkpoint in ((len(PLACES), pairs[0].early), (2 * len(PLACES), pairs[0].final)):
        for index, place in enumerate(PLACES):
            yield estimates.row(offset + index, "size", EMPTY, part=place, checkpoint=checkpoint.name)


def _sums(pair: Pair) -> MetricSums:
    """Sum the sizes as [2, place, window]. A third is the mean over its blocks, so each perturbed block counts once."""
    totals, positions = np.zeros((2, 2, len(PLACES), len(pair.seed_index)))
    for condition, values in pair.values.items():
        remaining = pair.n_blocks - 1 - condition.block
        by_place: list[list[str]] = [["r_exec"], [], [], [], ["r_final"]]
        for done in range(1, remaining + 1):
            by_place[-(-3 * done // remaining)].append(f"r_after_{condition.block + done}")
        kept = values["excluded"] == 0
        for index, names in enumerate(by_place):
            if names:
                totals[:, index] += (np.mean([values[x] for x in names], axis=0, dtype=np.float64) * kept).sum(-1)
                positions[:, index] += kept.sum(-1)
    return MetricSums(totals, positions)


def _at_output(evidence: Evidence) -> Rows:
    return defined(evidence.find("propagation", "size_change", part="final_norm"))


def find_trends(evidence: Evidence) -> Rows:
    return trends("output_trend", _at_output(evidence))


def answer(evidence: Evidence) -> str:
    change = trend_in_words(_at_output(evidence), evidence.found("output_trend"), Quantity("size"))
    return f"Over training, the perturbation's relative size at the output {change}."


NAMES = ("in", "1st", "2nd", "3rd", "norm")
SIZE = Quantity("perturbation", "relative RMS")


def draw_propagation(data: FigureData, page: Page) -> None:
    """Draw the size of a matched perturbation on its way through the later blocks."""
    sizes = data.require("size")
    places = np.arange(len(NAMES), dtype=np.float64)
    levels = page.panel(data, "at each checkpoint", scale="size")
    change = page.panel(data, "final minus early", scale="d")
    levels.points(places - 0.05, sizes[: len(NAMES)], "early checkpoint", join=True)
    levels.points(places + 0.05, sizes[len(NAMES) :], "final checkpoint", 1, join=True)
    change.points(places, data.find("size_change"), "final minus early", 2, join=True)
    for panel, quantity in ((levels, SIZE), (change, SIZE.difference())):
        panel.categories("x", "Place", NAMES)
        panel.from_zero(quantity)


ANALYSIS = Analysis(
    name="propagation",
    question="Does more of a perturbation reach the output?",
    version=3,
    takes=Input.OWN_METRICS,
    read=partial(each_text_in_pairs, experiment="matched"),
    options=("draws", "seed", "pair"),
    compute=propagation,
    labels={
        "size_change": Label("Change in the perturbation's relative size"),
        "size": Label("The perturbation's relative size", is_detail=True),
        "output_trend": Label("The perturbation's size at the output", Unit.OUTCOME),
    },
    find=find_trends,
    judge=judge_trends,
    answer=answer,
    table=lambda evidence: table_by_place("The change in that size", _at_output(evidence), Unit.PLAIN),
    figures=(
        Plot(
            "propagation",
            draw_propagation,
            "A perturbation's way through the later blocks",
            "Both checkpoints get a perturbation of the same size (in). The lines follow it through each third of the"
            " remaining blocks and the final normalization (norm). The second panel is the final checkpoint's line"
            " minus the early one's.",
            caption="The places are the injection (in), the thirds of the remaining blocks, and after the final"
            " normalization.",
            by=("domain",),
            panels=2,
        ),
    ),
    method="The perturbation removes part of a block's update. Its relative size is the RMS of the change in the"
    " residual stream over the RMS of the intact stream, so a size of 1 is as large as the stream.",
)
