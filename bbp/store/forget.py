"""Removing failures, checkpoints, runs and trajectories, after saying what will go: the work behind `bbp forget`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.store import catalog
from bbp.store.catalog import Checkpoint, Trajectory
from bbp.store.database import Database, job_lock, open_database, snapshot, transaction
from bbp.store.measurements import withdraw_unfinished

NAMES_SHOWN = 10

_CHOSEN = "(SELECT value FROM json_each(:ids))"
# A checkpoint takes along its partner's half of a perturbation, and the pruning results that it gave.
_MEASUREMENTS = f"FROM measurements WHERE checkpoint_id IN {_CHOSEN} OR partner_id IN {_CHOSEN}"
_PRUNING = f"""FROM analyses WHERE name = 'prune' AND id IN (
    SELECT analysis_id FROM estimates e JOIN checkpoints k ON k.name = e.checkpoint AND k.run = e.run
    WHERE analysis_id = analyses.id AND k.trajectory_id = analyses.trajectory_id AND k.id IN {_CHOSEN})"""
_FAILURES = f"""SELECT k.id, job, k.name, t.name, run
    FROM failures JOIN checkpoints k ON k.id = checkpoint_id JOIN trajectories t ON t.id = trajectory_id
    WHERE k.id IN {_CHOSEN} ORDER BY t.name, run, stage, step, job"""

# It gets phrases that say what will go, and raises to keep that.
Confirm = Callable[[list[str]], None]


def forget_checkpoints(
    path: Path, name: str | None, run: str | None, patterns: Sequence[str], confirm: Confirm
) -> None:
    """Remove checkpoints of the trajectory `name`. It goes with its last checkpoint, so that its name is free again."""
    with job_lock(path):  # so that no job changes what was announced
        with open_database(path, read_only=True) as db, snapshot(db):
            trajectory = catalog.require_one_trajectory(db, name)
            chosen = _choose(db, [trajectory], run, patterns)
            phrases = list(_describe(db, trajectory, chosen))
        confirm(phrases)
        with _erasing(path) as db:
            db.execute(f"DELETE {_PRUNING}", _ids(chosen))
            db.execute(f"DELETE {_MEASUREMENTS}", _ids(chosen))  # the cascade would make a pass for each checkpoint
            db.execute(f"DELETE FROM checkpoints WHERE id IN {_CHOSEN}", _ids(chosen))
            if not catalog.checkpoints(db, trajectory):
                db.execute("DELETE FROM trajectories WHERE id = ?", [trajectory.id])
            # Statistics name the checkpoints, and are computed again when they are needed.
            db.execute(
                "DELETE FROM analyses WHERE trajectory_id IS NULL OR (trajectory_id = ? AND name <> 'prune')",
                [trajectory.id],
            )
            db.execute(
                """DELETE FROM contexts WHERE trajectory_id = ?
                AND id NOT IN (SELECT context_id FROM measurements UNION SELECT context_id FROM requests)""",
                [trajectory.id],
            )
            db.execute("DELETE FROM executions WHERE id NOT IN (SELECT coalesce(execution_id, 0) FROM measurements)")
            db.execute("DELETE FROM file_checksums")  # only a cache, whose keys are paths


def forget_failures(path: Path, name: str | None, run: str | None, patterns: Sequence[str], confirm: Confirm) -> bool:
    """Remove the records of failures, in every trajectory unless one is named, and say whether there were any.

    The failed jobs' unfinished work is withdrawn too, since it would show as missing for good. No measurement goes.
    """
    with job_lock(path):
        with open_database(path, read_only=True) as db, snapshot(db):
            chosen = _choose(db, catalog.require_trajectories(db, name), run, patterns)
            failures = db.execute(_FAILURES, _ids(chosen)).fetchall()
        if not failures:
            return False
        confirm(["the failure of {} at {} ({}, run {})".format(*failure[1:]) for failure in failures])
        with _erasing(path) as db:
            for checkpoint_id, job, *_ in failures:
                db.execute("DELETE FROM failures WHERE checkpoint_id = ? AND job = ?", [checkpoint_id, job])
                db.execute(
                    "DELETE FROM checks WHERE checkpoint_id = ? AND job = ? AND NOT passed", [checkpoint_id, job]
                )
                withdraw_unfinished(db, checkpoint_id, job)
    return True


@contextmanager
def _erasing(path: Path) -> Iterator[Database]:
    """Open a transaction, and then write the file anew, so that nothing deleted now or earlier stays in free pages."""
    with open_database(path) as db:
        with transaction(db):
            yield db
        db.execute("VACUUM")


def _choose(
    db: Database, trajectories: Sequence[Trajectory], run: str | None, patterns: Sequence[str]
) -> list[Checkpoint]:
    """Return the checkpoints that fit any pattern, or all if there is none. A pattern that fits none is refused."""
    candidates = [x for trajectory in trajectories for x in catalog.checkpoints(db, trajectory, run)]
    if run is not None and not candidates:
        catalog.require_checkpoints(db, trajectories[0], run)
    for pattern in patterns:
        if not any(_fits(checkpoint, [pattern]) for checkpoint in candidates):
            raise BbpError(f"No checkpoint is like {pattern!r}, so nothing was forgotten. bbp status lists the names.")
    return [checkpoint for checkpoint in candidates if _fits(checkpoint, patterns or ["*"])]


def _fits(checkpoint: Checkpoint, patterns: Sequence[str]) -> bool:
    return any(checkpoint.name == pattern or fnmatchcase(checkpoint.name, pattern) for pattern in patterns)


def _ids(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    return {"ids": json.dumps([checkpoint.id for checkpoint in checkpoints])}


def _describe(db: Database, trajectory: Trajectory, checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    """Yield a phrase for each thing that goes with the checkpoints."""
    if len(checkpoints) == len(catalog.checkpoints(db, trajectory)):
        yield f"all of trajectory {trajectory.name}, with its windows and results"
    for run in dict.fromkeys(checkpoint.run for checkpoint in checkpoints):
        names = [checkpoint.name for checkpoint in checkpoints if checkpoint.run == run]
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        yield f"{', '.join(names[:NAMES_SHOWN])}{more} ({trajectory.name}, run {run})"
    ids = _ids(checkpoints)
    yield f"{db.execute(f'SELECT count(*) {_MEASUREMENTS}', ids).fetchone()[0]:,} measurements"
    query = f"SELECT name FROM checkpoints WHERE id NOT IN {_CHOSEN} AND id IN (SELECT checkpoint_id {_MEASUREMENTS})"
    if partners := [name for (name,) in db.execute(query, ids)]:
        yield f"among those, the perturbations of {', '.join(partners)} that were matched to these checkpoints"
    if db.execute(f"SELECT 1 {_PRUNING}", ids).fetchall():
        yield "the pruning results of these checkpoints"
