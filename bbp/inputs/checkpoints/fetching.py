"""Getting a checkpoint's weights onto the disk, and off it again."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.sizes import format_size
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.addresses import is_local
from bbp.inputs.checkpoints.contents import Contents
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.checkpoints.stale import with_own_weights

SPARE_DISK = 1_000_000_000  # what fetching ahead must leave, for the database among others


def free_disk() -> int:
    root = hub.cache_root()
    return shutil.disk_usage(next(x for x in (root, *root.parents) if x.exists())).free


class Fetcher:
    """Downloads checkpoints' weights, and with `delete` removes them again.

    Weights that are to be deleted go to a folder of bbp's own, so that nothing else is harmed. A base model goes to the
    hub's cache all the same, since every adapter of a run needs it.
    """

    def __init__(self, *, delete: bool) -> None:
        self._delete = delete
        self._next: str | None = None  # what was last fetched ahead
        self._is_abandoned = False

    def fetch(self, snapshot: Snapshot, *, spare: int = 0) -> Contents:
        of_base = snapshot.base and with_own_weights(snapshot.base)
        base = Contents(of_base, _download(of_base, None, spare)) if of_base else None
        folder = self._own_folder(snapshot.address) / snapshot.commit if self._delete and snapshot.commit else None
        own = with_own_weights(snapshot, folder)
        return Contents(own, _download(own, folder, spare), base)

    def fetch_ahead(self, snapshot: Snapshot) -> Contents:
        """Fetch from another thread, while an earlier checkpoint is measured."""
        self._next = snapshot.address
        try:
            return self.fetch(snapshot, spare=SPARE_DISK)
        finally:
            if self._is_abandoned:
                self.release(snapshot.address)

    def abandon(self) -> None:
        """Release what was fetched ahead, without waiting for it, because the sweep has stopped."""
        self._is_abandoned = True
        if self._next:
            self.release(self._next)

    def release(self, address: str) -> None:
        if self._delete and not is_local(address):
            shutil.rmtree(self._own_folder(address), ignore_errors=True)
            with suppress(OSError):
                self._own_folder(address).parent.rmdir()

    def _own_folder(self, address: str) -> Path:
        return hub.cache_root() / ".bbp-downloads" / hashlib.sha256(address.encode()).hexdigest()[:16]


def _download(snapshot: Snapshot, into: Path | None, spare: int) -> dict[str, Path]:
    names = snapshot.weight_names()
    if not (listing := snapshot.listing):
        return {name: snapshot.files.path_of(name) for name in names}
    arrived = sum((into / name).stat().st_size for name in names if into and (into / name).exists())
    needed = max(0, (snapshot.bytes_to_fetch() or 0) - arrived)
    if needed and needed + spare > free_disk():
        raise CheckpointError(
            f"{snapshot.address} needs {format_size(needed)} of disk and {format_size(free_disk())} is free."
            " Free some space, set HF_HOME to a larger disk, or pass --delete-downloads."
        )
    return {name: hub.download(listing, name, into=into) for name in names}
