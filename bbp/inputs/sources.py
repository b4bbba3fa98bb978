"""From what the user typed to a list of checkpoints in training order."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from bbp.errors import BbpError
from bbp.inputs import hub
from bbp.inputs.cache import cache_folder
from bbp.vocabulary import step_in_name

log = logging.getLogger(__name__)

DEMO_STEPS = (40, 100, 200, 300, 400)


@dataclass(frozen=True)
class Source:
    """One checkpoint. Its address is an absolute folder, or a hub `id@revision`."""

    name: str
    address: str
    stage: int = 0
    step: int | None = None

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step or 0


def is_folder(address: str) -> bool:
    return Path(address).is_absolute()


def demo_seed(argument: str) -> int | None:
    """`demo:N` stands for the demo model's checkpoints, trained with seed N."""
    found = re.fullmatch(r"demo:([0-9]{1,9})", argument)
    return int(found[1]) if found else None


def demo_folder(seed: int) -> Path:
    return (cache_folder() / "demo" / f"seed-{seed}").absolute()


def _named(name: str, address: str) -> Source:
    stage = re.search(r"stage[-_]?([0-9]{1,3})", name.lower())
    return Source(name, address, int(stage[1]) if stage else 0, step_in_name(name))


def address_of(argument: str) -> str:
    """A folder's absolute path, or `id@revision`. A mistyped folder must not be looked up on the hub."""
    path = Path(argument).expanduser()
    if argument and path.is_dir():
        return os.path.abspath(path)  # noqa: PTH100 (a link keeps its own name)
    if path.is_file():
        raise BbpError(f"{argument} is a file. Give the folder that holds config.json and the weights.")
    repository, _, revision = argument.partition("@")
    owner, slash, _ = repository.partition("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository) or (slash and Path(owner).is_dir()):
        raise BbpError(f"No folder {argument}. Give a model folder, a folder of checkpoints or a hub id.")
    return f"{repository}@{revision or 'main'}"


def find_checkpoints(arguments: Sequence[str], *, match: str | None = None, count: int | None = None) -> list[Source]:
    """In the order given. `match` and `count` choose from each folder or hub repository."""
    sources = [source for argument in arguments for source in _expand(argument, match, count)]
    sources = list(dict.fromkeys(sources))
    names = [source.name for source in sources]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BbpError(
            f"Two checkpoints are both called {twice}. The sources of one call make one run:"
            " give each run its own call, with --run."
        )
    ingredients = {x[0] for name in names if (x := re.search(r"ingredient[-_]?[0-9]+", name))}
    if len(ingredients) > 1:
        raise BbpError(
            f"{' and '.join(sorted(ingredients))} are parallel runs, not later steps."
            f" Choose one, as in --match '*{min(ingredients)}*', and give each its own --run."
        )
    return sources


def _expand(argument: str, match: str | None, count: int | None) -> list[Source]:
    if (seed := demo_seed(argument)) is not None:
        found = [_named(name, str(demo_folder(seed) / name)) for name in (f"step{x}" for x in DEMO_STEPS)]
    elif is_folder(address := address_of(argument)):
        found = _in_folder(Path(address))
        if [source.address for source in found] == [address]:
            return found
    else:
        repository, _, revision = address.partition("@")
        if "@" in argument or (match is None and count is None):
            return [_named(repository.split("/")[-1] if revision == "main" else revision, address)]
        branches = [_named(name, f"{repository}@{name}") for name in hub.branches(repository)]
        found = [source for source in branches if source.step is not None]
    found = [source for source in found if match is None or fnmatchcase(source.name, match)]
    if not found:
        raise BbpError(
            f"{argument} has no checkpoint with a step in its name{f' that matches {match!r}' * bool(match)}."
        )
    return _spread(sorted(found, key=lambda source: source.order), count)


def _in_folder(folder: Path) -> list[Source]:
    children = sorted(x for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "tmp-")))
    models = [x for x in children if (x / "config.json").exists() or (x / "adapter_config.json").exists()]
    if any(step_in_name(x.name) is not None for x in models):
        left_out = [x.name for x in models if step_in_name(x.name) is None]
        if left_out := left_out + ["the model at its top"] * (folder / "config.json").exists():
            log.info(f"Leaving out of {folder}, for want of a step in the name: {', '.join(left_out)}.")
        # One that has no config.json yet is half-written, and is reported as failed.
        return [_named(x.name, str(x)) for x in children if step_in_name(x.name) is not None]
    if (folder / "config.json").exists() or not models:
        return [_named(folder.name, str(folder))]
    if len(models) > 1:
        raise BbpError(f"The checkpoints in {folder} have no steps in their names. List them in training order.")
    return [_named(models[0].name, str(models[0]))]


def _spread(sources: list[Source], count: int | None) -> list[Source]:
    """The `count` that lie nearest to even steps of training, both ends among them."""
    if count is None or count >= len(sources):
        return sources
    progress = [0]
    for before, after in pairwise(sources):  # a new stage may count its steps from 0 again
        gap = after.order[1] - before.order[1]
        progress.append(progress[-1] + (gap if gap > 0 else after.order[1]))
    chosen = {len(sources) - 1}
    for index in range(count - 1):
        goal = progress[-1] * index / (count - 1)
        chosen.add(min(set(range(len(sources))) - chosen, key=lambda i: (abs(progress[i] - goal), i)))
    return [sources[index] for index in sorted(chosen)]


def in_training_order(sources: Sequence[Source], stored: Mapping[str, tuple[int, int]]) -> list[Source]:
    """A checkpoint with no step in its name follows the one given before it, or else those stored."""
    placed = []
    previous = max(stored.values(), default=(0, -1))
    for source in sources:
        if source.name in stored:
            source = replace(source, stage=stored[source.name][0], step=stored[source.name][1])
        elif source.step is None:
            source = replace(source, stage=max(source.stage, previous[0]), step=previous[1] + 1)
        placed.append(source)
        previous = source.order
    names = {order: name for name, order in stored.items()}
    for source in placed:
        if names.setdefault(source.order, source.name) != source.name:
            raise BbpError(
                f"{source.name} and {names[source.order]} would both be step {source.step} of one run."
                " Give one of them another --run, or a step in its name."
            )
    return sorted(placed, key=lambda source: source.order)


def default_trajectory(argument: str) -> str:
    if demo_seed(argument) is not None:
        return "demo"
    address = address_of(argument)
    if not is_folder(address):
        return address.partition("@")[0].split("/")[-1]
    folder = Path(address)
    is_one_step = step_in_name(folder.name) is not None and (folder / "config.json").exists()
    return (folder.parent.name if is_one_step else folder.name) or "model"
