"""What dropping blocks costs, for the blocks chosen and for what they are compared with."""

import json

import numpy as np

from bbp.report.analyses.prune import COSTS, METHODS
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values


def draw(data: FigureData, page: Page) -> None:
    most = max(len(json.loads(row.dropped or "[]")) for row in data.require("kl"))
    methods = [method for method in METHODS if data.find("kl", part=method)]
    for name, quantity in COSTS.items():
        panel = page.panel(data)
        for series, method in enumerate(methods):
            rows = data.find(name, part="intact") + data.find(name, part=method)
            counts = np.array([len(json.loads(row.dropped or "[]")) for row in rows])
            offset = 0.08 * (series - (len(methods) - 1) / 2)  # methods often agree, and would hide one another
            panel.points(np.where(counts > 0, counts + offset, 0), rows, METHODS[method], series, join=True)
        panel.whole_numbers("Blocks dropped", range(most + 1))
        panel.measure("y", quantity)
        if name == "perplexity" and np.nanmax(every := values(data.find(name))) > 20 * np.nanmin(every):
            panel.logarithmic()
    page.explanation = "Blocks are chosen on one half of the text, and the cost is measured on the other."
