"""Putting the checkpoints of one run in training order."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import PurePath
from typing import Literal

from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.settings import Evaluation
from bbp.core.steps import (
    LATE_WORDS,
    ROLES,
    ParsedName,
    Place,
    are_of_one_series,
    contradicted_pair,
    doubtful_pair,
    names_in_order,
    numbered_names,
    parse_name,
    places_in_sequence,
    step_in_name,
    with_final_last,
)

log = logging.getLogger(__name__)

DEEPEST_MODEL = 2  # folders below that of its step
_HOW_TO_GIVE = "List the checkpoints in training order and add --order given, or leave one out with --exclude."


@dataclass(frozen=True)
class Source:
    """One checkpoint. Its address is an absolute path, or a hub `id@revision`."""

    name: str
    address: str
    stage: int = 0
    step: int | None = None
    role: Literal["base", "final"] | None = None  # the model that training began from, or ended with

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step or 0

    @property
    def is_numbered(self) -> bool:
        """Whether the checkpoint's name says where it stands in training."""
        return self.step is not None and self.role is None


def named_source(name: str, address: str) -> Source:
    parsed = parse_name(name)
    return Source(name, address, parsed.stage, parsed.step)


def require_certain(names: Iterable[str], cure: str = _HOW_TO_GIVE) -> None:
    if pair := doubtful_pair(names):
        raise _doubt(*pair, cure)


def _doubt(first: str, second: str, cure: str = _HOW_TO_GIVE) -> BbpError:
    return BbpError(f"The names do not say whether {first} or {second} comes first in training. {cure}")


def place_run(sources: Sequence[Source], stored: Mapping[str, Place], *, given: bool = False) -> dict[str, Place]:
    """Place the sources and the run's stored checkpoints, and return their places by name in training order.

    Stored checkpoints keep their order among themselves, though they may get other numbers to make room.
    """
    _require_stored_order([x.name for x in sources if x.name in stored and (given or _is_unnumbered(x))], stored)
    if all(source.name in stored for source in sources):
        places = dict(stored)
    elif given:
        places = _as_given(sources, stored)
    else:
        places = _by_names(sources, stored)
    ordered = names_in_order(places)
    for first, second in pairwise(ordered):
        if places[first].order == places[second].order:
            raise BbpError(
                f"{first} and {second} would both be step {places[first].step} of one run."
                " Give one of them another --run, or list them in training order and add --order given."
            )
    return {name: places[name] for name in ordered}


def _is_unnumbered(source: Source) -> bool:
    return source.step is None and source.role is None


def _require_stored_order(listed: Sequence[str], stored: Mapping[str, Place]) -> None:
    """Refuse a list that contradicts the stored order, unless `bbp reorder` has corrected that.

    The command that gave the wrong order must still run then.
    """
    for before, after in pairwise(listed):
        if stored[before].order > stored[after].order and not _is_corrected(stored):
            raise BbpError(
                f"This run already has {after} before {before}. If that is wrong, correct it with bbp reorder, which"
                " measures nothing again. Otherwise keep that order, or use another --run."
            )


def _is_corrected(stored: Mapping[str, Place]) -> bool:
    return any(place.placement == "corrected" for place in stored.values())


def _by_names(sources: Sequence[Source], stored: Mapping[str, Place]) -> dict[str, Place]:
    new = [source for source in sources if source.is_numbered and source.name not in stored]
    places = dict(stored) | _place_numbered(new, stored)
    _require_place_beside_unnumbered(new, sources, stored, places)
    # One without a step follows those listed before it, or else those stored. A shard has stored only its share.
    is_repeated = any(source.name in stored for source in sources)
    latest = (0, -1) if is_repeated or not stored else max(place.order for place in stored.values())
    has_grown = False
    for source in sources:
        is_new = source.name not in stored
        if source.role == "base":
            places.setdefault(source.name, Place(0, 0, "base"))
        elif not source.is_numbered and (is_new or (has_grown and _may_move(stored[source.name], latest))):
            stage, step = max(source.stage, latest[0]), max(source.step or 0, latest[1] + 1)
            places[source.name] = Place(stage, step, source.role or "name")
        has_grown = has_grown or is_new
        latest = max(latest, places[source.name].order)
    _require_unnumbered_in_line(sources, stored, places)
    return with_final_last(places)


