"""The rows that analyses give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from bbp.core.declaring import NUMBER, WHOLE, Setting, SettingGroup

# With fewer, a percentile bootstrap is too narrow: over three windows it covers about 75% of the time.
FEW_RUNS = 5
FEW_WINDOWS = 10
MOST_OVERLAP = 0.1  # the share of their positions that windows may have in common, and still count as independent
LEFT_OUT = "left_out"  # the name of a row whose note says what an analysis could not use
VERDICTS = "verdicts"  # the analysis whose rows judge those of the others


@dataclass(frozen=True)
class Estimate:
    """One statistic, as in the `estimates` table. An undefined one has no value, and a note."""

    name: str
    estimate: float | None
    low: float | None = None
    high: float | None = None
    run: str | None = None
    domain: str | None = None
    metric: str | None = None
    block: int | None = None
    checkpoint: str | None = None
    versus: str | None = None
    lag: int | None = None
    scale: float | None = None
    stratum: int | None = None
    part: str | None = None
    dropped: str | None = None
    method: str | None = None
    note: str | None = None
    resampled: str | None = None  # the unit behind the interval: runs or windows
    resampled_count: int | None = None
    role: str | None = None  # of a pruning's cost: on the windows to report on, or on the long ones
    given_name: str | None = None  # of a pruning's cost: what the user calls its text or task


@dataclass(frozen=True)
class Options(SettingGroup):
    """The settings of the analyses, which `bbp.analyse.analyse` describes. None stands for each analysis's own."""

    draws: Annotated[
        int | None, Setting(WHOLE, "Bootstrap draws, if not each analysis's own number.", least=100, most=200_000)
    ] = None
    seed: Annotated[int | None, Setting(WHOLE, "The seed, if not each analysis's own.", least=0)] = None
    splits: Annotated[int, Setting(WHOLE, "Splits of the windows into halves.", least=100, most=200_000)] = 1000
    top: Annotated[
        int | None, Setting(WHOLE, "How many blocks are the top ones.  [default: a fifth]", "K", least=1)
    ] = None
    pair: tuple[str, str] | None = None
    adequate_r2: Annotated[float, Setting(NUMBER, "prediction: the joint model's threshold.", least=0)] = 0.2
    min_specificity: Annotated[float, Setting(NUMBER, "directions: the verdict's least effect.", least=0)] = 0.05
    min_gain: Annotated[float, Setting(NUMBER, "directions: the verdict's least gain in R².", least=0)] = 0.01

    def seed_or(self, default: int) -> int:
        return default if self.seed is None else self.seed

    def k(self, blocks: int) -> int:
        """Say how many blocks count as the top ones: a fifth, rounded up."""
        return min(blocks, self.top or -(-blocks // 5))


Rows = Sequence[Estimate]


def select(rows: Iterable[Estimate], name: str, **where: object) -> list[Estimate]:
    """Pick the rows of this name whose other columns have these values."""
    return [x for x in rows if x.name == name and all(getattr(x, key) == value for key, value in where.items())]
