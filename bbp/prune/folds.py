"""Folding a linear map into a block's weights, which adds no parameters, and finding the weights that allow it."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from bbp.engine.model.opened import Entry, Model

EXPERT_OUTPUT = re.compile(r"down_proj|\bw2\b|output_linear")


@dataclass(frozen=True)
class Fold:
    """The place in a block where a linear map can be folded in, which is usually the MLP's output weights.

    Changing `weights` by a map T [column, width] adds `scale` X T to the block's output. X [token, column] is the
    input of the block's module `layer`, or with `reads_output` its output.
    """

    layer: str
    reads_output: bool
    weights: Sequence[tuple[str, int]]  # each one's name in the block, and its axis of outputs
    scale: float = 1.0


@dataclass(frozen=True)
class Repair:
    """A linear map that stands in for some dropped blocks, and where it goes in the block before them."""

    fold: Fold
    map: Tensor  # [column, width], float32

    def weights(self, block: nn.Module, stored: torch.dtype) -> dict[str, Tensor]:
        """Return the block's changed weights by name, rounded as they will be in a file of the dtype `stored`."""
        changed = {}
        for name, axis in self.fold.weights:
            weight = block.get_parameter(name)
            old = weight.float().movedim(axis, -1)
            step = self.map.to(weight.device) / self.fold.scale
            new = old + (old @ step if self.fold.reads_output else step)
            changed[name] = new.movedim(-1, axis).to(stored).to(weight.dtype).contiguous()
        return changed


def put_weights(block: nn.Module, weights: dict[str, Tensor]) -> None:
    """Replace the block's named weights. The old tensors are left as they are, and may be put back."""
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        block.get_submodule(owner)._parameters[attribute] = nn.Parameter(weight, requires_grad=False)


@contextmanager
def repaired(block: nn.Module, repair: Repair | None, stored: torch.dtype) -> Iterator[None]:
    """Keep the repair folded into the block while this lasts. The block's weights must be on the device."""
    changed = repair.weights(block, stored) if repair else {}
    original: dict[str, Tensor] = {name: block.get_parameter(name) for name in changed}
    try:
        put_weights(block, changed)
        yield
    finally:
        put_weights(block, original)


@contextmanager
def observing(block: nn.Module, fold: Fold) -> Iterator[Callable[[], Tensor]]:
    """Watch the block, and give a function that returns the X [token, column] of the calling thread's last run."""
    seen: dict[int, Tensor] = {}

    def keep(_layer: nn.Module, args: Any, output: Any) -> None:
        x = output if fold.reads_output else args
        x = x if isinstance(x, Tensor) else x[0]
        seen[threading.get_ident()] = x.flatten(0, -2).to(torch.float32, copy=True)  # some blocks add in place

    with block.get_submodule(fold.layer).register_forward_hook(keep):
        yield lambda: seen.pop(threading.get_ident())


def most_columns(blocks: nn.ModuleList, width: int) -> int:
    """Return an upper bound on the columns of X in any fold of these blocks. Their weights need not be loaded."""
    sizes = (_sizes(layer) for layer in blocks.modules() if isinstance(layer, nn.Linear | Conv1D))
    return max([width, *(inputs for inputs, outputs in sizes if outputs == width)])


def _sizes(layer: Any) -> tuple[int, int]:
    """Count a linear layer's inputs and outputs. GPT-2's layers hold their weights transposed."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)


def find_folds(model: Model, ids: NDArray[np.int64]) -> dict[int, Fold]:
    """Find the fold of each block that has one. Each is tested on the ids [1, position], so no family is named here."""
    entry = model.enter(torch.from_numpy(ids).to(model.device))
    state = entry.state
    folds = {}
    for index in range(len(model.blocks) - 2):  # only these come before a block that may be dropped
        with model.resident(index):
            proved = (_proved(model, index, fold, state, entry) for fold in _candidates(model, index, state, entry))
            if fold := next(filter(None, proved), None):
                folds[index] = fold
            state = model.run_block(index, state, entry)
    return folds


def _candidates(model: Model, index: int, state: Tensor, entry: Entry) -> list[Fold]:
    """List where a block's fold may be: in all its experts' outputs, or else in the last linear layer to run."""
    block = model.blocks[index]
    width = state.shape[-1]
    outputs = {name: weight for name, weight in block.named_parameters() if EXPERT_OUTPUT.search(name)}
    if any("expert" in name or weight.dim() == 3 for name, weight in outputs.items()):
        # The mixture's output is linear in its experts' outputs, so one map can follow them all.
        mixture = next(iter(outputs)).partition(".")[0]
        as_linear = tuple((name, -2 if x.dim() > 1 and x.shape[-2] == width else -1) for name, x in outputs.items())
        transposed = tuple((name, -1) for name in outputs)
        return [
            Fold(mixture, True, weights)
            for weights in dict.fromkeys((as_linear, transposed))
            if all(outputs[name].shape[axis] == width for name, axis in weights)
        ]
    called: list[Fold] = []
    with ExitStack() as hooks:
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear | Conv1D) and _sizes(layer)[1] == width:
                fold = Fold(name, False, ((f"{name}.weight", -1 if isinstance(layer, Conv1D) else -2),))
                hooks.enter_context(layer.register_forward_hook(partial(lambda x, *_: called.append(x), fold)))
        model.run_block(index, state, entry)
    return called[-1:]


def _proved(model: Model, index: int, fold: Fold, state: Tensor, entry: Entry) -> Fold | None:
    """Return the fold with its scale if random maps of two sizes change the block's output linearly, or else None."""
    block = model.blocks[index]
    generator = torch.Generator().manual_seed(0)
    with observing(block, fold) as take:
        before = model.run_block(index, state, entry).flatten(0, 1).float()
        x = take()
    if len(x) != len(before) or not x.any():
        return None
    noise = torch.randn(x.shape[1], before.shape[1], generator=generator).to(x.device)
    noise *= before.norm() / (x @ noise).norm()  # large enough to stand out from rounding
    changes = []
    for size in (0.25, 1.0):
        with repaired(block, Repair(fold, size * noise), model.dtype):
            changes.append((model.run_block(index, state, entry).flatten(0, 1).float() - before) / size)
    expected = x @ noise
    scale = float((changes[1] * expected).sum() / expected.square().sum())
    tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
    if all((change - scale * expected).norm() < tolerance * change.norm() for change in changes):
        return replace(fold, scale=float(f"{scale:.3g}"))
    return None
