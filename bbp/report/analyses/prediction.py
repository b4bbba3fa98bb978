"""Whether a perturbation's size and growth predict the response."""

from collections.abc import Iterator

from bbp.report.declaration import Analysis, Input, Label, Plot, Unit
from bbp.report.evidence import Evidence
from bbp.report.labels import Quantity
from bbp.report.phrases import (
    amount,
    defined,
    estimates,
)
from bbp.stats.options import Options
from bbp.stats.prediction import prediction


def answer(evidence: Evidence) -> Iterator[str]:
    if not (joint := defined(evidence.find("prediction", "heldout_r2", part="joint"))):
        return
    adequate = estimates(evidence.find("prediction", "adequate"))
    verdict = "Yes." if all(adequate) else "On some texts." if any(adequate) else "No."
    base, r2 = evidence.find("prediction", "heldout_r2", part="base"), Quantity("R²", decimals=2)
    yield f"{verdict} With them, R² on held-out windows is {amount(joint, r2)}."
    yield f"From the block's depth and the run alone it is {amount(base, r2)}."
    yield "The response here is the logarithm of the JS divergence at each position."


ANALYSIS = Analysis(
    name="prediction",
    question="Do a perturbation's size and growth predict the response?",
    version=1,
    takes=Input.MATCHED,
    compute=prediction,
    labels={
        "heldout_r2": Label("Held-out R²", Unit.CORRELATION),
        "adequate": Label("The joint model is adequate", Unit.VERDICT),
    },
    answer=answer,
    figures=(
        Plot(
            "prediction",
            "Predicting the matched response",
            "Each bar is a regression, and 1 would be a perfect prediction. Base uses only the block's depth and the"
            " run. Magnitude adds the perturbation's size, propagation adds how much it grows on the way to the output,"
            " and joint adds both. Checkpoint-aware is joint, with a separate fit of those two for each checkpoint.",
            by=("domain",),
        ),
    ),
    method="The logarithm of each position's JS divergence is fitted on some windows, and tested on the others."
    f" “Yes” needs only that the joint R² exceeds a threshold, {Options().adequate_r2:g} by default. The growth is"
    " measured in the same perturbed pass, so this accounts for a response but cannot forecast one.",
)
