"""One sweep through depth, carrying the intact residual and every branch begun so far.

Branches share their state until their edits differ, so a bypass of block b costs only the blocks
after b, and each block's weights are needed once per batch.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bbp.core.interventions import PERTURBATIONS, Condition
from bbp.core.memory import tile_rows
from bbp.core.windows import Batch
from bbp.engine import metrics
from bbp.engine.interventions import INTACT, Branch, Chunk, Edit, Silence, Step, branch_of, silenceable
from bbp.engine.model import Model
from bbp.engine.perturbations import Targets, perturbed_branch
from bbp.engine.readout import Readout, reading_out

GPU_CHUNK_POSITIONS, MOST_CHUNK_WINDOWS = 2048, 18

Values = dict[str, NDArray[np.float32]]  # each [window, scored position]


@dataclass
class _Lane:
    """One chunk's way through the model. Tensors are [window, input position, ...]."""

    chunk: Chunk
    states: dict[Branch, Tensor]
    kept: dict[Branch, dict[str, Tensor]]


def measure(
    model: Model,
    batch: Batch,
    conditions: Sequence[Condition],
    *,
    targets: Targets | None = None,
    trace: bool = False,
    on_block: Callable[[], object] = lambda: None,
) -> dict[Condition, Values]:
    """Every condition's per-position values. `trace` adds the relative size at each boundary."""
    branches = {
        condition: perturbed_branch(condition, targets)
        if targets and condition.intervention in PERTURBATIONS
        else branch_of(condition)
        for condition in conditions
    }
    distinct = list(dict.fromkeys(branches.values()))
    lanes = _enter(model, batch)
    for block in _walk(model, lanes, distinct):
        sized = [x for x in distinct if x[-1][0] == block or (trace and x[-1][0] < block)]
        model.workers.map(partial(_keep_sizes, block, sized), lanes)
        on_block()
    values = _read_out(model, batch, lanes, distinct, trace)
    return {condition: values[branch] for condition, branch in branches.items()}


def update_sizes(model: Model, batch: Batch) -> NDArray[np.float32]:
    """[window, (r_nat, RMS(h+)), block, input position] of the intact pass."""

    def sizes(states: tuple[Tensor, Tensor]) -> Tensor:
        return torch.stack([metrics.relative_size(*states), metrics.rms(states[1])], dim=1)

    lanes = _enter(model, batch)
    before = [lane.states[INTACT] for lane in lanes]
    per_block = []
    for _ in _walk(model, lanes, []):
        after = [lane.states[INTACT] for lane in lanes]
        per_block.append(torch.cat(model.workers.map(sizes, zip(before, after, strict=True))))
        before = after
    return torch.stack(per_block, dim=2).cpu().numpy()


