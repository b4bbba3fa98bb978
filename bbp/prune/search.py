"""The greedy search for the blocks to drop, and the simpler rules that it is compared with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from bbp.prune.subject import Costs, overall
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
    can_export: Callable[[Blocks], bool]
    with_spans: bool  # also measure the runs of consecutive blocks, for `baselines`
    _measured: Costs = field(default_factory=dict)

    def dropping(self, count: int) -> list[Blocks]:
        """Return the greedy choices of 1, 2, ... and `count` blocks. The last is one that can be exported."""
        steps = list(islice(self._steps(f" of {count}"), count))
        if not self.can_export(steps[-1]):
            allowed = [span for span in spans(self.interior, count) if self.can_export(span)]
            self._measured |= self.measure(allowed, "Choosing blocks that can be exported")
            steps[-1] = self._ranked(allowed, self.metric)[0]
        return steps

    def within(self, budget: float, final: CostsOf) -> list[Blocks]:
        """Return the greedy choices of 1, 2, ... blocks, for as long as the KL divergence stays within the budget.

        `final` measures a set as it will be delivered, which with repair is a little better than the search has it.
        """

        def final_kl(blocks: Blocks) -> float:
            return overall(final([blocks], f"Checking {len(blocks)} blocks against the budget")[blocks], "kl")

        steps: list[Blocks] = []
        for blocks in self._steps(""):
            steps.append(blocks)
            if overall(self._measured[blocks], "kl") > budget and final_kl(blocks) > budget:
                break
        first = steps[0]
        while steps and not (self.can_export(steps[-1]) and final_kl(steps[-1]) <= budget):
            steps.pop()
        if steps:
            return steps
        if final_kl(first) <= budget:
            raise Impossible(f"No choice within --max-kl {budget:g} can be exported. Raise it, or use --drop.")
        raise Impossible(
            f"No block can be dropped within --max-kl {budget:g}: the first choice, block {first[0]}, costs a KL of"
            f" {final_kl(first):.3g}. Raise the budget."
        )

    def baselines(self, count: int) -> dict[str, list[Blocks]]:
        """Return each simpler rule's choices of 1 to `count` blocks, from what a search `with_spans` has measured."""
        singles, counts = spans(self.interior, 1), range(1, count + 1)
        lowest, least_influence = (sum(self._ranked(singles, x), ()) for x in (self.metric, "block_influence"))
        return {
            "lowest_blocks": [lowest[:size] for size in counts],
            "best_span": [self._ranked(spans(self.interior, size), self.metric)[0] for size in counts],
            "block_influence": [least_influence[:size] for size in counts],
        }

    def _steps(self, out_of: str) -> Iterator[Blocks]:
        """Yield the blocks that are chosen so far, with one more each time."""
        chosen: Blocks = ()
        for count in range(1, len(self.interior) + 1):
            candidates = [(*chosen, block) for block in self.interior if block not in chosen]
            others = spans(self.interior, count) if self.with_spans else []
            self._measured |= self.measure(candidates + others, f"Choosing block {count}{out_of}")
            ranked = self._ranked(candidates, self.metric)
            # Where none can be exported, a later step may still: blocks of two alternating kinds go in pairs.
            chosen = next(filter(self.can_export, ranked), ranked[0])
            yield chosen

    def _ranked(self, sets: Sequence[Blocks], column: str) -> list[Blocks]:
        return sorted(sets, key=lambda blocks: overall(self._measured[blocks], column))
