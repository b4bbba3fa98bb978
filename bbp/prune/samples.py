"""The text of a pruning: the windows that choose the blocks, those that report the cost, and those that fit repairs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.windows import Windows
from bbp.inputs.ambiguity import require_one_meaning
from bbp.inputs.data.reading import name_texts
from bbp.measure.planning import Plan
from bbp.measure.texts import Domain, TextReader, domain_of, named_sources
from bbp.measure.unused import refuse_unused, unused_options
from bbp.measure.windows import Cut, WindowCutter
from bbp.prune.fitting import HELD_OUT_EVERY
from bbp.prune.terms import USUAL_LONG_LENGTH, Request

log = logging.getLogger(__name__)

OWN_TEXTS = ("demo-code", "demo-general")  # always reported on, unless the user has named them
LONG_WINDOWS = 4
PIECE = 256  # tokens in a row from one text, in a window that repairs are fitted on
SEARCH_SHARE = 4  # the search only ranks, so it fits on a quarter of the default number of tokens
MATCHED_TOKENS = 4  # in a row, by which two windows are taken to overlap

Ids = NDArray[np.int64]


class Samples:
    """Each text and task's windows, by their domain's name.

    `selection` and `report` are the two halves of what the user gave to prune on. `others` played no part in that.
    `long` has one text's long windows, which show the cost at late positions. `named` are the user's own names.
    """

    def __init__(self, plan: Plan, request: Request) -> None:
        self.cutter, self._plan, self._request = WindowCutter(plan, TextReader()), plan, request
        require_one_meaning(plan.evaluation.texts, plan.evaluation.tasks)
        require_one_meaning(request.report_texts, request.report_tasks)
        if any(x.origin.text_source.startswith("the first half of") for x in plan.stored.contexts.values()):
            raise BbpError(
                f"{plan.name} was pruned by an earlier bbp, which divided a text into its first and second half. Give"
                f" another --trajectory, or remove that one with bbp forget --trajectory {plan.name}."
            )
        named = named_sources(plan.evaluation)
        self.named = {*named, *name_texts(request.report_texts, ()), *name_texts(request.report_tasks, ())}
        self._chosen = [domain_of(plan, f"{name}-selection", *x) for name, x in named.items()]
        reported: list[tuple[Domain, int | None]] = [(domain_of(plan, f"{x}-report", *named[x]), 1) for x in named]
        self.selection = {domain.name: self.cutter.windows_of(domain, 0) for domain in self._chosen}
        self.report = {domain.name: self.cutter.windows_of(domain, half) for domain, half in reported}
        others = [(domain, None) for domain in self._other_domains(named)]
        self.others = {domain.name: self.cutter.windows_of(domain, None) for domain, _ in others}
        self.long = self._long(*next(x for x in (*reported, *others) if not x[0].is_task))
        refuse_unused(unused_options(plan, self.cutter))

    @property
    def cuts(self) -> dict[str, Cut]:
        return self.selection | self.report | self.others | self.long

    def _other_domains(self, named: dict[str, tuple[str, bool]]) -> list[Domain]:
        usual, domains = self._chosen[0].settings, []
        for arguments, is_task in ((self._request.report_texts, False), (self._request.report_tasks, True)):
            for name, source in name_texts(arguments, ()).items():
                if name in named:
                    raise BbpError(f"Two texts or tasks are both called {name!r}. Name one, as in NAME={source}.")
                if source in {pruned_on.source for pruned_on in self._chosen}:
                    raise BbpError(f"The model is pruned on {source}, whose other half is reported on anyway.")
                named = named | {name: (source, is_task)}
                domains.append(domain_of(self._plan, f"{name}-report", source, is_task))
        sources = {source for source, _ in named.values()}
        own = [x for x in OWN_TEXTS if x not in {*sources, *named}] or ["demo-math"] * ("demo-math" not in sources)
        if not self.cutter.optional_tokenizer:
            log.warning("Without a tokenizer, bbp cannot report on other kinds of text. Give one with --report-text.")
            return domains
        brief = replace(usual, length=min(usual.length, PIECE), windows_per_seed=min(usual.windows_per_seed, 4))
        stored = [domain_of(self._plan, f"{name}-report", name) for name in own]
        return domains + [replace(domain, settings=brief, taken=()) for domain in stored]

    def _long(self, domain: Domain, half: int | None) -> dict[str, Cut]:
        windows, origin = (self.report | self.others)[domain.name]
        self.bos, context = windows.bos, self._plan.model[0].context
        self.length = max(self._request.long_length or USUAL_LONG_LENGTH, windows.length)
        self.length = min(self.length, context - (self.bos is not None)) if context else self.length
        if self._request.long_length not in (None, self.length):
            raise BbpError(
                f"--long-length must lie between --length and the model's context. The nearest is {self.length}."
            )
        length = min(self.length, max(2, origin.text_tokens - LONG_WINDOWS - 1))
        settings = replace(domain.settings, length=length, windows_per_seed=LONG_WINDOWS, text_seeds=(0,))
        long = domain_of(self._plan, f"{domain.name.removesuffix('-report')}-long-{length}", domain.source)
        return {long.name: self.cutter.windows_of(replace(long, settings=settings, taken=()), half)}

    @cached_property
    def _free(self) -> list[Ids]:
        """The tokens of each selection half that a repair may be fitted on."""
        halves = ((self.cutter.selection_ids(x), self.selection[x.name][0]) for x in self._chosen)
        return [outside(ids, windows) if windows.kind == "text" else np.array(ids) for ids, windows in halves]

    def fitting_texts(self) -> tuple[Ids, Ids]:
        """Give the input ids [window, position] to fit the delivered repairs on, and the fewer for the search's."""
        length = min(self._chosen[0].settings.length, self.length)
        if sum(map(len, self._free)) < 2 * length:
            raise BbpError(
                "Half of the text has no room, beside the selection windows, for text to fit the repair on."
                " Give a longer text or more --items, or lower --windows-per-seed."
            )
        usual = max(65_536, 64 * self._plan.model[0].width)  # about 16 for each column of an MLP
        wanted = self._request.fit_tokens or max(usual, HELD_OUT_EVERY * self.length)
        ids = mixture(self._free, wanted, self.length, self.bos)
        if ids.size <= wanted - self.length:
            log.warning(
                f"The repair is fitted on {ids.size:,} tokens, not {wanted:,}, because its half of the text or"
                " task has no more to spare. A longer text, or more --items, gives a better repair."
            )
        return ids, mixture(
            self._free, min(wanted, max(usual // SEARCH_SHARE, HELD_OUT_EVERY * length)), length, self.bos
        )


def mixture(texts: Sequence[Ids], tokens: int, length: int, bos: int | None) -> Ids:
    """Make at least two windows [window, position], of this `length` if the texts last, to fit repairs on.

    The texts share the `tokens` equally, as far as each lasts. Their pieces are shuffled, so that each text is met at
    every position, and among the windows that are held out.
    """
    length = min(length, sum(map(len, texts)) // 2)
    size, chosen = min(PIECE, length), list[Ids]()
    left = max(2, -(-tokens // length)) * length
    for done, ids in enumerate(sorted(texts, key=len)):
        starts = np.arange(0, len(ids), size)
        count = min(len(starts), -(-left // (size * (len(texts) - done))) + 1)  # one more, since the last is short
        pieces = [ids[x : x + size] for x in starts[np.linspace(0, len(starts) - 1, count).astype(np.int64)]]
        chosen, left = chosen + pieces, max(0, left - sum(map(len, pieces)))
    joined = np.concatenate([chosen[index] for index in np.random.default_rng(0).permutation(len(chosen))])
    count = min(len(joined) // length, max(2, -(-tokens // length)))
    windows = joined[: count * length].reshape(count, length)
    return windows if bos is None else np.insert(windows, 0, bos, axis=1)


def outside(ids: Sequence[int], selection: Windows) -> Ids:
    """Give the tokens that lie between the selection windows, end to end."""
    tokens, length = np.asarray(ids, np.int64), selection.length
    placed = zip(selection.starts, selection.tokens, strict=True)
    if all(np.array_equal(tokens[start : start + length + 1], window) for start, window in placed):
        return np.delete(tokens, np.add.outer(selection.starts, np.arange(length + 1)))
    # Of a huge token file, `ids` are only a sample. What overlaps a window begins or ends with a phrase of it.
    size, stretches = min(MATCHED_TOKENS, length), tokens[: len(tokens) // length * length].reshape(-1, length)
    phrases = {tuple(x[start : start + size]) for x in selection.tokens.tolist() for start in range(len(x))}
    is_apart = [phrases.isdisjoint((tuple(x[:size]), tuple(x[-size:]))) for x in stretches]
    return np.compress(is_apart, stretches, axis=0).ravel()
