"""Forwards for a model's linear layers that run on bbp's float32 CPU kernel."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bbp.engine.hardware.kernels import linear
from bbp.engine.hardware.kernels.buffers import reused
from bbp.engine.hardware.workers import Workers

WIDEST_PROBE = 1024  # outputs; a whole head would take seconds, and as much memory again
SMALLEST_PACKED_LAYER = 2**14  # weights; below it the call costs more than it saves

Forwards = dict[nn.Module, Callable[[Tensor], Tensor]]


class Packer:
    """Makes forwards that hold a packed copy of their weights, so only one block's should exist at a time.

    Unless it `is_used`, it packs nothing, and every layer stays on torch's kernels.
    """

    def __init__(self, workers: Workers, local: threading.local, *, is_used: bool) -> None:
        self._workers = workers
        self.local = local
        self.is_used = is_used
        self._keeps_head = True
        self._head: Forwards = {}
        # The rows for which the kernel must round as torch does. None stands for those of each call.
        self.probed_rows: int | None = None

    def block_forwards(self, block: nn.Module) -> Forwards:
        layers = list(filter(_can_pack, block.modules())) if self.is_used else []
        return dict(zip(layers, self._workers.map(partial(_packed_forward, self), layers), strict=True))

    def head_forwards(self, head: Any) -> Forwards:
        """Make the head's forward, whose logits last until the thread's next ones of the same `local.buffer_name`."""
        if self._head:
            return self._head
        forwards = _buffered_head(head, self.local)
        if self.is_used and type(head) is nn.Linear and _can_pack(head):
            buffer = partial(_logit_buffer, self.local, head.out_features)
            forwards = {head: _packed_forward(self, head, buffer, self._workers.map, forwards.get(head))}
            self._head = forwards if self._keeps_head else {}
        return forwards

    def release_head(self) -> None:
        """Free the packed head. From then on it is packed again for each batch, which saves memory in between."""
        self._head = {}
        self._keeps_head = False


def is_conv1d(layer: nn.Module) -> bool:
    """Say whether this is GPT-2's linear layer, whose weight is transposed."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or is_conv1d(layer)


def _can_pack(layer: Any) -> bool:
    return is_linear(layer) and layer.weight.numel() >= SMALLEST_PACKED_LAYER and layer.weight.dtype == torch.float32


def _packed_forward(
    packer: Packer,
    layer: Any,
    buffer: Callable[[int], Tensor] | None = None,
    each: Callable[..., Any] = map,
    plain: Callable[[Tensor], Tensor] | None = None,
) -> Callable[[Tensor], Tensor]:
    """Make a layer's forward that runs on the C kernel. It writes into `buffer(rows)`, if that is given.

    Where the kernel would round otherwise than torch does, `plain` runs, or else the layer's own forward.
    """
    weight = layer.weight.T if is_conv1d(layer) else layer.weight
    packed = linear.PackedLinear(weight, layer.bias, each)
    usual = plain or layer.forward
    inputs = weight.shape[1]
    kind = min(len(weight), WIDEST_PROBE), layer.bias is not None, not weight.is_contiguous()

    def forward(x: Tensor) -> Tensor:
        rows = x.numel() // inputs
        if getattr(packer.local, "is_rounding", False):  # the packed copy is of the model's own weights
            return usual(x)
        if (depth := linear.linear_depth(packer.probed_rows or rows, inputs, *kind)) is None:
            return usual(x)
        return packed(x, depth, buffer(rows) if buffer else None)

    return forward


def _logit_buffer(local: threading.local, columns: int, rows: int) -> Tensor:
    return reused(local, local.buffer_name, rows, columns, torch.float32)


def _buffered_head(head: Any, local: threading.local) -> Forwards:
    """Make a forward for a plain head on the CPU that runs on torch's kernel, and writes into the thread's buffer."""
    if (
        type(head) is not nn.Linear
        or "forward" in vars(head)
        or type(head.weight) is not nn.Parameter
        or not head.weight.is_cpu
    ):
        return {}

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        out = reused(local, local.buffer_name, len(rows), head.out_features, x.dtype)
        product = torch.mm if head.bias is None else partial(torch.addmm, head.bias)
        product(rows, head.weight.T, out=out)
        return out.view(*x.shape[:-1], -1)

    return {head: forward}
