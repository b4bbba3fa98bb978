"""Do blocks picked on one domain hold the change on another?"""

import numpy as np

from bbp.core.profiles import Floats
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import Panel, values
from bbp.report.labels import QUANTITIES, RHO, SHARE, Quantity
from bbp.report.phrases import written

MOST_NUMBERED = 5


def draw(data: FigureData, page: Page) -> None:
    data.require("transfer_share")
    domains = [row.domain or "" for row in data.find("leave_one_out_share")]

    def cells(name: str) -> Floats:
        known = {(row.domain, row.versus): row.estimate for row in data.find(name)}
        return np.array([[known.get((y, x)) for x in domains] for y in domains], np.float64)

    shares = np.column_stack([cells("transfer_share"), values(data.find("leave_one_out_share"))])
    panel = page.panel(data, f"an even share is {written(data.one('chance').estimate or 0, SHARE)}")
    _matrix(panel, shares, SHARE, (0, 1))
    panel.categories("x", "Top blocks picked on", [*domains, "all others"], ordered=True)
    panel.categories("y", "Measured on", domains, ordered=True)

    panel = page.panel(data, "correlation of the blocks' changes")
    _matrix(panel, cells("change_rho"), RHO, (-1, 1))
    panel.categories("x", "Text", domains, ordered=True)
    panel.categories("y", "Text", domains, ordered=True)
    page.explanation = f"The change is in {QUANTITIES[data.metric].name}. These values have no confidence intervals."


def _matrix(panel: Panel, cells: Floats, quantity: Quantity, limits: tuple[float, float]) -> None:
    panel.heat(range(cells.shape[1]), cells, quantity, limits)
    for (y, x), value in np.ndenumerate(cells if max(cells.shape) <= MOST_NUMBERED else cells[:0]):
        if np.isfinite(value):
            is_dark = abs(value) > 0.6 if limits[0] else value < 0.55
            text = quantity.number(round(value, 2))
            panel.axes.text(x, y, text, ha="center", va="center", color="white" if is_dark else "black")
