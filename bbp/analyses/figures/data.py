"""What a figure is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean

from bbp.analyses.inputs import TrajectoryReader
from bbp.analyses.phrases import counted, listed
from bbp.analyses.series import alike, mean_series
from bbp.core.estimates import LEFT_OUT, Estimate, select
from bbp.core.groups import grouped
from bbp.core.interventions import Intervention
from bbp.core.profiles import CheckpointStep, ProfileSeries, Unsupported

_QUALIFIERS = ("name", "metric", "block", "checkpoint", "versus", "lag", "scale", "stratum", "part")


@dataclass(frozen=True, eq=False)
class FigureData:
    """One combination's rows of one analysis. `run` or `domain` is None where it covers several."""

    trajectory: str
    note: str | None
    run: str | None
    domain: str | None
    metric: str
    intervention: Intervention
    rows: Sequence[Estimate]
    all_series: Sequence[ProfileSeries]  # the whole trajectory's
    mean_of: str = ""  # for a typical picture, such as "3 runs and 2 texts"; `all_series` then holds their mean
    combined_by: str = "mean"  # a figure that shows the low end of the range says so
    reader: TrajectoryReader | None = None  # for a figure that needs more than the rows
    scale_group: str = ""  # the panels of those with the same one share their axes

    @property
    def title(self) -> str:
        parts = [self.trajectory]
        if self.run is not None and len({series.run for series in self.all_series}) > 1:
            parts.append(f"run {self.run}")
        if self.domain:
            parts.append(self.domain)
        if self.mean_of:
            parts.append(f"{self.combined_by} of {self.mean_of}")
        return ", ".join(parts)

    @property
    def series(self) -> ProfileSeries:
        return next(x for x in self.all_series if self.covers(x))

    def covers(self, series: ProfileSeries) -> bool:
        return self.run in (None, series.run) and self.domain in (None, series.domain)

    def checkpoints(self, rows: Sequence[Estimate]) -> list[CheckpointStep]:
        """Give the checkpoint that each row names."""
        own_last = sorted(self.all_series, key=lambda series: series.run in (self.run, rows[0].part))
        known = {checkpoint.name: checkpoint for series in own_last for checkpoint in series.checkpoints}
        return [known.get(x.checkpoint or "", CheckpointStep(x.checkpoint or "", 0, -1)) for x in rows]

    def find(self, name: str, **where: object) -> list[Estimate]:
        return select(self.rows, name, **where)

    def one(self, name: str, **where: object) -> Estimate:
        return self.find(name, **where)[0]

    def require(self, name: str, **where: object) -> list[Estimate]:
        """Find rows as `find` does, but raise `Unsupported` unless one of them has a value."""
        rows = self.find(name, **where)
        if all(row.estimate is None for row in rows):
            raise Unsupported((rows and rows[0].note) or f"there is no {name} in {self.metric}")
        return rows


def typical(members: Sequence[FigureData], by: Sequence[str]) -> FigureData:
    """Combine one trajectory's runs and texts into one, whose rows are their means, with their ranges as intervals.

    `by` is what tells them apart. Only combinations with the same checkpoints are averaged.
    """
    usual = alike([x for x in members[0].all_series if any(member.covers(x) for member in members)])[0]
    kept = [member for member in members if any(map(member.covers, usual))]
    notes = [
        Estimate(LEFT_OUT, None, note=f"{x.title}, whose checkpoints are not those of the others")
        for x in members
        if x not in kept
    ]
    if len(kept) == 1:
        return replace(kept[0], rows=[*kept[0].rows, *notes])
    runs = {x.run for x in kept}
    domains = {x.domain for x in kept}
    mean_of = listed(counted(len(names), noun) for names, noun in ((runs, "run"), (domains, "text")) if len(names) > 1)
    identity = attrgetter(*_QUALIFIERS, *(name for name in ("run", "domain") if name not in by))
    notes += [row for member in kept for row in member.rows if row.name == LEFT_OUT]
    mean = mean_series(usual)
    renamed = (row for member in kept for row in _named_as_in(mean, member) if row.name != LEFT_OUT)
    groups = grouped((identity(row), row) for row in renamed)
    rows = [_mean_and_range(group) for group in groups.values() if len(group) == len(kept)]
    run, domain = (names.pop() if len(names) == 1 else None for names in (runs, domains))
    return replace(kept[0], run=run, domain=domain, rows=[*rows, *notes], all_series=[mean], mean_of=mean_of)


def _named_as_in(mean: ProfileSeries, member: FigureData) -> Sequence[Estimate]:
    """Give a member's rows with the mean's names for the checkpoints, which each run may call otherwise."""
    common = {x.order: x.name for x in mean.checkpoints}
    own = (x for series in member.all_series if member.covers(series) for x in series.checkpoints)
    names: dict[str | None, str] = {x.name: common[x.order] for x in own if common.get(x.order, x.name) != x.name}
    if not names:
        return member.rows
    return [
        replace(x, checkpoint=names.get(x.checkpoint, x.checkpoint), versus=names.get(x.versus, x.versus))
        for x in member.rows
    ]


def _mean_and_range(rows: Sequence[Estimate]) -> Estimate:
    values = [row.estimate for row in rows if row.estimate is not None]
    if not values:
        return rows[0]
    note = None if len(values) == len(rows) else "the runs and texts that have no value at a point are not in its mean"
    return replace(
        rows[0],
        estimate=fmean(values),
        low=min(values),
        high=max(values),
        method=None,
        note=note,
        resampled=None,
        resampled_count=None,
    )
