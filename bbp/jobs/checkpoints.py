"""From a checkpoint's address to a model in memory: fetching its files, verifying them and loading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, CheckpointError, first_line
from bbp.core.settings import Resources
from bbp.core.shapes import Shape
from bbp.inputs.checkpoints.checksums import file_signature, fingerprint
from bbp.inputs.checkpoints.fetching import Fetcher, Snapshot
from bbp.store import catalog
from bbp.store.database import Database, transaction


def _read_pickle(path: Path) -> Any:
    from bbp.engine.weights import pickled_tensors

    return pickled_tensors(path)


@dataclass(frozen=True)
class Files:
    """A checkpoint on disk, whose checksum is the stored one. `signatures` are from before it was computed."""

    snapshot: Snapshot
    weights: list[Path]
    signatures: dict[Path, str]
    trust_remote_code: bool

    @cached_property
    def outline(self) -> Any:
        """The model, with no memory behind its weights."""
        from bbp.engine import loading

        return loading.outline_model(self.snapshot.folder, trust_remote_code=self.trust_remote_code)

    @property
    def shape(self) -> Shape:
        from bbp.engine import loading

        return loading.shape_of(self.outline)

    @property
    def stored_dtype(self) -> Any:
        """The torch dtype that holds every weight without loss."""
        from bbp.engine import loading

        return loading.stored_dtype(self.weights)

    @contextmanager
    def loaded(self, dtype: str, device: Any, *, stream: bool) -> Iterator[Any]:
        """The transformers model. With `stream`, its blocks are read again whenever they are needed."""
        from bbp.engine import loading

        try:
            module = loading.load_weights(self.outline, self.weights, dtype, device, stream=stream)
            try:
                self.require_unchanged()
                yield module
            finally:
                loading.release_weights(module)
        except OSError:
            self.require_unchanged()  # which names the likely cause
            raise

    def require_unchanged(self) -> None:
        """Whatever was read from the files up to now is what their checksum stands for."""
        for path, signature in self.signatures.items():
            try:
                is_same = file_signature(path) == signature
            except OSError:
                raise FilesChanged(f"{path} was deleted while it was being read.", are_gone=True) from None
            if not is_same:
                raise FilesChanged(f"{path} changed while it was being read. Run the command again.", are_gone=False)


class FilesChanged(CheckpointError):
    def __init__(self, message: str, *, are_gone: bool) -> None:
        super().__init__(message)
        self.are_gone = are_gone


class CheckpointLoader:
    """Gets one trajectory's checkpoints, one at a time."""

    def __init__(self, db: Database, trajectory: catalog.Trajectory, resources: Resources) -> None:
        self.db, self.trajectory, self.resources = db, trajectory, resources
        self.fetcher = Fetcher(delete=resources.delete_downloads, with_code=resources.trust_remote_code)

    def verify(self, checkpoint: catalog.Checkpoint, address: str) -> Files:
        """The checkpoint's files, which must hold what its measurements were made with."""
        try:
            found, weights = self.fetcher.fetch(address, checkpoint.pinned_commit(address))
            signatures = {path: file_signature(path) for path in weights}
            cache = catalog.cached_checksums(self.db)
            content = fingerprint(found.folder, weights, cache, _read_pickle)
        except OSError as error:
            raise CheckpointError(f"Cannot read {address} ({first_line(error)}).") from error
        files = Files(found, weights, signatures, self.resources.trust_remote_code)
        files.require_unchanged()
        with transaction(self.db):
            catalog.cache_checksums(self.db, cache)
            catalog.bind_weights(self.db, checkpoint, content, address, found.commit)
        return files

    @contextmanager
    def opened(
        self, checkpoint: catalog.Checkpoint, address: str, then: tuple[str, str | None] | None = None
    ) -> Iterator[Files]:
        """The verified files, for as long as this lasts. `then` is the address and commit to prepare meanwhile."""
        try:
            files = self.verify(checkpoint, address)
            if then:
                self.fetcher.fetch_ahead(*then)
            yield files
        except BbpError:
            self.fetcher.release(address)
            raise
        self.fetcher.release(address)  # not after Ctrl-C, so that the download is there on resuming
