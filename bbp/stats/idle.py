"""Is a block idle, and since when? The definition is bbp's own."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bbp.core.profiles import Floats
from bbp.stats.ordering import divide

IDLE_BELOW = 0.05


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
