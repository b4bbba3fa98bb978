"""Getting a checkpoint's weights onto the disk, and off it again."""

import hashlib
import shutil
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.sizes import format_size
from bbp.core.threads import in_background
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
        self._ahead: dict[str, Future[Contents]] = {}  # the latest download in the background, by its address

    def fetch(self, describe: Callable[[], Snapshot]) -> Contents:
        """Download the checkpoint that `describe` lists, once the download in the background has ended."""
        wait(self._ahead.values())  # one that has failed is tried again here, and then reported
        return self._fetch(describe(), 0)

    def fetch_ahead(self, address: str, describe: Callable[[], Snapshot]) -> None:
        """Start downloading in the background, while an earlier checkpoint is measured."""
        self._ahead = {address: in_background(lambda: self._fetch(describe(), SPARE_DISK), "bbp-fetch-ahead")}

    def abandon(self) -> None:
        """Release what was fetched ahead, without waiting for it, because the sweep has stopped."""
        for address, download in self._ahead.items():
            self.release(address)
            download.add_done_callback(lambda _: self.release(address))  # noqa: B023 (there is only one)

    def release(self, address: str) -> None:
        if self._delete and not is_local(address):
            shutil.rmtree(_own_folder(address), ignore_errors=True)

    def _fetch(self, snapshot: Snapshot, spare: int) -> Contents:
        base = snapshot.base and _downloaded(snapshot.base, None, spare).snapshot
        folder = _own_folder(snapshot.address) / snapshot.commit if self._delete and snapshot.commit else None
        return _downloaded(replace(snapshot, base=base), folder, spare)


def _own_folder(address: str) -> Path:
    return hub.cache_root() / f".bbp-download-{hashlib.sha256(address.encode()).hexdigest()[:16]}"


def _downloaded(snapshot: Snapshot, into: Path | None, spare: int) -> Contents:
    """Download a checkpoint's own weights into this folder or the hub's cache, if `spare` bytes of disk remain."""
    if not snapshot.listing:
        return Contents.of(snapshot)
    own = with_own_weights(snapshot, into)
    arrived = sum((into / name).stat().st_size for name in own.weight_names() if into and (into / name).exists())
    needed = max(0, (own.bytes_to_fetch() or 0) - arrived)
    if needed and needed + spare > free_disk():
        raise CheckpointError(
            f"{own.address} needs {format_size(needed)} of disk and {format_size(free_disk())} is free."
            " Free some space, set HF_HOME to a larger disk, or pass --delete-downloads."
        )
    files = replace(own.files, path_of=partial(hub.download, snapshot.listing, into=into))
    return Contents.of(replace(own, files=files))