def _may_move(place: Place, latest: tuple[int, int]) -> bool:
    return place.order <= latest and place.placement != "corrected"


def _place_numbered(new: Sequence[Source], stored: Mapping[str, Place]) -> dict[str, Place]:
    if not new:
        return {}
    known = numbered_names(stored)
    elsewhere = [name for name in known if stored[name].order != parse_name(name).order]
    if misread := [name for name in elsewhere if stored[name].placement == "name"]:
        raise BbpError(
            f"An earlier bbp read the name {misread[0]} as step {stored[misread[0]].step}, so new checkpoints cannot"
            " be placed beside it. Run bbp reorder first, which measures nothing again."
        )
    if not elsewhere:
        require_certain([*known, *(source.name for source in new)])
        return {source.name: Place(*source.order) for source in new}
    places = {}
    for source in new:  # the user has put the run's series in order, and each newcomer joins its own
        series = [name for name in known if are_of_one_series(name, source.name)]
        stages = {stored[name].stage for name in series}
        if len(stages) != 1:
            raise _doubt(known[-1], source.name)
        require_certain([*series, source.name])
        places[source.name] = Place(stages.pop(), source.order[1], "given")
    return places


def _require_place_beside_unnumbered(
    new: Sequence[Source], sources: Sequence[Source], stored: Mapping[str, Place], places: Mapping[str, Place]
) -> None:
    """Refuse a new checkpoint-200 where a stored `tuned` followed checkpoint-100, since either may come first."""
    listed, numbered = {source.name for source in sources}, numbered_names(stored)
    if not new or not numbered:
        return
    newest = max(new, key=lambda source: places[source.name].order).name
    for name, place in stored.items():
        is_fixed = name in numbered or place.placement in ROLES or (name in listed and place.placement != "corrected")
        if not is_fixed and stored[numbered[-1]].order < place.order <= places[newest].order:
            raise _doubt(name, newest)


def _require_unnumbered_in_line(
    sources: Sequence[Source], stored: Mapping[str, Place], places: Mapping[str, Place]
) -> None:
    """Refuse lists such as a shell's out/*, whose order is the alphabet's."""
    for index, source in enumerate(sources):
        if source.name in stored or not _is_unnumbered(source):
            continue
        repository, _, revision = source.address.partition("@")
        sounds_late = not LATE_WORDS.isdisjoint(re.findall("[a-z]+", source.name.lower()))
        for later in sources[index + 1 :]:
            is_main_branch = revision == "main" and later.address.startswith(f"{repository}@")
            is_earlier = places[later.name].order < places[source.name].order
            if later.is_numbered and (sounds_late or is_main_branch or is_earlier):
                raise _doubt(source.name, later.name)


def _as_given(sources: Sequence[Source], stored: Mapping[str, Place]) -> dict[str, Place]:
    listed, sequence = [source.name for source in sources], names_in_order(stored)
    if all(name not in stored for name in listed):
        end = len(sequence)
        if end > 1 and stored[sequence[-1]].placement == "final" and are_of_one_series(sequence[-2], listed[0]):
            end -= 1
        sequence[end:end] = listed
    for index, name in enumerate(listed):
        if name not in sequence:
            sequence.insert(_opening_for(name, sequence, listed[:index], listed[index + 1 :]), name)
    placements = {name: place.placement for name, place in stored.items() if place.placement != "name"}
    placements = {source.name: source.role for source in sources if source.role} | placements
    return _places_for(sequence, {name: placements.get(name, "given") for name in sequence})


