"""The top blocks' share of the change, on the same windows and on others, against chance."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, SHARE


def draw(case: FigureData, page: Page) -> None:
    [same], held_out = case.require("concentration"), case.one("heldout_concentration")
    panel = page.panel(case, f"top {len(case.find('top_block_share'))} of {len(case.field.blocks)} blocks")
    panel.bars([("", [same, held_out])], "Held-out")
    panel.level(case.one("chance"), "chance")
    panel.categories("x", "Windows that picked the blocks", ["the same", "the other half\n(held-out)"])
    panel.measure("y", SHARE, (0, 1.1))
    page.explanation = (
        f"The change is in {QUANTITIES[case.metric].name}. The same-sample share is above chance even on pure noise;"
        " compare the held-out one."
    )
