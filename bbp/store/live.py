"""The records of a run that is profiled while it trains. Its checkpoints have no source."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.profiles import Floats
from bbp.core.windows import Windows
from bbp.store import catalog
from bbp.store.database import Database, copy_row, now, open_database, transaction

# The checkpoints `k` of one run, each with its trajectory `t` and one context `c`.
_RUN = """checkpoints k JOIN trajectories t ON t.id = k.trajectory_id JOIN contexts c ON c.trajectory_id = t.id
    AND t.name = :trajectory AND k.run = :run AND c.domain = :domain"""


@dataclass(frozen=True)
class RecordedSeries:
    """The names that a monitor's records are stored under."""

    trajectory: str
    run: str
    domain: str


def require_room(db: Database, names: RecordedSeries) -> None:
    """Refuse now what would be refused at the first record, a file that cannot be written among it."""
    with transaction(db):
        db.execute(f"PRAGMA user_version = {db.execute('PRAGMA user_version').fetchone()[0]}")
        for trajectory in catalog.trajectories(db, names.trajectory):
            if trajectory.dtype is None or any(x.source for x in catalog.checkpoints(db, trajectory, names.run)):
                raise BbpError(
                    f"{names.trajectory} holds saved checkpoints or imported rows, which must not mix with records"
                    " made during training. Give the monitor another trajectory=."
                )


def require_same_tokens(db: Database, names: RecordedSeries, windows: Windows, *, may_shorten: bool = False) -> None:
    """Refuse other windows than those of the stored records. With `may_shorten`, these may yet become those."""
    for trajectory in catalog.trajectories(db, names.trajectory):
        stored = catalog.contexts(db, trajectory).get(names.domain)
        if stored and may_shorten and stored.windows.length < windows.length:
            continue
        if stored and stored.windows.sha256 != windows.sha256 and catalog.is_measured(db, trajectory):
            raise BbpError(
                f"{names.trajectory} was recorded on other tokens, and all its records must share theirs."
                " Give the same tokens each time, or give the monitor another trajectory= or domain=."
            )


def require_same_model(db: Database, name: str, blocks: int, dtype: str) -> None:
    for stored in catalog.trajectories(db, name):
        if (stored.blocks, stored.dtype) != (blocks, dtype) and catalog.is_measured(db, stored):
            raise BbpError(
                f"{name} holds a model of {stored.blocks} blocks in {stored.dtype}, and this one has {blocks} in"
                f" {dtype}. Give the monitor another trajectory=."
            )


def disagreements(db: Database, names: RecordedSeries) -> dict[int, Floats]:
    """Read each recorded step's profile of disagreement, as [interior block]."""
    rows = db.execute(
        f"""SELECT step, 1.0 * sum(disagreements) / sum(positions)
        FROM {_RUN} JOIN measurements ON checkpoint_id = k.id AND context_id = c.id
        WHERE intervention = 'bypass' AND block BETWEEN 1 AND t.blocks - 2 GROUP BY step, block ORDER BY step, block""",
        vars(names),
    )
    return {step: np.array(shares) for step, shares in grouped(rows).items()}


def weight_samples(db: Database, names: RecordedSeries) -> dict[int, bytes | None]:
    """Read the sample of weights that each of the run's records has, on whatever domain, by step."""
    query = """SELECT step, weight_sample FROM checkpoints JOIN trajectories t ON t.id = trajectory_id
        WHERE t.name = :trajectory AND run = :run"""
    return dict(db.execute(query, vars(names)).fetchall())


def save_weight_sample(db: Database, checkpoint: catalog.Checkpoint, sample: bytes) -> None:
    db.execute("UPDATE checkpoints SET weight_sample = ? WHERE id = ?", [sample, checkpoint.id])


def set_aside(db: Database, names: RecordedSeries, first_step: int, archive: Path) -> list[int]:
    """Move the domain's records from this step on into another database, and return their steps.

    Other domains are left to their own monitors. Call this in a transaction.
    """
    records = db.execute(
        f"""SELECT step, k.id, c.id FROM {_RUN} WHERE step >= :step AND k.source IS NULL
        AND EXISTS (SELECT 1 FROM requests WHERE checkpoint_id = k.id AND context_id = c.id) ORDER BY step""",
        {**vars(names), "step": first_step},
    ).fetchall()
    if records:
        with open_database(archive, create=True, patience=2) as other, transaction(other):
            _copy(db, other, names, [checkpoint_id for _, checkpoint_id, _ in records])
    for _, checkpoint_id, context_id in records:
        for table in ("measurements", "requests"):
            db.execute(f"DELETE FROM {table} WHERE checkpoint_id = ? AND context_id = ?", [checkpoint_id, context_id])
        db.execute("DELETE FROM failures WHERE checkpoint_id = ?", [checkpoint_id])
        db.execute(
            """DELETE FROM checkpoints WHERE id = ?
            AND NOT EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = checkpoints.id)""",
            [checkpoint_id],
        )
    return [step for step, _, _ in records]


def _copy(db: Database, archive: Database, names: RecordedSeries, checkpoint_ids: list[int]) -> None:
    """Copy abandoned records into a trajectory of their own in the archive, since they are no independent run."""

    def copy_rows(table: str, where: str, parameters: list[int], **changes: Any) -> int:
        new_id = 0
        for row in list(db.query(f"SELECT * FROM {table} WHERE {where}", parameters)):
            if row.get("execution_id"):
                if row["execution_id"] not in executions:
                    executions[row["execution_id"]] = copy_rows("executions", "id = ?", [row["execution_id"]])
                row["execution_id"] = executions[row["execution_id"]]
            new_id = copy_row(archive, table, row, **changes)
        return new_id

    executions: dict[int, int] = {}
    [old] = catalog.trajectories(db, names.trajectory)
    name = f"{old.name}-abandoned-{len(catalog.trajectories(archive)) + 1}"
    note = f"Set aside at {now()}."
    trajectory = catalog.register_trajectory(archive, name, old.blocks, old.dtype, note)
    context = catalog.contexts(db, old)[names.domain]
    context_id = catalog.register_context(archive, trajectory, names.domain, context.windows, context.origin).id
    for old_id in checkpoint_ids:
        new_id = copy_rows("checkpoints", "id = ?", [old_id], trajectory_id=trajectory.id)
        for table in ("checks", "failures"):
            copy_rows(table, "checkpoint_id = ?", [old_id], checkpoint_id=new_id)
        of_context = "checkpoint_id = ? AND context_id = ?"
        copy_rows("measurements", of_context, [old_id, context.id], checkpoint_id=new_id, context_id=context_id)
