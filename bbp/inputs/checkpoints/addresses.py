"""A checkpoint's address is the absolute path of a folder or file, or a hub `id@revision`."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bbp.core.errors import BbpError, CheckpointError
from bbp.core.files import expanded
from bbp.core.settings import Evaluation
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.formats import lora, weight_files

_HUB_ID = r"(\w[\w.-]*/)?\w[\w.-]*"
_OPTIONS = ("base", "config", "weights_key", "beside_adapter")  # those of `Companions` that hold for a whole run


def is_local(address: str) -> bool:
    """Say whether an address is that of a folder or a file, and not of the hub."""
    return Path(address).is_absolute()


def absolute(path: Path) -> str:
    return os.path.abspath(expanded(path))  # noqa: PTH100 (a link keeps its own name)


def address_of(argument: str) -> str:
    """Turn what the user typed into an address. A mistyped folder or file is refused, not looked up on the hub."""
    path = expanded(argument)
    if argument and path.is_dir():
        if re.fullmatch(_HUB_ID, argument) and hub.is_cached(argument):
            raise CheckpointError(
                f"{argument} could be the folder here, or the hub's model that is in your cache."
                f" Write ./{argument} for the folder, or {argument}@main for the hub's."
            )
        return absolute(path)
    if path.is_file() and path.name in lora.FILES:
        return absolute(path.parent)
    if path.is_file() and (path.suffix in weight_files.SUFFIXES or weight_files.whole_models([path.name])):
        return absolute(path)
    if path.is_file():
        raise BbpError(
            f"{argument} is a file, but not a .pt, .pth, .ckpt or .safetensors file of weights."
            " Give the model's folder; a text goes after --text."
        )
    if path.suffix in (*weight_files.SUFFIXES, ".json"):
        raise BbpError(f"No file {argument}. Check the path.")
    repository, _, revision = argument.partition("@")
    owner, slash, _ = repository.partition("/")
    is_in_a_folder = slash and not revision and Path(owner).is_dir()
    if is_in_a_folder or not re.fullmatch(_HUB_ID, repository):
        raise BbpError(f"No folder {argument}. Give a model folder, a folder of checkpoints or a hub id.")
    return f"{repository}@{revision or 'main'}"


def are_same(address: str, other: str) -> bool:
    return address == other or (
        is_local(address) and is_local(other) and Path(address).resolve() == Path(other).resolve()
    )


@dataclass(frozen=True)
class Companions:
    """The base model and the config that go with a checkpoint, and which weights to take if it has several.

    They are stored with each checkpoint, so that no later command needs to be told again.
    """

    base: str | None = None  # the address from --base
    config: str | None = None  # the address from --config
    named_base: str | None = None  # where the name in the adapter's own config led, from the folder of that time
    commits: dict[str, str] = field(default_factory=dict)  # by hub address
    weights_key: str | None = None  # from --weights-key
    beside_adapter: str | None = None  # from --beside-adapter
    found_beside: str | None = None  # the same, as a comparison with the named base showed it
    kind: str | None = None  # of the weights that were measured, unless they are the trained ones

    @classmethod
    def given(cls, evaluation: Evaluation | None) -> "Companions":
        if evaluation is None:
            return cls()
        return cls(
            _given("--base", evaluation.base),
            _given("--config", evaluation.config),
            weights_key=evaluation.weights_key,
            beside_adapter=evaluation.beside_adapter,
        )

    def with_stored(self, record: str | None, others: Iterable[str | None]) -> "Companions":
        """Fill in what was not given from the checkpoint's own record, or else from another's of its run."""
        own = Companions(**json.loads(record or "{}"))
        filled = replace(self, named_base=own.named_base, found_beside=own.found_beside, kind=own.kind)
        for stored in (Companions(**json.loads(text)) for text in (record, *others) if text):
            options = {x: getattr(filled, x) or getattr(stored, x) for x in _OPTIONS}
            filled = replace(filled, **options, commits=stored.commits | filled.commits)
        return filled

    def to_json(self) -> str | None:
        return None if self == Companions() else json.dumps(asdict(self), sort_keys=True)

    def base_named_by(self, adapter: Mapping[str, Any], where: str) -> str:
        if self.named_base and (not is_local(self.named_base) or Path(self.named_base).exists()):
            return self.named_base
        name = adapter.get("base_model_name_or_path")
        revision = adapter.get("revision")
        if not name:
            raise CheckpointError(f"The adapter in {where} does not name its base model. Give it with --base.")
        try:
            address = address_of(str(name))
        except BbpError as error:
            raise CheckpointError(
                f"The adapter in {where} was trained on {name}. Give that model with --base. {error}"
            ) from None
        return address if is_local(address) or not revision else f"{name}@{revision}"


def _given(option: str, argument: str | None) -> str | None:
    if argument is None:
        return None
    if option == "--config" and expanded(argument).is_file():
        return absolute(Path(argument))
    try:
        return address_of(argument)
    except BbpError as error:
        raise BbpError(f"{option} {argument} cannot be used. {error}") from None