def _opening_for(name: str, sequence: list[str], before: Sequence[str], after: Sequence[str]) -> int:
    """Find a checkpoint's index between its neighbours in the list. Among stored ones there, its name decides."""
    start = sequence.index(before[-1]) + 1 if before else 0
    end = next((sequence.index(other) for other in after if other in sequence[start:]), len(sequence))
    series = [index for index in range(max(0, start - 1), end) if are_of_one_series(sequence[index], name)]
    earlier = [index for index in series if parse_name(sequence[index]).order < parse_name(name).order]
    if earlier:
        return earlier[-1] + 1
    return next((index for index in series if index >= start), end)


def _places_for(sequence: Sequence[str], placements: Mapping[str, str]) -> dict[str, Place]:
    """Place names that are in training order. A final model that others now lie beyond is no longer one."""
    placements = dict(placements)
    parsed = [ParsedName() if placements[name] in ROLES else parse_name(name) for name in sequence]
    for index, name in enumerate(sequence):
        if placements[name] == "final" and any(later.step is not None for later in parsed[index + 1 :]):
            placements[name] = "given"
    orders = places_in_sequence(parsed)
    return {name: Place(*order, placements[name]) for name, order in zip(sequence, orders, strict=True)}


def warn_of_contradiction(places: Mapping[str, Place]) -> None:
    if pair := contradicted_pair(numbered_names(places)):
        log.warning(
            f"As given, {pair[0]} comes before {pair[1]}, although their names say otherwise. If a shell pattern"
            " sorted them by the alphabet, correct the order with bbp reorder."
        )


def placed(sources: Iterable[Source], places: Mapping[str, Place]) -> list[Source]:
    """Give the sources their stages and steps, and sort them into training order."""
    moved = (replace(x, stage=places[x.name].stage, step=places[x.name].step) for x in sources)
    return sorted(moved, key=lambda source: source.order)


def home_of(address: str) -> str:
    """Find the run's folder or hub repository that holds a checkpoint. A model without a step is its own."""
    path = PurePath(address)
    if not path.is_absolute():
        return address.partition("@")[0]
    for inner in (path, *path.parents[:DEEPEST_MODEL]):  # the others for layouts such as step100/hf
        if step_in_name(inner.name) is not None:
            return str(inner.parent)
    return address


def matching(candidates: Sequence[Source], match: str | None, exclude: Sequence[str]) -> list[Source]:
    """Keep the sources that `--match` and `--exclude` allow, which must make one run."""
    sources = [source for source in candidates if match is None or fnmatchcase(source.name, match)]
    if not sources:
        raise BbpError(f"No checkpoint matches {match!r}. The {len(candidates)} names are like {candidates[-1].name}.")
    for pattern in exclude:
        if not any(fnmatchcase(source.name, pattern) for source in candidates):
            log.warning(f"--exclude {pattern!r} fits no checkpoint. The names are like {candidates[-1].name}.")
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
    """Choose the sources to measure, in training order, and give their places and the stored checkpoints'.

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
    for source in filter(_is_unnumbered, sources):
        if source.name in places.keys() - stored.keys() and not given and numbered_names(stored):
            _say_where(source.name, names_in_order(places))
    return placed(chosen, places), places


def _say_where(name: str, ordered: list[str]) -> None:
    """Tell where a name without a step has joined a numbered run. A base model put last flips every change's sign."""
    if index := ordered.index(name):
        log.warning(
            f"{name} has no step in its name, so it is placed after {ordered[index - 1]}. If it came earlier in"
            " training, as a base model does, correct the order with bbp reorder, which measures nothing again."
        )


def _require_listed(sources: Sequence[Source], typed: Collection[str]) -> None:
    """Refuse --order given for a folder or repository of doubtful order, which bbp and not the user has sorted."""
    homes = grouped((home_of(x.address), x.name) for x in sources if x.address not in typed and x.is_numbered)
    for home, names in homes.items():
        require_certain(
            names,
            f"--order given takes the order of the sources, and {home} is only one. List its checkpoints one by one,"
            " or add one series after another, each with its own --match.",
        )


def _spread(sources: list[Source], count: int | None, *, by_steps: bool) -> list[Source]:
    """Pick the `count` checkpoints that lie nearest to even steps of training, both ends among them."""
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
