"""Getting a checkpoint's files onto the disk, and verifying that they hold the weights that were measured before."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import Shape
from bbp.core.steps import step_in_name
from bbp.core.threads import in_background
from bbp.core.weights import Weights
from bbp.inputs.checkpoints.addresses import Companions
from bbp.inputs.checkpoints.checksums import Hasher, add_checksums
from bbp.inputs.checkpoints.contents import Contents
from bbp.inputs.checkpoints.fetching import Fetcher
from bbp.inputs.checkpoints.snapshots import Snapshot, describe, naming_read_errors
from bbp.inputs.checkpoints.stale import require_one_model
from bbp.store import catalog
from bbp.store.catalog import Checkpoint
from bbp.store.database import Database, transaction


def describe_checkpoint(
    address: str,
    stored: Checkpoint | None,
    run: Iterable[Checkpoint],
    evaluation: Evaluation | None,
    resources: Resources,
) -> Snapshot:
    """List a checkpoint's files, with the base model and the config that go with them.

    `stored` is the checkpoint's own record, and `run` has the records of its run. What the user has not named is taken
    from the checkpoint's own measurement, or else from the latest of the run's.
    """
    named = Companions.given(evaluation)
    if stored and stored.is_measured and stored.source == address:
        companions = named.with_stored(stored.companions, [])
    else:  # those that never led to a measurement may have been a mistake
        others = dict.fromkeys(x.companions for x in reversed(list(run)) if x.is_measured and x.companions)
        companions = named.with_stored(None, list(others))
    commit = stored.pinned_commit(address) if stored else None
    return describe(address, commit, companions=companions, with_code=resources.trust_remote_code)


def outline_at(snapshot: Snapshot, resources: Resources, *, whole: bool = False) -> Any:
    """Build the checkpoint's model with no memory behind its weights. For an adapter, that is the base model."""
    from bbp.engine.loading.pretrained import outline_model

    path = snapshot.folder if snapshot.config.name == "config.json" else snapshot.config
    return outline_model(path, trust_remote_code=resources.trust_remote_code, whole=whole)


def shape_at(snapshot: Snapshot, resources: Resources) -> Shape:
    """Find the sizes of the checkpoint's model. Of all weights, only an adapter's are fetched for that."""
    from bbp.engine.loading.pretrained import shape_of

    with naming_read_errors(snapshot.address):
        return shape_of(outline_at(snapshot, resources), snapshot.adapter)


class CheckpointFiles:
    """A checkpoint whose files are on the disk. No weight is read until the model is loaded."""

    def __init__(self, contents: Contents, resources: Resources) -> None:
        self.contents = contents
        self.snapshot = contents.snapshot
        self._resources = resources

    @cached_property
    def outline(self) -> Any:
        """The model, with no memory behind its weights."""
        return outline_at(self.snapshot, self._resources)

    @cached_property
    def weights(self) -> Weights:
        """Where each tensor lies in the files."""
        with naming_read_errors(self.snapshot.address):
            require_one_model(self.snapshot.model)
            return self.contents.weights()

    @cached_property
    def reading(self) -> str:
        """What is taken from the files, where that is a choice."""
        return self.snapshot.reading(self.weights.tensors)

    @cached_property
    def shape(self) -> Shape:
        from bbp.engine.loading.pretrained import shape_of

        return shape_of(self.outline, self.weights.adapter)

    @cached_property
    def stored_dtype(self) -> Any:
        """The torch dtype that most of the weights have in the files."""
        from bbp.engine.loading.pretrained import stored_dtype

        return stored_dtype(self.weights)

    def require_key_applies(self) -> None:
        key = self.snapshot.companions.weights_key
        if key and not any(tensor.keys[:1] == (key,) for tensor in self.snapshot.tensors.values()):
            raise CheckpointError(
                f"{self.snapshot.address} holds one set of weights, under no key, so --weights-key {key} does not"
                " apply. Leave out that option, with another --run if this one has used it, or else this checkpoint."
            )

    @contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """If the files seem damaged, and have been replaced or deleted meanwhile, report that instead."""
        try:
            yield
        except (CheckpointError, OSError):
            self.contents.require_unchanged()
            raise


