"""Faster float32 kernels for the CPU, put in place for a while and always taken out again."""

import ctypes
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from bbp.engine import native
from bbp.engine.workers import Workers

LONGEST_NATIVE_WINDOW = 1025  # beyond it a head's keys leave the cache, and torch's tiling wins
HEAD_SLICE = 1024
SMALLEST_PACKED_LAYER = 2**15  # weights; below it oneDNN's overhead outweighs its speed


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


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """x [..., in] to x W' + b [..., out], with W [out, in] laid out once. The operators are private."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


@cache
def choose_linear_kernel(preferred: str | None) -> str:
    """oneDNN, unless it is missing, wrong or clearly slower. The margin keeps the choice steady."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(256, 512, generator=generator), torch.randn(1024, 512, generator=generator)
    plain = partial(nn.functional.linear, weight=weight)
    try:
        packed = onednn_linear(weight, None)
        if not torch.allclose(packed(x), plain(x), atol=1e-3):
            return "torch"
    except (AttributeError, RuntimeError, TypeError):
        return "torch"
    if preferred:
        return preferred

    def seconds(linear: Callable[[Tensor], Tensor]) -> float:
        start = time.perf_counter()
        linear(x)
        return time.perf_counter() - start

    packed_times, plain_times = zip(*[(seconds(packed), seconds(plain)) for _ in range(8)], strict=True)
    return "onednn" if min(packed_times) < 1.3 * min(plain_times) else "torch"


@contextmanager
def packed_linears(module: nn.Module, workers: Workers) -> Iterator[None]:
    """Run a module's linear layers through oneDNN. Only one module's copy exists at a time."""

    def pack(layer: Any) -> Callable[[Tensor], Tensor]:
        return onednn_linear(layer.weight.T.contiguous() if type(layer) is Conv1D else layer.weight, layer.bias)

    layers = [
        layer
        for layer in module.modules()
        if (type(layer) is nn.Linear or type(layer) is Conv1D) and layer.weight.numel() >= SMALLEST_PACKED_LAYER
    ]
    with replaced_forwards(dict(zip(layers, workers.map(pack, layers), strict=True))):
        yield


@contextmanager
def packed_head(head: nn.Linear, workers: Workers, buffer: Callable[[int], Tensor]) -> Iterator[None]:
    """Write logits into `buffer(rows)`, a slice of the vocabulary at a time.

    A fresh allocation for each tile would cost its page faults, or else fragment the heap.
    """
    weights = head.weight.split(HEAD_SLICE)
    biases = [None] * len(weights) if head.bias is None else head.bias.split(HEAD_SLICE)
    slices = workers.map(lambda part: onednn_linear(*part), zip(weights, biases, strict=True))

    def forward(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        logits = buffer(len(rows))
        for linear, columns in zip(slices, logits.split(HEAD_SLICE, dim=1), strict=True):
            columns.copy_(linear(rows))
        return logits.view(*x.shape[:-1], -1)

    with replaced_forwards({head: forward}):
        yield


@contextmanager
def native_attention() -> Iterator[None]:
    """Plain causal attention goes to native.c. Anything else, such as a mask, stays with torch."""
    standard = ALL_ATTENTION_FUNCTIONS["sdpa"]
    understood = {"module", "query", "key", "value", "attention_mask", "dropout", "scaling", "is_causal"}
    extras = inspect.signature(standard).parameters.keys() - understood | {"softcap"}

    def attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        causal = options.get("is_causal")
        if (
            (getattr(module, "is_causal", True) if causal is None else causal)
            and attention_mask is None
            and not options.get("dropout")
            and all(options.get(name) is None for name in extras)
            and _suits_native(query, key, value)
        ):
            return attend(query, key, value, options.get("scaling")), None
        return standard(module, query, key, value, attention_mask, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attention
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = standard


def _suits_native(query: Tensor, key: Tensor, value: Tensor) -> bool:
    windows, heads, length, size = query.shape
    return (
        windows == 1
        and length <= LONGEST_NATIVE_WINDOW
        and key.shape == value.shape == (1, key.shape[1], length, size)
        and heads % key.shape[1] == 0
        and all(
            x.is_cpu and x.dtype == torch.float32 and x.stride(3) == 1 and not x.requires_grad
            for x in (query, key, value)
        )
    )


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention: [1, head, position, size] each, to [1, position, head, size]."""
    library = native.library()
    _, heads, length, size = query.shape
    out = query.new_empty(1, length, heads, size)
    strides = (ctypes.c_long * 6)(*(x.stride(axis) for x in (query, key, value) for axis in (1, 2)))
    sizes = (heads, heads // key.shape[1], length, size, size**-0.5 if scale is None else scale)
    pointers = (x.data_ptr() for x in (query, key, value))
    if library is None or not library.attend(*pointers, strides, *sizes, out.data_ptr()):
        raise MemoryError("no memory for attention")
    return out
