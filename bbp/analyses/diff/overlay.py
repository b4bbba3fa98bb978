"""The figure of a difference: both profiles on one scale, and B minus A."""

from collections.abc import Sequence

from bbp.analyses.diff.difference import Difference, shallower
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import LARGE, Layout, Page
from bbp.analyses.figures.style import COLOURS, shorten, styled
from bbp.analyses.phrases import QUANTITIES, Quantity, amount
from bbp.core.interventions import Intervention

DEPTH = Quantity("relative depth", "0 is the first block, 1 the last")


def overlay(differences: Sequence[Difference], intervention: Intervention, layout: Layout) -> Page:
    """Draw both profiles and their difference, with a row of panels for each text."""
    with styled():
        page = Page("Two profiles and their difference", 2, LARGE, layout, len(differences))
        for difference in differences:
            _draw(difference, intervention, page)
        return page.finish()


def _draw(difference: Difference, intervention: Intervention, page: Page) -> None:
    sides = difference.a, difference.b
    metric = difference.a.series.metric
    data = FigureData(
        difference.text, " ".join(difference.notes), None, None, metric, intervention, difference.rows, []
    )
    losses = (f"intact loss: {amount(row, QUANTITIES['intact_nll'])}" for row in difference.loss)
    profiles = page.panel(data)
    change = page.panel(data, "\n".join(["B minus A", *losses]))
    grid = shallower(*sides)
    by_depth = sides[0].n_blocks != sides[1].n_blocks
    for index, (part, side, name) in enumerate(zip("AB", sides, shorten([x.name for x in sides], 40), strict=True)):
        places = side.depths if by_depth else side.series.blocks
        profiles.points(places, data.find("response", part=part), f"{part}: {name}", index, join=True)
        for run in side.runs if len(side.runs) > 1 else ():
            profiles.axes.plot(places, run.profiles[0], color=COLOURS[index], linewidth=0.6, alpha=0.35, zorder=1)
            profiles.methods.append("A faint line is one run, and a strong one is the mean of the runs.")
    places = grid.depths if by_depth else grid.series.blocks
    change.points(places, data.find("difference"), series=2)
    if stars := [x for x, block in zip(places, grid.series.blocks, strict=True) if block in difference.starred]:
        label = "significant after Holm's correction"
        change.axes.plot(
            stars, [1] * len(stars), "k*", transform=change.axes.get_xaxis_transform(), clip_on=False, label=label
        )
    profiles.allow_logarithmic(from_zero=True)
    for panel, quantity in ((profiles, QUANTITIES[metric]), (change, QUANTITIES[metric].difference("difference"))):
        panel.from_zero(quantity)
        if by_depth:
            panel.measure("x", DEPTH, (0, 1))
        else:
            panel.whole_numbers(intervention.axis_label, grid.series.blocks)
