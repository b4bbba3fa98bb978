"""The size of a matched perturbation on its way through the later blocks."""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import Quantity

NAMES = ("in", "1st", "2nd", "3rd", "norm")
SIZE = Quantity("perturbation", "relative RMS")


def draw(data: FigureData, page: Page) -> None:
    sizes, places = data.require("size"), np.arange(len(NAMES), dtype=np.float64)
    levels, change = (
        page.panel(data, "at each checkpoint", scale="size"),
        page.panel(data, "final minus early", scale="d"),
    )
    levels.points(places - 0.05, sizes[: len(NAMES)], "early checkpoint", join=True)
    levels.points(places + 0.05, sizes[len(NAMES) :], "final checkpoint", 1, join=True)
    change.points(places, data.find("size_change"), "final minus early", 2, join=True)
    for panel, quantity in ((levels, SIZE), (change, SIZE.difference())):
        panel.zero()
        panel.categories("x", "Place", NAMES)
        panel.measure("y", quantity)
    page.explanation = (
        "The places are the injection (in), the thirds of the remaining blocks, and after the final normalization."
    )