class CheckpointLoader:
    """Fetches and verifies the checkpoints of one trajectory. `evaluation` may name a base model and a config."""

    def __init__(
        self,
        db: Database,
        trajectory: catalog.Trajectory,
        resources: Resources,
        evaluation: Evaluation | None = None,
        announced: set[tuple[str, ...]] | None = None,
    ) -> None:
        self.announced = set() if announced is None else announced  # the ways of reading that the user was told of
        self.db = db
        self.trajectory = trajectory
        self.resources = resources
        self._evaluation = evaluation
        self.fetcher = Fetcher(delete=resources.delete_downloads)
        self._checksums = catalog.cached_checksums(db)

    def fetch(self, checkpoint: Checkpoint, address: str) -> CheckpointFiles:
        """Download whatever is not on the disk yet."""
        with naming_read_errors(address):
            return CheckpointFiles(self.fetcher.fetch(self._describer(checkpoint, address)), self.resources)

    def fetch_ahead(self, checkpoint: Checkpoint, address: str) -> None:
        """Start downloading in the background."""
        self.fetcher.fetch_ahead(address, self._describer(checkpoint, address))

    @contextmanager
    def fetched(self, checkpoint: Checkpoint, address: str) -> Iterator[CheckpointFiles]:
        """Fetch the files, and at the end delete them if the user asked for that."""
        try:
            files = self.fetch(checkpoint, address)
            with files.blaming_changes():
                yield files
        except BbpError:
            self.fetcher.release(address)
            raise
        self.fetcher.release(address)  # not after Ctrl-C, so that the download is there on resuming

    def verify(self, checkpoint: Checkpoint, address: str) -> CheckpointFiles:
        """Fetch the files, and verify them as `verifying` does."""
        files = self.fetch(checkpoint, address)
        with files.blaming_changes(), self.verifying(checkpoint, files):
            return files

    @contextmanager
    def verifying(self, checkpoint: Checkpoint, files: CheckpointFiles) -> Iterator[None]:
        """Hash the files while the body loads them, and then store their checksum.

        This raises if the files changed meanwhile, or if the checkpoint was measured with other weights. Nothing else
        may be stored of the checkpoint until it has ended.
        """
        hasher = Hasher(self._checksums)
        snapshot = files.snapshot
        hashing = in_background(partial(hasher.fingerprint, snapshot), "bbp-hash")
        try:
            with naming_read_errors(snapshot.address):
                yield
                fingerprint = hashing.result()
        finally:
            hasher.cancel()
        files.contents.require_unchanged()
        if checkpoint.weights_sha256 == add_checksums(fingerprint.files.values()):
            # Format 1 counted a tied output head too, and no migration can hash the files again.
            fingerprint = replace(fingerprint, weights=checkpoint.weights_sha256)
        if not checkpoint.is_measured:  # else its checksum tells
            companions = replace(snapshot.companions, kind=self._settle_kind(checkpoint, files))
            fingerprint = replace(fingerprint, companions=companions.to_json())
        with transaction(self.db):
            catalog.cache_checksums(self.db, dict(self._checksums))
            catalog.bind_weights(self.db, checkpoint, fingerprint, snapshot.address, snapshot.commit)

    def _settle_kind(self, checkpoint: Checkpoint, files: CheckpointFiles) -> str | None:
        """Give the kind of the checkpoint's weights, which must be the one that was asked for and that its run has.

        The model that a run begins from has only one kind, which serves for all.
        """
        snapshot = files.snapshot
        key = snapshot.companions.weights_key
        kind = snapshot.kind()
        run = catalog.checkpoints(self.db, self.trajectory, checkpoint.run)
        start = run[0].name if run[1:] and (run[0].placement == "base" or step_in_name(run[0].name) is None) else None
        if checkpoint.name == start:
            return kind
        files.require_key_applies()
        for other in (x for x in run if x.is_measured and x.source and x.name != start):
            stored = Companions().with_stored(other.companions, [])
            if stored.kind != kind and not (key and stored.weights_key == key):
                raise CheckpointError(
                    f"bbp would take {kind or 'the trained weights'} of {checkpoint.name}, and took"
                    f" {stored.kind or stored.weights_key or 'the trained weights'} of {other.name}. A run has one"
                    " kind: choose it with --weights-key, under another --run."
                )
        return kind

    def _describer(self, checkpoint: Checkpoint, address: str) -> Callable[[], Snapshot]:
        """Give a function that lists the checkpoint's files. It needs no database, so any thread may call it."""
        is_known = checkpoint.is_measured and checkpoint.source == address  # so that a long finished run is quick
        run = [] if is_known else catalog.checkpoints(self.db, self.trajectory, checkpoint.run)
        return partial(describe_checkpoint, address, checkpoint, run, self._evaluation, self.resources)
