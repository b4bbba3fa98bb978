"""The greedy search for the blocks to drop, and the simpler rules that it is compared with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bbp.analyses.phrases import named_blocks
from bbp.prune.subject import Costs, Means, cost_of, overall
from bbp.prune.terms import Blocks, Impossible

CostsOf = Callable[[Sequence[Blocks], str], Costs]  # measures sets of blocks, under a progress bar of the given name


def spans(interior: Sequence[int], count: int) -> list[Blocks]:
    """List every run of `count` consecutive interior blocks."""
    return [tuple(interior[start : start + count]) for start in range(len(interior) - count + 1)]


@dataclass
class Search:
    """Drops one block at a time, each time the one that leaves `metric` lowest. Ties go to the lower block."""

    interior: Sequence[int]
    metric: str
    measure: CostsOf  # on the selection windows
    can_build: Callable[[Blocks], bool]  # whether a model without these blocks can be exported
    can_lead_to: Callable[[Blocks, int], bool]  # whether they can be among so many whose loss keeps the pattern
    with_spans: bool  # also measure the runs of consecutive blocks, for `baselines`
    _measured: Costs = field(default_factory=dict)

    def dropping(self, count: int) -> list[Blocks]:
        """Return the greedy choices of 1, 2, ... and `count` blocks, or none if so many cannot be exported."""
        steps: list[Blocks] = []
        chosen: Blocks = ()
        was_free = True
        for size in range(1, count + 1):
            every = [(*chosen, block) for block in self.interior if block not in chosen]
            if not (candidates := [blocks for blocks in every if self.can_lead_to(blocks, count)]):
                return []
            others = spans(self.interior, size) if self.with_spans else []
            self._measure(candidates + others, f"Choosing block {size}")
            ranked = self._ranked(candidates, self.metric)
            # Where none can be built, a later step's may: blocks of two alternating kinds go in pairs.
            chosen = next(filter(self.can_build, ranked), ranked[0])
            steps.append(chosen)
            was_free = was_free and candidates == every and self.can_build(chosen)
        if was_free:
            return steps
        # A cheap first block may have forced dear ones on the search, so whole runs of blocks compete with its choice.
        rivals = [x for x in (chosen, *spans(self.interior, count)) if self.can_lead_to(x, count)]
        rivals = list(filter(self.can_build, rivals))
        self._measure(rivals, "Choosing blocks that can be exported")
        return [*steps[:-1], self._ranked(rivals, self.metric)[0]] if rivals else []

    def within(self, budget: float, final: Callable[[Blocks], Means]) -> list[Blocks]:
        """Return the greedy choices of 1, 2, ... blocks, for as long as the KL divergence stays within the budget.

        `final` measures a set as it will be delivered, which with repair is a little better than the search has it.
        """
        choices = []
        was_over = False
        is_free = all(self.can_lead_to((block,), 1) for block in self.interior)
        for steps in filter(None, map(self.dropping, range(1, len(self.interior) + 1))):
            choices.append(steps)
            is_over = all(overall(costs(steps[-1]), "kl") > budget for costs in (self._measured.__getitem__, final))
            if is_over and (is_free or was_over):  # under a pattern, a whole period can cost less than one block
                break
            was_over = is_over
        for steps in reversed(choices):
            if overall(final(steps[-1]), "kl") <= budget:
                return steps
        first = choices[0][-1]
        raise Impossible(
            f"No block can be dropped within --max-kl {budget:g}: the first choice, {named_blocks(first, 99)}, costs a"
            f" KL of {overall(final(first), 'kl'):.3g}. Raise the budget."
        )

    def baselines(self, count: int) -> dict[str, list[Blocks]]:
        """Return each simpler rule's choices of 1 to `count` blocks, from what a search `with_spans` has measured."""
        singles = spans(self.interior, 1)
        counts = range(1, count + 1)
        lowest, least_influence = (sum(self._ranked(singles, x), ()) for x in (self.metric, "block_influence"))
        return {
            "lowest_blocks": [lowest[:size] for size in counts],
            "best_span": [self._ranked(spans(self.interior, size), self.metric)[0] for size in counts],
            "block_influence": [least_influence[:size] for size in counts],
        }

    def _measure(self, sets: Sequence[Blocks], stage: str) -> None:
        if new := [blocks for blocks in sets if blocks not in self._measured]:
            self._measured |= self.measure(new, stage)

    def _ranked(self, sets: Sequence[Blocks], column: str) -> list[Blocks]:
        return sorted(sets, key=lambda blocks: cost_of(self._measured[blocks], column))
