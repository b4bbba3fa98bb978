"""What eval, perturb and prune share: fetching a checkpoint, verifying it, and recording its failure."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from bbp.errors import BbpError, CheckpointError, first_line
from bbp.inputs.checksums import fingerprint
from bbp.inputs.fetching import Fetcher, Snapshot
from bbp.inputs.settings import Resources
from bbp.store import catalog, measurements
from bbp.store.database import Database, transaction
from bbp.store.measurements import Task

if TYPE_CHECKING:
    from bbp.measurer import Measurer


def _read_pickle(path: Path) -> Any:
    from bbp.engine.weights import pickled_tensors

    return pickled_tensors(path)


def progress_bar(total: float, description: str) -> Any:
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
    pause = 0.5 if sys.stderr.isatty() else 30  # a log file gets few lines
    # The margin keeps a sum of fractions from overshooting.
    return tqdm(
        total=total * (1 + 1e-9),
        desc=description,
        bar_format=layout,
        mininterval=pause,
        smoothing=0,
        leave=False,
        miniters=0,
    )


def amount_missing(db: Database, tasks: Sequence[Task]) -> int:
    groups = (group for task in tasks for group in measurements.missing(db, task).items())
    return sum(len(conditions) * len(windows) for conditions, windows in groups)


@dataclass(frozen=True)
class Files:
    snapshot: Snapshot
    weights: list[Path]


class Workshop:
    """One job's work on one trajectory, with one checkpoint in memory at a time."""

    def __init__(self, db: Database, job: str, trajectory: catalog.Trajectory, resources: Resources) -> None:
        self.db, self.job, self.trajectory, self.resources = db, job, trajectory, resources
        self.fetcher = Fetcher(delete=resources.delete_downloads, with_code=resources.trust_remote_code)

    def verify(self, checkpoint: catalog.Checkpoint, address: str) -> Files:
        """The checkpoint's files, which must hold what its measurements were made with."""
        try:
            found, weights = self.fetcher.fetch(address, checkpoint.pinned_commit(address))
            cache = catalog.cached_checksums(self.db)
            content = fingerprint(found.folder, weights, cache, _read_pickle)
        except OSError as error:
            raise CheckpointError(f"Cannot read {address} ({first_line(error)}).") from error
        with transaction(self.db):
            catalog.cache_checksums(self.db, cache)
            catalog.bind_weights(self.db, checkpoint, content, address, found.commit)
        return Files(found, weights)

    @contextmanager
    def loaded(
        self,
        checkpoint: catalog.Checkpoint,
        tasks: Sequence[Task],
        *,
        address: str | None = None,
        then: tuple[str, str | None] | None = None,
    ) -> Iterator["Measurer"]:
        """The checked model, sized for `tasks`. `then` is the address and commit to fetch meanwhile."""
        from bbp.measurer import measuring

        address = address or checkpoint.source or ""
        # Not afterwards: a kill after the last batch would leave it for good.
        measurements.clear_failure(self.db, checkpoint, self.job)
        try:
            files = self.verify(checkpoint, address)
            if then:
                self.fetcher.fetch_ahead(*then)
            with measuring(self, checkpoint, files, tasks) as measurer:
                yield measurer
        except BbpError as error:
            with suppress(Exception):  # the first error is the one to report
                measurements.save_failure(self.db, checkpoint, self.job, str(error))
            self.fetcher.release(address)
            raise
        self.fetcher.release(address)
