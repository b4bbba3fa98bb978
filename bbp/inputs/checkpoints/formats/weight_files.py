"""Finding a model's weight files by their names: those from `save_pretrained`, or one from a training script."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, read_json
from bbp.inputs.checkpoints.formats.state_dicts import read_state_dict, unwrapped

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
NAMING_KEY = "transformers_weights"  # a config's key for the file that transformers loads, whatever lies beside it
_PRETRAINED = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_INDEX = ".index.json"
_NOT_A_MODEL = re.compile(
    r"^(?:\.|tmp-|adapter_model)|optim(?:izer)?(?![a-z])|scheduler|scaler|rng_state|random_states|-of-[0-9]+\."
)
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.(?:safetensors|bin)$")


def has_pretrained(names: Collection[str]) -> bool:
    """Say whether these file names include weights from `save_pretrained`, or the index of their shards."""
    return any(name in names or name + _INDEX in names for name in _PRETRAINED)


def find_pretrained(folder: Folder) -> list[FileGroup]:
    """List the files that transformers' `from_pretrained` would load, with one group for each shard."""
    return [FileGroup((name,), read_state_dict) for name in _named_by_config(folder) or _usual_files(folder)]


def _named_by_config(folder: Folder) -> list[str]:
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
    for single in _PRETRAINED:
        index = single + _INDEX
        if single in folder.names:  # an index without its shards is only a leftover
            if index in folder.names and set(_indexed_files(folder.path_of(index))) & set(folder.names) - {single}:
                raise CheckpointError(
                    f"{folder.address} has both {single} and shards, so one of them is stale. Remove it."
                )
            return [single]
        if index in folder.names:
            return _shards(folder, index)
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
    return [single_file(name) for name in files]


def single_file(name: str) -> FileGroup:
    """Make the group for a file that holds a whole model, perhaps within a wrapper whose prefix its names carry."""
    return FileGroup((name,), lambda path: unwrapped(read_state_dict(path, with_tied=True)), "unwrapped")
