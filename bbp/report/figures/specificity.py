"""Is the natural direction damped more than each family of controls, block by block?"""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import Quantity
from bbp.report.tables import format_estimate
from bbp.stats.directions import FAMILIES


def draw(case: FigureData, page: Page) -> None:
    case.require("specificity")
    for verdict in case.find("targeted_compensation")[:2]:
        subtitle = f"{verdict.checkpoint}\ntargeted compensation: {format_estimate(verdict)}"
        panel = page.panel(case, subtitle, scale="specificity")
        for series, family in enumerate(FAMILIES):
            rows = case.find("specificity", checkpoint=verdict.checkpoint, part=family)
            panel.points(np.arange(len(rows)) + 0.24 * (series - 0.5), rows, f"against {family} directions", series)
        panel.zero()
        panel.categories("x", "Block", ["pooled" if row.block is None else str(row.block) for row in rows])
        panel.measure("y", Quantity("specificity", "log amplification"))
    page.explanation = "Natural less control: below zero, the natural direction is damped more."
