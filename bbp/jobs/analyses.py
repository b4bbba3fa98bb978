"""The table of analyses, and how each gets its data. A new one is a file in stats/ and a line here."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from bbp.core.estimates import Estimate
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.metrics import METRICS, PROXIES
from bbp.core.profiles import Pair, ProfileSeries, Unsupported
from bbp.stats.bootstrap import bootstrap
from bbp.stats.concentration import concentration
from bbp.stats.directions import directions
from bbp.stats.matched import matched
from bbp.stats.options import Options
from bbp.stats.persistence import persistence
from bbp.stats.prediction import prediction
from bbp.stats.propagation import propagation
from bbp.stats.proxies import proxies
from bbp.stats.regions import regions
from bbp.stats.replicates import replicates
from bbp.stats.resampling import left_out
from bbp.stats.retention import retention
from bbp.stats.strata import strata
from bbp.stats.summary import summary
from bbp.stats.transfer import transfer
from bbp.store import catalog
from bbp.store.database import Database
from bbp.store.pairs import read_pairs
from bbp.store.profiles import Series, read_series


class Measured:
    """One trajectory's measurements of one intervention, read when first needed."""

    def __init__(self, db: Database, trajectory: catalog.Trajectory, intervention: Intervention) -> None:
        self.db, self.trajectory, self.intervention = db, trajectory, intervention

    @cached_property
    def series(self) -> list[Series]:
        return read_series(self.db, self.trajectory, self.intervention)

    def fields(self, metric: str) -> list[ProfileSeries]:
        return [series.fields[metric] for series in self.series if metric in series.fields]


@dataclass(frozen=True)
class Group:
    """What one call of an analysis takes, the labels for its rows, and what was left out of it."""

    data: Any
    labels: dict[str, str | None]
    left_out: Sequence[str] = ()


Grouping = Callable[[Measured, str, Options], Iterable[Group]]


def _each_field(measured: Measured, metric: str, _options: Options) -> Iterator[Group]:
    for series in measured.series:
        labels: dict[str, str | None] = {"run": series.run, "domain": series.domain, "metric": metric}
        is_stored = metric in series.fields or "disagreement" not in series.fields
        yield Group(
            series.fields.get(metric), labels, series.left_out[metric] if is_stored else [f"no {metric} is stored"]
        )


def _with_proxies(measured: Measured, metric: str, options: Options) -> Iterator[Group]:
    for series, group in zip(measured.series, _each_field(measured, metric, options), strict=True):
        others = {name: series.fields[name] for name in PROXIES if name in series.fields and name != metric}
        yield replace(group, data=group.data and (group.data, others))


def _across(kept: str, measured: Measured, metric: str) -> Iterator[tuple[str, list[ProfileSeries], list[str]]]:
    """The fields that share a run, or a domain."""
    varied = "domain" if kept == "run" else "run"
    groups = defaultdict(list)
    for series in measured.series:
        groups[getattr(series, kept)].append(series)
    for name, members in groups.items():
        if fields := [series.fields[metric] for series in members if metric in series.fields]:
            yield name, fields, [f"{varied} {getattr(x, varied)}: {why}" for x in members for why in x.left_out[metric]]


def _across_domains(measured: Measured, metric: str, _options: Options) -> Iterator[Group]:
    for run, fields, reasons in _across("run", measured, metric):
        yield Group(fields, {"run": run, "metric": metric}, reasons)


def _across_runs(measured: Measured, _metric: str, _options: Options) -> Iterator[Group]:
    for metric in (*METRICS, "r_nat"):
        for domain, fields, reasons in _across("domain", measured, metric):
            yield Group(fields, {"run": _sole_run(measured), "domain": domain, "metric": metric}, reasons)


def _sole_run(measured: Measured) -> str | None:
    runs = {series.run for series in measured.series}
    return runs.pop() if len(runs) == 1 else None


def _pairs(experiment: str | None, measured: Measured, _metric: str, options: Options) -> Iterator[Group]:
    if experiment and measured.intervention != BYPASS:
        raise Unsupported("perturbations are of whole interior blocks")
    contexts = catalog.contexts(measured.db, measured.trajectory)
    if not contexts:
        raise Unsupported("it needs per-token values, which imported measurements lack")
    for domain, context in contexts.items():
        source = experiment or measured.intervention
        pairs, reasons = read_pairs(measured.db, measured.trajectory, context, source, options.pair)
        labels = {"run": _sole_run(measured), "domain": domain}
        if pairs:
            labels["note"] = f"{pairs[0].final.name} against {pairs[0].early.name}"
        yield Group(pairs or None, labels, reasons)


def _pairs_and_natural(measured: Measured, metric: str, options: Options) -> Iterator[Group]:
    def natural(name: str, domain: str | None, pair: Pair) -> ProfileSeries:
        field = next(x for x in measured.fields(name) if (x.run, x.domain) == (pair.run, domain))
        return field.at([pair.early.order, pair.final.order])

    for group in _pairs("matched", measured, metric, options):
        fields = {
            name: [natural(name, group.labels["domain"], x) for x in group.data or ()] for name in ("js", "r_nat")
        }
        yield replace(group, data=group.data and (group.data, fields))


@dataclass(frozen=True)
class Analysis:
    compute: Callable[[Any, Options], Iterable[Estimate]]
    groups: Grouping | None  # None: it works on the other analyses' results
    takes_metric: bool = True

    def rows(self, group: Group, options: Options) -> list[Estimate]:
        rows = list(map(left_out, group.left_out))
        try:
            rows += list(self.compute(group.data, options)) if group.data else []
        except Unsupported as reason:
            rows.append(left_out(str(reason)))
        labels = group.labels.items()
        return [Estimate(**{**vars(x), **{key: value for key, value in labels if vars(x)[key] is None}}) for x in rows]


ANALYSES = {
    "persistence": Analysis(persistence, _each_field),
    "bootstrap": Analysis(bootstrap, _each_field),
    "concentration": Analysis(concentration, _each_field),
    "regions": Analysis(regions, _each_field),
    "retention": Analysis(retention, _each_field),
    "transfer": Analysis(transfer, _across_domains),
    "proxies": Analysis(proxies, _with_proxies),
    "replicates": Analysis(replicates, _across_runs, takes_metric=False),
    "strata": Analysis(strata, partial(_pairs, None), takes_metric=False),
    "matched": Analysis(matched, _pairs_and_natural, takes_metric=False),
    "propagation": Analysis(propagation, partial(_pairs, "matched"), takes_metric=False),
    "prediction": Analysis(prediction, partial(_pairs, "matched"), takes_metric=False),
    "directions": Analysis(directions, partial(_pairs, "directions"), takes_metric=False),
    "summary": Analysis(summary, None),
}
PAIRED = ("strata", "matched", "propagation", "prediction", "directions")  # those that take --pair
