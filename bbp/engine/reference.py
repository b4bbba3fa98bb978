"""The plain way, which the sweep is checked against: a hook, and metrics in float64."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.model import Model, residual_in, with_residual


def hooked_forward(model: Model, ids: Tensor, bypassed: Iterable[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    """The head's input and the logits, [position, ...], for one window's ids [1, position]."""
    head_inputs = []

    def hand_on_input(_block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        return with_residual(output, residual_in(args, kwargs))

    def keep_positions(_head: nn.Module, args: Any) -> Tensor:
        head_inputs.append(args[0][:, positions])  # whole logits could be gigabytes
        return head_inputs[0]  # type: ignore[no-any-return]

    with ExitStack() as hooks:
        hooks.enter_context(_weights_on_demand(model))
        hooks.enter_context(model.head.register_forward_pre_hook(keep_positions))
        for block in bypassed:
            hooks.enter_context(model.blocks[block].register_forward_hook(hand_on_input, with_kwargs=True))
        logits = model.logits(ids)
    return head_inputs[0][0], logits[0]


@contextmanager
def _weights_on_demand(model: Model) -> Iterator[None]:
    with ExitStack() as hooks, ExitStack() as held:
        for index, block in enumerate(model.blocks):
            load = lambda *_, index=index: held.enter_context(model.resident(index))  # noqa: E731
            hooks.enter_context(block.register_forward_pre_hook(load))
            hooks.enter_context(block.register_forward_hook(lambda *_: held.close()))
        yield


def plain_metrics(intact: Tensor, changed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """[position] arrays, straight from the definitions, for logits [position, vocabulary]."""
    z, changed = intact.cpu().double(), changed.cpu().double()
    rows = torch.arange(len(z))
    log_p, log_q = z.log_softmax(1), changed.log_softmax(1)
    log_m = torch.logaddexp(log_p, log_q) - torch.tensor(2.0, dtype=z.dtype).log()
    best = z.argmax(1)
    runner_up = z.scatter(1, best[:, None], -torch.inf).argmax(1)
    margin, changed_margin = (x[rows, best] - x[rows, runner_up] for x in (z, changed))
    return {
        "disagreement": (best != changed.argmax(1)).double(),
        "margin_loss": margin - changed_margin,
        "intact_margin": margin,
        "kl": (log_p.exp() * (log_p - log_q)).sum(1),
        "js": (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(1) / 2,
        "nll_change": (log_p - log_q)[rows, targets],
        "intact_nll": -log_p[rows, targets],
    }
