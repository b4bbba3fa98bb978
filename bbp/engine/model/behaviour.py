"""Checks that a user's model is a causal language model, which takes [window, position] and returns logits.

The numerical checks cannot tell, because they compare bbp with plain forward passes of the same model.
"""

import torch
from torch import Tensor

from bbp.core.errors import BbpError, CheckpointError
from bbp.engine.hardware.devices import is_out_of_memory
from bbp.engine.model.opened import Model

CLEAR_LEAK = 0.1  # of the effect that earlier tokens have
EACH_SIDE = 4  # positions that are compared before the middle of a window, and after it


def check_behaviour(model: Model, window: Tensor, width: int) -> None:
    """Change each half of a window [1, position], and see which logits move. `width` is that of the residual.

    Refuse what must be a mistake, and warn of what may be meant. A fresh model may show nothing yet, and then
    `model.findings` asks for this check again.
    """
    findings = model.findings
    ids = window[0, : 2 * EACH_SIDE] if model.has_standard_forward else window[0]  # others may insist on their length
    half = len(ids) // 2
    other = window[0].flip(0)[: len(ids)]
    early = torch.cat([other[:half], ids[half:]])
    late = torch.cat([ids[:half], other[half:]])
    usual, changed = (_middle_logits(model, torch.stack(rows)) for rows in ([ids] * 3, [early, late, ids]))
    if usual.isnan().any():  # which the numerical checks will report
        return
    _require_logits(model, usual, width)
    moved = (changed - usual).nan_to_num(0, 0, 0).abs()
    middle = min(half, EACH_SIDE)
    by_past, by_future, by_others = (float(x.max()) for x in (moved[0, middle:], moved[1, :middle], moved[2]))
    size = float(usual.nan_to_num(0, 0, 0).abs().max())
    rounding = size * max(1e-4, 4 * torch.finfo(model.dtype).eps)
    if by_others > 1e-5 * size and by_past <= 0.01 * by_others:
        raise BbpError(
            "This model seems to take token ids as [position, batch], and bbp gives them as [batch, position]."
            " Pass forward=lambda ids: model(ids.T).transpose(0, 1). If you train it on [batch, position], its"
            " attention needs batch_first=True."
        )
    if by_others > rounding:
        findings.takes_batches = False
        findings.warn(
            "In this model the windows of a batch affect each other, so bbp runs them one at a time. If that is not"
            " meant, check that the model takes token ids as [batch, position]."
        )
    elif by_future > max(rounding, CLEAR_LEAK * by_past):
        raise BbpError(
            "In this model a token affects the logits before it, so the model can see what it is to predict. bbp"
            " measures causal models: check the causal mask, or pass a forward= that applies one."
        )
    elif by_future > rounding:
        findings.warn(
            "In this model a token slightly affects the logits before it, as rounding can in a mixture of experts."
            " If that is not meant, check the causal mask."
        )
    elif by_past == 0 and not torch.equal(early, ids):
        findings.warn(
            "In this model no token affects the logits after it. That is normal while its projections are still zero."
        )
    findings.is_as_assumed = by_past > rounding


def _middle_logits(model: Model, ids: Tensor) -> Tensor:
    """Give float32 logits [window, position, vocabulary] around the middle, one window at a time if need be."""
    half = ids.shape[1] // 2
    try:
        return model.logits(ids)[:, max(0, half - EACH_SIDE) : half + EACH_SIDE].to(torch.float32, copy=True)
    except Exception as error:
        if len(ids) == 1 or isinstance(error, CheckpointError) or (model.is_sharded and is_out_of_memory(error)):
            raise
        model.ranks.require_all_failed()
        model.findings.takes_batches &= is_out_of_memory(error)
    return torch.cat([_middle_logits(model, row[None]) for row in ids])


def _require_logits(model: Model, outputs: Tensor, width: int) -> None:
    if outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 0.02:
        raise BbpError(
            "This model returns probabilities, and bbp needs logits. Pass forward=lambda ids: model(ids).log()."
        )
    if outputs.shape[-1] == width != model.vocabulary:
        doubt = f"This model returns {width:,} numbers for each token, which is the width of its residual"
        if model.vocabulary:
            raise BbpError(f"{doubt}, and not its vocabulary. Pass a forward= that applies the head.")
        model.findings.warn(
            f"{doubt}. If they are hidden states and not logits, pass a forward= that applies the head."
        )
