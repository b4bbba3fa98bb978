"""What checkpoints' names say about their order in training, and when that is certain."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import combinations, pairwise
from pathlib import PurePath
from typing import NamedTuple

from bbp.core.groups import grouped

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = (
    r"(?:[0-9]{1,6}(?:\.[0-9]{1,3})?(?:[kmbt]|e\+?0?[0-9])(?![a-z0-9])"  # 250k, 1.5M or 1e5
    r"|[0-9]{1,3}(?:[_,][0-9]{3}){1,4}(?![a-z0-9]|\.[0-9])"  # 10_000
    r"|[0-9]{1,15}(?![0-9]|\.[0-9]))"
)
# What a name may count, best first.
_COUNTERS = (("step", "steps?"), ("step", "iter(?:ation)?|checkpoint|ckpt"), ("epoch", "epoch"))
_STAGE = re.compile(r"(stage|phase)[-_=]?([0-9]{1,3})(?![0-9]|\.[0-9])")
# These grow with the step, and so do not tell one series from another.
_ALONGSIDE = re.compile(r"(?<![a-z])(?:epoch|tokens?|samples?)[-_=]?([0-9]+(?:\.[0-9]+)?[kmbt]?)(?![a-z0-9])")
_INCIDENTAL = re.compile(r"(?:val[-_]?)?loss[-_=]?[0-9.]+|20[0-9]{2}-?[01][0-9]-?[0-3][0-9](?:[-_t][-_0-9]{4,8})?")
_REPLICATE = re.compile(r"(?<![a-z])(?:seed|run|ingredient)[-_=]?[0-9]+")
_AMOUNT = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:[kmbt](?![a-z]))?")
DEEPEST_MODEL = 2  # folders below that of its step
ROLES = ("base", "final")  # placements that no name decides
LAST_WORDS = frozenset({"final", "last", "latest"})
LATE_WORDS = LAST_WORDS | {"best"}
_FIRST_WORDS = frozenset({"base", "init", "initial", "pretrained", "untrained"})
_TUNED_WORDS = frozenset({"tuned", "finetuned", "ft", "sft", "dpo", "rl", "instruct", "chat", "merged"})


class Place(NamedTuple):
    """Where a checkpoint stands in its run, and what decided that: see `checkpoints.placement` in schema.sql."""

    stage: int
    step: int
    placement: str = "name"

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step


@dataclass(frozen=True)
class ParsedName:
    """What a checkpoint's name says about its place in training."""

    stage: int = 0
    step: int | None = None
    stage_word: str = ""
    series: tuple[str, ...] = ()  # the rest of the name: within a stage, steps are comparable where this is equal
    alongside: tuple[int | float, ...] = ()

    @property
    def order(self) -> tuple[int, int]:
        return self.stage, self.step or 0


def _value(number: str) -> Decimal:
    unit = number[-1] if number[-1] in _UNITS else ""
    return Decimal(re.sub("[_,]", "", number.removesuffix(unit))) * _UNITS[unit]


@lru_cache(8192)
def parse_name(name: str) -> ParsedName:
    name = name.lower()
    stage = 0
    stage_word = ""
    if match := _STAGE.search(name):
        name = f"{name[: match.start()]} {name[match.end() :]}"
        stage = int(match[2])
        stage_word = match[1]
    patterns = [(counts, rf"(?<![a-z])(?:global[-_]?)?(?:{word})[-_=]?({_NUMBER})") for counts, word in _COUNTERS]
    if not stage_word:
        patterns.append(("step", "^([0-9]{1,15})$"))
    # Only in a file's name: folders called model-1 and model-2 need not be steps of one run.
    patterns.append(("step", r"^(?:model|weights)[-_]?([0-9]{1,15})\.(?:pth?|ckpt|safetensors|bin)$"))
    for counts, pattern in patterns:
        if (match := re.search(pattern, name)) and (step := _value(match[1])) == int(step):
            alongside = tuple(float(_value(x)) for x in _ALONGSIDE.findall(name.replace(match[0], " ", 1)))
            series = (counts, *_series_words(name[: match.start()], name[match.end() :]))
            return ParsedName(stage, int(step), stage_word, series, alongside)
    return ParsedName(stage, None, stage_word)


def _series_words(before: str, after: str) -> list[str]:
    """Pick the words that name a series, from the parts of a name before and after its step.

    Numbers before the step name the series, as in lc-4k-to-32k-step-4000. Those after it describe the checkpoint.
    """
    replicate = _REPLICATE.findall(after)
    before, after = (_INCIDENTAL.sub(" ", _ALONGSIDE.sub(" ", part)) for part in (before, after))
    described = [word for word in re.findall("[a-z0-9]+", after) if word.isalpha() and word not in LATE_WORDS]
    return [*re.findall(r"[^\W_]+", before), *described, *replicate]


def step_in_name(name: str) -> int | None:
    """Read the step in a name: 500 for checkpoint-500, step500, iter_0000500 or 500, and 14,000 for step14k."""
    return parse_name(name).step


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def sounds_trained(name: str) -> bool:
    """Say whether a name is like those of models that training has ended with, such as best or llama-sft."""
    return not words_of(name).isdisjoint(LATE_WORDS | _TUNED_WORDS)


def sounds_first(name: str) -> bool:
    """Say whether a name is like those of models that training begins from, such as base."""
    return not words_of(name).isdisjoint(_FIRST_WORDS) and not sounds_trained(name)


