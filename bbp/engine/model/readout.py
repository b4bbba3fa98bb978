"""From the last residual to logits, a tile of positions at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.model.borrowing import replaced_forwards
from bbp.engine.model.opened import Model


class Readout:
    """Turns last residuals [row, width] into the head's input and the logits. Get one from `reading_out`.

    Most models end in a chain of modules: a norm, then the head. Some also scale or cap the
    logits; they run their own forward instead, with stubs for blocks.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._chain: list[nn.Module] | None = None

    def __call__(self, state: Tensor, *, intact: bool = False) -> tuple[Tensor, Tensor]:
        """Give the head's input and the logits, which last until this thread's next call with the same `intact`."""
        self._model.local.buffer_name = "intact_buffer" if intact else "changed_buffer"
        self._model.local.head_input = state[:, None]  # for a model that has no head module
        if self._chain is None:
            logits = self._own_forward(state)
        else:
            logits = state[:, None]
            for module in self._chain:
                logits = module(logits)
        return self._model.local.head_input[:, 0], logits[:, 0]

    def note_head_input(self, _head: nn.Module, args: tuple[Any, ...]) -> None:
        self._model.local.head_input = args[0]

    def _own_forward(self, state: Tensor) -> Tensor:
        ids = torch.zeros(len(state), 1, dtype=torch.long, device=state.device)
        return self._model.logits_around(lambda *_: state[:, None], ids)

    def find_chain(self, probe: Tensor) -> None:
        """Use the modules that run after the last block, if alone they give the same bits."""
        model = self._model
        called: list[nn.Module] = []
        inside = {part for block in model.blocks for part in block.modules()}
        leaves = [x for x in model.module.modules() if x not in inside and not any(True for _ in x.children())]
        with ExitStack() as hooks:
            hooks.enter_context(model.blocks[-1].register_forward_hook(lambda *_: called.clear()))
            for leaf in leaves:
                hooks.enter_context(leaf.register_forward_hook(lambda module, *_: called.append(module)))
            expected = self(probe, intact=True)[1]
        self._chain = called
        with suppress(RuntimeError, TypeError, IndexError, AttributeError):
            if torch.equal(self(probe)[1].float(), expected.float()):
                return
        self._chain = None


@contextmanager
def reading_out(model: Model, probe: Tensor) -> Iterator[Readout]:
    """Set up a `Readout` for the model. `probe` is a few last residuals, [row, width], to test its shortcut on."""
    readout = Readout(model)
    with (
        model.stubbed(),
        model.head.register_forward_pre_hook(readout.note_head_input) if model.head is not None else nullcontext(),
        replaced_forwards(model.packer.head_forwards(model.head)),
    ):
        model.workers.map(readout.find_chain, [probe])
        yield readout
