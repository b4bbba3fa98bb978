"""Collecting the failures of a job that goes on after them."""

from dataclasses import dataclass, field

from bbp.core.errors import BbpError
from bbp.store.database import StoreError


@dataclass
class Failures:
    failures: list[str] = field(default_factory=list)
    # A message of each kind that was noted. The error itself would keep its traceback's tensors in memory.
    by_kind: dict[type[BbpError], str] = field(default_factory=dict, kw_only=True)

    def note(self, label: str, error: BbpError) -> None:
        if isinstance(error, StoreError):
            raise error
        self.failures.append(f"{label}{error}")
        self.by_kind.setdefault(type(error), str(error))

    def require_success(self) -> None:
        failures = list(dict.fromkeys(self.failures))
        if len(failures) > 1:
            raise BbpError("\n  ".join([f"{len(failures)} failures. The same command tries them again.", *failures]))
        if failures:
            raise BbpError(failures[0])