def are_of_one_series(first: str, second: str) -> bool:
    one = parse_name(first)
    other = parse_name(second)
    return None not in (one.step, other.step) and (one.stage, one.series) == (other.stage, other.series)


def doubtful_pair(names: Iterable[str]) -> tuple[str, str] | None:
    """Find two of these names that have steps but no certain order, if there are any."""
    parsed = sorted(((parse_name(name), name) for name in names), key=lambda pair: pair[0].order)
    by_series = grouped(((x.stage, x.stage_word, x.series), name) for x, name in parsed if x.step is not None)
    for series in by_series.values():
        for first, second in pairwise(series):  # fewer tokens at a later step: the count has started again
            counts = zip(parse_name(first).alongside, parse_name(second).alongside, strict=False)
            if any(earlier > later for earlier, later in counts):
                return first, second
    for first, second in combinations([series[-1] for series in by_series.values()], 2):
        if not _is_certain(parse_name(first), parse_name(second)):
            return first, second
    return None


def _is_certain(early: ParsedName, late: ParsedName) -> bool:
    """Say whether the series that ends with `early` certainly came before the one that ends with `late`."""
    if early.order == (0, 0) and early.series == ("step",):  # a plain step0 is where all training starts
        return late.order > early.order
    if not early.stage_word:  # step900 and stage2-step100: the first stage often has no number
        return late.stage > 1 and early.series in (late.series, ("step",))
    return early.stage_word == late.stage_word and early.stage != late.stage


def home_of(address: str) -> str:
    """Find the run's folder or hub repository that holds a checkpoint. A model without a step is its own."""
    path = PurePath(address)
    if not path.is_absolute():
        path = PurePath(address.partition("@")[0])
    for inner in (path, *path.parents[:DEEPEST_MODEL]):  # the others for layouts such as step100/hf
        if step_in_name(inner.name) is not None:
            return str(inner.parent)
    return str(path)


def contradicted_pair(addresses: Mapping[str, str]) -> tuple[str, str] | None:
    """Find two checkpoints that are listed the other way round than their names say, if there are any.

    `addresses` are by name. Steps are compared only within a folder, since a later phase may count anew in another.
    """
    names = list(addresses)
    for earlier, name in pairwise(names):
        # Only the bare word is certain: pretraining ends with a model such as SmolLM3-3B-Base.
        if _bare_word(name) in _FIRST_WORDS and not sounds_first(earlier):
            return earlier, name
        if step_in_name(name) is None and _is_sorted_as_text(earlier.lower(), name.lower()):
            return earlier, name
    homes = {name: home_of(addresses[name]) for name in names if step_in_name(name) is not None}
    for place, (earlier, name) in enumerate(pairwise(names)):
        may_be_between = _bare_word(earlier) == "best" and place > 0 and names[place - 1] in homes
        is_beside = homes.get(name) == str(PurePath(addresses[earlier]).parent)
        if _bare_word(earlier) in LATE_WORDS and is_beside and not may_be_between:
            return earlier, name
    by_home = grouped((home, name) for name, home in homes.items())
    by_series = grouped(((home, parse_name(x).stage, parse_name(x).series), x) for x, home in homes.items())
    for listed in (*by_home.values(), *by_series.values()):
        for first, second in pairwise(listed):
            if parse_name(first).order > parse_name(second).order and not doubtful_pair((first, second)):
                return first, second
    return None


def _bare_word(name: str) -> str:
    return re.sub(r"[-_]?(?:model|checkpoint)[-_]?|\.[a-z]+$", "", name.lower())


def _is_sorted_as_text(first: str, second: str) -> bool:
    """Say whether two names differ only in numbers, and stand as a shell sorts them: ep10 before ep2."""
    one, other = (list(map(_value, _AMOUNT.findall(name))) for name in (first, second))
    return _AMOUNT.split(first) == _AMOUNT.split(second) and first < second and one > other


def places_in_sequence(names: Sequence[ParsedName]) -> list[tuple[int, int]]:
    """Give a rising (stage, step) to checkpoints that are in training order.

    Steps stay as they are named, and a new series starts a stage.
    """
    places = []
    stage = 0
    step = -1
    series = None
    for name in names:
        if name.stage > stage:
            stage = name.stage
            step = -1
            series = None
        if name.step is None:
            step += 1
        else:
            if name.step <= step or series not in (None, (name.stage, name.series)):
                stage += 1
            step = name.step
            series = (name.stage, name.series)
        places.append((stage, step))
    return places


def names_in_order(places: Mapping[str, Place]) -> list[str]:
    return sorted(places, key=lambda name: places[name].order)


def numbered_names(places: Mapping[str, Place]) -> list[str]:
    """List the checkpoints whose names have a step, in training order, without a base or a final model."""
    return [x for x in names_in_order(places) if parse_name(x).step is not None and places[x].placement not in ROLES]


def with_final_last(places: dict[str, Place]) -> dict[str, Place]:
    """Move a run's final model, and whatever was listed after it, behind all numbered checkpoints."""
    ordered = names_in_order(places)
    numbered = numbered_names(places)
    final = next((name for name in ordered if places[name].placement == "final"), None)
    if final is None or not numbered or places[final].order > places[numbered[-1]].order:
        return places
    stage, step = places[numbered[-1]].order
    tail = [name for name in ordered[ordered.index(final) :] if name not in numbered]
    return places | {name: Place(stage, step + n, places[name].placement) for n, name in enumerate(tail, 1)}
