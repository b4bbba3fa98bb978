"""The natural response, the size of the missing update, and the response at a matched size."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, checkpoint_labels

# Each panel's subtitle, metric, levels and change.
PANELS = (
    ("natural bypass", "js", "natural_level", "natural_change"),
    ("missing update", "r_nat", "natural_level", "natural_change"),
    ("matched size", "js", "matched_level", "adjusted_change"),
)


def draw(data: FigureData, page: Page) -> None:
    data.require("matched_level")
    for subtitle, metric, level, contrast in PANELS:
        rows, change, quantity = data.find(level, metric=metric), data.one(contrast, metric=metric), QUANTITIES[metric]
        panel = page.panel(data, f"{subtitle}, change\n{quantity.estimate(change)}", scale=subtitle)
        panel.points([0, 1], rows, join=True)
        panel.cite([change])
        panel.zero()
        panel.categories("x", *checkpoint_labels(data.checkpoints(rows)), ordered=True)
        panel.measure("y", quantity)
    page.explanation = (
        "Means over blocks and positions, and at a matched size over scales too."
        " The matched change is adjusted for executed size, depth and scale."
    )
