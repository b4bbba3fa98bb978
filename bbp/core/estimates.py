"""The rows that analyses give."""

from dataclasses import dataclass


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
