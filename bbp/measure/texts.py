"""From a run's texts and tokenizer to its windows."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.settings import Evaluation
from bbp.core.windows import Windows, padding_warning
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.text.contents import TokenIds
from bbp.inputs.text.corpora import is_corpus
from bbp.inputs.text.reading import LoadedText, is_pipe, name_texts, read_quietly, read_text, require_text
from bbp.inputs.text.records import FieldError
from bbp.inputs.text.sampling import TextContent, piece_size
from bbp.inputs.text.token_files import TokenFiles
from bbp.inputs.text.tokenizer import Tokenizer
from bbp.measure.cutting import cut, place_windows, require_fit, require_vocabulary, tokenize
from bbp.measure.planning import Plan
from bbp.measure.text_settings import READING, Domain, as_options, domain_of, domains, names_no_text
from bbp.measure.tokenizers import TokenizerFinder, tokenizer_near
from bbp.store import catalog
from bbp.store.measurements import Task

__all__ = ["TextReader", "WindowCutter", "domain_settings", "require_fit", "stored_context", "windows_of_text"]

log = logging.getLogger(__name__)

HALVES = ("selection", "report")
NEW_NAME = "use a new name: --text NAME=TEXT, --trajectory or --db."

Cut = tuple[Windows, catalog.Origin]


def domain_settings(plan: Plan) -> dict[str, Evaluation]:
    """The domains that the run is measured on, each with its own settings. Reads no text, and needs no torch."""
    return {domain.name: domain.settings for domain in domains(plan)}


def stored_context(plan: Plan, domain: str) -> catalog.Context | None:
    """The domain's, if its windows were placed as this evaluation asks."""
    return next((x.placed_alike for x in domains(plan) if x.name == domain), None)


def windows_of_text(source: str, tokenizer: Any, vocabulary: int | None, settings: Evaluation) -> Cut:
    """For a model in memory: the windows that `bbp eval` would cut with this transformers tokenizer.

    `tokenizer` and `vocabulary`, the size of the model's embedding, are None where the caller has none.
    """
    content = read_text(source, fields=settings.text_field, limit=settings.max_text)
    if isinstance(content, TokenFiles):
        content = content.open(vocabulary, settings.token_dtype)
    windows, origin = cut(content, None if tokenizer is None else Tokenizer.in_memory(tokenizer), vocabulary, settings)
    if warning := padding_warning(windows, content.source):
        log.warning(f"The {warning}")
    return windows, origin


class TextReader:
    """Reads each text once: runs share their texts, and standard input cannot be read again."""

    def __init__(self) -> None:
        self._readings: dict[tuple[str, tuple[str, ...], int], LoadedText] = {}
        self._said: set[str] = set()

    def read(self, source: str, settings: Evaluation) -> LoadedText:
        key = (source, settings.text_field, settings.max_text)
        if key not in self._readings:
            if is_pipe(source) and any(other == source for other, _, _ in self._readings):
                raise BbpError(f"--text {source} can be read only once, but is needed with two settings. Use a file.")
            self._readings[key] = read_quietly(source, fields=settings.text_field, limit=settings.max_text)
        return self._readings[key]

    def check(self, evaluation: Evaluation) -> None:
        """Refuse a missing or unreadable text before any slow work, except for what stored settings may cure."""
        if names_no_text(evaluation):
            return
        for source in name_texts(evaluation.texts).values():
            require_text(source)
            if not is_pipe(source):
                try:
                    self.read(source, evaluation)
                except FieldError:
                    if evaluation.text_field:
                        raise

    def say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.info(notice)


