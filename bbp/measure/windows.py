"""Cutting a text into the windows that are measured, or taking the stored ones where nothing has changed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.core.windows import (
    TokenSequence,
    Windows,
    cut_windows,
    require_fit,
    require_no_bos,
    require_no_padding,
)
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.data.contents import Conversations, Text, TokenIds, require_in_vocabulary
from bbp.inputs.data.corpora import is_corpus
from bbp.inputs.data.harness import is_harness_task
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.reading import LoadedText, is_pipe
from bbp.inputs.data.sampling import TextContent, piece_size
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.inputs.data.tokenizing import tokenize_items
from bbp.measure import format_1
from bbp.measure.planning import Plan
from bbp.measure.texts import (
    READING,
    Domain,
    TextReader,
    TokenizerFinder,
    Usage,
    as_options,
    describe_reading,
    domains,
    read_as,
    text_options,
    tokenizer_near,
)
from bbp.store import catalog

log = logging.getLogger(__name__)

ITEMS_PER_WINDOW = 4  # so many of a task's items choose the blocks to drop, for each window of a text
NEW_NAME = "use a new name: NAME=FILE after --text or --task, --trajectory or --db."

Cut = tuple[Windows, catalog.Origin]  # the windows, and the text and tokenizer that they came from


def windows_of_text(
    reading: LoadedText, tokenizer: Any, vocabulary: int | None, context: int | None, settings: Evaluation
) -> Cut:
    """Cut the windows that `bbp eval` would, for a model in memory and its transformers tokenizer.

    `tokenizer`, and the model's `vocabulary` and `context`, are None where the caller has none.
    """
    reading.announce()
    content, wrapped = reading.opened(vocabulary), None if tokenizer is None else Tokenizer.in_memory(tokenizer)
    return cut(content, reading.fields, wrapped, vocabulary, context, settings)


class WindowCutter:
    """Cuts the windows of one run. Where nothing has changed it gives the stored ones, without torch or tokenizing."""

    def __init__(self, plan: Plan, reader: TextReader) -> None:
        self._plan, self._reader, self._tokenizers = plan, reader, TokenizerFinder(plan)
        self._used: dict[str, Domain] = {}

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizers.require(self._named_tokenizer)

    @property
    def optional_tokenizer(self) -> Tokenizer | None:
        """The run's tokenizer, or None if it has none. Token ids need none."""
        return self._tokenizers.find(self._named_tokenizer)

    @property
    def _named_tokenizer(self) -> str | None:
        return next(iter(self._used.values() or domains(self._plan))).settings.tokenizer

    def windows(self) -> dict[str, Cut]:
        """Give the windows of each domain, by its name."""
        return {domain.name: self.windows_of(domain, None) for domain in domains(self._plan)}

    def usage(self) -> list[Usage]:
        """Say what each domain that was cut makes use of. Stored windows go on without their text being read."""
        return [
            Usage(x.stored.windows.kind) if x.source is None and x.stored else Usage.of(self._reading(x))
            for x in self._used.values()
        ]

    def preview(self, domain: Domain) -> None:
        """Say how a text would be read, or why it cannot be, without tokenizing it all or drawing on a pipe."""
        if domain.source is None or is_pipe(domain.source) or is_corpus(domain.source):
            return
        try:
            content, named = self._content(domain, None, self._plan.model[0].vocabulary), domain.settings.tokenizer
            tokenizer = (self._tokenizers.find if _is_ids(content) else self._tokenizers.require)(named)
            described = describe_reading(content, self._reading(domain).fields, tokenizer)
            self._reader.say_once(f"Reading {content.source} as {described}.")
        except BbpError as error:
            log.warning(str(error))

    def selection_ids(self, domain: Domain) -> Sequence[int]:
        """Give the tokens of the half of a text that pruning chooses on, or an even sample of them if the file is huge.

        Of a task, they are that half of the items with their right answers, end to end.
        """
        shape, limit = self._plan.model[0], domain.settings.max_text
        content = self._content(domain, None, shape.vocabulary).halves()[0]
        if isinstance(content, TokenIds):
            return [token for ids in content.spread(limit, piece_size(limit)) for token in ids.tolist()]
        tokenizer = self._tokenizers.require(domain.settings.tokenizer)
        if isinstance(content, ItemTexts):
            items = tokenize_items(content, tokenizer, shape.context, domain.settings).contents
            return [token for item in items for token in item.sequences[(*item.gold, 0)[0]].tolist()]
        return tokenize(content, tokenizer)

    def windows_of(self, domain: Domain, half: int | None) -> Cut:
        """Give a domain's windows, from all of its text or task, or for pruning from `half` 0 or 1 of it."""
        self._used[domain.name] = domain
        if stored := self._unchanged(domain, half):
            windows, origin = stored.windows, stored.origin
        else:
            windows, origin = self._cut(domain, half)
            self._explain_difference(domain, windows, origin)
            self._reader.say_once(f"Reading {origin.text_source} as {read_as(origin)}.")
        self._announce(domain, origin)
        return windows, origin

    def _reading(self, domain: Domain) -> LoadedText:
        source = domain.source
        if source is None:
            assert domain.stored
            source = domain.stored.origin.text_source
            if not (
                is_corpus(source)
                or (domain.is_task and is_harness_task(source))
                or (Path(source).is_absolute() and not is_pipe(source))
            ):
                old = as_options(domain.changed) or f"another tokenizer ({domain.stored.origin.tokenizer_source})"
                raise BbpError(
                    f"Domain {domain.name} of {self._plan.name} was stored with {old}, and its text ({source}) cannot"
                    f" be read again. Go back to that, or give the text with --text {domain.name}=TEXT."
                )
        reading = self._reader.read(source, domain.settings, domain.is_task)
        reading.announce()
        return reading

    def _content(self, domain: Domain, half: int | None, vocabulary: int | None) -> TextContent | ItemTexts:
        try:
            content = self._reading(domain).opened(vocabulary)
        except BbpError as error:
            if domain.source and domain.stored and not read_as(domain.stored.origin):
                raise BbpError(f"{error} Or leave out --text, to go on with what an earlier bbp read of it.") from None
            raise
        content = content if half is None else content.halves()[half]
        if half == 0 and isinstance(content, ItemTexts):
            windows = domain.settings.windows_per_seed * len(domain.settings.text_seeds)
            return replace(content, rows=content.rows[: ITEMS_PER_WINDOW * windows])
        return content

    def _unchanged(self, domain: Domain, half: int | None) -> catalog.Context | None:
        """Give the stored context, if its text, its tokenizer and its settings are those asked for now."""
        if not (stored := domain.placed_alike):
            return None
        if stored.windows.kind == "text" and domain.settings.opening_token(stored.windows.bos) != stored.windows.bos:
            return None
        if domain.source is None:
            # Where a setting was not stored, only reading the text again shows whether it changed.
            unknown = set(READING) & domain.settings.explicit if format_1.lacks_text_settings(stored) else set()
            is_same = not domain.changed and not unknown
        else:
            content = self._content(domain, half, None)
            is_same = content.sha256 == stored.origin.text_sha256
            if is_same and isinstance(content, TokenIds):  # the checksum of a huge file covers only parts of it
                windows = place_windows(content, domain.settings, stored.windows.bos, content.source)
                is_same = windows.sha256 == stored.windows.sha256
        return stored if is_same and self._has_same_tokenizer(domain, stored.origin) else None

    def _has_same_tokenizer(self, domain: Domain, origin: catalog.Origin) -> bool:
        named = self._plan.evaluation.tokenizer
        if not named and (domain.settings.tokenizer or not origin.tokenizer_sha256):
            return True  # the stored choice holds: the one that was named then, or none
        tokenizer = self._tokenizers.named(named) if named else self._tokenizers.of_checkpoints
        if tokenizer is None or tokenizer.sha256 == origin.tokenizer_sha256:
            return True
        return domain.source is None and tokenizer.vocabulary_sha256 == origin.tokenizer_sha256  # it was in memory

    def _cut(self, domain: Domain, half: int | None) -> Cut:
        self._content(domain, half, None)  # so that its faults show before the model's, which take longer to find
        (shape, where), named = self._plan.model, domain.settings.tokenizer
        content = self._content(domain, half, shape.vocabulary)
        if _is_ids(content):
            tokenizer = self._tokenizers.find(named)
        else:
            tokenizer = self._tokenizers.require(named)
            # Added tokens may lie beyond the embedding, as Gemma-3's image token does, if the text has none.
            if (tokens := tokenizer.loaded.vocab_size) > shape.vocabulary:
                raise CheckpointError(
                    f"The tokenizer has at least {tokens:,} tokens, and the embedding of {where} only"
                    f" {shape.vocabulary:,}. Name the model's own with --tokenizer."
                )
        windows, origin = cut(
            content, self._reading(domain).fields, tokenizer, shape.vocabulary, shape.context, domain.settings
        )
        if windows.kind == "text" and tokenizer is None and domain.settings.bos is None:
            require_no_bos(shape.possible_bos, content.source)
        require_fit(windows.batch(), shape.vocabulary, shape.context, where)
        return windows, origin

    def _explain_difference(self, domain: Domain, windows: Windows, origin: catalog.Origin) -> None:
        """Refuse a change of measured windows with its real cause, where the store would blame it on the text."""
        stored = domain.stored
        if (
            not stored
            or domain.name not in self._plan.stored.measured_domains
            or stored.windows.sha256 == windows.sha256
        ):
            return
        was, subject = stored.origin, f"Domain {domain.name} of {self._plan.name} was measured"
        if domain.changed and {stored.windows.kind, windows.kind} != {"text"}:
            raise BbpError(f"{subject} with {as_options(domain.changed)}. Go back to that, or {NEW_NAME}")
        if was.text_sha256 == origin.text_sha256 or was.text_source != origin.text_source:
            return
        if domain.changed.keys() & set(READING):
            raise BbpError(f"{subject} with {as_options(domain.changed)}. Go back to that, or {NEW_NAME}")
        if format_1.lacks_text_settings(stored):
            cause = format_1.why_windows_differ(was.text_source, has_table=self._reading(domain).has_table)
            raise BbpError(f"{subject} {cause}, or {NEW_NAME}")
        if not read_as(was):
            raise BbpError(
                f"{subject} with another text: either {was.text_source} has changed, or an earlier bbp took other"
                f" fields or files from it. It is now read as {read_as(origin)}. Leave out --text to go on with the"
                f" stored windows, or {NEW_NAME}"
            )

    def _announce(self, domain: Domain, origin: catalog.Origin) -> None:
        """Tell the user which windows and settings were taken from the database."""
        taken = {key: getattr(domain.settings, key) for key in domain.taken}
        if origin.tokenizer_sha256 and not domain.settings.tokenizer and self._tokenizers.of_checkpoints is None:
            taken["tokenizer"] = origin.tokenizer_source
        parts = [f"the windows of {origin.text_source}"] if domain.source is None else []
        if taken:
            parts.append(as_options(taken))
        if parts:
            self._reader.say_once(
                f"Taken from the database for domain {domain.name} of {self._plan.name}: {', with '.join(parts)}."
            )

    def require_same_tokens(self, snapshot: Snapshot, contexts: Sequence[catalog.Context]) -> None:
        """Refuse a checkpoint to which the windows' ids mean other tokens than to the tokenizer that made them."""
        tokenizer = tokenizer_near(snapshot, trust_remote_code=self._plan.resources.trust_remote_code)
        named = {name for name, domain in self._used.items() if domain.settings.tokenizer}
        contexts = [x for x in contexts if x.domain not in named and x.origin.tokenizer_sha256]
        if tokenizer is None or not contexts or tokenizer.sha256 == (usual := self._tokenizers.require(None)).sha256:
            return
        ids = np.unique(np.concatenate([context.windows.tokens.ravel() for context in contexts])).tolist()
        if tokenizer.loaded.convert_ids_to_tokens(ids) != usual.loaded.convert_ids_to_tokens(ids):
            raise CheckpointError(
                f"Its tokenizer differs from that of {usual.source}, and one trajectory shares its token ids."
                " Give it its own --trajectory."
            )


