"""The change among positions with a similar intact margin."""

from bbp.plots.case import Case
from bbp.plots.labels import QUANTITIES
from bbp.plots.page import Page
from bbp.plots.panel import values


def draw(case: Case, page: Page) -> None:
    rows = case.require("stratum_change", metric=case.metric)
    cutpoints = ", ".join(f"{x:.2g}" for x in values(case.find("margin_cutpoint")))
    panel = page.panel(case, f"cut at {cutpoints} logits", scale="change")
    panel.points(range(len(rows)), rows, join=True)
    panel.zero()
    panel.categories("x", "Fifth of the intact margin (low to high)", [str(row.stratum) for row in rows])
    panel.measure("y", QUANTITIES[case.metric].difference())
    page.explanation = "The early checkpoint's quintiles sort the positions of both."
