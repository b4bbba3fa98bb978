"""Is a block idle, and since when? The definition is bbp's own."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import divide
from bbp.stats.resampling import row

IDLE_BELOW = 0.05
NO_COMPARISON = "no other block has an update to compare with"


def relative_updates(r_nat: ArrayLike) -> Floats:
    """[block] to [block]: each update's size over the upper quartile of the other blocks'.

    Unlike the median, that quartile still stands for a working block when most blocks have stopped.
    Undefined with one block, and where the others add nothing either, as after a zero initialization.
    """
    sizes = np.asarray(r_nat, np.float64)
    count = len(sizes)
    if count < 2:
        return np.full(count, np.nan)
    others = np.broadcast_to(sizes, (count, count))[~np.eye(count, dtype=bool)].reshape(count, -1)
    return divide(sizes, np.quantile(others, 0.75, axis=1))


def idle_blocks(r_nat: ArrayLike) -> NDArray[np.bool_]:
    """One checkpoint's [block] relative update sizes to [block] booleans."""
    return np.asarray(relative_updates(r_nat) < IDLE_BELOW)


def idle(r_nat: ProfileSeries, _options: Options) -> Iterator[Estimate]:
    """A block is idle since the first checkpoint of the unbroken stretch that reaches the last one."""
    relative = np.array([relative_updates(profile) for profile in r_nat.profiles])  # [checkpoint, block]
    is_idle, last = relative < IDLE_BELOW, r_nat.checkpoints[-1]
    count = np.count_nonzero(is_idle[-1]) if np.isfinite(relative[-1]).any() else None
    rule = f"idle means an update below {IDLE_BELOW:.0%} of the upper quartile of the other blocks' (bbp's definition)"
    yield row("idle_blocks", count, NO_COMPARISON, checkpoint=last.name, method=rule)
    for block, history in zip(r_nat.blocks, is_idle.T, strict=True):
        if history[-1]:
            since = r_nat.checkpoints[max(np.flatnonzero(~history), default=-1) + 1]
            yield row("idle_since", since.step, block=block, checkpoint=since.name)
        if history.any():
            yield row("idle_checkpoints", np.count_nonzero(history), block=block)
    for (index, place), value in np.ndenumerate(relative):
        where = {"block": r_nat.blocks[place], "checkpoint": r_nat.checkpoints[index].name}
        yield row("relative_update", value, NO_COMPARISON, **where)
