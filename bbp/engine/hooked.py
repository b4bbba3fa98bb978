"""One whole forward pass for each branch and window, with hooks that make its edits.

This takes about twice as long as the sweep, but assumes nothing about what a model does between its blocks.
Passes run in turn, since such a model may keep state on itself or gather its weights from other processes.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bbp.core.errors import BbpError
from bbp.core.interventions import Condition
from bbp.core.windows import Batch
from bbp.engine import metrics, scoring
from bbp.engine.interventions import INTACT, Branch, Chunk, Step, calls_of, silenceable
from bbp.engine.model import Entry, Model
from bbp.engine.perturbations import Targets
from bbp.engine.residual import Arguments
from bbp.engine.scoring import Sample, Tile, Values

LEAST_RESIDUAL_COSINE = 0.3  # between a typical block's input and output; a bare update's is near 0


class _Pass:
    """One forward pass of one window. The intact one keeps every residual, to compare the others with."""

    def __init__(self, model: Model, batch: Batch, row: int, branch: Branch, intact: "_Pass | None", trace: bool):
        self._model, self._branch, self._intact, self._trace = model, branch, intact, trace
        ids = torch.from_numpy(batch.inputs[row : row + 1]).to(model.device)
        self._length, self._is_editing = ids.shape[1], False
        self._chunk = Chunk(slice(row, row + 1), batch.windows[row : row + 1], batch.unscored, Entry(ids, []))
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.kept: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            hooks.enter_context(model.weights_on_demand())
            for index, block in enumerate(model.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._before, index), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._after, index)))
            if trace:
                hooks.enter_context(model.head.register_forward_pre_hook(self._note_head_input))
            self.logits = model.logits(ids)[0, batch.unscored :]
        if len(self._chunk.entry.arguments) != len(model.blocks):
            raise self._out_of_order()

    def _out_of_order(self) -> BbpError:
        return self._model.unsupported("they do not run each of their blocks once, in the order listed")

    def by_position(self, state: Tensor) -> Tensor:
        """Lay a residual out as [1, position, width]. Parallel streams, as in Gemma-3n, lie side by side."""
        axes = [axis for axis, size in enumerate(state.shape[:-1]) if size == self._length]
        if not axes:
            raise self._model.unsupported("their residual does not have one row for each token")
        return state.movedim(axes[-1], 0).reshape(1, self._length, -1)

    def _before(self, index: int, _block: nn.Module, *arguments: Any) -> None:
        if self._is_editing:
            return
        called: list[Arguments] = self._chunk.entry.arguments
        if index != len(called):
            raise self._out_of_order()
        called.append(arguments)
        self._h = self._model.residual.read(arguments).clone()  # the block may add to it in place

    def _after(self, index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        if self._is_editing:
            return None
        state = self._model.residual.of(output)
        if state.shape != self._h.shape:
            raise self._model.unsupported(f"block {index} changes the shape of the residual, so it cannot be bypassed")
        if edit := dict(self._branch).get(index):
            step = Step(self._model, self._chunk, index, self._h, state)
            self._is_editing = True
            with silenceable(step, calls_of([edit])):
                state, self.kept = edit(step)
            self._is_editing = False
            output = self._model.residual.replace(output, state)
        if self._intact is None:
            self.inputs.append(self.by_position(self._h))
            self.outputs.append(self.by_position(state).clone())
        elif index == self._branch[-1][0] or (self._trace and index > self._branch[-1][0]):
            scoring.keep_sizes(self._branch, index, self.by_position(state), self._intact.outputs[index], self.kept)
        if index == len(self._model.blocks) - 1:
            self.last_state = state.clone()
        return output

    def _note_head_input(self, _head: nn.Module, args: tuple[Any, ...]) -> None:
        self.head_input = args[0]
        if self._intact is not None:
            self.kept["r_final"] = metrics.relative_size(self.head_input, self._intact.head_input)


def measure(
    model: Model,
    batch: Batch,
    conditions: Sequence[Condition],
    *,
    targets: Targets | None = None,
    sample: Sample | None = None,
    on_progress: Callable[[float], object] = lambda _: None,
) -> dict[Condition, Values]:
    """Measure every condition's values [window, position] on the batch. The arguments are those of `sweep.measure`."""
    branches, trace = scoring.branches_of(conditions, targets), targets is not None
    distinct, length = list(dict.fromkeys(branches.values())), batch.targets.shape[1]
    tiles: list[Tile] = []
    for row in range(len(batch.windows)):
        row_sample = sample if row == 0 else None
        tiles += _measure_window(model, batch, row, distinct, trace, row_sample)
        if row_sample:
            row_sample.values = scoring.collect(model, tiles, row_sample.branches, length)
        on_progress(1)
    values = scoring.collect(model, tiles, distinct, length)
    return {condition: values[branch] for condition, branch in branches.items()}


