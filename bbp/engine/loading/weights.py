"""Weights that stay on disk until they are needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bbp.core.weights import DTYPES, StoredTensor, Weights

aten = torch.ops.aten
_REARRANGING = (aten.cat, aten.stack, aten.transpose, aten.clone)


class Deferred(Tensor):
    """A tensor with no memory that remembers how to make its value.

    transformers' own loader renames, casts, ties and merges these as it would real weights. Each
    parameter then knows its own recipe, so that bbp needs none for any family.

    `read_narrow` gives the same values, but may leave out a cast to a wider dtype, so that a GPU is sent fewer bytes.
    """

    outline: Tensor
    read: Callable[[], Tensor]
    read_narrow: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, outline: Tensor, read: Callable[[], Tensor], read_narrow: Callable[[], Tensor] | None = None
    ) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, outline.shape, strides=outline.stride(), dtype=outline.dtype, device=torch.device("cpu")
        )
        tensor.outline = outline
        tensor.read = read
        tensor.read_narrow = read_narrow or read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} changes a weight in place")
        if func in (aten.detach.default, aten.alias.default):  # most calls, so kept short
            return cls(args[0].outline, args[0].read, args[0].read_narrow)
        call = (args, kwargs or {})

        def read(index: int | None = None, *, narrow: bool = False) -> Any:
            real_args, real_kwargs = tree_map_only(Deferred, lambda x: x.read_narrow() if narrow else x.read(), call)
            result = func(*real_args, **real_kwargs)
            return result if index is None else result[index]

        if func is aten.equal.default:  # transformers compares tied weights that were both saved
            return read()
        outlined = tree_map_only(Tensor, lambda x: x.outline if isinstance(x, cls) else x.to("meta"), call)
        meta_args, meta_kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), outlined)
        outline = func(*meta_args, **meta_kwargs)
        if func is aten._to_copy.default and args[0].is_floating_point() and outline.itemsize > args[0].itemsize:
            return cls(outline, read, args[0].read_narrow)
        if isinstance(outline, Tensor):
            return cls(outline, read, partial(read, narrow=func.overloadpacket in _REARRANGING))
        return type(outline)(cls(part, partial(read, index)) for index, part in enumerate(outline))


def value_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Deferred) else tensor


def value_on(device: torch.device, tensor: Tensor) -> Tensor:
    """Read a tensor onto a device. A GPU widens it itself."""
    if device.type == "cpu" or not isinstance(tensor, Deferred):
        return value_of(tensor).to(device)
    return tensor.read_narrow().to(device).to(tensor.dtype)


def torch_dtype(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[stored.dtype][0])
    return dtype


def read_tensor(stored: StoredTensor) -> Tensor:
    if not stored.size:
        return torch.empty(stored.shape, dtype=torch_dtype(stored))
    return torch.from_numpy(stored.read()).view(torch_dtype(stored)).view(stored.shape)


def deferred_weights(weights: Weights) -> dict[str, Deferred]:
    return {
        name: Deferred(
            torch.empty(stored.shape, dtype=torch_dtype(stored), device="meta"),
            partial(read_tensor, stored),
        )
        for name, stored in weights.tensors.items()
    }
