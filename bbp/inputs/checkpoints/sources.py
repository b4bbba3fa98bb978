"""From what the user typed to a list of checkpoints in training order."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from bbp.core.cache import cache_folder
from bbp.core.errors import BbpError
from bbp.core.steps import step_in_name
from bbp.inputs.checkpoints import hub
from bbp.inputs.checkpoints.order import Source, named_source

log = logging.getLogger(__name__)

DEMO_STEPS = (40, 100, 200, 300, 400)


def is_folder(address: str) -> bool:
    return Path(address).is_absolute()


def demo_seed(argument: str) -> int | None:
    """`demo:N` stands for the demo model's checkpoints, trained with seed N."""
    found = re.fullmatch(r"demo:([0-9]{1,9})", argument)
    return int(found[1]) if found else None


def demo_folder(seed: int) -> Path:
    return (cache_folder() / "demo" / f"seed-{seed}").absolute()


def address_of(argument: str) -> str:
    """A folder's absolute path, or `id@revision`. A mistyped folder must not be looked up on the hub."""
    path = Path(argument).expanduser()
    if argument and path.is_dir():
        return os.path.abspath(path)  # noqa: PTH100 (a link keeps its own name)
    if path.is_file():
        raise BbpError(f"{argument} is a file. A model is a folder, and a text goes after --text.")
    repository, _, revision = argument.partition("@")
    owner, slash, _ = repository.partition("/")
    is_in_a_folder = slash and not revision and Path(owner).is_dir()
    if is_in_a_folder or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository):
        raise BbpError(f"No folder {argument}. Give a model folder, a folder of checkpoints or a hub id.")
    return f"{repository}@{revision or 'main'}"


def find_checkpoints(arguments: Sequence[str], *, with_branches: bool = False) -> list[Source]:
    """In the order listed. `with_branches` makes a bare hub id stand for its branches."""
    return list(dict.fromkeys(source for argument in arguments for source in _expand(argument, with_branches)))


def _expand(argument: str, with_branches: bool) -> list[Source]:
    if (seed := demo_seed(argument)) is not None:
        return [named_source(name, str(demo_folder(seed) / name)) for name in (f"step{x}" for x in DEMO_STEPS)]
    if is_folder(address := address_of(argument)):
        return sorted(_in_folder(Path(address)), key=lambda source: source.order)
    repository, _, revision = address.partition("@")
    if "@" in argument or not with_branches:
        return [named_source(repository.split("/")[-1] if revision == "main" else revision, address)]
    branches = [named_source(name, f"{repository}@{name}") for name in hub.branches(repository)]
    if found := [source for source in branches if source.step is not None]:
        return sorted(found, key=lambda source: (source.order, source.name))
    raise BbpError(f"{repository} has no branch with a step in its name. Name the revisions: {repository}@REVISION ...")


def _models_in(folder: Path) -> list[Path]:
    return [x for x in _children(folder) if (x / "config.json").exists() or (x / "adapter_config.json").exists()]


def _children(folder: Path) -> list[Path]:
    """Trainer writes a checkpoint as tmp-checkpoint-N, and then renames it."""
    visible = (x for x in folder.iterdir() if not x.name.startswith((".", "tmp-")))
    return sorted(x for x in visible if x.is_dir() and os.access(x, os.X_OK))


def _in_folder(folder: Path) -> list[Source]:
    models = _models_in(folder)
    if any(step_in_name(x.name) is not None for x in models):
        left_out = [x.name for x in models if step_in_name(x.name) is None]
        if left_out := left_out + ["the model at its top"] * (folder / "config.json").exists():
            log.info(f"Leaving out of {folder}, for want of a step in the name: {', '.join(left_out)}.")
        # One that has no config.json yet is half-written, and is reported as failed.
        return [named_source(x.name, str(x)) for x in _children(folder) if step_in_name(x.name) is not None]
    if (folder / "config.json").exists() or not models:
        return [named_source(folder.name, str(folder))]
    if len(models) > 1:
        raise BbpError(f"The checkpoints in {folder} have no steps in their names. List them in training order.")
    return [named_source(models[0].name, str(models[0]))]


def default_trajectory(argument: str) -> str:
    if demo_seed(argument) is not None:
        return "demo"
    address = address_of(argument)
    if not is_folder(address):
        return address.partition("@")[0].split("/")[-1]
    folder = Path(address)
    is_one_step = step_in_name(folder.name) is not None and not _models_in(folder)
    return (folder.parent.name if is_one_step else folder.name) or "model"
