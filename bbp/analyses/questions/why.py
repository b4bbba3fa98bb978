"""Why does a block matter: for its work on the first token, for a constant, or for what it computes at each token?

This comparison is bbp's own.
"""

from collections.abc import Iterator
from statistics import median

from bbp.analyses.declaration import Analysis, Input, Plot
from bbp.analyses.evidence import Evidence
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.phrases import RHO, amount, defined, estimates, listed, means_by_block, on_average, written
from bbp.analyses.questions.interventions import LABELS, ByIntervention, at_last_common, draw_interventions
from bbp.analyses.questions.interventions import interventions as side_by_side
from bbp.analyses.questions.persistence import FEW_BLOCKS, HIGH
from bbp.core.estimates import Estimate, Options
from bbp.core.interventions import BYPASS, GENTLER

WORDS = {
    BYPASS.name: "it is skipped",
    "keep-first": "it still acts on the first token (“keep-first”)",
    "mean": "it acts on the first token and adds only its mean update at the others (“mean”)",
}


def why(measured: ByIntervention, options: Options) -> Iterator[Estimate]:
    """Compare the bypass with the gentler skips, at the last checkpoint that has them all."""
    return side_by_side(at_last_common(measured), options)


def answer(evidence: Evidence) -> Iterator[str]:
    profiles = {name: x for name in WORDS if (x := means_by_block(evidence.find("why", "response", part=name)))}
    if not profiles:
        return
    if len(set(profiles[BYPASS.name].values())) == 1:
        yield "No block differs from another, so there is nothing to explain."
        return
    tops, gentlest = {name: max(x, key=x.__getitem__) for name, x in profiles.items()}, list(profiles)[-1]
    top, rhos = tops[BYPASS.name], evidence.find("why", "rho_to_bypass", part=gentlest)
    sizes = listed(f"{written(x[top], evidence.quantity)} if {WORDS[name]}" for name, x in profiles.items())
    response = f"Block {top} has the highest {evidence.quantity.name}{on_average(rhos)}: {sizes}."
    if not defined(rhos) or len(profiles[gentlest]) < FEW_BLOCKS:
        yield f"{response} The blocks are too few, or too alike, to compare their orders."
        return
    survives = "survives only in part" if median(estimates(rhos)) > 0.3 else "does not survive"
    if min(estimates(rhos)) >= HIGH:
        survives = "survives" if tops[gentlest] == top else "mostly survives"
    leader = f"block {top} still leads" if tops[gentlest] == top else f"block {tops[gentlest]} now leads"
    yield (
        f"{response} The order of the blocks {survives} under “{gentlest}”: {leader}, and the ranking correlates with"
        f" the bypass's at {amount(rhos, RHO)}."
    )
    for earlier, name in zip(profiles, list(profiles)[1:], strict=False):
        before, after = profiles[earlier], profiles[name]
        if after[block := max(before, key=lambda x: before[x] - after[x])] < before[block]:
            change = " to ".join(written(x[block], evidence.quantity) for x in (before, after))
            yield f"From “{earlier}” to “{name}”, block {block} falls most, from {change}."


def draw_why(data: FigureData, page: Page) -> None:
    """Draw the gentler skips beside the bypass."""
    draw_interventions(data, page, dict(zip(GENTLER, ("first token kept", "first token and mean kept"), strict=True)))


ANALYSIS = Analysis(
    name="why",
    question="Why does a block matter?",
    version=2,
    takes=Input.GENTLER,
    compute=why,
    labels=LABELS,
    answer=answer,
    figures=(
        Plot(
            "why",
            draw_why,
            "The bypass beside two gentler skips",
            "The gap below the bypass's line is what a block does through the first token, where many models park"
            " attention. The next gap is what it does by adding a constant. What remains under the last line is what it"
            " computes for each token. A gentler skip can also do more harm.",
        ),
    ),
    method=f"The order “survives” if it correlates with the bypass's at {HIGH:g} or more, and the same block leads. All"
    " three are compared at the last checkpoint that has them, on the same windows.",
    main_place=8,
    needs_two_checkpoints=False,
)
