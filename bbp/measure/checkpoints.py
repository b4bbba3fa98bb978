"""From a checkpoint's address to a model in memory: fetching its files, verifying them and loading them."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from threading import Event
from typing import Any

from bbp.core.errors import BbpError, CheckpointError, first_line
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import Shape
from bbp.core.threads import in_background
from bbp.core.weights import Fingerprint
from bbp.engine import heap
from bbp.inputs.checkpoints.addresses import Companions
from bbp.inputs.checkpoints.checksums import ChecksumCache, Hasher, format_1_checksum
from bbp.inputs.checkpoints.contents import Contents, FilesChanged
from bbp.inputs.checkpoints.fetching import Fetcher
from bbp.inputs.checkpoints.reading import Held, Reading
from bbp.inputs.checkpoints.snapshots import Snapshot, describe
from bbp.store import catalog
from bbp.store.database import Database, transaction

__all__ = ["CheckpointLoader", "Files", "FilesChanged", "describe_checkpoint", "fingerprint_of", "shape_at"]

# Tensors are held in main memory if this many float32 copies of the model fit there:
# the model, the tensors that it is made from, the next checkpoint's, and one for the work.
COPIES_TO_HOLD = 4

_last_outline: dict[bytes, Any] = {}  # by the config, which a run's checkpoints share


def describe_checkpoint(
    address: str,
    stored: catalog.Checkpoint | None,
    run: Iterable[catalog.Checkpoint],
    evaluation: Evaluation | None,
    resources: Resources,
) -> Snapshot:
    """`stored` is the checkpoint's own record, and `run` has those of its run."""
    commit = stored.pinned_commit(address) if stored else None
    companions = _companions(address, stored, _companions_of(run), evaluation)
    return describe(address, commit, companions=companions, with_code=resources.trust_remote_code)


def _companions_of(run: Iterable[catalog.Checkpoint]) -> list[str]:
    """Latest first. One that never led to a measurement may have been a mistake."""
    return list(dict.fromkeys(x.companions for x in reversed(list(run)) if x.is_measured and x.companions))


def _companions(
    address: str, stored: catalog.Checkpoint | None, others: list[str], evaluation: Evaluation | None
) -> Companions:
    given = Companions.given(evaluation.base, evaluation.config) if evaluation else Companions()
    if stored and stored.is_measured and stored.source == address:
        return given.with_stored(stored.companions, [])
    return given.with_stored(None, others)


def fingerprint_of(snapshot: Snapshot, cache: ChecksumCache) -> Fingerprint:
    """What a checkpoint holds, with no database."""
    with _naming_read_errors(snapshot.address):
        return Hasher(cache).fingerprint(Contents.of(snapshot))


def outline_at(snapshot: Snapshot, resources: Resources) -> Any:
    """The model, with no memory behind its weights. It is shared, so leave it as it is."""
    from bbp.engine.loading import outline_model

    path = snapshot.folder if snapshot.config.name == "config.json" else snapshot.config
    if resources.trust_remote_code:  # the code beside the config may differ
        return outline_model(path, trust_remote_code=True)
    with _naming_read_errors(snapshot.address):
        config = snapshot.config.read_bytes()
    if config not in _last_outline:
        _last_outline.clear()
        _last_outline[config] = outline_model(path)
    return _last_outline[config]


def shape_at(snapshot: Snapshot, resources: Resources) -> Shape:
    """Of all weights, only an adapter's are looked at."""
    from bbp.engine.adapters import adapted_shape
    from bbp.engine.loading import shape_of

    outline = outline_at(snapshot, resources)
    if snapshot.base is None:
        return shape_of(outline)
    with _naming_read_errors(snapshot.address):
        adapter = Contents.of(replace(snapshot, base=None)).adapter
    return adapted_shape(shape_of(outline), outline, adapter) if adapter else shape_of(outline)


