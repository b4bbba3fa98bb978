"""Medians and ranges over model-domain combinations, and over trajectories."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bbp.core.estimates import Estimate
from bbp.stats.options import Options
from bbp.stats.resampling import row


def summary(data: tuple[Sequence[str], Mapping[str, Sequence[Estimate]]], _options: Options) -> Iterator[Estimate]:
    """The statistics to cover, and each trajectory's rows. A combination's runs count once, as their mean."""
    names, results = data
    values: dict[str, dict[str, dict[str | None, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    for trajectory, rows in results.items():
        for result in rows:
            if result.estimate is not None:
                values[result.name][trajectory].setdefault(result.domain, []).append(result.estimate)
    for name in names:
        by_trajectory = [[np.mean(runs) for runs in domains.values()] for domains in values[name].values()]
        combinations = [value for domains in by_trajectory for value in domains]
        for part, units in (("combinations", combinations), ("trajectories", list(map(np.mean, by_trajectory)))):
            if units:
                method = f"median and range over {len(units)} {part}, of {', '.join(values[name])}"
                yield row(
                    name, np.median(units), low=float(min(units)), high=float(max(units)), method=method, part=part
                )
            else:
                yield row(name, None, "no combination has it", part=part)
