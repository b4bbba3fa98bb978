"""The plain way to bypass a block, which every measurement is checked against: a hook, and metrics in float64.

It is meant to be obviously right, so it shares no work between passes.
"""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bbp.engine.hardware import heap
from bbp.engine.model.opened import Model


class PlainPass(NamedTuple):
    """What one forward pass of the model gave."""

    last_state: Tensor  # the last block's output, as the model lays it out
    logits: Tensor  # [checked position, vocabulary], of the first window


def hooked_forward(model: Model, ids: Tensor, bypassed: Collection[int], positions: Tensor) -> PlainPass:
    """Run the model's own forward on ids [window, position], with each of the `bypassed` blocks handing on its input.

    Only the logits at `positions` are kept, because a whole window's could take gigabytes.
    """
    states: dict[str, Tensor] = {}

    def before(_block: nn.Module, *arguments: Any) -> None:
        states["input"] = model.residual.read(arguments).clone()  # the block may add to it in place

    def after(index: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        if index in bypassed:
            output = model.residual.replace(output, states["input"].to(model.residual.of(output)))
        states["output"] = model.residual.of(output).to(model.device, copy=True)
        return output

    with ExitStack() as hooks:
        hooks.enter_context(model.weights_on_demand())
        for index, block in enumerate(model.blocks):
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(partial(after, index)))
        if model.has_standard_forward and model.head is not None:
            hooks.enter_context(
                model.head.register_forward_pre_hook(lambda _, args: args[0][:, positions.to(args[0].device)])
            )
            logits = model.logits(ids, len(positions))
        else:
            logits = model.logits(ids)[:, positions]
    return PlainPass(states["output"], logits[0])


def plain_metrics(intact: Tensor, changed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Compute each metric [position] straight from its definition, for logits [position, vocabulary]."""
    positions = list(map(_metrics_at_position, intact.cpu(), changed.cpu(), targets.tolist()))
    return {name: torch.stack([position[name] for position in positions]) for name in positions[0]}


def _metrics_at_position(intact: Tensor, changed: Tensor, target: int) -> dict[str, Tensor]:
    heap.shrink_if_over()
    intact = intact.double()
    changed = changed.double()
    log_p = intact.log_softmax(0)
    log_q = changed.log_softmax(0)
    p = log_p.exp()
    q = log_q.exp()
    log_m = ((p + q) / 2).log()
    best = intact.argmax()
    runner_up = intact.index_fill(0, best, -torch.inf).argmax()
    margin = intact[best] - intact[runner_up]
    return {
        "disagreement": (best != changed.argmax()).double(),
        "margin_loss": margin - (changed[best] - changed[runner_up]),
        "intact_margin": margin,
        "kl": _divergence(p, log_p - log_q),
        "js": (_divergence(p, log_p - log_m) + _divergence(q, log_q - log_m)) / 2,
        "nll_change": log_p[target] - log_q[target],
        "intact_nll": -log_p[target],
    }


def _divergence(shares: Tensor, log_ratio: Tensor) -> Tensor:
    return torch.where(shares > 1e-300, shares * log_ratio, 0).sum()  # a masked token adds nothing