def _measure_window(
    model: Model, batch: Batch, row: int, branches: list[Branch], trace: bool, sample: Sample | None
) -> list[Tile]:
    intact = _Pass(model, batch, row, INTACT, None, trace)
    model.vocabulary = model.vocabulary or intact.logits.shape[-1]
    model.dtype = max(model.dtype, intact.logits.dtype, key=lambda dtype: torch.finfo(dtype).eps)  # under autocast
    if batch.targets.max() >= intact.logits.shape[-1]:
        raise BbpError(f"Token id {batch.targets.max():,} has no logit. Use the model's own tokenizer.")
    if sample:
        _require_residual_blocks(intact)
        sample.states[INTACT] = intact.last_state
        branches = list(dict.fromkeys([*branches, *sample.branches]))
    if any(call.block != block for branch in branches for block, edit in branch for call in calls_of([edit])):
        _require_nothing_between_blocks(intact)
    next_tokens = torch.from_numpy(batch.targets[row]).to(model.device)
    spans = [slice(start, start + model.tile_rows) for start in range(0, len(next_tokens), model.tile_rows)]

    def scorer(span: slice) -> metrics.Scorer:
        """Make the scorer of a tile. Each branch gets a new one, because it keeps arrays as large as its logits."""
        return metrics.Scorer(intact.logits[span], next_tokens[span])

    tiles: list[Tile] = [{INTACT: {"scores": scorer(span).intact_scores}} for span in spans]
    for branch in branches:
        changed = _Pass(model, batch, row, branch, intact, trace)
        if sample and branch in sample.branches:
            sample.states[branch] = changed.last_state
        for span, tile in zip(spans, tiles, strict=True):
            kept = {name: x[0, batch.unscored :][span] for name, x in changed.kept.items()}
            tile[branch] = scoring.score(model, scorer(span), changed.logits[span], kept)
        del changed  # or its logits would last through the next pass
    return tiles


def _handed_on_unchanged(intact: _Pass) -> list[bool]:
    """Say for each block but the last whether the next one receives its output."""
    pairs = zip(intact.outputs, intact.inputs[1:], strict=False)
    return [torch.equal(sent.to(received).nan_to_num(), received.nan_to_num()) for sent, received in pairs]


def _require_residual_blocks(intact: _Pass) -> None:
    """Refuse blocks that are used as in `x = x + block(x)`, where handing on the input doubles the residual."""
    if any(_handed_on_unchanged(intact)):
        return
    cosines = [float(metrics.cosine(*pair).mean()) for pair in zip(intact.inputs, intact.outputs, strict=True)]
    if median(cosines) < LEAST_RESIDUAL_COSINE:
        raise BbpError(
            "These blocks seem to return only their update, which the model adds to the residual itself."
            " bbp needs blocks that take the residual and return it with their update added."
        )


def _require_nothing_between_blocks(intact: _Pass) -> None:
    """Refuse to move blocks past a skip connection, which would then meet the wrong residual."""
    if not all(_handed_on_unchanged(intact)):
        raise BbpError(
            "This model changes the residual between its blocks, so bbp cannot exchange two of them."
            " Leave out the intervention swap."
        )


def update_sizes(model: Model, batch: Batch) -> NDArray[np.float32]:
    """Measure each block's update in the intact pass: [window, (r_nat, RMS(h+)), block, input position]."""
    windows = []
    for row in range(len(batch.windows)):
        intact = _Pass(model, batch, row, INTACT, None, trace=False)
        if intact.last_state.shape != intact.outputs[-1].shape:
            raise model.unsupported("their residual is not one vector for each token, which perturbations need")
        h, h_plus = torch.cat(intact.inputs), torch.cat(intact.outputs)
        windows.append(torch.stack([metrics.relative_size(h, h_plus), metrics.rms(h_plus)]))
    return torch.stack(windows).cpu().numpy()
