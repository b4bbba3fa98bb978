"""Medians and ranges over model-domain combinations, and over trajectories."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bbp.core.estimates import Estimate
from bbp.stats.options import Options
from bbp.stats.resampling import row

# The analyses to summarise, and their statistics.
SUMMARISED = {
    "persistence": "endpoint_change adjacent_rho endpoint_rho split_half_rho affine_r2",
    "bootstrap": "rho_gap",
    "concentration": "concentration heldout_concentration",
    "regions": "shallow_share middle_share deep_share"
    " shallow_share_without_first middle_share_without_first deep_share_without_first",
    "retention": "high_retention low_retention"
    " high_overlap_within high_overlap_across low_overlap_within low_overlap_across",
    "transfer": "leave_one_out_share",
}


def summary(results: Mapping[str, Sequence[Estimate]], _options: Options) -> Iterator[Estimate]:
    """Each trajectory's rows. A combination with several runs counts once, as their mean."""
    values: dict[str, dict[str, dict[str | None, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    for trajectory, rows in results.items():
        for result in rows:
            if result.estimate is not None:
                values[result.name][trajectory].setdefault(result.domain, []).append(result.estimate)
    for name in " ".join(SUMMARISED.values()).split():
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
