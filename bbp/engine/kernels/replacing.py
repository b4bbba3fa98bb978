"""Puts bbp's float32 CPU kernels into a model for a while, and always takes them out again."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from bbp.engine.kernels import linear
from bbp.engine.workers import Workers

WIDEST_PROBE = 1024  # outputs; a whole head would take seconds, and as much memory again
LONGEST_WINDOW = 512  # torch tiles longer ones, so that a probe would be wasted
SMALLEST_PACKED_LAYER = 2**14  # weights; below it the call costs more than it saves


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, previous in own.items():
            vars(module).pop("forward", None)
            if previous is not None:
                vars(module)["forward"] = previous


def packed_forwards(
    module: nn.Module, workers: Workers, buffer: Callable[[int], Tensor] | None = None
) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """For a module's linear layers. Each holds a packed copy, and writes into `buffer(rows)` if given."""

    def pack(layer: Any) -> Callable[[Tensor], Tensor]:
        weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        packed, plain, inputs = linear.PackedLinear(weight, layer.bias), layer.forward, weight.shape[1]

        kind = min(len(weight), WIDEST_PROBE), layer.bias is not None, not weight.is_contiguous()

        def forward(x: Tensor) -> Tensor:
            rows = x.numel() // inputs
            if (depth := linear.linear_depth(rows, inputs, *kind)) is None:
                return plain(x)  # type: ignore[no-any-return]
            return packed(x, depth, buffer(rows) if buffer else None)

        return forward

    layers = [
        layer
        for layer in module.modules()
        if (type(layer) is nn.Linear or type(layer) is Conv1D)
        and layer.weight.numel() >= SMALLEST_PACKED_LAYER
        and layer.weight.dtype == torch.float32
    ]
    return dict(zip(layers, workers.map(pack, layers), strict=True))


@contextmanager
def native_attention() -> Iterator[None]:
    """Only plain causal attention. Anything else, such as a mask, stays with torch."""
    standard = ALL_ATTENTION_FUNCTIONS["sdpa"]
    understood = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"}
    extras = inspect.signature(standard).parameters.keys() - understood | {"softcap"}

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        causal, scale = options.get("is_causal"), options.get("scaling")
        windows, heads, length, size = query.shape
        if (
            (getattr(module, "is_causal", True) if causal is None else causal)
            and attention_mask is None
            and not options.get("dropout")
            and all(options.get(name) is None for name in extras)
            and windows == 1
            and key.shape == value.shape == (1, key.shape[1], length, size)
            and heads % key.shape[1] == 0
            and all(x.is_cpu and x.dtype == torch.float32 and x.stride(3) == 1 for x in (query, key, value))
            and length <= LONGEST_WINDOW
            and (depth := linear.attention_depth(length, size, scale))
        ):
            return linear.attend(query, key, value, scale, depth), None
        return standard(module, query, key, value, attention_mask, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = standard
