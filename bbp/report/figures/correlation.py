"""How alike the checkpoints order the blocks: every pair, and by how far apart they are."""

import numpy as np

from bbp.core.profiles import Unsupported
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.labels import QUANTITIES, RHO, checkpoint_labels, sentence

# Most correlations lie near 1, so the bands narrow there.
BANDS = (-1, 0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1)


def draw(data: FigureData, page: Page) -> None:
    if len(data.series.checkpoints) < 2:
        raise Unsupported("there is only one checkpoint")
    rows, by_lag = data.require("rho"), data.find("lag_rho")
    paired = [row for row in rows if row.versus == rows[0].versus]  # of a very long run, only some
    label, names = checkpoint_labels(data.checkpoints(paired))
    matrix = page.panel(data)
    matrix.banded_heat(values(rows).reshape(len(names), -1), RHO, BANDS)
    matrix.remarks += [sentence(rows[0].note)] if rows[0].note else []
    matrix.categories("x", label, names, ordered=True)
    matrix.categories("y", label, names, ordered=True)

    panel, lags, split_half = page.panel(data, scale="rho"), range(1, len(by_lag) + 1), data.one("split_half_rho")
    panel.points(lags, by_lag, "mean over pairs", join=True)
    panel.level(split_half, "two halves of one checkpoint's windows")
    panel.cite([split_half], "Dashed line")
    panel.zero()
    panel.whole_numbers("Checkpoints apart", lags)
    panel.measure("y", RHO, (np.nanmin([0, *values([*by_lag, split_half]), *values(by_lag, "low")]) - 0.15, 1.05))
    page.explanation = (
        f"Blocks are ranked by {QUANTITIES[data.metric].name}. The dashed line compares two halves of the"
        " windows at one checkpoint, so it shows how far sampling noise alone lowers a correlation."
    )
