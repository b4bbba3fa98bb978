"""What the database knows of a run, and which stored run some checkpoints belong to.

A trajectory's default name is a folder's, and folders get renamed, or share a name such as `out` with unrelated ones.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.steps import ROLES, home_of
from bbp.inputs.checkpoints.addresses import is_local
from bbp.inputs.checkpoints.order import Source
from bbp.store import catalog
from bbp.store.catalog import Checkpoint, Context, Trajectory
from bbp.store.database import Database, holds_data, open_database, snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunInDatabase:
    """One run of a stored trajectory. `trajectory` is None unless some run of it has measurements."""

    name: str
    trajectory: Trajectory | None = None
    contexts: dict[str, Context] = field(default_factory=dict)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    measured_domains: set[str] = field(default_factory=set)

    @property
    def from_files(self) -> list[Checkpoint]:
        """The measured checkpoints that came from files."""
        return [x for x in self.checkpoints.values() if x.is_measured and x.source]


def read_stored(
    path: Path, name: str, run: str, *, may_be_renamed: bool
) -> tuple[RunInDatabase, list[RunInDatabase], dict[str, tuple[str, str]]]:
    """Read all that a plan needs from the database, at one moment.

    Give the run under this name, the runs that it may have been before it was renamed, and the known file checksums.
    """
    if not holds_data(path):
        return RunInDatabase(name), [], {}
    with open_database(path, read_only=True) as db, snapshot(db):
        own = next((_read_run(db, x, run) for x in catalog.trajectories(db, name)), RunInDatabase(name))
        others = catalog.trajectories(db) if may_be_renamed and not own.trajectory else []
        return own, [_read_run(db, x, run) for x in others], catalog.cached_checksums(db)


def _read_run(db: Database, trajectory: Trajectory, run: str) -> RunInDatabase:
    checkpoints = {x.name: x for x in catalog.checkpoints(db, trajectory, run)}
    measured = catalog.measured_domains(db, trajectory)
    contexts = catalog.contexts(db, trajectory)
    return RunInDatabase(trajectory.name, trajectory if measured else None, contexts, checkpoints, measured)


def require_same_run(stored: RunInDatabase, sources: Sequence[Source]) -> None:
    """Refuse sources that share nothing with the stored run but the name of their folder."""
    trained = [source for source in sources if source.role != "base"]  # unrelated runs may begin from one model
    homes = _homes(x.source or "" for x in stored.from_files if x.placement != "base")
    if not homes or not trained or homes & _homes(source.address for source in trained):
        return
    if _witness(stored.from_files, trained):  # its weights are checked when the run is entered
        return
    raise BbpError(
        f"Trajectory {stored.name} was measured from {min(homes)}, and nothing shows that"
        f" {home_of(trained[0].address)} is the same training run. If it is, add --trajectory {stored.name}."
        " If not, give it another --trajectory, or another --run if only its seed differs."
    )


def find_renamed(
    others: Iterable[RunInDatabase], sources: Sequence[Source], checksum: Callable[[Source], str]
) -> tuple[RunInDatabase, list[Source]] | None:
    """Find the run that these sources were before their folder was renamed, and give them its names."""
    for stored in others:
        was_moved = stored.trajectory and stored.trajectory.was_moved
        homes = {home_of(x.source or "") for x in stored.from_files if x.placement != "base"}
        has_default_name = was_moved or stored.name in {Path(home).name for home in homes}
        if not has_default_name or not all(map(is_local, homes)):
            continue
        renamed = _under_stored_names(stored.from_files, sources)
        is_known = was_moved and _homes(homes) & _homes([sources[0].address])
        if is_known or _has_moved(stored.from_files, renamed, checksum):
            log.info(f"{home_of(sources[0].address)} holds trajectory {stored.name}, from before it was renamed.")
            return stored, renamed
    return None


def _homes(addresses: Iterable[str]) -> set[str]:
    return {str(Path(home).resolve()) if is_local(home) else home for home in set(map(home_of, addresses))}


def _under_stored_names(stored: Sequence[Checkpoint], sources: Sequence[Source]) -> list[Source]:
    """Give a lone model its stored name. It is called after its folder, so renaming that renames it too."""
    if len(stored) == len(sources) == 1 and sources[0].step is None:
        return [replace(sources[0], name=stored[0].name)]
    return list(sources)


def _witness(stored: Sequence[Checkpoint], sources: Sequence[Source]) -> tuple[Checkpoint, Source] | None:
    """Find a checkpoint on both sides whose weights, if equal, show the two to be one run.

    Runs may share their initial weights, and a fork shares all those from before it branched off.
    """
    listed = {source.name: source for source in sources}
    trained = [x for x in stored if x.placement not in ROLES and (x.step > 0 or len(stored) == len(sources) == 1)]
    shared = [x for x in trained if x.name in listed]
    if not shared:
        return None
    names = {checkpoint.name for checkpoint in stored}
    goes_on = any(x.name not in names and x.order > listed[shared[-1].name].order for x in sources if not x.role)
    if goes_on and shared[-1] != trained[-1]:
        return None
    return shared[-1], listed[shared[-1].name]


def _has_moved(stored: Sequence[Checkpoint], sources: Sequence[Source], checksum: Callable[[Source], str]) -> bool:
    """Say whether the run's files have moved to these sources.

    A copy beside its original does not count, since it may be meant as a trajectory of its own.
    """
    if not (witness := _witness(stored, sources)):
        return False
    old, new = witness
    was = Path(old.source or "")
    if not is_local(new.address) or (was.exists() and (str(was) == new.address or not was.samefile(new.address))):
        return False
    try:
        return checksum(new) == old.weights_sha256
    except (CheckpointError, OSError):  # it is reported when its turn comes
        return False
