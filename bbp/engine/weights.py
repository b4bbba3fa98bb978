"""Weights that stay on disk until they are needed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bbp.core.weights import DTYPES, StoredTensor, Weights


class Deferred(Tensor):
    """A tensor with no memory that remembers how to make its value.

    transformers' own loader renames, casts, ties and merges these as it would real weights. Each
    parameter then knows its own recipe, so that bbp needs none for any family.
    """

    outline: Tensor
    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, outline: Tensor, read: Callable[[], Tensor]) -> Any:
        tensor: Any = Tensor._make_wrapper_subclass(
            cls, outline.shape, strides=outline.stride(), dtype=outline.dtype, device=torch.device("cpu")
        )
        tensor.outline, tensor.read = outline, read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} changes a weight in place")
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # most calls, so kept short
            return cls(args[0].outline, args[0].read)
        call = (args, kwargs or {})

        def read(index: int | None = None) -> Any:
            real_args, real_kwargs = tree_map_only(Deferred, lambda x: x.read(), call)
            result = func(*real_args, **real_kwargs)
            return result if index is None else result[index]

        if func is torch.ops.aten.equal.default:  # transformers compares tied weights that were both saved
            return read()
        outlined = tree_map_only(Tensor, lambda x: x.outline if isinstance(x, cls) else x.to("meta"), call)
        meta_args, meta_kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), outlined)
        outline = func(*meta_args, **meta_kwargs)
        if isinstance(outline, Tensor):
            return cls(outline, read)
        return type(outline)(cls(part, partial(read, index)) for index, part in enumerate(outline))


def value_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Deferred) else tensor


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
