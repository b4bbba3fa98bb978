"""Which matters more in a block, its attention or its MLP? This comparison is bbp's own."""

from collections.abc import Iterator

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import MIXED, UNCLEAR, common_sign, counted, listed, mean_amount, means_by_block, on_average
from bbp.analyses.questions.interventions import (
    LABELS,
    ByIntervention,
    at_last_common,
    draw_interventions,
    interventions,
)
from bbp.core.estimates import Estimate, Options
from bbp.core.interventions import BYPASS
from bbp.core.profiles import Floats
from bbp.stats.resampling import WindowBootstrap


def sublayers(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Compare the sublayers at the last checkpoint that has them all, paired on the same windows."""
    measured = at_last_common(measured)
    if "attention" in measured and "mlp" in measured:
        attention, mlp = measured["attention"], measured["mlp"]
        draws = WindowBootstrap(min(attention, mlp, key=lambda series: series.windows is not None), options)
        gap: Floats = draws.sums(mlp, 0).minus(draws.sums(attention, 0))
        checkpoint = mlp.checkpoints[0].name
        yield draws.row("mean_mlp_minus_attention", gap.mean(1), is_mean=True, checkpoint=checkpoint)
        yield from draws.block_rows("mlp_minus_attention", mlp.blocks, gap, is_mean=True, checkpoint=checkpoint)
    yield from interventions(measured, options)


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


def draw_sublayers(data: FigureData, page: Page) -> None:
    """Draw attention and MLP beside the whole block."""
    draw_interventions(data, page, {"bypass": "whole block", "attention": "attention", "mlp": "MLP"})


ANALYSIS = Analysis(
    name="sublayers",
    question="Which matters more, attention or the MLP?",
    version=2,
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
            draw_sublayers,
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
