"""One sweep through depth, carrying the intact residual and every branch begun so far.

Branches share their state until their edits differ, so a bypass of block b costs only the blocks
after b, and each block's weights are needed once per batch.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine import metrics, scoring
from bbp.engine.interventions import INTACT, Branch, Chunk, Edit, Step, calls_of, silenceable
from bbp.engine.memory import chunk_windows
from bbp.engine.model import Model
from bbp.engine.perturbations import Targets
from bbp.engine.readout import Readout, reading_out
from bbp.engine.scoring import Sample, Tile, Values


@dataclass
class _Lane:
    """The residuals of one chunk of windows on its way through the model, one for each branch.

    Tensors are [window, input position, ...].
    """

    chunk: Chunk
    branches: list[Branch]
    states: dict[Branch, Tensor]
    kept: dict[Branch, dict[str, Tensor]]


def measure(
    model: Model,
    batch: Batch,
    conditions: Sequence[Condition],
    *,
    targets: Targets | None = None,
    sample: Sample | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> dict[Condition, Values]:
    """Measure every condition's values [window, position] on the batch.

    Perturbations need `targets`, and are also traced: their relative size is kept after each later block. `sample` is
    filled in on the way. `on_progress` is told each further number of windows that is done, which may be a fraction.
    """
    branches, trace = scoring.branches_of(conditions, targets), targets is not None
    distinct = list(dict.fromkeys(branches.values()))
    lanes = _enter(model, batch, distinct)
    if sample:
        lanes[0].branches = list(dict.fromkeys([*distinct, *sample.branches]))
    for block in range(len(model.blocks)):
        _run_block(model, lanes, block)
        model.workers.map(partial(_keep_sizes, block, trace), lanes)
        on_progress(0.7 * len(batch.windows) / len(model.blocks))  # the rest is the readout
    if sample:
        sample.states = {branch: lanes[0].states[branch] for branch in (INTACT, *sample.branches)}
    tiles, length = _read_out(model, batch, lanes, trace), batch.targets.shape[1]
    if sample:
        sample.values = scoring.collect(model, [x for lane, x in tiles if lane is lanes[0]], sample.branches, length)
    on_progress(0.3 * len(batch.windows))
    values = scoring.collect(model, [tile for _, tile in tiles], distinct, length)
    return {condition: values[branch] for condition, branch in branches.items()}


def update_sizes(model: Model, batch: Batch) -> NDArray[np.float32]:
    """Measure each block's update in the intact pass: [window, (r_nat, RMS(h+)), block, input position]."""

    def sizes(states: tuple[Tensor, Tensor]) -> Tensor:
        return torch.stack([metrics.relative_size(*states), metrics.rms(states[1])], dim=1)

    lanes = _enter(model, batch, [])
    before = [lane.states[INTACT] for lane in lanes]
    per_block = []
    for block in range(len(model.blocks)):
        _run_block(model, lanes, block)
        after = [lane.states[INTACT] for lane in lanes]
        per_block.append(torch.cat(model.workers.map(sizes, zip(before, after, strict=True))))
        before = after
    return torch.stack(per_block, dim=2).cpu().numpy()


def _enter(model: Model, batch: Batch, branches: list[Branch]) -> list[_Lane]:
    ids = torch.from_numpy(batch.inputs).to(model.device)
    size = chunk_windows(batch.targets.shape[1], on_gpu=model.device.type == "cuda")
    lanes = []
    for start in range(0, len(ids), size):
        rows = slice(start, start + size)
        chunk = Chunk(rows, batch.windows[rows], batch.unscored, model.enter(ids[rows]))
        lanes.append(_Lane(chunk, branches, {INTACT: chunk.entry.state}, defaultdict(dict)))
    return lanes


def _run_block(model: Model, lanes: list[_Lane], block: int) -> None:
    """Take every state of every lane through the block. A state's key is the edits that it has had so far."""
    work = [(lane, past, edits) for lane in lanes for past, edits in _forks(lane.branches, block).items()]
    calls = calls_of(edit for _, _, edits in work for edit in edits)
    with ExitStack() as stack:
        for needed in sorted({block, *(call.block for call in calls)}):
            stack.enter_context(model.resident(needed))
        stack.enter_context(model.accelerated(model.blocks[block]))
        stack.enter_context(silenceable(Step(model, lanes[0].chunk, block, lanes[0].states[INTACT]), calls))
        model.workers.map(partial(_advance, model, block), work)


def _forks(branches: Collection[Branch], block: int) -> dict[Branch, dict[Edit | None, None]]:
    """List the edits to make to each state that arrives at this block. None runs the block as it is."""
    forks: dict[Branch, dict[Edit | None, None]] = defaultdict(dict)
    for branch in (INTACT, *branches):
        forks[tuple(edit for edit in branch if edit[0] < block)][dict(branch).get(block)] = None
    return forks


def _advance(model: Model, block: int, work: tuple[_Lane, Branch, Collection[Edit | None]]) -> None:
    lane, past, edits = work
    step = Step(model, lane.chunk, block, lane.states.pop(past))
    for edit in edits:
        if edit is None:
            lane.states[past] = step.h_plus
        else:
            branch = (*past, (block, edit))
            lane.states[branch], lane.kept[branch] = edit(step)


def _keep_sizes(block: int, trace: bool, lane: _Lane) -> None:
    for branch in lane.branches:
        if branch[-1][0] == block or (trace and branch[-1][0] < block):
            scoring.keep_sizes(branch, block, lane.states[branch], lane.states[INTACT], lane.kept[branch])


def _read_out(model: Model, batch: Batch, lanes: list[_Lane], trace: bool) -> list[tuple[_Lane, Tile]]:
    next_tokens = torch.from_numpy(batch.targets).to(model.device)
    for lane in lanes:
        tables: list[dict[Any, Tensor]] = [lane.states, *lane.kept.values()]
        for table in tables:
            for key, tensor in table.items():
                table[key] = tensor[:, batch.unscored :].flatten(0, 1)
    work = [
        (lane, next_tokens[lane.chunk.rows].flatten(), slice(start, start + model.tile_rows))
        for lane in lanes
        for start in range(0, len(lane.states[INTACT]), model.tile_rows)
    ]
    with reading_out(model, lanes[0].states[INTACT][:4].nan_to_num()) as readout:
        tiles = model.workers.map(partial(_score_tile, model, readout, trace), work)
    return [(lane, tile) for (lane, _, _), tile in zip(work, tiles, strict=True)]


def _score_tile(model: Model, readout: Readout, trace: bool, work: tuple[_Lane, Tensor, slice]) -> Tile:
    lane, next_tokens, rows = work
    intact_normed, intact_logits = readout(lane.states[INTACT][rows], intact=True)
    scorer = metrics.Scorer(intact_logits, next_tokens[rows])
    tile = {INTACT: {"scores": scorer.intact_scores}}
    for branch in lane.branches:
        normed, logits = readout(lane.states[branch][rows])
        tile[branch] = scoring.score(model, scorer, logits, {name: x[rows] for name, x in lane.kept[branch].items()})
        if trace:
            tile[branch]["r_final"] = metrics.relative_size(normed, intact_normed)
    return tile
