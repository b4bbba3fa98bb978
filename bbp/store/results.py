"""Stored analyses, and whether each is still current."""

import json
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bbp.core.estimates import Estimate
from bbp.store.database import Database, insert, snapshot, transaction

_COLUMNS = ", ".join(Estimate.__annotations__)
_WHERE = "name = :name AND trajectory_id IS :trajectory_id AND metric = :metric AND intervention = :intervention"


@dataclass(frozen=True)
class AnalysisKey:
    name: str
    trajectory_id: int | None
    metric: str
    intervention: str


@dataclass(frozen=True)
class StoredAnalysis:
    options: dict[str, Any]
    is_current: bool
    rows: list[Estimate]


def revision(db: Database, trajectory_id: int | None) -> int:
    """Read it before the measurements: a change in between then leaves the result stale."""
    query = "SELECT total(revision) FROM trajectories WHERE id = coalesce(?, id)"
    return int(db.execute(query, [trajectory_id]).fetchone()[0])


def load(db: Database, key: AnalysisKey) -> StoredAnalysis | None:
    with snapshot(db):
        found = db.execute(f"SELECT id, options, revision FROM analyses WHERE {_WHERE}", vars(key)).fetchone()
        if found is None:
            return None
        rows = db.execute(f"SELECT {_COLUMNS} FROM estimates WHERE analysis_id = ? ORDER BY id", [found[0]])
        return StoredAnalysis(
            json.loads(found[1]), found[2] == revision(db, key.trajectory_id), [Estimate(*x) for x in rows]
        )


def save(db: Database, key: AnalysisKey, options: Mapping[str, Any], read_at: int, rows: Sequence[Estimate]) -> None:
    """With no rows, only removes what was stored."""
    with transaction(db):
        db.execute(f"DELETE FROM analyses WHERE {_WHERE}", vars(key))
        db.execute(  # the summary is made of such results
            "UPDATE analyses SET revision = -1 WHERE trajectory_id IS NULL AND metric = ? AND intervention = ?",
            [key.metric, key.intervention],
        )
        if rows:
            analysis_id = insert(db, "analyses", {**vars(key), "options": json.dumps(options), "revision": read_at})
            marks = ", ".join("?" * (1 + len(Estimate.__annotations__)))
            values = ([analysis_id, *vars(row).values()] for row in rows)
            db.conn.executemany(f"INSERT INTO estimates (analysis_id, {_COLUMNS}) VALUES ({marks})", values)


def save_if_writable(
    db: Database, key: AnalysisKey, options: Mapping[str, Any], read_at: int, rows: Sequence[Estimate]
) -> bool:
    try:
        save(db, key, options, read_at, rows)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
        return False
    return True
