"""Attention against the MLP."""

from collections.abc import Iterator

from bbp.core.interventions import BYPASS
from bbp.report.analyses.interventions import LABELS
from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import counted, listed
from bbp.report.phrases import (
    MIXED,
    UNCLEAR,
    common_sign,
    mean_amount,
    means_by_block,
    on_average,
)
from bbp.stats.interventions import sublayers


def answer(evidence: Evidence) -> Iterator[str]:
    names = {"attention": "attention alone", "mlp": "the MLP alone", str(BYPASS): "the whole block"}
    means = {words: evidence.find("sublayers", "mean_response", part=name) for name, words in names.items()}
    if not any(means.values()):
        return
    sizes = listed(f"{mean_amount(rows, evidence.quantity)} without {words}" for words, rows in means.items() if rows)
    gaps = evidence.find("sublayers", "mean_mlp_minus_attention")
    verdicts = {1: "The MLP.", -1: "Attention.", UNCLEAR: "Neither, clearly.", MIXED: "It varies."}
    verdict = verdicts.get(common_sign(gaps) or UNCLEAR) if gaps else "Only one of the two was measured."
    yield f"{verdict} The mean {evidence.quantity.name} is {sizes}."
    if by_block := means_by_block(evidence.find("sublayers", "mlp_minus_attention")):
        larger = sum(gap > 0 for gap in by_block.values())
        yield f"The MLP has the higher response in {larger} of {counted(len(by_block), 'block')}{on_average(gaps)}."


ANALYSIS = Analysis(
    name="sublayers",
    question="Which matters more, attention or the MLP?",
    version=1,
    takes=Input.SUBLAYERS,
    compute=sublayers,
    labels={
        "mean_mlp_minus_attention": Label("MLP minus attention, mean over blocks", Unit.CHANGE),
        "mlp_minus_attention": Label("MLP minus attention", Unit.CHANGE, is_detail=True),
        **LABELS,
    },
    answer=answer,
    figures=(
        Plot(
            "sublayers",
            "Attention and MLP beside the whole block",
            "The lines show the response to skipping the whole block, only its attention, and only its MLP."
            " The two parts need not add up to the whole.",
        ),
    ),
    method="A sublayer is skipped by setting its output to zero. All three are compared at the last checkpoint that"
    " has them, on the same windows.",
    main_place=6,
    needs_two_checkpoints=False,
)
