"""Progress bars, counted in one condition on one window."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from bbp.store import measurements
from bbp.store.database import Database
from bbp.store.measurements import Task


def progress_bar(total: float, description: str) -> Any:
    layout = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
    pause = 0.5 if sys.stderr.isatty() else 30  # a log file gets few lines
    # The margin keeps a sum of fractions from overshooting.
    return tqdm(
        total=total * (1 + 1e-9),
        desc=description,
        bar_format=layout,
        mininterval=pause,
        smoothing=0,
        leave=False,
        miniters=0,
    )


def amount_missing(db: Database, tasks: Sequence[Task]) -> int:
    groups = (group for task in tasks for group in measurements.missing(db, task).items())
    return sum(len(conditions) * len(windows) for conditions, windows in groups)
