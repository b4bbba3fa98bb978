"""Checking a re-execution against the original: the work behind `bbp compare`."""

from dataclasses import dataclass
from pathlib import Path

from bbp.core.errors import BbpError
from bbp.store.database import require_other
from bbp.store.exchange.comparing import Count, Counts, Pairing, Place, count_responses, total
from bbp.store.views import private_copy

VERDICTS = ("equal", "admissible", "conflict")  # from best to worst


@dataclass(frozen=True)
class Compared:
    """One block's response. The counts are summed over what was compared."""

    place: Place
    verdict: str
    windows: int | None  # None for a pooled profile
    conflicting_windows: list[int]
    ours: Count
    theirs: Count


@dataclass(frozen=True)
class Comparison:
    blocks: list[Compared]
    differences: list[str]  # of identity
    not_compared: tuple[int, int]  # responses here, and there

    def count(self, verdict: str) -> int:
        return sum(block.verdict == verdict for block in self.blocks)


def verdict_of(ours: Count, theirs: Count) -> str:
    """Either side's [d, d + u] can admit the other's count. An import may have none."""
    if ours.positions != theirs.positions:
        return "conflict"
    low, high = sorted((ours.disagreements, theirs.disagreements))
    if low == high:
        return "equal"
    for d, u in ((side.clear_disagreements, side.ambiguous) for side in (ours, theirs)):
        if d is not None and u is not None and d <= low and high <= d + u:
            return "admissible"
    return "conflict"


def compare(path: Path, other: Path) -> Comparison:
    require_other(other)
    if path.exists() and path.samefile(other):
        raise BbpError(f"{other} would be compared with itself. Name the second database with --db.")
    blocks, unlike = [], {}
    with private_copy(path, "responses") as db, private_copy(other, "responses") as theirs:
        pairing = Pairing(db, theirs)
        for place, *sides in pairing:
            pairs = _like_with_like(*sides)
            sizes = [[x.positions + x.excluded for x in pair] for pair in pairs.values()]
            if odd := [size for size in sizes if size[0] != size[1]]:  # all that an import tells of its text
                unlike[place.domain, place.trajectory] = odd[0]
            elif pairs:
                blocks.append(_judge(place, pairs))
        left_out = (count_responses(db) - len(blocks), count_responses(theirs) - len(blocks))
    texts = ["Domain {} of {} differs in positions ({} here, {} there).".format(*x, *unlike[x]) for x in unlike]
    return Comparison(blocks, pairing.differences + texts, left_out)


def _like_with_like(ours: Counts, theirs: Counts) -> dict[int | None, tuple[Count, Count]]:
    """The windows that both have; and under None the whole profiles, where those say more."""
    pairs: dict[int | None, tuple[Count, Count]] = {
        window: (count, theirs.windows[window]) for window, count in ours.windows.items() if window in theirs.windows
    }
    if ours.whole and theirs.whole:
        covered = sum(count.positions for count, _ in pairs.values())
        if not pairs or covered < ours.whole.positions == theirs.whole.positions:
            pairs[None] = (ours.whole, theirs.whole)
    return pairs


def _judge(place: Place, pairs: dict[int | None, tuple[Count, Count]]) -> Compared:
    """The worst window decides, so that opposite errors cannot cancel."""
    verdicts = {window: verdict_of(*pair) for window, pair in pairs.items()}
    conflicts = [window for window, verdict in verdicts.items() if verdict == "conflict" and window is not None]
    ours, theirs = pairs.get(None) or (total([pair[side] for pair in pairs.values()]) for side in (0, 1))
    worst = max(verdicts.values(), key=VERDICTS.index)
    return Compared(place, worst, None if None in pairs else len(pairs), conflicts, ours, theirs)
