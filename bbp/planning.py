"""Everything about an evaluation that can be settled before a database is written or a weight is read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bbp.errors import BbpError, CheckpointError
from bbp.inputs.fetching import Snapshot, describe
from bbp.inputs.settings import Evaluation, Resources
from bbp.inputs.sources import Source, address_of, default_trajectory, find_checkpoints, in_training_order
from bbp.inputs.text import Text
from bbp.inputs.tokenizer import Tokenizer, has_tokenizer
from bbp.inputs.windows import Windows, cut_windows
from bbp.store import catalog
from bbp.store.database import holds_data, open_database, snapshot
from bbp.vocabulary import Condition, Shape


@dataclass
class Stored:
    """What the database already knows of a run."""

    trajectory: catalog.Trajectory | None = None
    contexts: dict[str, catalog.Context] = field(default_factory=dict)
    checkpoints: dict[str, catalog.Checkpoint] = field(default_factory=dict)
    is_measured: bool = False


def _read_stored(path: Path, name: str, run: str) -> Stored:
    if holds_data(path):
        with open_database(path) as db, snapshot(db):
            for trajectory in catalog.trajectories(db, name):
                checkpoints = {x.name: x for x in catalog.checkpoints(db, trajectory, run)}
                measured = catalog.is_measured(db, trajectory)
                return Stored(trajectory, catalog.contexts(db, trajectory), checkpoints, measured)
    return Stored()


def tokenizer_near(found: Snapshot, *, trust_remote_code: bool) -> Tokenizer | None:
    """A checkpoint's own tokenizer, or else that of the folder it lies in."""
    for folder in [found.folder] if found.listing else [found.folder, found.folder.parent]:
        if has_tokenizer(folder):
            return Tokenizer(found.address if found.listing else str(folder), folder, trust_remote_code)
    return None


def require_fit(shape: Shape, windows: Windows, where: str) -> None:
    """Some models accept too long a window, or too large an id, and give nonsense."""
    if shape.context and windows.length + (windows.bos is not None) > shape.context:
        most = shape.context - (windows.bos is not None)
        raise CheckpointError(
            f"--length {windows.length} is longer than the context of {where}. Use --length {most} or less."
        )
    require_vocabulary(shape, max(int(windows.tokens.max()), windows.bos or 0) + 1, where)


def require_vocabulary(shape: Shape, tokens: int, where: str) -> None:
    if tokens > shape.vocabulary:
        raise CheckpointError(
            f"The tokenizer has at least {tokens:,} tokens, and the embedding of {where} only"
            f" {shape.vocabulary:,}. Name the model's own with --tokenizer."
        )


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

    def _snapshots(self, errors: list[CheckpointError]) -> Iterator[Snapshot]:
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
        for found in self._snapshots(errors):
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

    @cached_property
    def tokenizer(self) -> Tokenizer:
        trust = self.resources.trust_remote_code
        errors: list[CheckpointError] = []
        named = self.evaluation.tokenizer
        candidates: Iterable[Snapshot] = (
            [describe(address_of(named), with_code=trust, model=False)] if named else self._snapshots(errors)
        )
        known = {context.origin.tokenizer_sha256 for context in self.stored.contexts.values()}
        broken = []
        for found in candidates:
            if tokenizer := tokenizer_near(found, trust_remote_code=trust):
                try:
                    if tokenizer.sha256 in known or tokenizer.loaded:  # loading it imports torch
                        return tokenizer
                except CheckpointError as error:
                    broken.append(error)
        if broken or len(errors) == len(self.sources):
            raise (broken or errors)[0]
        raise BbpError(
            f"No tokenizer in {named or self.sources[0].address} or the folder above it."
            " Name one with --tokenizer FOLDER or a hub id."
        )

    def windows(self, texts: Mapping[str, Text]) -> dict[str, tuple[Windows, catalog.Origin]]:
        return {domain: self._stored_windows(domain, text) or self._cut(text) for domain, text in texts.items()}

    def stored_context(self, domain: str) -> catalog.Context | None:
        """The domain's, if its windows were placed as this evaluation asks."""
        context, asked = self.stored.contexts.get(domain), self.evaluation
        placing = context and (context.windows.seeds, context.windows.per_seed, context.windows.length)
        return context if placing == (asked.text_seeds, asked.windows_per_seed, asked.length) else None

    def _stored_windows(self, domain: str, text: Text) -> tuple[Windows, catalog.Origin] | None:
        if context := self.stored_context(domain):
            origin = context.origin
            if (origin.text_sha256, origin.tokenizer_sha256) == (text.sha256, self.tokenizer.sha256):
                return context.windows, origin
        return None

    def _cut(self, text: Text) -> tuple[Windows, catalog.Origin]:
        (shape, where), tokenizer, asked = self.model, self.tokenizer, self.evaluation
        # Added tokens may lie beyond the embedding, as Gemma-3's image token does, if the text has none.
        require_vocabulary(shape, tokenizer.loaded.vocab_size, where)
        ids = tokenizer.encode(text.content)
        windows = cut_windows(
            ids,
            seeds=asked.text_seeds,
            per_seed=asked.windows_per_seed,
            length=asked.length,
            bos=tokenizer.bos,
            name=text.source,
        )
        require_fit(shape, windows, where)
        return windows, catalog.Origin(text.source, text.sha256, len(ids), tokenizer.source, tokenizer.sha256)
