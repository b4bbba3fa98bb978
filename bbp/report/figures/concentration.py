"""The top blocks' share of the change, on the same windows and on others, against chance."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, SHARE


def draw(data: FigureData, page: Page) -> None:
    [same], held_out = data.require("concentration"), data.one("heldout_concentration")
    chance, blocks = data.one("chance"), len(data.series.blocks)
    panel = page.panel(data, f"top {round((chance.estimate or 0) * blocks)} of {blocks} blocks")
    panel.bars([("", [same, held_out])], "Held-out")
    panel.level(chance, "an even share")
    panel.categories("x", "Windows that picked the blocks", ["the same", "the other half\n(held-out)"])
    panel.measure("y", SHARE, (0, 1.1))
    page.explanation = (
        f"The change is in {QUANTITIES[data.metric].name}. On the same windows, pure noise too beats an even share;"
        " go by the held-out bar."
    )
