"""The text of a pruning: the windows that choose the blocks, those that report the cost, and those that fit repairs."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.settings import MOST_POSITIONS, Evaluation, require_distinct_domains
from bbp.core.sources import DataSource
from bbp.core.windows import Windows, after_opening
from bbp.inputs.data.contents import TokenIds
from bbp.inputs.data.items import ItemTexts
from bbp.inputs.data.reading import TextReader
from bbp.inputs.data.sampling import piece_size
from bbp.inputs.data.sources import DEFAULT_TEXT, OWN_PROMPTS
from bbp.inputs.data.tokenizing import tokenize_items
from bbp.measure.cutting import Cut, tokenize
from bbp.measure.domains import Domain, merge_domain
from bbp.measure.planning import Plan
from bbp.measure.unused import refuse_unused, unused_options
from bbp.measure.windows import Replier, WindowCutter
from bbp.prune.fitting import HELD_OUT_EVERY
from bbp.prune.own_text import CHOOSING_REPLIES, REPORTED_REPLIES, OwnText
from bbp.prune.terms import USUAL_LONG_LENGTH, Request

log = logging.getLogger(__name__)

OWN_TEXTS = ("demo-code", "demo-general")  # always reported on, unless the user has named them
LONG_WINDOWS = 4
PIECE = 256  # tokens in a row from one text, in a window that repairs are fitted on
SEARCH_SHARE = 4  # the search only ranks, so it fits on a quarter of the default number of tokens
MATCHED_TOKENS = 4  # in a row, by which two windows are taken to overlap

Ids = NDArray[np.int64]


class Samples:
    """The windows of a pruning, in `cuts` by their domain's name, each with its role.

    Each text and task that the model is pruned on has a "selection" and a "report" half. Others, which play no part in
    the choice, have only a report. One text also has "long" windows, which show the cost at late positions. The
    model's own text has "fitting" windows too, which are only kept.
    """

    def __init__(self, plan: Plan, request: Request) -> None:
        self.cutter = WindowCutter(plan, TextReader())
        self.cuts: dict[str, Cut] = {}
        self._plan = plan
        self._request = request
        pruned_on = self._mixture()
        unseen = request.report_texts + request.report_tasks
        require_distinct_domains(pruned_on + unseen)
        self.writes = any(x.is_prompts for x in pruned_on) and self.cutter.writer.is_chat  # so its replies are judged
        for source in unseen:
            if source.address in {x.address for x in pruned_on}:
                raise BbpError(f"The model is pruned on {source.address}, whose other half is reported on anyway.")
        self.named = {source.domain for source in pruned_on + unseen}
        self._chosen = [self._add(source, "selection", 0) for source in pruned_on]
        reported = {source: self._add(source, "report", 1) for source in pruned_on}
        reported |= {source: self._add(source, "report") for source in unseen}
        usual = plan.evaluation if self._chosen[0].source.is_prompts else self._chosen[0].settings
        self._usual_length = usual.length
        brief = replace(usual, length=min(usual.length, PIECE), windows_per_seed=min(usual.windows_per_seed, 4))
        reported |= {source: self._add(source, "report", settings=brief) for source in self._own_texts(reported)}
        text = next(source for source in reported if not source.is_task and not source.is_prompts)
        self._add_long(text, reported[text], 1 if text in pruned_on else None)
        is_drawn = any(x.is_task or (x.is_prompts and x.form != "self") for x in reported)
        refuse_unused(unused_options(plan, self.cutter.settings_used - (set() if is_drawn else {"items"})))

    def _mixture(self) -> tuple[DataSource, ...]:
        """Give what the user named, and the model's own text if that is nothing or if the model is for chat."""
        evaluation = self._plan.evaluation
        if self._request.no_generate + len(evaluation.generate) > 1:
            raise BbpError("Give at most one --generate, and none with --no-generate.")
        if self._request.no_generate or evaluation.generate:
            return evaluation.data or (DEFAULT_TEXT,)
        is_chat = self.cutter.optional_tokenizer and self.cutter.writer.is_chat
        return (*evaluation.data, OWN_PROMPTS) if is_chat or not evaluation.data else evaluation.data

    def _writing(self, domain: Domain, role: str) -> tuple[Domain, Replier]:
        """Give the settings under which the model's own text is stored in this role, and how to write it."""
        settings = domain.settings
        writer = self.cutter.writer
        size = settings.windows_per_seed * len(settings.text_seeds)
        if writer.is_chat:
            writer.require_ends()
            size = CHOOSING_REPLIES if role == "selection" else REPORTED_REPLIES
        elif domain.source.form == "self":
            new_tokens = settings.new_tokens if "new_tokens" in settings.explicit else min(settings.length, PIECE)
            settings = replace(settings, items=size, new_tokens=new_tokens)
        own = OwnText(writer, settings.new_tokens, settings.text_seeds[0])
        ways = {"selection": own.selection, "report": own.report, "fitting": own.fitting}
        return replace(domain, settings=settings), partial(ways[role], self._own_tokens if role == "fitting" else size)

    @property
    def _own_tokens(self) -> int:
        """How many tokens the model writes for its repairs. Writing one costs far more than fitting on it."""
        return min(self._request.fit_tokens or self._usual_tokens // 2, MOST_POSITIONS)

    @property
    def _usual_tokens(self) -> int:
        return max(65_536, 64 * self._plan.model[0].width)  # about 16 for each column of an MLP

    def _add(
        self, source: DataSource, role: str, half: int | None = None, settings: Evaluation | None = None
    ) -> Domain:
        """Cut the windows that have this role, with the run's settings unless others are given."""
        name = f"{source.domain}-{role}" + (f"-{settings.length}" if settings and role == "long" else "")
        name += f"-{self._own_tokens}" if role == "fitting" else ""
        domain = merge_domain(replace(source, domain=name), self._plan.evaluation, self._plan.stored)
        if settings:
            domain = replace(domain, settings=settings, taken={})
        domain, write = self._writing(domain, role) if source.is_prompts else (domain, None)
        windows, origin = self.cutter.windows_of(domain, half, write)
        self.cuts[name] = windows, replace(origin, role=role, given_name=source.domain)
        return domain

    def _own_texts(self, named: Iterable[DataSource]) -> list[DataSource]:
        """Give bbp's own texts to report on, but not those that the user has named."""
        if not self.cutter.optional_tokenizer:
            log.warning("Without a tokenizer, bbp cannot report on other kinds of text. Give one with --report-text.")
            return []
        taken = {word for source in named for word in (source.domain, source.address)}
        names = [x for x in OWN_TEXTS if x not in taken] or ["demo-math"] * ("demo-math" not in taken)
        return [DataSource(name, False, "corpus", name) for name in names]

    def _add_long(self, source: DataSource, report: Domain, half: int | None) -> None:
        windows, origin = self.cuts[report.name]
        self.opening = windows.opening
        self.length = max(self._request.long_length or USUAL_LONG_LENGTH, windows.length)
        if context := self._plan.model[0].context:
            self.length = min(self.length, context - len(self.opening))
        if self._request.long_length not in (None, self.length):
            raise BbpError(
                f"--long-length must lie between --length and the model's context. The nearest is {self.length}."
            )
        length = min(self.length, max(2, origin.text_tokens - LONG_WINDOWS - 1))
        settings = replace(report.settings, length=length, windows_per_seed=LONG_WINDOWS, text_seeds=(0,))
        self._add(source, "long", half, settings)

    def _free_tokens(self, domain: Domain) -> Ids:
        """Give the tokens of a selection half that a repair may be fitted on, or an even sample of a huge file's.

        Of a task, they are that half of the items with their right answers, end to end.
        """
        shape = self._plan.model[0]
        if domain.source.is_prompts:
            source = replace(domain.source, domain=self.cuts[domain.name][1].given_name or "")
            return self.cuts[self._add(source, "fitting", 0).name][0].tokens
        content = self.cutter.content(domain, 0, shape.vocabulary)
        if isinstance(content, ItemTexts):
            items = tokenize_items(content, self.cutter.tokenizer, shape.context, domain.settings).contents
            return np.concatenate([item.sequences[item.gold[0] if item.gold else 0] for item in items])
        if isinstance(content, TokenIds):
            limit = domain.settings.max_text
            ids = np.concatenate(list(content.spread(limit, piece_size(limit))))
        else:
            ids = np.array(tokenize(content, self.cutter.tokenizer), np.int64)
        return outside(ids, self.cuts[domain.name][0])

    def fitting_texts(self) -> tuple[Ids, Ids]:
        """Give the input ids [window, position] to fit the delivered repairs on, and the fewer for the search's."""
        free = [self._free_tokens(domain) for domain in self._chosen]
        length = min(self._usual_length, self.length)
        if sum(map(len, free)) < 2 * length:
            raise BbpError(
                "Half of the text has no room, beside the selection windows, for text to fit the repair on."
                " Give a longer text or more --items, or lower --windows-per-seed."
            )
        usual = self._usual_tokens
        wanted = self._request.fit_tokens or max(usual, HELD_OUT_EVERY * self.length)
        ids = mixture(free, wanted, self.length, self.opening)
        if ids.size <= wanted - self.length and any(x.source.form != "self" for x in self._chosen):
            log.warning(
                f"The repair is fitted on {ids.size:,} tokens, not {wanted:,}, because its half of the text or"
                " task has no more to spare. A longer text, or more --items, gives a better repair."
            )
        return ids, mixture(
            free, min(wanted, max(usual // SEARCH_SHARE, HELD_OUT_EVERY * length)), length, self.opening
        )


def mixture(texts: Sequence[Ids], tokens: int, length: int, opening: Sequence[int]) -> Ids:
    """Make at least two windows [window, position], of this `length` if the texts last, to fit repairs on.

    The texts share the `tokens` equally, as far as each lasts. Their pieces are shuffled, so that each text is met at
    every position, and among the windows that are held out.
    """
    length = min(length, sum(map(len, texts)) // 2)
    size = min(PIECE, length)
    chosen = list[Ids]()
    left = max(2, -(-tokens // length)) * length
    for done, ids in enumerate(sorted(texts, key=len)):
        starts = np.arange(0, len(ids), size)
        count = min(len(starts), -(-left // (size * (len(texts) - done))) + 1)  # one more, since the last is short
        pieces = [ids[x : x + size] for x in starts[np.linspace(0, len(starts) - 1, count).astype(np.int64)]]
        chosen = chosen + pieces
        left = max(0, left - sum(map(len, pieces)))
    joined = np.concatenate([chosen[index] for index in np.random.default_rng(0).permutation(len(chosen))])
    count = min(len(joined) // length, max(2, -(-tokens // length)))
    return after_opening(opening, joined[: count * length].reshape(count, length))


def outside(tokens: Ids, selection: Windows) -> Ids:
    """Give the tokens that lie between the selection windows, end to end."""
    length = selection.length
    placed = zip(selection.starts, selection.tokens, strict=True)
    if all(np.array_equal(tokens[start : start + length + 1], window) for start, window in placed):
        return np.delete(tokens, np.add.outer(selection.starts, np.arange(length + 1)))
    # Of a huge token file, `tokens` are only a sample. What overlaps a window begins or ends with a phrase of it.
    size = min(MATCHED_TOKENS, length)
    stretches = tokens[: len(tokens) // length * length].reshape(-1, length)
    phrases = {tuple(x[start : start + size]) for x in selection.tokens.tolist() for start in range(len(x))}
    is_apart = [phrases.isdisjoint((tuple(x[:size]), tuple(x[-size:]))) for x in stretches]
    return np.compress(is_apart, stretches, axis=0).ravel()
