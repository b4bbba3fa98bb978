"""Choosing the tokenizer of a run."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain

from bbp.core.errors import BbpError, CheckpointError
from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.snapshots import Snapshot, files_at, naming_read_errors
from bbp.inputs.data.tokenizer import CHAT_TEMPLATE, Tokenizer, has_tokenizer
from bbp.measure.planning import Plan


def tokenizer_near(snapshot: Snapshot, *, trust_remote_code: bool) -> Tokenizer | None:
    """Find a checkpoint's own tokenizer, or else that of the folder it lies in, its config or its base model."""
    template = None
    for source, folder in snapshot.tokenizer_places:
        if has_tokenizer(folder):
            return Tokenizer(source, folder, trust_remote_code, template)
        template = template or next(folder.glob(CHAT_TEMPLATE), None)
    return None


class TokenizerFinder:
    """Chooses the tokenizer of a run. One that the database knows is not loaded, since loading imports torch."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._trust = plan.resources.trust_remote_code
        self._origins = [context.origin for context in plan.stored.contexts.values()]
        self._known = {origin.tokenizer_sha256 for origin in self._origins}
        self._named: dict[str, Tokenizer] = {}

    def find(self, named: str | None) -> Tokenizer | None:
        """Give the tokenizer named, else the checkpoints' own, else the one that made the stored windows."""
        return self.named(named) if named else self.of_checkpoints or self._stored

    def require(self, named: str | None) -> Tokenizer:
        if tokenizer := self.find(named):
            return tokenizer
        raise _absent(self._plan.sources[0].address)

    def named(self, source: str) -> Tokenizer:
        if source not in self._named:
            with naming_read_errors(source):
                tokenizer = self._first([files_at(address_of(source), None, self._trust)])
            if tokenizer is None:
                raise _absent(source)
            self._named[source] = tokenizer
        return self._named[source]

    @cached_property
    def of_checkpoints(self) -> Tokenizer | None:
        errors: list[CheckpointError] = []
        snapshots = self._plan.snapshots(errors)
        # Tuning often brings a chat template, so a base model comes last, unless its tokenizer made stored windows.
        if self._plan.sources[0].role == "base" and (base := next(snapshots, None)):
            own = tokenizer_near(base, trust_remote_code=self._trust)
            snapshots = chain([base], snapshots) if own and own.sha256 in self._known else chain(snapshots, [base])
        tokenizer = self._first(snapshots)
        if tokenizer is None and errors and len(errors) == len(self._plan.sources):
            raise errors[0]
        return tokenizer

    @cached_property
    def _stored(self) -> Tokenizer | None:
        for origin in self._origins:
            with suppress(BbpError):  # it has moved, or never had files
                if origin.tokenizer_source and self.named(origin.tokenizer_source).sha256 == origin.tokenizer_sha256:
                    return self.named(origin.tokenizer_source)
        return None

    def _first(self, candidates: Iterable[Snapshot]) -> Tokenizer | None:
        broken = []
        for snapshot in candidates:
            if tokenizer := tokenizer_near(snapshot, trust_remote_code=self._trust):
                try:
                    if tokenizer.sha256 in self._known or tokenizer.loaded:
                        return tokenizer
                except CheckpointError as error:
                    broken.append(error)
        if broken:
            raise broken[0]
        return None


def _absent(where: str) -> BbpError:
    return BbpError(f"No tokenizer in {where} or the folder above it. Name one with --tokenizer FOLDER or a hub id.")
