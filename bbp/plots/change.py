"""Each block's change from the first checkpoint to the last."""

from bbp.plots.case import Case
from bbp.plots.labels import QUANTITIES, block_label
from bbp.plots.page import Page


def draw(case: Case, page: Page) -> None:
    rows, field = case.require("change"), case.field
    panel = page.panel(case, f"{field.checkpoints[0].name} to {field.checkpoints[-1].name}", scale="change")
    panel.points(field.blocks, rows)
    panel.zero()
    panel.whole_numbers(block_label(case.intervention), field.blocks)
    panel.measure("y", QUANTITIES[case.metric].difference())
    page.explanation = "Each interval is for its own block, with no correction for their number."
