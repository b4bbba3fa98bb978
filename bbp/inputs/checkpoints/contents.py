"""A checkpoint whose weights are on disk, and whether its files have stayed as they were."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import CheckpointError
from bbp.core.weights import Weights
from bbp.inputs.checkpoints.formats import find_weights, lora, weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, Incomplete, file_signature, read_json, tensors_in
from bbp.inputs.checkpoints.snapshots import CONFIG, Snapshot

_TOKENIZER_JSON = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json")


class FilesChanged(CheckpointError):
    """A checkpoint's files were overwritten or deleted while bbp was reading them."""

    def __init__(self, message: str, *, are_gone: bool) -> None:
        super().__init__(message)
        self.are_gone = are_gone


@dataclass(frozen=True)
class Contents:
    """A checkpoint whose weight files are on the disk, and what its files were like when they were found."""

    snapshot: Snapshot
    signatures: dict[Path, str]  # of its weight files, and its base model's
    config: bytes  # not its signature, since a trainer may write the same config above its checkpoints again and again

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Contents":
        """Find the snapshot's weight files, and download those on the hub."""
        groups = snapshot.model.groups + snapshot.groups
        signatures = {path: signature for group in groups for path, signature in group.signatures.items()}
        return cls(snapshot, signatures, snapshot.config.read_bytes())

    def weights(self) -> Weights:
        model = self.snapshot.model
        return Weights(model.where, model.tensors, self.snapshot.adapter)

    def require_unchanged(self) -> None:
        for path, signature in self.signatures.items():
            _require_same(path, file_signature, signature)
        _require_same(self.snapshot.config, Path.read_bytes, self.config)


def _require_same(path: Path, look: Callable[[Path], object], before: object) -> None:
    try:
        now = look(path)
    except OSError:
        raise FilesChanged(f"{path} was deleted while it was being read.", are_gone=True) from None
    if now != before:
        raise FilesChanged(f"{path} changed while it was being read. Run the command again.", are_gone=False)


def groups_on_disk(path: Path) -> list[FileGroup]:
    """List a local checkpoint's own weight files, without looking for its config or its base model."""
    if path.is_file():
        return [weight_files.single_file(Folder(str(path), [path.name], path.with_name), path.name)]
    folder = Folder.on_disk(path)
    return lora.find(folder) if lora.is_in(folder.names) else find_weights(folder)


def is_complete(address: str) -> bool:
    """Say whether all of a local checkpoint's files are there and whole. No weights are read.

    One that is whole but of no use counts as complete, so that measuring it can say what is wrong.
    """
    folder = Path(address)
    try:
        if (folder / CONFIG).exists():
            read_json(folder / CONFIG)
        tensors_in(groups_on_disk(folder))
        # A tokenizer can be too large to parse again and again.
        return all(x.read_bytes().rstrip().endswith(b"}") for x in map(folder.joinpath, _TOKENIZER_JSON) if x.exists())
    except (Incomplete, OSError):
        return False
    except CheckpointError:
        return True
