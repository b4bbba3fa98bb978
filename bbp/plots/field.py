"""The response as a map of checkpoints and blocks."""

import numpy as np

from bbp.plots.case import Case
from bbp.plots.labels import QUANTITIES, block_label, checkpoint_labels
from bbp.plots.page import Page


def draw(case: Case, page: Page) -> None:
    field, panel = case.field, page.panel(case)
    every = np.concatenate([x.profiles.ravel() for x in case.fields])
    panel.heat(field.blocks, field.profiles, QUANTITIES[case.metric], (min(0, every.min()), every.max()))
    panel.whole_numbers(block_label(case.intervention), field.blocks)
    panel.axes.set_xlim(field.blocks[0] - 0.5, field.blocks[-1] + 0.5)
    panel.categories("y", *checkpoint_labels(field.checkpoints), ordered=True)
    page.explanation = "A row is a checkpoint, however far apart they lie. A trajectory has one colour scale."
