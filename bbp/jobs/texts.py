"""From a run's texts and tokenizer to its windows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.core.shapes import Shape
from bbp.core.windows import Windows, cut_windows
from bbp.inputs.checkpoints.fetching import Snapshot, describe
from bbp.inputs.checkpoints.sources import address_of
from bbp.inputs.text.reading import Text, name_texts, read_text
from bbp.inputs.text.tokenizer import Tokenizer, has_tokenizer
from bbp.jobs.planning import Plan
from bbp.store import catalog
from bbp.store.measurements import Task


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


def stored_context(plan: Plan, domain: str) -> catalog.Context | None:
    """The domain's, if its windows were placed as this evaluation asks."""
    context, asked = plan.stored.contexts.get(domain), plan.evaluation
    placing = context and (context.windows.seeds, context.windows.per_seed, context.windows.length)
    return context if placing == (asked.text_seeds, asked.windows_per_seed, asked.length) else None


def _halves(text: Text) -> tuple[Text, Text]:
    middle = len(text.content) // 2
    return Text(f"the first half of {text.source}", text.content[:middle]), Text(
        f"the second half of {text.source}", text.content[middle:]
    )


def windows_of_text(
    source: str, tokenizer: Any, vocabulary: int | None, settings: Evaluation
) -> tuple[Windows, catalog.Origin]:
    """For a model in memory: the windows that `bbp eval` would cut with this transformers tokenizer.

    `tokenizer` and `vocabulary`, the size of the model's embedding, are None where the caller has none.
    """
    if tokenizer is None:
        raise BbpError("A text needs a tokenizer. Pass tokenizer=, or give token ids.")
    text, wrapped = (
        read_text(source, fields=settings.text_field, limit=settings.max_text),
        Tokenizer.in_memory(tokenizer),
    )
    ids = wrapped.encode(text.content)
    windows = cut_windows(
        ids,
        seeds=settings.text_seeds,
        per_seed=settings.windows_per_seed,
        length=settings.length,
        bos=wrapped.bos,
        name=text.source,
    )
    return windows, catalog.Origin(text.source, text.sha256, len(ids), wrapped.source, wrapped.sha256)


class TextReader:
    """Reads each text once: runs share their texts, and standard input cannot be read again."""

    def __init__(self) -> None:
        self._read = cache(read_text)

    def read(self, evaluation: Evaluation) -> dict[str, Text]:
        """By domain."""
        options: dict[str, Any] = {"fields": evaluation.text_field, "limit": evaluation.max_text}
        return {domain: self._read(source, **options) for domain, source in name_texts(evaluation.texts).items()}

    def check(self, evaluation: Evaluation) -> None:
        """Refuse a missing or unreadable text before any slow work."""
        self.read(evaluation)


class WindowCutter:
    """Gives the stored windows where nothing has changed, which needs neither torch nor tokenizing."""

    def __init__(self, plan: Plan, reader: TextReader) -> None:
        self._plan, self._texts = plan, reader.read(plan.evaluation)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        trust = self._plan.resources.trust_remote_code
        errors: list[CheckpointError] = []
        named = self._plan.evaluation.tokenizer
        candidates: Iterable[Snapshot] = (
            [describe(address_of(named), with_code=trust, model=False)] if named else self._plan.snapshots(errors)
        )
        known = {context.origin.tokenizer_sha256 for context in self._plan.stored.contexts.values()}
        broken = []
        for found in candidates:
            if tokenizer := tokenizer_near(found, trust_remote_code=trust):
                try:
                    if tokenizer.sha256 in known or tokenizer.loaded:  # loading it imports torch
                        return tokenizer
                except CheckpointError as error:
                    broken.append(error)
        if broken or len(errors) == len(self._plan.sources):
            raise (broken or errors)[0]
        raise BbpError(
            f"No tokenizer in {named or self._plan.sources[0].address} or the folder above it."
            " Name one with --tokenizer FOLDER or a hub id."
        )

    def windows(self) -> dict[str, tuple[Windows, catalog.Origin]]:
        """By domain."""
        return self._windows_of(self._texts)

    def halves(self) -> dict[str, tuple[Windows, catalog.Origin]]:
        """For pruning: DOMAIN-selection from the first half of each text, then DOMAIN-report from the second."""
        halves = {}
        for domain, text in self._texts.items():
            halves[f"{domain}-selection"], halves[f"{domain}-report"] = _halves(text)
        return self._windows_of(halves)

    def first_half_ids(self, domain: str) -> Sequence[int]:
        """All the tokens that the windows of DOMAIN-selection were cut from."""
        return self.tokenizer.encode(_halves(self._texts[domain])[0].content)

    def _windows_of(self, texts: Mapping[str, Text]) -> dict[str, tuple[Windows, catalog.Origin]]:
        return {domain: self._stored_windows(domain, text) or self._cut(text) for domain, text in texts.items()}

    def _stored_windows(self, domain: str, text: Text) -> tuple[Windows, catalog.Origin] | None:
        if context := stored_context(self._plan, domain):
            origin = context.origin
            if (origin.text_sha256, origin.tokenizer_sha256) == (text.sha256, self.tokenizer.sha256):
                return context.windows, origin
        return None

    def _cut(self, text: Text) -> tuple[Windows, catalog.Origin]:
        (shape, where), tokenizer, asked = self._plan.model, self.tokenizer, self._plan.evaluation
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

    def require_same_tokens(self, snapshot: Snapshot, tasks: Sequence[Task]) -> None:
        """The windows' ids must mean to this checkpoint what they meant to the tokenizer that made them."""
        own = tokenizer_near(snapshot, trust_remote_code=self._plan.resources.trust_remote_code)
        if self._plan.evaluation.tokenizer or own is None or own.sha256 == self.tokenizer.sha256:
            return
        ids = np.unique(np.concatenate([task.context.windows.tokens.ravel() for task in tasks])).tolist()
        if own.loaded.convert_ids_to_tokens(ids) != self.tokenizer.loaded.convert_ids_to_tokens(ids):
            raise CheckpointError(
                f"Its tokenizer differs from that of {self.tokenizer.source}, and one trajectory shares its token ids."
                " Give it its own --trajectory."
            )
