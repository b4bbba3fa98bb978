"""What do the other interventions do, beside the bypass of the whole block? This comparison is bbp's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader, series_group
from bbp.analyses.phrases import QUANTITIES, listed, means_by, on_average, written
from bbp.core.estimates import Estimate, Options
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, GENTLER, PARTS, ROUNDING, Intervention
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.stats.ranks import CONSTANT, spearman
from bbp.stats.resampling import WindowBootstrap
from bbp.store.profiles import read_profiles

# One run on one domain, by the intervention's name. The bypass comes first.
ByIntervention = Mapping[str, ProfileSeries]


def beside_bypass(names: Sequence[str], reader: TrajectoryReader, metric: str, _options: Options) -> Iterator[Group]:
    """Give the bypass with the interventions of these names, or else with all that have no analysis of their own."""
    if not reader.profiles:
        return
    if reader.intervention.name != BYPASS.name:
        raise Unsupported("it compares several interventions, so leave out --intervention")
    measured = [replace(x, ends=False) for x in reader.interventions if x.name != BYPASS.name]
    apart = {*PARTS, *GENTLER, *ROUNDING} - {x.name for x in measured if x.span}
    chosen = [x for x in measured if (str(x) in names if names else x.name not in apart)]
    if not chosen:
        raise Unsupported(f"it needs bbp eval --intervention {' --intervention '.join(names) or 'span:2, for example'}")
    by_place = {(series.run, series.domain): {str(BYPASS): series} for series in reader.series(metric)}
    for intervention in chosen:
        wanted = replace(intervention, ends=reader.intervention.ends)
        for stored in read_profiles(reader.db, reader.trajectory, wanted, without=reader.excluded):
            if (known := by_place.get((stored.run, stored.domain))) and metric in stored.by_metric:
                series = stored.by_metric[metric].at({x.order for x in known[str(BYPASS)].checkpoints})
                if series.checkpoints:
                    known[str(intervention)] = series
    with_ends = " with the first and last blocks" if reader.intervention.ends else ""
    for stored in reader.profiles:
        group = series_group(stored, metric)
        if len(known := by_place.get((stored.run, stored.domain), {})) > 1:
            yield replace(group, data=[known])
        else:
            yield Group([], group.labels, [f"{stored.domain} has no whole profile of {listed(chosen)}{with_ends}"])


def at_last_common(measured: ByIntervention) -> ByIntervention:
    """Keep only the last checkpoint at which all the interventions were measured."""
    if not (common := set.intersection(*({x.order for x in series.checkpoints} for series in measured.values()))):
        raise Unsupported(f"{listed(list(measured)[1:])} were measured at different checkpoints")
    return {name: series.at([max(common)]) for name, series in measured.items()}


def interventions(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Give each intervention's profile at the last checkpoint that has it, and the bypass at the latest of those."""
    draws = WindowBootstrap(measured[str(BYPASS)], options)
    bypass = measured[str(BYPASS)]
    latest = max(x.checkpoints[-1].order for name, x in measured.items() if name != str(BYPASS))
    for name, series in measured.items():
        shown = series.at([latest]) if series is bypass else series
        checkpoint = shown.checkpoints[-1]
        means = draws.sums(shown, -1).means
        labels = {"part": name, "checkpoint": checkpoint.name}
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


def answer(evidence: Evidence) -> str:
    means = means_by("part", rows := evidence.find("interventions", "mean_response"))
    sizes = (f"{written(mean, evidence.quantity)} for {name}" for name, mean in means.items())
    return f"The mean {evidence.quantity.name} is{on_average(rows)} {listed(sizes, 8)}."


def draw_interventions(data: FigureData, page: Page, names: Mapping[str, str] | None = None) -> None:
    """Draw each intervention's profile beside the bypass's."""
    means = data.require("mean_response")
    panel = page.panel(data, listed(row.checkpoint for row in means), scale="response")
    for index, mean in enumerate(means):
        rows = data.find("response", part=mean.part)
        part = mean.part or ""
        shift = 0.3 * (index / max(1, len(means) - 1) - 0.5)  # or their intervals would hide one another
        panel.points(np.add(column(rows, "block"), shift), rows, (names or {}).get(part, part), index, join=True)
    panel.whole_numbers("Block", data.series.blocks)
    panel.from_zero(QUANTITIES[data.metric])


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
        panel.whole_numbers("First block", blocks)
        panel.categories("y", "Number of blocks, N", [str(measured[x].span or 1) for x in parts])


ANALYSIS = Analysis(
    name="interventions",
    question="What do the other interventions do?",
    version=4,
    read=partial(beside_bypass, ()),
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
