"""Each block's change from the first checkpoint to the last."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES


def draw(case: FigureData, page: Page) -> None:
    rows, field = case.require("change"), case.field
    panel = page.panel(case, f"{field.checkpoints[0].name} to {field.checkpoints[-1].name}", scale="change")
    panel.points(field.blocks, rows)
    panel.zero()
    panel.whole_numbers(case.intervention.axis_label, field.blocks)
    panel.measure("y", QUANTITIES[case.metric].difference())
    page.explanation = "Each interval is for its own block, with no correction for their number."
