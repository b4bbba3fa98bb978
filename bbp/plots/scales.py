"""The matched contrast at each size of perturbation."""

from bbp.plots.case import Case
from bbp.plots.labels import QUANTITIES, Quantity
from bbp.plots.page import Page
from bbp.plots.panel import values


def draw(case: Case, page: Page) -> None:
    rows = case.require("scale_change")
    panel = page.panel(case, scale="change")
    panel.points(values(rows, "scale"), rows, join=True)
    panel.zero()
    panel.measure("x", Quantity("scale", "share of the common target"), (0, 1.08 * values(rows, "scale").max()))
    panel.measure("y", QUANTITIES["js"].difference())
    page.explanation = "The final checkpoint's response less the early one's, unadjusted."
