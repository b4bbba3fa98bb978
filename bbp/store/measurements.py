"""Writing measurements a batch at a time, and telling which are finished.

A condition is finished at a checkpoint once each window of its context has a row in `measurements`. Nothing else
records progress. `missing` applies that rule to one task, and `work_query` to whatever is stored.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.checks import Check
from bbp.core.groups import grouped
from bbp.core.interventions import EXPERIMENTS, KINDS, PERTURBATIONS, Condition
from bbp.core.metrics import ALL_MEANS, METRICS
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import Database, insert, now, transaction

BYPASS_FIELDS = (*METRICS, "intact_nll", "intact_margin", "r_nat")
PERTURBATION_FIELDS = ("js", "excluded", "r_nat", "r_target", "r_exec", "r_final", "readout_cosine")

# Parts of a WHERE clause that the `measurement_identity` index serves.
SAME_CONDITION = """checkpoint_id = :checkpoint_id AND context_id = :context_id AND intervention = :intervention
    AND coalesce(setting, -1) = coalesce(:setting, -1) AND coalesce(partner_id, -1) = coalesce(:partner_id, -1)
    AND coalesce(dropped, '') = coalesce(:dropped, '') AND block = :block"""
IDENTITY = f"{SAME_CONDITION} AND coalesce(window, -1) = coalesce(:window, -1)"

_CONDITION = "checkpoint_id, context_id, intervention, setting, partner_id, block, dropped"


@dataclass(frozen=True)
class Task:
    """A task is some conditions to measure at one checkpoint, on every window of one context."""

    checkpoint: Checkpoint
    context: Context
    conditions: tuple[Condition, ...]
    partner: Checkpoint | None = None
    per_token: bool = False

    def key(self, condition: Condition) -> dict[str, Any]:
        """Return the columns that identify a condition's rows in `requests` and `measurements`."""
        return {
            "checkpoint_id": self.checkpoint.id,
            "context_id": self.context.id,
            "intervention": condition.intervention,
            "setting": condition.setting,
            "partner_id": self.partner.id if self.partner else None,
            "block": condition.block,
            "dropped": json.dumps(condition.dropped) if condition.dropped else None,
        }


def request(db: Database, task: Task) -> None:
    """Record that the task was asked for, so that `bbp status` can tell what is missing."""
    db.conn.executemany(
        """INSERT OR IGNORE INTO requests
        VALUES (:checkpoint_id, :context_id, :intervention, :setting, :partner_id, :block, :dropped)""",
        map(task.key, task.conditions),
    )


def request_only(db: Database, task: Task) -> None:
    """Request the task, and withdraw what was asked for with other settings of the same interventions."""
    keys = [task.key(condition) for condition in task.conditions]
    asked = db.query(
        """SELECT rowid, * FROM requests
        WHERE checkpoint_id = :checkpoint_id AND context_id = :context_id AND partner_id IS :partner_id""",
        keys[0],
    )
    for row in list(asked):
        rowid = row.pop("rowid")
        if row not in keys and any(row["intervention"] == key["intervention"] for key in keys):
            db.execute("DELETE FROM requests WHERE rowid = ?", [rowid])
    request(db, task)


def _by_condition(db: Database, task: Task, columns: str, ending: str) -> Iterator[tuple[Condition, dict[str, Any]]]:
    """Query the task's rows of `measurements`. A row without wanted per-token values is left out."""
    rows = db.query(
        f"""SELECT {columns} FROM measurements WHERE checkpoint_id = ? AND context_id = ? AND partner_id IS ?
        AND (NOT ? OR EXISTS (SELECT 1 FROM token_values WHERE measurement_id = id)) {ending}""",
        [task.checkpoint.id, task.context.id, task.partner.id if task.partner else None, task.per_token],
    )
    for row in rows:
        dropped = tuple(json.loads(row["dropped"])) if row["dropped"] else ()
        yield Condition(row["intervention"], row["block"], row["setting"], dropped), row


def stored_rows(db: Database, task: Task) -> dict[Condition, dict[int, dict[str, Any]]]:
    """Return each condition's rows of `measurements`, by window."""
    rows = grouped(_by_condition(db, task, "*", "ORDER BY window"))
    return {condition: {row["window"]: row for row in rows.get(condition, ())} for condition in task.conditions}


