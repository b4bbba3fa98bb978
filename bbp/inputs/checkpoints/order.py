"""Putting the checkpoints of one run in training order."""

import os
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
    LAST_WORDS,
    ROLES,
    ParsedName,
    Place,
    are_of_one_series,
    contradicted_pair,
    doubtful_pair,
    home_of,
    names_in_order,
    numbered_names,
    parse_name,
    places_in_sequence,
    sounds_first,
    sounds_trained,
    step_in_name,
    with_final_last,
    words_of,
)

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


def place_run(
    sources: Sequence[Source], stored: Mapping[str, Place], addresses: Mapping[str, str], *, given: bool
) -> dict[str, Place]:
    """Place the sources and the run's stored checkpoints, and return their places by name in training order.

    Stored checkpoints keep their order among themselves, though they may get other numbers to make room.
    `addresses` says where they lie, by name.
    """
    _require_stored_order([x.name for x in sources if x.name in stored and (given or _is_unnumbered(x))], stored)
    if all(source.name in stored for source in sources):
        places = dict(stored)
    elif given:
        places = _as_given(sources, stored)
    else:
        places = _by_names(sources, stored)
    ordered = names_in_order(places)
    if places.keys() - stored.keys():
        addresses = {**addresses, **{source.name: source.address for source in sources}}
        _require_as_named({x: addresses.get(x, "") for x in ordered if places[x].placement in ("name", "given")})
        if not given:
            _require_known_places(sources, stored, places)
            homes = {name: home_of(addresses.get(name, "")) for name in numbered_names(places)}
            _require_folders_in_turn(sources, stored, homes)
    for first, second in pairwise(ordered):
        if places[first].order == places[second].order:
            raise BbpError(
                f"{first} and {second} would both be step {places[first].step} of one run."
                " Give one of them another --run, or list them in training order and add --order given."
            )
    return {name: places[name] for name in ordered}


def _require_as_named(addresses: Mapping[str, str]) -> None:
    if pair := contradicted_pair(addresses):
        raise BbpError(
            f"This would put {pair[0]} before {pair[1]}, and their names say that the order is the other way round."
            " List the checkpoints from the earliest to the latest, and not by a shell pattern, which sorts by the"
            " alphabet. If the names mislead, measure in their order, and then state the true one with bbp reorder."
        )


def _require_folders_in_turn(sources: Sequence[Source], stored: Mapping[str, Place], homes: Mapping[str, str]) -> None:
    """Refuse to sort by steps that each folder may count on its own, as sft/ and dpo/ do.

    `homes` are those of the numbered checkpoints, as their steps sort them.
    """
    homes = {name: os.path.realpath(home) if PurePath(home).is_absolute() else home for name, home in homes.items()}
    listed = [homes[source.name] for source in sources if source.name in homes]
    turns = [*(home for home in homes.values() if home not in listed), *listed]
    for first, second in pairwise(homes):
        is_new = first not in stored or second not in stored
        if is_new and are_of_one_series(first, second) and turns.index(homes[first]) > turns.index(homes[second]):
            raise _doubt(f"{first} in {homes[first]}", f"{second} in {homes[second]}")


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
    # One without a step follows those listed before it, or else those stored. A shard has stored only its share.
    is_repeated = any(source.name in stored for source in sources)
    latest = (0, -1) if is_repeated or not stored else max(place.order for place in stored.values())
    has_grown = False
    for source in sources:
        is_new = source.name not in stored
        if source.role == "base":
            places.setdefault(source.name, Place(0, 0, "base"))
        elif not source.is_numbered and (is_new or (has_grown and _may_move(stored[source.name], latest))):
            stage = max(source.stage, latest[0])
            step = max(source.step or 0, latest[1] + 1)
            places[source.name] = Place(stage, step, source.role or "name")
        has_grown = has_grown or is_new
        latest = max(latest, places[source.name].order)
    return with_final_last(places)


def _may_move(place: Place, latest: tuple[int, int]) -> bool:
    return place.order <= latest and place.placement != "corrected"


def _place_numbered(new: Sequence[Source], stored: Mapping[str, Place]) -> dict[str, Place]:
    if not new:
        return {}
    known = numbered_names(stored)
    if all(stored[name].order == parse_name(name).order for name in known):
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


