"""At equal perturbation sizes, does the final checkpoint respond more than the early one?

The experiment and its adjusted contrast are those of Tao, Cheng and Xie (arXiv:2610.01165).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bbp.analyses.declaration import Analysis, Input, Label, Plot, Unit
from bbp.analyses.evidence import Evidence, column, trends
from bbp.analyses.figures.data import FigureData
from bbp.analyses.figures.page import Page
from bbp.analyses.inputs import Group, TrajectoryReader, each_text_in_pairs
from bbp.analyses.phrases import QUANTITIES, Quantity, checkpoint_labels, common_trend
from bbp.analyses.tables.results import format_estimate
from bbp.core.estimates import Estimate, Options
from bbp.core.profiles import Floats, MetricSums, Pair, ProfileSeries, Unsupported
from bbp.stats.ranks import divide
from bbp.stats.regression import COLLINEAR, cross_products, least_squares, log_size, weighted
from bbp.stats.resampling import Estimates, Statistic, make_row, mean_statistic, over_pairs

ALL_EXCLUDED = "every position is excluded"


def read(reader: TrajectoryReader, metric: str, options: Options) -> Iterator[Group]:
    """Give each text's pairs, and by metric each run's natural bypass at the same two checkpoints."""

    def natural(name: str, domain: str | None, pair: Pair) -> ProfileSeries:
        series = next(x for x in reader.series(name, screened=False) if (x.run, x.domain) == (pair.run, domain))
        return series.at([pair.early.order, pair.final.order])

    for group in each_text_in_pairs(reader, metric, options, experiment="matched"):
        pairs = group.data and group.data[0]
        runs = {name: [natural(name, group.labels["domain"], pair) for pair in pairs] for name in ("js", "r_nat")}
        yield replace(group, data=[pairs, runs] if pairs else [])


def matched(
    pairs: Sequence[Pair], natural: Mapping[str, Sequence[ProfileSeries]], options: Options
) -> Iterator[Estimate]:
    """Compute the change in JS at a matched size, beside the natural changes in JS and in update size."""
    scales = sorted({condition.setting or 0 for condition in pairs[0].values})

    def levels(estimates: Estimates, index: int, name: str, metric: str) -> Iterator[Estimate]:
        count = len(estimates.values) // 3
        for offset, checkpoint in ((count, pairs[0].early), (2 * count, pairs[0].final)):
            yield estimates.row(index + offset, name, ALL_EXCLUDED, metric=metric, checkpoint=checkpoint.name)

    details: list[Estimate] = []
    for metric, runs in natural.items():
        estimates = over_pairs([mean_statistic(_natural(*x)) for x in zip(runs, pairs, strict=True)], pairs, options)
        yield estimates.row(0, "natural_change", ALL_EXCLUDED, metric=metric)
        details += levels(estimates, 0, "natural_level", metric)
    adjusted = over_pairs([_adjusted(pair, scales) for pair in pairs], pairs, options, are_means=False)
    yield adjusted.row(0, "adjusted_change", COLLINEAR, metric="js")
    estimates = over_pairs([mean_statistic(_by_scale(pair, scales)) for pair in pairs], pairs, options)
    yield estimates.row(0, "unadjusted_change", ALL_EXCLUDED, metric="js")
    for index, scale in enumerate(scales, 1):
        yield estimates.row(index, "scale_change", ALL_EXCLUDED, metric="js", scale=scale)
    yield from details
    yield from levels(estimates, 0, "matched_level", "js")
    excluded = [values["excluded"][0] for pair in pairs for values in pair.values.values()]
    yield make_row("excluded", sum(map(np.count_nonzero, excluded)))
    yield make_row("perturbed", sum(np.count_nonzero(x == 0) for x in excluded))


def _natural(series: ProfileSeries, pair: Pair) -> MetricSums:
    """Sum the natural bypass as [2, 1, window], weighting each block and window as the matched means do."""
    means = series.profiles[..., None] if series.windows is None else series.windows.means  # None: a single window
    perturbed = np.zeros(means.shape)
    for condition, values in pair.values.items():
        perturbed[:, series.blocks.index(condition.block)] += np.count_nonzero(values["excluded"] == 0, axis=-1)
    return MetricSums((means * perturbed).sum(1, keepdims=True), perturbed.sum(1, keepdims=True))


def _by_scale(pair: Pair, scales: Sequence[float]) -> MetricSums:
    """Sum the JS divergence as [2, all scales and then each, window]."""
    totals, positions = np.zeros((2, 2, 1 + len(scales), len(pair.seed_index)))
    for condition, values in pair.values.items():
        kept = values["excluded"] == 0
        for index in (0, 1 + scales.index(condition.setting or 0)):
            totals[:, index] += np.where(kept, values["js"], 0).sum(-1, dtype=np.float64)
            positions[:, index] += kept.sum(-1)
    return MetricSums(totals, positions)


def _adjusted(pair: Pair, scales: Sequence[float]) -> Statistic:
    """Make one run's statistic: the checkpoints' difference in JS, after a regression on size, depth and scale."""
    sizes = np.concatenate([log_size(x["r_exec"])[x["excluded"] == 0] for x in pair.values.values()])
    centre, spread = (sizes.mean(), sizes.std()) if len(sizes) else (0, 0)
    # With the checkpoints coded -1 and 1 and summed apart, two equal ones give exactly 0.
    by_checkpoint = []
    for index, sign in enumerate((-1, 1)):
        parts = []
        for condition, values in pair.values.items():
            z = (log_size(values["r_exec"][index]) - centre) / (spread if spread > 1e-9 else np.inf)
            others = [*pair.depth_terms(condition.block), *(condition.setting == scale for scale in scales[1:])]
            columns = [1, z, z**2, sign, sign * z, sign * z**2, *others, values["js"][index]]
            parts.append(cross_products(columns, values["excluded"][index] == 0))
        by_checkpoint.append(np.sum(parts, axis=0))
    sums = by_checkpoint[0] + by_checkpoint[1]

    def contrast(weights: Floats) -> Floats:
        drawn = weighted(weights, sums)
        means = divide(drawn[:, 0, :3], drawn[:, 0, :1])  # of 1, z and z², over the same rows
        return np.asarray(2 * (least_squares(drawn)[:, 3:6, 0] * means).sum(1, keepdims=True))

    return contrast


# For each trend, the name and metric of the change that it judges, and what changes.
CHANGES = {
    "bypass_trend": ("natural_change", "js", "The JS divergence of a full bypass"),
    "update_trend": ("natural_change", "r_nat", "The relative size of the update"),
    "sensitivity_trend": ("adjusted_change", "js", "At a matched size, the JS divergence"),
}


def find_trends(evidence: Evidence) -> Iterator[Estimate]:
    for name, (change, metric, _) in CHANGES.items():
        yield from trends(name, evidence.find("matched", change, metric=metric))


def judge(evidence: Evidence) -> str:
    adjusted = evidence.find("matched", "adjusted_change")
    outcome = common_trend(evidence.found("sensitivity_trend"))
    if outcome == "untested":
        raise Unsupported(f"there is {adjusted[0].note}" if adjusted[0].estimate is not None else adjusted[0].note)
    return outcome


def answer(evidence: Evidence) -> str:
    mixed = "changed differently from text to text"
    updates = {"rises": "grew", "falls": "shrank", "mixed": mixed}
    later = {"rises": "became more sensitive", "falls": "became less sensitive", "mixed": mixed}
    return (
        f"The updates {updates.get(common_trend(evidence.found('update_trend')), 'did not clearly change in size')},"
        f" and the later blocks {later.get(evidence.verdict, 'did not clearly change')}."
    )


# Each panel's subtitle, metric, levels and change.
PANELS = (
    ("natural bypass", "js", "natural_level", "natural_change"),
    ("missing update", "r_nat", "natural_level", "natural_change"),
    ("matched size", "js", "matched_level", "adjusted_change"),
)


def draw_matched(data: FigureData, page: Page) -> None:
    """Draw the natural response, the size of the missing update, and the response at a matched size."""
    data.require("matched_level")
    for subtitle, metric, level, contrast in PANELS:
        rows = data.find(level, metric=metric)
        change = data.one(contrast, metric=metric)
        panel = page.panel(data, f"{subtitle}, change\n{format_estimate(change, Unit.CHANGE)}", scale=subtitle)
        panel.points([0, 1], rows, join=True)
        panel.cite([change])
        panel.categories("x", *checkpoint_labels(data.checkpoints(rows)), ordered=True)
        panel.from_zero(QUANTITIES[metric])


def draw_scales(data: FigureData, page: Page) -> None:
    """Draw the matched contrast at each size of perturbation."""
    rows = data.require("scale_change")
    panel = page.panel(data, scale="change")
    panel.points(column(rows, "scale"), rows, join=True)
    panel.measure("x", Quantity("scale", "share of the common target"), (0, 1.08 * column(rows, "scale").max()))
    panel.from_zero(QUANTITIES["js"].difference())


ANALYSIS = Analysis(
    name="matched",
    question="Did the updates grow, or the later blocks' sensitivity?",
    version=4,
    takes=Input.OWN_METRICS,
    read=read,
    options=("draws", "seed", "pair"),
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
        **{name: Label(subject, Unit.OUTCOME) for name, (_, _, subject) in CHANGES.items()},
    },
    find=find_trends,
    judge=judge,
    answer=answer,
    figures=(
        Plot(
            "matched",
            draw_matched,
            "Natural and size-matched responses",
            "The panels show the response to skipping a block (natural bypass), the size of the update that goes"
            " missing, and the response when both checkpoints lose an update of the same size."
            " If the third rises, what follows the block became more sensitive.",
            caption="Means over blocks and positions, and at a matched size over scales too. The matched change is"
            " adjusted for executed size, depth and scale.",
            by=("domain",),
            panels=3,
        ),
        Plot(
            "scales",
            draw_scales,
            "Size-matched change at each scale",
            "Each point is the final checkpoint's response minus the early one's, for one size of perturbation.",
            caption="The final checkpoint's response minus the early one's, unadjusted.",
            by=("domain",),
        ),
    ),
    method="A block's update is what it adds to the residual stream. At both checkpoints, bbp removes a part of it that"
    " has the same relative size. The response is the Jensen-Shannon (JS) divergence between the predictions."
    " The matched size is the smaller of the two checkpoints' updates times a scale, and the answer averages the"
    " scales. “Adjusted” means that a regression has removed any differences in size that rounding leaves."
    " The sensitivity includes the final normalization and the output layer.",
)
