"""From what the user typed to a list of checkpoints in training order."""

import logging
import os
import re
from collections import Counter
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
        raise BbpError(f"{argument} is a file. A model is a folder, and a text goes after --text.")
    repository, _, revision = argument.partition("@")
    owner, slash, _ = repository.partition("/")
    is_in_a_folder = slash and not revision and Path(owner).is_dir()
    if is_in_a_folder or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository):
        raise BbpError(f"No folder {argument}. Give a model folder, a folder of checkpoints or a hub id.")
    return f"{repository}@{revision or 'main'}"


def find_checkpoints(arguments: Sequence[str], *, match: str | None = None, count: int | None = None) -> list[Source]:
    """`match` and `count` choose among all of them, and make a bare hub id stand for its branches."""
    choosing = match is not None or count is not None
    found = list(dict.fromkeys(source for argument in arguments for source in _expand(argument, choosing)))
    sources = [source for source in found if match is None or fnmatchcase(source.name, match)]
    if not sources:
        raise BbpError(f"No checkpoint matches {match!r}. The {len(found)} names are like {found[-1].name}.")
    _require_one_run([source.name for source in sources])
    return _spread(sources, count)


def _require_one_run(names: list[str]) -> None:
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise BbpError(
            f"Two checkpoints are both called {name}. The sources of one call make one run:"
            " give each run its own call, with --run."
        )
    ingredients = {x[0] for name in names if (x := re.search(r"ingredient[-_]?[0-9]+", name))}
    if len(ingredients) > 1:
        raise BbpError(
            f"{' and '.join(sorted(ingredients))} are parallel runs, not later steps."
            f" Choose one, as in --match '*{min(ingredients)}*', and give each its own --run."
        )


def _expand(argument: str, with_branches: bool) -> list[Source]:
    if (seed := demo_seed(argument)) is not None:
        return [_named(name, str(demo_folder(seed) / name)) for name in (f"step{x}" for x in DEMO_STEPS)]
    if is_folder(address := address_of(argument)):
        return sorted(_in_folder(Path(address)), key=lambda source: source.order)
    repository, _, revision = address.partition("@")
    if "@" in argument or not with_branches:
        return [_named(repository.split("/")[-1] if revision == "main" else revision, address)]
    branches = [_named(name, f"{repository}@{name}") for name in hub.branches(repository)]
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
        return [_named(x.name, str(x)) for x in _children(folder) if step_in_name(x.name) is not None]
    if (folder / "config.json").exists() or not models:
        return [_named(folder.name, str(folder))]
    if len(models) > 1:
        raise BbpError(f"The checkpoints in {folder} have no steps in their names. List them in training order.")
    return [_named(models[0].name, str(models[0]))]


def _spread(sources: list[Source], count: int | None) -> list[Source]:
    """The `count` that lie nearest to even steps of training, both ends among them."""
    if count is None or count >= len(sources):
        return sources
    if any(source.step is None for source in sources):
        progress = list(range(len(sources)))
    else:
        sources, progress = sorted(sources, key=lambda source: source.order), [0]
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
    is_repeated = any(source.name in stored for source in sources)  # a shard has stored only its share
    previous = (0, -1) if is_repeated or not stored else max(stored.values())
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
    for before, after in pairwise(new for old, new in zip(sources, placed, strict=True) if old.step is None):
        if before.name in stored and after.name in stored and before.order > after.order:
            raise BbpError(
                f"This run already has {after.name} before {before.name}. Keep that order, or use another --run."
            )
    return sorted(placed, key=lambda source: source.order)


def default_trajectory(argument: str) -> str:
    if demo_seed(argument) is not None:
        return "demo"
    address = address_of(argument)
    if not is_folder(address):
        return address.partition("@")[0].split("/")[-1]
    folder = Path(address)
    is_one_step = step_in_name(folder.name) is not None and not _models_in(folder)
    return (folder.parent.name if is_one_step else folder.name) or "model"
