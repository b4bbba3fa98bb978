"""What a branch does at a block in place of handing on the block's output."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bbp.core.interventions import Condition
from bbp.engine.model import Entry, Model, residual_out, with_residual

# What families call the module whose output is a sublayer's whole update.
SUBLAYERS = {
    "attention": ("self_attn", "attention", "attn", "self_attention"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
}
_silenced = threading.local()


@dataclass(frozen=True)
class Chunk:
    """Windows that go through the model as one tensor."""

    rows: slice  # of the batch
    windows: tuple[int, ...]  # their numbers in the context
    unscored: int  # leading positions: 1 with BOS, else 0
    entry: Entry


class Step:
    """One residual h [window, position, width] arriving at one block."""

    def __init__(self, model: Model, chunk: Chunk, block: int, h: Tensor) -> None:
        self.model, self.chunk, self.block, self.h = model, chunk, block, h
        self._h_plus: Tensor | None = None

    @property
    def h_plus(self) -> Tensor:
        if self._h_plus is None:  # not cached_property, which in Python 3.11 locks all instances
            self._h_plus = self.without()
        return self._h_plus

    def without(self, *sublayers: str) -> Tensor:
        """The block's output, with the updates of these sublayers set to zero."""
        _silenced.names = sublayers
        try:
            return self.model.run_block(self.block, self.h, self.chunk.entry)
        finally:
            _silenced.names = ()


# An edit gives the residual to hand on, and any per-position values to keep. It must be hashable.
Edit = Callable[[Step], tuple[Tensor, dict[str, Tensor]]]
# A branch is its edits in block order. The intact pass has none.
Branch = tuple[tuple[int, Edit], ...]
INTACT: Branch = ()


def bypass(step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    return step.h, {}


def identity(step: Step) -> tuple[Tensor, dict[str, Tensor]]:
    return step.h_plus.clone(), {}


@dataclass(frozen=True)
class Silence:
    sublayer: str

    def __call__(self, step: Step) -> tuple[Tensor, dict[str, Tensor]]:
        return step.without(self.sublayer), {}


def branch_of(condition: Condition) -> Branch:
    """The branch for any condition that is not a perturbation."""
    name, block = condition.intervention, condition.block
    if name in SUBLAYERS:
        return ((block, Silence(name)),)
    if name == "identity":
        return ((block, identity),)
    blocks = condition.dropped or range(block, block + int(condition.setting or 1))
    return tuple((index, bypass) for index in blocks)


@contextmanager
def silenceable(step: Step) -> Iterator[None]:
    """Lets `Step.without` work at this step's block, if that block is a sum of two updates."""

    def silence(name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        if name in getattr(_silenced, "names", ()):
            return with_residual(output, torch.zeros_like(residual_out(output)))
        return None

    children = dict(step.model.blocks[step.block].named_children())
    with ExitStack() as hooks:
        found = 0
        for name, aliases in SUBLAYERS.items():
            for alias in [alias for alias in aliases if alias in children][:1]:
                hooks.enter_context(children[alias].register_forward_hook(partial(silence, name)))
                found += 1
        # With both silenced, nothing else may be left: no norm on the residual, no third update.
        if step.h.isfinite().all() and (found < 2 or not torch.equal(step.without(*SUBLAYERS), step.h)):
            raise step.model.unsupported(
                f"block {step.block} is not its input plus an attention and an MLP update, so neither can"
                " be bypassed alone. Leave out --intervention attention and mlp"
            )
        yield
