"""Reading what each kind of analysis takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from bbp.analyses.declaration import Input
from bbp.analyses.phrases import listed
from bbp.core.estimates import Options
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, GENTLER, PARTS, Intervention
from bbp.core.metrics import METRICS, PROXIES
from bbp.core.profiles import IntactProfiles, Pair, ProfileSeries, TaskProfiles, Unsupported
from bbp.core.windows import Items
from bbp.store import catalog, results
from bbp.store.database import Database
from bbp.store.pairs import read_pairs
from bbp.store.profiles import (
    StoredProfiles,
    measured_interventions,
    not_finite,
    read_most_blocks,
    read_profiles,
    vocabulary_of,
)
from bbp.store.reorder import order_faults
from bbp.store.screening import Reasons, screened_out


class TrajectoryReader:
    """One trajectory's measurements of one intervention, read once and only when needed."""

    def __init__(
        self,
        db: Database,
        trajectory: catalog.Trajectory,
        intervention: Intervention,
        exclude: Sequence[str],
        *,
        keep_untrained: bool,
    ) -> None:
        self.db, self.trajectory, self.intervention = db, trajectory, intervention
        self._keep_untrained = keep_untrained
        names = [checkpoint.name for checkpoint in catalog.checkpoints(db, trajectory)] if exclude else []
        matches = {pattern: [x for x in names if fnmatchcase(x, pattern)] for pattern in sorted(exclude)}
        self.exclusions = {pattern: matching for pattern, matching in matches.items() if matching}
        self.excluded = {name for matching in matches.values() for name in matching}
        self.has_grown = False  # since `trajectory.revision` was read, so that no stored result fits these profiles

    @cached_property
    def unscreened(self) -> list[StoredProfiles]:
        """The profiles of every checkpoint that the user has not excluded."""
        profiles = read_profiles(self.db, self.trajectory, self.intervention, without=self.excluded)
        self.has_grown = results.revision(self.db, self.trajectory.id) != self.trajectory.revision
        return profiles

    @cached_property
    def screened_out(self) -> dict[str, Reasons]:
        return screened_out(self.db, self.trajectory, self.unscreened, keep_untrained=self._keep_untrained)

    @cached_property
    def profiles(self) -> list[StoredProfiles]:
        """The profiles that are evidence of what training does."""
        return [stored.without(self.screened_out[stored.run]) for stored in self.unscreened]

    @cached_property
    def interventions(self) -> list[Intervention]:
        """The interventions that the trajectory has measurements of, with `ends` where it has those too."""
        return measured_interventions(self.db, self.trajectory)

    @property
    def has_unused_ends(self) -> bool:
        return not self.intervention.ends and replace(self.intervention, ends=True) in self.interventions

    def series(self, metric: str, *, screened: bool = True) -> list[ProfileSeries]:
        profiles = self.profiles if screened else self.unscreened
        return [stored.by_metric[metric] for stored in profiles if metric in stored.by_metric]

    @property
    def exclusion_notes(self) -> list[str]:
        return [f"{listed(names)}, by --exclude {pattern}" for pattern, names in self.exclusions.items()]


@dataclass(frozen=True)
class Group:
    """What one call of an analysis takes, the labels for its rows, and what was left out of it."""

    data: Any
    labels: dict[str, str | None]
    left_out: Sequence[str] = ()


def _each_series(reader: TrajectoryReader, metric: str, _options: Options) -> Iterator[Group]:
    for stored in reader.profiles:
        labels: dict[str, str | None] = {"run": stored.run, "domain": stored.domain, "metric": metric}
        is_stored = metric in stored.by_metric or METRICS[0] not in stored.by_metric
        reasons = stored.left_out[metric] if is_stored else [f"no {metric} is stored for {stored.domain}"]
        yield Group(stored.by_metric.get(metric), labels, reasons)


