"""How much of the matched response each model predicts on held-out windows."""

from bbp.report.declaration import Unit
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.figures.style import COLOURS
from bbp.report.labels import Quantity
from bbp.report.tables import format_estimate


def draw(data: FigureData, page: Page) -> None:
    rows, adequate = data.require("heldout_r2")[::-1], data.one("adequate")
    has_verdict = adequate.method and not data.mean_of
    panel = page.panel(data, f"{adequate.method}: {format_estimate(adequate, Unit.VERDICT)}" if has_verdict else "")
    panel.axes.barh(range(len(rows)), values(rows), 0.6, color=COLOURS[0])
    panel.axes.hlines(range(len(rows)), values(rows, "low"), values(rows, "high"), color="black", linewidth=0.9)
    panel.cite(rows)
    names = [(row.part or "").replace("_", "-\n") + (" (undefined)" if row.estimate is None else "") for row in rows]
    panel.categories("y", "Model", names)
    panel.measure("x", Quantity("held-out R² of log JS"), (min(0, panel.axes.get_xlim()[0]), 1))
    page.explanation = (
        "Base has depth and run. Magnitude and propagation each add one term, joint adds both,"
        " and checkpoint-aware adds the checkpoint and its products with them."
    )