def _is_ids(content: TextContent | ItemTexts) -> bool:
    return isinstance(content, TokenIds) or (isinstance(content, ItemTexts) and "ids" in content.rows[0].values)


def tokenize(content: Text | Conversations, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(content.content if isinstance(content, Text) else tokenizer.render(content))


def place_windows(ids: TokenSequence, settings: Evaluation, bos: int | None, name: str) -> Windows:
    return cut_windows(
        ids, seeds=settings.text_seeds, per_seed=settings.windows_per_seed, length=settings.length, bos=bos, name=name
    )


def cut(
    content: TextContent | ItemTexts,
    fields: Sequence[str],
    tokenizer: Tokenizer | None,
    vocabulary: int | None,
    context: int | None,
    settings: Evaluation,
) -> tuple[Windows, catalog.Origin]:
    """Make the windows of a text, token ids or items, for a model with this vocabulary and context."""
    if isinstance(content, ItemTexts):
        windows: Windows = tokenize_items(content, tokenizer, context, settings)
        tokens = windows.tokens.size
    else:
        windows, tokens = _cut_text(content, tokenizer, vocabulary, settings)
    source, sha256 = (tokenizer.source, tokenizer.sha256) if tokenizer else ("", "")
    described = describe_reading(content, fields, tokenizer)
    options = text_options(settings, windows.kind, source if settings.tokenizer else None, described)
    return windows, catalog.Origin(content.source, content.sha256, tokens, source, sha256, options)


def _cut_text(
    content: TextContent, tokenizer: Tokenizer | None, vocabulary: int | None, settings: Evaluation
) -> tuple[Windows, int]:
    """Cut windows, and count the text's tokens. Ids need the tokenizer only to say whether a window begins with BOS."""
    ids: TokenSequence
    if isinstance(content, TokenIds):
        content.require_within(vocabulary)
        ids = content
    elif tokenizer is None:
        raise BbpError("A text needs a tokenizer. Pass tokenizer=, or give token ids.")
    else:
        ids = tokenize(content, tokenizer)
    windows = place_windows(ids, settings, settings.opening_token(tokenizer.bos if tokenizer else None), content.source)
    if isinstance(content, TokenIds):  # of a huge file, only parts were checked
        require_in_vocabulary(windows.tokens, vocabulary, content.source)
    require_no_padding(windows, content.source, tokenizer and tokenizer.loaded, are_ids=isinstance(content, TokenIds))
    return windows, len(ids)
