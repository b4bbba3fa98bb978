"""How alike the checkpoints order the blocks: every pair, and by how far apart they are."""

import numpy as np

from bbp.core.profiles import Unsupported
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES, RHO, checkpoint_labels


def draw(case: FigureData, page: Page) -> None:
    if len(case.field.checkpoints) < 2:
        raise Unsupported("there is only one checkpoint")
    rows, by_lag = case.require("rho"), case.find("lag_rho")
    label, names = checkpoint_labels(case.field.checkpoints)
    matrix = page.panel(case)
    matrix.heat(range(len(names)), values(rows).reshape(len(names), -1), RHO, (-1, 1))
    matrix.categories("x", label, names, ordered=True)
    matrix.categories("y", label, names, ordered=True)

    panel, lags, split_half = page.panel(case, scale="rho"), range(1, len(names)), case.one("split_half_rho")
    panel.points(lags, by_lag, "mean over pairs", join=True)
    panel.level(split_half, "split-half level")
    panel.cite([split_half], "Split-half level")
    panel.zero()
    panel.whole_numbers("Lag (checkpoints)", lags)
    panel.measure("y", RHO, (np.nanmin([0, *values([*by_lag, split_half])]) - 0.15, 1.05))
    page.explanation = (
        f"Blocks are ranked by {QUANTITIES[case.metric].name}. The split-half level compares two halves of the"
        " windows at one checkpoint, so it shows how far sampling noise alone lowers a correlation."
    )
