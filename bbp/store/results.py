"""Stored analyses, and whether each is still current."""

import json
import logging
import sqlite3
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from bbp.core.errors import log_once
from bbp.core.estimates import VERDICTS, Estimate
from bbp.store.database import Database, insert, snapshot, transaction

_COLUMNS = ", ".join(Estimate.__annotations__)
_WHERE = "name = :name AND trajectory_id IS :trajectory_id AND metric = :metric AND intervention = :intervention"


@dataclass(frozen=True)
class AnalysisKey:
    """What a stored analysis is known by. A summary over all trajectories has no `trajectory_id`."""

    name: str
    trajectory_id: int | None
    metric: str
    intervention: str


@dataclass(frozen=True)
class StoredAnalysis:
    """An analysis's stored rows, with the options, revision and version that they were computed with."""

    options: dict[str, Any]
    rows: list[Estimate]  # none if a measurement has changed since
    version: int
    revision: int | None  # None if a measurement has changed since


def revision(db: Database, trajectory_id: int | None) -> int:
    """Give a number that rises whenever a measurement changes.

    Read it before the measurements, so that a change in between leaves the result stale.
    """
    query = "SELECT total(revision) FROM trajectories WHERE id = coalesce(?, id)"
    return int(db.execute(query, [trajectory_id]).fetchone()[0])


def stored_analyses(db: Database) -> list[tuple[tuple[str | None, str, str], str]]:
    """List the trajectory, metric and intervention of each stored analysis, beside its name."""
    rows = db.execute(
        """SELECT t.name, metric, intervention, a.name FROM analyses a LEFT JOIN trajectories t ON t.id = trajectory_id
        WHERE trajectory_id IS NULL OR t.id IS NOT NULL ORDER BY a.id"""
    )
    return [((trajectory, metric, intervention), name) for trajectory, metric, intervention, name in rows]


def load(db: Database, key: AnalysisKey) -> StoredAnalysis | None:
    with snapshot(db):
        stored = db.execute(f"SELECT id, options, revision, version FROM analyses WHERE {_WHERE}", vars(key)).fetchone()
        if stored is None:
            return None
        analysis_id, options, read_at, version = stored
        if read_at != revision(db, key.trajectory_id):
            return StoredAnalysis(json.loads(options), [], version, None)
        found = db.execute(f"SELECT {_COLUMNS} FROM estimates WHERE analysis_id = ? ORDER BY id", [analysis_id])
        return StoredAnalysis(json.loads(options), list(map(_estimate, found)), version, read_at)


def _estimate(values: Sequence[Any]) -> Estimate:
    """Rows repeat a few strings, whose copies would take most of the memory."""
    columns: list[Any] = [sys.intern(x) if isinstance(x, str) else x for x in values]
    return Estimate(*columns)


def save(
    db: Database, key: AnalysisKey, options: Mapping[str, Any], read_at: int, rows: Sequence[Estimate], version: int
) -> None:
    """Store an analysis in place of the earlier one. With no rows, that is only removed."""
    with transaction(db):
        db.execute(f"DELETE FROM analyses WHERE {_WHERE}", vars(key))
        if key.name != VERDICTS:  # the summary and the trajectory's verdicts are made from such results
            db.execute(
                f"""UPDATE analyses SET revision = -1 WHERE intervention = :intervention AND (
                    trajectory_id IS NULL AND metric = :metric
                    OR name = '{VERDICTS}' AND trajectory_id = :trajectory_id AND :metric IN ('', metric))""",
                vars(key),
            )
        if rows:
            about = {**vars(key), "options": json.dumps(options), "revision": read_at, "version": version}
            analysis_id = insert(db, "analyses", about)
            marks = ", ".join("?" * len(Estimate.__annotations__))
            statement = f"INSERT INTO estimates (analysis_id, {_COLUMNS}) VALUES ({analysis_id}, {marks})"
            db.conn.executemany(statement, map(attrgetter(*Estimate.__annotations__), rows))


def mark_outdated(db: Database, versions: Mapping[str, int]) -> None:
    """Mark as stale the analyses of other versions than these, and what is made from results.

    A read-only file stays as it is.
    """
    unmarked = "revision <> -1 AND version <> (SELECT value FROM json_each(?) WHERE key = name)"
    if db.execute(f"SELECT 1 FROM analyses WHERE {unmarked}", [json.dumps(versions)]).fetchall():
        with unless_read_only(), transaction(db):
            db.execute(
                f"UPDATE analyses SET revision = -1 WHERE trajectory_id IS NULL OR name = '{VERDICTS}' OR ({unmarked})",
                [json.dumps(versions)],
            )


@contextmanager
def unless_read_only(notice: str = "") -> Iterator[None]:
    """Give up the writes in a block if the database is read-only, and say the notice once, if there is one."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_READONLY"):
            raise
        if notice:
            log_once(logging.INFO, notice)
