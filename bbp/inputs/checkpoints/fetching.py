"""Getting a checkpoint's files onto the disk, the next one's meanwhile, and off it again."""

import hashlib
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.sizes import format_size
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.sources import is_folder
from bbp.inputs.checkpoints.weight_files import choose_weight_files
from bbp.inputs.text.tokenizer import TOKENIZER_FILES

SPARE_DISK = 1_000_000_000  # what fetching ahead must leave, for the database among others


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint's configuration and tokenizer on disk. `listing` is None for a local folder."""

    address: str
    folder: Path
    listing: hub.Listing | None = None

    @property
    def commit(self) -> str | None:
        return self.listing.commit if self.listing else None

    def weight_names(self) -> list[str]:
        if listing := self.listing:
            return choose_weight_files(listing.files, lambda name: hub.download(listing, name), self.address)
        return choose_weight_files([x.name for x in self.folder.iterdir()], self.folder.joinpath, self.address)

    def bytes_to_fetch(self) -> int | None:
        """None if the hub does not say."""
        if not (listing := self.listing):
            return 0
        sizes = [hub.file_size(listing, name) for name in self.weight_names() if not hub.cached_file(listing, name)]
        return None if None in sizes else sum(filter(None, sizes))


def describe(address: str, commit: str | None = None, *, with_code: bool = False, model: bool = True) -> Snapshot:
    """Fetch only the small files. With `model` false, a tokenizer alone will do."""
    if is_folder(address):
        snapshot = Snapshot(address, Path(address))
        names = [name for name in ("config.json", "adapter_config.json") if Path(address, name).exists()]
    else:
        listing = hub.list_revision(address, commit)
        patterns = (
            "config.json",
            "generation_config.json",
            "adapter_config.json",
            *TOKENIZER_FILES,
            *["*.py"] * with_code,
        )
        names = [name for name in listing.files if any(fnmatchcase(name, pattern) for pattern in patterns)]
        paths = [hub.download(listing, name) for name in names]
        snapshot = Snapshot(address, paths[0].parent if paths else Path(address), listing)
    if model and "config.json" not in names:
        if "adapter_config.json" in names:
            snapshot.weight_names()  # which says what to do with an adapter
        if is_folder(address) and not Path(address).exists():
            raise CheckpointError(f"{address} is gone. If it moved, run bbp eval on the new folder with --trajectory.")
        raise CheckpointError(f"{address} has no config.json. Is it a transformers model, and wholly written?")
    return snapshot


def free_disk() -> int:
    root = hub.cache_root()
    return shutil.disk_usage(next(x for x in (root, *root.parents) if x.exists())).free


class Fetcher:
    """With `delete`, weights go to a folder of bbp's own, so that deleting it harms nothing else."""

    def __init__(self, *, delete: bool, with_code: bool) -> None:
        self._delete, self._with_code = delete, with_code
        self._ahead: threading.Thread | None = None
        self._next: str | None = None  # what that thread fetches
        self._is_abandoned = False

    def fetch(self, address: str, commit: str | None) -> tuple[Snapshot, list[Path]]:
        if self._ahead:
            self._ahead.join()
        return self._fetch(address, commit, spare=0)

    def fetch_ahead(self, address: str, commit: str | None) -> None:
        def attempt() -> None:
            with suppress(BbpError, OSError):  # `fetch` tries again, and reports
                self._fetch(address, commit, spare=SPARE_DISK)
            if self._is_abandoned:
                self.release(address)

        if not is_folder(address):
            self._next = address
            # A daemon, so that Ctrl-C need not wait for it.
            self._ahead = threading.Thread(target=attempt, name="bbp-fetch-ahead", daemon=True)
            self._ahead.start()

    def abandon(self) -> None:
        """The sweep has stopped, so what was fetched ahead will not be used. Does not wait for it."""
        self._is_abandoned = True
        if self._next:
            self.release(self._next)

    def release(self, address: str) -> None:
        if self._delete and not is_folder(address):
            shutil.rmtree(self._own_folder(address), ignore_errors=True)
            with suppress(OSError):
                self._own_folder(address).parent.rmdir()

    def _own_folder(self, address: str) -> Path:
        return hub.cache_root() / ".bbp-downloads" / hashlib.sha256(address.encode()).hexdigest()[:16]

    def _fetch(self, address: str, commit: str | None, *, spare: int) -> tuple[Snapshot, list[Path]]:
        snapshot = describe(address, commit, with_code=self._with_code)
        names = snapshot.weight_names()
        if not (listing := snapshot.listing):
            return snapshot, [snapshot.folder / name for name in names]
        own = self._own_folder(address) / listing.commit if self._delete else None
        arrived = sum((own / name).stat().st_size for name in names if own and (own / name).exists())
        needed = max(0, (snapshot.bytes_to_fetch() or 0) - arrived)
        if needed and needed + spare > free_disk():
            raise CheckpointError(
                f"{address} needs {format_size(needed)} of disk and {format_size(free_disk())} is free."
                " Free some space, set HF_HOME to a larger disk, or pass --delete-downloads."
            )
        return snapshot, [hub.download(listing, name, into=own) for name in names]
