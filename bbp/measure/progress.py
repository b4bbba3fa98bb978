"""Progress bars, counted in one condition on one window."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from bbp.store import measurements
from bbp.store.database import Database
from bbp.store.measurements import Task

LOG_SECONDS = 60


class _LogLines:
    """A log file gets whole lines, and not the returns and blanks that redraw a bar."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(total: float, description: str) -> Any:
    """In a log file it is one line a minute, and nothing for shorter work."""
    options: dict[str, Any]
    if sys.stderr.isatty():
        bar, options = "|{bar}|", {"mininterval": 0.5}
    else:
        bar = ""
        options = {"file": _LogLines(), "delay": LOG_SECONDS, "mininterval": LOG_SECONDS, "maxinterval": float("inf")}
    return tqdm(
        total=total * (1 + 1e-9),  # the margin keeps a sum of fractions from overshooting
        desc=description,
        bar_format="{desc}: {percentage:3.0f}%" + bar + " [{elapsed}<{remaining}]",
        smoothing=0,
        leave=False,
        miniters=0,
        **options,
    )


def amount_missing(db: Database, tasks: Sequence[Task]) -> int:
    groups = (group for task in tasks for group in measurements.missing(db, task).items())
    return sum(len(conditions) * len(windows) for conditions, windows in groups)
