"""Carrying pruning results through a merge. Unlike statistics, only `bbp prune` can compute them again."""

import logging
from collections.abc import Mapping
from typing import Any

from bbp.store.database import Database
from bbp.store.exchange.identity import Record
from bbp.store.exchange.merge_catalog import copy_row, one_row

log = logging.getLogger(__name__)

_PRUNINGS = """SELECT a.*, a.revision = t.revision AS is_current, t.name AS trajectory
    FROM analyses a JOIN trajectories t ON t.id = trajectory_id WHERE a.name = 'prune' ORDER BY a.id"""


class PruningMerge:
    """A merge changes no measurement that a result rests on, so one that was current stays so."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._current = {row["id"] for row in db.query(_PRUNINGS) if row["is_current"]}

    def add(self, other: Database, trajectories: Mapping[int, int]) -> None:
        """`trajectories` gives our ids by theirs. Of two results in one place, ours stays unless only it is stale."""
        for theirs in list(other.query(_PRUNINGS)):
            is_current, name = theirs.pop("is_current"), theirs.pop("trajectory")
            if (trajectory_id := trajectories.get(theirs["trajectory_id"])) is None:
                continue
            key = {column: theirs[column] for column in ("name", "metric", "intervention")}
            if ours := one_row(self._db, "analyses", trajectory_id=trajectory_id, **key):
                if ours["id"] in self._current or not is_current:
                    if _choices(self._db, ours) != _choices(other, theirs):
                        log.warning(
                            f"{name} was pruned in two ways, and keeps the results that it had. The other's"
                            " measurements are merged too, so its bbp prune command can reuse them."
                        )
                    continue
                self._db.execute("DELETE FROM analyses WHERE id = ?", [ours["id"]])
            analysis_id = copy_row(self._db, "analyses", theirs, trajectory_id=trajectory_id, revision=-1)
            for row in other.query("SELECT * FROM estimates WHERE analysis_id = ? ORDER BY id", [theirs["id"]]):
                copy_row(self._db, "estimates", row, analysis_id=analysis_id)
            if is_current:
                self._current.add(analysis_id)

    def finish(self) -> None:
        """Call this when all measurements are merged."""
        revision = "(SELECT revision FROM trajectories WHERE id = trajectory_id)"
        for analysis_id in self._current:
            self._db.execute(
                f"UPDATE analyses SET revision = {revision} WHERE id = ? AND revision <> {revision}", [analysis_id]
            )


def _choices(db: Database, analysis: Record) -> set[tuple[Any, ...]]:
    query = "SELECT run, checkpoint, domain, metric, part, dropped FROM estimates WHERE analysis_id = ?"
    return set(db.execute(query, [analysis["id"]]))
