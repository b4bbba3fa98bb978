"""Opening a database, transactions, and the lock that keeps two jobs apart."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from bbp.core.errors import BbpError
from bbp.store.migrations import FORMAT_VERSION, format_of, migrate, schema_statements

__all__ = [
    "Database",
    "StoreError",
    "holds_data",
    "insert",
    "job_lock",
    "now",
    "open_database",
    "snapshot",
    "transaction",
]

APPLICATION_ID = int.from_bytes(b"bbp1")
BUSY_SECONDS = 60

_CURES = {
    "SQLITE_FULL": "the disk is full. Free some space and run the same command again",
    "SQLITE_IOERR": "the disk is full or failing. Free some space and run the same command again",
    "SQLITE_BUSY": "another program keeps it locked. Close that and run the same command again",
    "SQLITE_READONLY": "it is read-only. Work on a copy, with --db",
    "SQLITE_CANTOPEN": "it cannot be opened. Check that its folder exists and is writable",
    "SQLITE_NOTADB": "it is not a bbp database. Name another file with --db",
    "SQLITE_CORRUPT": "it is damaged. Restore a copy, or try sqlite3's .recover",
}


class StoreError(BbpError):
    """The database cannot be used, so no other checkpoint or trajectory is worth trying."""


def _unusable(path: Path, kind: str) -> StoreError:
    return StoreError(f"Cannot use {path}: {_CURES[kind]}.")


@contextmanager
def open_database(path: Path, *, create: bool = False, read_only: bool = False) -> Iterator[Database]:
    """Open a bbp database, refusing any other file. SQLite's failures become `StoreError`.

    An earlier format is migrated: in place, or in a temporary copy if the file is not to be written.
    """
    if not create and not path.exists():
        raise StoreError(f"No database at {path}. Run bbp eval or bbp import first, or name one with --db.")
    if path.exists() and path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
        raise _unusable(path, "SQLITE_NOTADB")
    try:
        address = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}"
        with closing(sqlite3.connect(address, uri=True, timeout=BUSY_SECONDS)) as connection:
            db = Database(connection, execute_plugins=False)
            db.execute("PRAGMA foreign_keys = ON")
            if create and _is_blank(db):
                _create_schema(db)
            _check_format(db, path)
            with _in_current_format(db, read_only=read_only) as current:
                yield current
    except sqlite3.Error as error:
        kind = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        if kind not in _CURES:
            raise
        raise _unusable(path, kind) from error


def holds_data(path: Path) -> bool:
    """False for a missing file, and for the empty one that an interrupted creation leaves."""
    if not path.exists():
        return False
    if path.is_file() and Path(f"{path}-journal").exists():
        with open_database(path, create=True):  # rolls back, which may empty the file
            pass
    return path.stat().st_size > 0


def _is_blank(db: Database) -> bool:
    return bool(db.execute("PRAGMA page_count").fetchone()[0] == 0)


def _create_schema(db: Database) -> None:
    with transaction(db):
        if not db.table_names():  # else another process was quicker
            for statement in schema_statements():
                db.conn.execute(statement)
            db.conn.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.conn.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def _in_current_format(db: Database, *, read_only: bool) -> Iterator[Database]:
    if format_of(db.conn) < FORMAT_VERSION and not read_only:
        try:
            with transaction(db):
                migrate(db.conn)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")):
                raise
    if format_of(db.conn) == FORMAT_VERSION:
        db.execute(f"PRAGMA query_only = {read_only}")
        yield db
        return
    with closing(sqlite3.connect("")) as connection:  # SQLite deletes this file when it is closed
        db.conn.backup(connection)
        copy = Database(connection, execute_plugins=False)
        with transaction(copy):
            migrate(connection)
        copy.execute("PRAGMA query_only = ON")  # a write to the copy would be lost
        yield copy


def _check_format(db: Database, path: Path) -> None:
    if _is_blank(db):
        raise StoreError(f"{path} is empty. Run bbp eval or bbp import first.")
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise _unusable(path, "SQLITE_NOTADB")
    version = format_of(db.conn)
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} was written by a newer bbp (format {version}; this one reads {FORMAT_VERSION}). Upgrade bbp."
        )


@contextmanager
def _begun(db: Database, statement: str) -> Iterator[None]:
    if db.conn.in_transaction:
        yield
        return
    try:
        db.conn.execute(statement)
        yield
        db.conn.commit()
    except BaseException:
        db.conn.rollback()
        raise


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    """All or nothing. Takes the write lock first: upgrading a read lock fails without waiting."""
    with _begun(db, "BEGIN IMMEDIATE"):
        yield


@contextmanager
def snapshot(db: Database) -> Iterator[None]:
    """Several reads that see one state. Writers wait meanwhile, so compute outside it."""
    with _begun(db, "BEGIN"):
        yield


@contextmanager
def job_lock(path: Path) -> Iterator[None]:
    """Refuse a second job that adds measurements. The system frees the lock if this one dies."""
    from filelock import FileLock, Timeout

    if not path.resolve().parent.is_dir():  # the lock would create it
        raise _unusable(path, "SQLITE_CANTOPEN")
    lock = FileLock(f"{path.resolve()}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise StoreError(
            f"Another bbp is adding measurements to {path}. Wait for it, or use another --db"
            " and join the two with bbp merge."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def insert(db: Database, table: str, row: Mapping[str, Any]) -> int:
    """The new row's id. sqlite-utils' insert reads the table's schema each time, which is slow by the row."""
    statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return db.execute(statement, list(row.values())).lastrowid or 0


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
