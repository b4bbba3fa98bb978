"""Finding two stored profiles and comparing them: the work behind `bbp diff`. Never imports torch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bbp.analyses.runner import Selection
from bbp.core.errors import BbpError
from bbp.core.metrics import METRICS
from bbp.core.profiles import MetricSums, ProfileSeries
from bbp.report.difference import Difference
from bbp.report.labels import counted, listed
from bbp.stats.difference import Side, difference
from bbp.stats.options import Options
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.pairs import window_identities
from bbp.store.profiles import read_profiles


@dataclass(frozen=True)
class _Found:
    """One checkpoint's profile on each domain."""

    name: str
    trajectory: catalog.Trajectory
    by_domain: dict[str, ProfileSeries]


def differences(
    db: Database, a: str, b: str, selection: Selection, domains: Sequence[str], options: Options
) -> list[Difference]:
    """One for each text that both have."""
    one, other = (_find(db, text, selection) for text in (a, b))
    if one.name == other.name:
        raise BbpError(f"Both {a} and {b} mean {one.name}. Name two checkpoints, as in RUN@CHECKPOINT.")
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
    if unknown := set(domains) - {name for pair in pairs for name in pair}:
        raise BbpError(f"No domain {min(unknown)!r} that both have. Choose from: {', '.join(x for x, _ in pairs)}.")
    chosen = [(x, y) for x, y in pairs if not domains or x in domains or y in domains]
    return [_compare((one, other), (x, y), (windows[0][x], windows[1][y]), options) for x, y in chosen]


def _compare(
    found: tuple[_Found, _Found],
    domains: tuple[str, str],
    windows: tuple[list[Hashable], list[Hashable]],
    options: Options,
) -> Difference:
    series = [side.by_domain[domain] for side, domain in zip(found, domains, strict=True)]
    is_same = windows[0] == windows[1] != []
    shared = windows[0] if is_same else [x for x in dict.fromkeys(windows[0]) if x in windows[1]]
    is_paired, notes = len(shared) > 1 and all(x.windows for x in series), []
    if is_paired and not is_same:
        series = [_on_windows(x, [own.index(w) for w in shared]) for x, own in zip(series, windows, strict=True)]
        if len(shared) < max(map(len, windows)):
            notes.append(f"Both profiles use only the {counted(len(shared), 'window')} that they share.")
    if not is_paired and not is_same and (found[0].trajectory, domains[0]) != (found[1].trajectory, domains[1]):
        notes.append("The two are not known to share their windows, so part of a difference may come from the text.")
    notes += dict.fromkeys(side.trajectory.note for side in found if side.trajectory.note)
    a, b = (Side(x.name, x.trajectory.name, x.trajectory.blocks, own) for x, own in zip(found, series, strict=True))
    rows = list(difference(a, b, options, is_paired=is_paired))
    return Difference(a, b, len(shared) if is_paired else 0, rows, tuple(notes))


def _on_windows(series: ProfileSeries, chosen: list[int]) -> ProfileSeries:
    assert series.windows is not None
    totals, positions = series.windows.totals[..., chosen], series.windows.positions[..., chosen]
    return replace(series, pooled=MetricSums(totals.sum(-1), positions.sum(-1)), windows=MetricSums(totals, positions))


def _find(db: Database, text: str, selection: Selection) -> _Found:
    """A run stands for its last whole profile."""
    trajectory, checkpoints = _resolve(db, text, selection.trajectory)
    metric, run = selection.metric or METRICS[0], checkpoints[0].run
    others = {x.name for x in catalog.checkpoints(db, trajectory, run)} - {x.name for x in checkpoints}
    stored = read_profiles(db, trajectory, selection.intervention, run=run, without=others)
    series = [x.by_metric[metric] for x in stored if metric in x.by_metric]
    if not series:
        raise BbpError(f"{text} has no whole profile of {selection.intervention} in {metric}. See bbp status.")
    last = max((x.checkpoints[-1] for x in series), key=lambda checkpoint: checkpoint.order)
    by_domain = {x.domain: x.at([last.order]) for x in series if last in x.checkpoints}
    return _Found(f"{_run_name(db, trajectory, run)}@{last.name}", trajectory, by_domain)


def _run_name(db: Database, trajectory: catalog.Trajectory, run: str) -> str:
    has_several = len({checkpoint.run for checkpoint in catalog.checkpoints(db, trajectory)}) > 1
    return f"{trajectory.name}/{run}" if has_several else trajectory.name


def _resolve(db: Database, text: str, only: str | None) -> tuple[catalog.Trajectory, list[catalog.Checkpoint]]:
    """The checkpoints that the text can mean, which must be of one run. Names may hold / and @, so none is parsed."""
    stored = [(x, own) for x in catalog.require_trajectories(db, only) for own in catalog.checkpoints(db, x)]
    folder = str(Path(text).absolute())

    def spellings(trajectory: catalog.Trajectory, checkpoint: catalog.Checkpoint) -> list[set[str]]:
        """From the most binding to the least."""
        runs = {trajectory.name, f"{trajectory.name}/{checkpoint.run}"}
        ends = (checkpoint.name, str(checkpoint.step))
        return [
            runs | {f"{run}@{end}" for run in runs for end in ends},
            {checkpoint.run, *(f"{checkpoint.run}@{end}" for end in ends)},
            {checkpoint.name, text if checkpoint.source in (text, folder) else checkpoint.name},
            {str(checkpoint.step)},
        ]

    for level in zip(*(spellings(*place) for place in stored), strict=True):
        if matches := [place for place, names in zip(stored, level, strict=True) if text in names]:
            runs = dict.fromkeys((trajectory, checkpoint.run) for trajectory, checkpoint in matches)
            if len(runs) > 1:
                end = f"@{matches[0][1].name}" if len(matches) == len(runs) else ""
                choices = listed((f"{_run_name(db, *run)}{end}" for run in runs), 6)
                raise BbpError(f"{text} could be several runs. Name one of {choices}.")
            return matches[0][0], [checkpoint for _, checkpoint in matches]
    runs = dict.fromkeys((trajectory, checkpoint.run) for trajectory, checkpoint in stored)
    raise BbpError(
        f"No run or checkpoint {text!r} is stored. Name a run ({listed((_run_name(db, *run) for run in runs), 6)}),"
        " with @CHECKPOINT for other than its last. bbp status lists the checkpoints."
    )
