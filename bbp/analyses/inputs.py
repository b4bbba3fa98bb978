"""Reading a trajectory's measurements, and sorting them into the groups that the analyses take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from bbp.analyses.phrases import listed
from bbp.core.estimates import Options
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import METRICS
from bbp.core.profiles import ProfileSeries, Unsupported
from bbp.store import catalog, results
from bbp.store.database import Database
from bbp.store.pairs import read_pairs
from bbp.store.profiles import (
    StoredProfiles,
    measured_interventions,
    read_most_blocks,
    read_profiles,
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
        domains: Sequence[str],
        *,
        keep_untrained: bool,
    ) -> None:
        self.db = db
        self.trajectory = trajectory
        self.intervention = intervention
        self._domains = domains
        self._keep_untrained = keep_untrained
        names = [checkpoint.name for checkpoint in catalog.checkpoints(db, trajectory)] if exclude else []
        matches = {pattern: [x for x in names if fnmatchcase(x, pattern)] for pattern in sorted(exclude)}
        self.exclusions = {pattern: matching for pattern, matching in matches.items() if matching}
        self.excluded = {name for matching in matches.values() for name in matching}
        self.has_grown = False  # since `trajectory.revision` was read, so that no stored result fits these profiles

    def covers(self, domain: str) -> bool:
        return not self._domains or domain in self._domains

    @cached_property
    def on_every_domain(self) -> list[StoredProfiles]:
        profiles = read_profiles(self.db, self.trajectory, self.intervention, without=self.excluded)
        self.has_grown = results.revision(self.db, self.trajectory.id) != self.trajectory.revision
        return profiles

    @property
    def unscreened(self) -> list[StoredProfiles]:
        """The profiles of every checkpoint and domain that the user has not left out."""
        return [stored for stored in self.on_every_domain if self.covers(stored.domain)]

    @cached_property
    def intact(self) -> list[StoredProfiles]:
        """What tells of the intact model: the bypass of as many blocks as there are, in runs whose order is sure."""
        bypass = next((x for x in self.interventions if x.name == BYPASS.name), BYPASS)
        profiles = self.unscreened
        if profiles and bypass != self.intervention:
            profiles = read_most_blocks(self.db, self.trajectory, bypass, without=self.excluded)
        disordered = order_faults(self.db, self.trajectory)
        return [x for x in profiles if x.by_metric and x.run not in disordered and self.covers(x.domain)]

    @cached_property
    def screened_out(self) -> dict[str, Reasons]:
        return screened_out(self.db, self.trajectory, self.on_every_domain, keep_untrained=self._keep_untrained)

    @cached_property
    def profiles(self) -> list[StoredProfiles]:
        """The profiles that are evidence of what training does."""
        return [stored.without(self.screened_out[stored.run]) for stored in self.unscreened]

    @cached_property
    def interventions(self) -> list[Intervention]:
        """The interventions that the trajectory has measurements of, with `ends` where it has those too."""
        return measured_interventions(self.db, self.trajectory)

    @property
    def sole_run(self) -> str | None:
        """The run of a statistic over all runs, which has one only if there is no other."""
        runs = {stored.run for stored in self.profiles}
        return runs.pop() if len(runs) == 1 else None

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

    data: Sequence[Any]  # the arguments before the options; none if nothing is left to compute
    labels: dict[str, str | None]
    left_out: Sequence[str] = ()


def series_group(stored: StoredProfiles, metric: str, *further: object) -> Group:
    """Make the group of one run on one domain: its series in the metric, and then any further data."""
    labels: dict[str, str | None] = {"run": stored.run, "domain": stored.domain, "metric": metric}
    if metric in stored.by_metric:
        return Group([stored.by_metric[metric], *further], labels, stored.left_out[metric])
    if METRICS[0] in stored.by_metric:
        return Group([], labels, [f"no {metric} is stored for {stored.domain}"])
    return Group([], labels, stored.left_out[metric])


def each_series(reader: TrajectoryReader, metric: str, _options: Options) -> list[Group]:
    """Give each run's series on each domain."""
    return [series_group(stored, metric) for stored in reader.profiles]


def across(varied: str, reader: TrajectoryReader, metric: str, _options: Options) -> Iterator[Group]:
    """Give together the series that differ only in their "run", or only in their "domain"."""
    shared = "domain" if varied == "run" else "run"
    for name, members in grouped((getattr(stored, shared), stored) for stored in reader.profiles).items():
        if series := [stored.by_metric[metric] for stored in members if metric in stored.by_metric]:
            reasons = [f"{varied} {getattr(x, varied)}: {why}" for x in members for why in x.left_out[metric]]
            yield Group([series], {"run": reader.sole_run, shared: name, "metric": metric}, reasons)


def each_text_in_pairs(
    reader: TrajectoryReader, _metric: str, options: Options, *, experiment: str | None = None
) -> Iterator[Group]:
    """Give for each text every run's `Pair` of per-token values, from an experiment or else from the intervention."""
    if experiment and reader.intervention != BYPASS:
        raise Unsupported("perturbations are of whole interior blocks")
    contexts = catalog.contexts(reader.db, reader.trajectory)
    if not contexts:
        raise Unsupported("it needs per-token values, which imported measurements lack")
    for domain, context in ((name, x) for name, x in contexts.items() if reader.covers(name)):
        if context.windows.kind != "text":
            yield Group([], {"domain": domain}, ["it needs whole windows of text"])
            continue
        source = experiment or reader.intervention
        unfit = {} if options.pair else reader.screened_out  # a pair that the user names is taken as it is
        pairs, reasons = read_pairs(reader.db, reader.trajectory, context, source, options.pair, reader.excluded, unfit)
        note = f"{pairs[0].final.name} against {pairs[0].early.name}" if pairs else None
        labels = {"run": reader.sole_run, "domain": domain, "note": note}
        yield Group([pairs] if pairs else [], labels, reasons)