class WindowCutter:
    """Gives the stored windows where nothing has changed, which needs neither torch nor tokenizing."""

    def __init__(self, plan: Plan, reader: TextReader) -> None:
        self._plan, self._reader, self._tokenizers = plan, reader, TokenizerFinder(plan)
        self._used: dict[str, Domain] = {}

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizers.require(self._named_tokenizer)

    @property
    def optional_tokenizer(self) -> Tokenizer | None:
        """None where there is none, as there need not be for token ids."""
        return self._tokenizers.find(self._named_tokenizer)

    @property
    def _named_tokenizer(self) -> str | None:
        return next(iter(self._used.values() or domains(self._plan))).settings.tokenizer

    def windows(self) -> dict[str, Cut]:
        """By domain."""
        return {domain.name: self._windows_of(domain, None) for domain in domains(self._plan)}

    def halves(self) -> dict[str, Cut]:
        """For pruning: DOMAIN-selection from the first half of each text, then DOMAIN-report from the second."""
        return {x.name: self._windows_of(x, half) for pair in self._halved.values() for half, x in enumerate(pair)}

    def first_half_ids(self, domain: str) -> Sequence[int]:
        """The tokens that the windows of DOMAIN-selection were cut from: of a huge token file, an even sample."""
        selection = self._halved[domain][0]
        content, limit = self._content(selection, 0, self._plan.model[0].vocabulary), selection.settings.max_text
        if isinstance(content, TokenIds):
            return [token for ids in content.spread(limit, piece_size(limit)) for token in ids.tolist()]
        return tokenize(content, self._tokenizers.require(selection.settings.tokenizer))

    @cached_property
    def _halved(self) -> dict[str, list[Domain]]:
        texts = name_texts(self._plan.evaluation.texts).items()
        return {name: [domain_of(self._plan, f"{name}-{x}", source) for x in HALVES] for name, source in texts}

    def _windows_of(self, domain: Domain, half: int | None) -> Cut:
        self._used[domain.name] = domain
        if stored := self._unchanged(domain, half):
            found = stored.windows, stored.origin
        else:
            found = self._cut(domain, half)
            self._explain_difference(domain, *found)
        self._announce(domain, found[1])
        return found

    def _reading(self, domain: Domain) -> LoadedText:
        source = domain.source
        if source is None:
            assert domain.stored
            source = domain.stored.origin.text_source
            if not (is_corpus(source) or (Path(source).is_absolute() and not is_pipe(source))):
                old = as_options(domain.changed) or f"another tokenizer ({domain.stored.origin.tokenizer_source})"
                raise BbpError(
                    f"Domain {domain.name} of {self._plan.name} was stored with {old}, and its text ({source}) cannot"
                    f" be read again. Go back to that, or give the text with --text {domain.name}=TEXT."
                )
        try:
            reading = self._reader.read(source, domain.settings)
        except FieldError as error:
            if domain.stored and domain.stored.origin.text_options is None:
                raise BbpError(f"{error} Or leave out --text, to go on with the stored windows.") from None
            raise
        reading.announce()
        return reading

    def _content(self, domain: Domain, half: int | None, vocabulary: int | None) -> TextContent:
        content = self._reading(domain).content
        if isinstance(content, TokenFiles):
            content = content.open(vocabulary, domain.settings.token_dtype)
        return content if half is None else content.halves()[half]

    def _unchanged(self, domain: Domain, half: int | None) -> catalog.Context | None:
        if not (stored := domain.placed_alike):
            return None
        if domain.source is None:
            # Format 1 did not store these settings, so only reading the text again shows whether they changed.
            unknown = set(READING) & domain.settings.explicit if stored.origin.text_options is None else set()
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
        tokenizer = self._tokenizers.named(named) if named else self._tokenizers.own
        if tokenizer is None or tokenizer.sha256 == origin.tokenizer_sha256:
            return True
        return domain.source is None and tokenizer.vocabulary_sha256 == origin.tokenizer_sha256  # it was in memory

    def _cut(self, domain: Domain, half: int | None) -> Cut:
        self._reading(domain)  # so that its faults show before the model's, which take longer to find
        (shape, where), named = self._plan.model, domain.settings.tokenizer
        content = self._content(domain, half, shape.vocabulary)
        if isinstance(content, TokenIds):
            tokenizer = self._tokenizers.find(named)
        else:
            tokenizer = self._tokenizers.require(named)
            # Added tokens may lie beyond the embedding, as Gemma-3's image token does, if the text has none.
            require_vocabulary(shape, tokenizer.loaded.vocab_size, where)
        windows, origin = cut(content, tokenizer, shape.vocabulary, domain.settings)
        require_fit(shape, windows, where)
        return windows, origin

    def _explain_difference(self, domain: Domain, windows: Windows, origin: catalog.Origin) -> None:
        """The store refuses any change of windows. These are the ones that it would blame on the text."""
        stored = domain.stored
        if (
            not stored
            or domain.name not in self._plan.stored.measured_domains
            or stored.windows.sha256 == windows.sha256
        ):
            return
        was, subject = stored.origin, f"Domain {domain.name} of {self._plan.name} was measured"
        if was.text_sha256 == origin.text_sha256 or was.text_source != origin.text_source:
            return
        if domain.changed.keys() & set(READING):
            raise BbpError(f"{subject} with {as_options(domain.changed)}. Go back to that, or {NEW_NAME}")
        if was.text_options is None and self._reading(domain).has_table:
            raise BbpError(
                f"{subject} by an earlier bbp, which read CSV and TSV in {was.text_source} as plain text, with the"
                " header, the other columns and the quotes. Now only the text column is read, so the windows differ."
                f" Leave out --text to go on with the stored windows, or {NEW_NAME}"
            )
        if was.text_options is None:
            raise BbpError(
                f"{subject} with another text: either {was.text_source} has changed, or it was read with a"
                " --text-field or --max-text, which an earlier bbp did not store. Repeat those, leave out --text to go"
                f" on with the stored windows, or {NEW_NAME}"
            )

    def _announce(self, domain: Domain, origin: catalog.Origin) -> None:
        taken = {key: getattr(domain.settings, key) for key in domain.taken}
        if origin.tokenizer_sha256 and not domain.settings.tokenizer and self._tokenizers.own is None:
            taken["tokenizer"] = origin.tokenizer_source
        parts = [f"the windows of {origin.text_source}"] if domain.source is None else []
        if taken:
            parts.append(as_options(taken))
        if parts:
            self._reader.say_once(
                f"Taken from the database for domain {domain.name} of {self._plan.name}: {', with '.join(parts)}."
            )

    def require_same_tokens(self, snapshot: Snapshot, tasks: Sequence[Task]) -> None:
        """The windows' ids must mean to this checkpoint what they meant to the tokenizer that made them."""
        own = tokenizer_near(snapshot, trust_remote_code=self._plan.resources.trust_remote_code)
        named = {name for name, domain in self._used.items() if domain.settings.tokenizer}
        contexts = [x.context for x in tasks if x.context.domain not in named and x.context.origin.tokenizer_sha256]
        if own is None or not contexts or own.sha256 == (usual := self._tokenizers.require(None)).sha256:
            return
        ids = np.unique(np.concatenate([context.windows.tokens.ravel() for context in contexts])).tolist()
        if own.loaded.convert_ids_to_tokens(ids) != usual.loaded.convert_ids_to_tokens(ids):
            raise CheckpointError(
                f"Its tokenizer differs from that of {usual.source}, and one trajectory shares its token ids."
                " Give it its own --trajectory."
            )
