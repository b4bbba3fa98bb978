"""How a perturbation fares in the later blocks."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot
from bbp.report.evidence import Evidence
from bbp.report.labels import Quantity
from bbp.report.phrases import (
    defined,
    tentatively,
    trend,
)
from bbp.stats.propagation import propagation


def answer(evidence: Evidence) -> Iterator[str]:
    if rows := defined(evidence.find("propagation", "size_change", part="final_norm")):
        change = trend(rows, Quantity("size"))
        yield f"Over training, the perturbation's relative size at the output {change}{tentatively(rows)}."
        yield "The perturbation removes part of a block's update. A size of 1 is as large as the residual stream."


ANALYSIS = Analysis(
    name="propagation",
    question="Does more of a perturbation reach the output?",
    version=1,
    takes=Input.MATCHED,
    compute=propagation,
    labels={
        "size_change": Label("Change in the perturbation's relative size"),
        "size": Label("The perturbation's relative size", is_detail=True),
    },
    answer=answer,
    figures=(
        Plot(
            "propagation",
            "A perturbation's way through the later blocks",
            "Both checkpoints get a perturbation of the same size (in). The lines follow it through each third of the"
            " remaining blocks and the final normalization (norm). The second panel is the final checkpoint's line"
            " minus the early one's.",
            by=("domain",),
            panels=2,
        ),
    ),
    method="The relative size is the RMS of the change in the residual stream over the RMS of the intact stream.",
)
