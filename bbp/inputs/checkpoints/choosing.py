"""Which of the checkpoints that were found make the run: --match, --exclude, --count and --order."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import PurePath

from bbp.core.errors import BbpError
from bbp.core.settings import Evaluation
from bbp.core.steps import Place, step_in_name
from bbp.inputs.checkpoints.order import Source, place_run, placed, require_certain, warn_of_contradiction

log = logging.getLogger(__name__)


def home_of(address: str) -> str:
    """The run's folder or hub repository that holds a checkpoint. A model without a step is its own."""
    path = PurePath(address)
    if not path.is_absolute():
        return address.partition("@")[0]
    for inner in (path, path.parent):  # the second for layouts such as step100/hf
        if step_in_name(inner.name) is not None:
            return str(inner.parent)
    return address


def matching(found: Sequence[Source], match: str | None, exclude: Sequence[str]) -> list[Source]:
    """Those that `--match` and `--exclude` keep, which must make one run."""
    sources = [source for source in found if match is None or fnmatchcase(source.name, match)]
    if not sources:
        raise BbpError(f"No checkpoint matches {match!r}. The {len(found)} names are like {found[-1].name}.")
    for pattern in exclude:
        if not any(fnmatchcase(source.name, pattern) for source in found):
            log.warning(f"--exclude {pattern!r} fits no checkpoint. The names are like {found[-1].name}.")
    sources = [source for source in sources if not any(fnmatchcase(source.name, x) for x in exclude)]
    if not sources:
        raise BbpError(f"--exclude {' and '.join(map(repr, exclude))} leaves no checkpoint. Use a narrower pattern.")
    _require_one_run([source.name for source in sources])
    return sources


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


def choose_checkpoints(
    sources: Sequence[Source], stored: Mapping[str, Place], evaluation: Evaluation, typed: Collection[str]
) -> tuple[list[Source], dict[str, Place]]:
    """The sources to measure, in training order, and the places of those and of the stored checkpoints.

    `typed` are the addresses that the user listed one by one.
    """
    given, has_new = evaluation.order == "given", any(source.name not in stored for source in sources)
    if given and has_new:
        _require_listed(sources, typed)
    places = place_run(sources, stored, given=given)
    if given and has_new:
        warn_of_contradiction(places)
    has_steps = all(source.step is not None or source.role for source in sources)
    chosen = _spread(placed(sources, places), evaluation.count, by_steps=has_steps)
    if len(chosen) < len(sources):  # those left out take up no place
        names = {source.name for source in chosen} | stored.keys()
        kept = [replace(x, step=places[x.name].step) if x.role else x for x in sources if x.name in names]
        places = place_run(kept, stored, given=given)
    return placed(chosen, places), places


def _require_listed(sources: Sequence[Source], typed: Collection[str]) -> None:
    """The contents of a folder or repository were sorted by bbp, so their order is not the user's word."""
    homes = defaultdict(list)
    for source in sources:
        if source.address not in typed and source.is_numbered:
            homes[home_of(source.address)].append(source.name)
    for home, names in homes.items():
        require_certain(
            names,
            f"--order given takes the order of the sources, and {home} is only one. List its checkpoints one by one,"
            " or add one series after another, each with its own --match.",
        )


def _spread(sources: list[Source], count: int | None, *, by_steps: bool) -> list[Source]:
    """The `count` that lie nearest to even steps of training, both ends among them."""
    if count is None or count >= len(sources):
        return sources
    progress = [0]
    for before, after in pairwise(sources):
        gap = after.order[1] - before.order[1]
        if not by_steps:
            gap = 1
        elif gap <= 0:  # a new stage counts its steps from 0 again
            gap = after.order[1]
        progress.append(progress[-1] + gap)
    chosen = {len(sources) - 1}
    for index in range(count - 1):
        goal = progress[-1] * index / (count - 1)
        chosen.add(min(set(range(len(sources))) - chosen, key=lambda i: (abs(progress[i] - goal), i)))
    return [sources[index] for index in sorted(chosen)]
