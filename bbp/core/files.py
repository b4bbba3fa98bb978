"""Writing files and folders whole or not at all, and the folder for what bbp can fetch or build again."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from bbp.core.errors import BbpError, first_line


@contextmanager
def whole_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is complete. A failure leaves what was there before."""
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        with path.open("wb") as file:
            yield file
        return
    with _draft_of(path) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # a network file system reports a full disk only now
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path.resolve())  # a link goes on pointing at the new file


def write_atomically(path: Path, content: bytes) -> None:
    with whole_file(path) as file:
        file.write(content)


@contextmanager
def whole_folder(path: Path, *, may_appear: bool = False) -> Iterator[Path]:
    """Give an empty folder that becomes `path`, which must be new, once it is complete.

    With `may_appear`, another process may be writing the same content, and the first to finish wins.
    """
    with _draft_of(path) as draft:
        draft.mkdir()
        yield draft
        if not path.exists():  # a rename would silently replace an empty folder
            draft.rename(path)
        elif not may_appear:
            raise FileExistsError(0, "it has appeared meanwhile")


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Give an unused path in a hidden folder beside this one. Only a killed process leaves that folder behind."""
    try:
        parent = path.resolve().parent
        parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".bbp-draft-", dir=parent, ignore_cleanup_errors=True) as folder:
            yield Path(folder, "draft")
    except OSError as error:
        raise BbpError(f"Cannot write {path} ({error.strerror or first_line(error)}). It is left as it was.") from error


def expanded(path: str | Path) -> Path:
    """Put a home folder in place of a leading ~. A name such as ~x.txt, at which pathlib raises, stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    if chosen := os.environ.get("BBP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bbp"
