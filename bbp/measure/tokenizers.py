"""Choosing the tokenizer of a run."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from bbp.core.errors import BbpError, CheckpointError
from bbp.inputs.checkpoints.addresses import address_of
from bbp.inputs.checkpoints.snapshots import Snapshot, describe
from bbp.inputs.text.tokenizer import Tokenizer, has_tokenizer
from bbp.measure.planning import Plan


def tokenizer_near(found: Snapshot, *, trust_remote_code: bool) -> Tokenizer | None:
    """A checkpoint's own tokenizer, or else that of the folder it lies in, its config or its base model."""
    for source, folder in found.tokenizer_places:
        if has_tokenizer(folder):
            return Tokenizer(source, folder, trust_remote_code)
    return None


class TokenizerFinder:
    """A tokenizer that the database knows is found without being loaded, since loading one imports torch."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._trust = plan, plan.resources.trust_remote_code
        self._origins = [context.origin for context in plan.stored.contexts.values()]
        self._named: dict[str, Tokenizer] = {}

    def find(self, named: str | None) -> Tokenizer | None:
        """The one named, else the checkpoints' own, else the one that the trajectory's windows were made with."""
        return self.named(named) if named else self.own or self._stored

    def require(self, named: str | None) -> Tokenizer:
        if tokenizer := self.find(named):
            return tokenizer
        raise _absent(self._plan.sources[0].address)

    def named(self, source: str) -> Tokenizer:
        if source not in self._named:
            tokenizer = self._first([describe(address_of(source), with_code=self._trust, model=False)])
            if tokenizer is None:
                raise _absent(source)
            self._named[source] = tokenizer
        return self._named[source]

    @cached_property
    def own(self) -> Tokenizer | None:
        errors: list[CheckpointError] = []
        tokenizer = self._first(self._plan.snapshots(errors))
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
        known, broken = {origin.tokenizer_sha256 for origin in self._origins}, []
        for found in candidates:
            if tokenizer := tokenizer_near(found, trust_remote_code=self._trust):
                try:
                    if tokenizer.sha256 in known or tokenizer.loaded:
                        return tokenizer
                except CheckpointError as error:
                    broken.append(error)
        if broken:
            raise broken[0]
        return None


def _absent(where: str) -> BbpError:
    return BbpError(f"No tokenizer in {where} or the folder above it. Name one with --tokenizer FOLDER or a hub id.")
