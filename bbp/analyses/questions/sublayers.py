"""Which matters more in a block, its attention or its MLP? This comparison is bbp's own."""

from collections.abc import Iterator
from functools import partial

from bbp.analyses.declaration import Analysis, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, trends
from bbp.analyses.phrases import common_trend, listed, means_by, on_average, written
from bbp.analyses.questions.interventions import (
    LABELS,
    ByIntervention,
    at_last_common,
    beside_bypass,
    draw_interventions,
    interventions,
)
from bbp.core.estimates import Estimate, Options
from bbp.core.interventions import BYPASS, PARTS
from bbp.core.profiles import Floats
from bbp.stats.resampling import WindowBootstrap


def sublayers(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Compare the sublayers at the last checkpoint that has them all, paired on the same windows."""
    measured = at_last_common(measured)
    if "attention" in measured and "mlp" in measured:
        attention = measured["attention"]
        mlp = measured["mlp"]
        draws = WindowBootstrap(min(attention, mlp, key=lambda series: series.windows is not None), options)
        gap: Floats = draws.sums(mlp, 0).minus(draws.sums(attention, 0))
        checkpoint = mlp.checkpoints[0].name
        yield draws.row("mean_mlp_minus_attention", gap.mean(1), is_mean=True, checkpoint=checkpoint)
        yield from draws.block_rows("mlp_minus_attention", mlp.blocks, gap, is_mean=True, checkpoint=checkpoint)
    yield from interventions(measured, options)


def judge(evidence: Evidence) -> str:
    if not (gaps := evidence.find("sublayers", "mean_mlp_minus_attention")):
        return "one_measured"
    outcome = common_trend(trends("gap", gaps))
    return {"rises": "mlp", "falls": "attention"}.get(outcome, outcome)


VERDICT_WORDS = {
    "mlp": "The MLP.",
    "attention": "Attention.",
    "mixed": "It varies.",
    "unclear": "Neither, clearly.",
    "untested": "There is no interval to tell a difference from noise.",
    "one_measured": "Only one of the two was measured.",
}


def answer(evidence: Evidence) -> str:
    names = {"attention": "attention alone", "mlp": "the MLP alone", str(BYPASS): "the whole block"}
    means = means_by("part", rows := evidence.find("sublayers", "mean_response"))
    sizes = listed(f"{written(means[x], evidence.quantity)} without {names[x]}" for x in names if x in means)
    return f"{VERDICT_WORDS[evidence.verdict]} The mean {evidence.quantity.name} is{on_average(rows)} {sizes}."


ANALYSIS = Analysis(
    name="sublayers",
    question="Which matters more, attention or the MLP?",
    version=3,
    read=partial(beside_bypass, PARTS),
    compute=sublayers,
    labels={
        "mean_mlp_minus_attention": Label("MLP minus attention, mean over blocks", Unit.CHANGE),
        "mlp_minus_attention": Label("MLP minus attention", Unit.CHANGE, is_detail=True),
        **LABELS,
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "sublayers",
            partial(draw_interventions, names={"bypass": "whole block", "mlp": "MLP"}),
            "Attention and MLP beside the whole block",
            "The lines show the response to skipping the whole block, only its attention, and only its MLP."
            " The two parts need not add up to the whole.",
        ),
    ),
    method="A sublayer is skipped by setting its output to zero. All three are compared at the last checkpoint that"
    " has them, on the same windows.",
    main_place=9,
    needs_two_checkpoints=False,
)
