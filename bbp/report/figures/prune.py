"""What dropping blocks costs, for the greedy choice and the baselines."""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES, Quantity

METHODS = {
    "greedy": "greedy",
    "lowest_blocks": "lowest single blocks",
    "best_span": "best span",
    "block_influence": "lowest Block Influence",
}
COSTS = {
    "perplexity": Quantity("perplexity", "per token"),
    "kl": QUANTITIES["kl"],
    "agreement": Quantity("top-1 agreement", "% of positions", 100),
}


def draw(case: FigureData, page: Page) -> None:
    counts = range(len(case.require("kl", part="greedy")) + 1)
    for name, quantity in COSTS.items():
        panel = page.panel(case)
        for series, (method, label) in enumerate(METHODS.items()):
            rows = case.find(name, part="intact") + case.find(name, part=method)
            # Methods often choose the same blocks, and would hide one another.
            x = np.array(counts) + 0.08 * (series - 1.5) * (np.array(counts) > 0)
            panel.points(x, rows, label, series, join=True)
        panel.whole_numbers("Blocks dropped", counts)
        panel.measure("y", quantity)
        if name == "perplexity" and np.nanmax(every := values(case.find(name))) > 20 * np.nanmin(every):
            panel.logarithmic()
    page.explanation = "Blocks are chosen on one half of the text, and the cost is measured on the other."
