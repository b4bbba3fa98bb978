"""What a figure or a sentence is made from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bbp.core.estimates import Estimate
from bbp.core.interventions import Intervention
from bbp.core.profiles import CheckpointStep, ProfileSeries, Unsupported


def select(rows: Iterable[Estimate], name: str, **where: object) -> list[Estimate]:
    return [x for x in rows if x.name == name and all(getattr(x, key) == value for key, value in where.items())]


@dataclass(frozen=True)
class FigureData:
    """One combination's rows of one analysis. `run` or `domain` is None where it covers several."""

    trajectory: str
    note: str | None
    run: str | None
    domain: str | None
    metric: str
    intervention: Intervention
    rows: Sequence[Estimate]
    fields: Sequence[ProfileSeries]  # the whole trajectory's

    @property
    def title(self) -> str:
        is_one_of_several = self.run is not None and len({field.run for field in self.fields}) > 1
        return ", ".join(filter(None, (self.trajectory, f"run {self.run}" * is_one_of_several, self.domain)))

    @property
    def field(self) -> ProfileSeries:
        return next(x for x in self.fields if (x.run, x.domain) == (self.run, self.domain))

    def moments(self, rows: Sequence[Estimate]) -> list[CheckpointStep]:
        """The checkpoint that each row names."""
        own_last = sorted(self.fields, key=lambda field: field.run in (self.run, rows[0].part))
        known = {moment.name: moment for field in own_last for moment in field.checkpoints}
        return [known.get(x.checkpoint or "", CheckpointStep(x.checkpoint or "", 0, -1)) for x in rows]

    def find(self, name: str, **where: object) -> list[Estimate]:
        return select(self.rows, name, **where)

    def one(self, name: str, **where: object) -> Estimate:
        return self.find(name, **where)[0]

    def require(self, name: str, **where: object) -> list[Estimate]:
        """As `find`, but at least one of the rows has a value."""
        rows = self.find(name, **where)
        if all(row.estimate is None for row in rows):
            raise Unsupported((rows and rows[0].note) or f"there is no {name} in {self.metric}")
        return rows
