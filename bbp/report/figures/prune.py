"""What dropping blocks costs, for the greedy choice and the baselines."""

import numpy as np

from bbp.report.analyses.prune import COSTS, METHODS
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values


def draw(data: FigureData, page: Page) -> None:
    counts = range(len(data.require("kl", part="greedy")) + 1)
    for name, quantity in COSTS.items():
        panel = page.panel(data)
        for series, (method, label) in enumerate(METHODS.items()):
            rows = data.find(name, part="intact") + data.find(name, part=method)
            # Methods often choose the same blocks, and would hide one another.
            x = np.array(counts) + 0.08 * (series - 1.5) * (np.array(counts) > 0)
            panel.points(x, rows, label, series, join=True)
        panel.whole_numbers("Blocks dropped", counts)
        panel.measure("y", quantity)
        if name == "perplexity" and np.nanmax(every := values(data.find(name))) > 20 * np.nanmin(every):
            panel.logarithmic()
    page.explanation = "Blocks are chosen on one half of the text, and the cost is measured on the other."
