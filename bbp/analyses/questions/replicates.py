"""Do independent training runs change the same way?

The statistics and the bootstrap over runs are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column, judge_trends, trends
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS
from bbp.analyses.inputs import Group, TrajectoryReader, across
from bbp.analyses.phrases import QUANTITIES, checkpoint_labels, defined, trend_in_words
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.results import format_estimate, table_by_place
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.metrics import METRICS
from bbp.core.profiles import Floats, ProfileSeries, Unsupported
from bbp.stats.ranks import spearman, why_unranked
from bbp.stats.resampling import REPLICATE_SEED, Statistic, left_out, make_row, over_runs


def read(reader: TrajectoryReader, _metric: str, options: Options) -> Iterator[Group]:
    for metric in (*METRICS, "r_nat"):
        yield from across("run", reader, metric, options)


def on_common_checkpoints(members: Sequence[ProfileSeries], unit: str) -> tuple[list[ProfileSeries], list[Estimate]]:
    """Keep the checkpoints that all series have, and say what is left out. `unit` is run or domain."""
    several = [series for series in members if len(series.checkpoints) > 1]
    if not several:
        raise Unsupported("it needs two checkpoints")
    orders = {tuple(x.order for x in series.checkpoints) for series in several}
    if unit == "run" and len(orders) > 1 and not all(x.has_true_step for series in several for x in series.checkpoints):
        raise Unsupported("the runs have different checkpoints, and no steps in their names to match them by")
    common = set.intersection(*({x.order for x in series.checkpoints} for series in several))
    if len(common) < 2 or (unit == "domain" and len(several) < 2):
        raise Unsupported(f"the {unit}s do not have two steps in common")
    notes = []
    for series in members:
        lost = [x.name for x in series.checkpoints if x.order not in common]
        if len(series.checkpoints) < 2:
            notes.append(left_out(f"{unit} {getattr(series, unit)} has only one checkpoint"))
        elif lost:
            notes.append(
                left_out(f"{', '.join(lost)} of {unit} {getattr(series, unit)}: another {unit} lacks that step")
            )
    return [series.at(common) for series in several], notes


def replicates(members: Sequence[ProfileSeries], options: Options) -> Iterator[Estimate]:
    """Compute the mean change and the order's persistence over the runs of one domain, in one metric."""
    members, notes = on_common_checkpoints(members, "run")
    yield from notes
    changes = np.array([series.delta.mean() for series in members])
    first = members[0]
    if len(members) > 1:
        statistics = [_constant(change) for change in changes]
        mean_change = over_runs(statistics, 1, options, REPLICATE_SEED).row(0, "endpoint_change", "")
        yield replace(mean_change, note=f"{first.checkpoints[-1].name} against {first.checkpoints[0].name}")
    elif windows := first.windows:

        def change(weights: Floats) -> Floats:
            return np.asarray(windows[-1].weighted(weights).minus(windows[0].weighted(weights)).mean(1, keepdims=True))

        estimates = over_runs(
            [change], windows.totals.shape[-1], options, REPLICATE_SEED, first.no_windows, unit=first.unit
        )
        yield replace(estimates.row(0, "endpoint_change", ""), estimate=float(changes[0]))
    else:
        yield make_row("endpoint_change", changes[0], note=f"no interval: {first.no_windows}")
    yield make_row("runs_rising", np.count_nonzero(changes > 0))
    yield make_row("runs", len(members))

    # Where runs have the same positions, summing their totals keeps ties exact.
    totals, positions = (np.array([getattr(x.pooled, name) for x in members]) for name in ("totals", "positions"))
    profiles = totals / positions
    mean = totals.sum(0) / positions.sum(0) if (positions == positions[0]).all() else profiles.mean(0)
    run_rhos = spearman(profiles[:, 0], profiles[:, -1])
    why = why_unranked(next((x for x in members if x.is_flat[[0, -1]].any()), first), (0, -1))
    yield make_row("endpoint_rho", spearman(mean[0], mean[-1]), why)
    yield make_row("median_run_rho", np.median(run_rhos), why)
    for index, series in enumerate(members):
        yield make_row("run_change", changes[index], part=series.run)
        yield make_row("run_rho", run_rhos[index], why_unranked(series, (0, -1)), part=series.run)
        if len(members) > 1:
            yield make_row("leave_one_out_change", np.delete(changes, index).mean(), part=series.run)
        for checkpoint, profile in zip(first.checkpoints, profiles[index], strict=True):
            yield make_row("run_response", profile.mean(), part=series.run, checkpoint=checkpoint.name)


