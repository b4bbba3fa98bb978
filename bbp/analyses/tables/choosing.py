"""Stored profiles as tables, a block to a line: the work behind `bbp table`, and what `bbp eval` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bbp.analyses.declaration import Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import QUANTITIES
from bbp.analyses.runner import AnalysisRunner
from bbp.analyses.series import alike, evenly_spaced, mean_series, place_of, require_known
from bbp.analyses.tables.formats import Table, from_columns
from bbp.analyses.tables.results import format_estimate
from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import DEFINITIONS, METRICS
from bbp.core.profiles import ProfileSeries
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.profiles import StoredProfiles, measured_interventions, read_most_blocks

MOST_CHECKPOINTS = 8  # in what eval prints, and in the report


def chosen_tables(
    runner: AnalysisRunner,
    runs: Sequence[str],
    *,
    is_typical: bool,
    most: int | None,
    with_intervals: bool,
) -> list[Table]:
    """Make a table of blocks by checkpoints for each run and domain, or for their mean."""
    if is_typical and with_intervals:
        raise BbpError("A mean over runs and texts has no intervals. Leave out --typical or --intervals.")
    require_known([x for reader in runner.readers.values() for x in reader.profiles], "run", runs)
    tables = []
    for name, reader in runner.readers.items():
        chosen = [x for x in reader.series(runner.metric) if x.run in (runs or [x.run])]
        screened = (why for run, x in reader.screened_out.items() if run in (runs or [run]) for why in x.values())
        notes = [f"Left out: {note}." for note in dict.fromkeys([*reader.exclusion_notes, *screened])]
        notes += filter(None, [reader.trajectory.note])
        for group in alike(chosen) if is_typical else [[series] for series in chosen]:
            table = by_checkpoint(name, group, runner.intervention, most or len(group[0].checkpoints))
            label = f"{name} {place_of(group)} {runner.metric} {runner.intervention}"
            table = replace(table, footnotes=notes, label=label)
            tables.append(_with_intervals(table, group[0], runner.evidence(name)) if with_intervals else table)
    if not tables:
        raise BbpError(
            f"That selection has no whole profile of {runner.intervention} in {runner.metric}. See bbp status."
        )
    return tables


def by_checkpoint(name: str, group: Sequence[ProfileSeries], intervention: Intervention, most: int) -> Table:
    """Make a table of the mean of a trajectory's series, with a column for each of at most `most` checkpoints."""
    series = evenly_spaced(mean_series(group), most)
    quantity = QUANTITIES[series.metric]
    title = f"{name}, {place_of(group)}: {quantity.name} ({quantity.unit}) when bbp {_action(intervention)}"
    count = len(group[0].checkpoints)
    notes = [f"These are {most} of {count:,} checkpoints. bbp table prints all."] if count > most else []
    header = [intervention.axis_label.lower() if intervention.span else "block", *(x.name for x in series.checkpoints)]
    rows = [
        [intervention.block_label(block), *(_cell(value, series.metric) for value in values)]
        for block, values in zip(series.blocks, series.profiles.T, strict=True)
    ]
    return Table(header, rows, footnotes=notes, title=title)


def _cell(value: float, metric: str) -> str:
    return f"{value:.1%}" if DEFINITIONS[metric].is_share else f"{value:.4f}"


def _with_intervals(table: Table, series: ProfileSeries, evidence: Evidence) -> Table:
    """Put the interval that `bbp stats bootstrap` gives beside each value of a `by_checkpoint` table."""
    found = evidence.find("bootstrap", "response", run=series.run, domain=series.domain)
    cells = {(row.block, row.checkpoint): format_estimate(row, Unit.METRIC) for row in found}
    rows = [[str(block), *(cells[block, name] for name in table.header[1:])] for block in series.blocks]
    note = f"Brackets: {found[0].method}." if found[0].method else f"There is {found[0].note}."
    return replace(table, rows=rows, footnotes=[note, *table.footnotes])


def evaluated_tables(db: Database, name: str, runs: Sequence[str], domains: Sequence[str]) -> Iterator[Table]:
    """Make tables of all that is stored of these runs. Several runs are averaged, to keep them short."""
    [trajectory] = catalog.require_trajectories(db, name)
    for intervention in measured_interventions(db, trajectory):
        read = (one for run in runs for one in read_most_blocks(db, trajectory, intervention, run=run))
        stored = [one for one in read if one.domain in domains and METRICS[0] in one.by_metric]
        for group in grouped((_averaged_with(one, len(runs) > 1), one) for one in stored).values():
            yield _evaluated(name, group, replace(intervention, ends=False))


def _averaged_with(stored: StoredProfiles, has_several_runs: bool) -> object:
    """Give what profiles have in common if they are averaged. A task is never averaged with another domain."""
    is_mixed = has_several_runs and "accuracy" not in stored.by_metric
    return None if is_mixed else stored.domain, tuple(x.order for x in stored.by_metric[METRICS[0]].checkpoints)


def _evaluated(name: str, group: Sequence[StoredProfiles], intervention: Intervention) -> Table:
    """Make a table with a column for each checkpoint, or for each metric where there is only one profile."""
    is_task = "accuracy" in group[0].by_metric
    metrics = (
        ("accuracy", *METRICS) if is_task else [x for x in (*METRICS, "first_kl", "last_kl") if x in group[0].by_metric]
    )
    members = [stored.by_metric[metrics[0]] for stored in group]
    label = "intact accuracy" if is_task else "intact NLL"
    levels = mean_series([x.intact_accuracy if is_task else x.by_metric["intact_nll"] for x in group])
    intact = [format(x, ".1%" if is_task else ".4f") for x in evenly_spaced(levels, MOST_CHECKPOINTS).profiles[:, 0]]
    if len(intact) > 1 or len(group) > 1:
        table = by_checkpoint(name, members, intervention, MOST_CHECKPOINTS)
        return replace(table, rows=[*table.rows, [label, *intact]]) if intervention == BYPASS else table
    [series] = members
    about = f"{series.pooled.positions[0, 0]:,.0f} {'items' if is_task else 'positions'}, {label} {intact[0]}"
    if intervention != BYPASS:
        about = f"when bbp {_action(intervention)}"
    if (checkpoint := series.checkpoints[0].name) != name:
        about = f"{checkpoint}, {about}"
    columns = {metric: [_cell(x, metric) for x in group[0].by_metric[metric].profiles[-1]] for metric in metrics}
    blocks = map(intervention.block_label, series.blocks)
    return from_columns({"block": blocks, **columns}, f"{name}, {place_of(members)}: {about}")


def _action(intervention: Intervention) -> str:
    summary = intervention.summary
    return summary if str(intervention) in summary.lower().split() else f"{summary} ({intervention})"
