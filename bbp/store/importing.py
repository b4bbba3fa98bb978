"""Importing a file's rows: they are written to a temporary database, which is checked and then merged."""

import json
import logging
import sqlite3
from collections.abc import Iterable
from functools import cache
from itertools import count
from operator import itemgetter
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.core.imported import VALUE_COLUMNS, ImportedRow
from bbp.store import catalog
from bbp.store.connection import temporary_database
from bbp.store.database import Database, insert, receiving, transaction
from bbp.store.merge import Conflict, Merger, Tally
from bbp.store.migrations import create_schema

log = logging.getLogger(__name__)

TOLERANCE = 1e-6  # a spreadsheet saves the digits that it shows

_COLUMNS = ("block", "window", *VALUE_COLUMNS)
_NAMED = """measurements m JOIN checkpoints k ON k.id = checkpoint_id JOIN contexts c ON c.id = context_id
    JOIN trajectories t ON t.id = k.trajectory_id"""


def import_rows(path: Path, rows: Iterable[ImportedRow], source: str, note: str | None) -> dict[str, Tally]:
    """Add all the rows of the file called `source` or none, and say what became of each trajectory's."""
    with temporary_database() as scratch:
        create_schema(scratch)
        with transaction(scratch):
            _write(scratch, rows, source)
        _require_whole_profiles(scratch, source)
        with receiving(path) as db:
            for theirs in scratch.query("SELECT name, blocks FROM trajectories ORDER BY id"):
                catalog.register_trajectory(db, theirs["name"], theirs["blocks"], None, note)
            try:
                tallies = Merger(db, scratch, VALUE_COLUMNS, TOLERANCE).run(set())
            except Conflict as conflict:
                raise BbpError(
                    f"Nothing was imported from {source}: {conflict}. Correct the file, or use another --trajectory"
                    " or --db."
                ) from None
            for name in tallies:
                _warn_of_gaps(db, name)
    return tallies


def _write(scratch: Database, rows: Iterable[ImportedRow], source: str) -> None:
    """Fill an empty database. Each measurement's id is its line, so that a later check can name that."""

    @cache
    def id_of(table: str, **columns: str | int) -> int:
        return insert(scratch, table, columns)

    values = itemgetter(*_COLUMNS)
    add = f"""INSERT INTO measurements (intervention, id, checkpoint_id, context_id, {", ".join(_COLUMNS)})
        VALUES ('bypass', ?, ?, ?{", ?" * len(_COLUMNS)}) ON CONFLICT DO NOTHING"""
    for row in rows:
        run, stage, step = itemgetter("run", "stage", "step")(row)
        name = row["checkpoint"] or (f"stage{stage}-step{step}" if stage else f"step{step}")
        trajectory = id_of("trajectories", name=row["trajectory"], blocks=3)  # until all rows are seen
        context = id_of("contexts", trajectory_id=trajectory, domain=row["domain"], windows=0)
        try:
            checkpoint = id_of("checkpoints", trajectory_id=trajectory, run=run, name=name, stage=stage, step=step)
        except sqlite3.IntegrityError:
            raise BbpError(
                f"{source}, line {row['line']}: step {step} is checkpoint {name!r}, but an earlier row of run {run!r}"
                " has that step with another name, or that name with another step. Correct one, or use another run."
            ) from None
        if not scratch.conn.execute(add, (row["line"], checkpoint, context, *values(row))).rowcount:
            twin = "SELECT id FROM measurements WHERE (checkpoint_id, context_id, block, window) IS (?, ?, ?, ?)"
            [first] = scratch.execute(twin, [checkpoint, context, row["block"], row["window"]]).fetchone()
            raise BbpError(
                f"{source}, line {row['line']}: a duplicate of line {first}. Remove one, or give it its own run or"
                " window."
            )
    scratch.execute(
        f"UPDATE trajectories SET blocks = (SELECT max(block) + 2 FROM {_NAMED} WHERE t.id = trajectories.id)"
    )


def _require_whole_profiles(scratch: Database, source: str) -> None:
    """Refuse rows unless each window has every block, all bypassed on the same number of positions."""
    for line, trajectory, run, domain, step, window, highest, blocks, fewest, most in scratch.execute(
        f"""SELECT min(m.id), t.name, run, domain, step, window, blocks - 2, json_group_array(block),
            min(positions), max(positions)
        FROM {_NAMED} GROUP BY k.id, c.id, window
        HAVING count(*) < blocks - 2 OR min(positions) < max(positions) ORDER BY count(*), 1 LIMIT 1"""
    ):
        of_window = "" if window is None else f", window {window}"
        where = f"{source}, line {line}: {trajectory!r} (run {run!r}, domain {domain!r}, step {step}{of_window})"
        if fewest < most:
            raise BbpError(f"{where} has {fewest} positions at one block and {most} at another. Correct the count.")
        present = set(json.loads(blocks))
        lacking = next(block for block in count(1) if block not in present)
        raise BbpError(
            f"{where} lacks block {lacking}. It needs every block from 1 to {highest}, the highest in the file,"
            " under exactly these names."
        )


def _warn_of_gaps(db: Database, trajectory: str) -> None:
    """Warn of profiles that lack windows. New windows can leave earlier imports incomplete, so all are counted."""
    gaps = db.execute(
        f"""SELECT k.name, run, count(*), windows, domain FROM {_NAMED} WHERE t.name = ? AND block = 1
        GROUP BY k.id, c.id HAVING count(window) = count(*) AND count(*) < windows ORDER BY run, stage, step""",
        [trajectory],
    ).fetchall()
    if gaps:
        name, run, present, windows, domain = gaps[0]
        log.warning(
            f"{trajectory}: {name} (run {run}) has {present} of the {windows} windows of {domain}."
            f" Incomplete profiles ({len(gaps)}) stay out of the profiles view."
        )
