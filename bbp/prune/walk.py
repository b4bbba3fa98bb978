"""Measuring many repaired models in one pass through depth. They share their residual until they differ.

This is apart from `engine/sweep.py`, which runs all its branches through a block at once, on several threads that
share the block's weights. A repair changes those weights, so here the models take turns at each block, one repair at
a time. The sweep would need that second loop for repairs alone, and its edits, sizes and traces are of no use here.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.windows import Batch
from bbp.engine.model.opened import Model
from bbp.engine.model.readout import Readout, reading_out
from bbp.engine.passes import metrics
from bbp.engine.passes.interventions import Chunk, Step
from bbp.engine.passes.scoring import Values, from_scores
from bbp.engine.passes.sweep import accelerated, chunks_of
from bbp.prune.folds import Repair, repaired
from bbp.prune.terms import Blocks, Gap, gaps_of

Gaps = tuple[Gap, ...]  # names a model by its gaps, or the model's past by those whose host has already run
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
    """Measure every metric, as [prediction], for the repaired model without each of these sets of blocks.

    Repaired weights are rounded to the dtype `stored`, as they will be in the export.
    """
    models = [tuple(gaps_of(dropped)) for dropped in sets]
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
    intact, *changed = _scores(model, lanes, models)
    return [from_scores(intact, scores, model.dtype) for scores in changed]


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


def _scores(model: Model, lanes: list[PastStates], models: list[Gaps]) -> NDArray[np.float32]:
    """Score each model's logits against the intact ones, as [model, prediction, score] with the intact model first."""
    places = [tuple(torch.from_numpy(chunk.batch.scored).to(model.device)) for chunk, _ in lanes]
    scored = {
        gaps: torch.cat([states.pop(gaps)[place] for (_, states), place in zip(lanes, places, strict=True)])
        for gaps in {INTACT, *models}
    }
    targets = torch.from_numpy(np.concatenate([chunk.batch.targets for chunk, _ in lanes])).to(model.device)
    spans = [slice(start, start + model.tile_rows) for start in range(0, len(targets), model.tile_rows)]
    tiles = [([scored[gaps][span] for gaps in (INTACT, *models)], targets[span]) for span in spans]
    with reading_out(model, tiles[0][0][0][:4].nan_to_num()) as readout:
        return torch.cat(model.workers.map(partial(_score_tile, model, readout), tiles), dim=1).cpu().numpy()


def _score_tile(model: Model, readout: Readout, tile: tuple[list[Tensor], Tensor]) -> Tensor:
    (intact, *changed), targets = tile
    scorer = metrics.Scorer(readout(intact, intact=True)[1], targets, model.local)
    return torch.stack([scorer.intact_scores, *(scorer(readout(state)[1]) for state in changed)])