def _constant(value: float) -> Statistic:
    return lambda weights: np.full((len(weights), 1), value)


def _changes(evidence: Evidence) -> Rows:
    """Give the mean change on each text: over all runs where they can be compared, and otherwise in each run."""
    rows = evidence.find("replicates", "endpoint_change", metric=evidence.metric)
    over_runs = [row for row in rows if row.resampled == "runs"]
    sole_run = [row for row in rows if row.run is not None]
    return over_runs or sole_run or defined(evidence.find("bootstrap", "endpoint_change"))


def find_trends(evidence: Evidence) -> Rows:
    return trends("mean_trend", _changes(evidence))


VERDICT_WORDS = {
    "rises": "Yes.",
    "falls": "No.",
    "unclear": "Not clearly.",
    "mixed": "Not throughout.",
    "untested": "The data cannot say.",
}


def answer(evidence: Evidence) -> str:
    change = trend_in_words(_changes(evidence), evidence.found("mean_trend"), evidence.quantity)
    return f"{VERDICT_WORDS[evidence.verdict]} The mean {evidence.quantity.name} {change}."


def table(evidence: Evidence) -> Table | None:
    title = f"The change from the first checkpoint to the last, in {evidence.quantity.difference().unit}"
    return table_by_place(title, _changes(evidence), Unit.CHANGE)


def draw_replicates(data: FigureData, page: Page) -> None:
    """Draw every run's mean response through training, in each metric."""
    data.require("run_response")
    for change in data.find("endpoint_change"):
        metric = change.metric or ""
        runs = [data.find("run_response", metric=metric, part=x.part) for x in data.find("run_change", metric=metric)]
        quantity = QUANTITIES[metric]
        rising = data.one("runs_rising", metric=metric).estimate
        subtitle = f"change {format_estimate(change, Unit.CHANGE)}{' points' if quantity.is_share else ''}"
        if len(runs) > 1:
            subtitle += f"\nrises in {rising:.0f} of {len(runs)} runs"
        panel = page.panel(data, "" if data.mean_of else subtitle, scale=metric)
        for run in runs:
            marker = "o" if len(run) <= 12 else ""
            panel.axes.plot(column(run), color=COLOURS[0], marker=marker, markersize=2, linewidth=0.8, alpha=0.7)
        panel.cite([] if data.mean_of else [change], "Brackets")
        panel.categories("x", *checkpoint_labels(data.checkpoints(runs[0])), ordered=True)
        panel.measure("y", quantity)


ANALYSIS = Analysis(
    name="replicates",
    question="Do the blocks matter more as training goes on?",
    version=4,
    takes=Input.EVERY_METRIC,
    read=read,
    compute=replicates,
    labels={
        "endpoint_change": Label("Mean change, first checkpoint to last", Unit.CHANGE),
        "runs_rising": Label("Runs in which it rises"),
        "runs": Label("Runs"),
        "endpoint_rho": Label("First and last rank correlation, of the runs' mean", Unit.CORRELATION),
        "median_run_rho": Label("First and last rank correlation, median run", Unit.CORRELATION),
        "run_change": Label("Mean change", Unit.CHANGE, is_detail=True, part="run {}"),
        "run_rho": Label("First and last rank correlation", Unit.CORRELATION, is_detail=True, part="run {}"),
        "leave_one_out_change": Label("Mean change", Unit.CHANGE, is_detail=True, part="without run {}"),
        "run_response": Label("Mean response", Unit.METRIC, is_detail=True, part="run {}"),
        "mean_trend": Label("The mean response", Unit.OUTCOME),
    },
    find=find_trends,
    judge=judge_trends,
    answer=answer,
    table=table,
    rests_on="bootstrap",
    figures=(
        Plot(
            "replicates",
            draw_replicates,
            "Mean response over blocks, run by run",
            "Each line is one training run, averaged over its blocks. A rising line means that the predictions come"
            " to depend more on single blocks.",
            caption="A line is a run. The change is from the first checkpoint to the last, averaged over runs.",
            by=("domain",),
            panels=3,
            panel_per_metric=True,
        ),
    ),
    method="The change is the mean over blocks at the last checkpoint, minus that at the first. With several runs, the"
    " interval comes from drawing whole runs again with replacement, on the steps that all of them have. With one run"
    " it comes from drawing windows of text. Few runs or windows give Student's t interval.",
    main_place=5,
)
