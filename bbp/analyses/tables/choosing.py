"""Choosing stored profiles for tables: the work behind `bbp table`, and what `bbp eval` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bbp.analyses.declaration import Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import QUANTITIES
from bbp.analyses.runner import AnalysisRunner
from bbp.analyses.series import alike, evenly_spaced, mean_series, place_of, require_known
from bbp.analyses.tables.formats import Table
from bbp.analyses.tables.profiles import by_checkpoint, side_by_side
from bbp.analyses.tables.results import format_estimate
from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import METRICS
from bbp.core.profiles import ProfileSeries
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.profiles import StoredProfiles, measured_interventions, read_most_blocks

MOST_CHECKPOINTS = 16  # in what eval prints
PER_TABLE = 8


def chosen_tables(
    runner: AnalysisRunner,
    runs: Sequence[str],
    domains: Sequence[str],
    *,
    is_typical: bool,
    most: int | None,
    with_intervals: bool,
) -> list[Table]:
    """Make a table of blocks by checkpoints for each run and domain, or for their mean."""
    if is_typical and with_intervals:
        raise BbpError("A mean over runs and texts has no intervals. Leave out --typical or --intervals.")
    require_known([x for reader in runner.readers.values() for x in reader.profiles], runs, domains)
    tables = []
    action = f"The intervention {runner.intervention.summary}."
    action += " A row is numbered by the first of those blocks." if runner.intervention.span else ""
    for name, reader in runner.readers.items():
        chosen = [
            x
            for x in reader.series(runner.metric)
            if x.run in (runs or [x.run]) and x.domain in (domains or [x.domain])
        ]
        screened = (why for run, x in reader.screened_out.items() if run in (runs or [run]) for why in x.values())
        notes = [f"Left out: {note}." for note in dict.fromkeys([*reader.exclusion_notes, *screened])]
        notes += filter(None, [reader.trajectory.note])
        for group in alike(chosen) if is_typical else [[series] for series in chosen]:
            series = evenly_spaced(mean_series(group), most) if most else mean_series(group)
            place = place_of(group)
            table = by_checkpoint(series, f"{name}, {place}: {_describe(runner.metric, runner.intervention)}")
            if with_intervals:
                table = _with_intervals(table, series, runner.evidence(name))
            source = (
                f"{name}, measured on {series.domain}"
                if len({x.run for x in chosen}) == len(group) == 1
                else f"{name}, {place}"
            )
            caption = f"{QUANTITIES[runner.metric].label} by block and checkpoint, for {source}. {action}"
            label = f"{name} {place} {runner.metric} {runner.intervention}"
            tables.append(replace(table, footnotes=[*table.footnotes, *notes], caption=caption, label=label))
    if not tables:
        raise BbpError(
            f"That selection has no whole profile of {runner.intervention} in {runner.metric}. See bbp status."
        )
    return tables


def _with_intervals(table: Table, series: ProfileSeries, evidence: Evidence) -> Table:
    """Put the interval that `bbp stats bootstrap` gives beside each value of a `by_checkpoint` table."""
    found = evidence.find("bootstrap", "response", run=series.run, domain=series.domain)
    cells = {(row.block, row.checkpoint): row for row in found}
    rows = [
        [str(block), *(format_estimate(cells[block, x.name], Unit.METRIC) for x in series.checkpoints)]
        for block in series.blocks
    ]
    note = f"Brackets: {found[0].method}." if found[0].method else f"There is {found[0].note}."
    return replace(table, rows=rows, footnotes=[note])


def evaluated_tables(db: Database, name: str, runs: Sequence[str], domains: Sequence[str]) -> Iterator[Table]:
    """Make tables of all that is stored of these runs. Several runs are averaged, to keep them short."""
    [trajectory] = catalog.require_trajectories(db, name)
    for intervention in measured_interventions(db, trajectory):
        read = (one for run in runs for one in read_most_blocks(db, trajectory, intervention, run=run))
        stored = [one for one in read if one.domain in domains and METRICS[0] in one.by_metric]
        for group in grouped((_averaged_with(one, len(runs) > 1), one) for one in stored).values():
            yield from _evaluated(name, group, replace(intervention, ends=False))


def _averaged_with(stored: StoredProfiles, has_several_runs: bool) -> object:
    """Give what profiles have in common if they are averaged. A task is never averaged with another domain."""
    is_mixed = has_several_runs and "accuracy" not in stored.by_metric
    return None if is_mixed else stored.domain, stored.by_metric[METRICS[0]].checkpoints


def _evaluated(name: str, group: Sequence[StoredProfiles], intervention: Intervention) -> Iterator[Table]:
    is_task = "accuracy" in group[0].by_metric
    metrics = ("accuracy", *METRICS) if is_task else METRICS
    members = [stored.by_metric[metrics[0]] for stored in group]
    series = mean_series(members)
    place = f"{name}, {place_of(members)}"
    label = "intact accuracy" if is_task else "intact NLL"
    levels = mean_series([x.intact_accuracy if is_task else x.by_metric["intact_nll"] for x in group]).profiles[:, 0]
    form = ".1%" if is_task else ".3f" if len(series.checkpoints) > 1 or len(group) > 1 else ".4f"
    intact = {checkpoint: format(x, form) for checkpoint, x in zip(series.checkpoints, levels, strict=True)}
    if len(series.checkpoints) == 1 and len(group) == 1:
        [checkpoint] = series.checkpoints
        positions = int(members[0].pooled.positions[0, 0])
        about = f"{positions:,} {'items' if is_task else 'positions'}, {label} {intact[checkpoint]}"
        if intervention != BYPASS:
            about = f"when bbp {_action(intervention)}"
        title = f"{place}: {about}" if checkpoint.name == name else f"{place}: {checkpoint.name}, {about}"
        yield side_by_side({metric: group[0].by_metric[metric] for metric in metrics}, title)
        return
    shown = evenly_spaced(series, MOST_CHECKPOINTS)
    for start in range(0, len(shown.checkpoints), PER_TABLE):
        part = shown.at({checkpoint.order for checkpoint in shown.checkpoints[start : start + PER_TABLE]})
        table = by_checkpoint(part, f"{place}: {_describe(metrics[0], intervention)}")
        if intervention == BYPASS:
            table.rows.append([label, *(intact[checkpoint] for checkpoint in part.checkpoints)])
        if len(series.checkpoints) > MOST_CHECKPOINTS and part.checkpoints[-1] == series.checkpoints[-1]:
            note = f"These are {MOST_CHECKPOINTS} of {len(series.checkpoints):,} checkpoints. bbp table prints all."
            table = replace(table, footnotes=[note])
        yield table


def _action(intervention: Intervention) -> str:
    summary = intervention.summary
    return summary if str(intervention) in summary.lower().split() else f"{summary} ({intervention})"


def _describe(metric: str, intervention: Intervention) -> str:
    quantity = QUANTITIES[metric]
    return f"{quantity.name} ({quantity.unit}) when bbp {_action(intervention)}"
