"""Two profiles on one scale, and their difference: the figure of `bbp diff`."""

from collections.abc import Sequence

from bbp.core.interventions import Intervention
from bbp.report.difference import Difference
from bbp.report.figures.data import FigureData
from bbp.report.figures.page import LARGE, Layout, Page
from bbp.report.figures.style import shorten, styled
from bbp.report.labels import QUANTITIES, Quantity
from bbp.stats.difference import shallower

DEPTH = Quantity("relative depth", "0 is the first block, 1 the last")


def overlay(differences: Sequence[Difference], intervention: Intervention, layout: Layout) -> Page:
    """A row of panels for each text."""
    with styled():
        page = Page("Two profiles and their difference", 2, LARGE, layout)
        page.names_its_data = not layout.is_bare or len(differences) > 1
        for difference in differences:
            _draw(difference, intervention, page)
        return page.finish()


def _draw(difference: Difference, intervention: Intervention, page: Page) -> None:
    sides, metric = (difference.a, difference.b), difference.a.series.metric
    data = FigureData(
        difference.text, " ".join(difference.notes), None, None, metric, intervention, difference.rows, []
    )
    profiles, change, grid = page.panel(data), page.panel(data, "B minus A"), shallower(*sides)
    by_depth = sides[0].n_blocks != sides[1].n_blocks
    for index, (part, side, name) in enumerate(zip("AB", sides, shorten([x.name for x in sides], 40), strict=True)):
        places = side.depths if by_depth else side.series.blocks
        profiles.points(places, data.find("response", part=part), f"{part}: {name}", index, join=True)
    change.points(grid.depths if by_depth else grid.series.blocks, data.find("difference"), series=2)
    for panel, quantity in ((profiles, QUANTITIES[metric]), (change, QUANTITIES[metric].difference("difference"))):
        panel.zero()
        panel.measure("y", quantity)
        if by_depth:
            panel.measure("x", DEPTH, (0, 1))
        else:
            panel.whole_numbers(intervention.axis_label, grid.series.blocks)
