"""The ways to open a database: to work in it, to add another file's rows to it, or to read a copy at leisure."""

import math
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from bbp.core.errors import BbpError
from bbp.store.connection import (
    StoreError,
    connected,
    job_lock,
    require_recent_sqlite,
    snapshot,
    temporary_database,
    transaction,
    unusable,
)
from bbp.store.migrations import APPLICATION_ID, FORMAT_VERSION, create_schema, format_of, migrate

__all__ = ["Database", "StoreError", "job_lock", "snapshot", "transaction"]  # so that callers need only this module

StoredRow = Mapping[str, Any]

_MAGIC = b"SQLite format 3\0"
_PLACE = "trajectory, run, domain, stage, step"
_ORDERS = {
    "profiles": f"ORDER BY {_PLACE}, block",
    "window_counts": f"ORDER BY {_PLACE}, block, window",
    "responses": f"ORDER BY {_PLACE}, intervention, setting, partner, block, dropped",
    "results": "",
}


@contextmanager
def open_database(
    path: Path, *, create: bool = False, read_only: bool = False, copy: bool = False, patience: float = math.inf
) -> Iterator[Database]:
    """Open a bbp database, refusing any other file. SQLite's failures become `StoreError`.

    An earlier format is migrated: in place, or in a temporary copy if the file is not to be written.
    With `copy` it is always such a copy, so that no writer has to wait however long it is read.
    `patience` is the seconds to wait for another program's lock.
    """
    if not create and not path.exists():
        raise StoreError(f"No database at {path}. Run bbp eval or bbp import first, or name one with --db.")
    with connected(path, create=create, patience=patience) as db:
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = ON")  # or deleted rows stay readable in the file
        if create and _is_blank(db):
            create_schema(db)
        if _is_blank(db):
            raise StoreError(f"{path} is empty. Run bbp eval or bbp import first.")
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise unusable(path, "SQLITE_NOTADB")
        if (version := format_of(db.conn)) > FORMAT_VERSION:
            raise StoreError(
                f"{path} was written by a newer bbp (format {version}; this one reads {FORMAT_VERSION}). Upgrade bbp."
            )
        if version < FORMAT_VERSION and not (read_only or copy):
            _migrate_if_writable(db)
        if copy or format_of(db.conn) < FORMAT_VERSION:
            with _current_copy(db) as copied:
                yield copied
        else:
            db.execute(f"PRAGMA query_only = {read_only}")
            yield db


def _migrate_if_writable(db: Database) -> None:
    try:
        with transaction(db):
            migrate(db.conn)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")):
            raise


@contextmanager
def _current_copy(db: Database) -> Iterator[Database]:
    with temporary_database() as copy:
        with snapshot(db):
            db.conn.backup(copy.conn)
        with transaction(copy):
            migrate(copy.conn)
        copy.execute("PRAGMA query_only = ON")  # a write to the copy would be lost
        yield copy


def holds_data(path: Path) -> bool:
    """Say whether there is a database to read, and not just the empty file that an interrupted creation leaves."""
    require_recent_sqlite()
    if not path.exists():
        return False
    with connected(path, create=False, patience=math.inf) as db:
        return not _is_blank(db)  # reading rolls back a journal, which may empty the file


def _is_blank(db: Database) -> bool:
    return bool(db.execute("PRAGMA page_count").fetchone()[0] == 0)


def is_database(path: Path) -> bool:
    """Say whether the file is an SQLite database, of bbp or of any other program."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def refuse_database(path: Path) -> None:
    """Refuse an output file that is a database or its journal."""
    if is_database(path) or is_database(Path(str(path.resolve()).removesuffix("-journal"))):
        raise BbpError(f"Writing {path} would overwrite a database. Change --out; the one to read goes after --db.")


def require_other(path: Path) -> None:
    """Refuse a file that was named as a second database, and is none."""
    if not is_database(path):
        raise BbpError(f"No database at {path}. Check the name; a CSV file needs bbp import.")


@contextmanager
def receiving(path: Path) -> Iterator[Database]:
    """Open a database for one transaction. It is created if need be, and then removed again on a failure."""
    with job_lock(path):
        existed = path.exists()
        try:
            with open_database(path, create=True) as db, transaction(db):
                yield db
        except BaseException:
            if not existed:
                for suffix in ("", "-journal"):  # a full disk leaves the journal too
                    Path(f"{path.resolve()}{suffix}").unlink(missing_ok=True)
            raise


def view_columns(db: Database, view: str) -> list[str]:
    return [column[0] for column in db.execute(f"SELECT * FROM {view} LIMIT 0").description]


def view_rows(db: Database, view: str, **equal: str | int) -> Iterator[dict[str, Any]]:
    """Yield a view's rows in training order, or only those whose columns have the values in `equal`."""
    where = " AND ".join(f"{column} = :{column}" for column in equal) or "1"
    return db.query(f"SELECT * FROM {view} WHERE {where} {_ORDERS[view]}", equal)


def insert(db: Database, table: str, row: StoredRow) -> int:
    """Insert a row and return its id. sqlite-utils' insert reads the table's schema each time, which is slow."""
    statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return db.execute(statement, list(row.values())).lastrowid or 0


def copy_row(db: Database, table: str, row: StoredRow, **changes: Any) -> int:
    """Insert a row from another database, with some columns changed, and return its new id."""
    return insert(db, table, {column: value for column, value in {**row, **changes}.items() if column != "id"})


def update(db: Database, table: str, row_id: int, changes: StoredRow) -> None:
    """Set columns of one row. sqlite-utils' update is slow by the row, for the same reason as its insert."""
    assignments = ", ".join(f"{column} = ?" for column in changes)
    db.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", [*changes.values(), row_id])


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
