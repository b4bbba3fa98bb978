"""From an address to a checkpoint's small files, and the names of those that hold its weights."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bbp.core.errors import CheckpointError, first_line
from bbp.core.weights import Adapter, StoredTensor
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.addresses import Companions, is_local
from bbp.inputs.checkpoints.formats import find_weights, lora, weight_files
from bbp.inputs.checkpoints.formats.files import FileGroup, Folder, read_json, tensors_in
from bbp.inputs.checkpoints.formats.state_dicts import USUAL_KEYS
from bbp.inputs.data.tokenizer import TOKENIZER_FILES

CONFIG = "config.json"
COMPARED_TENSORS = 16
LIGHTNING_TRAINED = "current_model_state"  # with weight averaging, its usual key holds the average
_SMALL_FILES = (CONFIG, "generation_config.json", lora.CONFIG, *TOKENIZER_FILES)


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint whose configuration and tokenizer are on disk. `listing` is None for a local one.

    Its weights are downloaded when they are first needed.
    """

    address: str
    files: Folder
    config: Path
    tokenizer_places: list[tuple[str, Path]]  # each one's source and folder, in order of preference
    listing: hub.Listing | None = None
    single: str | None = None  # the file that the address names, if it names one
    base: "Snapshot | None" = None  # if it is an adapter
    companions: Companions = field(default_factory=Companions)  # those that it uses

    @property
    def folder(self) -> Path:
        """Where the config lies, with the model's generation settings and code."""
        return self.config.parent

    @property
    def commit(self) -> str | None:
        return self.listing.commit if self.listing else None

    @property
    def model(self) -> "Snapshot":
        """The checkpoint that has the whole model's weights: an adapter's base, or else this one."""
        return self.base or self

    @cached_property
    def groups(self) -> list[FileGroup]:
        """The checkpoint's own weight files, without those of a base model."""
        files = replace(self.files, weights_key=self.companions.weights_key)
        if self.single:
            return [weight_files.single_file(files, self.single)]
        return lora.find(files) if self.base else find_weights(files)

    @property
    def where(self) -> Path:
        return self.groups[0].path if self.single else self.groups[0].path.parent

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        return tensors_in(self.groups)

    @cached_property
    def adapter(self) -> Adapter | None:
        return lora.describe_adapter(lora.read_config(self.files), self.tensors, self.where) if self.base else None

    def reading(self, tensors: Mapping[str, StoredTensor]) -> str:
        """Say what is taken from its files, as the end of a sentence. `tensors` are the model's."""
        keys = next((tensor.keys for tensor in tensors.values()), ())
        words = f", under the key {keys[0]}" if keys and keys[0] else ""
        if keys[1:]:
            words += f", and not under {' or '.join(keys[1:])}, which --weights-key would take"
        if self.base:
            base = "the weights beside it" if self.base.address == self.address else self.base.address
            return f"{words}, as an adapter on {base}"
        return f"{words}, which include the adapter beside them" if lora.is_in(self.files.names) else words

    def kind(self) -> str | None:
        """Name the kind of its own weights, such as a moving average. None stands for the trained ones."""
        key, *others = next((tensor.keys for tensor in self.tensors.values()), ()) or ("",)
        if key == "state_dict" and LIGHTNING_TRAINED in others:
            return "Lightning's averaged weights"
        if not set(key.split(".")) <= {"", LIGHTNING_TRAINED, *USUAL_KEYS}:
            return f"the weights under the key {key}"
        is_average = re.search("(?<![a-z])(ema|swa|avg|average)", self.weight_names()[0].lower())
        return "a file of averaged weights" if is_average else None

    def announcement(self, reading: str) -> str:
        first, *others = self.weight_names()
        files = (
            self.address if self.single else f"{first}{f' and {len(others)} more' if others else ''} in {self.address}"
        )
        return f"Reading the weights from {files}{reading}."

    def weight_names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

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
) -> Snapshot:
    """Find the checkpoint at an address, and fetch its small files."""
    with naming_read_errors(address):
        snapshot = files_at(address, commit, with_code)
        given = companions or Companions()
        found = (_with_base if lora.is_in(snapshot.files.names) else _with_config)(snapshot, given, with_code)
        used = replace(
            found.companions, weights_key=given.weights_key, beside_adapter=given.beside_adapter, kind=given.kind
        )
        return replace(found, companions=used)


