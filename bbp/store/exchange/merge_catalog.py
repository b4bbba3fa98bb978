"""The first half of a merge: finding or making our counterpart of each trajectory, text and checkpoint.

As in `catalog`, only measurements bind a name: where the two sides differ, one without any gives way.
"""

from dataclasses import dataclass, field
from typing import Any

from bbp.core.errors import BbpError
from bbp.store import catalog
from bbp.store.database import Database, insert
from bbp.store.exchange import identity
from bbp.store.exchange.identity import Record
from bbp.store.reorder import keep_final_last

_WEIGHTS = ("source", "hub_commit", "weights_sha256", "config_sha256", "shards", "companions")
_CURE = "Keep the two apart, or measure one again under another name."
_MEASURED = {
    "trajectories": "checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = ?)",
    "contexts": "context_id = ?",
    "checkpoints": "checkpoint_id = ?",
}


class Conflict(BbpError):
    """The cause and the cure. The file's name is put in front later."""


@dataclass
class Counterparts:
    """Our ids, by theirs. What gave way on their side has none."""

    trajectories: dict[int, int] = field(default_factory=dict)
    contexts: dict[int, int] = field(default_factory=dict)
    checkpoints: dict[int, int] = field(default_factory=dict)


def one_row(db: Database, table: str, **equal: Any) -> dict[str, Any] | None:
    where = " AND ".join(f"{column} = :{column}" for column in equal)
    rows = list(db.query(f"SELECT * FROM {table} WHERE {where} LIMIT 1", equal))
    return rows[0] if rows else None


def copy_row(db: Database, table: str, row: Record, **changes: Any) -> int:
    return insert(db, table, {column: value for column, value in {**row, **changes}.items() if column != "id"})


def _is_measured(db: Database, table: str, row: Record) -> bool:
    return bool(db.execute(f"SELECT 1 FROM measurements WHERE {_MEASURED[table]} LIMIT 1", [row["id"]]).fetchone())


class CatalogMerge:
    def __init__(self, db: Database, other: Database) -> None:
        self._db, self._other = db, other

    def run(self) -> Counterparts:
        found = Counterparts()
        for theirs in self._other.query("SELECT * FROM trajectories ORDER BY id"):
            if (trajectory_id := self._trajectory(theirs)) is None:
                continue
            found.trajectories[theirs["id"]] = trajectory_id
            for table, ids, join in (
                ("contexts", found.contexts, self._context),
                ("checkpoints", found.checkpoints, self._checkpoint),
            ):
                query = f"SELECT * FROM {table} WHERE trajectory_id = ? ORDER BY id"
                for row in self._other.query(query, [theirs["id"]]):
                    if (own := join({**row, "trajectory_id": trajectory_id}, theirs["name"])) is not None:
                        ids[row["id"]] = own
            keep_final_last(self._db, catalog.trajectories(self._db, theirs["name"])[0])
        return found

    def _takes_theirs(self, table: str, ours: Record, theirs: Record, conflict: str, cure: str = _CURE) -> bool:
        if not _is_measured(self._other, table, theirs):
            return False
        if _is_measured(self._db, table, ours):
            raise Conflict(f"{conflict}. {cure}")
        return True

    def _trajectory(self, theirs: Record) -> int | None:
        if ours := one_row(self._db, "trajectories", name=theirs["name"]):
            sides = ({**row, "dtype": row["dtype"] or "imported"} for row in (ours, theirs))
            if not (difference := identity.trajectory_difference(*sides)):
                if theirs["note"] and theirs["note"] not in (ours["note"] or ""):  # no credit may be lost
                    note = f"{ours['note'] or ''} {theirs['note']}".strip()
                    self._db.execute("UPDATE trajectories SET note = ? WHERE id = ?", [note, ours["id"]])
                return int(ours["id"])
            if not self._takes_theirs("trajectories", ours, theirs, f"{ours['name']} differs in {difference}"):
                return None
            self._db.execute("DELETE FROM trajectories WHERE id = ?", [ours["id"]])
        return copy_row(self._db, "trajectories", theirs, revision=0)

    def _context(self, theirs: Record, trajectory: str) -> int | None:
        if ours := one_row(self._db, "contexts", trajectory_id=theirs["trajectory_id"], domain=theirs["domain"]):
            if not (difference := identity.context_difference(ours, theirs)):
                return int(ours["id"])
            conflict = f"domain {ours['domain']} of {trajectory} differs in {difference}"
            if not self._takes_theirs("contexts", ours, theirs, conflict):
                return None
            self._db.execute("DELETE FROM contexts WHERE id = ?", [ours["id"]])
        context_id = copy_row(self._db, "contexts", theirs)
        for window in self._other.query("SELECT * FROM windows WHERE context_id = ?", [theirs["id"]]):
            copy_row(self._db, "windows", window, context_id=context_id)
        return context_id

    def _checkpoint(self, theirs: Record, trajectory: str) -> int | None:
        run = {"trajectory_id": theirs["trajectory_id"], "run": theirs["run"]}
        where = f"of {trajectory} (run {theirs['run']})"
        final = one_row(self._db, "checkpoints", **run, name=theirs["name"], placement="final")
        if final and theirs["placement"] == "final":  # its step only keeps it behind what each side has
            theirs = {**theirs, "stage": final["stage"], "step": final["step"]}
        for key, columns in ((["name"], ["stage", "step"]), (["stage", "step"], ["name"])):
            ours = one_row(self._db, "checkpoints", **run, **{column: theirs[column] for column in key})
            if ours and (x := next((column for column in columns if ours[column] != theirs[column]), None)):
                what = ours["name"] if x != "name" else f"step {ours['step']}"
                conflict = f"{what} {where} differs in {x} ({ours[x]} here, {theirs[x]} there)"
                conflict += ". If both are one run, give them the same order with bbp reorder"
                if not self._takes_theirs("checkpoints", ours, theirs, conflict, "Otherwise keep them apart."):
                    return None
                self._db.execute("DELETE FROM checkpoints WHERE id = ?", [ours["id"]])
        if not (ours := one_row(self._db, "checkpoints", **run, name=theirs["name"])):
            return copy_row(self._db, "checkpoints", theirs)
        if difference := identity.checkpoint_difference(ours, theirs):
            if not self._takes_theirs("checkpoints", ours, theirs, f"{ours['name']} {where} differs in {difference}"):
                return None
            for table in ("update_sizes", "checks"):  # of other weights
                self._db.execute(f"DELETE FROM {table} WHERE checkpoint_id = ?", [ours["id"]])
        if difference or (theirs["weights_sha256"] and not ours["weights_sha256"]):
            assignments = ", ".join(f"{column} = :{column}" for column in _WEIGHTS)
            self._db.execute(f"UPDATE checkpoints SET {assignments} WHERE id = :id", {**theirs, "id": ours["id"]})
        if ours["placement"] == "name" != theirs["placement"]:  # the user's word on the order must not be lost
            self._db.execute("UPDATE checkpoints SET placement = ? WHERE id = ?", [theirs["placement"], ours["id"]])
        return int(ours["id"])
