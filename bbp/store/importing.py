"""Adding imported rows. Whatever is already there is left exactly as it is."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bbp.core.errors import BbpError
from bbp.core.imported import VALUE_COLUMNS, ImportedRow, ProfileKey
from bbp.store import catalog, pooled
from bbp.store.database import Database, insert, update
from bbp.store.staging import RowsByPlace, StagedFile

log = logging.getLogger(__name__)

TOLERANCE = 1e-6  # a spreadsheet saves the digits that it shows

_VALUES = ", ".join(VALUE_COLUMNS)


@dataclass
class ImportTally:
    """What became of one trajectory's rows."""

    trajectory: str
    added: int = 0
    completed: int = 0  # stored rows that lacked some of the file's values
    unchanged: int = 0


def import_file(db: Database, file: StagedFile, note: str | None) -> list[ImportTally]:
    """Add a file's rows to the database. Call this in a transaction, because a refusal can come after some writes."""
    return [_Importer(db, file, name, note).run() for name in file.highest]


class _Importer:
    """Adds the rows of one trajectory of a file."""

    def __init__(self, db: Database, file: StagedFile, name: str, note: str | None) -> None:
        self._db = db
        self._file = file
        self._tally = ImportTally(name)
        blocks = file.highest[name].block + 2
        dtype = None
        for stored in catalog.trajectories(db, name):
            if stored.blocks == blocks and catalog.is_measured(db, stored):
                dtype = stored.dtype  # its own export may come back, though nothing new may join it
        self._trajectory = catalog.register_trajectory(db, name, blocks, dtype, note)
        checkpoints = catalog.checkpoints(db, self._trajectory)
        self._at_step = {(x.run, x.stage, x.step): (x.id, x.name) for x in checkpoints}
        self._step_of = {(x.run, x.name): x.step for x in checkpoints}
        query = "SELECT domain, id FROM contexts WHERE trajectory_id = ?"
        self._contexts: dict[str, int] = dict(db.execute(query, [self._trajectory.id]).fetchall())

    def run(self) -> ImportTally:
        places = {}
        for profile, line in self._file.first_lines.items():
            if profile.trajectory == self._trajectory.name:
                places[self._checkpoint(profile, line), self._context(profile, line)] = profile
        # Windows come first, so that a pooled row which only repeats them need not be stored.
        with_pooled_rows = []
        for place, profile in places.items():
            rows = self._file.rows_of(profile)
            self._add(place, {key: row for key, row in rows.items() if key[1] is not None}, None)
            if any(window is None for _, window in rows):
                with_pooled_rows.append(place)
        windows = {context_id: self._count_windows(context_id) for context_id in {x for _, x in places}}
        for place in with_pooled_rows:
            rows = {key: row for key, row in self._file.rows_of(places[place]).items() if key[1] is None}
            self._add(place, rows, windows[place[1]])
        if self._tally.added or self._tally.completed:
            for context_id in windows:
                self._require_agreement(context_id, places)
            self._warn_of_gaps(places, windows)
        return self._tally

    def _require_imported(self, line: int) -> None:
        if self._trajectory.dtype is not None:
            raise self._file.fault(
                line,
                f"trajectory {self._trajectory.name} was measured here, and imported rows cannot join it."
                " Use another --trajectory or --db",
            )

    def _checkpoint(self, profile: ProfileKey, line: int) -> int:
        order = (profile.run, profile.stage, profile.step)
        name = profile.checkpoint or (f"stage{profile.stage}-" if profile.stage else "") + f"step{profile.step}"
        if order in self._at_step:
            checkpoint_id, stored = self._at_step[order]
            if profile.checkpoint in (None, stored):
                return checkpoint_id
            problem = f"checkpoint is {name}, but run {profile.run} already has {stored} at step {profile.step}"
        elif (step := self._step_of.get((profile.run, name))) is not None:
            problem = f"run {profile.run} already has checkpoint {name} at another step or stage (step {step})"
        else:
            self._require_imported(line)
            row = {"run": profile.run, "name": name, "stage": profile.stage, "step": profile.step}
            checkpoint_id = insert(self._db, "checkpoints", {"trajectory_id": self._trajectory.id, **row})
            self._at_step[order] = (checkpoint_id, name)
            self._step_of[profile.run, name] = profile.step
            return checkpoint_id
        raise self._file.fault(line, f"{problem}. Correct it, or use another run")

    def _context(self, profile: ProfileKey, line: int) -> int:
        if profile.domain not in self._contexts:
            self._require_imported(line)
            row = {"trajectory_id": self._trajectory.id, "domain": profile.domain, "windows": 0}
            self._contexts[profile.domain] = insert(self._db, "contexts", row)
        return self._contexts[profile.domain]

    def _count_windows(self, context_id: int) -> int:
        if self._trajectory.dtype is None:
            return pooled.count_windows(self._db, context_id)
        return int(self._db.execute("SELECT windows FROM contexts WHERE id = ?", [context_id]).fetchone()[0])

    def _add(self, place: tuple[int, int], rows: RowsByPlace, windows: int | None) -> None:
        """Add one profile's rows. With pooled rows, `windows` is how many windows the domain has."""
        if not rows:
            return
        query = f"""SELECT block, window, id, {_VALUES} FROM measurements
            WHERE checkpoint_id = ? AND context_id = ? AND intervention = 'bypass'"""
        stored = {row[:2]: row[2:] for row in self._db.execute(query, list(place))}
        parts = pooled.pooled_windows(self._db, *place) if windows else {}
        new = []
        for key, row in sorted(rows.items()):
            if key in stored:
                self._complete(stored[key][0], stored[key][1:], row)
            elif key[0] in parts and parts[key[0]]["windows"] == windows and self._repeats(parts[key[0]], row):
                self._tally.unchanged += 1
            else:
                self._require_imported(row.line)
                new.append((*place, *key, *row.values))
        self._db.conn.executemany(
            f"INSERT INTO measurements (intervention, checkpoint_id, context_id, block, window, {_VALUES})"
            f" VALUES ('bypass', ?, ?, ?, ?{', ?' * len(VALUE_COLUMNS)})",
            new,
        )
        self._tally.added += len(new)

    def _repeats(self, parts: Mapping[str, Any], row: ImportedRow) -> bool:
        """Say whether a pooled row says nothing that its windows do not."""
        derived = tuple(parts[column] for column in VALUE_COLUMNS)
        if self._trajectory.dtype is not None:
            return not self._additions(derived, row)
        return all(new is None or new == old for old, new in zip(derived, row.values, strict=True))

    def _additions(self, stored: tuple[Any, ...], row: ImportedRow) -> dict[str, Any]:
        """Return the values that only the file has. Those that both have must agree."""
        if stored == row.values:
            return {}
        additions = {}
        for column, old, new in zip(VALUE_COLUMNS, stored, row.values, strict=True):
            if new is not None and old is None:
                additions[column] = new
            elif new is not None and not pooled.agree(old, new, TOLERANCE):
                raise self._file.fault(
                    row.line,
                    f"{column} is {new}, but the database has {old}. Correct it, or use another --trajectory or --db",
                )
        return additions

    def _complete(self, row_id: int, stored: tuple[Any, ...], row: ImportedRow) -> None:
        if additions := self._additions(stored, row):
            self._require_imported(row.line)
            update(self._db, "measurements", row_id, additions)
            self._tally.completed += 1
        else:
            self._tally.unchanged += 1

    def _require_agreement(self, context_id: int, places: Mapping[tuple[int, int], ProfileKey]) -> None:
        if not (mismatch := pooled.find_mismatch(self._db, context_id)):
            return
        cure = "Correct one of them, or use another --trajectory or --db"
        if profile := places.get((mismatch.checkpoint_id, context_id)):
            rows = self._file.rows_of(profile)
            row = rows.get((mismatch.block, None)) or next(x for key, x in rows.items() if key[0] == mismatch.block)
            raise self._file.fault(row.line, f"at block {mismatch.block} of {profile}, {mismatch.problem}. {cure}")
        raise BbpError(f"At block {mismatch.block} of {self._trajectory.name}, {mismatch.problem}. {cure}.")

    def _warn_of_gaps(self, places: Mapping[tuple[int, int], ProfileKey], windows: Mapping[int, int]) -> None:
        """Warn of profiles that lack windows. New windows can leave earlier imports incomplete, so all are counted."""
        for context_id, domain in {place[1]: profile.domain for place, profile in places.items()}.items():
            gaps = self._db.execute(
                """SELECT k.name, k.run, count(*) FROM checkpoints k JOIN measurements ON checkpoint_id = k.id
                WHERE trajectory_id = ? AND context_id = ? AND block = 1
                GROUP BY k.id HAVING count(window) = count(*) AND count(*) < ? ORDER BY run, stage, step""",
                [self._trajectory.id, context_id, windows[context_id]],
            ).fetchall()
            if gaps:
                name, run, count = gaps[0]
                log.warning(
                    f"{self._trajectory.name}: {name} (run {run}) has {count} of the {windows[context_id]} windows of"
                    f" {domain}. Incomplete profiles ({len(gaps)}) stay out of the profiles view."
                )
