"""The windows that repairs are fitted on: from the first half of each text, beside the selection windows."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bbp.core.errors import BbpError
from bbp.core.windows import Windows

log = logging.getLogger(__name__)

HELD_OUT_EVERY = 8  # windows
MATCHED_TOKENS = 4
SEARCH_SHARE = 4  # the search only ranks, so it fits on a quarter of the default


def default_tokens(width: int) -> int:
    """An MLP is about four times as wide as the residual, so this gives 16 tokens or more for each column."""
    return max(65_536, 64 * width)


@dataclass(frozen=True)
class FittingText:
    ids: NDArray[np.int64]  # [window, input position], the texts one after another

    @property
    def tokens(self) -> int:
        return int(self.ids.size)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(f"{self.ids.shape}".encode() + self.ids.astype("<i4").tobytes()).hexdigest()

    def split(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The windows to fit on, and those kept out to choose the ridge strength."""
        held_out = np.arange(len(self.ids)) % HELD_OUT_EVERY == min(HELD_OUT_EVERY // 2, len(self.ids) - 1)
        return self.ids[~held_out], self.ids[held_out]

    def for_search(self, width: int) -> "FittingText":
        count = max(HELD_OUT_EVERY, default_tokens(width) // SEARCH_SHARE // self.ids.shape[1])
        return FittingText(_spread(self.ids, count))


def fitting_text(halves: Sequence[tuple[Sequence[int], Windows]], asked: int | None, width: int) -> FittingText:
    """From each text's first half and its selection windows. Texts share the tokens equally, as far as they last."""
    length, bos = halves[0][1].length, halves[0][1].bos
    free = [_free_windows(ids, selection) for ids, selection in halves]
    wanted = left = max(2, -(-(asked or default_tokens(width)) // length))
    for done, index in enumerate(sorted(range(len(free)), key=lambda index: len(free[index]))):
        free[index] = _spread(free[index], left // (len(free) - done))
        left -= len(free[index])
    ids = np.concatenate(free)
    if len(ids) < 2:
        raise BbpError(
            "The first half of the text has no room, beside the selection windows, for text to fit the repair on."
            " Give a longer text, or lower --windows-per-seed."
        )
    if len(ids) < wanted:
        log.warning(
            f"The repair is fitted on {ids.size:,} tokens, not {wanted * length:,}, because the first half of the"
            " text has no more beside the selection windows. A longer text gives a better repair."
        )
    return FittingText(ids if bos is None else np.insert(ids, 0, bos, axis=1))


def _free_windows(ids: Sequence[int], selection: Windows) -> NDArray[np.int64]:
    """[window, position]: every window that fits between the selection windows."""
    tokens, length, taken = np.asarray(ids, np.int64), selection.length, sorted(selection.starts)
    placed = zip(selection.starts, selection.tokens, strict=True)
    is_sample = not all(np.array_equal(tokens[start : start + length + 1], own) for start, own in placed)
    if is_sample:  # of a huge token file, so the windows' places do not apply
        taken = []
    stretches = zip([0, *(start + length + 1 for start in taken)], [*taken, len(ids)], strict=True)
    starts = [start for first, end in stretches for start in range(first, end - length + 1, length)]
    windows: NDArray[np.int64] = tokens[np.array(starts, np.int64)[:, None] + np.arange(length)]
    return _without_overlaps(windows, selection) if is_sample else windows


def _without_overlaps(windows: NDArray[np.int64], selection: Windows) -> NDArray[np.int64]:
    """Told by content: a window that overlaps another begins or ends inside it."""
    size = min(MATCHED_TOKENS, selection.length)
    phrases = {tuple(own[start : start + size]) for own in selection.tokens.tolist() for start in range(len(own))}
    ends = zip(windows[:, :size].tolist(), windows[:, -size:].tolist(), strict=True)
    is_apart = [phrases.isdisjoint((tuple(head), tuple(tail))) for head, tail in ends]
    return np.compress(is_apart, windows, axis=0)


def _spread(windows: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """At most `count` of them, evenly spaced."""
    return windows if len(windows) <= count else windows[np.linspace(0, len(windows) - 1, count).astype(np.int64)]
