"""Writing measurements a batch at a time, and finding those that are missing."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbp.core.checks import Check
from bbp.core.interventions import PERTURBATIONS, Condition
from bbp.core.metrics import MEAN_COLUMNS, METRICS
from bbp.store.blobs import pack_token_values
from bbp.store.catalog import Checkpoint, Context
from bbp.store.database import Database, insert, now, transaction

BYPASS_FIELDS = (*METRICS, "intact_nll", "intact_margin", "r_nat")
PERTURBATION_FIELDS = ("js", "excluded", "r_nat", "r_target", "r_exec", "r_final", "readout_cosine")

# Part of a WHERE clause that the `measurement_identity` index serves.
IDENTITY = """checkpoint_id = :checkpoint_id AND context_id = :context_id AND intervention = :intervention
    AND coalesce(setting, -1) = coalesce(:setting, -1) AND coalesce(partner_id, -1) = coalesce(:partner_id, -1)
    AND coalesce(dropped, '') = coalesce(:dropped, '') AND block = :block
    AND coalesce(window, -1) = coalesce(:window, -1)"""


@dataclass(frozen=True)
class Task:
    """Conditions to measure at one checkpoint, on every window of one context."""

    checkpoint: Checkpoint
    context: Context
    conditions: tuple[Condition, ...]
    partner: Checkpoint | None = None
    per_token: bool = False

    def key(self, condition: Condition) -> dict[str, Any]:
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
    db.conn.executemany(
        """INSERT OR IGNORE INTO requests
        VALUES (:checkpoint_id, :context_id, :intervention, :setting, :partner_id, :block, :dropped)""",
        map(task.key, task.conditions),
    )


def request_only(db: Database, task: Task) -> None:
    """Also withdraw what was asked for with other settings of the same interventions."""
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


def stored_rows(db: Database, task: Task) -> dict[Condition, dict[int, dict[str, Any]]]:
    """Each condition's rows of `measurements`, by window."""
    rows = db.query(
        """SELECT *, EXISTS (SELECT 1 FROM token_values WHERE measurement_id = id) AS has_tokens
        FROM measurements WHERE checkpoint_id = ? AND context_id = ? AND partner_id IS ? ORDER BY window""",
        [task.checkpoint.id, task.context.id, task.partner.id if task.partner else None],
    )
    found: dict[Condition, dict[int, dict[str, Any]]] = {condition: {} for condition in task.conditions}
    for row in rows:
        dropped = tuple(json.loads(row["dropped"])) if row["dropped"] else ()
        condition = Condition(row["intervention"], row["block"], row["setting"], dropped)
        if condition in found and (row["has_tokens"] or not task.per_token):
            found[condition][row["window"]] = row
    return found


def missing(db: Database, task: Task) -> dict[tuple[Condition, ...], list[int]]:
    """Windows, grouped by the conditions that they lack."""
    done = stored_rows(db, task)
    groups = defaultdict(list)
    for window in range(len(task.context.windows)):
        if lacking := tuple(condition for condition in done if window not in done[condition]):
            groups[lacking].append(window)
    return groups


def save_batch(
    db: Database,
    task: Task,
    windows: Sequence[int],
    measured: Mapping[Condition, Mapping[str, NDArray[np.float32]]],
    execution_id: int,
) -> None:
    """Values are [window, position]."""
    with transaction(db):
        for condition, values in measured.items():
            for index, window in enumerate(windows):
                own = {name: array[index] for name, array in values.items()}
                key = {**task.key(condition), "window": window}
                db.execute(f"DELETE FROM measurements WHERE {IDENTITY}", key)  # it lacked per-token values
                row_id = insert(db, "measurements", {**key, **_summarise(own), "execution_id": execution_id})
                if task.per_token:
                    fields = PERTURBATION_FIELDS if condition.intervention in PERTURBATIONS else BYPASS_FIELDS
                    kept = {name: x for name, x in own.items() if name in fields or name.startswith("r_after_")}
                    db.execute("INSERT INTO token_values VALUES (?, ?, ?)", [row_id, *pack_token_values(kept)])


def _summarise(values: Mapping[str, NDArray[np.float32]]) -> dict[str, Any]:
    kept = values["excluded"] == 0 if "excluded" in values else np.ones(len(values["js"]), bool)
    disagrees, ambiguous = values["disagreement"][kept] > 0, values["ambiguous"][kept] > 0
    means = {
        name: float(values[name][kept].mean(dtype=np.float64)) for name in MEAN_COLUMNS if name in values and kept.any()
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
    """[window, (r_nat, RMS(h+)), block, input position]"""
    query = "SELECT data FROM update_sizes WHERE checkpoint_id = ? AND context_id = ? AND window = ?"
    blobs = [db.execute(query, [checkpoint.id, context.id, window]).fetchone()[0] for window in windows]
    inputs = context.windows.length + (context.windows.bos is not None)
    return np.stack([np.frombuffer(blob, "<f4").reshape(2, -1, inputs) for blob in blobs])


def windows_without_sizes(db: Database, checkpoint: Checkpoint, context: Context) -> list[int]:
    query = "SELECT window FROM update_sizes WHERE checkpoint_id = ? AND context_id = ?"
    done = {window for (window,) in db.execute(query, [checkpoint.id, context.id])}
    return [window for window in range(len(context.windows)) if window not in done]


def save_update_sizes(
    db: Database, checkpoint: Checkpoint, context: Context, windows: Sequence[int], sizes: NDArray[np.float32]
) -> None:
    with transaction(db):
        for window, own in zip(windows, sizes, strict=True):
            row = [checkpoint.id, context.id, window, own.astype("<f4").tobytes()]
            db.execute("INSERT OR REPLACE INTO update_sizes VALUES (?, ?, ?, ?)", row)


def save_checks(db: Database, checkpoint: Checkpoint, job: str, checks: Iterable[Check]) -> None:
    """A pass keeps the worst value so far. It replaces a failure, whose rows were never stored."""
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
    """Everything measured at a checkpoint. The work stays requested."""
    with transaction(db):
        for table in ("measurements", "update_sizes", "checks"):
            db.execute(f"DELETE FROM {table} WHERE checkpoint_id = ?", [checkpoint.id])


def withdraw_unmeasured(db: Database, source: str) -> None:
    """Forget a checkpoint that is gone, unless something of it was measured."""
    with transaction(db):
        db.execute(
            """DELETE FROM checkpoints WHERE source = ?
            AND NOT EXISTS (SELECT 1 FROM measurements WHERE checkpoint_id = checkpoints.id)""",
            [source],
        )
