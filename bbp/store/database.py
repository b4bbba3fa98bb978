"""Opening a database, and transactions."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from bbp.core.errors import BbpError
from bbp.store.failures import StoreError, copying, explained, require_recent_sqlite, unusable
from bbp.store.locks import PatientConnection, job_lock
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


@contextmanager
def open_database(
    path: Path, *, create: bool = False, read_only: bool = False, patience: float | None = None
) -> Iterator[Database]:
    """Open a bbp database, refusing any other file. SQLite's failures become `StoreError`.

    An earlier format is migrated: in place, or in a temporary copy if the file is not to be written.
    `patience` is the seconds to wait for another program's lock. With None, there is a notice and no limit.
    """
    if not create and not path.exists():
        raise StoreError(f"No database at {path}. Run bbp eval or bbp import first, or name one with --db.")
    with _connected(path, create=create, patience=patience) as db:
        db.execute("PRAGMA foreign_keys = ON")
        if create and _is_blank(db):
            _create_schema(db)
        _check_format(db, path)
        with _in_current_format(db, read_only=read_only) as current:
            yield current


@contextmanager
def _connected(path: Path, *, create: bool, patience: float | None) -> Iterator[Database]:
    require_recent_sqlite()
    if path.exists() and path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
        raise unusable(path, "SQLITE_NOTADB")
    with explained(path), closing(PatientConnection(path, create=create, patience=patience)) as connection:
        yield Database(connection, execute_plugins=False)


def holds_data(path: Path, *, patience: float | None = None) -> bool:
    """False for a missing file, and for the empty one that an interrupted creation leaves."""
    require_recent_sqlite()
    if not path.exists():
        return False
    if path.is_file() and Path(f"{path.resolve()}-journal").exists():
        with _connected(path, create=False, patience=patience) as db:
            return not _is_blank(db)  # reading rolls back, which may empty the file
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
        copy = Database(connection, execute_plugins=False)
        with copying():
            with snapshot(db):
                db.conn.backup(connection)
            with transaction(copy):
                migrate(connection)
        copy.execute("PRAGMA query_only = ON")  # a write to the copy would be lost
        yield copy


def _check_format(db: Database, path: Path) -> None:
    if _is_blank(db):
        raise StoreError(f"{path} is empty. Run bbp eval or bbp import first.")
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise unusable(path, "SQLITE_NOTADB")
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
    """All or nothing. Any wait for readers comes first, where nothing is held that others could be waiting for."""
    with _begun(db, "BEGIN EXCLUSIVE"):
        yield


@contextmanager
def snapshot(db: Database) -> Iterator[None]:
    """Several reads that see one state. Writers wait meanwhile, so compute outside it."""
    with _begun(db, "BEGIN"):
        db.conn.execute("PRAGMA schema_version").fetchone()  # takes the read lock
        yield


def insert(db: Database, table: str, row: Mapping[str, Any]) -> int:
    """The new row's id. sqlite-utils' insert reads the table's schema each time, which is slow by the row."""
    statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
    return db.execute(statement, list(row.values())).lastrowid or 0


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


_MAGIC = b"SQLite format 3\0"
_WRITE_FAILURES = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_READONLY")


def _header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(100)


def is_database(path: Path) -> bool:
    """Of bbp or of any other program."""
    return _header(path).startswith(_MAGIC)


def refuse_database(path: Path) -> None:
    if is_database(path) or is_database(Path(str(path.resolve()).removesuffix("-journal"))):
        raise BbpError(f"Writing {path} would overwrite a database. Change --out; the one to read goes after --db.")


@contextmanager
def receiving(path: Path) -> Iterator[Database]:
    """One transaction, on a database that is created if need be and then removed again on a failure."""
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


def require_other(path: Path) -> None:
    if not path.exists():
        raise BbpError(f"No database at {path}. Check the name.")
    header = _header(path)
    if not header.startswith(_MAGIC) or header[68:72] != APPLICATION_ID.to_bytes(4):
        raise BbpError(f"{path} is not a bbp database. Leave it out; for a CSV file, use bbp import.")


@contextmanager
def reading(path: Path) -> Iterator[Database]:
    """One state of a database that cannot be written through this connection."""
    with open_database(path, read_only=True) as db, snapshot(db):
        try:
            yield db
            return
        except sqlite3.Error as error:
            if not getattr(error, "sqlite_errorname", "").startswith(_WRITE_FAILURES):
                raise
            failure = error
    raise failure  # the receiving database's, so it must not be reported under this one's name
