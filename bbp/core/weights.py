"""What a checkpoint's files hold, described without torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import CheckpointError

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


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    config: str
    files: dict[str, str]  # each file's share of `weights`
