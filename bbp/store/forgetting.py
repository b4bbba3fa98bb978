"""Removing failures, checkpoints, runs and trajectories."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from bbp.store.catalog import Checkpoint, Trajectory
from bbp.store.database import Database
from bbp.store.requests import withdraw_unfinished

_CHOSEN = "(SELECT value FROM json_each(:ids))"
# A checkpoint takes along its partner's half of a perturbation, and the pruning results that it gave.
_MEASUREMENTS = f"FROM measurements WHERE checkpoint_id IN {_CHOSEN} OR partner_id IN {_CHOSEN}"
_PRUNING = f"""FROM analyses WHERE name = 'prune' AND id IN (
    SELECT analysis_id FROM estimates e JOIN checkpoints k ON k.name = e.checkpoint AND k.run = e.run
    WHERE analysis_id = analyses.id AND k.trajectory_id = analyses.trajectory_id AND k.id IN {_CHOSEN})"""


@dataclass(frozen=True)
class Dependents:
    measurements: int
    partners: list[str]  # other checkpoints, which lose their perturbations
    prunings: int


def _ids(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    return {"ids": json.dumps([checkpoint.id for checkpoint in checkpoints])}


def dependents(db: Database, checkpoints: Sequence[Checkpoint]) -> Dependents:
    ids = _ids(checkpoints)
    partners = (
        f"SELECT name FROM checkpoints WHERE id NOT IN {_CHOSEN} AND id IN (SELECT checkpoint_id {_MEASUREMENTS})"
    )
    return Dependents(
        db.execute(f"SELECT count(*) {_MEASUREMENTS}", ids).fetchone()[0],
        [name for (name,) in db.execute(partners, ids)],
        db.execute(f"SELECT count(*) {_PRUNING}", ids).fetchone()[0],
    )


def failed_jobs(db: Database, checkpoint: Checkpoint) -> list[str]:
    return [
        job for (job,) in db.execute("SELECT job FROM failures WHERE checkpoint_id = ? ORDER BY 1", [checkpoint.id])
    ]


def delete_checkpoints(db: Database, trajectory: Trajectory, checkpoints: Sequence[Checkpoint]) -> None:
    """The trajectory goes with its last checkpoint, so that its name is free again."""
    ids = _ids(checkpoints)
    db.execute(f"DELETE {_PRUNING}", ids)
    db.execute(f"DELETE {_MEASUREMENTS}", ids)  # in one pass; the cascade would make one for each checkpoint
    db.execute(f"DELETE FROM checkpoints WHERE id IN {_CHOSEN}", ids)
    db.execute(
        "DELETE FROM trajectories WHERE id = :id AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE trajectory_id = :id)",
        {"id": trajectory.id},
    )


def delete_failures(db: Database, checkpoints: Sequence[Checkpoint]) -> None:
    """Also withdraws the failed jobs' unfinished work, which would show as missing for good. No measurement goes."""
    for checkpoint in checkpoints:
        for job in failed_jobs(db, checkpoint):
            own = {"id": checkpoint.id, "job": job}
            db.execute("DELETE FROM failures WHERE checkpoint_id = :id AND job = :job", own)
            db.execute("DELETE FROM checks WHERE checkpoint_id = :id AND job = :job AND NOT passed", own)
            withdraw_unfinished(db, checkpoint.id, job)
