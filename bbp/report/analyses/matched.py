"""Whether the updates grew, or the later blocks' sensitivity."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import QUANTITIES, listed
from bbp.report.phrases import (
    MIXED,
    UNCLEAR,
    common_sign,
    defined,
    tentatively,
    trend,
)
from bbp.stats.matched import matched


def answer(evidence: Evidence) -> Iterator[str]:
    if not (adjusted := evidence.find("matched", "adjusted_change")):
        return
    if not defined(adjusted):
        yield f"The data cannot say, because {adjusted[0].note}."
        return
    natural, size = (evidence.find("matched", "natural_change", metric=name) for name in ("js", "r_nat"))
    updates = {1: "grew", -1: "shrank", MIXED: "changed differently from text to text"}
    later = {1: "became more sensitive", -1: "became less sensitive", MIXED: "changed differently from text to text"}
    yield (
        f"The updates {updates.get(common_sign(size) or UNCLEAR, 'did not clearly change in size')}, and the later"
        f" blocks {later.get(common_sign(adjusted) or UNCLEAR, 'did not clearly change')}{tentatively(adjusted)}."
    )
    pair, js = listed(row.note for row in evidence.find("matched", "perturbed")), QUANTITIES["js"]
    yield f"For {pair}, the JS divergence of a full bypass {trend(natural, js)}."
    yield f"The relative size of the update {trend(size, QUANTITIES['r_nat'])}."
    yield f"At a matched size, the JS divergence {trend(adjusted, js)}."
    yield "That sensitivity includes the final normalization and the output layer."


ANALYSIS = Analysis(
    name="matched",
    question="Did the updates grow, or the later blocks' sensitivity?",
    version=2,
    takes=Input.MATCHED_AND_NATURAL,
    compute=matched,
    labels={
        "natural_change": Label("Change with the full bypass", Unit.CHANGE),
        "adjusted_change": Label("Change at a matched size, adjusted", Unit.CHANGE),
        "unadjusted_change": Label("Change at a matched size, unadjusted", Unit.CHANGE),
        "scale_change": Label("Change at a matched size", Unit.CHANGE),
        "natural_level": Label("With the full bypass", Unit.METRIC, is_detail=True),
        "matched_level": Label("At a matched size", Unit.METRIC, is_detail=True),
        "excluded": Label("Positions excluded"),
        "perturbed": Label("Positions perturbed"),
    },
    answer=answer,
    figures=(
        Plot(
            "matched",
            "Natural and size-matched responses",
            "The panels show the response to skipping a block (natural bypass), the size of the update that goes"
            " missing, and the response when both checkpoints lose an update of the same size."
            " If the third rises, what follows the block became more sensitive.",
            by=("domain",),
            panels=3,
        ),
        Plot(
            "scales",
            "Size-matched change at each scale",
            "Each point is the final checkpoint's response minus the early one's, for one size of perturbation.",
            by=("domain",),
        ),
    ),
    method="A block's update is what it adds to the residual stream. At both checkpoints, bbp removes a part of it that"
    " has the same relative size. The response is the Jensen-Shannon (JS) divergence between the predictions."
    " The matched size is the smaller of the two checkpoints' updates times a scale, and the answer averages the"
    " scales. “Adjusted” means that a regression has removed any differences in size that rounding leaves.",
)
