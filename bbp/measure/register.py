"""Entering a run into the database."""

from collections.abc import Mapping, Sequence

from bbp.core.errors import CheckpointError
from bbp.core.windows import Windows
from bbp.inputs.checkpoints.addresses import is_local
from bbp.inputs.checkpoints.order import Source
from bbp.measure.checkpoints import CheckpointLoader
from bbp.measure.planning import Plan
from bbp.store import catalog
from bbp.store.catalog import move_checkpoints
from bbp.store.database import Database, transaction


def register_run(
    db: Database,
    plan: Plan,
    windows: Mapping[str, tuple[Windows, catalog.Origin]],
    sources: Sequence[Source],
) -> tuple[CheckpointLoader, list[catalog.Context], list[catalog.Checkpoint]]:
    """Enter a run into the database, or refuse it whole if anything changed under its measurements."""
    evaluation, blocks = plan.evaluation, plan.blocks
    if plan.checksums:
        with transaction(db):
            catalog.cache_checksums(db, plan.checksums)
    for trajectory in catalog.trajectories(db, plan.name):
        loader = CheckpointLoader(db, trajectory, plan.resources, evaluation)
        stored = {x.name: x for x in catalog.checkpoints(db, trajectory, evaluation.run) if x.is_measured and x.source}
        for source in sources:
            if source.name in stored:
                _require_unchanged(loader, stored[source.name], source.address)
    with transaction(db):
        trajectory = catalog.register_trajectory(db, plan.name, blocks, evaluation.dtype, evaluation.note)
        contexts = [catalog.register_context(db, trajectory, domain, *own) for domain, own in windows.items()]
        if plan.was_moved:
            catalog.mark_moved(db, trajectory)
        move_checkpoints(db, trajectory, evaluation.run, plan.places)
        for source in sources:
            catalog.make_room(db, trajectory, evaluation.run, source.name, source.order)
        checkpoints = [
            catalog.register_checkpoint(
                db, trajectory, evaluation.run, x.name, x.order, x.address, plan.places[x.name].placement
            )
            for x in sources
        ]
    return CheckpointLoader(db, trajectory, plan.resources, evaluation), contexts, checkpoints


def _require_unchanged(loader: CheckpointLoader, measured: catalog.Checkpoint, address: str) -> None:
    if address == measured.source and not is_local(address):
        return  # its commit is pinned
    try:
        loader.verify(measured, address)
    except CheckpointError:
        if address != measured.source:  # else the files matter only if there is work for them
            raise
    finally:
        loader.fetcher.release(address)
