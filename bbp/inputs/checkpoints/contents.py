"""A checkpoint whose weights are on disk: its tensors, and whether its files have stayed as they were."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import Adapter, Bytes, StoredTensor, Weights
from bbp.inputs.checkpoints.formats import lora, require_parts, single_file
from bbp.inputs.checkpoints.formats.parts import Folder, Incomplete, Part, read_json, require_usable
from bbp.inputs.checkpoints.snapshots import CONFIG, Snapshot


class FilesChanged(CheckpointError):
    def __init__(self, message: str, *, are_gone: bool) -> None:
        super().__init__(message)
        self.are_gone = are_gone


def file_signature(path: Path) -> str:
    """Differs once the file has been written to or replaced."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class StoredPart:
    """Its files' signatures are from before anything was read of them."""

    def __init__(self, part: Part, paths: Sequence[Path]) -> None:
        self.name, self.label, self.paths = part.names[0], part.label, paths
        self.signatures = {path: file_signature(path) for path in paths}
        self._part = part
        self._tensors: dict[str, StoredTensor] | None = None

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        if self._tensors is None:
            tensors = self._part.describe(self.paths)
            require_usable(tensors, self.paths[0] if len(self.paths) == 1 else self.paths[0].parent)
            self._tensors = tensors
        return self._tensors


def tensors_in(parts: Iterable[StoredPart]) -> dict[str, StoredTensor]:
    return {name: tensor for part in parts for name, tensor in part.tensors.items()}


def parts_on_disk(path: Path) -> list[StoredPart]:
    """A local checkpoint's own, which need neither its config nor its base model."""
    if path.is_file():
        return [StoredPart(single_file.part(path.name), [path])]
    folder = Folder.on_disk(path)
    if lora.is_in(folder.names):
        lora.read_config(folder)
    parts = lora.find(folder) if lora.is_in(folder.names) else require_parts(folder)
    return [StoredPart(part, [path / name for name in part.names]) for part in parts]


class Contents:
    def __init__(self, snapshot: Snapshot, paths: Mapping[str, Path], base: "Contents | None" = None) -> None:
        """`paths` has each weight file, by its name in the snapshot."""
        self.snapshot, self.base = snapshot, base
        self._config = snapshot.config.read_bytes()
        self.parts = [StoredPart(part, [paths[name] for name in part.names]) for part in snapshot.parts()]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Contents":
        """Whatever is on the hub is downloaded into its cache."""
        paths = {name: snapshot.files.path_of(name) for name in snapshot.weight_names()}
        return cls(snapshot, paths, cls.of(snapshot.base) if snapshot.base else None)

    @property
    def where(self) -> Path:
        first = self.parts[0].paths[0]
        return first if self.snapshot.single else first.parent

    @property
    def signatures(self) -> dict[Path, str]:
        own = {path: signature for part in self.parts for path, signature in part.signatures.items()}
        return own | (self.base.signatures if self.base else {})

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """Its own, without a base model's."""
        return tensors_in(self.parts)

    @property
    def adapter(self) -> Adapter | None:
        config = self.snapshot.adapter
        return None if config is None else lora.describe_adapter(config, self.tensors, self.where)

    def weights(self, read: Callable[[StoredTensor], Bytes] = StoredTensor.read) -> Weights:
        model = self.base or self
        return Weights(model.where, model.tensors, self.adapter, read)

    def is_same_as(self, other: "Contents") -> bool:
        mine, theirs = ((x.signatures, x._config, x.snapshot.adapter, x.snapshot.companions) for x in (self, other))
        return mine == theirs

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
    """All its files are there and whole. Only headers are read.

    One that is whole but of no use counts as complete, so that measuring it can say what is wrong.
    """
    folder = Path(address)
    try:
        if not folder.exists():
            return False
        if (folder / CONFIG).exists():
            read_json(folder / CONFIG)
        tensors_in(parts_on_disk(folder))
        return all(_ends_whole(folder / name) for name in _TOKENIZER_JSON if (folder / name).exists())
    except (Incomplete, OSError):
        return False
    except CheckpointError:
        return True


def _ends_whole(path: Path) -> bool:
    """A tokenizer can be too large to parse again and again."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 16))
        return file.read().rstrip().endswith(b"}")
