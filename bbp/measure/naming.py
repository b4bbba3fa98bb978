"""Which trajectory a run belongs to when the user has not named one.

The default name is a folder's, and folders get renamed, or share a name such as `out` with unrelated ones.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.steps import ROLES, home_of
from bbp.inputs.checkpoints.addresses import is_local
from bbp.inputs.checkpoints.order import Source
from bbp.store.catalog import Checkpoint, Trajectory

log = logging.getLogger(__name__)

# A trajectory, and the measured checkpoints of its run that came from files.
KnownRun = tuple[Trajectory, list[Checkpoint]]


def require_same_run(known: KnownRun, sources: Sequence[Source]) -> None:
    """Refuse sources that share nothing with the stored run but the name of their folder."""
    trajectory, stored = known
    trained = [source for source in sources if source.role != "base"]  # unrelated runs may begin from one model
    homes = _homes([checkpoint.source or "" for checkpoint in stored if checkpoint.placement != "base"])
    if not homes or not trained or homes & _homes([source.address for source in trained]):
        return
    if _witness(stored, trained):  # its weights are checked when the run is entered
        return
    raise BbpError(
        f"Trajectory {trajectory.name} was measured from {min(homes)}, and nothing shows that"
        f" {home_of(trained[0].address)} is the same training run. If it is, add --trajectory {trajectory.name}."
        " If not, give it another --trajectory, or another --run if only its seed differs."
    )


def find_renamed(
    known: Sequence[KnownRun], sources: Sequence[Source], checksum: Callable[[Source], str]
) -> tuple[Trajectory, list[Source]] | None:
    """Find the trajectory that these sources had before their folder was renamed, and give them its names."""
    for trajectory, stored in known:
        homes = {home_of(x.source or "") for x in stored if x.placement != "base"}
        has_default_name = trajectory.was_moved or trajectory.name in {Path(home).name for home in homes}
        if not has_default_name or not all(map(is_local, homes)):
            continue
        renamed = _under_stored_names(stored, sources)
        is_known = trajectory.was_moved and _homes(list(homes)) & _homes([sources[0].address])
        if is_known or _has_moved(stored, renamed, checksum):
            log.info(f"{home_of(sources[0].address)} holds trajectory {trajectory.name}, from before it was renamed.")
            return trajectory, renamed
    return None


def _homes(addresses: Sequence[str]) -> set[str]:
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
