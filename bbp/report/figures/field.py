"""The response as a map of checkpoints and blocks."""

import numpy as np

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.labels import QUANTITIES, checkpoint_labels


def draw(case: FigureData, page: Page) -> None:
    field, panel = case.field, page.panel(case)
    every = np.concatenate([x.profiles.ravel() for x in case.fields])
    panel.heat(field.blocks, field.profiles, QUANTITIES[case.metric], (min(0, every.min()), every.max()))
    panel.whole_numbers(case.intervention.axis_label, field.blocks)
    panel.axes.set_xlim(field.blocks[0] - 0.5, field.blocks[-1] + 0.5)
    panel.categories("y", *checkpoint_labels(field.checkpoints), ordered=True)
    page.explanation = "A row is a checkpoint, however far apart they lie. A trajectory has one colour scale."
