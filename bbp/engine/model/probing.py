"""A model's first passes, which find out whether its token ids fit and whether the sweep can suit it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from bbp.core.declaring import option
from bbp.core.errors import BbpError
from bbp.engine.hardware.memory import pass_rows
from bbp.engine.model.behaviour import check_behaviour
from bbp.engine.model.opened import Model
from bbp.engine.model.residual import Arguments

PROBED_POSITIONS = 4  # of a transformers model. Others may insist on their own length, and get a whole window.


class Unsuited(Exception):
    """The sweep would be wrong for this model. The message says why."""


def probe(model: Model, window: Tensor, batch_size: int | None) -> None:
    """Try the model on token ids [1, position], and raise `Unsuited` if it needs hooked forward passes.

    For a sharded model, also choose how many windows share such a pass. `batch_size` is the user's choice, if any.
    """
    ids = window[:, :PROBED_POSITIONS] if model.has_standard_forward else window
    seen: dict[str, Any] = {}

    def check_range(embedding: nn.Module, args: tuple[Any, ...]) -> None:
        """Refuse an index that is out of range, which on a GPU would take the whole training process down."""
        size = getattr(embedding, "num_embeddings", 0)
        if args and args[0].numel() == ids.numel() and torch.equal(args[0].flatten(), ids.flatten()):
            model.vocabulary = model.vocabulary or size
        if args and (largest := int(args[0].max())) >= size:
            raise BbpError(
                f"The model looks up entry {largest:,} in an embedding of {size:,}. Either the token ids are not"
                f" from its tokenizer, or the windows are longer than its context, and need a lower {option('length')}."
            )

    def note_input(_block: nn.Module, *arguments: Any) -> None:
        state = model.residual.read(arguments)
        seen.update(state=state, copy=state.clone(), autocast=torch.is_autocast_enabled(model.device.type))

    with ExitStack() as hooks:
        for part in () if model.has_standard_forward else model.module.modules():
            if type(part).forward is nn.Embedding.forward:
                hooks.enter_context(part.register_forward_pre_hook(check_range))
        hooks.enter_context(model.blocks[0].register_forward_pre_hook(note_input, with_kwargs=True))
        model.learn_block_output(ids)
    findings = model.findings
    width = seen["state"].shape[-1]
    model.has_plain_residual = seen["state"].shape[:-1] == ids.shape
    if not model.ranks.least(findings.is_as_assumed):
        check_behaviour(model, window, width)
    if model.is_sharded:
        rows = batch_size or pass_rows(model.device, window.shape[1], width, len(model.blocks), model.vocabulary)
        can_share = findings.takes_batches and model.has_plain_residual
        model.pass_rows = model.ranks.least(min(rows, findings.most_pass_rows or rows) if can_share else 1)
        raise Unsuited("its weights are sharded")
    if not findings.takes_batches:
        raise Unsuited("it needs one window at a time")
    if len({weight.device for weight in model.module.parameters()}) > 1 and not model.is_streamed:
        raise Unsuited("its weights are on several devices")
    if seen["autocast"]:
        raise Unsuited("it runs under autocast")
    if model.residual.is_pair or not model.has_plain_residual:
        raise Unsuited("its residual is not one tensor of shape [window, position, width]")
    if not torch.equal(seen["state"].nan_to_num(), seen["copy"].nan_to_num()):
        raise Unsuited("its blocks change their input in place")
    if any(map(_has_users_hooks, model.blocks)):
        raise Unsuited("its blocks have hooks, which must not be shown made-up values")
    _trace_outputs(model, ids, seen["copy"].nan_to_num())


def _has_users_hooks(block: nn.Module) -> bool:
    hooks = [*block._forward_pre_hooks.values(), *block._forward_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def _trace_outputs(model: Model, ids: Tensor, state: Tensor) -> None:
    """Check that each block's output goes to the next block alone.

    Stubs answer with NaN, which shows wherever it is used, even through a skip connection whose weight is still 0.
    That includes whatever else a block returns, such as the first block's attention values.
    """
    handed_on: list[Tensor] = []
    extras = [x for x in tree_leaves(model.block_output) if isinstance(x, Tensor) and not x.is_floating_point()]
    model.block_output = tree_map_only(
        Tensor, lambda x: torch.full_like(x, torch.nan) if x.is_floating_point() else x, model.block_output
    )

    def is_from_block(value: Any) -> bool:
        return isinstance(value, Tensor) and (bool(value.isnan().any()) or any(value is x for x in extras))

    def stub(block: int, received: Tensor, arguments: Arguments) -> Tensor:
        if block != len(handed_on):
            raise Unsuited("it does not run each block once")
        if handed_on and not _is_same(received, handed_on[-1]):
            raise Unsuited("it changes the residual between blocks")
        others = tree_leaves(model.residual.write(arguments, state))
        if handed_on and any(map(is_from_block, others)):
            raise Unsuited("it passes a block's output on outside the residual")
        handed_on.append(torch.full_like(state, torch.nan) if block < len(model.blocks) - 1 else state)
        return handed_on[-1]

    with model.stubbed():
        logits = model.logits_around(stub, ids)
    if len(handed_on) != len(model.blocks):
        raise Unsuited("it does not run each block once")
    if logits.isnan().any():
        raise Unsuited("its logits use more than the last block's output")
    model.vocabulary = min(model.vocabulary or logits.shape[-1], logits.shape[-1])


def _is_same(received: Tensor, sent: Tensor) -> bool:
    """Say whether a block received the very tensor that the one before it sent.

    Activation checkpointing hands on a view. The version tells of a change in place, which NaN would hide.
    """
    is_view = received._base is sent and received.shape == sent.shape and received.stride() == sent.stride()
    return (received is sent or is_view) and sent._version == 0
