"""The table of figures. A new one is a file here that defines `draw(case, page)`, and a line below.

Results come in and a picture goes out: no figure computes a statistic. This module imports nothing heavy.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plot:
    title: str
    analysis: str
    by: tuple[str, ...] = ("run", "domain")  # what tells a trajectory's combinations apart
    panels: int = 1  # for each combination
    takes_metric: bool = True


PLOTS = {
    "profiles": Plot("Depth profiles", "bootstrap"),
    "field": Plot("Response by checkpoint and block", "bootstrap"),
    "change": Plot("Change from the first checkpoint to the last", "bootstrap"),
    "correlation": Plot("Rank correlation between checkpoints' profiles", "persistence", panels=2),
    "affine": Plot("The last profile as an affine function of the first", "persistence", panels=2),
    "concentration": Plot("Share of the change held by the top blocks", "concentration"),
    "regions": Plot("Share of the change by depth", "regions"),
    "retention": Plot("Retention of the highest and lowest blocks", "retention"),
    "transfer": Plot("Transfer of the change between domains", "transfer", ("run",), panels=2),
    "replicates": Plot("Mean response over blocks, run by run", "replicates", ("domain",), panels=3),
    "strata": Plot("Change at equal intact margins", "strata", ("domain",)),
    "proxies": Plot("How well cheap proxies rank the blocks", "proxies"),
    "matched": Plot("Natural and size-matched responses", "matched", ("domain",), panels=3, takes_metric=False),
    "scales": Plot("Size-matched contrast at each scale", "matched", ("domain",), takes_metric=False),
    "propagation": Plot("Propagation through later blocks", "propagation", ("domain",), panels=2, takes_metric=False),
    "prediction": Plot("Predicting the matched response", "prediction", ("domain",), takes_metric=False),
    "specificity": Plot("Natural against control directions", "directions", ("domain",), panels=2, takes_metric=False),
    "prune": Plot("Cost against blocks dropped", "prune", (), panels=3, takes_metric=False),
}