def token_values(db: Database, measurement_id: int) -> dict[str, NDArray[np.float32]]:
    """Return a measurement's stored values, each [position]."""
    query = "SELECT fields, data FROM token_values WHERE measurement_id = ?"
    fields, data = db.execute(query, [measurement_id]).fetchone()
    return dict(zip(names := json.loads(fields), np.frombuffer(data, "<f4").reshape(len(names), -1), strict=True))


def missing(db: Database, task: Task) -> dict[tuple[Condition, ...], list[int]]:
    """Return the task's unfinished windows, grouped by the conditions that they lack."""
    rows = _by_condition(db, task, f"{_CONDITION}, json_group_array(window) AS windows", f"GROUP BY {_CONDITION}")
    windows = range(len(task.context.windows))
    done = {condition: np.isin(windows, json.loads(row["windows"])) for condition, row in rows}
    lacking = (tuple(x for x in task.conditions if x not in done or not done[x][window]) for window in windows)
    return grouped((conditions, window) for window, conditions in enumerate(lacking) if conditions)


def work_query(where: str) -> str:
    """Return SQL that counts what `missing` lists, for every condition that was measured or asked for.

    `where` chooses rows of `requests` and `measurements`. The result has the columns of `requests`, and these:
    `done` counts the stored rows, `lacking` the windows without one, and `asked` is 1 if there is a request.
    """
    return f"""SELECT {_CONDITION}, sum(done) AS done, max(0, windows - sum(done)) AS lacking, max(asked) AS asked
        FROM (
            SELECT {_CONDITION}, count(*) AS done, 0 AS asked FROM measurements WHERE {where} GROUP BY {_CONDITION}
            UNION ALL SELECT {_CONDITION}, 0, 1 FROM requests WHERE {where}
        ) JOIN contexts c ON c.id = context_id GROUP BY {_CONDITION}"""


def _of_job(job: str) -> str:
    """Return an SQL test for a job's interventions. Pruning's are all those that are not another job's."""
    if job == "prune":
        return f"intervention NOT IN ({', '.join(map(repr, [*KINDS, *PERTURBATIONS]))})"
    return f"intervention IN ({', '.join(map(repr, EXPERIMENTS.get(job, KINDS)))})"


def is_finished(db: Database, checkpoint_id: int, job: str) -> bool:
    """Say whether the job has rows at this checkpoint, and has finished every condition that it asked for."""
    work = work_query(f"checkpoint_id = :id AND {_of_job(job)}")
    query = f"SELECT total(done) > 0 AND total(asked * lacking) = 0 FROM ({work})"
    return bool(db.execute(query, {"id": checkpoint_id}).fetchone()[0])


def withdraw_unfinished(db: Database, checkpoint_id: int, job: str) -> None:
    """Withdraw the job's requests at this checkpoint for conditions that it never began.

    A half-measured profile stays asked for, or it would show as done. An unfinished perturbation is withdrawn at
    both checkpoints of its pair, since half of one is of no use.
    """
    other = "iif(checkpoint_id = :id, coalesce(partner_id, -1), checkpoint_id)"
    same = f"{other}, context_id, intervention, coalesce(setting, -1), block, coalesce(dropped, '')"
    involved = f":id IN (checkpoint_id, partner_id) AND {_of_job(job)}"
    db.execute(
        f"""DELETE FROM requests WHERE {involved} AND ({same}) IN (SELECT {same} FROM ({work_query(involved)})
            WHERE asked AND lacking AND (partner_id IS NOT NULL OR done = 0))""",
        {"id": checkpoint_id},
    )


def save_batch(
    db: Database,
    task: Task,
    windows: Sequence[int],
    measured: Mapping[Condition, Mapping[str, NDArray[np.float32]]],
    execution_id: int,
) -> None:
    """Store a batch in one transaction. `measured` holds each condition's metrics as [window, position] arrays."""
    with transaction(db):
        for condition, values in measured.items():
            for index, window in enumerate(windows):
                by_position = {name: array[index] for name, array in values.items()}
                key = {**task.key(condition), "window": window}
                db.execute(f"DELETE FROM measurements WHERE {IDENTITY}", key)  # it lacked per-token values
                row_id = insert(db, "measurements", {**key, **_summarise(by_position), "execution_id": execution_id})
                if task.per_token:
                    fields = PERTURBATION_FIELDS if condition.intervention in PERTURBATIONS else BYPASS_FIELDS
                    kept = [name for name in by_position if name in fields or name.startswith("r_after_")]
                    data = np.stack([by_position[name] for name in kept]).astype("<f4").tobytes()
                    db.execute("INSERT INTO token_values VALUES (?, ?, ?)", [row_id, json.dumps(kept), data])


