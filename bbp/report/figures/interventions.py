"""Each intervention's profile beside the bypass's."""

from collections.abc import Mapping

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES, listed


def draw(data: FigureData, page: Page, names: Mapping[str, str] | None = None) -> None:
    """`names` are for the legend, where an intervention's own will not do."""
    means = data.require("mean_response")
    panel = page.panel(data, listed(row.checkpoint for row in means), scale="response")
    for index, mean in enumerate(means):
        rows, part = data.find("response", part=mean.part), mean.part or ""
        shift = 0.3 * (index / max(1, len(means) - 1) - 0.5)  # or their intervals would hide one another
        panel.points(np.add(values(rows, "block"), shift), rows, (names or {}).get(part, part), index, join=True)
    panel.zero()
    panel.whole_numbers("Block", data.series.blocks)
    panel.measure("y", QUANTITIES[data.metric])
