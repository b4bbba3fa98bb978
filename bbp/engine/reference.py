"""The plain way, which every measurement is checked against: a hook, and metrics in float64."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bbp.engine.borrowing import replaced_forwards
from bbp.engine.model import Model

ALL = slice(None)


class Plain(NamedTuple):
    last_state: Tensor  # the last block's output, as the model lays it out
    logits: Tensor  # [window, checked position, vocabulary]
    before_bypass: Any  # the output of the block before the last one bypassed


def hooked_forward(model: Model, ids: Tensor, bypassed: Iterable[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    """The last residual, and the logits [position, vocabulary] at `positions`, for one window's ids [1, position]."""
    with _hooked(model, positions) as forward:
        plain = forward(ids, dict.fromkeys(bypassed, ALL))
    return plain.last_state, plain.logits[0]


def plain_passes(model: Model, ids: Tensor, blocks: list[int], positions: Tensor, *, share: bool) -> list[Plain]:
    """The intact pass, and then the bypass of each of `blocks`, which rise.

    `share` saves work, for a model that is known to treat windows alike and to hand on nothing but its residual.
    """
    with _hooked(model, positions) as forward:
        if not share:
            return [forward(ids, bypassed) for bypassed in ({}, *({block: ALL} for block in blocks))]
        if model.is_streamed:  # as rows of one batch, so that the weights are read once
            rows = [slice(index * len(ids), (index + 1) * len(ids)) for index in range(1 + len(blocks))]
            stacked = partial(forward, bypassed=dict(zip(blocks, rows[1:], strict=True)))
            [plain] = model.workers.map(stacked, [ids.repeat(len(rows), 1)])
            return [Plain(plain.last_state[own], plain.logits[own], None) for own in rows]
        bypasses = model.workers.map(lambda block: forward(ids, {block: ALL}), blocks)
        # The last of those passes has just run the intact model up to its bypassed block.
        done = dict.fromkeys(model.blocks[: blocks[-1]], lambda *_, **__: bypasses[-1].before_bypass)
        with replaced_forwards(done):
            return [*model.workers.map(lambda _: forward(ids, {}), [None]), *bypasses]


@contextmanager
def _hooked(model: Model, positions: Tensor) -> Iterator[Callable[..., Plain]]:
    """A function of ids and of each bypassed block's rows, which several threads may call at once."""
    local, residual = threading.local(), model.residual

    def before(index: int, _block: nn.Module, *arguments: Any) -> None:
        if index in local.bypassed:
            local.h = residual.read(arguments).clone()

    def after(index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        if index in local.bypassed:
            state, rows = residual.of(output).clone(), local.bypassed[index]
            state[rows] = local.h[rows]
            output = residual.replace(output, state)
        if index + 1 in local.bypassed:
            local.before_bypass = output
        if index == len(model.blocks) - 1:
            local.last_state = residual.of(output).clone()
        return output

    def forward(ids: Tensor, bypassed: Mapping[int, slice]) -> Plain:
        local.bypassed, local.before_bypass = bypassed, None
        logits = model.logits(ids, len(positions)) if can_cut else model.logits(ids)[:, positions]
        return Plain(local.last_state, logits, local.before_bypass)

    can_cut = model.has_standard_forward and model.head is not None
    with ExitStack() as hooks:
        hooks.enter_context(model.weights_on_demand())
        if can_cut:  # whole logits could be gigabytes
            hooks.enter_context(model.head.register_forward_pre_hook(lambda _, args: args[0][:, positions]))
        for index, block in enumerate(model.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(before, index), with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(partial(after, index)))
        yield forward


def plain_metrics(intact: Tensor, changed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """[position] arrays, straight from the definitions, for logits [position, vocabulary]."""
    z, changed = intact.cpu().double(), changed.cpu().double()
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
