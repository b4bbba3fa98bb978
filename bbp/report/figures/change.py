"""Each block's change from the first checkpoint to the last."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES


def draw(data: FigureData, page: Page) -> None:
    rows, series = data.require("change"), data.series
    panel = page.panel(data, f"{series.checkpoints[0].name} to {series.checkpoints[-1].name}", scale="change")
    panel.points(series.blocks, rows)
    panel.zero()
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.measure("y", QUANTITIES[data.metric].difference())
    if any(row.resampled for row in rows):
        page.explanation = "Each interval is for its own block, with no correction for their number."
