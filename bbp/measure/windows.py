"""The windows of a planned run: the stored ones where nothing has changed, and otherwise new ones."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.windows import Items, Windows, require_fit, require_no_bos
from bbp.inputs.checkpoints.snapshots import Snapshot
from bbp.inputs.data.contents import TokenIds
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.reading import LoadedText, TextReader
from bbp.inputs.data.sampling import TextContent
from bbp.inputs.data.tokenizer import Tokenizer
from bbp.measure.cutting import Cut, cut, origin_of, place_windows
from bbp.measure.domains import Domain, as_options
from bbp.measure.planning import Plan
from bbp.measure.tokenizers import TokenizerFinder, tokenizer_near
from bbp.measure.unused import settings_in_use
from bbp.measure.writing import Writer
from bbp.store.catalog import Context, Origin

log = logging.getLogger(__name__)

ITEMS_PER_WINDOW = 4  # so many of a task's items choose the blocks to drop, for each window of a text

Replier = Callable[[ItemTexts], Items]  # from prompts to their replies


class WindowCutter:
    """Cuts the windows of one run. Where nothing has changed it gives the stored ones, without torch or tokenizing.

    Unless it `may_write`, it puts stand-ins in the place of replies that are not stored.
    """

    def __init__(self, plan: Plan, reader: TextReader, *, may_write: bool = True) -> None:
        self._may_write = may_write
        self._plan = plan
        self._reader = reader
        self._tokenizers = TokenizerFinder(plan)
        self._domains: list[Domain] = []  # those that were cut
        self._cuts: dict[str, Cut] = {}
        self.settings_used: set[str] = set()  # by any of them

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizers.require((self._domains or self._plan.domains)[0].settings.tokenizer)

    @property
    def optional_tokenizer(self) -> Tokenizer | None:
        """The run's tokenizer, or None if it has none. Token ids need none."""
        return self._tokenizers.find((self._domains or self._plan.domains)[0].settings.tokenizer)

    @cached_property
    def writer(self) -> Writer:
        return Writer(self._plan, self.tokenizer)

    def windows(self) -> dict[str, Cut]:
        """Give the windows of each domain, by its name."""
        return {x.name: self._cuts.get(x.name) or self.windows_of(x) for x in self._plan.domains}

    def used_before_writing(self) -> set[str]:
        """Name the settings that the domains use. It writes no reply, so that a mistake shows before that wait."""
        for domain in self._plan.domains:
            if domain.source.is_prompts:
                self.settings_used |= settings_in_use(domain.source, "replies", domain.settings, None) - {"token_dtype"}
            else:
                self._cuts[domain.name] = self.windows_of(domain)
        return self.settings_used

    def windows_of(self, domain: Domain, half: int | None = None, write: Replier | None = None) -> Cut:
        """Give a domain's windows, from all of its text or task, or for pruning from `half` 0 or 1 of it.

        `write` makes the replies to its prompts, if those are not to be the greedy ones.
        """
        self._domains.append(domain)
        if (
            (stored := domain.kept)
            and self._is_same_text(domain, stored, half)
            and self._is_same_tokenizer(domain, stored.origin)
            and self._is_same_writer(domain, stored.origin)
        ):
            windows = stored.windows
            origin = stored.origin
        else:
            windows, origin = (
                self._written(domain, half, write) if domain.source.is_prompts else self._cut(domain, half)
            )
            self._require_same_windows(domain, windows, origin)
            log.info(f"Reading {origin.text_source} as {origin.options.get('read_as')}.")
        reading = self._reading(domain) if domain.is_named else None
        self.settings_used |= settings_in_use(domain.source, domain.kind_of(windows), domain.settings, reading)
        self._announce(domain, origin)
        return windows, origin

    def content(self, domain: Domain, half: int | None, vocabulary: int | None) -> TextContent | ItemTexts:
        """Give what a domain's text or task holds, or one half of that."""
        content = self._reading(domain).opened(vocabulary)
        return content if half is None or domain.source.form == "self" else content.halves()[half]

    def _reading(self, domain: Domain) -> LoadedText:
        if domain.stored and not domain.is_named and domain.source.form == "pipe":
            old = (
                as_options(domain.changed)
                or f"other settings, or another tokenizer ({domain.stored.origin.tokenizer_source})"
            )
            raise BbpError(
                f"Domain {domain.name} of {self._plan.name} was stored with {old}, and its text"
                f" ({domain.source.address}) cannot be read again. Go back to that, or give the text with"
                f" --text {domain.name}=TEXT."
            )
        reading = self._reader.read(domain.source, domain.settings)
        reading.announce()
        return reading

    def _to_cut(self, domain: Domain, half: int | None, vocabulary: int | None) -> TextContent | ItemTexts:
        content = self.content(domain, half, vocabulary)
        if half == 0 and isinstance(content, ItemTexts) and not domain.source.is_prompts:
            windows = domain.settings.windows_per_seed * len(domain.settings.text_seeds)
            return replace(content, rows=content.rows[: ITEMS_PER_WINDOW * windows])
        return content

    def _is_same_text(self, domain: Domain, stored: Context, half: int | None) -> bool:
        if not domain.is_named:
            return True
        content = self._to_cut(domain, half, None)
        if content.sha256 != stored.origin.text_sha256:
            return False
        if isinstance(content, TokenIds):  # the checksum of a huge file covers only parts of it
            return (
                place_windows(content, domain.settings, stored.windows.opening, content.source).sha256
                == stored.windows.sha256
            )
        return True

    def _is_same_tokenizer(self, domain: Domain, origin: Origin) -> bool:
        named = self._plan.evaluation.tokenizer
        if not named and (domain.settings.tokenizer or not origin.tokenizer_sha256):
            return True  # the stored choice holds: the one that was named then, or none
        tokenizer = self._tokenizers.named(named) if named else self._tokenizers.of_checkpoints
        if tokenizer is None or tokenizer.sha256 == origin.tokenizer_sha256:
            return True
        return not domain.is_named and tokenizer.vocabulary_sha256 == origin.tokenizer_sha256  # it was in memory

    def _is_same_writer(self, domain: Domain, origin: Origin) -> bool:
        """Say whether stored replies were written with today's end tokens, and by the weights that are there now.

        Once something is measured, the checkpoints' checksums see to the weights.
        """
        if not domain.source.is_prompts or not domain.is_named:
            return True
        facts = origin.options
        is_bound = domain.is_measured or (origin.role and self._plan.stored.measured_domains)
        is_same = is_bound or self.writer.signature(facts["writer"]) == facts["signature"]
        return bool(is_same) and facts["end_tokens"] == sorted(self.writer.ends)

    def _tokenizer_for(self, domain: Domain, content: TextContent | ItemTexts) -> Tokenizer | None:
        """Give the tokenizer for this content, which must suit the model. Token ids need none."""
        if isinstance(content, TokenIds) or (isinstance(content, ItemTexts) and content.are_ids):
            return self._tokenizers.find(domain.settings.tokenizer)
        tokenizer = self._tokenizers.require(domain.settings.tokenizer)
        shape, where = self._plan.model
        # Added tokens may lie beyond the embedding, as Gemma-3's image token does, if the text has none.
        if (tokens := tokenizer.loaded.vocab_size) > shape.vocabulary:
            raise CheckpointError(
                f"The tokenizer has at least {tokens:,} tokens, and the embedding of {where} only"
                f" {shape.vocabulary:,}. Name the model's own with --tokenizer."
            )
        return tokenizer

    def _cut(self, domain: Domain, half: int | None) -> Cut:
        fields = self._reading(domain).fields  # first, since the model's faults take longer to find
        shape, where = self._plan.model
        content = self._to_cut(domain, half, shape.vocabulary)
        tokenizer = self._tokenizer_for(domain, content)
        windows, origin = cut(content, fields, tokenizer, shape.vocabulary, shape.context, domain.settings)
        if windows.kind == "text" and tokenizer is None and domain.settings.bos is None:
            require_no_bos(shape.possible_bos, content.source)
        require_fit(windows.batch(), shape.vocabulary, shape.context, where)
        return windows, origin

    def _written(self, domain: Domain, half: int | None, write: Replier | None) -> Cut:
        settings = domain.settings
        prompts = self.content(domain, half, None)
        assert isinstance(prompts, ItemTexts)
        tokenizer = self._tokenizer_for(domain, prompts)
        origin = origin_of(prompts, 0, tokenizer, settings, "replies", "")
        if domain.stored and domain.is_measured:  # other replies would be refused, and writing them takes long
            raise self._conflict(domain, domain.stored.origin, origin, "other end tokens")
        windows = write(prompts) if write else self.writer.windows(prompts, settings, may_write=self._may_write)
        facts = self.writer.facts(windows)
        replies = f". For {domain.name}, {facts['ended']:,} of the {len(windows):,} stored replies stop"
        facts["read_as"] = f"{prompts.description} for {self._plan.sources[-1].name}" + replies * self._may_write
        return windows, replace(
            origin, text_tokens=windows.tokens.size, text_options=json.dumps(origin.options | facts)
        )

    def _require_same_windows(self, domain: Domain, windows: Windows, origin: Origin) -> None:
        """Refuse other windows than those that were measured, and name what has changed."""
        if domain.stored and domain.is_measured and domain.stored.windows.sha256 != windows.sha256:
            raise self._conflict(domain, domain.stored.origin, origin)

    def _conflict(self, domain: Domain, was: Origin, origin: Origin, otherwise: str = "other token ids") -> BbpError:
        causes = [as_options(domain.changed)] if domain.changed else []
        if was.text_sha256 != origin.text_sha256 and (was.text_source != origin.text_source or not causes):
            causes.append(f"another text ({was.text_source}, sha256 {was.text_sha256[:12]}), or read it in another way")
        if was.tokenizer_sha256 != origin.tokenizer_sha256:
            causes.append(f"another tokenizer ({was.tokenizer_source})")
        return BbpError(
            f"Domain {domain.name} of {self._plan.name} was measured with {' and '.join(causes) or otherwise}."
            " Go back to that, or use a new name: NAME=FILE after --text, --task or --generate, or another"
            " --trajectory or --db. With no text and no settings, bbp eval goes on with the stored windows."
        )

    def _announce(self, domain: Domain, origin: Origin) -> None:
        """Tell the user which windows and settings were taken from the database."""
        taken = {name: value for name, value in domain.taken.items() if name != "bos"}
        if origin.tokenizer_sha256 and not domain.settings.tokenizer and self._tokenizers.of_checkpoints is None:
            taken["tokenizer"] = origin.tokenizer_source
        parts = [] if domain.is_named else [f"the windows of {origin.text_source}"]
        if taken:
            parts.append(as_options(taken))
        if parts:
            log.info(f"Taken from the database for domain {domain.name} of {self._plan.name}: {', with '.join(parts)}.")

    def require_same_tokens(self, snapshot: Snapshot, contexts: Sequence[Context]) -> None:
        """Refuse a checkpoint to which the windows' ids mean other tokens than to the tokenizer that made them."""
        tokenizer = tokenizer_near(snapshot, trust_remote_code=self._plan.resources.trust_remote_code)
        named = {domain.name for domain in self._domains if domain.settings.tokenizer}
        contexts = [x for x in contexts if x.domain not in named and x.origin.tokenizer_sha256]
        if tokenizer is None or not contexts or tokenizer.sha256 == (usual := self._tokenizers.require(None)).sha256:
            return
        ids = np.unique(np.concatenate([context.windows.tokens.ravel() for context in contexts])).tolist()
        if tokenizer.loaded.convert_ids_to_tokens(ids) != usual.loaded.convert_ids_to_tokens(ids):
            raise CheckpointError(
                f"Its tokenizer differs from that of {usual.source}, and one trajectory shares its token ids."
                " Give it its own --trajectory."
            )
