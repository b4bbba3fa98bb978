"""The outcome of a numerical check."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """A numerical check. It passes where `value` is at most `bound`, so never on NaN."""

    name: str
    value: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.value <= self.bound
