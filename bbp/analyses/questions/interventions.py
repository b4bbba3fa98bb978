"""What do the other interventions do, beside the bypass of the whole block? This comparison is bbp's own."""

from collections.abc import Iterator, Mapping

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import QUANTITIES, listed, mean_amount, means_by_block
from bbp.core.estimates import Estimate, Options, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import CONSTANT, spearman
from bbp.stats.resampling import WindowBootstrap

# One run on one domain, by the intervention's name. The bypass comes first.
ByIntervention = Mapping[str, ProfileSeries]


def at_last_common(measured: ByIntervention) -> ByIntervention:
    """Keep only the last checkpoint at which all the interventions were measured."""
    if not (common := set.intersection(*({x.order for x in series.checkpoints} for series in measured.values()))):
        raise Unsupported(f"{listed(list(measured)[1:])} were measured at different checkpoints")
    return {name: series.at([max(common)]) for name, series in measured.items()}


def interventions(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Give each intervention's profile at the last checkpoint that has it, and the bypass at the latest of those."""
    draws, bypass = WindowBootstrap(measured[str(BYPASS)], options), measured[str(BYPASS)]
    latest = max(x.checkpoints[-1].order for name, x in measured.items() if name != str(BYPASS))
    for name, series in measured.items():
        shown = series.at([latest]) if series is bypass else series
        checkpoint = shown.checkpoints[-1]
        means, labels = draws.sums(shown, -1).means, {"part": name, "checkpoint": checkpoint.name}
        yield draws.row("mean_response", means.mean(1), is_mean=True, **labels)
        if series is not bypass:
            whole = draws.sums(bypass, bypass.checkpoints.index(checkpoint)).means[: len(means)]
            whole = whole[:, [bypass.blocks.index(block) for block in shown.blocks]]
            yield draws.row("rho_to_bypass", spearman(means, whole), CONSTANT, is_mean=False, **labels)
        yield from draws.block_rows("response", shown.blocks, means, is_mean=True, **labels)


LABELS = {
    "mean_response": Label("Mean response over blocks", Unit.METRIC),
    "rho_to_bypass": Label("Rank correlation with the bypass", Unit.CORRELATION),
    "response": Label("Response", Unit.METRIC, is_detail=True),
}


def answer(evidence: Evidence) -> Iterator[str]:
    rows = evidence.find("interventions", "mean_response")
    means = {row.part or "": select(rows, "mean_response", part=row.part) for row in rows}
    if not means:
        return
    sizes = (f"{mean_amount(of_name, evidence.quantity)} for {name}" for name, of_name in means.items())
    yield f"The mean {evidence.quantity.name} is {listed(sizes, 8)}."
    for name in list(means)[1:]:
        blocks = means_by_block(evidence.find("interventions", "response", part=name))
        least, most = min(blocks, key=blocks.__getitem__), max(blocks, key=blocks.__getitem__)
        summary = Intervention.parse(name).summary
        yield f"“{name}” {summary}; its response is highest at block {most} and lowest at block {least}."


def draw_interventions(data: FigureData, page: Page, names: Mapping[str, str] | None = None) -> None:
    """Draw each intervention's profile beside the bypass's."""
    means = data.require("mean_response")
    panel = page.panel(data, listed(row.checkpoint for row in means), scale="response")
    for index, mean in enumerate(means):
        rows, part = data.find("response", part=mean.part), mean.part or ""
        shift = 0.3 * (index / max(1, len(means) - 1) - 0.5)  # or their intervals would hide one another
        panel.points(np.add(column(rows, "block"), shift), rows, (names or {}).get(part, part), index, join=True)
    panel.zero()
    panel.whole_numbers("Block", data.series.blocks)
    panel.measure("y", QUANTITIES[data.metric])


def draw_ranges(data: FigureData, page: Page) -> None:
    """Draw a map of first block against length, for each intervention that was measured at several lengths."""
    measured = {x.part: Intervention.parse(x.part or "") for x in data.require("mean_response")}
    kinds = grouped(("span" if x == BYPASS else x.name, part) for part, x in measured.items())
    if not (kinds := {name: parts for name, parts in kinds.items() if len(parts) > 1}):
        raise Unsupported("it needs several lengths, as in bbp eval --intervention span:2 --intervention span:3")
    blocks = data.series.blocks
    for name, parts in kinds.items():
        cells = np.full((len(parts), len(blocks)), np.nan)
        for line, part in zip(cells, parts, strict=True):
            responses = column(data.find("response", part=part))
            line[: len(responses)] = responses
        panel = page.panel(data, f"{name}:N at {listed(data.one('mean_response', part=x).checkpoint for x in parts)}")
        panel.heat(blocks, cells, QUANTITIES[data.metric], (min(0, np.nanmin(cells)), np.nanmax(cells)))
        panel.number_cells(cells, QUANTITIES[data.metric], cells < 0.55 * np.nanmax(cells), blocks)
        panel.whole_numbers("First block", blocks)
        panel.categories("y", "Number of blocks, N", [str(measured[x].span or 1) for x in parts])


ANALYSIS = Analysis(
    name="interventions",
    question="What do the other interventions do?",
    version=3,
    takes=Input.OTHER_INTERVENTIONS,
    compute=interventions,
    labels=LABELS,
    answer=answer,
    figures=(
        Plot(
            "interventions",
            draw_interventions,
            "Other interventions beside the bypass",
            "Each line is one intervention. One that covers several blocks is drawn at the first of them.",
        ),
        Plot(
            "ranges",
            draw_ranges,
            "The response to a range of blocks",
            "Each cell is a range of blocks in a row, placed by its first block and its length.",
        ),
    ),
    method="Each intervention is shown at the last checkpoint at which it was measured."
    " --intervention NAME gives the whole analysis for any one of them.",
    needs_two_checkpoints=False,
)