@contextmanager
def _naming_read_errors(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {address} ({first_line(error)}).") from error


class Files:
    """A checkpoint on disk. Its checksum is computed meanwhile, and `bind` is called with it, once."""

    def __init__(self, reading: Reading, resources: Resources, bind: Callable[[Fingerprint], None]) -> None:
        self.snapshot = reading.contents.snapshot
        self._reading, self._resources, self._bind = reading, resources, bind
        self._is_bound = False
        self.sweep_has_begun = Event()  # the next checkpoint is read from then on

    @cached_property
    def outline(self) -> Any:
        """The model, with no memory behind its weights. For an adapter, it is the base model."""
        return outline_at(self.snapshot, self._resources)

    @cached_property
    def shape(self) -> Shape:
        from bbp.engine.adapters import adapted_shape
        from bbp.engine.loading import shape_of

        with self._naming_changes():
            shape, adapter = shape_of(self.outline), self._reading.contents.adapter
        return adapted_shape(shape, self.outline, adapter) if adapter else shape

    @property
    def stored_dtype(self) -> Any:
        """The torch dtype that holds every weight without loss."""
        from bbp.engine import loading

        return loading.stored_dtype(self._reading.weights())

    @contextmanager
    def loaded(self, dtype: str, device: Any, *, stream: bool) -> Iterator[Any]:
        """The transformers model. With `stream`, its blocks are read again whenever they are needed."""
        from bbp.engine import loading

        with self._naming_changes():
            module = loading.load_weights(self.outline, self._reading.weights(), dtype, device, stream=stream)
        try:
            self.require_unchanged()
            self._reading.release()
            yield module
        except OSError:
            self.require_unchanged()  # which names the likely cause
            raise
        finally:
            loading.release_weights(module)

    def require_unchanged(self) -> None:
        """Whatever was read from the files up to now is what the stored checksum stands for.

        The first call waits for that checksum, and stores it.
        """
        if self._is_bound:
            self._reading.contents.require_unchanged()
            return
        with self._naming_changes():
            found = self._reading.fingerprint.result()
        self._reading.contents.require_unchanged()
        self._bind(found)
        self._is_bound = True

    @contextmanager
    def _naming_changes(self) -> Iterator[None]:
        """A file that seems damaged is more likely to have been replaced meanwhile."""
        try:
            with _naming_read_errors(self.snapshot.address):
                yield
        except CheckpointError:
            self._reading.contents.require_unchanged()
            raise


class CheckpointLoader:
    """Gets one trajectory's checkpoints, one at a time. `evaluation` may name a base model and a config."""

    def __init__(
        self, db: Database, trajectory: catalog.Trajectory, resources: Resources, evaluation: Evaluation | None = None
    ) -> None:
        self.db, self.trajectory, self.resources, self._evaluation = db, trajectory, resources, evaluation
        self.fetcher = Fetcher(delete=resources.delete_downloads)
        self._cache = catalog.cached_checksums(db)
        self._companions: dict[str, list[str]] = {}  # by run
        self._ahead: Future[Reading] | None = None
        self._base: tuple[object, Held] | None = None  # the last base model's signatures and tensors
        self._is_in_series = False

    @contextmanager
    def in_series(self, checkpoints: int) -> Iterator[None]:
        """While this lasts, each checkpoint goes into the memory of the one before, if there is room to keep that."""
        self._is_in_series = checkpoints > 1
        try:
            yield
        finally:
            self._is_in_series = False
            heap.keep_all_freed_memory(False)

    def verify(self, checkpoint: catalog.Checkpoint, address: str) -> Files:
        """The checkpoint's files, which must hold what its measurements were made with."""
        files = self._files(checkpoint, Reading(self._fetch(checkpoint, address), self._cache))
        files.require_unchanged()
        return files

    @contextmanager
    def opened(
        self, checkpoint: catalog.Checkpoint, address: str, then: tuple[str, str | None] | None = None
    ) -> Iterator[Files]:
        """The files, for as long as this lasts. `then` is the address and commit to fetch and hash meanwhile.

        Nothing may be stored of the checkpoint before `Files.require_unchanged` or `Files.loaded` has returned.
        """
        try:
            reading = self._reading(checkpoint, address)
            files = self._files(checkpoint, reading)
            try:
                if self._is_in_series:  # the keeping ends by itself if the heap grows too far
                    heap.keep_all_freed_memory(self._has_room_for(reading.contents, beside=heap.resident_bytes()))
                if then:
                    companions = self._companions_for(None, checkpoint.run, then[0])
                    read_ahead = partial(self._read_ahead, *then, companions, files.sweep_has_begun)
                    self._ahead = in_background(read_ahead, "bbp-fetch-ahead")
                yield files
            finally:
                reading.release()
                files.sweep_has_begun.set()
        except BbpError:
            self.fetcher.release(address)
            raise
        self.fetcher.release(address)  # not after Ctrl-C, so that the download is there on resuming

    def _reading(self, checkpoint: catalog.Checkpoint, address: str) -> Reading:
        ahead, self._ahead, prepared = self._ahead, None, None
        with suppress(Exception):  # it is tried again here, and then reported
            prepared = ahead.result() if ahead else None
        try:
            contents = self._fetch(checkpoint, address)
            if prepared and prepared.contents.is_same_as(contents):
                reading, prepared = prepared, None
                return reading
        finally:
            if prepared:
                prepared.release()
        with _naming_read_errors(address):
            return self._start_reading(contents)

    def _fetch(self, checkpoint: catalog.Checkpoint, address: str) -> Contents:
        companions = self._companions_for(checkpoint, checkpoint.run, address)
        with _naming_read_errors(address):
            return self.fetcher.fetch(self._describe(address, checkpoint.pinned_commit(address), companions))

    def _describe(self, address: str, commit: str | None, companions: Companions) -> Snapshot:
        return describe(address, commit, companions=companions, with_code=self.resources.trust_remote_code)

    def _companions_for(self, checkpoint: catalog.Checkpoint | None, run: str, address: str) -> Companions:
        if run not in self._companions:
            self._companions[run] = _companions_of(catalog.checkpoints(self.db, self.trajectory, run))
        return _companions(address, checkpoint, self._companions[run], self._evaluation)

    def _read_ahead(self, address: str, commit: str | None, companions: Companions, sweep_has_begun: Event) -> Reading:
        contents = self.fetcher.fetch_ahead(self._describe(address, commit, companions))
        sweep_has_begun.wait()  # loading needs the disk and the processors first
        return self._start_reading(contents)

    def _start_reading(self, contents: Contents) -> Reading:
        keeps = self._has_room_for(contents)
        if contents.base is None:
            self._base = None
        elif self._base is None or self._base[0] != contents.base.signatures:
            self._base = contents.base.signatures, Held(keeps=keeps)
        return Reading(contents, self._cache, Held(keeps=keeps), self._base[1] if self._base else None)

    def _has_room_for(self, contents: Contents, *, beside: int = 0) -> bool:
        from bbp.engine import devices

        on_cpu = self.resources.device == "cpu" or devices.choose_device(self.resources.device).type == "cpu"
        if on_cpu and self.resources.max_memory is not None:
            return False  # the sweep is sized to use all of that
        numbers = sum(math.prod(tensor.shape) for tensor in (contents.base or contents).tensors.values())
        return beside + COPIES_TO_HOLD * 4 * numbers <= devices.available_memory(devices.choose_device("cpu"))

    def _files(self, checkpoint: catalog.Checkpoint, reading: Reading) -> Files:
        return Files(reading, self.resources, partial(self._bind, checkpoint, reading.contents.snapshot))

    def _bind(self, checkpoint: catalog.Checkpoint, snapshot: Snapshot, found: Fingerprint) -> None:
        if checkpoint.weights_sha256 == format_1_checksum(found):
            found = replace(found, weights=format_1_checksum(found))
        with transaction(self.db):
            catalog.cache_checksums(self.db, dict(self._cache))
            catalog.bind_weights(self.db, checkpoint, found, snapshot.address, snapshot.commit)
