"""Stored analyses, and whether each is still current."""

import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from bbp.core.errors import log_once
from bbp.core.estimates import Estimate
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
    is_current: bool  # no measurement has changed since
    rows: list[Estimate]  # none if it is not current
    revision: int
    version: int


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
        is_current, rows = read_at == revision(db, key.trajectory_id), []
        if is_current:
            query = f"SELECT {_COLUMNS} FROM estimates WHERE analysis_id = ? ORDER BY id"
            texts: dict[str, Any] = {}  # rows repeat a few strings, which would otherwise take most of the memory
            for values in db.execute(query, [analysis_id]):
                rows.append(Estimate(*[texts.setdefault(x, x) if isinstance(x, str) else x for x in values]))
        return StoredAnalysis(json.loads(options), is_current, rows, read_at, version)


def save(
    db: Database, key: AnalysisKey, options: Mapping[str, Any], read_at: int, rows: Sequence[Estimate], version: int
) -> None:
    """Store an analysis in place of the earlier one. With no rows, that is only removed."""
    with transaction(db):
        db.execute(f"DELETE FROM analyses WHERE {_WHERE}", vars(key))
        db.execute(  # the summary is made of such results
            "UPDATE analyses SET revision = -1 WHERE trajectory_id IS NULL AND metric = ? AND intervention = ?",
            [key.metric, key.intervention],
        )
        if rows:
            about = {"options": json.dumps(options), "revision": read_at, "version": version}
            analysis_id = insert(db, "analyses", {**vars(key), **about})
            marks, columns = ", ".join("?" * len(Estimate.__annotations__)), attrgetter(*Estimate.__annotations__)
            statement = f"INSERT INTO estimates (analysis_id, {_COLUMNS}) VALUES ({analysis_id}, {marks})"
            db.conn.executemany(statement, map(columns, rows))


def mark_outdated(db: Database, versions: Mapping[str, int]) -> None:
    """Mark as stale the analyses of other versions than these, and the summaries. A read-only file stays as it is."""
    unmarked, known = (
        "revision <> -1 AND version <> (SELECT value FROM json_each(?) WHERE key = name)",
        [json.dumps(versions)],
    )
    if db.execute(f"SELECT 1 FROM analyses WHERE {unmarked}", known).fetchall():
        with unless_read_only(), transaction(db):
            db.execute(f"UPDATE analyses SET revision = -1 WHERE trajectory_id IS NULL OR ({unmarked})", known)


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
