"""The stored order of a run's checkpoints."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from bbp.core.steps import Place, contradicted_pair, doubtful_pair, with_final_last
from bbp.store import catalog
from bbp.store.database import Database


def move_checkpoints(db: Database, trajectory: catalog.Trajectory, run: str, places: Mapping[str, Place]) -> None:
    """Call this within a transaction. A new stage or step makes the trajectory's results stale."""
    stored = [checkpoint for checkpoint in catalog.checkpoints(db, trajectory, run) if checkpoint.name in places]
    moving = [checkpoint for checkpoint in stored if checkpoint.place.order != places[checkpoint.name].order]
    for checkpoint in moving:  # out of each other's way first, since no two may share a place even for a moment
        db.execute("UPDATE checkpoints SET stage = -id WHERE id = ?", [checkpoint.id])
    for checkpoint in moving:
        order = places[checkpoint.name].order
        catalog.make_room(db, trajectory, run, checkpoint.name, order)
        db.execute("UPDATE checkpoints SET stage = ?, step = ? WHERE id = ?", [*order, checkpoint.id])
    for checkpoint in stored:
        if (placement := places[checkpoint.name].placement) != checkpoint.placement:
            db.execute("UPDATE checkpoints SET placement = ? WHERE id = ?", [placement, checkpoint.id])


def keep_final_last(db: Database, trajectory: catalog.Trajectory) -> None:
    for run, checkpoints in groupby(catalog.checkpoints(db, trajectory), lambda checkpoint: checkpoint.run):
        move_checkpoints(db, trajectory, run, with_final_last({x.name: x.place for x in checkpoints}))


def perturbed_pairs(db: Database, trajectory: catalog.Trajectory, run: str) -> list[tuple[str, str]]:
    """Each with its earlier checkpoint first."""
    return db.execute(
        """SELECT DISTINCT a.name, b.name FROM requests JOIN checkpoints a ON a.id = checkpoint_id
        JOIN checkpoints b ON b.id = partner_id
        WHERE a.trajectory_id = ? AND a.run = ? AND (a.stage, a.step) < (b.stage, b.step) ORDER BY 1, 2""",
        [trajectory.id, run],
    ).fetchall()


def order_warnings(db: Database, trajectory: catalog.Trajectory) -> Iterator[str]:
    """Format 1 sorted names that it had misread, and merging can bring together names that no one has sorted."""
    for run, checkpoints in groupby(catalog.checkpoints(db, trajectory), lambda checkpoint: checkpoint.run):
        names = [x.name for x in checkpoints if x.is_measured and x.place.placement == "name"]
        if pair := doubtful_pair(names):
            first, second = sorted(pair, key=names.index)
            yield (
                f"run {run} has {first} before {second}, but their names do not say which came first in training."
                " Confirm or correct the order with bbp reorder NAME..., which measures nothing again."
            )
        elif pair := contradicted_pair(names):
            yield (
                f"run {run} is in the WRONG ORDER: it has {pair[0]} before {pair[1]}."
                " Correct it with bbp reorder, which measures nothing again."
            )
