"""Finding the model's state dict among all that a training script saved, and giving it transformers' names."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from bbp.core.errors import CheckpointError
from bbp.core.weights import DTYPES, HEADS, StoredTensor, TensorPiece, plain_name
from bbp.inputs.checkpoints.formats.files import damaged

USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights", "app", "state")
_DEEPEST = 4


def read_state_dict(path: Path, *, with_tied: bool = False, key: str | None = None) -> dict[str, StoredTensor]:
    """Describe the model's tensors in a safetensors file, or in a file from `torch.save`.

    safetensors' `save_model` keeps only one name of a tied tensor. `with_tied` restores the others.
    """
    if path.suffix == ".safetensors":
        return _read_safetensors(path, with_tied)
    from bbp.inputs.checkpoints.formats import torch_files  # only now, because it imports torch

    return find_state_dict(torch_files.load(path), StoredTensor, path, key)


def _read_safetensors(path: Path, with_tied: bool) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            headers = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
            metadata = file.metadata() or {}
    except SafetensorError:
        raise damaged(path) from None
    # The library has checked that the tensors fill the end of the file, with no gaps.
    tensors = {}
    offset = path.stat().st_size
    for name, (dtype, shape) in reversed(headers.items()):
        offset -= math.prod(shape) * DTYPES[dtype][1] if dtype in DTYPES else 0  # a file with another is refused
        tensors[name] = StoredTensor(dtype, shape, (TensorPiece(path, offset, shape),))
    tied = {name: tensors[kept] for name, kept in metadata.items() if with_tied and kept in tensors}
    return {plain_name(name): x for name, x in (dict(reversed(tensors.items())) | tied).items()}


def find_state_dict(saved: Any, tensor_class: Any, where: Path, key: str | None) -> dict[str, Any]:
    """Pick the model's tensors, which are of `tensor_class`, out of nested dictionaries.

    Unless `key` names one, a state dict under a usual key wins over others. Each tensor's `keys` records the choice.
    """
    by_key = {".".join(keys): x for keys, x in _state_dicts(saved, tensor_class, ())}
    candidates = [name for name in by_key if set(filter(None, name.split("."))) <= set(USUAL_KEYS)] or list(by_key)
    if key is not None and key not in by_key:
        raise CheckpointError(f"{where} has no state dict under --weights-key {key}. Its keys are: {list(by_key)}.")
    if len(candidates := [key] if key else candidates) > 1:
        listed = " and ".join(candidates)
        raise CheckpointError(f"{where} holds several state dicts: {listed}. Choose one with --weights-key.")
    if not candidates:
        raise CheckpointError(
            f"{where} holds no model's state dict of plain tensors, and bbp runs no pickled code."
            " Save the whole model's unquantized state_dict()."
        )
    keys = tuple(dict.fromkeys([*candidates, *by_key]))
    chosen = by_key[candidates[0]]
    return {plain_name(str(name)): replace(x, keys=keys) for name, x in chosen.items() if isinstance(x, tensor_class)}


def _state_dicts(saved: Any, tensor_class: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each dictionary that has tensors with dotted names, other than scalars, with the keys that lead to it."""
    if not isinstance(saved, dict) or len(keys) > _DEEPEST:
        return
    if any(isinstance(x, tensor_class) and x.shape and "." in str(name) for name, x in saved.items()):
        yield keys, saved
        return
    for key, value in saved.items():
        if not str(key).lower().startswith("optim"):
            yield from _state_dicts(value, tensor_class, (*keys, str(key)))


def unwrapped(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Remove from the names the prefix of a module that held the model, such as a LightningModule's `model.`.

    Tensors whose names have no dot, such as a random generator's state, are not the model's and are left out.
    """
    tensors = {name: x for name, x in tensors.items() if "." in name}
    columns = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    common = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns)]
    if not any(name.endswith(HEADS) for name in tensors):
        # With a tied head left out, the last words are the model's own: `transformer`, or `model.decoder`.
        common = common[:-2] if common[-1:] == ["decoder"] else common[:-1]
    return {name.split(".", len(common))[-1]: x for name, x in tensors.items()}
