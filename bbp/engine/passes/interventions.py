"""What a branch does at a block in place of handing on the block's output."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bbp.core.interventions import GENTLER, Call, Condition
from bbp.core.windows import Batch
from bbp.engine.model.blocks import unwrapped
from bbp.engine.model.opened import Entry, Model
from bbp.engine.model.residual import first_of, position_axis, with_first
from bbp.engine.passes.prefixes import Prefixes
from bbp.engine.passes.rounding import with_rounded_weights

# What models call the module whose output is a sublayer's whole update.
SUBLAYERS = {
    "attention": ("self_attn", "attention", "attn", "self_attention", "att", "sa", "mha"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2", "ff", "ffwd", "feedforward", "moe"),
}


@dataclass(frozen=True)
class Chunk:
    """Windows that go through the model as one tensor."""

    rows: slice  # of the whole batch's windows
    batch: Batch  # of just these
    entry: Entry
    prefixes: Prefixes | None = None


class Step:
    """One residual h [window, position, width] arriving at one block."""

    def __init__(self, model: Model, chunk: Chunk, block: int, h: Tensor, h_plus: Tensor | None = None) -> None:
        self.model = model
        self.chunk = chunk
        self.block = block
        self.h = h
        self._h_plus = h_plus

    @property
    def h_plus(self) -> Tensor:
        if self._h_plus is None:  # not cached_property, which in Python 3.11 locks all instances
            self._h_plus = self.run(self.block, self.h)
        return self._h_plus

    def run(self, block: int, state: Tensor, without: Collection[str] = ()) -> Tensor:
        """Run this block or an earlier one on `state`, with the updates of these sublayers set to zero."""
        self.model.local.silenced = without
        self.model.local.prefixes = self.chunk.prefixes
        return self.model.run_block(block, state, self.chunk.entry)


# An edit gives the residual to hand on, and any per-position values to keep. It must be hashable.
Edit = Callable[[Step], tuple[Tensor, dict[str, Tensor]]]
# A branch is its edits in block order. The intact pass has none.
Branch = tuple[tuple[int, Edit], ...]
INTACT: Branch = ()


@dataclass(frozen=True)
class Replacement:
    """The edit that makes these calls in place of the block's own. With none, it is a bypass."""

    calls: tuple[Call, ...]

    def __call__(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        state = step.h
        for index, call in enumerate(self.calls):
            if index == 0 and call == Call(step.block):
                state = step.h_plus
            elif call.bits:
                state = with_rounded_weights(step.model, call, partial(step.run, call.block, state))
            else:
                state = step.run(call.block, state, [call.without] if call.without else [])
        return state, {}


@dataclass(frozen=True)
class KeepFirst:
    """The edit that keeps the block's update at the first input position. Elsewhere it adds nothing, or the mean."""

    adds_mean: bool

    def __call__(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        axis = position_axis(step.h, step.chunk.batch.longest)
        state = step.h.clone()
        by_position = state.movedim(axis, 0)
        if self.adds_mean:
            mean = step.model.mean_updates[step.block]
            # The means of parallel streams lie side by side.
            by_position += mean if len(mean) == state.shape[-1] else mean.view(by_position.shape[1:])
        by_position[0] = step.h_plus.select(axis, 0)
        return state, {}


def branch_of(condition: Condition, every: Iterable[int] = ()) -> Branch:
    """Make the branch for any condition that is not a perturbation. One of all the blocks needs `every` block."""
    if condition.intervention in GENTLER:
        return ((condition.block, KeepFirst(condition.intervention == "mean")),)
    return tuple((block, Replacement(calls)) for block, calls in condition.replacements(every).items())


def calls_of(edits: Iterable[Edit | None]) -> list[Call]:
    return [call for edit in edits if isinstance(edit, Replacement) for call in edit.calls]


def sublayers_of(block: nn.Module) -> dict[str, nn.Module]:
    """Find a block's attention and its MLP, as far as they have one of the usual names."""
    children = dict(unwrapped(block).named_children())
    return {name: children[x] for name, aliases in SUBLAYERS.items() for x in reversed(aliases) if x in children}


def zeroed(output: Any) -> Any:
    return with_first(output, torch.zeros_like(first_of(output)))


@contextmanager
def silenceable(step: Step, calls: Iterable[Call]) -> Iterator[None]:
    """Let these calls leave out a sublayer, or refuse if their blocks are not sums of two updates."""

    def silence(name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        return zeroed(output) if name in step.model.local.silenced else None

    with ExitStack() as hooks:
        for block in sorted({call.block for call in calls if call.without}):
            sublayers = sublayers_of(step.model.blocks[block])
            for name, sublayer in sublayers.items():
                hooks.enter_context(sublayer.register_forward_hook(partial(silence, name)))
            # With both silenced, nothing else may be left: no norm on the residual, no third update.
            if step.h.isfinite().all() and not (len(sublayers) == len(SUBLAYERS) and _is_unchanged(step, block)):
                raise step.model.unsupported(
                    f"block {block} is not its input plus an attention and an MLP update, so neither can"
                    " be bypassed alone. Leave out the interventions attention and mlp"
                )
        yield


def _is_unchanged(step: Step, block: int) -> bool:
    return torch.equal(step.run(block, step.h.clone(), SUBLAYERS), step.h)
