"""Putting the checkpoints of one run in training order."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Literal

from bbp.core.errors import BbpError
from bbp.core.steps import step_in_name


@dataclass(frozen=True)
class Source:
    """One checkpoint. Its address is an absolute folder, or a hub `id@revision`."""

    name: str
    address: str
    stage: int = 0
    step: int | None = None
    role: Literal["base", "final"] | None = None  # the model that training began from, or ended with

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step or 0


def named_source(name: str, address: str) -> Source:
    stage = re.search(r"stage[-_]?([0-9]{1,3})", name.lower())
    return Source(name, address, int(stage[1]) if stage else 0, step_in_name(name))


def choose_checkpoints(found: Sequence[Source], match: str | None, count: int | None) -> list[Source]:
    """Those that `--match` and `--count` keep, which must make one run."""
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
