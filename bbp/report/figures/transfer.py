"""Do blocks picked on one domain hold the change on another?"""

import numpy as np

from bbp.core.profiles import Floats
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import Panel, values
from bbp.report.labels import QUANTITIES, RHO, SHARE, Quantity

MOST_NUMBERED = 5


def draw(case: FigureData, page: Page) -> None:
    case.require("transfer_share")
    measured = [row.domain or "" for row in case.find("leave_one_out_share")]
    picked = list(dict.fromkeys(x.domain for x in case.fields if case.find("change_rho", versus=x.domain)))

    def cells(name: str) -> Floats:
        known = {(row.domain, row.versus): row.estimate for row in case.find(name)}
        return np.array([[known.get((y, x)) for x in picked] for y in measured], np.float64)

    shares = np.column_stack([cells("transfer_share"), values(case.find("leave_one_out_share"))])
    panel = page.panel(case, f"chance is {SHARE.estimate(case.one('chance'), '%')}")
    _matrix(panel, shares, SHARE, (0, 1))
    panel.categories("x", "Top blocks picked on", [*picked, "all others"], ordered=True)
    panel.categories("y", "Measured on", measured, ordered=True)

    panel = page.panel(case, "correlation of the blocks' changes")
    _matrix(panel, cells("change_rho"), RHO, (-1, 1))
    panel.categories("x", "Domain", picked, ordered=True)
    panel.categories("y", "Domain", measured, ordered=True)
    page.explanation = f"The change is in {QUANTITIES[case.metric].name}. These values have no intervals."


def _matrix(panel: Panel, cells: Floats, quantity: Quantity, limits: tuple[float, float]) -> None:
    panel.heat(range(cells.shape[1]), cells, quantity, limits)
    for (y, x), value in np.ndenumerate(cells if max(cells.shape) <= MOST_NUMBERED else cells[:0]):
        if np.isfinite(value):
            is_dark = abs(value) > 0.6 if limits[0] else value < 0.55
            text = quantity.number(round(value, 2))
            panel.axes.text(x, y, text, ha="center", va="center", color="white" if is_dark else "black")
