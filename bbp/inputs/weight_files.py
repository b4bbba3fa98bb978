"""Which files hold a checkpoint's weights, and where each tensor lies in a safetensors file."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from bbp.errors import CheckpointError

FORMATS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_WRAPPERS = re.compile(r"^(?:module\.)+|(?<![^.])_orig_mod\.")
_LARGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class StoredTensor:
    dtype: str  # as safetensors names it: F32, BF16, ...
    shape: tuple[int, ...]
    offset: int
    size: int


def plain_name(key: str) -> str:
    """A weight's name without what torch.compile and DistributedDataParallel add."""
    return _WRAPPERS.sub("", key)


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


def safetensors_layout(path: Path) -> dict[str, StoredTensor]:
    """Every tensor's place in the file. Refuses a file that is cut short."""
    damaged = CheckpointError(f"{path} is cut short or damaged. Is it still being written?")
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER:
            raise damaged
        try:
            layout = {
                name: StoredTensor(entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
                for name, entry in json.loads(file.read(length)).items()
                if name != "__metadata__"
                for start, end in [entry["data_offsets"]]
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise damaged from None
    if 8 + length + sum(tensor.size for tensor in layout.values()) != path.stat().st_size:
        raise damaged
    return layout
