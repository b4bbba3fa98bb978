"""Is the natural direction damped more than each family of controls, block by block?"""

import numpy as np

from bbp.report.analyses.directions import has_few_runs
from bbp.report.declaration import Unit
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import Quantity
from bbp.report.tables import format_estimate
from bbp.stats.directions import FAMILIES


def draw(data: FigureData, page: Page) -> None:
    data.require("specificity")
    for verdict in data.find("targeted_compensation")[:2]:
        subtitle = verdict.checkpoint or ""
        if not data.mean_of:
            said = format_estimate(verdict, Unit.VERDICT_OVER_RUNS, few_runs=has_few_runs(data.rows))
            subtitle += f"\ntargeted compensation: {said}"
        panel = page.panel(data, subtitle, scale="specificity")
        for index, family in enumerate(FAMILIES):
            rows = data.find("specificity", checkpoint=verdict.checkpoint, part=family)
            panel.points(np.arange(len(rows)) + 0.24 * (index - 0.5), rows, f"against {family} directions", index)
        panel.zero()
        panel.categories("x", "Block", ["pooled" if row.block is None else str(row.block) for row in rows])
        panel.measure("y", Quantity("specificity", "log amplification"))
    page.explanation = "Natural minus control: below zero, the natural direction is damped more."
