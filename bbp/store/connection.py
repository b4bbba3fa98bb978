"""Sharing an SQLite file with other programs: locks, transactions, and failures that the user can cure."""

import errno
import logging
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from sqlite_utils import Database

from bbp.core.errors import BbpError

log = logging.getLogger(__name__)

BUSY_TIMEOUT = 1.0  # seconds
NOTICE_AFTER = 3  # timeouts
WRITE_FAILURES = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_READONLY")
_PAUSE = 0.2  # seconds between timeouts, since a waiting writer keeps new readers out
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_CURES = {
    "SQLITE_FULL": "the disk is full. Free some space and run the same command again",
    "SQLITE_IOERR": "the disk is full or failing. Free some space and run the same command again",
    "SQLITE_BUSY": "another program keeps it locked. Close that and run the same command again",
    "SQLITE_READONLY": "it or its folder is read-only. Work on a copy, with --db",
    "SQLITE_CANTOPEN": "it cannot be opened. Check that its folder exists and is writable",
    "SQLITE_NOTADB": "it is not a bbp database. Name another file",
    "SQLITE_CORRUPT": "it is damaged. Restore a copy, or try sqlite3's .recover",
    "no locks": (
        "its file system has no file locks, which keep a database from being damaged. Keep the database on a local"
        " disk, with --db, and copy it when bbp has finished; or have the file system mounted with locks"
    ),
}


class StoreError(BbpError):
    """The database cannot be used, so no other checkpoint or trajectory is worth trying."""


class JobRunning(StoreError):
    """Another bbp is changing the measurements."""


def unusable(path: Path, kind: str) -> StoreError:
    return StoreError(f"Cannot use {path}: {_CURES[kind]}.")


def require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < (3, 37):  # the first with STRICT tables
        raise StoreError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and bbp's databases need 3.37 or later. Install bbp in"
            " a Python that brings its own SQLite, such as conda's or uv's, or put a newer libsqlite3 on"
            " LD_LIBRARY_PATH."
        )


@contextmanager
def connected(path: Path, *, create: bool, patience: float) -> Iterator[Database]:
    """Connect to an SQLite file, waiting up to `patience` seconds for each lock, and explain its failures."""
    require_recent_sqlite()
    if path.exists() and path.stat().st_size == 1:  # SQLite would take it for empty, and overwrite it
        raise unusable(path, "SQLITE_NOTADB")
    with explaining(path), closing(PatientConnection(path, create=create, patience=patience)) as connection:
        yield Database(connection, execute_plugins=False)


@contextmanager
def explaining(path: Path, names: tuple[str, ...] = ("SQLITE",)) -> Iterator[None]:
    """Turn SQLite's failures that a user can cure into a `StoreError` about `path`, if their names begin like these."""
    try:
        yield
    except sqlite3.Error as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # sqlite-utils has failed to clean up after Ctrl-C
            raise error.__context__ from None
        name = getattr(error, "sqlite_errorname", "")
        is_lock_failure = name.startswith("SQLITE_IOERR") and name.endswith("LOCK")
        kind = "no locks" if is_lock_failure else "_".join(name.split("_")[:2])
        if kind not in _CURES or not name.startswith(names):
            raise
        raise unusable(path, kind) from error


@contextmanager
def temporary_database() -> Iterator[Database]:
    """Yield an empty database in `TMPDIR`, which SQLite deletes when it is closed, and explain a full disk there."""
    require_recent_sqlite()
    try:
        with closing(sqlite3.connect("")) as connection:
            yield Database(connection, execute_plugins=False)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
            raise
        raise StoreError(
            "There is no room for a temporary copy of the rows. Set TMPDIR to a folder with more space."
        ) from error


class PatientConnection(sqlite3.Connection):
    """A connection that repeats a short busy timeout, because SQLite is deaf to Ctrl-C for as long as one lasts."""

    def __init__(self, path: Path, *, create: bool, patience: float) -> None:
        address = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}"
        super().__init__(address, uri=True, timeout=min(BUSY_TIMEOUT, patience))
        self._path = path
        self._patience = patience

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        timeouts = 0
        while True:
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise
                require_locks(self._path)  # SQLite reports a missing lock service as a lock that is taken
                timeouts += 1
                if timeouts * BUSY_TIMEOUT >= self._patience:
                    raise
            if timeouts == NOTICE_AFTER:
                log.warning(
                    f"Waiting for another program that is using {self._path}, such as a sqlite3 shell with an"
                    " unfinished query or transaction. bbp goes on as soon as that ends."
                )
            time.sleep(_PAUSE)


def transaction(db: Database) -> AbstractContextManager[None]:
    """Make the writes in a block all or nothing. Any wait for readers comes first, while nothing is held."""
    return _begun(db, "BEGIN EXCLUSIVE")


@contextmanager
def snapshot(db: Database) -> Iterator[None]:
    """Make the reads in a block see one state. Writers wait meanwhile, so compute outside it."""
    with _begun(db, "BEGIN"):
        db.conn.execute("PRAGMA schema_version").fetchone()  # takes the read lock
        yield


@contextmanager
def _begun(db: Database, statement: str) -> Iterator[None]:
    """Run a block in a new transaction, or in the one that is open already."""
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


def require_locks(path: Path) -> None:
    """Refuse a file system without locks.

    They are tried on a file beside `path` if possible, since closing a file drops all of this process's locks on it.
    """
    if sys.platform == "win32":
        return
    import fcntl

    for probe in (partial(tempfile.TemporaryFile, dir=path.resolve().parent), partial(path.open, "rb")):
        try:
            with probe() as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)
            return
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise unusable(path, "no locks") from None


@contextmanager
def job_lock(path: Path) -> Iterator[None]:
    """Refuse a second job that changes measurements. The system frees the lock if this one dies."""
    from filelock import FileLock, Timeout

    if not path.resolve().parent.is_dir():  # the lock would create it
        raise unusable(path, "SQLITE_CANTOPEN")
    require_locks(path)
    lock = FileLock(f"{path.resolve()}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise JobRunning(
            f"Another bbp is adding measurements to {path}. Wait for it, or use another --db"
            " and join the two with bbp merge."
        ) from None
    except NotImplementedError:
        raise unusable(path, "no locks") from None
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EROFS):
            raise unusable(path, "SQLITE_READONLY") from None
        raise
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
