"""What transformers' `save_pretrained` writes: safetensors or a pickle, whole or in shards."""

from collections.abc import Collection, Sequence
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor
from bbp.inputs.checkpoints.formats.parts import Folder, Incomplete, Part, read_json
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict

FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
NAMING_KEY = "transformers_weights"
_INDEX = ".index.json"


def find(folder: Folder) -> list[Part] | None:
    return [Part((name,), _describe) for name in _named_by_config(folder) or _usual_files(folder)] or None


def is_in(names: Collection[str]) -> bool:
    return any(name in names or name + _INDEX in names for name in FILES)


def _describe(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    return read_state_dict(paths[0])


def _named_by_config(folder: Folder) -> list[str]:
    """transformers loads the file that `transformers_weights` names, whatever lies beside it."""
    config = read_json(folder.path_of("config.json")) if "config.json" in folder.names else {}
    if (name := config.get(NAMING_KEY)) is None:
        return []
    if name not in list(folder.names):
        raise Incomplete(
            f"The config.json of {folder.address} sets transformers_weights to {name}, and no such file lies"
            " beside it. Put it there, or remove that key."
        )
    return _shards(folder, name) if name.endswith(_INDEX) else [name]


def _usual_files(folder: Folder) -> list[str]:
    for single in FILES:
        index = single + _INDEX
        if index in folder.names and single in folder.names:
            if set(_indexed_files(folder.path_of(index))) & set(folder.names) - {single}:
                raise CheckpointError(
                    f"{folder.address} has both {single} and shards, so one of them is stale. Remove it."
                )
            return [single]  # the index is a leftover
        if index in folder.names:
            return _shards(folder, index)
        if single in folder.names:
            return [single]
    return []


def _shards(folder: Folder, index: str) -> list[str]:
    shards = _indexed_files(folder.path_of(index))
    if missing := [shard for shard in shards if shard not in folder.names]:
        raise Incomplete(f"{folder.address} lacks {missing[0]}. Is it still being written?")
    return shards


def _indexed_files(index: Path) -> list[str]:
    try:
        return sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is not a weight index. Is it still being written?") from None
