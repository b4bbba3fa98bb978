"""What verdicts and sentences are made from."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from bbp.analyses.phrases import QUANTITIES, Quantity, common_trend, estimates, sign
from bbp.core.estimates import LEFT_OUT, Estimate, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, Intervention
from bbp.core.profiles import Floats, ProfileSeries


@dataclass(frozen=True)
class Evidence:
    """One trajectory's profiles and results, for one intervention."""

    trajectory: str
    note: str | None
    series: Sequence[ProfileSeries]  # one for each run and domain
    metric: str
    intervention: Intervention
    rows: Callable[[str], Rows]  # by analysis
    has_unused_ends: bool = False  # the first and last blocks are measured, and not in the profiles
    findings: Rows = ()  # the rows that lead up to the verdict, once they are known
    verdict: str = ""  # on the question that is being answered, once it is known

    def without(self, runs: Collection[str | None], domains: Collection[str | None]) -> "Evidence":
        """Leave out these runs and domains. A statistic over all runs goes with any of them."""
        if not runs and not domains:
            return self
        gone = {*runs, None} if runs else ()

        def kept(members: Sequence[Any]) -> list[Any]:
            return [x for x in members if x.run not in gone and x.domain not in domains]

        return replace(self, series=kept(self.series), rows=cache(lambda analysis: kept(self.rows(analysis))))

    def find(self, analysis: str, name: str, **where: object) -> list[Estimate]:
        return select(self.rows(analysis), name, **where)

    def found(self, name: str, **where: object) -> list[Estimate]:
        return select(self.findings, name, **where)

    def has_results(self, analysis: str) -> bool:
        return any(row.name != LEFT_OUT for row in self.rows(analysis))

    def by_series(self, analysis: str, name: str) -> list[tuple[ProfileSeries, list[Estimate]]]:
        groups = grouped(((row.run, row.domain), row) for row in self.find(analysis, name))
        return [(series, groups.get((series.run, series.domain), [])) for series in self.series]

    @cached_property
    def tasks(self) -> set[str | None]:
        """The domains that are tasks."""
        return {row.domain for row in self.find("tasks", "chance")}

    @cached_property
    def collapsed_runs(self) -> set[str | None]:
        return {row.run for row in self.find("health", "collapsed_since")}

    @property
    def title(self) -> str:
        name = self.trajectory or "All trajectories"
        return name if self.intervention == BYPASS else f"{name} ({self.intervention})"

    @property
    def quantity(self) -> Quantity:
        return QUANTITIES[self.metric]

    @property
    def spans_training(self) -> bool:
        return any(len(series.checkpoints) > 1 for series in self.series)


def trends(name: str, changes: Rows) -> list[Estimate]:
    """Judge each change by its interval. A row's `part` says whether it rises, falls, is unclear or is untested."""
    outcomes = {1: "rises", -1: "falls", 0: "unclear", None: "untested"}
    return [
        Estimate(name, None, run=x.run, domain=x.domain, stratum=x.stratum, part=outcomes[sign(x)]) for x in changes
    ]


def judge_trends(evidence: Evidence) -> str | None:
    """Judge a question whose findings are all `trends`."""
    return common_trend(evidence.findings) if evidence.findings else None


def agreement(conditions: Rows) -> str:
    """Sum up rows that say yes or no as "yes", "some" or "no"."""
    values = estimates(conditions)
    return "yes" if all(values) else "some" if any(values) else "no"


def column(rows: Iterable[Estimate], name: str = "estimate") -> Floats:
    """Give one column of the rows as an array, with NaN, which is not drawn, where a row has no value."""
    return np.array([getattr(row, name) for row in rows], np.float64)