def _summarise(values: Mapping[str, NDArray[np.float32]]) -> dict[str, Any]:
    """Return the counts and means of one row of `measurements`, from one window's [position] arrays."""
    kept = values["excluded"] == 0 if "excluded" in values else np.ones(len(values["js"]), bool)
    disagrees = values["disagreement"][kept] > 0
    ambiguous = values["ambiguous"][kept] > 0
    means = {
        name: float(values[name][kept].mean(dtype=np.float64)) for name in ALL_MEANS if name in values and kept.any()
    }
    return {
        "positions": int(kept.sum()),
        "excluded": int((~kept).sum()),
        "disagreements": int(disagrees.sum()),
        "ambiguous": int(ambiguous.sum()),
        "clear_disagreements": int((disagrees & ~ambiguous).sum()),
        **means,
    }


def update_sizes(db: Database, checkpoint: Checkpoint, context: Context, windows: Sequence[int]) -> NDArray[np.float32]:
    """Return the intact pass's stored sizes, as [window, (r_nat, RMS(h+)), block, input position]."""
    query = "SELECT data FROM update_sizes WHERE checkpoint_id = ? AND context_id = ? AND window = ?"
    blobs = [db.execute(query, [checkpoint.id, context.id, window]).fetchone()[0] for window in windows]
    inputs = context.windows.length + len(context.windows.opening)
    return np.stack([np.frombuffer(blob, "<f4").reshape(2, -1, inputs) for blob in blobs])


def windows_without_sizes(db: Database, checkpoint: Checkpoint, context: Context) -> list[int]:
    query = "SELECT window FROM update_sizes WHERE checkpoint_id = ? AND context_id = ?"
    done = {window for (window,) in db.execute(query, [checkpoint.id, context.id])}
    return [window for window in range(len(context.windows)) if window not in done]


def save_update_sizes(
    db: Database, checkpoint: Checkpoint, context: Context, windows: Sequence[int], sizes: NDArray[np.float32]
) -> None:
    with transaction(db):
        for window, window_sizes in zip(windows, sizes, strict=True):
            row = [checkpoint.id, context.id, window, window_sizes.astype("<f4").tobytes()]
            db.execute("INSERT OR REPLACE INTO update_sizes VALUES (?, ?, ?, ?)", row)


def save_checks(db: Database, checkpoint: Checkpoint, job: str, checks: Iterable[Check]) -> None:
    """Store numerical checks. A pass keeps the worst value so far, and replaces an earlier failure."""
    with transaction(db):
        for check in checks:
            value = float(check.value) if math.isfinite(check.value) else None
            db.execute(
                """INSERT INTO checks VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
                value = iif(passed AND excluded.passed, max(value, excluded.value), excluded.value),
                passed = excluded.passed, bound = excluded.bound""",
                [checkpoint.id, job, check.name, int(check.passed), value, float(check.bound)],
            )


def save_failure(db: Database, checkpoint: Checkpoint, job: str, message: str) -> None:
    with transaction(db):
        db.execute("INSERT OR REPLACE INTO failures VALUES (?, ?, ?, ?)", [checkpoint.id, job, now(), message])


def clear_failure(db: Database, checkpoint: Checkpoint, job: str) -> None:
    with transaction(db):
        db.execute("DELETE FROM failures WHERE checkpoint_id = ? AND job = ?", [checkpoint.id, job])


def save_execution(db: Database, device: str, environment: Mapping[str, Any]) -> int:
    with transaction(db):
        return insert(db, "executions", {"started": now(), "device": device, "environment": json.dumps(environment)})


def discard(db: Database, checkpoint: Checkpoint) -> None:
    """Remove everything that was measured at a checkpoint. The work stays requested."""
    with transaction(db):
        for table in ("measurements", "update_sizes", "checks"):
            db.execute(f"DELETE FROM {table} WHERE checkpoint_id = ?", [checkpoint.id])


def measured_sources(db: Database) -> set[str]:
    """Give the address of each checkpoint that has any measurement."""
    query = "SELECT source FROM checkpoints k WHERE EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = k.id)"
    return {source for (source,) in db.execute(query)}


def withdraw_unmeasured(db: Database, source: str) -> None:
    """Forget a checkpoint that is gone, unless something of it was measured."""
    with transaction(db):
        db.execute(
            """DELETE FROM checkpoints WHERE source = ?
            AND NOT EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = checkpoints.id)""",
            [source],
        )
