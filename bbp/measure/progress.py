"""How a job tells of its progress, and collects the failures that it goes on after."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from bbp.core.errors import BbpError, printable
from bbp.store import measurements
from bbp.store.database import Database, StoreError
from bbp.store.measurements import Task

LOG_SECONDS = 60


class _LogLines:
    """A log file gets whole lines, and not the returns and blanks that redraw a bar."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


class ProgressBar(tqdm):  # type: ignore[type-arg,misc,unused-ignore]
    """A bar on standard error. In a log file it is one line a minute, and nothing for shorter work."""

    def __init__(self, total: float, description: str) -> None:
        options: dict[str, Any]
        if sys.stderr.isatty():
            bar = "|{bar}|"
            options = {"mininterval": 0.5, "disable": not total}
        else:
            bar = ""
            options = {
                "file": _LogLines(),
                "delay": LOG_SECONDS,
                "mininterval": LOG_SECONDS,
                "maxinterval": float("inf"),
            }
        layout = "{desc}: {percentage:3.0f}%" + bar + " [{elapsed}<{remaining}]"
        super().__init__(
            total=total, desc=printable(description), bar_format=layout, smoothing=0, leave=False, miniters=0, **options
        )

    def advance(self, amount: float = 1, *, times: int = 1) -> None:
        """Move on by `amount`, so many times. Work that had to be done again never takes the bar past its end."""
        self.update(min(amount * times, self.total * (1 - 1e-9) - self.n))


def amount_missing(db: Database, tasks: Sequence[Task]) -> int:
    """Count the work that is left, in the unit of a progress bar: one condition on one window."""
    groups = (group for task in tasks for group in measurements.missing(db, task).items())
    return sum(len(conditions) * len(windows) for conditions, windows in groups)


@dataclass
class Failures:
    """The messages of a job's failures, to be raised together at its end."""

    failures: list[str] = field(default_factory=list)
    # A message of each kind that was noted. The error itself would keep its traceback's tensors in memory.
    by_kind: dict[type[BbpError], str] = field(default_factory=dict, kw_only=True)

    def note(self, label: str, error: BbpError) -> None:
        """Keep the message. A failure of the database is raised at once, since nothing more could be stored."""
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
