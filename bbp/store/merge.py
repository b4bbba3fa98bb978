"""Copying other databases' measurements into ours: the work behind `bbp merge` and `bbp import`."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from bbp.core.errors import BbpError
from bbp.core.metrics import ALL_MEANS
from bbp.store import catalog
from bbp.store.compare import differing, identity_difference
from bbp.store.connection import WRITE_FAILURES, explaining, snapshot
from bbp.store.database import (
    Database,
    StoredRow,
    copy_row,
    open_database,
    receiving,
    require_other,
    update,
    view_columns,
)
from bbp.store.measurements import IDENTITY, is_finished
from bbp.store.pooled import agree, contradiction, count_windows, repeats_windows
from bbp.store.reorder import keep_final_last

TOLERANCE = 1e-4  # float32 means move this far with the batch size or the matrix kernel

# Whether a position is ambiguous turns on the last bit, so those counts may differ.
_COMPARED = ("positions", "excluded", "disagreements", *ALL_MEANS)
_OPTIONAL = (*ALL_MEANS, "ambiguous", "clear_disagreements")
# Measurements travel as tuples, which is several times quicker than by name. These columns come first.
_KEYS = ("checkpoint_id", "context_id", "partner_id", "intervention", "setting", "dropped", "block", "window")
_SAME_KEYS = re.sub(r":(\w+)", lambda name: f"?{_KEYS.index(name[1]) + 1}", IDENTITY)
ROWS_AT_ONCE = 100  # in one statement, each of which costs as much as a row
# The table whose ids each column holds.
_REFERENCES = {
    "trajectory_id": "trajectories",
    "context_id": "contexts",
    "checkpoint_id": "checkpoints",
    "partner_id": "checkpoints",
}
# Our rows that have the name or the place of one of theirs.
_RIVALS = {
    "trajectories": "name = :name",
    "contexts": "trajectory_id = :trajectory_id AND domain = :domain",
    "checkpoints": """trajectory_id = :trajectory_id AND run = :run
        AND (name = :name OR (stage, step) = (:stage, :step))""",
}
_MEASURED = {
    "trajectories": "checkpoint_id IN (SELECT id FROM checkpoints WHERE trajectory_id = ?)",
    "contexts": "context_id = ?",
    "checkpoints": "checkpoint_id = ?",
}
_PRUNINGS = """SELECT a.*, a.revision = t.revision AS is_current
    FROM analyses a JOIN trajectories t ON t.id = trajectory_id WHERE a.name = 'prune' ORDER BY a.id"""


# What became of one of their measurements. A completed one was there already, but lacked some of their values.
RowOutcome = Literal["added", "completed", "unchanged"]
Tally = Counter[RowOutcome]


class Conflict(BbpError):
    """The two databases hold different things under one name. Whoever merges them adds the cure."""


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
            # Theirs is only read, so a failure to write is ours.
            with open_database(other, read_only=True) as other_db, snapshot(other_db), explaining(path, WRITE_FAILURES):
                try:
                    tally = sum(Merger(db, other_db, _COMPARED, TOLERANCE).run(current_prunings).values(), Tally())
                except Conflict as conflict:
                    raise BbpError(
                        f"Nothing was merged, because of {other}: {conflict}. Keep the two apart, or measure one again"
                        " under another name. bbp compare shows how far their counts differ."
                    ) from None
            tallies.append((tally["added"], tally["completed"] + tally["unchanged"]))
        # A merge changes no measurement that a pruning result rests on, so one that was current stays so.
        revision = "(SELECT revision FROM trajectories WHERE id = trajectory_id)"
        for analysis_id in current_prunings:
            db.execute(
                f"UPDATE analyses SET revision = {revision} WHERE id = ? AND revision <> {revision}", [analysis_id]
            )
    return tallies


class Merger:
    """Copies one other database into ours.

    First it finds or makes our counterpart of each of their trajectories, contexts and checkpoints. As in `catalog`,
    only measurements bind a name: where the two sides differ, one without any gives way. Then it copies the rows.
    A measurement that both sides have must agree in the `compared` columns, its means to within `tolerance`.
    """

    def __init__(self, db: Database, other: Database, compared: Sequence[str], tolerance: float) -> None:
        self._db = db
        self._other = other
        self._compared = compared
        self._tolerance = tolerance
        # Our ids by theirs, for each table. What gave way on their side has none.
        self._ids: dict[str, dict[int, int]] = {table: {} for table in _RIVALS}
        self._executions: dict[int | None, int | None] = {None: None}
        self._tallies: dict[int, Tally] = {}  # by their context. Those of one trajectory share a tally.

    def run(self, current_prunings: set[int]) -> dict[str, Tally]:
        """Copy everything, and give each trajectory's tally. Call this in a transaction.

        `current_prunings` holds the ids of our pruning results that are not stale, and grows.
        """
        tallies = {}
        for trajectory in self._other.query("SELECT * FROM trajectories ORDER BY id"):
            tallies[trajectory["name"]] = self._match_trajectory(trajectory)
        self._complete_catalog()
        for row in self._rows("SELECT id AS trajectory_id, name FROM trajectories"):
            keep_final_last(self._db, catalog.trajectories(self._db, row["name"])[0])
        for table in ("windows", "update_sizes", "requests"):
            for row in self._rows(f"SELECT * FROM {table}"):
                self._db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join(f':{x}' for x in row)})", row)
        self._measurements("window IS NOT NULL")
        self._pooled_rows()
        self._token_values()
        self._checks()
        self._failures()
        self._prunings(current_prunings)
        return tallies

    def _rows(self, query: str, *parameters: Any) -> Iterator[dict[str, Any]]:
        """Yield their rows with our ids where they refer to others, leaving out those of whatever gave way."""
        for row in self._other.query(query, parameters):
            ours = {x: self._ids[table].get(row[x]) for x, table in _REFERENCES.items() if row.get(x) is not None}
            if None not in ours.values():
                yield row | ours

    def _match_trajectory(self, trajectory: StoredRow) -> Tally:
        name = trajectory["name"]
        tally = Tally()
        self._match("trajectories", {**trajectory, "revision": 0}, name)
        for context in self._rows("SELECT * FROM contexts WHERE trajectory_id = ? ORDER BY id", trajectory["id"]):
            self._match("contexts", context, f"domain {context['domain']} of {name}")
            self._tallies[context["id"]] = tally
        for theirs in self._rows("SELECT * FROM checkpoints WHERE trajectory_id = ? ORDER BY id", trajectory["id"]):
            key = {column: theirs[column] for column in ("trajectory_id", "run", "name", "placement")}
            # A final model's step only keeps it behind what each side has.
            if theirs["placement"] == "final" and (final := _one_row(self._db, "checkpoints", **key)):
                theirs.update(stage=final["stage"], step=final["step"])
            self._match("checkpoints", theirs, f"{theirs['name']} of {name} (run {theirs['run']})")
        return tally

    def _match(self, table: str, theirs: StoredRow, label: str) -> None:
        """Find our counterpart of one of their rows, or else copy it with all its columns."""
        for ours in list(self._db.query(f"SELECT * FROM {table} WHERE {_RIVALS[table]}", dict(theirs))):
            if not (difference := _difference(table, ours, theirs)):
                self._ids[table][theirs["id"]] = ours["id"]
                return
            if not _is_measured(self._other, table, theirs):
                return
            if _is_measured(self._db, table, ours):
                raise Conflict(f"{label} differs in {difference}")
            self._db.execute(f"DELETE FROM {table} WHERE id = ?", [ours["id"]])
        self._ids[table][theirs["id"]] = copy_row(self._db, table, theirs)

    def _complete_catalog(self) -> None:
        """Add to our rows what only theirs have: a credit, the checksums, or the user's word on the order."""
        for row in self._rows("SELECT id AS trajectory_id, note FROM trajectories WHERE note <> ''"):
            self._db.execute(
                """UPDATE trajectories SET note = trim(coalesce(note, '') || ' ' || :note)
                WHERE id = :trajectory_id AND NOT instr(coalesce(note, ''), :note)""",
                row,
            )
        for row in self._rows("SELECT id AS checkpoint_id, * FROM checkpoints"):
            self._db.execute(
                """UPDATE checkpoints SET (source, hub_commit, weights_sha256, config_sha256, shards, companions)
                    = (:source, :hub_commit, :weights_sha256, :config_sha256, :shards, :companions)
                WHERE id = :checkpoint_id AND weights_sha256 IS NULL AND :weights_sha256 IS NOT NULL""",
                row,
            )
            self._db.execute(
                """UPDATE checkpoints SET placement = :placement
                WHERE id = :checkpoint_id AND placement = 'name' AND :placement <> 'name'""",
                row,
            )

    def _measurements(self, where: str) -> None:
        values = [x for x in view_columns(self._db, "measurements") if x not in ("id", *_KEYS, "execution_id")]
        columns = [*_KEYS, *values, "execution_id"]
        marks = f"({', '.join('?' * len(columns))})"
        rows = self._new_measurements(columns, where)
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            insert = f"INSERT INTO measurements ({', '.join(columns)}) VALUES {', '.join([marks] * len(batch))}"
            self._db.execute(insert, list(chain(*batch)))

    def _new_measurements(self, columns: Sequence[str], where: str) -> Iterator[tuple[Any, ...]]:
        """Yield their measurements that we lack, with our ids, and check the others against ours."""
        checkpoints = self._ids["checkpoints"]
        contexts = self._ids["contexts"]
        find = f"SELECT id, {', '.join(columns[:-1])} FROM measurements WHERE {_SAME_KEYS}"
        query = f"SELECT {', '.join(columns)} FROM measurements WHERE {where} ORDER BY id"
        for checkpoint, context, partner, *rest, execution in self._other.execute(query):
            if checkpoint in checkpoints and context in contexts and (partner is None or partner in checkpoints):
                row = (checkpoints[checkpoint], contexts[context], checkpoints.get(partner), *rest)
                ours = self._db.conn.execute(find, row[: len(_KEYS)]).fetchone()
                is_pooled = row[len(_KEYS) - 1] is None
                if ours and ours[1:] != row:
                    outcome = self._reconcile(ours[0], dict(zip(columns, row, strict=False)))
                elif ours or (is_pooled and repeats_windows(self._db, dict(zip(columns, row, strict=False)))):
                    outcome = "unchanged"
                else:
                    outcome = "added"
                    yield *row, self._execution(execution)
                self._tallies[context][outcome] += 1

    def _reconcile(self, our_id: int, theirs: StoredRow) -> RowOutcome:
        """Refuse a measurement that disagrees with ours, and take from it the values that ours lacks."""
        [ours] = self._db.query("SELECT * FROM measurements WHERE id = ?", [our_id])
        for x in self._compared:
            if ours[x] is not None and theirs[x] is not None and not agree(ours[x], theirs[x], self._tolerance):
                raise Conflict(f"{self._place(ours)} differs in {x} ({ours[x]:.10g} here, {theirs[x]:.10g} there)")
        if lacking := {x: theirs[x] for x in _OPTIONAL if ours[x] is None and theirs[x] is not None}:  # in an import
            update(self._db, "measurements", our_id, lacking)
        return "completed" if lacking else "unchanged"

    def _pooled_rows(self) -> None:
        """Copy the imported rows that are pooled over windows, once the windows are in, and check them by those."""
        imported = list(self._rows("SELECT id AS context_id FROM contexts WHERE context_sha256 IS NULL"))
        for context in imported:
            count_windows(self._db, context["context_id"])
        self._measurements("window IS NULL")
        query = """SELECT m.* FROM contexts c JOIN checkpoints k USING (trajectory_id)
            JOIN measurements m ON checkpoint_id = k.id AND context_id = c.id
            WHERE c.id = :context_id AND c.windows > 0 AND window IS NULL"""
        for context in imported:
            for row in self._db.query(query, context):
                if problem := contradiction(self._db, row):
                    raise Conflict(f"at {self._place(row)}, {problem}")

    def _place(self, measurement: StoredRow) -> str:
        [names] = self._db.query(
            """SELECT k.name AS checkpoint, t.name AS trajectory, run, domain FROM checkpoints k
            JOIN trajectories t ON t.id = k.trajectory_id JOIN contexts c ON c.id = ? WHERE k.id = ?""",
            [measurement["context_id"], measurement["checkpoint_id"]],
        )
        window = "" if measurement["window"] is None else f", window {measurement['window']}"
        checkpoint = "{checkpoint} of {trajectory} (run {run}, {domain})".format(**names)
        return f"{checkpoint}, {measurement['intervention']} of block {measurement['block']}{window}"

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

    def _checks(self) -> None:
        """Add their numerical checks. The worse of two passes is kept, and a pass replaces a failure."""
        self._db.conn.executemany(
            """INSERT INTO checks VALUES (:checkpoint_id, :job, :name, :passed, :value, :bound) ON CONFLICT DO UPDATE
            SET passed = excluded.passed, value = excluded.value, bound = excluded.bound
            WHERE excluded.passed > passed OR (excluded.passed = passed AND excluded.value > value)""",
            self._rows("SELECT * FROM checks"),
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
        merged = set(self._ids["checkpoints"].values())
        for checkpoint_id, job in self._db.execute("SELECT checkpoint_id, job FROM failures").fetchall():
            if checkpoint_id in merged and is_finished(self._db, checkpoint_id, job):
                self._db.execute("DELETE FROM failures WHERE checkpoint_id = ? AND job = ?", [checkpoint_id, job])

    def _prunings(self, current: set[int]) -> None:
        """Copy pruning results, which unlike statistics cannot be computed again without the model.

        Of two results in one place, ours stays unless only it is stale.
        """
        for theirs in self._rows(_PRUNINGS):
            is_current = theirs.pop("is_current")
            key = {column: theirs[column] for column in ("trajectory_id", "name", "metric", "intervention")}
            if ours := _one_row(self._db, "analyses", **key):
                if ours["id"] in current or not is_current:
                    continue
                self._db.execute("DELETE FROM analyses WHERE id = ?", [ours["id"]])
            analysis_id = copy_row(self._db, "analyses", theirs, revision=-1)
            for row in self._other.query("SELECT * FROM estimates WHERE analysis_id = ? ORDER BY id", [theirs["id"]]):
                copy_row(self._db, "estimates", row, analysis_id=analysis_id)
            if is_current:
                current.add(analysis_id)


def _one_row(db: Database, table: str, **equal: Any) -> dict[str, Any] | None:
    where = " AND ".join(f"{column} = :{column}" for column in equal)
    return next(db.query(f"SELECT * FROM {table} WHERE {where} LIMIT 1", equal), None)


def _difference(table: str, ours: StoredRow, theirs: StoredRow) -> str:
    """Say why two rows cannot become one. That takes more than it does to compare their counts."""
    if table == "trajectories":
        return identity_difference(table, *({**row, "dtype": row["dtype"] or "imported"} for row in (ours, theirs)))
    if table == "checkpoints" and (place := differing(ours, theirs, ["name", "stage", "step"])):
        return f"{place}, which bbp reorder may correct if both are one run"
    return identity_difference(table, ours, theirs)


def _is_measured(db: Database, table: str, row: StoredRow) -> bool:
    return bool(db.execute(f"SELECT 1 FROM measurements WHERE {_MEASURED[table]} LIMIT 1", [row["id"]]).fetchone())
