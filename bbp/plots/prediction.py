"""How much of the matched response each model predicts on held-out windows."""

from bbp.plots.case import Case
from bbp.plots.labels import Quantity
from bbp.plots.page import Page
from bbp.stats.tables import format_estimate


def draw(case: Case, page: Page) -> None:
    rows, adequate = case.require("heldout_r2"), case.one("adequate")
    panel = page.panel(case, f"{adequate.method}: {format_estimate(adequate)}" * bool(adequate.method), scale="r2")
    panel.bars([("", rows)])
    panel.zero()
    panel.categories("x", "Model", [(row.part or "").replace("checkpoint_aware", "+ checkpoint") for row in rows])
    panel.measure("y", Quantity("held-out R² of log JS"))
    page.explanation = (
        "Base has depth and run. Magnitude and propagation each add one term, joint adds both,"
        " and the last adds the checkpoint and its products with them."
    )
