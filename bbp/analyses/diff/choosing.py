"""Reading the two sides from the database, and pairing their texts and windows."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from bbp.analyses.diff.difference import Difference, Side, are_replicated, difference
from bbp.analyses.diff.names import resolve, run_name
from bbp.analyses.phrases import counted, listed
from bbp.analyses.runner import AnalysisRunner, Selection
from bbp.core.errors import BbpError
from bbp.core.estimates import Options, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import PARTS
from bbp.core.metrics import COLLAPSED_FROM, METRICS
from bbp.core.profiles import CheckpointStep, MetricSums, ProfileSeries
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.pairs import window_identities
from bbp.store.profiles import not_finite, read_profiles
from bbp.store.screening import marks_of


@dataclass(frozen=True)
class _Chosen:
    """What one name stands for: a checkpoint in each of some runs of one trajectory."""

    name: str
    trajectory: catalog.Trajectory
    ends: dict[str, CheckpointStep]  # by run
    by_domain: dict[str, list[dict[str, ProfileSeries]]]  # each run's series there, by metric
    notes: list[str]
    is_imported: bool  # so that its tokens are unknown


def differences(db: Database, a: str, b: str, selection: Selection, options: Options) -> list[Difference]:
    """Compare the checkpoints, runs or trajectories that `a` and `b` name, on each text that both have."""
    one, other = (_read(db, text, *resolve(db, text, selection.trajectories), selection) for text in (a, b))
    if one.trajectory == other.trajectory and (shared := one.ends.items() & other.ends.items()):
        run, checkpoint = min(shared)
        both = f"{run_name(db, one.trajectory, run)}@{checkpoint.name}"
        raise BbpError(f"Both {a} and {b} take in {both}. Name two that are apart, as in RUN@CHECKPOINT.")
    return _on_each_text(db, one, other, selection, options)


def between_recipes(runner: AnalysisRunner) -> Iterator[list[Difference]]:
    """Compare each trajectory that has several runs with the first such one that shares a text with it."""
    earlier: list[_Chosen] = []
    for name, reader in runner.readers.items():
        by_run = grouped((x.run, at.name) for x in reader.series(runner.metric) for at in x.checkpoints)
        if len(by_run) < 2:
            continue
        chosen = _read(runner.db, name, reader.trajectory, by_run, runner.selection)
        for first in (x for x in earlier if x.by_domain.keys() & chosen.by_domain.keys()):
            with suppress(BbpError):  # they share no chosen text
                compared = _on_each_text(runner.db, first, chosen, runner.selection, Options())
                yield [x for x in compared if are_replicated(x.a, x.b)]
                break
        earlier.append(chosen)


def _read(
    db: Database, text: str, trajectory: catalog.Trajectory, by_run: Mapping[str, Collection[str]], selection: Selection
) -> _Chosen:
    """Read each run's profiles at the last of its named checkpoints that has a whole one."""
    metric = selection.metric or METRICS[0]
    by_domain: dict[str, list[dict[str, ProfileSeries]]] = {}
    ends = {}
    first_with: dict[Hashable, str] = {}
    notes = []
    for run, names in by_run.items():
        checkpoints = catalog.checkpoints(db, trajectory, run)
        if broken := [x for x in not_finite(db, trajectory, run) if x in names]:
            notes.append(f"Run {run} of {trajectory.name} overflows or gives NaN at {broken[0]}, so it has diverged.")
        others = {x.name for x in checkpoints}.difference(names)
        stored = [
            x
            for x in read_profiles(db, trajectory, selection.intervention, run=run, without=others)
            if metric in x.by_metric
        ]
        if not stored:
            continue
        last = max((x.by_metric[metric].checkpoints[-1] for x in stored), key=lambda checkpoint: checkpoint.order)
        if copied := {first_with.setdefault(mark, run) for mark in marks_of(checkpoints, stored)[last.name]} - {run}:
            notes.append(f"Run {run} of {trajectory.name} is left out, because it has the model of run {min(copied)}.")
            continue
        ends[run] = last
        for x in (x for x in stored if last in x.by_metric[metric].checkpoints):
            at_last = {
                name: series.at([last.order]) for name, series in x.by_metric.items() if last in series.checkpoints
            }
            by_domain.setdefault(x.domain, []).append(at_last)
    if not ends:
        raise BbpError(f"{text} has no whole profile of {selection.intervention} in {metric}. See bbp status.")
    if text.startswith(f"{trajectory.name}@"):
        lacking = {x.run for x in catalog.checkpoints(db, trajectory)} - by_run.keys()
        notes += [f"Run {run} of {trajectory.name} is left out, because it lacks that step." for run in sorted(lacking)]
    owner = trajectory.name if len(ends) > 1 else run_name(db, trajectory, min(ends))
    names = {x.name for x in ends.values()}
    if len({x.order for x in ends.values()}) > 1:
        where = listed((f"run {run} at {x.name}" for run, x in ends.items()), 8)
        notes.append(f"The runs of {owner} are compared at different steps: {where}. Name a step with {owner}@STEP.")
    name = f"{owner}@{names.pop()}" if len(names) == 1 else text  # runs may name their checkpoints differently
    contexts = catalog.contexts(db, trajectory)
    for domain, runs in by_domain.items():
        shares = [x["top_token_share"] for x in runs if "top_token_share" in x]
        if not (domain in contexts and contexts[domain].windows.is_repetitive):
            collapsed = (x.run for x in shares if x.profiles[0, 0] >= COLLAPSED_FROM)
            subjects = (f"Run {run} of {name}" if len(ends) > 1 else name for run in collapsed)
            notes += [f"{x} has collapsed, so its responses say nothing of its blocks." for x in subjects]
    return _Chosen(name, trajectory, ends, by_domain, notes + list(filter(None, [trajectory.note])), not contexts)


