"""Choosing and averaging profiles, for tables and figures alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bbp.analyses.phrases import counted, listed
from bbp.core.errors import BbpError
from bbp.core.groups import grouped
from bbp.core.profiles import MetricSums, ProfileSeries


def require_known(stored: Sequence[object], kind: str, wanted: Sequence[str]) -> None:
    """Refuse a name that none of these profiles or result rows has. `kind` is run or domain."""
    known = dict.fromkeys(filter(None, (getattr(x, kind) for x in stored)))
    if unknown := [name for name in wanted if name not in known]:
        raise BbpError(f"No {kind} {unknown[0]!r}. Choose from: {', '.join(known) or 'none is measured'}.")


def evenly_spaced(series: ProfileSeries, most: int) -> ProfileSeries:
    """Keep at most this many checkpoints, from the first to the last."""
    places = np.linspace(0, len(series.checkpoints) - 1, min(most, len(series.checkpoints))).round().astype(int)
    return series.at({series.checkpoints[place].order for place in places})


def alike(members: Sequence[ProfileSeries]) -> list[list[ProfileSeries]]:
    """Group series by their checkpoints' places in training, whatever each run calls them.

    The largest group comes first, and of equal ones that with most checkpoints.
    """
    groups = grouped((tuple(x.order for x in series.checkpoints), series) for series in members)
    return sorted(groups.values(), key=lambda group: (-len(group), -len(group[0].checkpoints)))


def mean_series(members: Sequence[ProfileSeries]) -> ProfileSeries:
    """Average series that are `alike`. Each counts alike."""
    mean = np.mean([series.profiles for series in members], axis=0)
    checkpoints = tuple(
        same[0] if all(x.has_true_step for x in same) else replace(same[0], name=listed(x.name for x in same))
        for same in zip(*(series.checkpoints for series in members), strict=True)
    )
    return replace(members[0], checkpoints=checkpoints, pooled=MetricSums(mean, np.ones_like(mean)), windows=None)


def place_of(group: Sequence[ProfileSeries]) -> str:
    """Say which runs and texts the mean of these series is of."""
    if len(group) == 1:
        return f"run {group[0].run}, {group[0].domain}"
    runs = "run" if len({x.run for x in group}) == 1 else "runs"
    return f"mean of {runs} {listed(x.run for x in group)} on {counted(len({x.domain for x in group}), 'text')}"
