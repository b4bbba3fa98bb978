"""Is the last profile only a shifted and scaled first one?"""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.figures.style import COLOURS, GREY
from bbp.report.labels import QUANTITIES, Quantity


def draw(data: FigureData, page: Page) -> None:
    [slope], series, quantity = data.require("affine_slope"), data.series, QUANTITIES[data.metric]
    r2, intercept = data.one("affine_r2"), data.one("affine_intercept")
    plain = Quantity("R²")
    fit = page.panel(data, f"R² {plain.estimate(r2)}, slope {plain.estimate(slope)}")
    first, last = series.profiles[[0, -1]]
    ends = np.array([first.min(), first.max()])
    fit.axes.plot(first, last, "o", color=COLOURS[0], label="a block")
    fit.axes.plot(ends, values([intercept]) + values([slope]) * ends, color=GREY, label="least squares")
    fit.cite([r2], "R²")
    for side, word in (("x", "first"), ("y", "last")):
        fit.measure(side, Quantity(f"{word} {quantity.name}", quantity.unit, quantity.factor))

    panel = page.panel(data, f"{series.checkpoints[0].name} to {series.checkpoints[-1].name}", scale="residual")
    panel.points(series.blocks, data.find("affine_residual"))
    least = 0.01 * abs(last).max()  # or an exact fit's rounding errors would fill the panel
    panel.axes.update_datalim([(series.blocks[0], -least), (series.blocks[0], least)])
    panel.zero()
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.measure("y", quantity.difference("residual"))
