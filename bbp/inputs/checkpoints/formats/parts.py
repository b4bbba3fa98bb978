"""What a format's reader is given, and what it gives back."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError
from bbp.core.weights import DTYPES, StoredTensor


class Incomplete(CheckpointError):
    """Files are missing or cut short, as they are while a checkpoint is being written."""


@dataclass(frozen=True)
class Folder:
    """A checkpoint's files, on disk or on the hub."""

    address: str
    names: Collection[str]
    path_of: Callable[[str], Path]  # which downloads the file if need be

    @classmethod
    def on_disk(cls, path: Path) -> "Folder":
        return cls(str(path), sorted(x.name for x in path.iterdir()), path.joinpath)


@dataclass(frozen=True)
class Part:
    """Files that are read together, and have one checksum: a shard, say."""

    names: tuple[str, ...]
    # From the files' paths to their tensors, by transformers' names. It reads no weight, and refuses a cut file.
    describe: Callable[[Sequence[Path]], dict[str, StoredTensor]]
    label: str = ""  # tells apart readers that could give the tensors of one file different names


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Incomplete(f"{path} is not valid JSON. Is it still being written?")
    return content


def damaged(path: Path) -> CheckpointError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run git lfs pull.")
    return Incomplete(f"{path} is cut short or damaged. Is it still being written?")


def require_usable(tensors: Mapping[str, StoredTensor], where: Path) -> None:
    for tensor in tensors.values():
        if tensor.dtype not in DTYPES:
            raise CheckpointError(f"{where} holds {tensor.dtype} weights. bbp reads unquantized ones.")
    if empty := [name for name, tensor in tensors.items() if tensor.shape == (0,)]:
        raise CheckpointError(
            f"{where} holds empty tensors, such as {min(empty)}. It was saved under DeepSpeed ZeRO-3 without gathering"
            " the weights from the other ranks. Rebuild them with the zero_to_fp32.py that DeepSpeed writes beside its"
            " checkpoints, or save again with stage3_gather_16bit_weights_on_model_save set to true."
        )
