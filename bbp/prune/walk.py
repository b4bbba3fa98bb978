"""Measuring many repaired models in one pass through depth. They share their residual until they differ.

The engine's sweep runs all its branches through a block at once, on several threads that share the block's weights.
A repair changes those weights, so here the models take turns at each block, one repair at a time. After the last
block, they are scored as the sweep's branches are.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine.model.opened import Model
from bbp.engine.passes.interventions import Chunk, Step, branch_of
from bbp.engine.passes.scoring import Values
from bbp.engine.passes.sweep import Lane, accelerated, chunks_of, score_lanes
from bbp.prune.folds import Repair, repaired
from bbp.prune.terms import Blocks, Gap, gaps_of

Gaps = tuple[Gap, ...]  # a model's, or those repaired so far, which are its past. Equal pasts share a residual.
PastStates = tuple[Chunk, dict[Gaps, Tensor]]  # a few windows, and each past's residual [window, position, width]
INTACT: Gaps = ()


def measure(
    model: Model,
    batch: Batch,
    sets: Sequence[Blocks],
    repair_of: Callable[[Gap], Repair | None],
    stored: torch.dtype,
    on_block: Callable[[], object] = lambda: None,
) -> list[Values]:
    """Measure every metric, as [prediction], for the repaired model without each of these distinct sets of blocks.

    Repaired weights are rounded to the dtype `stored`, as they will be in the export.
    """
    models = {tuple(gaps_of(dropped)): branch_of(Condition.dropping(dropped)) for dropped in sets}
    lanes: list[PastStates] = [(chunk, {INTACT: chunk.entry.state}) for chunk in chunks_of(model, batch)]
    for block, module in enumerate(model.blocks):
        with model.resident(block):
            for gap, pasts in _steps(block, [INTACT, *models]):
                repair = repair_of(gap) if gap else None
                with repaired(module, repair, stored), accelerated(model, block, (chunk for chunk, _ in lanes)):
                    work = [(lane, past) for past in pasts for lane in lanes]
                    model.workers.map(partial(_advance, model, block, gap), work)
        needed = {_past(gaps, block + 1) for gaps in (INTACT, *models)}
        for _, states in lanes:
            for past in states.keys() - needed:
                del states[past]
        on_block()
    branches = list(models.values())
    finished = []
    for chunk, states in lanes:
        by_branch = {branch: states.pop(gaps) for gaps, branch in {INTACT: (), **models}.items()}
        finished.append(Lane(chunk, branches, by_branch, defaultdict(dict)))
    values = score_lanes(model, finished)
    return [values[branch] for branch in branches]


def _past(gaps: Gaps, block: int) -> Gaps:
    return tuple(gap for gap in gaps if gap.host < block)


def _steps(block: int, models: Iterable[Gaps]) -> list[tuple[Gap | None, Collection[Gaps]]]:
    """List the gaps whose repair this block is run with, each with the pasts that need it.

    None stands for the block as it is. It comes last, because it overwrites the states that the others start from.
    """
    steps: dict[Gap | None, dict[Gaps, None]] = defaultdict(dict)
    for gaps in models:
        if not any(gap.first <= block <= gap.last for gap in gaps):
            steps[next((gap for gap in gaps if gap.host == block), None)][_past(gaps, block)] = None
    return sorted(steps.items(), key=lambda step: step[0] is None)


def _advance(model: Model, block: int, gap: Gap | None, work: tuple[PastStates, Gaps]) -> None:
    (chunk, states), past = work
    states[(*past, gap) if gap else past] = Step(model, chunk, block, states[past]).h_plus
