"""How much of the response do a perturbation's size and its propagation predict on held-out windows?

The regressions are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, agreement, column
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.figures.style import COLOURS
from bbp.analyses.inputs import each_text_in_pairs
from bbp.analyses.phrases import Quantity, defined, typical_amount
from bbp.analyses.tables.results import format_estimate
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import Floats, Pair
from bbp.stats.regression import COLLINEAR, HeldOut, cross_products, log_size
from bbp.stats.resampling import make_row

# Each model's columns of `_sums`, beside depth.
MODELS = {"base": [], "magnitude": [1], "propagation": [2], "joint": [1, 2], "checkpoint_aware": [1, 2, 3, 4, 5]}
FIRST_DEPTH_COLUMN = 6


def prediction(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Compute each model's held-out R². Its terms are only centred, since scaling them changes no prediction."""
    sums = [_sums(pair) for pair in pairs]
    depth = list(range(FIRST_DEPTH_COLUMN, sums[0].shape[-1] - 1))
    estimates = HeldOut.of(pairs, sums).r2([columns + depth for columns in MODELS.values()], options)
    for index, model in enumerate(MODELS):
        yield estimates.row(index, "heldout_r2", COLLINEAR, metric="js", part=model)
    joint = estimates.values[list(MODELS).index("joint")]
    adequate = joint > options.adequate_r2 if np.isfinite(joint) else None
    yield make_row("adequate", adequate, COLLINEAR, metric="js", method=f"joint R² above {options.adequate_r2:g}")


def _sums(pair: Pair) -> Floats:
    parts = []
    for condition, values in pair.values.items():
        # A perturbation that rounding has erased has no ratio.
        kept = ((values["excluded"] == 0) & (values["r_exec"] > 0) & (values["r_final"] > 0)).all(0)
        for final in (0, 1):
            magnitude = log_size(values["r_exec"][final])
            growth = log_size(values["r_final"][final]) - magnitude
            features = [magnitude, growth, final, final * magnitude, final * growth]
            parts.append(
                cross_products([1, *features, *pair.depth_terms(condition.block), log_size(values["js"][final])], kept)
            )
    return np.asarray(np.sum(parts, axis=0))


def judge(evidence: Evidence) -> str | None:
    adequate = defined(evidence.find("prediction", "adequate"))
    return agreement(adequate) if adequate else None


def answer(evidence: Evidence) -> str:
    verdict = {"yes": "Yes.", "some": "On some texts.", "no": "No."}[evidence.verdict]
    joint, base = (defined(evidence.find("prediction", "heldout_r2", part=model)) for model in ("joint", "base"))
    r2 = Quantity("R²", decimals=2)
    sizes = f"{typical_amount(joint, r2)} with them, and {typical_amount(base, r2)} without"
    return f"{verdict} R² on held-out windows is {sizes}."


def draw_prediction(data: FigureData, page: Page) -> None:
    """Draw how much of the matched response each model predicts on held-out windows."""
    rows = data.require("heldout_r2")[::-1]
    adequate = data.one("adequate")
    has_verdict = adequate.method and not data.mean_of
    panel = page.panel(data, f"{adequate.method}: {format_estimate(adequate, Unit.VERDICT)}" if has_verdict else "")
    panel.axes.barh(range(len(rows)), column(rows), 0.6, color=COLOURS[0])
    panel.axes.hlines(
        range(len(rows)),
        column(rows, "low"),
        column(rows, "high"),
        color="black",
        linewidth=0.9,
        linestyles=":" if data.mean_of else "-",
    )
    panel.cite(rows)
    names = [(row.part or "").replace("_", "-\n") + (" (undefined)" if row.estimate is None else "") for row in rows]
    panel.categories("y", "Model", names)
    panel.measure("x", Quantity("held-out R² of log JS"), (min(0, panel.axes.get_xlim()[0]), 1))


ANALYSIS = Analysis(
    name="prediction",
    question="Do a perturbation's size and growth predict the response?",
    version=3,
    takes=Input.OWN_METRICS,
    read=partial(each_text_in_pairs, experiment="matched"),
    options=("draws", "seed", "pair", "adequate_r2"),
    compute=prediction,
    labels={
        "heldout_r2": Label("Held-out R²", Unit.CORRELATION),
        "adequate": Label("The joint model is adequate", Unit.VERDICT),
    },
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "prediction",
            draw_prediction,
            "Predicting the matched response",
            "Each bar is a regression, and 1 would be a perfect prediction. Base uses only the block's depth and the"
            " run. Magnitude adds the perturbation's size, propagation adds how much it grows on the way to the output,"
            " and joint adds both. Checkpoint-aware is joint, with a separate fit of those two for each checkpoint.",
            caption="Base has depth and run. Magnitude and propagation each add one term, joint adds both, and"
            " checkpoint-aware adds the checkpoint and its products with them.",
            by=("domain",),
        ),
    ),
    method="The logarithm of each position's JS divergence is fitted on some windows, and tested on the others."
    f" “Yes” needs only that the joint R² exceeds a threshold, {Options().adequate_r2:g} by default. The growth is"
    " measured in the same perturbed pass, so this accounts for a response but cannot forecast one.",
)
