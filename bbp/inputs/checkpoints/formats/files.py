"""What the readers of all checkpoint formats share: the files that they are given, and the errors that they raise."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError
from bbp.core.weights import DTYPES, StoredTensor


class Incomplete(CheckpointError):
    """Files are missing or cut short, as they are while a checkpoint is being written."""


@dataclass(frozen=True)
class Folder:
    """The files of one checkpoint, on disk or on the hub."""

    address: str
    names: Collection[str]
    path_of: Callable[[str], Path]  # which downloads the file if need be
    weights_key: str | None = None  # the state dict that the user has chosen, where a file holds several
    own_weights: Sequence[str] = ()  # the files that are known not to be stale, where there are several sets

    @classmethod
    def on_disk(cls, path: Path) -> "Folder":
        return cls(str(path), sorted(x.name for x in path.iterdir()), path.joinpath)


@dataclass(frozen=True)
class FileGroup:
    """Weight files that are read together and have one checksum: one shard, or a whole distributed checkpoint.

    They are downloaded and read only when `signatures` or `tensors` is first asked for.
    """

    folder: Folder
    names: tuple[str, ...]
    # From the files' paths to their tensors, by transformers' names. It refuses a file that is cut short.
    describe: Callable[..., dict[str, StoredTensor]]
    label: str = ""  # tells apart readers that could give the tensors of one file different names

    @cached_property
    def signatures(self) -> dict[Path, str]:
        """The files' paths, with their signatures from before anything was read of them."""
        return {path: file_signature(path) for path in map(self.folder.path_of, self.names)}

    @property
    def path(self) -> Path:
        """The path of the first file."""
        return next(iter(self.signatures))

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Where each tensor lies in the files, by transformers' name for it."""
        tensors = self.describe(*self.signatures)
        for name, tensor in tensors.items():
            if tensor.dtype not in DTYPES:
                raise CheckpointError(
                    f"{self.folder.address} holds {name} as {tensor.dtype}. bbp reads plain, unquantized tensors, and"
                    " runs no pickled code. Save the unquantized model's state_dict()."
                )
            if tensor.shape == (0,):
                raise CheckpointError(
                    f"{self.folder.address} holds empty tensors, such as {name}. It was saved under DeepSpeed ZeRO-3"
                    " without gathering the weights from the other ranks. Rebuild them with the zero_to_fp32.py that"
                    " DeepSpeed writes beside its checkpoints, or save again with"
                    " stage3_gather_16bit_weights_on_model_save set to true."
                )
        return tensors


def tensors_in(groups: Iterable[FileGroup]) -> dict[str, StoredTensor]:
    return {name: tensor for group in groups for name, tensor in group.tensors.items()}


def file_signature(path: Path) -> str:
    """Sum up a file's size, times and inode in a string that changes when the file is written to or replaced."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def joined(name: str, parts: Mapping[tuple[int, ...], StoredTensor], shape: tuple[int, ...]) -> StoredTensor:
    """Put a tensor together from the parts that its ranks saved, by their corners. They must cover it."""
    pieces = tuple(replace(parts[corner].pieces[0], corner=corner) for corner in sorted(parts))
    dtypes = {part.dtype for part in parts.values()}
    if len(dtypes) != 1 or sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
        raise Incomplete(
            f"{pieces[0].path.parent} lacks a part of {name}. Gather the files of all ranks in one folder."
        )
    return StoredTensor(dtypes.pop(), shape, pieces)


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
