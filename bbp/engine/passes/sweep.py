"""One sweep through depth, carrying the intact residual and every branch begun so far.

Branches share their state until their edits differ, so a bypass of block b costs only the blocks
after b, and each block's weights are needed once per batch.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine.hardware.memory import chunk_windows
from bbp.engine.model.opened import Model
from bbp.engine.model.probing import Unsuited
from bbp.engine.model.readout import Readout, reading_out
from bbp.engine.passes import metrics, scoring
from bbp.engine.passes.interventions import INTACT, Branch, Chunk, Edit, Step, calls_of, silenceable
from bbp.engine.passes.perturbations import Targets
from bbp.engine.passes.prefixes import find_prefixes, once_per_prefix
from bbp.engine.passes.rounding import rounded_weights
from bbp.engine.passes.scoring import Sample, Tile, Values


@dataclass
class Lane:
    """The residuals of one chunk of windows on its way through the model, one for each branch.

    Tensors are [row, input position, ...], and after the last block [prediction, ...].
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
    """Measure every condition's values [prediction] on the batch.

    Perturbations need `targets`, and are also traced: their relative size is kept after each later block. `sample` is
    filled in on the way. `on_progress` is told each further number of windows that is done, which may be a fraction.
    """
    branches = scoring.branches_of(model, conditions, targets)
    trace = targets is not None
    distinct = list(dict.fromkeys(branches.values()))
    lanes = _enter(model, batch, distinct)
    # Items have so few predictions that a lane's would not fill a tile. A text's stay apart, to round the same always.
    groups = [[lane] for lane in lanes] if batch.kind == "text" else [lanes]
    for lane in groups[0]:
        lane.branches = list(dict.fromkeys([*distinct, *(sample.branches if sample else ())]))
    ends = {0: "first", len(model.blocks) - 1: "last"}
    for block in range(len(model.blocks)):
        inputs = [(lane, lane.states[INTACT]) for lane in lanes if block in ends]
        _run_block(model, lanes, block)
        while inputs:
            lane, h = inputs.pop()
            lane.kept[INTACT] |= scoring.end_sizes(ends[block], h, lane.states[INTACT])
        model.workers.map(partial(_keep_sizes, block, trace), lanes)
        on_progress(0.7 * len(batch.windows) / len(model.blocks))  # the rest is the readout
    if sample:
        sample.states = {branch: lanes[0].states[branch] for branch in (INTACT, *sample.branches)}
    joined = [_scored_only(model, group) for group in groups]
    tiles = _read_out(model, joined, trace)
    if sample:
        sample.batch = lanes[0].chunk.batch
        first = scoring.collect(model, [x for lane, x in tiles if lane is joined[0][0]], sample.branches)
        count = len(sample.batch.targets)
        sample.values = {branch: {name: x[:count] for name, x in arrays.items()} for branch, arrays in first.items()}
    on_progress(0.3 * len(batch.windows))
    values = scoring.collect(model, [tile for _, tile in tiles], distinct)
    return {condition: values[branch] for condition, branch in branches.items()}


def intact_steps(model: Model, batch: Batch) -> Iterator[tuple[int, Batch, Tensor, Tensor]]:
    """Yield each block of the intact pass, with a part of the batch and its h and h+, each [row, position, width]."""
    lanes = _enter(model, batch, [])
    for block in range(len(model.blocks)):
        before = [lane.states[INTACT] for lane in lanes]
        _run_block(model, lanes, block)
        for lane, h in zip(lanes, before, strict=True):
            yield block, lane.chunk.batch, h, lane.states[INTACT]


def chunks_of(model: Model, batch: Batch) -> Iterator[Chunk]:
    """Divide a batch into the tensors that go through the model, and take each up to the first block."""
    # Items come in ever new shapes, and to probe the kernels for each would be slow.
    model.packer.probed_rows = None if batch.kind == "text" else 256
    if batch.kind != "text" and batch.longest > (model.short_context or batch.longest):
        raise Unsuited("its position encoding changes with the length, so items cannot share a tensor")
    start = 0
    for part in batch.parts(chunk_windows(batch.room, on_gpu=model.device.type == "cuda")):
        rows = slice(start, start + len(part.windows))
        entry = model.enter(torch.from_numpy(part.inputs).to(model.device))
        yield Chunk(rows, part, entry, find_prefixes(part, model.device))
        start = rows.stop


@contextmanager
def accelerated(model: Model, block: int, chunks: Iterable[Chunk]) -> Iterator[None]:
    """While this lasts, the block runs on bbp's kernels, and computes what these chunks' rows share only once."""
    module = model.blocks[block]
    shares = any(chunk.prefixes for chunk in chunks)
    with model.accelerated(module), once_per_prefix(module, model.local) if shares else nullcontext():
        yield


