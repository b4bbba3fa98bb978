"""The change among positions with a similar intact margin."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES


def draw(data: FigureData, page: Page) -> None:
    rows = data.require("stratum_change", metric=data.metric)
    cutpoints = ", ".join(f"{x:.2g}" for x in values(data.find("margin_cutpoint")))
    panel = page.panel(data, f"cut at {cutpoints} logits", scale="change")
    panel.points(range(len(rows)), rows, join=True)
    panel.zero()
    panel.categories("x", "Confidence (fifths of the intact margin)", [str(row.stratum) for row in rows])
    panel.measure("y", QUANTITIES[data.metric].difference())
    page.explanation = "The early checkpoint's quintiles sort the positions of both."
