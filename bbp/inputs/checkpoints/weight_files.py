"""Which files hold a checkpoint's weights, and where each tensor lies in a safetensors file."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from bbp.core.errors import CheckpointError

FORMATS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


def choose_weight_files(names: Collection[str], path_of: Callable[[str], Path], where: str) -> list[str]:
    """The files of one weight format, out of all the `names` in a checkpoint."""
    for single in FORMATS:
        index = f"{single}.index.json"
        if index in names:
            shards = _indexed_files(path_of(index))
            if single in names and shards != [single]:
                if not set(shards) & set(names):
                    return [single]  # the index is a leftover
                raise CheckpointError(f"{where} has both {single} and shards, so one of them is stale. Remove it.")
            if missing := [shard for shard in shards if shard not in names]:
                raise CheckpointError(f"{where} lacks {missing[0]}. Is it still being written?")
            return shards
        if single in names:
            return [single]
    if "adapter_config.json" in names:
        raise CheckpointError(f"{where} holds an adapter only. Merge it into its base model and save that.")
    raise CheckpointError(f"{where} has no weights: neither {' nor '.join(FORMATS)}, whole or in shards.")


def _indexed_files(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is not a weight index. Is it still being written?") from None
