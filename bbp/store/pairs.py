"""Which two checkpoints of a run an experiment compares."""

from collections.abc import Sequence

from bbp.errors import BbpError
from bbp.store.catalog import Checkpoint, Trajectory, checkpoints
from bbp.store.database import Database


def evaluated_checkpoints(db: Database, trajectory: Trajectory, domain: str) -> dict[str, list[Checkpoint]]:
    """Per run, in training order: those with a whole profile on the domain."""
    whole = db.execute(
        """SELECT checkpoint_id FROM contexts c JOIN checkpoints k USING (trajectory_id)
        JOIN measurements ON checkpoint_id = k.id AND context_id = c.id
        WHERE trajectory_id = :id AND domain = :domain AND intervention = 'bypass'
            AND window IS NOT NULL AND block BETWEEN 1 AND :interior
        GROUP BY checkpoint_id HAVING count(*) = c.windows * :interior""",
        {"id": trajectory.id, "domain": domain, "interior": trajectory.blocks - 2},
    ).fetchall()
    runs: dict[str, list[Checkpoint]] = {}
    for checkpoint in checkpoints(db, trajectory):
        if (checkpoint.id,) in whole:
            runs.setdefault(checkpoint.run, []).append(checkpoint)
    return runs


def choose_pair(evaluated: Sequence[Checkpoint], named: Sequence[str] | None) -> tuple[Checkpoint, Checkpoint] | None:
    """The first and the last, or the two named by checkpoint name or step."""
    if named:
        found = [
            [x for x in evaluated if x.name == name] or [x for x in evaluated if str(x.step) == name] for name in named
        ]
        if any(len(matches) != 1 for matches in found):
            return None
        evaluated = [early, final] = [matches[0] for matches in found]
        if (early.stage, early.step) >= (final.stage, final.step):
            raise BbpError(f"--pair takes the early checkpoint first, and {early.name} is not before {final.name}.")
    return (evaluated[0], evaluated[-1]) if len(evaluated) > 1 else None
