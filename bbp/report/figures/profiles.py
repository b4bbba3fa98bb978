"""Each checkpoint's response against depth."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.figures.style import COLOURS
from bbp.report.labels import QUANTITIES, checkpoint_labels

MOST_BANDS = 6


def draw(data: FigureData, page: Page) -> None:
    rows, series = data.require("response"), data.series
    count, blocks = len(series.checkpoints), series.blocks
    panel = page.panel(data, series.checkpoints[0].name if count == 1 else "", scale="response")
    colours = panel.colour_key(*checkpoint_labels(series.checkpoints)) if count > 1 else COLOURS
    for index, colour in zip(range(count), colours, strict=False):
        own = rows[index * len(blocks) : (index + 1) * len(blocks)]
        is_main = count <= MOST_BANDS or index in (0, count - 1)
        marker = "o" if is_main and len(blocks) <= 25 else ""
        panel.axes.plot(blocks, values(own), color=colour, marker=marker, markersize=2, linewidth=1 if is_main else 0.4)
        has_band = index in (0, count - 1) or (is_main and not data.mean_of)
        if has_band and len(blocks) == 1:
            panel.axes.vlines(blocks, values(own, "low"), values(own, "high"), color=colour, alpha=0.5)
        elif has_band:
            panel.axes.fill_between(blocks, values(own, "low"), values(own, "high"), color=colour, alpha=0.2, lw=0)
    panel.cite(rows, "Bands")
    if (count > MOST_BANDS and series.windows) or (count > 2 and data.mean_of):
        panel.remarks.append("Only the first and last checkpoints have bands.")
    panel.zero()
    panel.whole_numbers(data.intervention.axis_label, blocks)
    panel.measure("y", QUANTITIES[data.metric])
