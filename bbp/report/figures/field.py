"""The response as a map of checkpoints and blocks."""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, checkpoint_labels


def draw(data: FigureData, page: Page) -> None:
    series, panel = data.series, page.panel(data)
    every = np.concatenate([x.profiles.ravel() for x in data.all_series])
    panel.heat(series.blocks, series.profiles, QUANTITIES[data.metric], (min(0, every.min()), every.max()))
    panel.whole_numbers(data.intervention.axis_label, series.blocks)
    panel.axes.set_xlim(series.blocks[0] - 0.5, series.blocks[-1] + 0.5)
    panel.categories("y", *checkpoint_labels(series.checkpoints), ordered=True)
    page.explanation = "A row is a checkpoint, however far apart they lie. A trajectory has one colour scale."
