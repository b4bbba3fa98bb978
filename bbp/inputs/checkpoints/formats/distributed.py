"""What `torch.distributed.checkpoint` writes.

`.metadata` is a pickle that lists the pieces of every tensor. Each piece is a stretch of some rank's `.distcp` file,
written with torch.save. Only the model's pieces are looked at, and never the optimizer's.
"""

import math
import pickle
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor
from bbp.inputs.checkpoints.formats import torch_save
from bbp.inputs.checkpoints.formats.parts import Folder, Incomplete, Part, damaged
from bbp.inputs.checkpoints.formats.state_dicts import find_state_dict, tensors_of, unwrapped

# Where Trainer, accelerate and others put it, within the folder of one step.
SUBFOLDERS = ("pytorch_model_fsdp_0", "model")
_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = {
    *(
        (f"{_PACKAGE}.metadata", name)
        for name in (
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "TensorProperties",
            "TensorStorageMetadata",
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "_MEM_FORMAT_ENCODING",
        )
    ),
    (f"{_PACKAGE}.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("Path", "PosixPath", "WindowsPath")),
}


class _Record:
    """Stands in for each of the classes above, and keeps only the attributes."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _RECORDS:
            return type("Record", (_Record,), {})
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and name.startswith(("float", "bfloat", "int", "uint", "bool", "complex")):
            return name  # a dtype
        raise CheckpointError(f"names {module}.{name}")


@dataclass
class _Entry:
    """A tensor, as the metadata lists it. `places` has each piece's file and stretch, by its corner."""

    shape: tuple[int, ...]
    places: dict[tuple[int, ...], Any] = field(default_factory=dict)


def is_in(names: Collection[str]) -> bool:
    return any(name.endswith(".distcp") for name in names)


def find(folder: Folder) -> list[Part] | None:
    prefix, names = "", list(folder.names)
    for name in SUBFOLDERS:
        if not is_in(names) and name in folder.names and folder.path_of(name).is_dir():
            prefix, names = f"{name}/", sorted(x.name for x in folder.path_of(name).iterdir())
    if not is_in(names):
        return None
    # Ranks that save without talking to each other write one each: __0.metadata and so on.
    indexes = [".metadata"] if ".metadata" in names else [name for name in names if name.endswith(".metadata")]
    if not indexes:
        raise Incomplete(
            f"{folder.address} lacks .metadata. Is it still being written, or was it copied without its hidden files?"
        )
    files = [*indexes, *(name for name in names if name.endswith(".distcp"))]
    return [Part(tuple(prefix + name for name in files), _describe)]


def _describe(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    files, saved = {path.name: path for path in paths}, dict[Any, Any]()
    for path in paths:
        if path.name.endswith(".metadata"):
            _add_entries(path, saved)
    where = paths[0].parent
    entries = unwrapped(tensors_of(find_state_dict(saved, _Entry, where), _Entry))
    return {name: _tensor(name, entry, files, where) for name, entry in entries.items()}


def _add_entries(path: Path, saved: dict[Any, Any]) -> None:
    """Enter the tensors into `saved`, nested as they were in the dictionary that was saved."""
    try:
        with path.open("rb") as file:
            metadata = _Unpickler(file).load()
        nesting = getattr(metadata, "planner_data", None) or {}
        for index, place in metadata.storage_data.items():
            listed = metadata.state_dict_metadata[index.fqn]
            if hasattr(listed, "size"):  # else it is a pickled object
                *keys, name = nesting.get(index.fqn, [index.fqn])
                level = saved
                for key in keys:
                    level = level.setdefault(key, {})
                level.setdefault(name, _Entry(listed.size)).places[index.offset] = place
    except CheckpointError as error:
        raise CheckpointError(
            f"{path} {error}, which no distributed checkpoint needs, and bbp runs no pickled code."
            " Save it with torch's own FileSystemWriter."
        ) from None
    except Exception:  # a damaged pickle raises every kind
        raise damaged(path) from None


def _tensor(name: str, entry: _Entry, files: dict[str, Path], where: Path) -> StoredTensor:
    pieces, dtypes = [], set()
    for corner, place in sorted(entry.places.items()):
        if place.relative_path not in files:
            raise Incomplete(f"{where} lacks {place.relative_path}. Gather the files of all ranks in one folder.")
        path = files[place.relative_path]
        if getattr(place, "transform_descriptors", None):
            raise CheckpointError(f"{where} is compressed or encrypted. Save it again without extensions.")
        if _is_safetensors(path, place.offset):
            raise CheckpointError(f"{where} was saved with serialization_format=SAFETENSORS. Use torch's default.")
        stored = torch_save.load(path, place.offset, place.length)
        if not isinstance(stored, StoredTensor):
            raise CheckpointError(f"{where} holds quantized weights, such as {name}. bbp reads unquantized ones.")
        pieces.append(replace(stored.pieces[0], corner=corner))
        dtypes.add(stored.dtype)
    if len(dtypes) != 1 or sum(math.prod(piece.shape) for piece in pieces) != math.prod(entry.shape):
        raise Incomplete(f"{where} lacks a part of {name}. Gather the files of all ranks in one folder.")
    return StoredTensor(dtypes.pop(), entry.shape, tuple(pieces))


def _is_safetensors(path: Path, offset: int) -> bool:
    with path.open("rb") as file:
        file.seek(offset + 8)
        return file.read(2) == b'{"'
