"""The rows that analyses give."""

from dataclasses import dataclass

FEW_RUNS = 5  # an interval lies within the runs' range, which misses their median 2 / 2^runs of the time
LEFT_OUT = "left_out"  # the name of a row whose note says what an analysis could not use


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

    @property
    def rests_on_few_runs(self) -> bool:
        return self.resampled == "runs" and (self.resampled_count or 0) < FEW_RUNS
