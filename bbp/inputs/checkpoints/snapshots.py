"""From an address to a checkpoint's small files, and the names of those that hold its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError, first_line
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.addresses import Companions, is_local
from bbp.inputs.checkpoints.formats import find_weights, lora, require_weights, weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, read_json
from bbp.inputs.text.tokenizer import TOKENIZER_FILES

CONFIG = "config.json"
_SMALL_FILES = (CONFIG, "generation_config.json", lora.CONFIG, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint whose configuration and tokenizer are on disk. `listing` is None for a local one."""

    address: str
    files: Folder
    config: Path
    tokenizer_places: list[tuple[str, Path]]  # each one's source and folder, in order of preference
    listing: hub.Listing | None = None
    single: str | None = None  # the file that the address names, if it names one
    adapter: dict[str, Any] | None = None  # an adapter's config
    base: "Snapshot | None" = None
    companions: Companions = field(default_factory=Companions)  # those that it uses

    @property
    def folder(self) -> Path:
        """Where the config lies, with the model's generation settings and code."""
        return self.config.parent

    @property
    def commit(self) -> str | None:
        return self.listing.commit if self.listing else None

    def groups(self) -> list[FileGroup]:
        """List the checkpoint's own weight files, without those of a base model."""
        if self.single:
            return [weight_files.single_file(self.single)]
        return require_weights(self.files) if self.adapter is None else lora.find(self.files)

    def weight_names(self) -> list[str]:
        return [name for group in self.groups() for name in group.names]

    def bytes_to_fetch(self) -> int | None:
        """Count the bytes of its own weights that are not downloaded yet, or give None if the hub does not say."""
        if not (listing := self.listing):
            return 0
        sizes = [hub.file_size(listing, name) for name in self.weight_names() if not hub.cached_file(listing, name)]
        return None if None in sizes else sum(filter(None, sizes))


@contextmanager
def naming_read_errors(address: str) -> Iterator[None]:
    """Turn a failure to read a file into a failure of the checkpoint at this address."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {address} ({first_line(error)}).") from error


def describe(
    address: str,
    commit: str | None = None,
    *,
    companions: Companions | None = None,
    with_code: bool = False,
    model: bool = True,
) -> Snapshot:
    """Find the checkpoint at an address, and fetch its small files. With `model` false, a tokenizer will do."""
    with naming_read_errors(address):
        snapshot = _own_files(address, commit, with_code)
        if not model:
            return snapshot
        if lora.is_in(snapshot.files.names):
            return _with_base(snapshot, companions or Companions(), with_code)
        return _with_config(snapshot, companions or Companions(), with_code)


def _own_files(address: str, commit: str | None, with_code: bool) -> Snapshot:
    if not is_local(address):
        listing = hub.list_revision(address, commit)
        patterns = (*_SMALL_FILES, "*.py") if with_code else _SMALL_FILES
        paths = [hub.download(listing, name) for name in listing.files if any(fnmatchcase(name, x) for x in patterns)]
        folder = paths[0].parent if paths else Path(address)
        files = Folder(address, listing.files, partial(hub.download, listing))
        return Snapshot(address, files, folder / CONFIG, [(address, folder)] if paths else [], listing)
    path = Path(address)
    if not path.exists():
        raise CheckpointError(f"{address} is gone. If it moved, run bbp eval on the new folder with --trajectory.")
    single = path.name if path.is_file() else None
    folder = path.parent if single else path
    files = Folder(address, [single], folder.joinpath) if single else Folder.on_disk(folder)
    return Snapshot(address, files, folder / CONFIG, [(str(x), x) for x in (folder, folder.parent)], single=single)


def _with_config(snapshot: Snapshot, companions: Companions, with_code: bool) -> Snapshot:
    """Find the config. A folder from save_pretrained has its own; others take the one given, or else the nearest."""
    has_own = CONFIG in snapshot.files.names
    if has_own and (
        weight_files.has_pretrained(snapshot.files.names) or (not companions.config and _is_a_config(snapshot.config))
    ):
        return snapshot
    snapshot = _with_borrowed_config(snapshot, companions, with_code)
    named = read_json(snapshot.config).get(weight_files.NAMING_KEY)
    if named in list(snapshot.files.names) and snapshot.weight_names() != [named]:
        raise CheckpointError(
            f"{snapshot.config} sets {weight_files.NAMING_KEY} to {named}, and {snapshot.address} has other weights"
            " too. Name the file to measure, or copy that config into the folder."
        )
    return snapshot


def _with_borrowed_config(snapshot: Snapshot, companions: Companions, with_code: bool) -> Snapshot:
    if address := companions.config:
        given = _own_files(address, companions.commits.get(address), with_code)
        config = given.folder / (given.single or CONFIG)
        if not config.exists():
            raise CheckpointError(f"--config {address} has no {CONFIG}. Give the file, or a folder that holds it.")
        used = Companions(config=address, commits={address: given.commit} if given.commit else {})
        places = snapshot.tokenizer_places + given.tokenizer_places[:1]
        return replace(snapshot, config=config, tokenizer_places=places, companions=used)
    for _, folder in snapshot.tokenizer_places:
        if _is_a_config(folder / CONFIG):
            return replace(snapshot, config=folder / CONFIG)
    if snapshot.single or find_weights(snapshot.files):
        raise CheckpointError(
            f"{snapshot.address} has no config.json of a transformers model, in its folder or the one above. Give one"
            " with --config. To measure a model of another kind, build it in Python and call bbp.profile."
        )
    raise CheckpointError(f"{snapshot.address} has no config.json. Is it a transformers model, and wholly written?")


def _is_a_config(path: Path) -> bool:
    """Say whether this is a transformers config. Training scripts often keep their settings under the same name."""
    return path.exists() and "model_type" in read_json(path)


def _with_base(snapshot: Snapshot, companions: Companions, with_code: bool) -> Snapshot:
    """Find an adapter's base: the one given, or else the weights beside it, or else the one that it names."""
    adapter = lora.read_config(snapshot.files)
    lora.require_known_options(adapter, snapshot.address)
    if companions.base in (None, snapshot.address) and _has_base_weights(snapshot.files):
        base = _with_config(snapshot, companions, with_code)
        return replace(base, adapter=adapter, base=base)
    address = companions.base or companions.base_named_by(adapter, snapshot.address)
    try:
        base = _own_files(address, companions.commits.get(address), with_code)
        if lora.is_in(base.files.names):
            raise CheckpointError(f"{address} holds an adapter itself.")
        base = _with_config(base, companions, with_code)
    except CheckpointError as error:
        raise CheckpointError(
            f"The base model of the adapter in {snapshot.address} cannot be used; give another with --base. {error}"
        ) from error
    used = replace(
        base.companions,
        base=companions.base,
        named_base=None if companions.base else address,
        commits=base.companions.commits | ({address: base.commit} if base.commit else {}),
    )
    places = snapshot.tokenizer_places + base.tokenizer_places
    return replace(snapshot, config=base.config, tokenizer_places=places, adapter=adapter, base=base, companions=used)


def _has_base_weights(files: Folder) -> bool:
    """Say whether a whole model lies beside an adapter. A bare state dict there is only the trainer's own copy."""
    return bool(weight_files.find_pretrained(files))
