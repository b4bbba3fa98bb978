"""Does the response change at equal intact margins, or only because the margins moved?

The strata and the logistic regression are those of Tao, Cheng and Xie (arXiv:2610.01165). Its terms are bbp's.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column, judge_trends, trends
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import each_text_in_pairs
from bbp.analyses.phrases import QUANTITIES, defined, varying
from bbp.core.estimates import Estimate, Options, Rows
from bbp.core.metrics import METRICS
from bbp.core.profiles import Floats, MetricSums, Pair
from bbp.stats.regression import logistic
from bbp.stats.resampling import REPLICATE_SEED, make_row, mean_statistic, over_pairs

STRATA = 5
UNFIT = "disagreement is perfectly separated, or a term of the regression is constant or repeats others"


def strata(pairs: Sequence[Pair], options: Options) -> Iterator[Estimate]:
    """Compute each metric's change within the early checkpoint's quintiles of the intact margin."""
    early_margins = np.concatenate([_margins(pair)[0].ravel() for pair in pairs])
    cutpoints = np.quantile(early_margins, np.arange(1, STRATA) / STRATA)
    for stratum, cutpoint in enumerate(cutpoints, 1):
        yield make_row("margin_cutpoint", cutpoint, stratum=stratum)
    estimates = over_pairs([mean_statistic(_sums(x, cutpoints)) for x in pairs], pairs, options, seed=REPLICATE_SEED)
    for index, (metric, stratum) in enumerate((x, s) for x in METRICS for s in range(1, STRATA + 1)):
        yield estimates.row(index, "stratum_change", "the stratum is empty", metric=metric, stratum=stratum)
    yield from _log_odds(pairs)


def _margins(pair: Pair) -> Floats:
    """Give the intact margins as [2, window, position]. The intact pass is the same for every block."""
    return next(iter(pair.values.values()))["intact_margin"].astype(np.float64)


def _sums(pair: Pair, cutpoints: Floats) -> MetricSums:
    """Sum the metrics as [2, metric and stratum, window]. A margin at a cutpoint belongs to the stratum below."""
    member = np.searchsorted(cutpoints, _margins(pair))[:, None] == np.arange(STRATA)[:, None, None]
    means: list[Any] = [
        np.mean([values[metric] for values in pair.values.values()], axis=0, dtype=np.float64) for metric in METRICS
    ]
    totals = np.concatenate([(member * mean[:, None]).sum(-1) for mean in means], axis=1)
    return MetricSums(totals, np.tile(member.sum(-1), (1, len(METRICS), 1)).astype(np.float64))


def _log_odds(pairs: Sequence[Pair]) -> Iterator[Estimate]:
    tables = []
    outcomes = []
    runs = []
    for index, pair in enumerate(pairs):
        log_margin = np.log(_margins(pair) + 1e-3)
        for condition, values in pair.values.items():
            terms: list[Any] = [
                np.arange(2.0)[:, None, None],
                log_margin,
                log_margin**2,
                *pair.depth_terms(condition.block),
            ]
            tables.append(np.stack(np.broadcast_arrays(*terms), axis=-1).reshape(-1, len(terms)))
            outcomes.append(values["disagreement"].ravel())
            runs.append(np.full(log_margin.size, index))
    run = np.concatenate(runs)
    outcome = np.concatenate(outcomes).astype(np.float64)
    table = np.hstack([np.concatenate(tables), run[:, None] == np.arange(len(pairs))])
    whole = logistic(table, outcome)
    yield make_row("checkpoint_log_odds", whole[0], UNFIT, metric="disagreement")
    for index, pair in enumerate(pairs if len(pairs) > 1 else []):
        columns = np.delete(np.arange(len(whole)), index - len(pairs))
        start = whole[columns] if np.isfinite(whole).all() else None
        fitted = logistic(table[np.ix_(run != index, columns)], outcome[run != index], start)
        yield make_row("leave_one_out_log_odds", fitted[0], UNFIT, metric="disagreement", part=pair.run)


def find_trends(evidence: Evidence) -> Rows:
    return trends("stratum_trend", defined(evidence.find("strata", "stratum_change", metric=evidence.metric)))


def answer(evidence: Evidence) -> str:
    rows = evidence.found("stratum_trend")
    counts = Counter(row.part for row in rows)
    if evidence.verdict == "untested":
        return "The data cannot say, because there is no interval to tell a change from noise."
    return (
        f"With predictions sorted by confidence, the {evidence.quantity.name} clearly rises in {counts['rises']}"
        f" and falls in {counts['falls']} of {len(rows)} groups{', five for each text' if varying(rows) else ''}."
    )


def draw_strata(data: FigureData, page: Page) -> None:
    """Draw the change among positions with a similar intact margin."""
    rows = data.require("stratum_change", metric=data.metric)
    cutpoints = ", ".join(f"{x:.2g}" for x in column(data.find("margin_cutpoint")))
    panel = page.panel(data, f"cut at {cutpoints} logits", scale="change")
    panel.points(range(len(rows)), rows, join=True)
    panel.categories("x", "Confidence (fifths of the intact margin)", [str(row.stratum) for row in rows])
    panel.from_zero(QUANTITIES[data.metric].difference())


ANALYSIS = Analysis(
    name="strata",
    question="Is there still a change at equal confidence?",
    version=3,
    takes=Input.EVERY_METRIC,
    read=each_text_in_pairs,
    options=("draws", "seed", "pair"),
    compute=strata,
    labels={
        "margin_cutpoint": Label("Upper end of the intact margin, in logits"),
        "stratum_change": Label("Change", Unit.CHANGE),
        "checkpoint_log_odds": Label("Change in the log-odds of a flip, at an equal margin"),
        "leave_one_out_log_odds": Label("Change in the log-odds of a flip", is_detail=True, part="without run {}"),
        "stratum_trend": Label("The response at equal confidence", Unit.OUTCOME),
    },
    find=find_trends,
    judge=judge_trends,
    answer=answer,
    figures=(
        Plot(
            "strata",
            draw_strata,
            "Change at equal confidence",
            "Predictions are sorted into five groups, from the least confident to the most. A point away from zero"
            " means that the response changed over training even among predictions of similar confidence.",
            caption="The early checkpoint's quintiles sort the positions of both.",
            by=("domain",),
        ),
    ),
    method="Confidence is the intact model's margin between its top two logits. A confident prediction is harder to"
    " flip, so a change in confidence alone could change the response. The groups are the fifths of the first"
    " checkpoint's margins, and the same limits sort the final checkpoint's predictions.",
)
