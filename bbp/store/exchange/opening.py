"""Opening the two ends of a transfer: a database that receives rows, and one that is only read."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.store.database import APPLICATION_ID, Database, job_lock, open_database, snapshot, transaction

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
