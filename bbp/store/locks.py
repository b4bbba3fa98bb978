"""Waiting for other programs' locks, and keeping two jobs apart."""

import errno
import logging
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bbp.store.failures import StoreError, unusable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

NOTICE_AFTER = 3.0  # seconds
_ATTEMPT = 1.0  # SQLite waits this long by itself, deaf to Ctrl-C
_PAUSE = 0.2  # between attempts, when other readers get their turn
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class PatientConnection(sqlite3.Connection):
    """Tries again while another program holds a lock: for `patience` seconds, or with None for as long as it takes."""

    def __init__(self, path: Path, *, create: bool, patience: float | None) -> None:
        address = f"{path.resolve().as_uri()}?mode={'rwc' if create else 'rw'}"
        super().__init__(address, uri=True, timeout=_ATTEMPT if patience is None else min(_ATTEMPT, patience))
        self._path, self._patience = path, patience

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return self._patiently(partial(super().execute, sql, parameters))

    def commit(self) -> None:
        self._patiently(super().commit)

    def _patiently(self, attempt: Callable[[], Result]) -> Result:
        start, has_told = time.monotonic(), False
        while True:
            try:
                return attempt()
            except sqlite3.OperationalError as error:
                if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise
                require_locks(self._path)  # SQLite reports a missing lock service as a lock that is taken
                waited = time.monotonic() - start
                if self._patience is not None and waited >= self._patience:
                    raise
            if waited >= NOTICE_AFTER and not has_told:
                has_told = True
                log.warning(
                    f"Waiting for another program that is using {self._path}, such as a sqlite3 shell with an"
                    " unfinished query or transaction. bbp goes on as soon as that ends."
                )
            time.sleep(_PAUSE)


def require_locks(path: Path) -> None:
    """Tried on a file beside `path` if possible: closing a file drops all of this process's locks on it."""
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
    lock = FileLock(f"{path.resolve()}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise StoreError(
            f"Another bbp is adding measurements to {path}. Wait for it, or use another --db"
            " and join the two with bbp merge."
        ) from None
    except NotImplementedError:
        raise unusable(path, "no locks") from None
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise unusable(path, "no locks") from None
        if error.errno in (errno.EACCES, errno.EROFS):
            raise unusable(path, "SQLITE_READONLY") from None
        raise
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
