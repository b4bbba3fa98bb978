"""Medians and ranges over every trajectory."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input
from bbp.report.evidence import Evidence
from bbp.report.labels import RHO
from bbp.report.phrases import (
    amount,
    defined,
)
from bbp.stats.summary import summary


def answer(evidence: Evidence) -> Iterator[str]:
    ends, adjacent = (
        defined(evidence.find("summary", x, part="trajectories")) for x in ("endpoint_rho", "adjacent_rho")
    )
    if ends and adjacent:
        which = "In the median trajectory" if ends[0].low != ends[0].high else "On average over runs and texts"
        yield (
            f"{which}, early and final rankings correlate at {amount(ends, RHO)},"
            f" and those of neighbouring checkpoints at {amount(adjacent, RHO)}."
        )


ANALYSIS = Analysis(
    name="summary",
    question="What is typical over all trajectories and texts?",
    version=2,
    takes=Input.RESULTS,
    compute=summary,
    labels={},  # each statistic keeps the label of the analysis that it comes from
    answer=answer,
    method="Each statistic is computed for each run and then averaged, so a correlation can differ from that of the"
    " mean profile. A combination is one trajectory on one text. Demos are left out if there are other trajectories,"
    " and the notes under the table name those that count.",
)
