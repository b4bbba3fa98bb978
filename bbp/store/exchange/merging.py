"""Copying other databases' measurements into ours, a row at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.metrics import MEAN_COLUMNS
from bbp.store.database import Database, reading, receiving, require_other
from bbp.store.exchange import pooled
from bbp.store.exchange.identity import Record
from bbp.store.exchange.merge_catalog import CatalogMerge, Conflict, copy_row, one_row
from bbp.store.exchange.merge_pruning import PruningMerge
from bbp.store.measurements import IDENTITY, is_finished

TOLERANCE = 1e-4  # float32 means move this far with the batch size or the matrix kernel

# Whether a position is ambiguous turns on the last bit, so those counts may differ.
_COMPARED = ("positions", "excluded", "disagreements", *MEAN_COLUMNS)
_OPTIONAL = (*MEAN_COLUMNS, "ambiguous", "clear_disagreements")


@dataclass
class Merged:
    source: Path
    added: int = 0
    shared: int = 0


def merge(path: Path, others: Sequence[Path]) -> list[Merged]:
    """All of them or none. SQLite attaches only ten files to one transaction, so each has its own connection."""
    for other in others:
        require_other(other)
    tallies = [Merged(other) for other in others]
    with receiving(path) as db:
        prunings = PruningMerge(db)
        for tally in tallies:
            with reading(tally.source) as theirs:
                try:
                    _Merge(db, theirs, tally).run(prunings)
                except Conflict as conflict:
                    raise BbpError(f"Nothing was merged, because of {tally.source}: {conflict}") from None
        prunings.finish()
    return tallies


class _Merge:
    def __init__(self, db: Database, other: Database, tally: Merged) -> None:
        self._db, self._other, self._tally = db, other, tally
        self._ids = CatalogMerge(db, other).run()
        self._executions: dict[int | None, int | None] = {None: None}

    def run(self, prunings: PruningMerge) -> None:
        tokens = "EXISTS (SELECT 1 FROM token_values WHERE measurement_id = id) AS has_tokens"
        for row in self._rows(f"SELECT *, {tokens} FROM measurements ORDER BY id"):
            has_tokens = row.pop("has_tokens")
            row_id = self._measurement(row)
            if has_tokens:
                self._token_values(row["id"], row_id)
        for table in ("update_sizes", "requests"):
            for row in self._rows(f"SELECT * FROM {table}"):
                self._db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join(f':{x}' for x in row)})", row)
        for row in self._rows("SELECT * FROM checks"):
            self._check(row)
        self._failures()
        prunings.add(self._other, self._ids.trajectories)
        for context_id in self._ids.contexts.values():
            if one_row(self._db, "windows", context_id=context_id) is None:
                self._settle_imported(context_id)

    def _rows(self, query: str) -> Iterator[dict[str, Any]]:
        """Their rows with our ids, less those of whatever gave way."""
        ids = self._ids
        maps = {"checkpoint_id": ids.checkpoints, "partner_id": ids.checkpoints, "context_id": ids.contexts}
        for row in self._other.query(query):
            ours = {column: maps[column].get(row[column]) for column in maps if row.get(column) is not None}
            if None not in ours.values():
                yield row | ours

    def _measurement(self, theirs: Record) -> int:
        found = list(self._db.query(f"SELECT * FROM measurements WHERE {IDENTITY}", dict(theirs)))
        if not found:
            self._tally.added += 1
            return copy_row(self._db, "measurements", theirs, execution_id=self._execution(theirs["execution_id"]))
        [ours] = found
        for x in _COMPARED:
            if ours[x] is not None and theirs[x] is not None and not pooled.agree(ours[x], theirs[x], TOLERANCE):
                window = "" if ours["window"] is None else f", window {ours['window']}"
                raise Conflict(
                    f"{self._place(ours['checkpoint_id'], ours['context_id'])}, {ours['intervention']} of block"
                    f" {ours['block']}{window} differs in {x} ({ours[x]:.7g} here, {theirs[x]:.7g} there)."
                    " See how far the two differ with bbp compare, and keep one."
                )
        if lacking := [x for x in _OPTIONAL if ours[x] is None and theirs[x] is not None]:  # in an import
            assignments = ", ".join(f"{x} = :{x}" for x in lacking)
            self._db.execute(f"UPDATE measurements SET {assignments} WHERE id = :id", {**theirs, "id": ours["id"]})
        self._tally.shared += 1
        return int(ours["id"])

    def _place(self, checkpoint_id: int, context_id: int) -> str:
        names = self._db.execute(
            """SELECT k.name, t.name, run, domain FROM checkpoints k JOIN trajectories t ON t.id = k.trajectory_id
            JOIN contexts c ON c.id = ? WHERE k.id = ?""",
            [context_id, checkpoint_id],
        ).fetchone()
        return "{} of {} (run {}, {})".format(*names)

    def _execution(self, their_id: int | None) -> int | None:
        if their_id not in self._executions:
            row = one_row(self._other, "executions", id=their_id)
            same = row and one_row(self._db, "executions", **{x: value for x, value in row.items() if x != "id"})
            self._executions[their_id] = same["id"] if same else copy_row(self._db, "executions", row) if row else None
        return self._executions[their_id]

    def _token_values(self, their_id: int, our_id: int) -> None:
        if self._db.execute("SELECT 1 FROM token_values WHERE measurement_id = ?", [our_id]).fetchone():
            return
        row = self._other.execute("SELECT fields, data FROM token_values WHERE measurement_id = ?", [their_id])
        self._db.execute("INSERT INTO token_values VALUES (?, ?, ?)", [our_id, *row.fetchone()])
        # Analyses read these too, and only a change to `measurements` marks them as stale.
        self._db.execute("UPDATE measurements SET block = block WHERE id = ?", [our_id])

    def _check(self, row: Record) -> None:
        """The worse of two passes is kept. A pass replaces a failure, whose rows were never stored."""
        self._db.execute(
            """INSERT INTO checks VALUES (:checkpoint_id, :job, :name, :passed, :value, :bound) ON CONFLICT DO UPDATE
            SET passed = excluded.passed, value = excluded.value, bound = excluded.bound
            WHERE excluded.passed > passed OR (excluded.passed = passed AND excluded.value > value)""",
            dict(row),
        )

    def _failures(self) -> None:
        for row in self._rows("SELECT * FROM failures"):
            if not is_finished(self._db, row["checkpoint_id"], row["job"]):
                self._db.execute(
                    """INSERT INTO failures VALUES (:checkpoint_id, :job, :time, :message) ON CONFLICT DO UPDATE
                    SET time = excluded.time, message = excluded.message WHERE excluded.time > time""",
                    row,
                )
        merged = set(self._ids.checkpoints.values())
        for checkpoint_id, job in self._db.execute("SELECT checkpoint_id, job FROM failures").fetchall():
            if checkpoint_id in merged and is_finished(self._db, checkpoint_id, job):
                self._db.execute("DELETE FROM failures WHERE checkpoint_id = ? AND job = ?", [checkpoint_id, job])

    def _settle_imported(self, context_id: int) -> None:
        pooled.count_windows(self._db, context_id)
        if mismatch := pooled.find_mismatch(self._db, context_id):
            raise Conflict(
                f"at block {mismatch.block} of {self._place(mismatch.checkpoint_id, context_id)}, {mismatch.problem}."
                " See how far the two differ with bbp compare, and keep one."
            )
