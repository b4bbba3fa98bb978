"""Reading the folders that `torch.distributed.checkpoint` writes.

`.metadata` is a pickle that lists the pieces of every tensor. Each piece is a stretch of some rank's `.distcp` file,
written with torch.save. Only the model's pieces are looked at, and never the optimizer's. torch's own reader is not
used, because it unpickles `.metadata` without restriction, which could run code.
"""

import pickle
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bbp.core.weights import StoredTensor
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, damaged, joined
from bbp.inputs.checkpoints.formats.state_dicts import find_state_dict, unwrapped

# Where Trainer, accelerate and others put it, within the folder of one step.
SUBFOLDERS = ("pytorch_model_fsdp_0", "model")


class _Attributes:
    """Stands in for the classes that the metadata names, and keeps only their attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _MetadataUnpickler(pickle.Unpickler):
    """Imports nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        return tuple if (module, name) == ("torch", "Size") else _Attributes


@dataclass
class _ListedTensor:
    """A tensor as the metadata lists it."""

    shape: tuple[int, ...]
    stretches: dict[tuple[int, ...], Any] = field(default_factory=dict)  # where each piece is stored, by its corner
    keys: tuple[str, ...] = ()


def is_in(names: Collection[str]) -> bool:
    """Say whether these file names are those of a distributed checkpoint."""
    return any(name.endswith(".distcp") for name in names)


def find(folder: Folder) -> list[FileGroup]:
    """List the files of a distributed checkpoint in the folder or a usual subfolder, as one group."""
    prefix = ""
    names = list(folder.names)
    for name in SUBFOLDERS:
        if not is_in(names) and name in folder.names and folder.path_of(name).is_dir():
            prefix = f"{name}/"
            names = sorted(x.name for x in folder.path_of(name).iterdir())
    if not is_in(names):
        return []
    # Ranks that save without talking to each other write one each: __0.metadata and so on.
    indexes = [".metadata"] if ".metadata" in names else [name for name in names if name.endswith(".metadata")]
    if not indexes:
        raise Incomplete(
            f"{folder.address} lacks .metadata. Is it still being written, or was it copied without its hidden files?"
        )
    files = [*indexes, *(name for name in names if name.endswith(".distcp"))]
    key = folder.weights_key
    return [FileGroup(folder, tuple(prefix + name for name in files), partial(_describe, key), key or "")]


def _describe(key: str | None, *paths: Path) -> dict[str, StoredTensor]:
    files = {path.name: path for path in paths}
    saved = dict[Any, Any]()
    where = paths[0].parent
    for path in paths:
        if path.name.endswith(".metadata"):
            _add_listed_tensors(path, saved)
    state_dict = unwrapped(find_state_dict(saved, _ListedTensor, where, key))
    return {name: _locate(name, listed, files, where) for name, listed in state_dict.items()}


def _add_listed_tensors(path: Path, saved: dict[Any, Any]) -> None:
    """Enter a metadata file's tensors into `saved`, nested as they were in the dictionary that was saved."""
    try:
        with path.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        nesting = getattr(metadata, "planner_data", None) or {}
        for index, stretch in metadata.storage_data.items():
            listed = metadata.state_dict_metadata[index.fqn]
            if hasattr(listed, "size"):  # else it is a pickled object
                *keys, name = nesting.get(index.fqn, [index.fqn])
                level = saved
                for key in keys:
                    level = level.setdefault(key, {})
                level.setdefault(name, _ListedTensor(listed.size)).stretches[index.offset] = stretch
    except Exception:  # a damaged pickle raises every kind
        raise damaged(path) from None


def _locate(name: str, listed: _ListedTensor, files: dict[str, Path], where: Path) -> StoredTensor:
    """Find the bytes of each of a tensor's pieces, which together must cover it."""
    from bbp.inputs.checkpoints.formats import torch_files  # only now, because it imports torch

    parts = {}
    for corner, stretch in listed.stretches.items():
        if not (path := files.get(stretch.relative_path)):
            raise Incomplete(f"{where} lacks {stretch.relative_path}. Gather the files of all ranks in one folder.")
        parts[corner] = torch_files.load_piece(path, stretch.offset, stretch.length)
    return replace(joined(name, parts, listed.shape), keys=listed.keys)