def _require_known_places(sources: Sequence[Source], stored: Mapping[str, Place], places: Mapping[str, Place]) -> None:
    """Refuse to guess where a name without a step belongs. That is known at an end, or from the user."""
    ordered = names_in_order(places)
    unnumbered = {x for x in ordered if step_in_name(x) is None and places[x].placement not in ROLES}
    # A list that begins with the base model was typed in training order, wherever a pattern cannot have sorted it.
    has_base = sounds_first(sources[0].name) or sources[0].role == "base"
    listed = pairwise(sources if has_base else ())
    typed = {(x.name, y.name) for x, y in listed if x == sources[0] or not _is_like_a_pattern(x, y)}
    for first, second in pairwise(ordered):
        if (first in stored and second in stored) or (first, second) in typed:
            continue
        is_start = first == ordered[0] and _is_start(first, sources, stored)
        if first in unnumbered and not is_start:
            raise _doubt(first, second)

        is_stated = second in stored and stored[second].placement != "name"
        is_only_other = is_start and step_in_name(first) is None and (sounds_first(first) or not sounds_first(second))
        is_end = second == ordered[-1] and (is_only_other or _is_end(second, sources))
        if second in unnumbered and not is_end and not is_stated:
            raise _doubt(first, second)


def _is_start(name: str, sources: Sequence[Source], stored: Mapping[str, Place]) -> bool:
    """Say whether training is known to begin from this model: by its name, or because the user has put it first."""
    if sounds_first(name) or (name in stored and (len(stored) > 1 or stored[name].placement == "base")):
        return True
    if len(sources) < 2 or sources[0].name != name or _is_end(name, sources):
        return False
    if sources[1].name.startswith(name) and sounds_trained(sources[1].name.removeprefix(name)):  # as NAME-Instruct is
        return True
    return sources[0].role == "base" or not (_is_like_a_pattern(*sources[:2]) or sounds_trained(name))


def _is_like_a_pattern(first: Source, second: Source) -> bool:
    """Say whether a shell pattern could have put two sources in this order: they share a folder, and are sorted."""
    one = PurePath(first.address)
    other = PurePath(second.address)
    return one.is_absolute() and one.parent == other.parent and one.name < other.name


def _is_end(name: str, sources: Sequence[Source]) -> bool:
    """Say whether training is known to end with this model: by its name, or as the main branch beside its steps."""
    mains = {f"{home_of(source.address)}@main" for source in sources if source.is_numbered}
    return bool(words_of(name) & LAST_WORDS) or any(x.name == name and x.address in mains for x in sources)


def _as_given(sources: Sequence[Source], stored: Mapping[str, Place]) -> dict[str, Place]:
    listed = [source.name for source in sources]
    sequence = names_in_order(stored)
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


def placed(sources: Iterable[Source], places: Mapping[str, Place]) -> list[Source]:
    """Give the sources their stages and steps, and sort them into training order."""
    moved = (replace(x, stage=places[x.name].stage, step=places[x.name].step) for x in sources)
    return sorted(moved, key=lambda source: source.order)


def matching(candidates: Sequence[Source], match: str | None, exclude: Sequence[str]) -> list[Source]:
    """Keep the sources that `--match` and `--exclude` allow, which must make one run."""
    sources = [source for source in candidates if match is None or fnmatchcase(source.name, match)]
    if not sources:
        raise BbpError(f"No checkpoint matches {match!r}. The {len(candidates)} names are like {candidates[-1].name}.")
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
    sources: Sequence[Source],
    stored: Mapping[str, Place],
    addresses: Mapping[str, str],
    evaluation: Evaluation,
    typed: Collection[str],
) -> tuple[list[Source], dict[str, Place]]:
    """Choose the sources to measure, in training order, and give their places and the stored checkpoints'.

    `addresses` are those of the stored checkpoints, by name, and `typed` those that the user listed one by one.
    """
    given = evaluation.order == "given"
    has_new = any(source.name not in stored for source in sources)
    if given and has_new:
        _require_listed(sources, typed)
    places = place_run(sources, stored, addresses, given=given)
    has_steps = all(source.step is not None or source.role for source in sources)
    chosen = _spread(placed(sources, places), evaluation.count, by_steps=has_steps)
    if len(chosen) < len(sources):  # those left out take up no place
        names = {source.name for source in chosen} | stored.keys()
        kept = [replace(x, step=places[x.name].step) if x.role else x for x in sources if x.name in names]
        places = place_run(kept, stored, addresses, given=given)
    return placed(chosen, places), places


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
