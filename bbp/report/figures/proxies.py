"""How well each proxy ranks the measured response, through training."""

import numpy as np

from bbp.core.metrics import PROXIES
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, RHO, checkpoint_labels


def draw(data: FigureData, page: Page) -> None:
    data.require("checkpoint_proxy_rho")
    panel = page.panel(data)
    for index, name in enumerate(PROXIES):
        if rows := data.find("checkpoint_proxy_rho", part=name):
            # Proxies often rank alike, and would hide one another.
            panel.points(np.arange(len(rows)) + 0.1 * (index - 1), rows, QUANTITIES[name].name, index, join=True)
    panel.zero()
    panel.categories("x", *checkpoint_labels(data.series.checkpoints), ordered=True)
    panel.measure("y", RHO, (-1.05, 1.05))
    page.explanation = (
        f"Each proxy against {QUANTITIES[data.metric].name}, across blocks. There are no confidence intervals."
    )
