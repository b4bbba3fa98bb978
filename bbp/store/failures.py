"""Why a database cannot be used, and what to do about it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bbp.core.errors import BbpError

OLDEST_SQLITE = (3, 37)  # the first with STRICT tables

_CURES = {
    "SQLITE_FULL": "the disk is full. Free some space and run the same command again",
    "SQLITE_IOERR": "the disk is full or failing. Free some space and run the same command again",
    "SQLITE_BUSY": "another program keeps it locked. Close that and run the same command again",
    "SQLITE_READONLY": "it or its folder is read-only. Work on a copy, with --db",
    "SQLITE_CANTOPEN": "it cannot be opened. Check that its folder exists and is writable",
    "SQLITE_NOTADB": "it is not a bbp database. Name another file with --db",
    "SQLITE_CORRUPT": "it is damaged. Restore a copy, or try sqlite3's .recover",
    "no locks": (
        "its file system has no file locks, which keep a database from being damaged. Keep the database on a local"
        " disk, with --db, and copy it when bbp has finished; or have the file system mounted with locks"
    ),
}


class StoreError(BbpError):
    """The database cannot be used, so no other checkpoint or trajectory is worth trying."""


def unusable(path: Path, kind: str) -> StoreError:
    return StoreError(f"Cannot use {path}: {_CURES[kind]}.")


def require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        found, needed = (".".join(map(str, x)) for x in (sqlite3.sqlite_version_info, OLDEST_SQLITE))
        raise StoreError(
            f"This Python uses SQLite {found}, and bbp's databases need {needed} or later. Install bbp in a Python"
            " that brings its own SQLite, such as conda's or uv's, or put a newer libsqlite3 on LD_LIBRARY_PATH."
        )


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """SQLite's failures that a user can cure become `StoreError`."""
    try:
        yield
    except sqlite3.Error as error:
        name = getattr(error, "sqlite_errorname", "")
        is_lock_failure = name.startswith("SQLITE_IOERR") and name.endswith("LOCK")
        kind = "no locks" if is_lock_failure else "_".join(name.split("_")[:2])
        if kind not in _CURES:
            raise
        raise unusable(path, kind) from error


@contextmanager
def copying() -> Iterator[None]:
    """Around writes to SQLite's temporary files, which lie on another disk than the database."""
    try:
        yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") not in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
            raise
        raise StoreError(
            "There is no room for a temporary copy of the database's rows. Set TMPDIR to a folder with more space."
        ) from error
