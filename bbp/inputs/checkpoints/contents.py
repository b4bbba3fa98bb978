"""A checkpoint whose weights are on disk: its tensors, and whether its files have stayed as they were."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import DTYPES, Adapter, StoredTensor, Weights
from bbp.inputs.checkpoints.formats import lora, require_weights, weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, read_json
from bbp.inputs.checkpoints.snapshots import CONFIG, Snapshot


class FilesChanged(CheckpointError):
    """A checkpoint's files were overwritten or deleted while bbp was reading them."""

    def __init__(self, message: str, *, are_gone: bool) -> None:
        super().__init__(message)
        self.are_gone = are_gone


def file_signature(path: Path) -> str:
    """Sum up a file's size, times and inode in a string that changes when the file is written to or replaced."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class StoredGroup:
    """A group of weight files on the disk, with their signatures from before anything was read of them."""

    def __init__(self, group: FileGroup, paths: Sequence[Path]) -> None:
        self.name = group.names[0]
        self.label = group.label
        self.paths = paths
        self._describe = group.describe
        self.signatures = {path: file_signature(path) for path in paths}

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Where each tensor lies in the files, by transformers' name for it."""
        tensors = self._describe(*self.paths)
        where = self.paths[0] if len(self.paths) == 1 else self.paths[0].parent
        for tensor in tensors.values():
            if tensor.dtype not in DTYPES:
                raise CheckpointError(f"{where} holds {tensor.dtype} weights. bbp reads unquantized ones.")
        if empty := [name for name, tensor in tensors.items() if tensor.shape == (0,)]:
            raise CheckpointError(
                f"{where} holds empty tensors, such as {min(empty)}. It was saved under DeepSpeed ZeRO-3 without"
                " gathering the weights from the other ranks. Rebuild them with the zero_to_fp32.py that DeepSpeed"
                " writes beside its checkpoints, or save again with stage3_gather_16bit_weights_on_model_save set to"
                " true."
            )
        return tensors


def tensors_in(groups: Iterable[StoredGroup]) -> dict[str, StoredTensor]:
    return {name: tensor for group in groups for name, tensor in group.tensors.items()}


def groups_on_disk(path: Path) -> list[StoredGroup]:
    """List a local checkpoint's own weight files, without looking for its config or its base model."""
    if path.is_file():
        return [StoredGroup(weight_files.single_file(path.name), [path])]
    folder = Folder.on_disk(path)
    if lora.is_in(folder.names):
        lora.read_config(folder)
    groups = lora.find(folder) if lora.is_in(folder.names) else require_weights(folder)
    return [StoredGroup(group, [path / name for name in group.names]) for group in groups]


class Contents:
    """A checkpoint whose weight files are on the disk. `paths` has each of them, by its name in the snapshot."""

    def __init__(self, snapshot: Snapshot, paths: Mapping[str, Path], base: "Contents | None" = None) -> None:
        self.snapshot = snapshot
        self.base = base
        self._config = snapshot.config.read_bytes()
        self.groups = [StoredGroup(group, [paths[name] for name in group.names]) for group in snapshot.groups()]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Contents":
        """Find the snapshot's weight files, and download those on the hub into its cache."""
        paths = {name: snapshot.files.path_of(name) for name in snapshot.weight_names()}
        return cls(snapshot, paths, cls.of(snapshot.base) if snapshot.base else None)

    @property
    def where(self) -> Path:
        first = self.groups[0].paths[0]
        return first if self.snapshot.single else first.parent

    @property
    def signatures(self) -> dict[Path, str]:
        signatures = {path: signature for group in self.groups for path, signature in group.signatures.items()}
        return signatures | (self.base.signatures if self.base else {})

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """The checkpoint's own tensors, without those of a base model."""
        return tensors_in(self.groups)

    @property
    def adapter(self) -> Adapter | None:
        config = self.snapshot.adapter
        return None if config is None else lora.describe_adapter(config, self.tensors, self.where)

    def weights(self) -> Weights:
        model = self.base or self
        return Weights(model.where, model.tensors, self.adapter)

    def require_unchanged(self) -> None:
        for path, signature in self.signatures.items():
            _require_same(path, file_signature, signature)
        # By content, since a trainer may write the same config above its checkpoints again and again.
        _require_same(self.snapshot.config, Path.read_bytes, self._config)


def _require_same(path: Path, look: Callable[[Path], object], before: object) -> None:
    try:
        now = look(path)
    except OSError:
        raise FilesChanged(f"{path} was deleted while it was being read.", are_gone=True) from None
    if now != before:
        raise FilesChanged(f"{path} changed while it was being read. Run the command again.", are_gone=False)


_TOKENIZER_JSON = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


def is_complete(address: str) -> bool:
    """Say whether all of a local checkpoint's files are there and whole. Only their headers are read.

    One that is whole but of no use counts as complete, so that measuring it can say what is wrong.
    """
    folder = Path(address)
    try:
        if not folder.exists():
            return False
        if (folder / CONFIG).exists():
            read_json(folder / CONFIG)
        tensors_in(groups_on_disk(folder))
        return all(_ends_whole(folder / name) for name in _TOKENIZER_JSON if (folder / name).exists())
    except (Incomplete, OSError):
        return False
    except CheckpointError:
        return True


def _ends_whole(path: Path) -> bool:
    """Say whether a JSON file ends as it should. A tokenizer can be too large to parse again and again."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
        return file.read().rstrip().endswith(b"}")