def _with_proxies(reader: TrajectoryReader, metric: str, options: Options) -> Iterator[Group]:
    for stored, group in zip(reader.profiles, _each_series(reader, metric, options), strict=True):
        others = {name: stored.by_metric[name] for name in PROXIES if name in stored.by_metric and name != metric}
        yield replace(group, data=group.data and (group.data, others))


def _intact(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    """Read the bypass of as many blocks as there are, on the texts if there is one, and otherwise on the tasks."""
    bypass, profiles = next((x for x in reader.interventions if x.name == BYPASS.name), BYPASS), reader.unscreened
    if profiles and bypass != reader.intervention:
        profiles = read_most_blocks(reader.db, reader.trajectory, bypass, without=reader.excluded)
    disordered, vocabulary = order_faults(reader.db, reader.trajectory), vocabulary_of(reader.db, reader.trajectory)
    whole = [x for x in profiles if x.by_metric and x.run not in disordered]
    texts = [x for x in whole if "accuracy" not in x.by_metric]
    for stored in texts or whole:
        by_metric = {name: x for name, x in stored.by_metric.items() if texts or name != "intact_nll"}
        broken = [x for x in not_finite(reader.db, reader.trajectory, stored.run) if x not in reader.excluded]
        yield Group(IntactProfiles(by_metric, vocabulary, broken), {"run": stored.run, "domain": stored.domain})


def _update_sizes(reader: TrajectoryReader, _metric: str, options: Options) -> Iterator[Group]:
    if reader.profiles and reader.intervention.name != BYPASS.name:
        raise Unsupported("it is about whole blocks, so leave out --intervention")
    return _each_series(reader, "r_nat", options)


def _tasks(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    tasks = [stored for stored in reader.profiles if "accuracy" in stored.by_metric]
    if reader.profiles and not tasks:
        raise Unsupported("it needs bbp eval --task")
    contexts = catalog.contexts(reader.db, reader.trajectory)
    for task in tasks:
        texts = [x for x in reader.series("kl") if x.run == task.run and x.domain not in {x.domain for x in tasks}]
        items = contexts[task.domain].windows if task.domain in contexts else None
        chance = items.chance if isinstance(items, Items) else None
        data = TaskProfiles(task.intact_accuracy, task.by_metric["accuracy"], task.by_metric.get("kl"), chance, texts)
        yield Group(data, {"run": task.run, "domain": task.domain}, task.left_out["accuracy"])


def _beside_bypass(names: Sequence[str], reader: TrajectoryReader, metric: str, options: Options) -> Iterator[Group]:
    """Give the bypass with the interventions of these names, or else with all that have no analysis of their own."""
    if not reader.profiles:
        return
    if reader.intervention.name != BYPASS.name:
        raise Unsupported("it compares several interventions, so leave out --intervention")
    measured = [replace(x, ends=False) for x in reader.interventions if x.name != BYPASS.name]
    apart = {*PARTS, *GENTLER} - {x.name for x in measured if x.span}
    chosen = [x for x in measured if (str(x) in names if names else x.name not in apart)]
    if not chosen:
        raise Unsupported(f"it needs bbp eval --intervention {' --intervention '.join(names) or 'span:2, for example'}")
    with_ends = " with the first and last blocks" if reader.intervention.ends else ""
    others: dict[tuple[str, str], dict[str, ProfileSeries]] = defaultdict(dict)
    bypass = {(series.run, series.domain): series for series in reader.series(metric)}
    for intervention in chosen:
        wanted = replace(intervention, ends=reader.intervention.ends)
        for stored in read_profiles(reader.db, reader.trajectory, wanted, without=reader.excluded):
            place = stored.run, stored.domain
            if place in bypass and metric in stored.by_metric:
                series = stored.by_metric[metric].at({x.order for x in bypass[place].checkpoints})
                if series.checkpoints:
                    others[place][str(intervention)] = series
    for stored, group in zip(reader.profiles, _each_series(reader, metric, options), strict=True):
        if by_intervention := others[stored.run, stored.domain]:
            yield replace(group, data={str(BYPASS): group.data, **by_intervention})
        else:
            yield replace(group, data=None, left_out=[f"no whole profile of {listed(chosen)}{with_ends} is stored"])


def _across(kept: str, reader: TrajectoryReader, metric: str) -> Iterator[tuple[str, list[ProfileSeries], list[str]]]:
    """Group the series that share a run, or a domain, each with what was left out of them."""
    varied = "domain" if kept == "run" else "run"
    for name, members in grouped((getattr(stored, kept), stored) for stored in reader.profiles).items():
        if series := [stored.by_metric[metric] for stored in members if metric in stored.by_metric]:
            yield name, series, [f"{varied} {getattr(x, varied)}: {why}" for x in members for why in x.left_out[metric]]


def _across_domains(reader: TrajectoryReader, metric: str, _options: Options) -> Iterator[Group]:
    for run, series, reasons in _across("run", reader, metric):
        yield Group(series, {"run": run, "metric": metric}, reasons)


def _across_runs(reader: TrajectoryReader, _metric: str, _options: Options) -> Iterator[Group]:
    for metric in (*METRICS, "r_nat"):
        for domain, series, reasons in _across("domain", reader, metric):
            yield Group(series, {"run": _sole_run(reader), "domain": domain, "metric": metric}, reasons)


def _sole_run(reader: TrajectoryReader) -> str | None:
    runs = {stored.run for stored in reader.profiles}
    return runs.pop() if len(runs) == 1 else None


def _pairs(experiment: str | None, reader: TrajectoryReader, _metric: str, options: Options) -> Iterator[Group]:
    if experiment and reader.intervention != BYPASS:
        raise Unsupported("perturbations are of whole interior blocks")
    contexts = catalog.contexts(reader.db, reader.trajectory)
    if not contexts:
        raise Unsupported("it needs per-token values, which imported measurements lack")
    for domain, context in contexts.items():
        if context.windows.kind != "text":
            yield Group(None, {"domain": domain}, [f"{domain}, since this needs whole windows of text"])
            continue
        source = experiment or reader.intervention
        unfit = {} if options.pair else reader.screened_out  # a pair that the user names is taken as it is
        pairs, reasons = read_pairs(reader.db, reader.trajectory, context, source, options.pair, reader.excluded, unfit)
        labels = {"run": _sole_run(reader), "domain": domain}
        if pairs:
            labels["note"] = f"{pairs[0].final.name} against {pairs[0].early.name}"
        where = f"on {domain}, " if len(contexts) > 1 else ""
        yield Group(pairs or None, labels, [where + reason for reason in reasons])


def _pairs_and_natural(reader: TrajectoryReader, metric: str, options: Options) -> Iterator[Group]:
    def natural(name: str, domain: str | None, pair: Pair) -> ProfileSeries:
        series = next(x for x in reader.series(name, screened=False) if (x.run, x.domain) == (pair.run, domain))
        return series.at([pair.early.order, pair.final.order])

    for group in _pairs("matched", reader, metric, options):
        runs = {name: [natural(name, group.labels["domain"], x) for x in group.data or ()] for name in ("js", "r_nat")}
        yield replace(group, data=group.data and (group.data, runs))


GROUPINGS: dict[Input, Callable[[TrajectoryReader, str, Options], Iterable[Group]]] = {
    Input.SERIES: _each_series,
    Input.SERIES_AND_PROXIES: _with_proxies,
    Input.UPDATE_SIZES: _update_sizes,
    Input.TASK: _tasks,
    Input.INTACT: _intact,
    Input.SUBLAYERS: partial(_beside_bypass, PARTS),
    Input.GENTLER: partial(_beside_bypass, GENTLER),
    Input.OTHER_INTERVENTIONS: partial(_beside_bypass, ()),
    Input.DOMAINS: _across_domains,
    Input.RUNS: _across_runs,
    Input.TOKENS: partial(_pairs, None),
    Input.MATCHED: partial(_pairs, "matched"),
    Input.MATCHED_AND_NATURAL: _pairs_and_natural,
    Input.DIRECTIONS: partial(_pairs, "directions"),
}