def _on_each_text(
    db: Database, one: _Chosen, other: _Chosen, selection: Selection, options: Options
) -> list[Difference]:
    windows = [{x: window_identities(db, side.trajectory, x) for x in side.by_domain} for side in (one, other)]
    pairs = [(x, y) for x in one.by_domain for y in other.by_domain if x == y or windows[0][x] == windows[1][y] != []]
    pairs = [(x, y) for x, y in pairs if x == y or (x, x) not in pairs]
    if not pairs and len(one.by_domain) == len(other.by_domain) == 1:
        pairs = list(zip(one.by_domain, other.by_domain, strict=True))
    if not pairs:
        raise BbpError(
            f"{one.name} has {listed(one.by_domain)}, and {other.name} has {listed(other.by_domain)}."
            " Evaluate both on the same text."
        )
    domains = selection.domains
    if unknown := set(domains) - {name for pair in pairs for name in pair}:
        raise BbpError(f"No domain {min(unknown)!r} that both have. Choose from: {', '.join(x for x, _ in pairs)}.")
    chosen = [(x, y) for x, y in pairs if not domains or x in domains or y in domains]
    return [_compare((one, other), (x, y), (windows[0][x], windows[1][y]), selection, options) for x, y in chosen]


def _compare(
    chosen: tuple[_Chosen, _Chosen],
    domains: tuple[str, str],
    windows: tuple[list[Hashable], list[Hashable]],
    selection: Selection,
    options: Options,
) -> Difference:
    metric = selection.metric or METRICS[0]
    runs = [side.by_domain[domain] for side, domain in zip(chosen, domains, strict=True)]
    every_run = [*runs[0], *runs[1]]
    is_same = windows[0] == windows[1] != []
    shared = windows[0] if is_same else [x for x in dict.fromkeys(windows[0]) if x in windows[1]]
    is_paired = len(shared) > 1 and all(x[metric].windows for x in every_run)
    notes = [*chosen[0].notes, *chosen[1].notes]
    if is_paired and len(shared) < max(map(len, windows)):
        notes.append(f"Both profiles use only the {counted(len(shared), 'window')} that they share.")
    if not is_paired and not is_same and (chosen[0].trajectory, domains[0]) != (chosen[1].trajectory, domains[1]):
        notes.append("The two are not known to share their windows, so part of a difference may come from the text.")

    def sides(name: str) -> tuple[Side, Side]:
        made = []
        for side, own, held in zip(chosen, runs, windows, strict=True):
            series = [x[name] for x in own]
            if is_paired and not is_same:
                series = [_on_windows(x, list(map(held.index, shared))) for x in series]
            made.append(Side(side.name, side.trajectory.name, side.trajectory.blocks, series))
        return made[0], made[1]

    def rows(name: str, is_wanted: bool = True) -> Rows:
        is_known = is_wanted and all(name in x for x in every_run)
        return difference(*sides(name), options, is_paired=is_paired) if is_known else []

    has_updates = metric != "r_nat" and selection.intervention.name in ("bypass", *PARTS)
    updates = select(rows("r_nat", has_updates), "difference")
    # On other tokens, as of another tokenizer, two losses cannot be compared. Of imports, the domain's name must tell.
    is_comparable = is_paired or is_same or (domains[0] == domains[1] and any(x.is_imported for x in chosen))
    loss = select(rows("intact_nll", is_comparable), "mean_difference")
    return Difference(
        *sides(metric), len(shared) if is_paired else 0, rows(metric), tuple(dict.fromkeys(notes)), updates, loss
    )


def _on_windows(series: ProfileSeries, chosen: list[int]) -> ProfileSeries:
    assert series.windows is not None
    totals = series.windows.totals[..., chosen]
    positions = series.windows.positions[..., chosen]
    return replace(series, pooled=MetricSums(totals.sum(-1), positions.sum(-1)), windows=MetricSums(totals, positions))
