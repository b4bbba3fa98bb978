"""Whether the work that a job asked for at a checkpoint has been done."""

import json

from bbp.core.interventions import EXPERIMENTS, KINDS, PERTURBATIONS
from bbp.store.database import Database

_OF_THE_JOB = "(intervention IN (SELECT value FROM json_each(:interventions))) = :are_its_own"
_WINDOWS_DONE = """(
    SELECT count(*) FROM measurements m WHERE m.checkpoint_id = r.checkpoint_id AND m.context_id = r.context_id
        AND m.intervention = r.intervention AND m.setting IS r.setting AND m.partner_id IS r.partner_id
        AND m.block = r.block AND m.dropped IS r.dropped)"""
_IS_UNFINISHED = f"(SELECT windows FROM contexts WHERE id = r.context_id) > {_WINDOWS_DONE}"


def _parameters(checkpoint_id: int, job: str) -> dict[str, int | str]:
    """Pruning's interventions are all those that are not another job's."""
    if job == "prune":
        return {"id": checkpoint_id, "interventions": json.dumps([*KINDS, *PERTURBATIONS]), "are_its_own": False}
    return {"id": checkpoint_id, "interventions": json.dumps(EXPERIMENTS.get(job, list(KINDS))), "are_its_own": True}


def is_finished(db: Database, checkpoint_id: int, job: str) -> bool:
    """Whether the job has rows at this checkpoint, and all that were asked for."""
    query = f"""SELECT EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = :id AND {_OF_THE_JOB})
        AND NOT EXISTS (SELECT 1 FROM requests r WHERE checkpoint_id = :id AND {_OF_THE_JOB} AND {_IS_UNFINISHED})"""
    return bool(db.execute(query, _parameters(checkpoint_id, job)).fetchone()[0])


def withdraw_unfinished(db: Database, checkpoint_id: int, job: str) -> None:
    """A half-measured profile stays asked for, or it would show as done.

    A perturbation is withdrawn at both checkpoints of its pair, since half of one is of no use.
    """
    other = "iif(checkpoint_id = :id, coalesce(partner_id, -1), checkpoint_id)"
    same = f"{other}, context_id, intervention, coalesce(setting, -1), block, coalesce(dropped, '')"
    involved = f":id IN (checkpoint_id, partner_id) AND {_OF_THE_JOB}"
    db.execute(
        f"""DELETE FROM requests WHERE {involved}
        AND ({same}) IN (SELECT {same} FROM requests r WHERE {involved} AND {_IS_UNFINISHED}
            AND (partner_id IS NOT NULL OR {_WINDOWS_DONE} = 0))""",
        _parameters(checkpoint_id, job),
    )
