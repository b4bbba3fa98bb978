"""Whole forward passes, with hooks that make each branch's edits.

This takes about twice as long as the sweep, but assumes nothing about what a model does between its blocks.
Passes run in turn, since such a model may keep state on itself or gather its weights from other processes. A pass has
one window and one branch, except in a sharded model, where several share the gathering of the weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bbp.core.errors import BbpError
from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine.model.opened import Entry, Model
from bbp.engine.model.residual import Arguments, position_axis
from bbp.engine.passes import metrics, scoring
from bbp.engine.passes.interventions import INTACT, Branch, Chunk, Edit, Step, calls_of, silenceable
from bbp.engine.passes.perturbations import Targets
from bbp.engine.passes.rounding import rounded_weights
from bbp.engine.passes.scoring import Sample, Tile, Values

LEAST_RESIDUAL_COSINE = 0.3  # between a typical block's input and output; a bare update's is near 0


class _Pass:
    """One forward pass, with a copy of some windows for each of its branches.

    `batch` has one row for each window, and `rows` says where it lies in the whole batch.
    The first pass of these windows has the intact branch first, and keeps its residuals to compare others with.
    """

    def __init__(
        self, model: Model, batch: Batch, rows: slice, branches: Sequence[Branch], intact: "_Pass | None", trace: bool
    ) -> None:
        self._model = model
        self._branches = branches
        self._intact = intact
        self._trace = trace
        ids = torch.from_numpy(batch.inputs).to(model.device)
        (self._windows, self._length) = ids.shape
        self._is_editing = False
        self._is_shared = len(branches) * self._windows > 1
        self.arguments: list[Arguments] = []  # each block's
        self._chunk = Chunk(rows, batch, Entry(ids, self.arguments))
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.kept: list[dict[str, Tensor]] = [{} for _ in branches]
        with ExitStack() as hooks:
            hooks.enter_context(model.weights_on_demand())
            for index, block in enumerate(model.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._before, index), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._after, index)))
            if trace:
                hooks.enter_context(model.head.register_forward_pre_hook(self._note_head_input))
            logits = model.logits(ids.repeat(len(branches), 1))
        self.logits = logits.split(self._windows)  # each branch's [window, position, vocabulary]
        if len(self.arguments) != len(model.blocks):
            raise self._out_of_order()

    def _out_of_order(self) -> BbpError:
        return self._model.unsupported("they do not run each of their blocks once, in the order listed")

    def _rows_of(self, copy: int) -> slice:
        return slice(copy * self._windows, (copy + 1) * self._windows) if self._is_shared else slice(None)

    def by_position(self, state: Tensor, copy: int = 0) -> Tensor:
        """Lay a branch's residual out as [window, position, width]. Parallel streams (Gemma-3n) lie side by side."""
        if self._is_shared:
            return state[self._rows_of(copy)]
        if (axis := position_axis(state, self._length)) < 0:
            raise self._model.unsupported("their residual does not have one row for each token")
        return state.movedim(axis, 0).reshape(1, self._length, -1)

    def _before(self, index: int, _block: nn.Module, *arguments: Any) -> None:
        if self._is_editing:
            return
        if index != len(self.arguments):
            raise self._out_of_order()
        self.arguments.append(arguments)
        self._h = self._model.residual.read(arguments).to(self._model.device, copy=True)  # the block may add to it

    def _after(self, index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        if self._is_editing:
            return None
        model = self._model
        handed_on = self._model.residual.of(output)
        if handed_on.shape != self._h.shape:
            raise model.unsupported(f"block {index} changes the shape of the residual, so it cannot be bypassed")
        state = handed_on.to(model.device, copy=True)
        if self._intact is None:
            self.inputs.append(self.by_position(self._h).clone())
            self.outputs.append(self.by_position(state).clone())
        for copy, branch in enumerate(self._branches):
            if edit := dict(branch).get(index):
                self._edit(state, index, copy, edit)
                output = model.residual.replace(output, state.to(handed_on.device))
            if branch and (index == branch[-1][0] or (self._trace and index > branch[-1][0])):
                intact = (self._intact or self).outputs[index]
                scoring.keep_sizes(branch, index, self.by_position(state, copy), intact, self.kept[copy])
        if index == len(model.blocks) - 1:
            self.last_states = [state[self._rows_of(copy)].clone() for copy in range(len(self._branches))]
        return output

    def _edit(self, state: Tensor, index: int, copy: int, edit: Edit) -> None:
        """Edit one branch's rows of `state`. A block that runs again gets all rows, to suit its other arguments."""
        step = Step(self._model, self._chunk, index, self._h.clone(), state.clone())
        rows = self._rows_of(copy)
        self._is_editing = True
        calls = calls_of([edit])
        with (
            rounded_weights(self._model, calls, state.shape[-1]),
            silenceable(step, calls),
        ):
            edited, self.kept[copy] = edit(step)
        self._is_editing = False
        state[rows] = edited[rows]

    def _note_head_input(self, _head: nn.Module, args: tuple[Any, ...]) -> None:
        self.head_input = args[0]
        if self._intact is not None:
            self.kept[0]["r_final"] = metrics.relative_size(self.head_input, self._intact.head_input)


def measure(
    model: Model,
    batch: Batch,
    conditions: Sequence[Condition],
    *,
    targets: Targets | None = None,
    sample: Sample | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> dict[Condition, Values]:
    """Measure every condition's values [prediction] on the batch. The arguments are those of `sweep.measure`."""
    branches = scoring.branches_of(model, conditions, targets)
    trace = targets is not None
    distinct = list(dict.fromkeys(branches.values()))
    count = len(batch.windows)
    batch = batch.one_row_each()
    copies = len({INTACT, *distinct, *(sample.branches if sample else ())})
    model.pass_rows = min(model.pass_rows, copies * len(batch.windows))
    at_once = max(1, model.pass_rows // copies)
    tiles: list[Tile] = []
    for start in range(0, len(batch.windows), at_once):
        rows = slice(start, start + at_once)
        first_sample = sample if start == 0 else None
        part = batch.part(rows)
        tiles += _measure_windows(model, part, rows, distinct, trace, first_sample)
        if first_sample:
            first_sample.batch = part
            first_sample.values = scoring.collect(model, tiles, first_sample.branches)
        on_progress(count * len(part.windows) / len(batch.windows))
    values = scoring.collect(model, tiles, distinct)
    return {condition: values[branch] for condition, branch in branches.items()}


def _in_groups(branches: list[Branch], most: int) -> list[list[Branch]]:
    """Divide branches among the fewest passes. Intact ones fill the last, since equal shapes round alike."""
    size = math.ceil(len(branches) / math.ceil(len(branches) / most))
    return [[*branches[start:], *[INTACT] * size][:size] for start in range(0, len(branches), size)]


def _measure_windows(
    model: Model, batch: Batch, rows: slice, branches: list[Branch], trace: bool, sample: Sample | None
) -> list[Tile]:
    branches = list(dict.fromkeys([INTACT, *branches, *(sample.branches if sample else ())]))
    groups = _in_groups(branches, model.pass_rows)
    intact = _Pass(model, batch, rows, groups[0], None, trace)
    logits = intact.logits[0]
    model.vocabulary = model.vocabulary or logits.shape[-1]
    model.dtype = max(model.dtype, logits.dtype, key=lambda dtype: torch.finfo(dtype).eps)  # under autocast
    if batch.targets.max() >= logits.shape[-1]:
        raise BbpError(f"Token id {batch.targets.max():,} has no logit. Use the model's own tokenizer.")
    if sample:
        _require_residual_blocks(model, intact)
        sample.states[INTACT] = intact.last_states[0]
    moves = any(call.block != block for branch in branches for block, edit in branch for call in calls_of([edit]))
    if moves and not all(_handed_on_unchanged(intact)):  # a skip connection would meet the wrong residual
        raise BbpError(
            "This model changes the residual between its blocks, so bbp cannot exchange two of them, or repeat several."
            " Leave out the interventions swap and repeat:N."
        )
    table = torch.from_numpy(np.vstack([batch.scored, batch.targets])).to(model.device)
    spans = [tuple(x) for x in table.split(model.tile_rows, dim=1)]  # each tile's rows, positions and true tokens

    def scorer(span: tuple[Tensor, ...]) -> metrics.Scorer:
        """Make the scorer of a tile. Each branch gets a new one, because it keeps arrays as large as its logits."""
        return metrics.Scorer(logits[span[:2]], span[2], model.local)

    ends = scoring.end_sizes("first", intact.inputs[0], intact.outputs[0])
    ends |= scoring.end_sizes("last", intact.inputs[-1], intact.outputs[-1])
    tiles: list[Tile] = [
        {INTACT: {"scores": scorer(span).intact_scores} | {name: x[span[:2]] for name, x in ends.items()}}
        for span in spans
    ]
    for group in groups:
        changed = intact if group is groups[0] else _Pass(model, batch, rows, group, intact, trace)
        for copy, branch in enumerate(group):
            if sample and branch in sample.branches:
                sample.states[branch] = changed.last_states[copy]
            for span, tile in zip(spans, tiles, strict=True) if branch else ():
                kept = {name: x[span[:2]] for name, x in changed.kept[copy].items()}
                tile[branch] = scoring.score(model, scorer(span), changed.logits[copy][span[:2]], kept)
        del changed  # or its logits would last through the next pass
    return tiles


def _handed_on_unchanged(intact: _Pass) -> list[bool]:
    """Say for each block but the last whether the next one receives its output."""
    pairs = zip(intact.outputs, intact.inputs[1:], strict=False)
    return [torch.equal(sent.to(received).nan_to_num(), received.nan_to_num()) for sent, received in pairs]


def _require_residual_blocks(model: Model, intact: _Pass) -> None:
    """Refuse blocks whose first argument and first output are not the residual, since a bypass hands the one on."""
    is_chain = any(_handed_on_unchanged(intact))
    cosines = [float(metrics.cosine(*pair).mean()) for pair in zip(intact.inputs, intact.outputs, strict=True)]
    is_unlike = median(cosines) < LEAST_RESIDUAL_COSINE
    doubts = []  # for each block but the first, whether another argument seems to be the residual
    for sent, received, call in zip(intact.outputs, intact.inputs[1:], intact.arguments[1:], strict=False):
        first = model.residual.read(call)
        given = () if model.residual.is_pair else (*call[0], *call[1].values())
        others = [x for x in given if isinstance(x, Tensor) and x is not first and x.shape == first.shape]
        distances = [float((x.to(sent) - sent).float().norm()) for x in (received, *map(intact.by_position, others))]
        doubts.append(bool(others) and (is_unlike or (not is_chain and min(distances) < distances[0])))
    if 2 * sum(doubts) > len(doubts) or (is_unlike and not is_chain):
        raise BbpError(
            "The first argument of these blocks does not seem to be the residual, or they return only their update."
            " As blocks=, pass modules that take the residual first, and return it with their update added."
        )


def intact_steps(model: Model, batch: Batch) -> Iterator[tuple[int, Batch, Tensor, Tensor]]:
    """Yield what `sweep.intact_steps` does. The batch must have one row for each window."""
    for row in range(len(batch.windows)):
        rows = slice(row, row + 1)
        part = batch.part(rows)
        intact = _Pass(model, part, rows, [INTACT], None, trace=False)
        for block, states in enumerate(zip(intact.inputs, intact.outputs, strict=True)):
            yield block, part, *states
