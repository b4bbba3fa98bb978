"""Weights that stay on disk until they are needed."""

import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bbp.core.errors import CheckpointError, first_line
from bbp.core.weights import StoredTensor, plain_name, safetensors_layout

STORED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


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
        call = (args, kwargs or {})

        def read(index: int | None = None) -> Any:
            real_args, real_kwargs = tree_map_only(Deferred, lambda x: x.read(), call)
            result = func(*real_args, **real_kwargs)
            return result if index is None else result[index]

        outlined = tree_map_only(Tensor, lambda x: x.outline if isinstance(x, cls) else x.to("meta"), call)
        meta_args, meta_kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), outlined)
        outline = func(*meta_args, **meta_kwargs)
        if isinstance(outline, Tensor):
            return cls(outline, read)
        return type(outline)(cls(part, partial(read, index)) for index, part in enumerate(outline))


def deferred_weights(files: Sequence[Path]) -> dict[str, Deferred]:
    weights = {}
    for path in files:
        if path.suffix == ".safetensors":
            for name, stored in safetensors_layout(path).items():
                if stored.dtype not in STORED_DTYPES:
                    raise CheckpointError(f"{path} holds {stored.dtype} weights. bbp reads unquantized ones.")
                outline = torch.empty(stored.shape, dtype=STORED_DTYPES[stored.dtype], device="meta")
                weights[plain_name(name)] = Deferred(outline, partial(_read, path, stored))
        else:
            for name, tensor in _unpickle(path).items():
                weights[plain_name(name)] = Deferred(tensor.to("meta"), tensor.clone)
    return weights


def _read(path: Path, stored: StoredTensor) -> Tensor:
    # Not a memory map, whose pages would count against the memory budget.
    raw = torch.empty(stored.size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.seek(stored.offset)
        if file.readinto(raw.numpy().data) != stored.size:
            raise CheckpointError(f"{path} changed while it was being read. Run the command again.")
    return raw.view(STORED_DTYPES[stored.dtype]).view(stored.shape)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged or holds more than tensors, and bbp runs no pickled code."
            " Save the weights as safetensors."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, IndexError) as error:
        raise CheckpointError(f"{path} is cut short or damaged ({first_line(error)}).") from error
    if not isinstance(weights, dict) or not all(isinstance(x, Tensor) for x in weights.values()):
        raise CheckpointError(f"{path} is not a plain state dict. Save the model with save_pretrained.")
    return {name: tensor.detach() for name, tensor in weights.items()}


def pickled_tensors(path: Path) -> Iterator[tuple[str, str, tuple[int, ...], memoryview]]:
    """Each tensor's name, dtype, shape and bytes, as a safetensors file would have them."""
    names = {dtype: name for name, dtype in STORED_DTYPES.items()}
    for name, tensor in _unpickle(path).items():
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy().data
        yield name, names.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape), data
