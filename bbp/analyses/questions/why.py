"""Why does a block matter: for its work on the first token, for a constant, or for what it computes at each token?

This comparison is bbp's own.
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

from bbp.analyses.declaration import Analysis, Plot
from bbp.analyses.evidence import Evidence
from bbp.analyses.phrases import RHO, defined, estimates, highest, listed, means_by, on_average, typical_amount, written
from bbp.analyses.questions.interventions import (
    LABELS,
    ByIntervention,
    at_last_common,
    beside_bypass,
    draw_interventions,
)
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


def _profiles(evidence: Evidence) -> dict[str, dict[int, float]]:
    """Give the mean profile of each skip that was measured, from the bypass to the gentlest."""
    profiles = {name: means_by("block", evidence.find("why", "response", part=name)) for name in WORDS}
    return {name: profile for name, profile in profiles.items() if profile}


def judge(evidence: Evidence) -> str:
    profiles = _profiles(evidence)
    bypass = profiles[BYPASS.name]
    gentlest = list(profiles)[-1]
    rhos = estimates(evidence.find("why", "rho_to_bypass", part=gentlest))
    if len(set(bypass.values())) == 1:
        return "all_equal"
    if not rhos or len(bypass) < FEW_BLOCKS:
        return "too_few_blocks"
    if min(rhos) >= HIGH:
        return "survives" if highest(profiles[gentlest]) == highest(bypass) else "mostly_survives"
    return "survives_only_in_part" if median(rhos) > 0.3 else "does_not_survive"


def answer(evidence: Evidence) -> str:
    if evidence.verdict == "all_equal":
        return "No block differs from another, so there is nothing to explain."
    profiles = _profiles(evidence)
    gentlest = list(profiles)[-1]
    top = highest(profiles[BYPASS.name])
    rhos = defined(evidence.find("why", "rho_to_bypass", part=gentlest))
    sizes = listed(f"{written(x[top], evidence.quantity)} if {WORDS[name]}" for name, x in profiles.items())
    response = f"Block {top} has the highest {evidence.quantity.name}{on_average(rhos)}: {sizes}."
    if evidence.verdict == "too_few_blocks":
        return f"{response} The blocks are too few, or too alike, to compare their orders."
    size = typical_amount(rhos, RHO)
    return (
        f"{response} The order of the blocks {evidence.verdict.replace('_', ' ')} under “{gentlest}”, where block"
        f" {highest(profiles[gentlest])} leads and the ranking correlates with the bypass's at {size}."
    )


ANALYSIS = Analysis(
    name="why",
    question="Why does a block matter?",
    version=3,
    read=partial(beside_bypass, GENTLER),
    compute=why,
    labels=LABELS,
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "why",
            partial(draw_interventions, names={"keep-first": "first token kept", "mean": "first token and mean kept"}),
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