def files_at(address: str, commit: str | None, with_code: bool) -> Snapshot:
    """List the files at an address and fetch the small ones, without looking for a config or a base model."""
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
        given = files_at(address, companions.commits.get(address), with_code)
        config = given.folder / (given.single or CONFIG)
        if not config.exists():
            raise CheckpointError(f"--config {address} has no {CONFIG}. Give the file, or a folder that holds it.")
        used = Companions(config=address, commits={address: given.commit} if given.commit else {})
        places = snapshot.tokenizer_places + given.tokenizer_places[:1]
        return replace(snapshot, config=config, tokenizer_places=places, companions=used)
    for _, folder in snapshot.tokenizer_places:
        if _is_a_config(folder / CONFIG):
            return replace(snapshot, config=folder / CONFIG)
    raise CheckpointError(
        f"{snapshot.address} has no config.json of a transformers model, in its folder or the one above. If it is"
        " wholly written, give one with --config. To measure a model of another kind, build it in Python and call"
        " bbp.profile."
    )


def _is_a_config(path: Path) -> bool:
    """Say whether this is a transformers config. Training scripts often keep their settings under the same name."""
    return path.exists() and "model_type" in read_json(path)


def _with_base(snapshot: Snapshot, companions: Companions, with_code: bool) -> Snapshot:
    """Find an adapter's base: the one given, or else the weights beside it, or else the one that it names."""
    adapter = lora.read_config(snapshot.files)
    # A bare state dict beside an adapter is only the trainer's own copy.
    if companions.base in (None, snapshot.address) and weight_files.find_pretrained(snapshot.files):
        whole = _with_config(snapshot, companions, with_code)
        if not (beside := companions.beside_adapter or (companions.base and "base")):
            beside = companions.found_beside or _what_lies_beside(whole, adapter, companions)
        whole = replace(whole, companions=replace(whole.companions, found_beside=beside))
        return whole if beside == "merged" else replace(whole, base=whole)
    address = companions.base or companions.base_named_by(adapter, snapshot.address)
    try:
        base = files_at(address, companions.commits.get(address), with_code)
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
    return replace(snapshot, config=base.config, tokenizer_places=places, base=base, companions=used)


def _what_lies_beside(whole: Snapshot, adapter: dict[str, Any], companions: Companions) -> str:
    """Tell whether the weights beside an adapter are its "base" or are "merged" with it, from the base that it names.

    Merging changes the tensors that the adapter changes, and no others. Nothing large is downloaded to find out.
    """
    with suppress(CheckpointError):
        named = files_at(companions.base_named_by(adapter, whole.address), None, with_code=False)
        if named.bytes_to_fetch() == whole.bytes_to_fetch() == 0 and not lora.is_in(named.files.names):
            ours = whole.tensors
            theirs = named.tensors
            shared = sorted(ours.keys() & theirs.keys(), key=lambda name: (ours[name].size, name))
            tensors = tensors_in(lora.find(whole.files))
            changed = lora.changed_among(shared, tensors)
            others = [name for name in shared if name not in changed][:COMPARED_TENSORS]
            if changed and others and all(ours[name].equals(theirs[name]) for name in others):
                if all(ours[x].equals(theirs[x]) for x in changed[:COMPARED_TENSORS]):
                    return "base"
                if lora.explains_change(tensors, {x: (theirs[x], ours[x]) for x in changed}):
                    return "merged"
    raise CheckpointError(
        f"{whole.address} holds an adapter and whole weights, and the base model that the adapter names is not here"
        " or does not show whether they include it. Pass --beside-adapter merged if they do, or else"
        " --beside-adapter base."
    )