def score_lanes(model: Model, lanes: list[Lane]) -> dict[Branch, Values]:
    """Give each branch's values [prediction], for lanes that have been through the last block."""
    tiles = _read_out(model, [_scored_only(model, lanes)], trace=False)
    return scoring.collect(model, [tile for _, tile in tiles], lanes[0].branches)


def _enter(model: Model, batch: Batch, branches: list[Branch]) -> list[Lane]:
    return [Lane(x, branches, {INTACT: x.entry.state}, defaultdict(dict)) for x in chunks_of(model, batch)]


def _run_block(model: Model, lanes: list[Lane], block: int) -> None:
    """Take every state of every lane through the block. A state's key is the edits that it has had so far."""
    work = [(lane, past, edits) for lane in lanes for past, edits in _forks(lane.branches, block).items()]
    calls = calls_of(edit for _, _, edits in work for edit in edits)
    with ExitStack() as stack:
        for needed in sorted({block, *(call.block for call in calls)}):
            stack.enter_context(model.resident(needed))
        stack.enter_context(rounded_weights(model, calls, lanes[0].states[INTACT].shape[-1]))
        stack.enter_context(accelerated(model, block, (lane.chunk for lane in lanes)))
        stack.enter_context(silenceable(Step(model, lanes[0].chunk, block, lanes[0].states[INTACT]), calls))
        model.workers.map(partial(_advance, model, block), work)


def _forks(branches: Collection[Branch], block: int) -> dict[Branch, dict[Edit | None, None]]:
    """List the edits to make to each state that arrives at this block. None runs the block as it is."""
    forks: dict[Branch, dict[Edit | None, None]] = defaultdict(dict)
    for branch in (INTACT, *branches):
        forks[tuple(edit for edit in branch if edit[0] < block)][dict(branch).get(block)] = None
    return forks


def _advance(model: Model, block: int, work: tuple[Lane, Branch, Collection[Edit | None]]) -> None:
    lane, past, edits = work
    step = Step(model, lane.chunk, block, lane.states.pop(past))
    for edit in edits:
        if edit is None:
            lane.states[past] = step.h_plus
        else:
            branch = (*past, (block, edit))
            lane.states[branch], lane.kept[branch] = edit(step)


def _keep_sizes(block: int, trace: bool, lane: Lane) -> None:
    for branch in lane.branches:
        if branch[-1][0] == block or (trace and branch[-1][0] < block):
            scoring.keep_sizes(branch, block, lane.states[branch], lane.states[INTACT], lane.kept[branch])


def _scored_only(model: Model, lanes: list[Lane]) -> tuple[Lane, Tensor]:
    """Move the lanes' scored positions into the first lane, and return that with their true tokens."""
    places = [tuple(torch.from_numpy(lane.chunk.batch.scored).to(model.device)) for lane in lanes]
    kept: list[list[dict[Any, Tensor]]] = [[x.kept[branch] for x in lanes] for branch in lanes[0].kept]
    for tables in ([x.states for x in lanes], *kept):
        for key in list(tables[0]):
            tables[0][key] = torch.cat([table.pop(key)[place] for table, place in zip(tables, places, strict=True)])
    return lanes[0], torch.from_numpy(np.concatenate([lane.chunk.batch.targets for lane in lanes])).to(model.device)


def _read_out(model: Model, joined: list[tuple[Lane, Tensor]], trace: bool) -> list[tuple[Lane, Tile]]:
    work = [
        (lane, next_tokens, slice(start, start + model.tile_rows))
        for lane, next_tokens in joined
        for start in range(0, len(next_tokens), model.tile_rows)
    ]
    with reading_out(model, joined[0][0].states[INTACT][:4].nan_to_num()) as readout:
        tiles = model.workers.map(partial(_score_tile, model, readout, trace), work)
    return [(lane, tile) for (lane, _, _), tile in zip(work, tiles, strict=True)]


def _score_tile(model: Model, readout: Readout, trace: bool, work: tuple[Lane, Tensor, slice]) -> Tile:
    lane, next_tokens, rows = work
    intact_normed, intact_logits = readout(lane.states[INTACT][rows], intact=True)
    scorer = metrics.Scorer(intact_logits, next_tokens[rows], model.local)
    tile = {INTACT: {"scores": scorer.intact_scores} | {name: x[rows] for name, x in lane.kept[INTACT].items()}}
    for branch in lane.branches:
        normed, logits = readout(lane.states[branch][rows])
        tile[branch] = scoring.score(model, scorer, logits, {name: x[rows] for name, x in lane.kept[branch].items()})
        if trace:
            tile[branch]["r_final"] = metrics.relative_size(normed, intact_normed)
    return tile
