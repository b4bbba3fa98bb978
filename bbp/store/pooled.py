"""Imported domains: how many windows they have, and whether their pooled rows agree with those."""

from dataclasses import dataclass

from bbp.core.metrics import ITEM_COLUMNS, MEAN_COLUMNS
from bbp.store.database import Database

TOLERANCE = 1e-3  # published means have few digits


@dataclass(frozen=True)
class Mismatch:
    checkpoint_id: int
    block: int
    problem: str


def agree(one: float, other: float, tolerance: float) -> bool:
    """Say whether two counts are equal, or two means are within `tolerance`, relative or absolute."""
    if isinstance(one, int):
        return one == other
    return abs(one - other) <= tolerance * max(1, abs(one), abs(other))


def count_windows(db: Database, context_id: int) -> int:
    """Count the windows that an imported domain has rows for, and store that number."""
    query = "SELECT count(DISTINCT window) FROM measurements WHERE context_id = ? AND checkpoint_id IN"
    query += " (SELECT k.id FROM checkpoints k JOIN contexts c USING (trajectory_id) WHERE c.id = ?)"
    [windows] = db.execute(query, [context_id, context_id]).fetchone()
    db.execute("UPDATE contexts SET windows = ? WHERE id = ? AND windows <> ?", [windows, context_id, windows])
    return int(windows)


def pooled_windows(db: Database, checkpoint_id: int, context_id: int) -> dict[int, dict[str, float | None]]:
    """Pool each block's bypass rows over the windows that exist, as the `responses` view does."""
    sums = (f"iif(count({x}) = count(*), sum({x}), NULL) AS {x}" for x in ("ambiguous", "clear_disagreements"))
    means = (
        f"iif(count({x}) = count(*), iif(count(*) = 1, {x}, sum({x} * positions) / sum(positions)), NULL) AS {x}"
        for x in MEAN_COLUMNS
    )
    shares = (f"iif(count({x}) = count(*), avg({x}), NULL) AS {x}" for x in ITEM_COLUMNS)
    rows = db.query(
        f"""SELECT block, count(*) AS windows, sum(positions) AS positions, sum(disagreements) AS disagreements,
            {", ".join([*sums, *means, *shares])}
        FROM (SELECT * FROM measurements WHERE checkpoint_id = ? AND context_id = ? AND intervention = 'bypass'
            AND window IS NOT NULL ORDER BY block, window LIMIT -1)
        GROUP BY block""",
        [checkpoint_id, context_id],
    )
    return {row.pop("block"): row for row in rows}


def find_mismatch(db: Database, context_id: int) -> Mismatch | None:
    """Find a pooled row that differs from its windows, or that has no room for them where some are missing."""
    [windows] = db.execute("SELECT windows FROM contexts WHERE id = ?", [context_id]).fetchone()
    query = """SELECT m.* FROM contexts c JOIN checkpoints k USING (trajectory_id)
        JOIN measurements m ON checkpoint_id = k.id AND context_id = c.id
        WHERE c.id = ? AND c.windows > 0 AND window IS NULL ORDER BY k.id, block"""
    checkpoint_id = None
    blocks = {}
    for pooled in db.query(query, [context_id]):
        if pooled["checkpoint_id"] != checkpoint_id:
            checkpoint_id = pooled["checkpoint_id"]
            blocks = pooled_windows(db, checkpoint_id, context_id)
        if not (parts := blocks.get(pooled["block"])):
            continue
        room = pooled["positions"] - parts["positions"]
        if parts.pop("windows") == windows or room <= 0:
            shared = {x: value for x, value in parts.items() if value is not None and pooled[x] is not None}
            differing = [x for x, value in shared.items() if not agree(value, pooled[x], TOLERANCE)]
        else:
            differing = [] if 0 <= pooled["disagreements"] - parts["disagreements"] <= room else ["disagreements"]
        for column in differing:
            problem = f"{column} is {pooled[column]:.10g} in the pooled row, but its windows give {parts[column]:.10g}"
            return Mismatch(pooled["checkpoint_id"], pooled["block"], problem)
    return None