def chunk_windows(device: torch.device, length: int) -> int:
    """One window at a time on a CPU, where no result then depends on the batch or its order."""
    return min(max(1, GPU_CHUNK_POSITIONS // length), MOST_CHUNK_WINDOWS) if device.type == "cuda" else 1


def _enter(model: Model, batch: Batch) -> list[_Lane]:
    ids = torch.from_numpy(batch.inputs).to(model.device)
    size = chunk_windows(model.device, batch.targets.shape[1])
    lanes = []
    for start in range(0, len(ids), size):
        rows = slice(start, start + size)
        chunk = Chunk(rows, batch.windows[rows], batch.unscored, model.enter(ids[rows]))
        lanes.append(_Lane(chunk, {INTACT: chunk.entry.state}, defaultdict(dict)))
    return lanes


def _walk(model: Model, lanes: list[_Lane], branches: Collection[Branch]) -> Iterator[int]:
    """Advance every lane a block at a time. A state's key is the edits that it has had so far."""
    for block, module in enumerate(model.blocks):
        forks: dict[Branch, dict[Edit | None, None]] = defaultdict(dict)
        for branch in (INTACT, *branches):
            forks[tuple(edit for edit in branch if edit[0] < block)][dict(branch).get(block)] = None
        silences = any(isinstance(edit, Silence) for edits in forks.values() for edit in edits)
        sample = Step(model, lanes[0].chunk, block, lanes[0].states[INTACT])
        with (
            model.resident(block),
            model.accelerated(module),
            silenceable(sample) if silences else nullcontext(),
        ):
            work = [(lane, past, edits) for past, edits in forks.items() for lane in lanes]
            model.workers.map(partial(_advance, model, block), work)
        yield block


def _advance(model: Model, block: int, work: tuple[_Lane, Branch, Collection[Edit | None]]) -> None:
    lane, past, edits = work
    step = Step(model, lane.chunk, block, lane.states.pop(past))
    for edit in edits:
        if edit is None:
            lane.states[past] = step.h_plus
        else:
            branch = (*past, (block, edit))
            lane.states[branch], lane.kept[branch] = edit(step)


def _keep_sizes(block: int, branches: list[Branch], lane: _Lane) -> None:
    intact = lane.states[INTACT]
    for branch in branches:
        state, kept = lane.states[branch], lane.kept[branch]
        if branch[-1][0] < block:
            kept[f"r_after_{block}"] = metrics.relative_size(state, intact)
        elif "r_nat" not in kept:  # a perturbation has kept its own
            kept["r_nat"] = metrics.relative_size(state, intact)
            kept.update(metrics.angle_proxies(state, intact))


def _read_out(
    model: Model, batch: Batch, lanes: list[_Lane], branches: list[Branch], trace: bool
) -> dict[Branch, Values]:
    windows, length = batch.targets.shape
    next_tokens = torch.from_numpy(batch.targets).to(model.device)
    for lane in lanes:
        tables: list[dict[Any, Tensor]] = [lane.states, *lane.kept.values()]
        for table in tables:
            for key, tensor in table.items():
                table[key] = tensor[:, batch.unscored :].flatten(0, 1)
    rows = tile_rows(model.vocabulary, on_gpu=model.device.type == "cuda")
    tiles = [
        (lane, next_tokens[lane.chunk.rows].flatten(), slice(start, start + rows))
        for lane in lanes
        for start in range(0, len(lane.states[INTACT]), rows)
    ]
    with reading_out(model, lanes[0].states[INTACT][:4].nan_to_num()) as readout:
        scored = model.workers.map(partial(_score_tile, model, readout, branches, trace), tiles)

    # One copy to the host for the whole batch: nothing before this waits for the device.
    names = [(branch, name) for branch in (INTACT, *branches) for name in scored[0][branch]]
    columns = [torch.cat([tile[branch][name] for tile in scored]).view(windows * length, -1) for branch, name in names]
    host = torch.cat(columns, dim=1).cpu().numpy().reshape(windows, length, -1)
    parts = np.split(host, np.cumsum([column.shape[1] for column in columns])[:-1], axis=-1)
    values: dict[Branch, Values] = defaultdict(dict)
    for (branch, name), part in zip(names, parts, strict=True):
        values[branch][name] = part if name == "scores" else part[..., 0]
    for branch in branches:
        scores = values[branch].pop("scores")
        with np.errstate(invalid="ignore"):  # non-finite logits are the checks' to report
            values[branch].update(metrics.position_metrics(values[INTACT]["scores"], scores, model.dtype))
    return values


def _score_tile(
    model: Model, readout: Readout, branches: list[Branch], trace: bool, tile: tuple[_Lane, Tensor, slice]
) -> dict[Branch, dict[str, Tensor]]:
    lane, next_tokens, rows = tile
    intact_normed, intact_logits = readout(lane.states[INTACT][rows], intact=True)
    scorer = metrics.Scorer(intact_logits, next_tokens[rows])
    scored = {INTACT: {"scores": scorer.intact_scores}}
    for branch in branches:
        normed, logits = readout(lane.states[branch][rows])
        values = {name: tensor[rows] for name, tensor in lane.kept[branch].items()}
        values["scores"] = scorer(logits)
        if trace:
            values["r_final"] = metrics.relative_size(normed, intact_normed)
        if "injected" in values:
            values["readout_cosine"] = _readout_cosine(model, values.pop("injected"), scorer.intact_scores)
        scored[branch] = values
    return scored


def _readout_cosine(model: Model, injected: Tensor, intact_scores: Tensor) -> Tensor:
    """Of [row, width] with the unembedding of the intact top token less the runner-up's."""
    unembedding = model.head.get_parameter("weight")
    if unembedding.shape[1] != injected.shape[1]:
        raise model.unsupported("their unembedding is not as wide as the residual, which directions need")
    best, runner_up = (unembedding[intact_scores[:, k].long()].float() for k in (metrics.BEST, metrics.RUNNER_UP))
    return metrics.cosine(injected, best - runner_up).abs()
