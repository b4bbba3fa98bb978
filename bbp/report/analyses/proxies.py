"""Whether measures that need no intervention rank the blocks as the intervention does."""

from collections.abc import Iterator
from statistics import fmean

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, select
from bbp.report.labels import QUANTITIES, RHO
from bbp.report.phrases import (
    defined,
    estimates,
)
from bbp.stats.proxies import proxies


def answer(evidence: Evidence) -> Iterator[str]:
    if not (rows := defined(evidence.find("proxies", "proxy_rho"))):
        return
    means = {row.part or "": fmean(estimates(select(rows, "proxy_rho", part=row.part))) for row in rows}
    best = max(means, key=means.__getitem__)
    verdict = "Closely." if means[best] >= 0.9 else "Roughly." if means[best] >= 0.6 else "Poorly."
    yield f"{verdict} The best one, {QUANTITIES[best].name}, correlates with the response at {RHO.number(means[best])}."


ANALYSIS = Analysis(
    name="proxies",
    question="Do cheap proxies rank the blocks the same way?",
    version=2,
    takes=Input.SERIES_AND_PROXIES,
    compute=proxies,
    labels={
        "proxy_rho": Label("Mean rank correlation with the response", Unit.CORRELATION),
        "checkpoint_proxy_rho": Label("Rank correlation with the response", Unit.CORRELATION, is_detail=True),
    },
    answer=answer,
    figures=(
        Plot(
            "proxies",
            "How well cheap proxies rank the blocks",
            "A proxy only compares a block's input with its output, so it costs one forward pass for all blocks."
            " At 1 it ranks the blocks exactly as the measured response does.",
        ),
    ),
    method="Block Influence is 1 minus the cosine between a block's input and output, angular distance is the angle"
    " between them, and missing-update size is the relative size of their difference. The best is the one with the"
    " highest mean, however small its lead."
    " The correlations are Spearman's, across blocks, and the answer gives their mean over checkpoints, runs and"
    " texts. “Closely” means 0.9 or more, and “roughly” 0.6 or more.",
    needs_two_checkpoints=False,
)
