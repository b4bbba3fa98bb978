"""Welch's t test of a difference in means, and Holm's correction for making many."""

from collections.abc import Sequence

import numpy as np

from bbp.core.profiles import Floats
from bbp.stats.ranks import divide
from bbp.stats.resampling import t_reach


def welch(differences: Floats, variances: Sequence[Floats], counts: Sequence[int]) -> tuple[Floats, Floats]:
    """Give half the width of each difference's 95% interval, and its two-sided p-value.

    `variances` are those of each side's means, which are over `counts` units. With one side, as for paired
    differences, this is Student's test.
    """
    from scipy.special import stdtr

    variance = np.sum(variances, axis=0)
    spread = np.sum([own**2 / (count - 1) for own, count in zip(variances, counts, strict=True)], axis=0)
    freedom = np.nan_to_num(divide(variance**2, spread), nan=1)
    t = np.where(variance > 0, divide(abs(differences), np.sqrt(variance)), np.where(differences == 0, 0, np.inf))
    return t_reach(variance, freedom), 2 * stdtr(freedom, -t)


def holm(p_values: Floats) -> Floats:
    """Adjust p-values so that, where nothing differs, any of them is below 0.05 at most one time in twenty."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return np.asarray(adjusted[np.argsort(order)])
