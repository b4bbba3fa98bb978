"""The rows that analyses give."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from bbp.core.errors import BbpError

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


_WHOLE_OPTIONS = {"draws": (100, 200_000), "splits": (100, 200_000), "seed": (0, inf), "top": (1, inf)}  # and limits


@dataclass(frozen=True)
class Options:
    """The settings of the analyses, which `bbp.analyse.analyse` describes. None stands for each analysis's own."""

    draws: int | None = None
    seed: int | None = None
    splits: int = 1000
    top: int | None = None
    pair: tuple[str, str] | None = None
    adequate_r2: float = 0.2
    min_specificity: float = 0.05
    min_gain: float = 0.01

    def __post_init__(self) -> None:
        for name, (least, most) in _WHOLE_OPTIONS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                limits = f"from {least} up" if most == inf else f"from {least} to {most:,}"
                raise BbpError(f"--{name} must be an int {limits}, not {value!r}.")
        for name in ("adequate_r2", "min_specificity", "min_gain"):
            if not 0 <= getattr(self, name) < inf:
                raise BbpError(f"--{name.replace('_', '-')} must be a number from 0 up.")

    def seed_or(self, default: int) -> int:
        return default if self.seed is None else self.seed

    def k(self, blocks: int) -> int:
        """Say how many blocks count as the top ones: a fifth, rounded up."""
        return min(blocks, self.top or -(-blocks // 5))


Rows = Sequence[Estimate]


def select(rows: Iterable[Estimate], name: str, **where: object) -> list[Estimate]:
    """Pick the rows of this name whose other columns have these values."""
    return [x for x in rows if x.name == name and all(getattr(x, key) == value for key, value in where.items())]
