"""Every run's mean response through training, in each metric."""

from bbp.report.figures.data import FigureData
from bbp.report.figures.page import Page
from bbp.report.figures.panel import values
from bbp.report.figures.style import COLOURS
from bbp.report.labels import QUANTITIES, checkpoint_labels


def draw(data: FigureData, page: Page) -> None:
    data.require("run_response")
    for change in data.find("endpoint_change"):
        metric = change.metric or ""
        runs = [data.find("run_response", metric=metric, part=x.part) for x in data.find("run_change", metric=metric)]
        quantity, rising = QUANTITIES[metric], data.one("runs_rising", metric=metric).estimate
        amount = quantity.estimate(change, " points" if quantity.is_share else "")
        subtitle = f"change {amount}"
        if len(runs) > 1:
            subtitle += f"\nrises in {rising:.0f} of {len(runs)} runs"
        panel = page.panel(data, "" if data.mean_of else subtitle, scale=metric)
        for own in runs:
            marker = "o" if len(own) <= 12 else ""
            panel.axes.plot(values(own), color=COLOURS[0], marker=marker, markersize=2, linewidth=0.8, alpha=0.7)
        panel.cite([] if data.mean_of else [change], "Brackets")
        panel.categories("x", *checkpoint_labels(data.checkpoints(runs[0])), ordered=True)
        panel.measure("y", quantity)
    page.explanation = "A line is a run. The change is from the first checkpoint to the last, averaged over runs."
