"""The change among positions with a similar intact margin."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES


def draw(case: FigureData, page: Page) -> None:
    rows = case.require("stratum_change", metric=case.metric)
    cutpoints = ", ".join(f"{x:.2g}" for x in values(case.find("margin_cutpoint")))
    panel = page.panel(case, f"cut at {cutpoints} logits", scale="change")
    panel.points(range(len(rows)), rows, join=True)
    panel.zero()
    panel.categories("x", "Fifth of the intact margin (low to high)", [str(row.stratum) for row in rows])
    panel.measure("y", QUANTITIES[case.metric].difference())
    page.explanation = "The early checkpoint's quintiles sort the positions of both."
