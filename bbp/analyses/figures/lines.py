"""A panel of values against blocks, with a line for each checkpoint."""

from dataclasses import replace
from typing import TYPE_CHECKING

from bbp.analyses.evidence import column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS
from bbp.analyses.phrases import checkpoint_labels
from bbp.core.estimates import Rows
from bbp.core.groups import grouped

if TYPE_CHECKING:
    from bbp.analyses.figures.panel import Panel

MOST_LINES = 6  # of more, only the first and the last stand out


def checkpoint_lines(
    data: FigureData, page: Page, rows: Rows, *, scale: str | None = None, most_bands: int = MOST_LINES
) -> "Panel":
    """Add the panel. With more than `most_bands` checkpoints, only the first and the last show their intervals."""
    if data.mean_of:  # the ranges over runs and texts would hide the lines
        rows = [replace(row, low=None, high=None) for row in rows]
    lines = list(grouped((row.checkpoint, row) for row in rows).values())
    checkpoints = data.checkpoints([line[0] for line in lines])
    blocks = [row.block or 0 for row in lines[0]]
    panel = page.panel(data, checkpoints[0].name if len(lines) == 1 else "", scale=scale)
    key = panel.line_key if len(lines) <= MOST_LINES else panel.colour_key
    colours = key(*checkpoint_labels(checkpoints)) if len(lines) > 1 else COLOURS
    has_every_band = len(lines) <= most_bands
    for index, (line, colour) in enumerate(zip(lines, colours, strict=False)):
        is_end = index in (0, len(lines) - 1)
        is_main = is_end or len(lines) <= MOST_LINES
        marker = "o" if is_main and len(blocks) <= 25 else ""
        panel.axes.plot(
            blocks, column(line), color=colour, marker=marker, markersize=2, linewidth=1 if is_main else 0.4
        )
        if is_end or has_every_band:
            panel.band(blocks, line, colour)
    panel.cite(rows, "Bands")
    if not has_every_band and any(row.low is not None for row in rows):
        panel.remarks.append("Only the first and last checkpoints have bands.")
    panel.whole_numbers(data.intervention.axis_label, blocks)
    return panel
