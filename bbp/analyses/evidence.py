"""What a sentence is made from."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from bbp.analyses.phrases import QUANTITIES, Quantity
from bbp.core.estimates import Estimate, Rows, select
from bbp.core.groups import grouped
from bbp.core.interventions import Intervention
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

    def by_series(self, analysis: str, name: str) -> list[tuple[ProfileSeries, list[Estimate]]]:
        groups = grouped(((row.run, row.domain), row) for row in self.find(analysis, name))
        return [(series, groups.get((series.run, series.domain), [])) for series in self.series]

    @property
    def quantity(self) -> Quantity:
        return QUANTITIES[self.metric]

    @property
    def spans_training(self) -> bool:
        return any(len(series.checkpoints) > 1 for series in self.series)


def column(rows: Iterable[Estimate], name: str = "estimate") -> Floats:
    """Give one column of the rows as an array, with NaN, which is not drawn, where a row has no value."""
    return np.array([getattr(row, name) for row in rows], np.float64)
