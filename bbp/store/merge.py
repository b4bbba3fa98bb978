"""Copying other databases' measurements into ours: the work behind `bbp merge`."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.metrics import ALL_MEANS
from bbp.store import catalog
from bbp.store.compare import identity_difference
from bbp.store.database import Database, StoredRow, copy_row, reading, receiving, require_other, update, view_columns
from bbp.store.measurements import IDENTITY, is_finished
from bbp.store.pooled import agree, count_windows, find_mismatch
from bbp.store.reorder import keep_final_last

log = logging.getLogger(__name__)

TOLERANCE = 1e-4  # float32 means move this far with the batch size or the matrix kernel

# Whether a position is ambiguous turns on the last bit, so those counts may differ.
_COMPARED = ("positions", "excluded", "disagreements", *ALL_MEANS)
_OPTIONAL = (*ALL_MEANS, "ambiguous", "clear_disagreements")
# Measurements travel as tuples, which is several times quicker than by name. These columns come first.
_KEYS = ("checkpoint_id", "context_id", "partner_id", "intervention", "setting", "dropped", "block", "window")
_SAME_KEYS = re.sub(r":(\w+)", lambda name: f"?{_KEYS.index(name[1]) + 1}", IDENTITY)
ROWS_AT_ONCE = 100  # in one statement, each of which costs as much as a row
_WEIGHTS = ("source", "hub_commit", "weights_sha256", "config_sha256", "shards", "companions")
_CURE = "Keep the two apart, or measure one again under another name."
_MEASURED = {
    "trajectories": "checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = ?)",
    "contexts": "context_id = ?",
    "checkpoints": "checkpoint_id = ?",
}
_PRUNINGS = """SELECT a.*, a.revision = t.revision AS is_current, t.name AS trajectory
    FROM analyses a JOIN trajectories t ON t.id = trajectory_id WHERE a.name = 'prune' ORDER BY a.id"""


def merge(path: Path, others: Sequence[Path]) -> list[tuple[int, int]]:
    """Merge all the other databases or none, and return how many of each one's rows were new and were already there.

    SQLite attaches only ten files to one transaction, so each has its own connection.
    """
    for other in others:
        require_other(other)
    tallies = []
    with receiving(path) as db:
        current_prunings = {row["id"] for row in db.query(_PRUNINGS) if row["is_current"]}
        for other in others:
            with reading(other) as other_db:
                tallies.append(_Merger(db, other_db, other).run(current_prunings))
        # A merge changes no measurement that a pruning result rests on, so one that was current stays so.
        revision = "(SELECT revision FROM trajectories WHERE id = trajectory_id)"
        for analysis_id in current_prunings:
            db.execute(
                f"UPDATE analyses SET revision = {revision} WHERE id = ? AND revision <> {revision}", [analysis_id]
            )
    return tallies


class _Merger:
    """Copies one other database into ours.

    First it finds or makes our counterpart of each of their trajectories, contexts and checkpoints. As in `catalog`,
    only measurements bind a name: where the two sides differ, one without any gives way. Then it copies the rows.
    """

    def __init__(self, db: Database, other: Database, other_path: Path) -> None:
        self._db, self._other, self._other_path = db, other, other_path
        # Our ids by theirs. What gave way on their side has none.
        self._trajectories: dict[int, int] = {}
        self._contexts: dict[int, int] = {}
        self._checkpoints: dict[int, int] = {}
        self._executions: dict[int | None, int | None] = {None: None}
        self._added = self._shared = 0
        values = [x for x in view_columns(db, "measurements") if x not in ("id", *_KEYS, "execution_id")]
        self._columns = [*_KEYS, *values, "execution_id"]

    def run(self, current_prunings: set[int]) -> tuple[int, int]:
        """Copy everything. `current_prunings` holds the ids of our pruning results that are not stale, and grows."""
        self._match_catalog()
        for checkpoint, context in self._other.execute("SELECT DISTINCT checkpoint_id, context_id FROM measurements"):
            if checkpoint in self._checkpoints and context in self._contexts:
                self._measurements(checkpoint, context)
        self._token_values()
        for table in ("update_sizes", "requests"):
            for row in self._rows(f"SELECT * FROM {table}"):
                self._db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join(f':{x}' for x in row)})", row)
        for row in self._rows("SELECT * FROM checks"):
            self._check(row)
        self._failures()
        self._prunings(current_prunings)
        for context_id in self._contexts.values():
            if _one_row(self._db, "windows", context_id=context_id) is None:
                self._settle_imported(context_id)
        return self._added, self._shared

    def _conflict(self, problem: str) -> BbpError:
        return BbpError(f"Nothing was merged, because of {self._other_path}: {problem}")

    def _match_catalog(self) -> None:
        for theirs in self._other.query("SELECT * FROM trajectories ORDER BY id"):
            if (trajectory_id := self._trajectory(theirs)) is None:
                continue
            self._trajectories[theirs["id"]] = trajectory_id
            for table, ids, match in (
                ("contexts", self._contexts, self._context),
                ("checkpoints", self._checkpoints, self._checkpoint),
            ):
                query = f"SELECT * FROM {table} WHERE trajectory_id = ? ORDER BY id"
                for row in self._other.query(query, [theirs["id"]]):
                    if (our_id := match({**row, "trajectory_id": trajectory_id}, theirs["name"])) is not None:
                        ids[row["id"]] = our_id
            keep_final_last(self._db, catalog.trajectories(self._db, theirs["name"])[0])

    def _takes_theirs(self, table: str, ours: StoredRow, theirs: StoredRow, conflict: str, cure: str = _CURE) -> bool:
        """Say whether our row gives way to their differing one. If both have measurements, that is a conflict."""
        if not _is_measured(self._other, table, theirs):
            return False
        if _is_measured(self._db, table, ours):
            raise self._conflict(f"{conflict}. {cure}")
        return True

    def _trajectory(self, theirs: StoredRow) -> int | None:
        if ours := _one_row(self._db, "trajectories", name=theirs["name"]):
            sides = ({**row, "dtype": row["dtype"] or "imported"} for row in (ours, theirs))
            if not (difference := identity_difference("trajectories", *sides)):
                if theirs["note"] and theirs["note"] not in (ours["note"] or ""):  # no credit may be lost
                    note = f"{ours['note'] or ''} {theirs['note']}".strip()
                    self._db.execute("UPDATE trajectories SET note = ? WHERE id = ?", [note, ours["id"]])
                return int(ours["id"])
            if not self._takes_theirs("trajectories", ours, theirs, f"{ours['name']} differs in {difference}"):
                return None
            self._db.execute("DELETE FROM trajectories WHERE id = ?", [ours["id"]])
        return copy_row(self._db, "trajectories", theirs, revision=0)

    def _context(self, theirs: StoredRow, trajectory: str) -> int | None:
        if ours := _one_row(self._db, "contexts", trajectory_id=theirs["trajectory_id"], domain=theirs["domain"]):
            if not (difference := identity_difference("contexts", ours, theirs)):
                return int(ours["id"])
            conflict = f"domain {ours['domain']} of {trajectory} differs in {difference}"
            if not self._takes_theirs("contexts", ours, theirs, conflict):
                return None
            self._db.execute("DELETE FROM contexts WHERE id = ?", [ours["id"]])
        context_id = copy_row(self._db, "contexts", theirs)
        for window in self._other.query("SELECT * FROM windows WHERE context_id = ?", [theirs["id"]]):
            copy_row(self._db, "windows", window, context_id=context_id)
        return context_id

    def _checkpoint(self, theirs: StoredRow, trajectory: str) -> int | None:
        run = {"trajectory_id": theirs["trajectory_id"], "run": theirs["run"]}
        where = f"of {trajectory} (run {theirs['run']})"
        final = _one_row(self._db, "checkpoints", **run, name=theirs["name"], placement="final")
        if final and theirs["placement"] == "final":  # its step only keeps it behind what each side has
            theirs = {**theirs, "stage": final["stage"], "step": final["step"]}
        for key, columns in ((["name"], ["stage", "step"]), (["stage", "step"], ["name"])):
            ours = _one_row(self._db, "checkpoints", **run, **{column: theirs[column] for column in key})
            if ours and (x := next((column for column in columns if ours[column] != theirs[column]), None)):
                what = ours["name"] if x != "name" else f"step {ours['step']}"
                conflict = f"{what} {where} differs in {x} ({ours[x]} here, {theirs[x]} there)"
                conflict += ". If both are one run, give them the same order with bbp reorder"
                if not self._takes_theirs("checkpoints", ours, theirs, conflict, "Otherwise keep them apart."):
                    return None
                self._db.execute("DELETE FROM checkpoints WHERE id = ?", [ours["id"]])
        if not (ours := _one_row(self._db, "checkpoints", **run, name=theirs["name"])):
            return copy_row(self._db, "checkpoints", theirs)
        if difference := identity_difference("checkpoints", ours, theirs):
            if not self._takes_theirs("checkpoints", ours, theirs, f"{ours['name']} {where} differs in {difference}"):
                return None
            for table in ("update_sizes", "checks"):  # of other weights
                self._db.execute(f"DELETE FROM {table} WHERE checkpoint_id = ?", [ours["id"]])
        if difference or (theirs["weights_sha256"] and not ours["weights_sha256"]):
            update(self._db, "checkpoints", ours["id"], {column: theirs[column] for column in _WEIGHTS})
        if ours["placement"] == "name" != theirs["placement"]:  # the user's word on the order must not be lost
            self._db.execute("UPDATE checkpoints SET placement = ? WHERE id = ?", [theirs["placement"], ours["id"]])
        return int(ours["id"])

    def _rows(self, query: str) -> Iterator[dict[str, Any]]:
        """Yield their rows with our ids, leaving out those of whatever gave way."""
        maps = {"checkpoint_id": self._checkpoints, "partner_id": self._checkpoints, "context_id": self._contexts}
        for row in self._other.query(query):
            ours = {column: maps[column].get(row[column]) for column in maps if row.get(column) is not None}
            if None not in ours.values():
                yield row | ours

    def _measurements(self, their_checkpoint: int, their_context: int) -> None:
        """Add their measurements of one checkpoint and context, and check those that we have too against ours."""
        place, partners = (self._checkpoints[their_checkpoint], self._contexts[their_context]), self._checkpoints
        where, values = "WHERE checkpoint_id = ? AND context_id = ?", ", ".join(self._columns[len(_KEYS) :])
        ids = f"SELECT id FROM measurements {where}"  # which SQLite then need not sort whole rows by
        query = f"SELECT {', '.join(self._columns[2:])} FROM measurements WHERE id IN ({ids}) ORDER BY id"
        rows: Iterator[tuple[Any, ...]] = (
            (*place, partners.get(row[0]), *row[1:])
            for row in self._other.execute(query, [their_checkpoint, their_context])
            if row[0] is None or row[0] in partners
        )
        find = f"SELECT id, {values} FROM measurements WHERE {_SAME_KEYS}"

        def is_new(row: tuple[Any, ...]) -> bool:
            if ours := self._db.conn.execute(find, row[: len(_KEYS)]).fetchone():
                self._shared += 1
                if ours[1:-1] != row[len(_KEYS) : -1]:
                    self._reconcile(ours[0], dict(zip(self._columns, row, strict=True)))
            return ours is None

        if self._db.execute(ids, place).fetchone():
            rows = filter(is_new, rows)
        insert, marks = f"INSERT INTO measurements ({', '.join(self._columns)})", ", ".join("?" * len(self._columns))
        while new := [(*x[:-1], self._execution(x[-1])) for x in islice(rows, ROWS_AT_ONCE)]:
            self._db.execute(f"{insert} VALUES {', '.join([f'({marks})'] * len(new))}", list(chain(*new)))
            self._added += len(new)

    def _reconcile(self, our_id: int, theirs: StoredRow) -> None:
        """Refuse a measurement that disagrees with ours, and take from it the values that ours lacks."""
        [ours] = self._db.query("SELECT * FROM measurements WHERE id = ?", [our_id])
        for x in _COMPARED:
            if ours[x] is not None and theirs[x] is not None and not agree(ours[x], theirs[x], TOLERANCE):
                window = "" if ours["window"] is None else f", window {ours['window']}"
                raise self._conflict(
                    f"{self._place(ours['checkpoint_id'], ours['context_id'])}, {ours['intervention']} of block"
                    f" {ours['block']}{window} differs in {x} ({ours[x]:.7g} here, {theirs[x]:.7g} there)."
                    " See how far the two differ with bbp compare, and keep one."
                )
        if lacking := {x: theirs[x] for x in _OPTIONAL if ours[x] is None and theirs[x] is not None}:  # in an import
            update(self._db, "measurements", our_id, lacking)

    def _place(self, checkpoint_id: int, context_id: int) -> str:
        names = self._db.execute(
            """SELECT k.name, t.name, run, domain FROM checkpoints k JOIN trajectories t ON t.id = k.trajectory_id
            JOIN contexts c ON c.id = ? WHERE k.id = ?""",
            [context_id, checkpoint_id],
        ).fetchone()
        return "{} of {} (run {}, {})".format(*names)

    def _execution(self, their_id: int | None) -> int | None:
        """Return our id for one of their executions, which is copied when it is first needed."""
        if their_id not in self._executions:
            row = _one_row(self._other, "executions", id=their_id)
            same = row and _one_row(self._db, "executions", **{x: value for x, value in row.items() if x != "id"})
            self._executions[their_id] = same["id"] if same else copy_row(self._db, "executions", row) if row else None
        return self._executions[their_id]

    def _token_values(self) -> None:
        for row in self._rows("SELECT * FROM token_values JOIN measurements ON id = measurement_id"):
            copy = f"INSERT OR IGNORE INTO token_values SELECT id, :fields, :data FROM measurements WHERE {IDENTITY}"
            if self._db.execute(copy, row).rowcount:
                # Analyses read these too, and only a change to `measurements` marks them as stale.
                self._db.execute(f"UPDATE measurements SET block = block WHERE {IDENTITY}", row)

    def _check(self, row: StoredRow) -> None:
        """Add one of their numerical checks. The worse of two passes is kept, and a pass replaces a failure."""
        self._db.execute(
            """INSERT INTO checks VALUES (:checkpoint_id, :job, :name, :passed, :value, :bound) ON CONFLICT DO UPDATE
            SET passed = excluded.passed, value = excluded.value, bound = excluded.bound
            WHERE excluded.passed > passed OR (excluded.passed = passed AND excluded.value > value)""",
            dict(row),
        )

    def _failures(self) -> None:
        """Keep the later failure of each job, unless the two sides together have finished it."""
        for row in self._rows("SELECT * FROM failures"):
            if not is_finished(self._db, row["checkpoint_id"], row["job"]):
                self._db.execute(
                    """INSERT INTO failures VALUES (:checkpoint_id, :job, :time, :message) ON CONFLICT DO UPDATE
                    SET time = excluded.time, message = excluded.message WHERE excluded.time > time""",
                    row,
                )
        merged = set(self._checkpoints.values())
        for checkpoint_id, job in self._db.execute("SELECT checkpoint_id, job FROM failures").fetchall():
            if checkpoint_id in merged and is_finished(self._db, checkpoint_id, job):
                self._db.execute("DELETE FROM failures WHERE checkpoint_id = ? AND job = ?", [checkpoint_id, job])

    def _settle_imported(self, context_id: int) -> None:
        """Count an imported domain's windows again, and check its pooled rows against them."""
        count_windows(self._db, context_id)
        if mismatch := find_mismatch(self._db, context_id):
            raise self._conflict(
                f"at block {mismatch.block} of {self._place(mismatch.checkpoint_id, context_id)}, {mismatch.problem}."
                " See how far the two differ with bbp compare, and keep one."
            )

    def _prunings(self, current: set[int]) -> None:
        """Copy pruning results, which unlike statistics cannot be computed again without the model.

        Of two results in one place, ours stays unless only it is stale.
        """
        for theirs in list(self._other.query(_PRUNINGS)):
            is_current, name = theirs.pop("is_current"), theirs.pop("trajectory")
            if (trajectory_id := self._trajectories.get(theirs["trajectory_id"])) is None:
                continue
            key = {column: theirs[column] for column in ("name", "metric", "intervention")}
            if ours := _one_row(self._db, "analyses", trajectory_id=trajectory_id, **key):
                if ours["id"] in current or not is_current:
                    if _choices(self._db, ours) != _choices(self._other, theirs):
                        log.warning(
                            f"{name} was pruned in two ways, and keeps the results that it had. The other's"
                            " measurements are merged too, so its bbp prune command can reuse them."
                        )
                    continue
                self._db.execute("DELETE FROM analyses WHERE id = ?", [ours["id"]])
            analysis_id = copy_row(self._db, "analyses", theirs, trajectory_id=trajectory_id, revision=-1)
            for row in self._other.query("SELECT * FROM estimates WHERE analysis_id = ? ORDER BY id", [theirs["id"]]):
                copy_row(self._db, "estimates", row, analysis_id=analysis_id)
            if is_current:
                current.add(analysis_id)


def _one_row(db: Database, table: str, **equal: Any) -> dict[str, Any] | None:
    where = " AND ".join(f"{column} = :{column}" for column in equal)
    return next(db.query(f"SELECT * FROM {table} WHERE {where} LIMIT 1", equal), None)


def _is_measured(db: Database, table: str, row: StoredRow) -> bool:
    return bool(db.execute(f"SELECT 1 FROM measurements WHERE {_MEASURED[table]} LIMIT 1", [row["id"]]).fetchone())


def _choices(db: Database, analysis: StoredRow) -> set[tuple[Any, ...]]:
    """Return which blocks a pruning result dropped, and from what."""
    query = "SELECT run, checkpoint, domain, metric, part, dropped FROM estimates WHERE analysis_id = ?"
    return set(db.execute(query, [analysis["id"]]))
