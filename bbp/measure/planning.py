"""Settling a run's name, checkpoints and dtype before any weight is loaded, and registering it in the database."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.interventions import Condition, conditions_of
from bbp.core.settings import Evaluation, Resources
from bbp.core.shapes import Shape
from bbp.core.steps import Place
from bbp.core.windows import Windows
from bbp.inputs.checkpoints.addresses import address_of, is_local
from bbp.inputs.checkpoints.checksums import Hasher
from bbp.inputs.checkpoints.contents import Contents
from bbp.inputs.checkpoints.formats.weight_files import weight_sets
from bbp.inputs.checkpoints.order import Source, choose_checkpoints, matching
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.checkpoints.sources import default_trajectory, demo_seed, find_checkpoints
from bbp.measure import format_1
from bbp.measure.checkpoints import CheckpointLoader, describe_checkpoint, shape_at
from bbp.measure.naming import find_renamed, require_same_run
from bbp.store import catalog
from bbp.store.database import Database, holds_data, open_database, snapshot, transaction

log = logging.getLogger(__name__)


@dataclass
class RunInDatabase:
    """What the database already knows of a run."""

    trajectory: catalog.Trajectory | None = None
    contexts: dict[str, catalog.Context] = field(default_factory=dict)
    checkpoints: dict[str, catalog.Checkpoint] = field(default_factory=dict)
    measured_domains: set[str] = field(default_factory=set)

    @property
    def is_measured(self) -> bool:
        return bool(self.measured_domains)


def _read_stored(path: Path, name: str, run: str) -> RunInDatabase:
    if holds_data(path):
        with open_database(path, read_only=True) as db, snapshot(db):
            for trajectory in catalog.trajectories(db, name):
                checkpoints = {x.name: x for x in catalog.checkpoints(db, trajectory, run)}
                measured = catalog.measured_domains(db, trajectory)
                return RunInDatabase(trajectory, catalog.contexts(db, trajectory), checkpoints, measured)
    return RunInDatabase()


def _measured_from_files(checkpoints: Iterable[catalog.Checkpoint]) -> list[catalog.Checkpoint]:
    return [checkpoint for checkpoint in checkpoints if checkpoint.is_measured and checkpoint.source]


class Plan:
    """What is to be measured of one training run. Making a plan writes nothing, and a finished run's needs no torch.

    `name` is the trajectory's, and `sources` are the chosen checkpoints in training order. `places` says where each
    lies in that order, and covers the stored checkpoints too. `evaluation` has the stored dtype, unless another was
    asked for.
    """

    def __init__(self, path: Path, evaluation: Evaluation, resources: Resources) -> None:
        self.evaluation, self.resources = evaluation, resources
        self.checksums: dict[str, tuple[str, str]] = {}  # of the files that planning has read
        is_choosing = evaluation.match is not None or evaluation.count is not None or bool(evaluation.exclude)
        sources = find_checkpoints(evaluation.sources, with_branches=is_choosing, evaluation=evaluation)
        self.found = [source.name for source in sources]  # before --match and --exclude
        sources = matching(sources, evaluation.match, evaluation.exclude)
        self.name, self.was_moved = evaluation.trajectory or default_trajectory(evaluation.sources[0]), False
        self.stored = _read_stored(path, self.name, evaluation.run)
        if len(sources) == 1 and sources[0].name != (own := Path(address := sources[0].address).stem):
            earlier = _read_stored(path, evaluation.trajectory or own, evaluation.run)
            if format_1.was_named_after_itself(address, earlier.checkpoints.values()):
                self.name, self.stored, sources = evaluation.trajectory or own, earlier, [Source(own, address)]
        if evaluation.trajectory is None:
            sources = self._settle_name(path, sources)
        self._settle_dtype()
        typed = {address_of(argument) for argument in evaluation.sources if demo_seed(argument) is None}
        addresses = {name: x.source for name, x in self.stored.checkpoints.items() if x.source}
        taken = self._places_taken(sources)
        self.sources, self.places = choose_checkpoints(sources, taken, addresses, evaluation, typed)

    def _settle_name(self, path: Path, sources: list[Source]) -> list[Source]:
        """Check that the default name stands for this run, or find the name that it had before it was moved."""
        run = self.evaluation.run
        if self.stored.trajectory and self.stored.is_measured:
            if demo_seed(self.evaluation.sources[0]) is None:
                require_same_run(
                    (self.stored.trajectory, _measured_from_files(self.stored.checkpoints.values())), sources
                )
        elif holds_data(path):
            dtype = self.evaluation.dtype if "dtype" in self.evaluation.explicit else None
            with open_database(path, read_only=True) as db, snapshot(db):
                others = [x for x in catalog.trajectories(db) if dtype in (None, x.dtype)]
                known = [(x, _measured_from_files(catalog.checkpoints(db, x, run))) for x in others]
                self.checksums = catalog.cached_checksums(db)
            if renamed := find_renamed(known, sources, self._checksum):
                trajectory, sources = renamed
                self.name, self.was_moved = trajectory.name, True
                self.stored = _read_stored(path, self.name, run)
        return sources

    def _checksum(self, source: Source) -> str:
        return Hasher(self.checksums).fingerprint(Contents.of(self.describe(source))).weights

    def _settle_dtype(self) -> None:
        old = self.stored.trajectory
        if old is None or not self.stored.is_measured or old.dtype == self.evaluation.dtype:
            return
        if old.dtype is None or "dtype" in self.evaluation.explicit:
            raise BbpError(catalog.trajectory_conflict(old, old.blocks, self.evaluation.dtype))
        log.info(f"Going on in {old.dtype}, as {old.name} was measured so far.")
        self.evaluation = replace(self.evaluation, dtype=old.dtype)

    def _places_taken(self, sources: Sequence[Source]) -> dict[str, Place]:
        """Give the places that stored checkpoints keep.

        One that was never measured keeps its place only while it is asked for, and only if its name gives none.
        """
        listed = {source.name: source for source in sources}
        places = {}
        for name, checkpoint in self.stored.checkpoints.items():
            source, place = listed.get(name), checkpoint.place
            if checkpoint.is_measured or (source and not (source.is_numbered and place.placement == "name")):
                places[name] = format_1.place_with_role(place, source)
        return places

    def describe(self, source: Source) -> Snapshot:
        stored = self.stored.checkpoints.get(source.name)
        run = self.stored.checkpoints.values()
        return describe_checkpoint(source.address, stored, run, self.evaluation, self.resources)

    def snapshots(self, errors: list[CheckpointError]) -> Iterator[Snapshot]:
        """List the files of each checkpoint in turn. A broken one is left out, and its error added to `errors`."""
        for source in self.sources:
            try:
                yield self.describe(source)
            except CheckpointError as error:
                errors.append(error)

    @cached_property
    def model(self) -> tuple[Shape, str]:
        """The model's shape, and the address of the first sound checkpoint, which speaks for all."""
        from bbp.engine.hardware.devices import choose_device

        choose_device(self.resources.device)
        errors: list[CheckpointError] = []
        for listed in self.snapshots(errors):
            try:
                shape = shape_at(listed, self.resources)
                if not listed.listing or not weight_sets(listed.files):  # else fetching chooses among them
                    listed.weight_names()
            except CheckpointError as error:
                errors.append(error)
                continue
            if shape.blocks < 3:
                raise BbpError(f"{listed.address} has {shape.blocks} blocks. A profile needs at least three.")
            return shape, listed.address
        raise errors[0]

    @property
    def blocks(self) -> int:
        if self.stored.trajectory and self.stored.is_measured:
            return self.stored.trajectory.blocks  # each checkpoint is held to this as it loads
        return self.model[0].blocks

    @property
    def image_blocks(self) -> tuple[int, ...]:
        """The blocks that never run on text."""
        if self.stored.trajectory and self.stored.is_measured:
            return self.stored.trajectory.image_blocks
        return self.model[0].image_blocks

    def conditions(self, blocks: int, image_blocks: Sequence[int]) -> tuple[Condition, ...]:
        return conditions_of(self.evaluation.chosen_interventions(), blocks, image_blocks)

    def register(
        self, db: Database, windows: Mapping[str, tuple[Windows, catalog.Origin]], sources: Sequence[Source]
    ) -> tuple[catalog.Trajectory, list[catalog.Context]]:
        """Enter the run, these sources and each domain's windows, unless something that was measured has changed."""
        evaluation, run, blocks = self.evaluation, self.evaluation.run, self.blocks
        image_blocks = self.image_blocks
        if self.checksums:
            with transaction(db):
                catalog.cache_checksums(db, self.checksums)
        for trajectory in catalog.trajectories(db, self.name):
            loader = CheckpointLoader(db, trajectory, self.resources, evaluation)
            measured = {x.name: x for x in _measured_from_files(catalog.checkpoints(db, trajectory, run))}
            for source in sources:
                if source.name in measured:
                    _verify_measured(loader, measured[source.name], source.address)
        with transaction(db):
            trajectory = catalog.register_trajectory(
                db, self.name, blocks, evaluation.dtype, evaluation.note, image_blocks
            )
            contexts = [catalog.register_context(db, trajectory, domain, *cut) for domain, cut in windows.items()]
            if self.was_moved:
                catalog.mark_moved(db, trajectory)
            catalog.move_checkpoints(db, trajectory, run, self.places)
            for source in sources:
                catalog.make_room(db, trajectory, run, source.name, source.order)
            for source in sources:
                placement = self.places[source.name].placement
                catalog.register_checkpoint(db, trajectory, run, source.name, source.order, source.address, placement)
        return trajectory, contexts


def _verify_measured(loader: CheckpointLoader, measured: catalog.Checkpoint, address: str) -> None:
    """Check that the files at this address are those that were measured, and note the address if it is new."""
    if address == measured.source and not is_local(address):
        return  # its commit is pinned
    try:
        loader.verify(measured, address)
    except CheckpointError:
        if address != measured.source:  # else the files matter only if there is work for them
            raise
    finally:
        loader.fetcher.release(address)
