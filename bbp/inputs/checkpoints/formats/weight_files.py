"""Finding a model's weight files by their names: those from `save_pretrained`, or one from a training script."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor, plain_name
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, joined, read_json
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict, unwrapped

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
NAMING_KEY = "transformers_weights"  # a config's key for the file that transformers loads, whatever lies beside it
_PRETRAINED = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_INDEX = ".index.json"
_NOT_A_MODEL = re.compile(
    r"^(?:\.|tmp-|adapter_model)|optim(?:izer)?(?![a-z])|scheduler|scaler|rng_state|random_states|-of-[0-9]+\."
)
_OF_A_RANK = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")  # these have no index
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.(?:safetensors|bin)$")


def has_pretrained(names: Collection[str]) -> bool:
    """Say whether these file names include weights from `save_pretrained`, or the index of their shards."""
    return any(name in names or name + _INDEX in names for name in _PRETRAINED) or any(map(_OF_A_RANK.fullmatch, names))


def find_pretrained(folder: Folder) -> list[FileGroup]:
    """List the files that transformers' `from_pretrained` would load, with one group for each shard."""
    names = _named_by_config(folder) or folder.own_weights or _usual_files(folder)
    if missing := [name for name in names if name not in folder.names]:
        raise Incomplete(
            f"{folder.address} lacks {missing[0]}, which is named by its index or by {NAMING_KEY} in its config.json."
            " Is it still being written?"
        )
    if not names and (of_ranks := tuple(sorted(filter(_OF_A_RANK.fullmatch, folder.names)))):
        return [FileGroup(folder, of_ranks, _join_ranks)]
    return [FileGroup(folder, (name,), read_state_dict) for name in names]


def _join_ranks(*paths: Path) -> dict[str, StoredTensor]:
    """Put together the tensors of a distributed `save_pretrained`. Each rank's file says where its pieces belong."""
    parts: dict[str, dict[tuple[int, ...], StoredTensor]] = {}  # by name and corner
    for path in paths:
        tensors = read_state_dict(path)
        try:
            with safe_open(path, "numpy") as file:
                for name, place in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
                    parts.setdefault(plain_name(name), {})[tuple(place["saved_offsets"])] = tensors[plain_name(name)]
        except (LookupError, TypeError, ValueError):
            raise CheckpointError(f"{path} does not say where its pieces belong. Save the model again.") from None
    return {name: joined(name, by_corner, _shape_around(by_corner)) for name, by_corner in parts.items()}


def _shape_around(parts: Mapping[tuple[int, ...], StoredTensor]) -> tuple[int, ...]:
    """Give the least shape that holds these parts, each at its corner."""
    return tuple(np.max([np.add(corner, part.shape) for corner, part in parts.items()], axis=0).tolist())


def _named_by_config(folder: Folder) -> list[str]:
    config = read_json(folder.path_of("config.json")) if "config.json" in folder.names else {}
    if (name := config.get(NAMING_KEY)) is None:
        return []
    is_an_index = name in list(folder.names) and name.endswith(_INDEX)
    return _indexed_files(folder.path_of(name)) if is_an_index else [str(name)]


def _usual_files(folder: Folder) -> list[str]:
    first, *others = weight_sets(folder) or [[]]
    if first[:1] in ([name] for name in _PRETRAINED) and others and Path(others[0][0]).suffix == Path(first[0]).suffix:
        raise CheckpointError(
            f"{folder.address} has both {first[0]} and shards, so one of them is stale. Remove it, from a download of"
            " your own if it is on the hub."
        )
    return first


def weight_sets(folder: Folder) -> list[list[str]]:
    """List each set of files from `save_pretrained` that holds the whole model, in order of preference."""
    sets = []
    for single in _PRETRAINED:
        sets += [[single]] if single in folder.names else []
        if single + _INDEX in folder.names:
            shards = _indexed_files(folder.path_of(single + _INDEX))
            if not sets or set(shards) & set(folder.names) - {single}:  # else the index is only a leftover
                sets.append(shards)
    return sets


def _indexed_files(index: Path) -> list[str]:
    try:
        return sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is not a weight index. Is it still being written?") from None


def whole_models(names: Iterable[str]) -> list[str]:
    """Pick the names of files that could each hold a whole model. Most .bin files hold tokens or settings."""
    files = (name for name in names if name.endswith(SUFFIXES) or re.search(r"model.*\.bin$", name))
    return [name for name in files if not _NOT_A_MODEL.search(name)]


def find_single(folder: Folder) -> list[FileGroup]:
    """List the folder's one file with a state dict, as training scripts and Lightning save it under any name."""
    if any(_SHARD.search(name) for name in folder.names):
        raise Incomplete(f"{folder.address} has shards but not their index. Is it still being written?")
    files = whole_models(folder.names)
    files = [name for name in files if Path(name).stem == "model"] or files
    if len(files) > 1:
        raise CheckpointError(
            f"{folder.address} has several weight files, such as {files[0]} and {files[1]}."
            " Name the files to measure, in training order."
        )
    return [single_file(folder, name) for name in files]


def single_file(folder: Folder, name: str) -> FileGroup:
    """Make the group for a file that holds a whole model, perhaps within a wrapper whose prefix its names carry."""
    key = folder.weights_key
    label = f"unwrapped {key or ''}".strip()
    return FileGroup(folder, (name,), lambda path: unwrapped(read_state_dict(path, with_tied=True, key=key)), label)
