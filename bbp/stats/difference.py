"""How do two profiles differ? They may come from two checkpoints, two runs or two models."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bbp.core.estimates import Estimate
from bbp.core.profiles import Floats, ProfileSeries
from bbp.stats.options import Options
from bbp.stats.ordering import CONSTANT, spearman
from bbp.stats.resampling import WindowBootstrap


@dataclass(frozen=True)
class Side:
    """One of the two profiles. Its series has one checkpoint."""

    name: str
    trajectory: str
    n_blocks: int
    series: ProfileSeries

    @property
    def depths(self) -> Floats:
        return np.array([block / (self.n_blocks - 1) for block in self.series.blocks])


def shallower(a: Side, b: Side) -> Side:
    """The side at whose blocks the two are compared."""
    return b if b.n_blocks < a.n_blocks else a


def difference(a: Side, b: Side, options: Options, *, is_paired: bool) -> Iterator[Estimate]:
    """B minus A. `is_paired` says that both hold the same windows in the same order.

    The deeper model's profile is interpolated linearly at the relative depths of the other's blocks.
    """
    draws = [WindowBootstrap(a.series, options), WindowBootstrap(b.series, options, None if is_paired else "unpaired")]
    if is_paired:
        draws[1] = draws[0]
    means = [own.sums(side.series, 0).means for own, side in zip(draws, (a, b), strict=True)]
    grid, count = shallower(a, b), min(map(len, means))
    one, other = (_at_depths(own[:count], side, grid) for own, side in zip(means, (a, b), strict=True))
    joint = draws[0] if len(means[0]) == count else draws[1]
    rows = [
        joint.row("mean_difference", (other - one).mean(1)),
        joint.row("rho", spearman(one, other), CONSTANT),
        *joint.block_rows("difference", grid.series.blocks, other - one),
    ]
    if not is_paired and count > 1:
        rows = [
            replace(x, method=x.method and "95% interval, each side's windows resampled on their own") for x in rows
        ]
    yield from (replace(row, metric=a.series.metric) for row in rows)
    for part, side, own, values in zip("AB", (a, b), draws, means, strict=True):
        yield from own.block_rows("response", side.series.blocks, values, part=part)


def _at_depths(means: Floats, side: Side, grid: Side) -> Floats:
    """[draw, block] to [draw, block of the grid]."""
    if side.n_blocks == grid.n_blocks:
        return means
    return np.array([np.interp(grid.depths, side.depths, profile) for profile in means])
