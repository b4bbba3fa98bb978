"""Medians and ranges over model-domain combinations, and over trajectories.

They are taken as in Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator, Mapping

import numpy as np

from bbp.analyses.declaration import Analysis, Input
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import RHO, amount, defined, estimates
from bbp.analyses.questions import bootstrap, concentration, persistence, regions, retention, transfer
from bbp.core.estimates import Estimate, Options, Rows, select
from bbp.core.groups import grouped
from bbp.stats.resampling import make_row

PARTS = [x.ANALYSIS for x in (persistence, bootstrap, concentration, regions, retention, transfer)]
LABELS = {name: x.labels[name] for x in PARTS for name in x.summarised}


def summary(results: Mapping[str, Rows], _options: Options) -> Iterator[Estimate]:
    """Summarise the main statistics, given each trajectory's rows. A combination's runs count once, as their mean."""
    for name in LABELS:
        values = {x: grouped((row.domain, row) for row in defined(select(rows, name))) for x, rows in results.items()}
        covered = [trajectory for trajectory in values if values[trajectory]]
        by_trajectory = [[np.mean(estimates(runs)) for runs in values[x].values()] for x in covered]
        combinations = [value for domains in by_trajectory for value in domains]
        for part, units in (("combinations", combinations), ("trajectories", list(map(np.mean, by_trajectory)))):
            if units:
                method = f"median and range over {len(units)} {part}, of {', '.join(covered)}"
                yield make_row(
                    name, np.median(units), low=float(min(units)), high=float(max(units)), method=method, part=part
                )
            else:
                yield make_row(name, None, "no combination has it", part=part)


def answer(evidence: Evidence) -> str:
    ends, adjacent = (evidence.find("summary", x, part="trajectories") for x in ("endpoint_rho", "adjacent_rho"))
    if not defined(ends):
        return ""
    covered = (ends[0].method or "").partition(" trajectories, of ")[2]
    which = f"In the median of {covered}" if ends[0].low != ends[0].high else f"This covers only {covered}. There"
    return (
        f"{which}, the rankings at the first and last checkpoints correlate at {amount(ends[0], RHO)},"
        f" and those of neighbouring checkpoints at {amount(adjacent[0], RHO)}."
    )


ANALYSIS = Analysis(
    name="summary",
    question="What is typical over all trajectories and texts?",
    version=3,
    takes=Input.RESULTS,
    options=("draws", "seed", "splits", "top"),
    compute=summary,
    labels=LABELS,
    answer=answer,
    method="Each statistic is computed for each run and then averaged, so a correlation can differ from that of the"
    " mean profile. A combination is one trajectory on one text. Demos are left out if there are other trajectories,"
    " and the notes under the table name those that count.",
)
