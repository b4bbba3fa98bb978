"""The plain way, which every measurement is checked against: a hook, and metrics in float64."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bbp.engine.borrowing import replaced_forwards
from bbp.engine.kernels.scores import CACHED_LOGITS
from bbp.engine.model import Model, Stop

ALL = slice(None)

Bypassed = Mapping[int, slice]  # blocks, and the windows in which each is bypassed


class Plain(NamedTuple):
    last_state: Tensor  # the last block's output, as the model lays it out
    logits: Tensor  # [window, checked position, vocabulary]


def hooked_forward(model: Model, ids: Tensor, bypassed: Iterable[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    """The last residual, and the logits [position, vocabulary] at `positions`, for one window's ids [1, position]."""
    with _Hooks(model, positions).installed() as hooks:
        plain = hooks.forward(ids, dict.fromkeys(bypassed, ALL))
    return plain.last_state, plain.logits[0]


def plain_passes(model: Model, ids: Tensor, blocks: list[int], positions: Tensor, *, share: bool) -> list[Plain]:
    """The intact pass, and then the bypass of each of `blocks`, which rise.

    `share` saves work, for a model that is known to treat windows alike and to hand on nothing but its residual.
    """
    passes: list[Bypassed] = [{}, *({block: ALL} for block in blocks)]
    with _Hooks(model, positions).installed() as hooks:
        if not share or (model.is_streamed and not model.can_stack):
            return [hooks.forward(ids, bypassed) for bypassed in passes]
        if model.is_streamed:  # as rows of one batch, so that the weights are read once
            rows = [slice(index * len(ids), (index + 1) * len(ids)) for index in range(len(passes))]
            stacked = partial(hooks.forward, bypassed=dict(zip(blocks, rows[1:], strict=True)))
            [plain] = model.workers.map(stacked, [ids.repeat(len(rows), 1)])
            return [Plain(plain.last_state[own], plain.logits[own]) for own in rows]
        return _sharing_passes(model, hooks, ids, passes)


def _sharing_passes(model: Model, hooks: "_Hooks", ids: Tensor, passes: list[Bypassed]) -> list[Plain]:
    """The last bypass goes on from the intact pass's residual, and all passes go through the head together."""
    [late], before_late = passes[-1], []

    def keep(_block: nn.Module, _args: Any, output: Any) -> None:
        if not hooks.local.bypassed:
            before_late.append(output)

    def skipping(blocks: Iterable[nn.Module]) -> AbstractContextManager[None]:
        return replaced_forwards(dict.fromkeys(blocks, lambda *_, **__: before_late[0]))

    def run(forward: Any) -> list[Any]:
        with model.blocks[late - 1].register_forward_hook(keep):
            results = model.workers.map(partial(forward, ids), passes[:-1])
        with skipping(model.blocks[: late + 1]):
            return results + model.workers.map(partial(forward, ids), passes[-1:])

    if not hooks.can_cut:
        return run(hooks.forward)
    states, head_inputs = zip(*run(hooks.up_to_head), strict=True)
    with skipping(model.blocks):
        return list(map(Plain, states, hooks.from_head(ids, head_inputs)))


class _Hooks:
    """The model's own forward, with blocks bypassed. Several threads may run it at once."""

    def __init__(self, model: Model, positions: Tensor) -> None:
        self._model, self._positions, self.local = model, positions, threading.local()
        self.can_cut = model.has_standard_forward and model.head is not None  # whole logits could be gigabytes

    @contextmanager
    def installed(self) -> Iterator["_Hooks"]:
        with ExitStack() as hooks:
            hooks.enter_context(self._model.weights_on_demand())
            if self.can_cut:
                hooks.enter_context(self._model.head.register_forward_pre_hook(self._before_head))
            for index, block in enumerate(self._model.blocks):
                hooks.enter_context(block.register_forward_pre_hook(partial(self._before, index), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._after, index)))
            yield self

    def forward(self, ids: Tensor, bypassed: Bypassed) -> Plain:
        self.local.bypassed, self.local.at_head = bypassed, lambda head_input: head_input
        positions = self._positions
        logits = self._model.logits(ids, len(positions)) if self.can_cut else self._model.logits(ids)[:, positions]
        return Plain(self.local.last_state, logits)

    def up_to_head(self, ids: Tensor, bypassed: Bypassed) -> tuple[Tensor, Tensor]:
        """The last residual, and the head's input [window, checked position, width]."""
        reached = []

        def stop(head_input: Tensor) -> None:
            reached.append(head_input)
            raise Stop

        self.local.bypassed, self.local.at_head = bypassed, stop
        with suppress(Stop):
            self._model.logits(ids)
        return self.local.last_state, reached[0]

    def from_head(self, ids: Tensor, head_inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The logits of each, with whatever the model does to them after its head."""
        self.local.bypassed, self.local.at_head = {}, lambda _: torch.cat(list(head_inputs), dim=1)
        return self._model.logits(ids, len(head_inputs) * len(self._positions)).chunk(len(head_inputs), dim=1)

    def _before(self, index: int, _block: nn.Module, *arguments: Any) -> None:
        if index in self.local.bypassed:
            self.local.h = self._model.residual.read(arguments).clone()

    def _after(self, index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        residual = self._model.residual
        if index in self.local.bypassed:
            state, rows = residual.of(output).clone(), self.local.bypassed[index]
            state[rows] = self.local.h[rows]
            output = residual.replace(output, state)
        if index == len(self._model.blocks) - 1:
            self.local.last_state = residual.of(output).clone()
        return output

    def _before_head(self, _head: nn.Module, args: tuple[Any, ...]) -> Any:
        return self.local.at_head(args[0][:, self._positions])


def plain_metrics(intact: Tensor, changed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """[position] arrays, straight from the definitions, for logits [position, vocabulary]."""
    step = max(1, CACHED_LOGITS // intact.shape[1])
    parts = list(map(_metrics_of_rows, *(x.cpu().split(step) for x in (intact, changed, targets))))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _metrics_of_rows(intact: Tensor, changed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    z, changed = intact.double(), changed.double()
    rows = torch.arange(len(z))
    log_p, log_q = z.log_softmax(1), changed.log_softmax(1)
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    best = z.argmax(1)
    runner_up = z.scatter(1, best[:, None], -torch.inf).argmax(1)
    margin, changed_margin = (x[rows, best] - x[rows, runner_up] for x in (z, changed))

    def divergence(shares: Tensor, log_ratio: Tensor) -> Tensor:
        return torch.where(shares > 1e-300, shares * log_ratio, 0).sum(1)  # a masked token adds nothing

    return {
        "disagreement": (best != changed.argmax(1)).double(),
        "margin_loss": margin - changed_margin,
        "intact_margin": margin,
        "kl": divergence(p, log_p - log_q),
        "js": (divergence(p, log_p - log_m) + divergence(q, log_q - log_m)) / 2,
        "nll_change": log_p[rows, targets] - log_q[rows, targets],
        "intact_nll": -log_p[rows, targets],
    }
