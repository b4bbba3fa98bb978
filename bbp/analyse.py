"""Statistics from Python. Never imports torch."""

import os
from pathlib import Path
from typing import Any

from bbp.core.interventions import Intervention
from bbp.jobs.statistics import Analyst
from bbp.stats.options import Options
from bbp.store.database import open_database

__all__ = ["analyse"]


def analyse(
    analysis: str | None = None,
    *,
    db: str | os.PathLike[str] = "bbp.db",
    trajectory: str | None = None,
    metric: str | None = None,
    intervention: str = "bypass",
) -> list[dict[str, Any]]:
    """Compute and store one analysis, or all that the data allows, as `bbp stats` does.

    Returns rows with the columns of the `results` view. Raises `BbpError` if there is none.
    """
    with open_database(Path(db)) as database:
        analyst = Analyst(database, trajectory, metric, Intervention.parse(intervention), Options())
        return [record for result in analyst.run(analysis) if result.is_supported for record in result.records()]
