"""Everything about an evaluation that can be settled before a database is written or a weight is read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.interventions import Condition
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import Shape
from bbp.inputs.checkpoints.fetching import Snapshot, describe
from bbp.inputs.checkpoints.order import Source, in_training_order
from bbp.inputs.checkpoints.sources import default_trajectory, find_checkpoints
from bbp.store import catalog
from bbp.store.database import holds_data, open_database, snapshot


@dataclass
class Stored:
    """What the database already knows of a run."""

    trajectory: catalog.Trajectory | None = None
    contexts: dict[str, catalog.Context] = field(default_factory=dict)
    checkpoints: dict[str, catalog.Checkpoint] = field(default_factory=dict)
    is_measured: bool = False


def _read_stored(path: Path, name: str, run: str) -> Stored:
    if holds_data(path):
        with open_database(path, read_only=True) as db, snapshot(db):
            for trajectory in catalog.trajectories(db, name):
                checkpoints = {x.name: x for x in catalog.checkpoints(db, trajectory, run)}
                measured = catalog.is_measured(db, trajectory)
                return Stored(trajectory, catalog.contexts(db, trajectory), checkpoints, measured)
    return Stored()


class Plan:
    """One run's checkpoints and windows. A finished run is planned without importing torch."""

    def __init__(self, path: Path, evaluation: Evaluation, resources: Resources) -> None:
        self.evaluation, self.resources = evaluation, resources
        found = find_checkpoints(evaluation.sources, match=evaluation.match, count=evaluation.count)
        self.name = evaluation.trajectory or default_trajectory(evaluation.sources[0])
        self.stored = _read_stored(path, self.name, evaluation.run)
        if (old := self.stored.trajectory) and self.stored.is_measured and old.dtype != evaluation.dtype:
            raise BbpError(catalog.trajectory_conflict(old, old.blocks, evaluation.dtype))
        # One that was never measured, and is no longer asked for, gives up its step.
        given, known = {source.name for source in found}, self.stored.checkpoints.values()
        taken = {x.name: (x.stage, x.step) for x in known if x.is_measured or x.name in given}
        self.sources = in_training_order(found, taken)

    def describe(self, source: Source) -> Snapshot:
        stored = self.stored.checkpoints.get(source.name)
        commit = stored.pinned_commit(source.address) if stored else None
        return describe(source.address, commit, with_code=self.resources.trust_remote_code)

    def snapshots(self, errors: list[CheckpointError]) -> Iterator[Snapshot]:
        """One broken checkpoint must not stop the others, so the first that works speaks for all."""
        for source in self.sources:
            try:
                yield self.describe(source)
            except CheckpointError as error:
                errors.append(error)

    @cached_property
    def model(self) -> tuple[Shape, str]:
        """The model's shape, and the checkpoint that told it."""
        from bbp.engine.devices import choose_device
        from bbp.engine.loading import outline_model, shape_of

        choose_device(self.resources.device)
        errors: list[CheckpointError] = []
        for found in self.snapshots(errors):
            try:
                shape = shape_of(outline_model(found.folder, trust_remote_code=self.resources.trust_remote_code))
                found.weight_names()
            except CheckpointError as error:
                errors.append(error)
                continue
            if shape.blocks < 3:
                raise BbpError(f"{found.address} has {shape.blocks} blocks. A profile needs at least three.")
            return shape, found.address
        raise errors[0]

    @property
    def blocks(self) -> int:
        if self.stored.trajectory and self.stored.is_measured:
            return self.stored.trajectory.blocks  # each checkpoint is held to this as it loads
        return self.model[0].blocks

    def conditions(self, blocks: int) -> tuple[Condition, ...]:
        conditions = []
        for intervention in self.evaluation.chosen_interventions():
            if not intervention.blocks(blocks):
                raise BbpError(f"--intervention {intervention} does not fit into {blocks} blocks. Use a shorter span.")
            conditions += intervention.conditions(blocks)
        return tuple(dict.fromkeys(conditions))
