"""Which two checkpoints an experiment compares, their per-token values, and the windows that they share."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.interventions import BYPASS, EXPERIMENTS, Condition, Intervention
from bbp.core.profiles import CheckpointStep, Pair, Tokens
from bbp.store.catalog import Checkpoint, Context, Trajectory, checkpoints
from bbp.store.database import Database, snapshot
from bbp.store.measurements import Task, stored_rows, token_values, work_query


def evaluated_checkpoints(db: Database, trajectory: Trajectory, domain: str) -> dict[str, list[Checkpoint]]:
    """Return each run's checkpoints that have a whole profile on the domain, in training order."""
    interior = BYPASS.blocks(trajectory.blocks, trajectory.image_blocks)
    work = work_query(
        """checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = :id)
        AND context_id = (SELECT id FROM contexts WHERE trajectory_id = :id AND domain = :domain)
        AND intervention = 'bypass' AND block BETWEEN 1 AND :last"""
    )
    whole = db.execute(
        f"SELECT checkpoint_id FROM ({work}) WHERE NOT lacking GROUP BY checkpoint_id HAVING count(*) = :interior",
        {"id": trajectory.id, "domain": domain, "last": trajectory.blocks - 2, "interior": len(interior)},
    ).fetchall()
    whole_ids = {checkpoint_id for (checkpoint_id,) in whole}
    return grouped((x.run, x) for x in checkpoints(db, trajectory) if x.id in whole_ids)


def choose_pair(evaluated: Sequence[Checkpoint], named: Sequence[str] | None) -> tuple[Checkpoint, Checkpoint] | None:
    """Choose the first and the last checkpoint, or the two that are named by their name or step."""
    if named:
        candidates = [
            [x for x in evaluated if x.name == name] or [x for x in evaluated if str(x.step) == name] for name in named
        ]
        if any(len(matches) != 1 for matches in candidates):
            return None
        evaluated = [early, final] = [matches[0] for matches in candidates]
        if (early.stage, early.step) >= (final.stage, final.step):
            raise BbpError(f"--pair takes the early checkpoint first, and {early.name} is not before {final.name}.")
    return (evaluated[0], evaluated[-1]) if len(evaluated) > 1 else None


def read_pairs(
    db: Database,
    trajectory: Trajectory,
    context: Context,
    source: Intervention | str,
    named: Sequence[str] | None,
    without: Collection[str],
    unfit: Mapping[str, Collection[str]],
) -> tuple[list[Pair], list[str]]:
    """Read the pairs of the runs that can be analysed together, and say why the other runs cannot.

    `source` is an experiment's name, or the intervention whose per-token values are wanted.
    `without` names checkpoints to leave out, and `unfit` further ones of each run.
    """
    job = f"bbp perturb {source}" if isinstance(source, str) else "bbp eval --per-token"
    pairs = []
    reasons = []
    for run, evaluated in evaluated_checkpoints(db, trajectory, context.domain).items():
        evaluated = [x for x in evaluated if x.name not in without]
        started = _started_pairs(db, context, source, evaluated) if isinstance(source, str) else []
        evaluated = [x for x in evaluated if x.name not in unfit.get(run, ())]
        usable = [pair for pair in started if set(pair) <= set(evaluated)]
        chosen = usable[0] if len(usable) == 1 and not named else choose_pair(evaluated, named)
        if chosen is None:
            has = f"has no pair {' and '.join(named)}; bbp status lists its checkpoints" if named else ""
            reasons.append(f"run {run} {has or 'has only one checkpoint'}")
        elif values := _read_both(db, trajectory, context, source, *chosen):
            early, final = (CheckpointStep(x.name, x.stage, x.step) for x in chosen)
            seed_index = np.arange(len(context.windows)) % context.windows.per_seed
            pairs.append(Pair(run, early, final, trajectory.blocks, seed_index, values, context.windows.dependence))
        else:
            others = " and ".join(f"--pair {a.name} {b.name}" for a, b in started if (a, b) != chosen)
            hint = f" (it was started on {others})" if others else ""
            reasons.append(f"{job} has not been run for {chosen[0].name} and {chosen[1].name}{hint}")
    designs = [(pair.early.order, pair.final.order, frozenset(pair.values)) for pair in pairs]
    usual = max(Counter(designs).items(), key=lambda item: item[1], default=(None,))[0]
    odd = [pair.run for pair, design in zip(pairs, designs, strict=True) if design != usual]
    reasons += [f"run {run} has other steps or settings than the rest" for run in odd]
    return [pair for pair in pairs if pair.run not in odd], list(dict.fromkeys(reasons))


def _started_pairs(
    db: Database, context: Context, experiment: str, evaluated: Sequence[Checkpoint]
) -> list[tuple[Checkpoint, Checkpoint]]:
    """List the early and final checkpoints on which an experiment was asked for."""
    places = {checkpoint.id: place for place, checkpoint in enumerate(evaluated)}
    asked = db.execute(
        "SELECT DISTINCT checkpoint_id, partner_id FROM requests WHERE context_id = ? AND intervention = ?",
        [context.id, EXPERIMENTS[experiment][0]],
    ).fetchall()
    pairs = sorted((places[a], places[b]) for a, b in asked if a in places and b in places)
    return [(evaluated[early], evaluated[final]) for early, final in pairs if early < final]


def _read_both(
    db: Database,
    trajectory: Trajectory,
    context: Context,
    source: Intervention | str,
    early: Checkpoint,
    final: Checkpoint,
) -> Mapping[Condition, Tokens] | None:
    """Read both checkpoints' per-token values, or give None unless every condition has every window at both."""
    if isinstance(source, str):
        asked = db.execute(
            """SELECT intervention, block, setting FROM requests
            WHERE checkpoint_id = ? AND context_id = ? AND partner_id = ? ORDER BY block, intervention, setting""",
            [early.id, context.id, final.id],
        ).fetchall()
        conditions = [Condition(*row) for row in asked if row[0] in EXPERIMENTS[source]]
    else:
        conditions = source.conditions(trajectory.blocks, trajectory.image_blocks)
    partners = (final, early) if isinstance(source, str) else (None, None)
    values = {}
    with snapshot(db):
        sides = [
            stored_rows(db, Task(checkpoint, context, tuple(conditions), partner, per_token=True))
            for checkpoint, partner in zip((early, final), partners, strict=True)
        ]
        for condition in conditions:
            stored = [token_values(db, row["id"]) for side in sides for row in side[condition].values()]
            if len(stored) != 2 * len(context.windows):
                return None
            shared = [name for name in stored[0] if all(name in window for window in stored)]
            shape = (2, len(context.windows), -1)
            values[condition] = {name: np.stack([x[name] for x in stored]).reshape(shape) for name in shared}
    return values


def window_identities(db: Database, trajectory: Trajectory, domain: str) -> list[Hashable]:
    """Give each window a value that is equal for windows of the same tokens. An imported one equals only itself."""
    context_id, count, opening = db.execute(
        "SELECT id, windows, opening FROM contexts WHERE trajectory_id = ? AND domain = ?", [trajectory.id, domain]
    ).fetchone()
    stored = db.execute(
        "SELECT token_ids, layout FROM windows WHERE context_id = ? ORDER BY window", [context_id]
    ).fetchall()
    return [(opening, *window) for window in stored] or [(context_id, window) for window in range(count)]
