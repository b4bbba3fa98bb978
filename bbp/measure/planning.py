"""Settling a run's name, checkpoints and texts before any weight is loaded, and entering it into the database."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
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
from bbp.inputs.checkpoints.formats.weight_files import weight_sets
from bbp.inputs.checkpoints.order import Source, choose_checkpoints, matching
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.checkpoints.sources import default_trajectory, demo_seed, find_checkpoints
from bbp.measure.checkpoints import CheckpointLoader, describe_checkpoint, shape_at
from bbp.measure.domains import domains_of
from bbp.measure.stored import RunInDatabase, find_renamed, read_stored, require_same_run
from bbp.store import catalog
from bbp.store.database import Database, transaction

log = logging.getLogger(__name__)


class Plan:
    """What is to be measured of one training run: what was asked for, merged with what is stored.

    Making a plan reads the database once and writes nothing, and a finished run's needs no torch. `name` is the
    trajectory's, `sources` are the chosen checkpoints in training order, and `domains` the texts and tasks. `places`
    says where each checkpoint lies in that order, and covers the stored ones too. `evaluation` has the stored dtype,
    unless another was asked for.
    """

    def __init__(self, path: Path, evaluation: Evaluation, resources: Resources) -> None:
        self.evaluation = evaluation
        self.resources = resources
        is_choosing = evaluation.match is not None or evaluation.count is not None or bool(evaluation.exclude)
        sources = find_checkpoints(evaluation.sources, with_branches=is_choosing, evaluation=evaluation)
        self.found = [source.name for source in sources]  # before --match and --exclude
        sources = matching(sources, evaluation.match, evaluation.exclude)

        name = evaluation.trajectory or default_trajectory(evaluation.sources[0])
        is_folders_name = evaluation.trajectory is None and demo_seed(evaluation.sources[0]) is None
        self.stored, others, self._checksums = read_stored(path, name, evaluation.run, may_be_renamed=is_folders_name)
        if is_folders_name:
            require_same_run(self.stored, sources)
        if "dtype" in evaluation.explicit:
            others = [x for x in others if x.trajectory and x.trajectory.dtype == evaluation.dtype]
        if renamed := find_renamed(others, sources, self._checksum):
            self.stored, sources = renamed
        self._was_moved = bool(renamed)
        self.name = self.stored.name

        self.evaluation = _with_stored_dtype(evaluation, self.stored.trajectory)
        self.domains = domains_of(self.evaluation, self.stored)
        typed = {address_of(argument) for argument in evaluation.sources if demo_seed(argument) is None}
        addresses = {name: x.source for name, x in self.stored.checkpoints.items() if x.source}
        taken = _places_taken(self.stored, sources)
        self.sources, self.places = choose_checkpoints(sources, taken, addresses, evaluation, typed)

    def _checksum(self, source: Source) -> str:
        return Hasher(self._checksums).fingerprint(self.describe(source)).weights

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
    def layout(self) -> Shape | catalog.Trajectory:
        """What tells the number of `blocks`, and the `image_blocks`. Each checkpoint is held to those as it loads."""
        return self.stored.trajectory or self.model[0]

    def conditions(self, blocks: int, image_blocks: Sequence[int]) -> tuple[Condition, ...]:
        return conditions_of(self.evaluation.chosen_interventions(), blocks, image_blocks)

    def register(
        self, db: Database, windows: Mapping[str, tuple[Windows, catalog.Origin]], sources: Sequence[Source]
    ) -> tuple[catalog.Trajectory, list[catalog.Context]]:
        """Enter the run, these sources and each domain's windows, unless something that was measured has changed."""
        evaluation = self.evaluation
        run = evaluation.run
        layout = self.layout
        with transaction(db):
            catalog.cache_checksums(db, self._checksums)
        if self.stored.trajectory:
            loader = CheckpointLoader(db, self.stored.trajectory, self.resources, evaluation)
            measured = {x.name: x for x in self.stored.from_files}
            for source in sources:
                if source.name in measured:
                    _verify_measured(loader, measured[source.name], source.address)
        with transaction(db):
            trajectory = catalog.register_trajectory(
                db, self.name, layout.blocks, evaluation.dtype, evaluation.note, layout.image_blocks
            )
            contexts = [catalog.register_context(db, trajectory, domain, *cut) for domain, cut in windows.items()]
            if self._was_moved:
                catalog.mark_moved(db, trajectory)
            catalog.move_checkpoints(db, trajectory, run, self.places)
            for source in sources:
                catalog.make_room(db, trajectory, run, source.name, source.order)
            for source in sources:
                placement = self.places[source.name].placement
                catalog.register_checkpoint(db, trajectory, run, source.name, source.order, source.address, placement)
        return trajectory, contexts


def _with_stored_dtype(evaluation: Evaluation, stored: catalog.Trajectory | None) -> Evaluation:
    if stored is None or stored.dtype == evaluation.dtype:
        return evaluation
    if stored.dtype is None or "dtype" in evaluation.explicit:
        raise BbpError(catalog.trajectory_conflict(stored, stored.blocks, evaluation.dtype))
    log.info(f"Going on in {stored.dtype}, as {stored.name} was measured so far.")
    return replace(evaluation, dtype=stored.dtype)


def _places_taken(stored: RunInDatabase, sources: Sequence[Source]) -> dict[str, Place]:
    """Give the places that stored checkpoints keep, with any role, such as final, that their sources have.

    One that was never measured keeps its place only while it is asked for, and only if its name gives none.
    """
    listed = {source.name: source for source in sources}
    places = {}
    for name, checkpoint in stored.checkpoints.items():
        source = listed.get(name)
        is_by_name = checkpoint.place.placement == "name"
        if checkpoint.is_measured or (source and not (source.is_numbered and is_by_name)):
            role = source.role if source and is_by_name else None
            places[name] = checkpoint.place._replace(placement=role) if role else checkpoint.place
    return places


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
