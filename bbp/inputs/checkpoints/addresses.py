"""A checkpoint's address is the absolute path of a folder or file, or a hub `id@revision`."""

import os
import re
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.inputs.checkpoints.formats import lora, single_file


def is_folder(address: str) -> bool:
    """True of every local address, also that of a single file."""
    return Path(address).is_absolute()


def absolute(path: Path) -> str:
    return os.path.abspath(path.expanduser())  # noqa: PTH100 (a link keeps its own name)


def address_of(argument: str) -> str:
    """A mistyped folder or file must not be looked up on the hub."""
    path = Path(argument).expanduser()
    if argument and path.is_dir():
        return absolute(path)
    if path.is_file():
        if path.name in lora.FILES:
            return absolute(path.parent)
        if path.suffix in single_file.SUFFIXES or single_file.weight_files([path.name]):
            return absolute(path)
        raise BbpError(
            f"{argument} is a file, but not a .pt, .pth, .ckpt or .safetensors file of weights."
            " Give the model's folder; a text goes after --text."
        )
    if path.suffix in single_file.SUFFIXES:
        raise BbpError(f"No file {argument}. Check the path.")
    repository, _, revision = argument.partition("@")
    owner, slash, _ = repository.partition("/")
    is_in_a_folder = slash and not revision and Path(owner).is_dir()
    if is_in_a_folder or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository):
        raise BbpError(f"No folder {argument}. Give a model folder, a folder of checkpoints or a hub id.")
    return f"{repository}@{revision or 'main'}"


def are_same(address: str, other: str) -> bool:
    return address == other or (is_folder(address) and is_folder(other) and _resolved(address) == _resolved(other))


def _resolved(address: str) -> Path:
    return Path(address).resolve()
