"""Spans, and whatever else was done to the blocks, beside the bypass."""

from collections.abc import Iterator

from bbp.core.interventions import Intervention
from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence, select
from bbp.report.labels import listed
from bbp.report.phrases import (
    mean_amount,
    means_by_block,
)
from bbp.stats.interventions import interventions

LABELS = {
    "mean_response": Label("Mean response over blocks", Unit.METRIC),
    "rho_to_bypass": Label("Rank correlation with the bypass", Unit.CORRELATION),
    "response": Label("Response", Unit.METRIC, is_detail=True),
}


def answer(evidence: Evidence) -> Iterator[str]:
    rows = evidence.find("interventions", "mean_response")
    means = {row.part or "": select(rows, "mean_response", part=row.part) for row in rows}
    if not means:
        return
    sizes = (f"{mean_amount(own, evidence.quantity)} for {name}" for name, own in means.items())
    yield f"The mean {evidence.quantity.name} is {listed(sizes, 8)}."
    for name in list(means)[1:]:
        blocks = means_by_block(evidence.find("interventions", "response", part=name))
        least, most = min(blocks, key=blocks.__getitem__), max(blocks, key=blocks.__getitem__)
        summary = Intervention.parse(name).kind.summary
        yield f"“{name}” {summary}; its response is highest at block {most} and lowest at block {least}."


ANALYSIS = Analysis(
    name="interventions",
    question="What do the other interventions do?",
    version=1,
    takes=Input.OTHER_INTERVENTIONS,
    compute=interventions,
    labels=LABELS,
    answer=answer,
    figures=(
        Plot(
            "interventions",
            "Other interventions beside the bypass",
            "Each line is one intervention. One that covers several blocks is drawn at the first of them.",
        ),
    ),
    method="Each intervention is shown at the last checkpoint at which it was measured."
    " --intervention NAME gives the whole analysis for any one of them.",
    needs_two_checkpoints=False,
)
