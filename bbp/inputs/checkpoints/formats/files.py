"""What the readers of all checkpoint formats share: the files that they are given, and the errors that they raise."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError
from bbp.core.weights import StoredTensor


class Incomplete(CheckpointError):
    """Files are missing or cut short, as they are while a checkpoint is being written."""


@dataclass(frozen=True)
class Folder:
    """The files of one checkpoint, on disk or on the hub."""

    address: str
    names: Collection[str]
    path_of: Callable[[str], Path]  # which downloads the file if need be
    weights_key: str | None = None  # the state dict that the user has chosen, where a file holds several

    @classmethod
    def on_disk(cls, path: Path) -> "Folder":
        return cls(str(path), sorted(x.name for x in path.iterdir()), path.joinpath)


@dataclass(frozen=True)
class FileGroup:
    """Weight files that are read together and have one checksum: one shard, or a whole distributed checkpoint."""

    names: tuple[str, ...]
    # From the files' paths to their tensors, by transformers' names. It refuses a file that is cut short.
    describe: Callable[..., dict[str, StoredTensor]]
    label: str = ""  # tells apart readers that could give the tensors of one file different names


@dataclass(frozen=True)
class SkippedObject:
    """What is left of an object in a pickle that bbp did not build, because that would have run its code."""

    origin: str  # the module and name of its class


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Incomplete(f"{path} is not valid JSON. Is it still being written?")
    return content


def damaged(path: Path) -> CheckpointError:
    """Make the error for a weight file that cannot be parsed."""
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run git lfs pull.")
    return Incomplete(f"{path} is cut short or damaged. Is it still being written?")
