"""Whether the response changes among predictions that are equally confident."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.phrases import (
    defined,
    sign,
    tentatively,
    varying,
)
from bbp.stats.strata import strata


def answer(evidence: Evidence) -> Iterator[str]:
    if not (rows := defined(evidence.find("strata", "stratum_change", metric=evidence.metric))):
        return
    signs = [sign(row) for row in rows]
    groups = f"{len(rows)} groups, five for each text" if varying(rows) else f"{len(rows)} groups"
    yield (
        f"With predictions sorted by confidence, the {evidence.quantity.name} clearly rises in {signs.count(1)} and"
        f" falls in {signs.count(-1)} of {groups}{tentatively(rows)}."
    )


ANALYSIS = Analysis(
    name="strata",
    question="Is there still a change at equal confidence?",
    version=1,
    takes=Input.TOKENS,
    compute=strata,
    labels={
        "margin_cutpoint": Label("Upper end of the intact margin, in logits"),
        "stratum_change": Label("Change", Unit.CHANGE),
        "checkpoint_log_odds": Label("Change in the log-odds of a flip, at an equal margin"),
        "leave_one_out_log_odds": Label("Change in the log-odds of a flip", is_detail=True, part="without run {}"),
    },
    answer=answer,
    figures=(
        Plot(
            "strata",
            "Change at equal confidence",
            "Predictions are sorted into five groups, from the least confident to the most. A point away from zero"
            " means that the response changed over training even among predictions of similar confidence.",
            by=("domain",),
        ),
    ),
    method="Confidence is the intact model's margin between its top two logits. A confident prediction is harder to"
    " flip, so a change in confidence alone could change the response. The groups are the fifths of the first"
    " checkpoint's margins, and the same limits sort the final checkpoint's predictions.",
)
