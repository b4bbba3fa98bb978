"""Do the highest and the lowest blocks stay the same?"""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, Quantity

SERIES = {
    "retention": "first and last checkpoint",
    "overlap_across": "halves, first and last",
    "overlap_within": "halves, one checkpoint",
}


def draw(data: FigureData, page: Page) -> None:
    data.require("high_retention")
    chance = data.one("chance")
    k = round((chance.estimate or 0) * len(data.series.blocks))
    panel = page.panel(data)
    panel.bars([(label, [data.one(f"{x}_{name}") for x in ("high", "low")]) for name, label in SERIES.items()])
    panel.level(chance, "chance")
    panel.categories("x", f"Blocks, by {QUANTITIES[data.metric].name}", [f"highest {k}", f"lowest {k}"])
    panel.measure("y", Quantity("blocks in common", "%", 100), (0, 1.1))
    page.explanation = "Two halves of the windows at one checkpoint differ by sampling noise alone."
