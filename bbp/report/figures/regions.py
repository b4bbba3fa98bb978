"""The shallow, middle and deep blocks' shares of the change."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, SHARE
from bbp.stats.regions import REGIONS

SERIES = {"": "all blocks", "_without_first": "without the first"}


def draw(data: FigureData, page: Page) -> None:
    data.require("shallow_share")
    panel = page.panel(data)
    panel.bars([(label, [data.one(f"{x}_share{suffix}") for x in REGIONS]) for suffix, label in SERIES.items()])
    panel.categories("x", "Third of the blocks", REGIONS)
    panel.measure("y", SHARE, (0, 1.1))
    page.explanation = f"The change is in {QUANTITIES[data.metric].name}. These shares have no confidence intervals."
