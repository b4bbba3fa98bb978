"""Choosing what to remove from a database, and saying so first: the work behind `bbp forget`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.store import catalog, forgetting
from bbp.store.catalog import Checkpoint, Trajectory
from bbp.store.database import Database, job_lock, open_database, snapshot, transaction

NAMES_SHOWN = 10


@dataclass(frozen=True)
class Selection:
    trajectory: str | None
    run: str | None
    checkpoints: tuple[str, ...]  # names or patterns
    only_failures: bool


def forget(path: Path, selection: Selection, confirm: Callable[[list[str]], None]) -> bool:
    """`confirm` gets sentences that say what will go, and raises to keep it. False if there was nothing to forget."""
    with job_lock(path):  # so that no job changes what was announced
        with open_database(path, read_only=True) as db, snapshot(db):
            chosen = _choose(db, selection)
            describe = _describe_failures if selection.only_failures else _describe_checkpoints
            sentences = [line for trajectory, own in chosen.items() for line in describe(db, trajectory, own)]
        if not sentences:
            return False
        confirm(sentences)
        with open_database(path) as db, transaction(db):
            for trajectory, checkpoints in chosen.items():
                if selection.only_failures:
                    forgetting.delete_failures(db, checkpoints)
                else:
                    forgetting.delete_checkpoints(db, trajectory, checkpoints)
    return True


def _choose(db: Database, selection: Selection) -> dict[Trajectory, list[Checkpoint]]:
    """Measurements go from one trajectory at a time. Failures may be cleared everywhere at once."""
    if selection.only_failures:
        trajectories = catalog.require_trajectories(db, selection.trajectory)
    else:
        trajectories = [catalog.require_one_trajectory(db, selection.trajectory)]
    chosen = {trajectory: catalog.checkpoints(db, trajectory, selection.run) for trajectory in trajectories}
    if selection.run is not None and not any(chosen.values()):
        catalog.require_checkpoints(db, trajectories[0], selection.run)
    for pattern in selection.checkpoints:
        if not any(_fits(checkpoint, [pattern]) for own in chosen.values() for checkpoint in own):
            raise BbpError(f"No checkpoint is like {pattern!r}, so nothing was forgotten. bbp status lists the names.")
    return {
        trajectory: [x for x in own if _fits(x, selection.checkpoints or ["*"])] for trajectory, own in chosen.items()
    }


def _fits(checkpoint: Checkpoint, patterns: Sequence[str]) -> bool:
    return any(checkpoint.name == pattern or fnmatchcase(checkpoint.name, pattern) for pattern in patterns)


def _describe_failures(db: Database, trajectory: Trajectory, checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    for checkpoint in checkpoints:
        for job in forgetting.failed_jobs(db, checkpoint):
            yield f"the failure of {job} at {checkpoint.name} ({trajectory.name}, run {checkpoint.run})"


def _describe_checkpoints(db: Database, trajectory: Trajectory, checkpoints: Sequence[Checkpoint]) -> Iterator[str]:
    if len(checkpoints) == len(catalog.checkpoints(db, trajectory)):
        yield f"all of trajectory {trajectory.name}, with its windows and results"
    for run in dict.fromkeys(checkpoint.run for checkpoint in checkpoints):
        names = [checkpoint.name for checkpoint in checkpoints if checkpoint.run == run]
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        yield f"{', '.join(names[:NAMES_SHOWN])}{more} ({trajectory.name}, run {run})"
    found = forgetting.dependents(db, checkpoints)
    yield f"{found.measurements:,} measurements"
    if found.partners:
        yield f"among those, the perturbations of {', '.join(found.partners)} that were matched to these checkpoints"
    if found.prunings:
        yield "the pruning results of these checkpoints"
