"""The matched contrast at each size of perturbation."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES, Quantity


def draw(data: FigureData, page: Page) -> None:
    rows = data.require("scale_change")
    panel = page.panel(data, scale="change")
    panel.points(values(rows, "scale"), rows, join=True)
    panel.zero()
    panel.measure("x", Quantity("scale", "share of the common target"), (0, 1.08 * values(rows, "scale").max()))
    panel.measure("y", QUANTITIES["js"].difference())
    page.explanation = "The final checkpoint's response minus the early one's, unadjusted."
