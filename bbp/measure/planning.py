"""Everything about an evaluation that can be settled before a database is written or a weight is read."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.interventions import Condition, conditions_of
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import Shape
from bbp.core.steps import Place
from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.order import Source, choose_checkpoints, matching
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.checkpoints.sources import default_trajectory, demo_seed, find_checkpoints
from bbp.measure.checkpoints import describe_checkpoint, fingerprint_of, shape_at
from bbp.measure.naming import find_renamed, require_same_run
from bbp.store import catalog
from bbp.store.database import holds_data, open_database, snapshot

log = logging.getLogger(__name__)


@dataclass
class Stored:
    """What the database already knows of a run."""

    trajectory: catalog.Trajectory | None = None
    contexts: dict[str, catalog.Context] = field(default_factory=dict)
    checkpoints: dict[str, catalog.Checkpoint] = field(default_factory=dict)
    measured_domains: set[str] = field(default_factory=set)

    @property
    def is_measured(self) -> bool:
        return bool(self.measured_domains)


def _read_stored(path: Path, name: str, run: str) -> Stored:
    if holds_data(path):
        with open_database(path, read_only=True) as db, snapshot(db):
            for trajectory in catalog.trajectories(db, name):
                checkpoints = {x.name: x for x in catalog.checkpoints(db, trajectory, run)}
                measured = catalog.measured_domains(db, trajectory)
                return Stored(trajectory, catalog.contexts(db, trajectory), checkpoints, measured)
    return Stored()


def _measured_from_files(checkpoints: Iterable[catalog.Checkpoint]) -> list[catalog.Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.is_measured and checkpoint.source]


class Plan:
    """One run's checkpoints and windows. A finished run is planned without importing torch.

    `evaluation` has the stored dtype, unless another was asked for. `places` covers the stored checkpoints too.
    """

    def __init__(self, path: Path, evaluation: Evaluation, resources: Resources) -> None:
        self.evaluation, self.resources = evaluation, resources
        self.checksums: dict[str, tuple[str, str]] = {}  # of the files that planning has read
        is_choosing = evaluation.match is not None or evaluation.count is not None or bool(evaluation.exclude)
        found = find_checkpoints(evaluation.sources, with_branches=is_choosing, evaluation=evaluation)
        found = matching(found, evaluation.match, evaluation.exclude)
        self.name, self.was_moved = evaluation.trajectory or default_trajectory(evaluation.sources[0]), False
        self.stored = _read_stored(path, self.name, evaluation.run)
        if evaluation.trajectory is None:
            found = self._settle_name(path, found)
        self._settle_dtype()
        typed = {address_of(argument) for argument in evaluation.sources if demo_seed(argument) is None}
        self.sources, self.places = choose_checkpoints(found, self._places_taken(found), evaluation, typed)

    def _settle_name(self, path: Path, found: list[Source]) -> list[Source]:
        run = self.evaluation.run
        if self.stored.trajectory and self.stored.is_measured:
            if demo_seed(self.evaluation.sources[0]) is None:
                require_same_run(
                    (self.stored.trajectory, _measured_from_files(self.stored.checkpoints.values())), found
                )
        elif holds_data(path):
            dtype = self.evaluation.dtype if "dtype" in self.evaluation.explicit else None
            with open_database(path, read_only=True) as db, snapshot(db):
                others = [x for x in catalog.trajectories(db) if dtype in (None, x.dtype)]
                known = [(x, _measured_from_files(catalog.checkpoints(db, x, run))) for x in others]
                self.checksums = catalog.cached_checksums(db)
            if renamed := find_renamed(known, found, self._checksum):
                trajectory, found = renamed
                self.name, self.was_moved = trajectory.name, True
                self.stored = _read_stored(path, self.name, run)
        return found

    def _checksum(self, source: Source) -> str:
        return fingerprint_of(self.describe(source), self.checksums).weights

    def _settle_dtype(self) -> None:
        old = self.stored.trajectory
        if old is None or not self.stored.is_measured or old.dtype == self.evaluation.dtype:
            return
        if old.dtype is None or "dtype" in self.evaluation.explicit:
            raise BbpError(catalog.trajectory_conflict(old, old.blocks, self.evaluation.dtype))
        log.info(f"Going on in {old.dtype}, as {old.name} was measured so far.")
        self.evaluation = replace(self.evaluation, dtype=old.dtype)

    def _places_taken(self, found: Sequence[Source]) -> dict[str, Place]:
        """One that was never measured holds its place only while it is asked for, and its name does not give it."""
        listed = {source.name: source for source in found}
        places = {}
        for name, checkpoint in self.stored.checkpoints.items():
            source, place = listed.get(name), checkpoint.place
            if checkpoint.is_measured or (source and not (source.is_numbered and place.placement == "name")):
                if source and source.role and place.placement == "name":  # format 1 knew no roles
                    place = place._replace(placement=source.role)
                places[name] = place
        return places

    def describe(self, source: Source) -> Snapshot:
        stored = self.stored.checkpoints.get(source.name)
        run = self.stored.checkpoints.values()
        return describe_checkpoint(source.address, stored, run, self.evaluation, self.resources)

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

        choose_device(self.resources.device)
        errors: list[CheckpointError] = []
        for found in self.snapshots(errors):
            try:
                shape = shape_at(found, self.resources)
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
        return conditions_of(self.evaluation.chosen_interventions(), blocks)
