"""Collecting the failures of a job that goes on after them."""

from dataclasses import dataclass, field

from bbp.core.errors import BbpError
from bbp.store.database import StoreError


@dataclass
class Failures:
    failures: list[str] = field(default_factory=list)
    errors: list[BbpError] = field(default_factory=list, kw_only=True)  # behind those that were noted

    def note(self, label: str, error: BbpError) -> None:
        if isinstance(error, StoreError):
            raise error
        self.failures.append(f"{label}{error}")
        self.errors.append(error)

    def require_success(self) -> None:
        failures = list(dict.fromkeys(self.failures))
        if len(failures) > 1:
            raise BbpError("\n  ".join([f"{len(failures)} failures. The same command tries them again.", *failures]))
        if failures:
            raise BbpError(failures[0])
