"""Each block's update against the other blocks', through training."""

from dataclasses import replace

import numpy as np

from bbp.report.analyses.idle import RELATIVE
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.figures.style import COLOURS, GREY
from bbp.report.labels import checkpoint_labels
from bbp.stats.idle import IDLE_BELOW

FLOOR = 1e-4  # a logarithmic axis has no zero


def draw(data: FigureData, page: Page) -> None:
    rows, blocks = data.require("relative_update"), data.series.blocks
    # A mean over runs would hide a block that is idle in one of them.
    sizes = values(rows, "low" if data.mean_of else "estimate").reshape(-1, len(blocks)).clip(min=FLOOR)
    checkpoints = data.checkpoints(rows[:: len(blocks)])
    panel = page.panel(
        replace(data, combined_by="smallest"), checkpoints[0].name if len(checkpoints) == 1 else "", scale="size"
    )
    if len(checkpoints) == 1:
        panel.axes.plot(blocks, sizes[0], color=COLOURS[0], marker="o")
        panel.whole_numbers("Block", blocks)
    else:
        is_named = (sizes < IDLE_BELOW).any(0)
        if not is_named.all():
            lines = panel.axes.plot(sizes[:, ~is_named], color=COLOURS[0], linewidth=0.6, alpha=0.6)
            lines[0].set_label("a block that is never idle")
        for place in np.flatnonzero(is_named):
            panel.axes.plot(sizes[:, place], color=COLOURS[1], label="a block that is idle at some point")
            lowest = int(np.nanargmin(sizes[:, place]))
            if is_named.sum() <= 3:
                side = "right" if 2 * lowest >= len(sizes) else "left"
                where = lowest, sizes[lowest, place]
                panel.axes.annotate(f"block {blocks[place]}", where, (0, -8), textcoords="offset points", ha=side)
        panel.categories("x", *checkpoint_labels(checkpoints), ordered=True)
    panel.axes.axhline(IDLE_BELOW, color=GREY, linestyle="--", linewidth=0.9, label="idle below this")
    panel.measure("y", RELATIVE)
    panel.logarithmic(RELATIVE.factor)
    panel.axes.set_ylim(min(IDLE_BELOW, np.nanmin(sizes)) / 4, 1.5 * max(1, np.nanmax(sizes)))
    if (sizes == FLOOR).any():
        panel.remarks.append(f"Sizes below {FLOOR:.2%} are drawn at that level.")
    page.explanation = "The size is r_nat over the upper quartile of the other blocks' at the same checkpoint."
