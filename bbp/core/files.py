"""Writing files and folders whole or not at all, and the folder for what bbp can fetch or build again."""

import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from bbp.core.errors import BbpError, first_line


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is complete. A failure leaves what was there before."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        with _draft_beside(target := path.resolve()) as draft:  # a link goes on pointing at the new file
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())  # a network file system reports a full disk only now
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(path, error) from error


def write_atomically(path: Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


@contextmanager
def whole_folder(path: Path, *, may_appear: bool = False) -> Iterator[Path]:
    """Give an empty folder that becomes `path`, which must be new, once it is complete.

    With `may_appear`, another process may be writing the same content, and the first to finish wins.
    """
    try:
        with _draft_beside(path.absolute()) as draft:
            draft.mkdir()
            yield draft
            if not path.exists():  # a rename would silently replace an empty folder
                draft.rename(path)
            elif not may_appear:
                raise FileExistsError(0, "it has appeared meanwhile")
    except OSError as error:
        raise cannot_write(path, error) from error


def cannot_write(path: Path, error: BaseException) -> BbpError:
    cause = getattr(error, "strerror", None) or first_line(error)
    return BbpError(f"Cannot write {path} ({cause}). It is left as it was.")


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    """Give an unused path beside this one. Its lock tells a draft in progress from one that a killed process left."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_leftovers(path.parent)
    draft = path.with_name(f".bbp-draft-{uuid.uuid4().hex}")
    lock = FileLock(f"{draft}.lock")
    try:
        with suppress(OSError, NotImplementedError):  # some file systems have no locks
            lock.acquire()
        yield draft
    finally:
        _remove(draft)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def _clear_leftovers(folder: Path) -> None:
    from filelock import FileLock

    for draft in folder.glob(".bbp-draft-*"):
        if re.fullmatch(r"\.bbp-draft-[0-9a-f]{32}", draft.name):
            with suppress(OSError, NotImplementedError), FileLock(f"{draft}.lock", blocking=False):
                _remove(draft)
                Path(f"{draft}.lock").unlink()


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


def cache_folder() -> Path:
    if chosen := os.environ.get("BBP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bbp"
