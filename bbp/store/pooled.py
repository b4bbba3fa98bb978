"""Imported domains: how many windows they have, and whether their pooled rows agree with those."""

from typing import Any

from bbp.core.imported import COUNT_COLUMNS, VALUE_COLUMNS
from bbp.core.metrics import ITEM_COLUMNS, MEAN_COLUMNS
from bbp.store.database import Database, StoredRow
from bbp.store.measurements import SAME_CONDITION

TOLERANCE = 1e-3  # published means have few digits


def agree(one: float, other: float, tolerance: float) -> bool:
    """Say whether two counts are equal, or two means are within `tolerance`, relative or absolute."""
    if isinstance(one, int):
        return one == other
    return abs(one - other) <= tolerance * max(1, abs(one), abs(other))


def count_windows(db: Database, context_id: int) -> None:
    """Store how many windows an imported domain has rows for."""
    query = """SELECT count(DISTINCT window) FROM measurements WHERE context_id = :id
        AND checkpoint_id IN (SELECT k.id FROM checkpoints k JOIN contexts c USING (trajectory_id) WHERE c.id = :id)"""
    [windows] = db.execute(query, {"id": context_id}).fetchone()
    db.execute("UPDATE contexts SET windows = ? WHERE id = ? AND windows <> ?", [windows, context_id, windows])


def repeats_windows(db: Database, pooled: StoredRow) -> bool:
    """Say whether a pooled row says nothing that the stored windows do not."""
    parts = _sum_of_windows(db, pooled)
    return bool(parts["is_whole"]) and all(pooled[x] in (None, parts[x]) for x in VALUE_COLUMNS)


def contradiction(db: Database, pooled: StoredRow) -> str:
    """Say how a pooled row differs from its windows, or leaves no room for those that are missing. Else give ""."""
    parts = _sum_of_windows(db, pooled)
    if parts["positions"] is None:
        return ""
    room = pooled["positions"] - parts["positions"]
    if parts["is_whole"] or room <= 0:
        shared = (x for x in VALUE_COLUMNS if parts[x] is not None and pooled[x] is not None)
        column = next((x for x in shared if not agree(parts[x], pooled[x], TOLERANCE)), "")
    else:
        column = "" if 0 <= pooled["disagreements"] - parts["disagreements"] <= room else "disagreements"
    return column and f"{column} is {pooled[column]:.10g} in the pooled row, but its windows give {parts[column]:.10g}"


def _sum_of_windows(db: Database, pooled: StoredRow) -> dict[str, Any]:
    """Pool the windows that a pooled row's block has, as the `responses` view does, and say whether those are all."""
    sums = (f"iif(count({x}) = count(*), sum({x}), NULL) AS {x}" for x in COUNT_COLUMNS)
    means = (
        f"iif(count({x}) = count(*), iif(count(*) = 1, {x}, sum({x} * positions) / sum(positions)), NULL) AS {x}"
        for x in MEAN_COLUMNS
    )
    shares = (f"iif(count({x}) = count(*), avg({x}), NULL) AS {x}" for x in ITEM_COLUMNS)
    [parts] = db.query(
        f"""SELECT count(*) > 0 AND count(*) = (SELECT windows FROM contexts WHERE id = :context_id) AS is_whole,
            {", ".join([*sums, *means, *shares])}
        FROM (SELECT * FROM measurements WHERE {SAME_CONDITION} AND window IS NOT NULL ORDER BY window LIMIT -1)""",
        dict(pooled),
    )
    return parts
